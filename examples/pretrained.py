"""Downloads a pretrained transformer, fuses its norms, and cuts its projections to blocks.

Run it with `make pretrained`, which gives keras-hub an environment of its own.
"""

from __future__ import annotations

import argparse
import statistics
import time
from typing import Any

import keras
import keras_hub
import numpy as np
import tensorflow as tf

import tf_blocksparse as bs

PRESETS = {
    "distilbert": "hf://distilbert/distilbert-base-uncased",
    "gpt2": "hf://openai-community/gpt2",
}
BATCH, LENGTH, DENSITY, ROUNDS = 2, 128, 0.2, 15


def headline(report: str) -> None:
    print(report.splitlines()[0])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", choices=PRESETS, default="distilbert")
    stock = keras_hub.models.Backbone.from_preset(PRESETS[parser.parse_args().model])
    fused = bs.accelerate(stock, report=headline)
    cut = bs.sparsify(fused, block_size=32, density=DENSITY, report=headline)
    models = {"stock": stock, "fused norms": fused, f"and {DENSITY:.0%} density": cut}

    tokens = np.random.default_rng(0).integers(stock.vocabulary_size, size=(BATCH, LENGTH))
    inputs = {
        "token_ids": tf.constant(tokens, tf.int32),
        "padding_mask": tf.ones(tokens.shape, tf.int32),
    }
    runs: dict[str, Any] = {name: tf.function(model) for name, model in models.items()}
    outputs = {name: run(inputs).numpy() for name, run in runs.items()}
    times: dict[str, list[float]] = {name: [] for name in runs}
    for _ in range(ROUNDS):
        for name, run in runs.items():
            start = time.perf_counter()
            run(inputs).numpy()
            times[name].append(time.perf_counter() - start)

    print(f"\n{BATCH} sequences of {LENGTH} tokens, Keras {keras.__version__}")
    print(f"{'model':<18}{'parameters':>13}{'time':>11}{'relative change of outputs':>29}")
    for name, model in models.items():
        change = np.linalg.norm(outputs[name] - outputs["stock"]) / np.linalg.norm(outputs["stock"])
        milliseconds = 1000 * statistics.median(times[name])
        print(f"{name:<18}{model.count_params():>13,}{milliseconds:>8.0f} ms{change:>29.1e}")
    print("\nCutting without retraining shows speed only: the last model's outputs are of no use.")
    print("examples/prune_and_convert.py prunes while it trains.")


if __name__ == "__main__":
    main()
