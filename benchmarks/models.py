"""A pruned and converted model against the dense one, and the cost of converting."""

from __future__ import annotations

import functools
import json
import subprocess
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import keras
import tensorflow as tf

import tf_blocksparse as bs
from benchmarks import harness
from benchmarks.harness import Baseline, Line, Row, beside, duration, normal, traced
from benchmarks.machine import peak_flops

TITLE = "Whole models"
WIDTH, HIDDEN, DENSITY = 768, 3072, 0.1


def _stack(depth: int, dtype: str = "float32") -> Any:
    inputs = x = keras.Input([WIDTH], dtype=dtype)
    for _ in range(depth):
        y = keras.layers.LayerNormalization(dtype=dtype)(x)
        y = keras.layers.Dense(HIDDEN, "gelu", dtype=dtype)(y)
        x = x + keras.layers.Dense(WIDTH, dtype=dtype)(y)
    return keras.Model(inputs, x)


def _convert(model: Any) -> Any:
    return bs.accelerate(bs.sparsify(model, 32, DENSITY, report=None), report=None)


def _inference(batch: int, rounds: int) -> list[Line]:
    small, exact, x = _convert(_stack(4)), _stack(4, "float64"), normal([batch, WIDTH])
    dense = bs.densify(small, report=None)
    exact.set_weights(dense.get_weights())
    ours, theirs = small.count_params(), dense.count_params()
    target = 6 if batch == 256 else None
    lines = harness.compare(
        traced(small, x),
        [
            Baseline("the dense model", traced(dense, x), target),
            Baseline("the dense model, XLA", traced(dense, x, xla=True)),
        ],
        rounds,
        exact=[exact(tf.cast(x, tf.float64))],
        tolerance=1e-5,
        traffic=harness.moving(2 * ours, 1),
        arithmetic=2 * batch * ours / peak_flops("float32"),
    )
    if not target:
        return lines
    share = ours / theirs
    cells = (f"{ours:,}", "its parameters", f"{theirs:,}", f"{share:.1%}", "under 12%")
    return [*lines, beside(lines[0], *cells, share < 0.12)]


def _resident(field: str) -> int:
    lines = Path("/proc/self/status").read_text().splitlines()
    return next(1024 * int(line.split()[1]) for line in lines if line.startswith(field))


def _measure_conversion() -> None:
    """In a process of its own, since an allocator that has been used hides any growth."""
    _convert(_stack(1))
    empty, model = _resident("VmRSS"), _stack(22)
    start = time.perf_counter()
    _convert(model)
    seconds = time.perf_counter() - start
    print(json.dumps([seconds, _resident("VmHWM") - empty, 4 * model.count_params()]))


def _conversion(rounds: int) -> list[Line]:
    output = subprocess.check_output([sys.executable, "-m", __name__], stderr=subprocess.DEVNULL)
    seconds, peak, size = json.loads(output)
    like = dict.fromkeys(("Time", "Floor", "Baseline", "Its time", "Ratio", "Target", "Met"), "")
    sizes = (f"{peak / 2**20:.0f} MiB at peak", "its weights", f"{size / 2**20:.0f} MiB")
    return [
        beside(like, duration(seconds), "", "", "", "under 30 s", seconds < 30),
        beside(like, *sizes, f"{peak / size:.2f}x", "at most 2.5x", peak <= 2.5 * size),
    ]


def rows() -> Iterator[Row]:
    for batch in (256, 8):
        name = f"model of 4 blocks 768-3072-768 10% batch={batch}"
        yield Row(name, functools.partial(_inference, batch))
    yield Row("model of 104 million parameters converted", _conversion)


if __name__ == "__main__":
    _measure_conversion()
