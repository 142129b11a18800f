"""Training steps: of BERT-base after `accelerate`, and of wide layers after `BlockPruning`."""

from __future__ import annotations

import functools
import importlib.util
import json
import os
import statistics
import subprocess
import sys
from collections.abc import Callable, Iterator
from typing import Any

import keras
import numpy as np
import tensorflow as tf

import tf_blocksparse as bs
from benchmarks import harness
from benchmarks.harness import Line, Row, duration, verdict

TITLE = "Training"
BATCH, LENGTH = 2, 512
_BERT_BASE = {"num_layers": 12, "num_heads": 12, "hidden_dim": 768, "intermediate_dim": 3072}


def _steps() -> list[harness.Run]:
    """Of the accelerated model and of the stock one, with dropout and Adam."""
    import keras_hub

    stock = keras_hub.models.BertBackbone(30522, **_BERT_BASE)
    fused = bs.accelerate(stock, report=None)
    inputs = {
        "token_ids": np.random.default_rng(0).integers(30522, size=(BATCH, LENGTH), dtype=np.int32),
        "segment_ids": np.zeros((BATCH, LENGTH), np.int32),
        "padding_mask": np.ones((BATCH, LENGTH), np.int32),
    }
    expected = [tf.cast(y, tf.float64) for y in tf.nest.flatten(stock(inputs))]
    harness.check("accelerate", fused(inputs), expected, 1e-4)

    def step(backbone: Any) -> harness.Run:
        model = keras.Model(backbone.input, keras.layers.Dense(1)(backbone.output["pooled_output"]))
        model.compile(keras.optimizers.Adam(1e-5), "mse")
        return lambda: model.train_on_batch(inputs, np.ones((BATCH, 1)))

    return [step(fused), step(stock)]


def _measure_memory() -> None:
    """In a process of its own, whose allocator keeps statistics."""
    steps = _steps()
    for step in steps:
        step()
    print(json.dumps([harness.peak_memory(step) for step in steps]))


def _training(rounds: int) -> list[Line]:
    output = subprocess.check_output(
        [sys.executable, "-m", __name__],
        stderr=subprocess.DEVNULL,
        env=os.environ | {"TF_CPU_ALLOCATOR_USE_BFC": "true"},
    )
    peak, stock_peak = json.loads(output)
    ours, stock = harness.alternate(_steps(), min(rounds, 3))
    speedup = float(np.median(np.divide(stock, ours)))
    times = [duration(statistics.median(each)) for each in (ours, stock)]
    sizes = [f"{each / 2**20:.0f} MiB at peak" for each in (peak, stock_peak)]
    lines = [
        (*times, f"{speedup:.2f}x its speed", "faster", verdict(speedup > 1)),
        (*sizes, f"{peak / stock_peak:.2f}x its memory", "less", verdict(peak < stock_peak)),
    ]
    columns = "Accelerated", "Stock", "Ratio", "Target", "Met"
    return [dict(zip(columns, line, strict=True)) for line in lines]


def _shrinking(rounds: int, width: int = 2048, depth: int = 4, batch: int = 256) -> list[Line]:
    x = harness.normal([batch, width])

    def stack(make_layer: Callable[[], Any]) -> Any:
        model = keras.Sequential([keras.Input([width]), *(make_layer() for _ in range(depth))])
        model.compile("adam", "mse")
        return model

    sparse_layer = functools.partial(bs.layers.BlockSparseDense, width, "relu", density=1.0)
    pruned, whole = stack(sparse_layer), stack(sparse_layer)
    stock = stack(functools.partial(keras.layers.Dense, width, "relu"))
    batches = tf.data.Dataset.from_tensors((x, x)).repeat(12)
    pruned.fit(batches, verbose=0, shuffle=False, callbacks=[bs.BlockPruning(0.1, end_step=10)])
    harness.check("pruned", pruned(x), [np.float64(bs.densify(pruned, report=None)(x))], 1e-4)
    steps = [functools.partial(each.train_on_batch, x, x) for each in (pruned, whole, stock)]
    after, *others = harness.alternate(list(steps), rounds)
    lines: list[Line] = []
    for name, times in zip(("the same layers at 100%", "stock `Dense`"), others, strict=True):
        speedup = float(np.median(np.divide(times, after)))
        lines.append(
            {
                "At 10%": duration(statistics.median(after)),
                "Baseline": f"{name}: {duration(statistics.median(times))}",
                "Ratio": f"{speedup:.2f}x its speed",
                "Target": "5x",
                "Met": verdict(speedup >= 5),
            }
        )
    return lines


def rows() -> Iterator[Row]:
    yield Row("training step of four layers of 2048, pruned from 100% to 10%", _shrinking)
    if importlib.util.find_spec("keras_hub"):
        yield Row(f"BERT-base training step {BATCH}x{LENGTH}", _training)


if __name__ == "__main__":
    _measure_memory()
