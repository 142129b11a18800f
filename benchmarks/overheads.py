"""Costs beside the kernels: planning a layout, an eager call, and memory in training."""

from __future__ import annotations

import functools
import statistics
import time
from collections.abc import Callable, Iterator

import numpy as np
import tensorflow as tf

import tf_blocksparse as bs
from benchmarks import harness
from benchmarks.harness import Line, Row, duration, normal, verdict
from benchmarks.norms import Norm

TITLE = "Planning, eager calls and memory"


def _line(measured: str, beside: str, target: str, met: bool) -> list[Line]:
    return [{"Measured": measured, "Beside": beside, "Target": target, "Met": verdict(met)}]


def _million_blocks(rounds: int) -> list[Line]:
    """From nothing to the first product. Each round has a new seed, so no plan is cached."""
    x, blocks = tf.ones([1, 16000]), tf.ones([1_000_000, 4, 4])
    times = []
    for seed in range(min(rounds, 3)):
        start = time.perf_counter()
        layout = bs.BlockLayout.random((16000, 16000), 4, 1 / 16, seed)
        y = bs.matmul(x, blocks, layout)
        times.append(time.perf_counter() - start)
        harness.check("matmul", y, [np.repeat(4.0 * layout.mask.sum(axis=0), 4)], 0)
    seconds = statistics.median(times)
    return _line(duration(seconds), "", "under 2 s", seconds < 2)


def _eager(op: str, rounds: int) -> list[Line]:
    x, gamma, blocks = normal([2, 32]), normal([32]), normal([1, 32, 32])
    layout, matrix = bs.BlockLayout([[1]], 32), blocks[0]
    runs: dict[str, harness.Run] = {
        "matmul": lambda: bs.matmul(x, blocks, layout),
        "layer_norm": lambda: bs.layer_norm(x, gamma, gamma),
        "rms_norm": lambda: bs.rms_norm(x, gamma, epsilon=1e-5),
    }
    maths: dict[str, Callable[..., tf.Tensor]] = {
        "matmul": lambda x, _, matrix: x @ matrix,
        "layer_norm": lambda x, gamma, _: Norm("layer", (2, 32), "float32").maths(x, gamma, gamma),
        "rms_norm": lambda x, gamma, _: Norm("rms", (2, 32), "float32").maths(x, gamma),
    }
    harness.check(op, runs[op](), harness.in_float64(maths[op], x, gamma, matrix), 1e-5)
    times = harness.alternate([runs[op], lambda: tf.negative(x)], rounds)
    ours, plain = map(statistics.median, times)
    return _line(duration(ours), f"`tf.negative`: {duration(plain)}", "under 100 µs", ours < 1e-4)


def _stack_memory(rounds: int) -> list[Line]:
    """The peak that one training step of 12 norms and products adds to the allocated memory."""
    layout = bs.BlockLayout.banded((1024, 1024), 32, 0)
    x, blocks = normal([4096, 1024]), normal(layout.weight_shape, stddev=32**-0.5)

    def step(save: str, x: tf.Tensor, blocks: tf.Tensor) -> tf.Tensor:
        with tf.GradientTape() as tape:
            tape.watch(blocks)
            for _ in range(12):
                x = bs.matmul(bs.fused_norm(x, kind="rms", save=save).y, blocks, layout)
        return tape.gradient(x, blocks)

    runs = [harness.traced(functools.partial(step, s), x, blocks) for s in ("output", "input")]
    harness.check("save=output", runs[0](), [tf.cast(runs[1](), tf.float64)], 1e-4)
    ours, usual = map(harness.peak_memory, runs)
    if not ours or not usual:
        note = "needs `TF_CPU_ALLOCATOR_USE_BFC=true`"
        return [{"Measured": note, "Beside": "", "Target": "", "Met": ""}]
    beside = f'`save="input"`: {usual / 2**20:.0f} MiB'
    return _line(f"{ours / 2**20:.0f} MiB", beside, "less", ours < usual)


def rows() -> Iterator[Row]:
    yield Row("layout of a million blocks built and planned", _million_blocks)
    for op in ("matmul", "layer_norm", "rms_norm"):
        yield Row(f"eager {op} 2x32", functools.partial(_eager, op))
    yield Row("peak memory of 12 norms and products 4096x1024 save=output", _stack_memory)
