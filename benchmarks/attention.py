"""`bs.attention` against Keras under XLA and, where it is installed, PyTorch."""

from __future__ import annotations

import dataclasses
import functools
import statistics
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import keras
import numpy as np
import tensorflow as tf

import tf_blocksparse as bs
from benchmarks import harness, peers
from benchmarks.harness import Baseline, Line, Row, duration, normal, traced
from benchmarks.machine import peak_flops

TITLE = "Attention"


@dataclass(frozen=True)
class Attention:
    """Each query sees the `window` keys that end at its position, or all of them up to there."""

    shape: tuple[int, int, int, int]  # of the keys
    window: int | None = None
    dtype: str = "float32"
    decoding_heads: int = 0  # if not 0, there is one query, at the last position

    def row(self, work: str, measure: Callable[[Attention, int], list[Line]]) -> Row:
        mask = f"window {self.window}" if self.window else "causal"
        if self.decoding_heads:
            mask = f"decoding {self.decoding_heads} heads"
        name = f"attention {mask} {'x'.join(map(str, self.shape))} {self.dtype} {work}"
        return Row(name, functools.partial(measure, self))

    @property
    def query_shape(self) -> tuple[int, ...]:
        batch, _, _, size = self.shape
        return (batch, 1, self.decoding_heads, size) if self.decoding_heads else self.shape

    @property
    def offset(self) -> int:
        return self.shape[1] - self.query_shape[1]

    def inputs(self) -> list[tf.Tensor]:
        return [normal(shape, self.dtype) for shape in (self.query_shape, self.shape, self.shape)]

    def sees(self, i: Any, j: Any) -> Any:
        return (j <= i) & (j > i - (self.window or self.shape[1]))

    def ours(self, query: tf.Tensor, key: tf.Tensor, value: tf.Tensor) -> tf.Tensor:
        mask = bs.masks.Window(self.window - 1) if self.window else bs.masks.Causal()
        return bs.attention(query, key, value, mask, query_offset=self.offset)

    def keras(self, query: tf.Tensor, key: tf.Tensor, value: tf.Tensor) -> Any:
        positions = tf.range(self.shape[1])
        mask = self.sees(positions[self.offset :, None], positions)
        return keras.ops.dot_product_attention(query, key, value, mask=mask[None, None])

    def maths(self, query: tf.Tensor, key: tf.Tensor, value: tf.Tensor) -> tf.Tensor:
        """For one key head, in bands of queries, so that long sequences fit in memory."""
        bands, length = [], self.shape[1]
        for first in range(self.offset, length, 512):
            i = np.arange(first, min(first + 512, length))
            j = np.arange(max(0, first - (self.window or length)), i[-1] + 1)
            q = query[:, first - self.offset :][:, : len(i)] / self.shape[3] ** 0.5
            k, v = (x[:, j[0] : j[-1] + 1, 0] for x in (key, value))
            scores = tf.einsum("bihd,bjd->bhij", q, k)
            scores += np.where(self.sees(i[:, None], j), 0, -np.inf)
            bands.append(tf.einsum("bhij,bjd->bihd", tf.nn.softmax(scores), v))
        return tf.concat(bands, 1)

    def compare(
        self, baselines: list[Baseline], inputs: list[tf.Tensor], rounds: int
    ) -> list[Line]:
        """Times the forward pass or, given the output's gradient as a fourth input, both."""
        both = len(inputs) == 4
        ours, maths = (harness.with_gradients(f) if both else f for f in (self.ours, self.maths))
        heads = zip(*(tf.split(x, self.shape[2], 2) for x in inputs), strict=True)
        exact = zip(*(harness.in_float64(maths, *head) for head in heads), strict=True)
        batch, length, _, size = self.shape
        seen = np.minimum(np.arange(self.offset, length) + 1, self.window or length).sum()
        flops = 2.0 * (7 if both else 2) * seen * batch * self.query_shape[2] * size
        words = [tf.bitcast(tf.reshape(x, [-1, 4 // x.dtype.size]), tf.int32) for x in inputs]
        return harness.compare(
            traced(ours, *inputs),
            baselines,
            rounds,
            exact=[tf.concat(parts, 2) for parts in exact],
            tolerance=harness.TOLERANCES[self.dtype],
            traffic=traced(lambda: [tf.reduce_max(x) for x in words]),
            arithmetic=flops / peak_flops(self.dtype),
        )


def _peer(case: Attention, inputs: list[tf.Tensor], faster: float | None) -> list[Baseline]:
    def flex(torch: Any, *tensors: Any) -> harness.Run:
        from torch.nn.attention.flex_attention import create_block_mask, flex_attention

        torch.compiler.reset()  # it would stop compiling after a few shapes
        length = case.shape[1]
        mask = create_block_mask(lambda b, h, i, j: case.sees(i, j), 1, 1, length, length, "cpu")
        return functools.partial(torch.compile(flex_attention), *tensors, block_mask=mask)

    def fused(torch: Any, *tensors: Any) -> harness.Run:
        return functools.partial(
            torch.nn.functional.scaled_dot_product_attention,
            *tensors,
            is_causal=not case.decoding_heads,
            enable_gqa=case.query_shape[2] != case.shape[2],
        )

    # PyTorch gets its own layout, with the heads before the positions.
    inputs = [tf.transpose(x, [0, 2, 1, 3]) for x in inputs]
    name = "FlexAttention, compiled" if case.window else "`scaled_dot_product_attention`"
    prepare = flex if case.window else fused
    return peers.pytorch(name, prepare, inputs, faster, lambda y: y.transpose(1, 2))


def _forward(
    case: Attention, rounds: int, over_keras: float | None = None, over_peer: float | None = None
) -> list[Line]:
    inputs, baselines = case.inputs(), []
    if case.query_shape[2] == case.shape[2]:
        stock = traced(case.keras, *inputs, xla=True)
        baselines.append(Baseline("`keras.ops.dot_product_attention`, XLA", stock, over_keras))
    else:
        shared = traced(case.ours, inputs[0][:, :, : case.shape[2]], *inputs[1:])
        baselines.append(Baseline("a query head for each key head", shared, same_result=False))
    return case.compare(baselines + _peer(case, inputs, over_peer), inputs, rounds)


def _gradients(case: Attention, rounds: int) -> list[Line]:
    inputs = case.inputs()
    forward = Baseline(
        "its forward pass", traced(case.ours, *inputs), within=3.5, same_result=False
    )
    return case.compare([forward], [*inputs, normal(case.shape, case.dtype)], rounds)


def _first_call(case: Attention) -> tuple[float, float | None]:
    """Seconds and peak bytes of an eager call, which builds its mask and plans it."""
    inputs = case.inputs()
    start = time.perf_counter()
    peak = harness.peak_memory(lambda: case.ours(*inputs))
    return time.perf_counter() - start, peak


def _longer(case: Attention, rounds: int) -> list[Line]:
    batch, length, heads, size = case.shape
    short = dataclasses.replace(case, shape=(batch, length // 10, heads, size))
    name = f"length {length // 10}"
    baseline = Baseline(name, traced(short.ours, *short.inputs()), within=11, same_result=False)
    lines = case.compare([baseline], case.inputs(), rounds)

    def line(what: str, show: Callable[[float], str], ours: float, theirs: float) -> Line:
        ratio = f"{ours / theirs:.2f}x"
        cells = (show(ours), "", f"{name}, {what}", show(theirs), ratio, "at most 11x")
        return dict(zip(lines[0], [*cells, harness.verdict(ours <= 11 * theirs)], strict=True))

    # Every call has a window of its own, a few keys short, so that no plan is cached.
    windows = iter(range((case.window or length) - 1, 0, -1))
    calls = [
        [_first_call(dataclasses.replace(c, window=next(windows))) for c in (case, short)]
        for _ in range(min(rounds, 9))
    ]
    times = (statistics.median(pair[n][0] for pair in calls) for n in (0, 1))
    lines.append(line("planning included", duration, *times))
    (_, ours), (_, theirs) = calls[-1]
    if ours and theirs:
        lines.append(line("peak memory", lambda size: f"{size / 2**20:.1f} MiB", ours, theirs))
    return lines


def rows() -> Iterator[Row]:
    shape = (1, 4096, 8, 64)
    targeted = [Attention(shape, 256), Attention(shape)]
    yield targeted[0].row("forward", functools.partial(_forward, over_keras=16, over_peer=1.3))
    yield targeted[1].row("forward", functools.partial(_forward, over_keras=3, over_peer=1))
    neighbours = [
        Attention((2, 2000, 12, 32), 200),
        Attention((1, 4096, 4, 128), 512),
        Attention((8, 512, 8, 64)),
        Attention(shape, dtype="bfloat16"),
    ]
    for case in neighbours:
        yield case.row("forward", _forward)
    for case in (*targeted, *neighbours):
        yield case.row("gradients", _gradients)
    yield Attention((1, 40960, 8, 64), 256).row("forward", _longer)
    for heads, dtype in ((8, "float32"), (32, "float32"), (32, "bfloat16")):
        yield Attention((1, 16384, 8, 128), None, dtype, heads).row("forward", _forward)
