"""Converts a pretrained transformer, saves it as a preset, and fine-tunes that in a new process.

Run it with `make pretrained`, which gives keras-hub an environment of its own.
"""

from __future__ import annotations

import argparse
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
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
BATCH, LENGTH, DENSITY, ROUNDS, STEPS = 2, 128, 0.2, 15, 8


def headline(report: str) -> None:
    print(report.splitlines()[0])


def inputs_of(model: Any) -> dict[str, tf.Tensor]:
    tokens = np.random.default_rng(0).integers(model.vocabulary_size, size=(BATCH, LENGTH))
    return {
        "token_ids": tf.constant(tokens, tf.int32),
        "padding_mask": tf.ones(tokens.shape, tf.int32),
    }


def convert(preset: str, folder: Path) -> None:
    stock = keras_hub.models.Backbone.from_preset(preset)
    fused = bs.accelerate(stock, report=headline)
    cut = bs.sparsify(fused, block_size=32, density=DENSITY, report=headline)
    models = {"stock": stock, "fused": fused, f"and {DENSITY:.0%} density": cut}

    inputs = inputs_of(stock)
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

    cut.save_to_preset(folder / "preset")
    np.savez(folder / "outputs.npz", stock=outputs["stock"], cut=cut(inputs))


def fine_tune(folder: Path) -> None:
    model = keras_hub.models.Backbone.from_preset(str(folder / "preset"))
    inputs, outputs = inputs_of(model), np.load(folder / "outputs.npz")
    np.testing.assert_allclose(model(inputs), outputs["cut"], atol=1e-4)
    print("\nA new process has loaded the preset, with the same outputs.")

    model.enable_lora(4, target_layer_names=["query", "value"])
    model.compile(keras.optimizers.Adam(3e-3), "mse")
    losses = model.fit(inputs, outputs["stock"], epochs=STEPS, verbose=0).history["loss"]
    count = sum(weight.shape.num_elements() for weight in model.trainable_weights)
    print(f"{STEPS} steps of LoRA on {count:,} weights, towards the stock model's outputs:")
    print(f"the mean square error went from {losses[0]:.3g} to {losses[-1]:.3g}.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", choices=PRESETS, default="distilbert")
    parser.add_argument("--fine-tune", type=Path, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.fine_tune:
        fine_tune(options.fine_tune)
        return
    with tempfile.TemporaryDirectory() as folder:
        convert(PRESETS[options.model], Path(folder))
        subprocess.run([sys.executable, __file__, "--fine-tune", folder], check=True)


if __name__ == "__main__":
    main()
