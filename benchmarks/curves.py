"""Speed against density, width and length. Each row of a table is a curve of its plot."""

from __future__ import annotations

import functools
import statistics
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import tensorflow as tf

import tf_blocksparse as bs
from benchmarks import harness
from benchmarks.attention import Attention
from benchmarks.harness import Line, Row, normal, traced
from benchmarks.norms import Norm


@dataclass(frozen=True)
class Curves:
    TITLE: str
    axis: str
    unit: str
    points: Sequence[int]
    series: dict[str, Callable[[int, int], float]]  # from a point and the number of rounds

    def rows(self) -> Iterator[Row]:
        def measure(value: Callable[[int, int], float], rounds: int) -> list[Line]:
            return [{str(x): f"{float(f'{value(x, rounds):.3g}'):g}" for x in self.points}]

        for name, value in self.series.items():
            yield Row(f"curve {name}", functools.partial(measure, value))

    def plot(self, table: dict[str, list[Line]], folder: Path) -> None:
        from matplotlib.figure import Figure

        figure = Figure(figsize=(6.4, 3.6), layout="constrained")
        axes = figure.subplots()
        for name, (line,) in table.items():
            values = [float(value) for value in line.values()]
            axes.loglog(self.points, values, marker="o", label=name.split(maxsplit=2)[2])
        axes.set_xticks(self.points, map(str, self.points))
        axes.set_xticks([], minor=True)
        axes.yaxis.set_major_formatter("{x:g}")
        axes.set(xlabel=self.axis, ylabel=self.unit)
        axes.grid(alpha=0.3, which="both")
        axes.legend()
        figure.savefig(folder / f"{self.axis.split(',')[0]}.png", dpi=90)


def _seconds(run: harness.Run, rounds: int) -> float:
    return statistics.median(harness.alternate([run], rounds)[0])


def _speedup(block: int, percent: int, rounds: int) -> float:
    layout = bs.BlockLayout.random((2048, 2048), block, percent / 100)
    x, blocks = normal([512, 2048]), normal(layout.weight_shape)
    ours = traced(lambda x, blocks: bs.matmul(x, blocks, layout), x, blocks)
    matrix = layout.unpack(blocks)
    harness.check("matmul", ours(), harness.in_float64(tf.matmul, x, matrix), 1e-5)
    times = harness.alternate([ours, traced(tf.matmul, x, matrix)], rounds)
    return float(np.median(np.divide(times[1], times[0])))


def _bandwidth(kind: str | None, width: int, rounds: int) -> float:
    norm = Norm(kind or "rms", (2**22 // width, width), "float32")
    inputs = [norm.data(), *norm.parameters()]
    run = traced(norm.ours, *inputs) if kind else traced(tf.negative, inputs[0])
    if kind:
        harness.check(kind, run(), harness.in_float64(norm.maths, *inputs), norm.tolerance)
    return float(2 * norm.size / _seconds(run, rounds) / 1e9)


def _milliseconds(window: int | None, stock: bool, length: int, rounds: int) -> float:
    case = Attention((1, length, 4, 64), window)
    inputs = case.inputs()
    run = traced(case.keras if stock else case.ours, *inputs, xla=stock)
    exact = harness.in_float64(case.maths, *(x[:, :, :1] for x in inputs))
    harness.check("attention", run()[:, :, :1], exact, 1e-5)
    return 1000 * _seconds(run, min(rounds, 3))


DENSITY = Curves(
    "Speed-up over `tf.matmul`, by density in per cent (2048x2048, batch 512, float32)",
    "density, %",
    "speed-up over tf.matmul",
    (5, 10, 25, 50, 75, 100),
    {f"matmul block={n}": functools.partial(_speedup, n) for n in (1, 4, 8, 16, 32, 64, 128)},
)
WIDTH = Curves(
    "Forward norms in GB/s, by width (16 MiB of float32)",
    "width",
    "GB/s, read and written",
    (64, 128, 256, 1024, 4096, 16384),
    {
        f"norm {kind or 'tf.negative'}": functools.partial(_bandwidth, kind)
        for kind in ("layer", "rms", None)
    },
)
LENGTH = Curves(
    "Forward attention in ms, by length (4 heads of 64, float32)",
    "length",
    "ms",
    (512, 1024, 2048, 4096, 8192),
    {
        "attention window=256": functools.partial(_milliseconds, 256, False),
        "attention causal": functools.partial(_milliseconds, None, False),
        "attention Keras XLA": functools.partial(_milliseconds, None, True),
    },
)
