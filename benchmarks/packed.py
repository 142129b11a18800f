"""`bs.matmul` on packed weights, against ONNX Runtime's prepacked products."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Iterator

import numpy as np
import tensorflow as tf

import tf_blocksparse as bs
from benchmarks import harness, peers
from benchmarks.harness import Baseline, Line, Row, normal, traced
from benchmarks.machine import peak_flops

TITLE = "Packed weights"
SHAPES = (768, 768), (768, 3072), (3072, 768), (4096, 4096)
# The error of int8 weights alone is under 1%.
_INT8_TOLERANCE = 0.03


def _product(shape: tuple[int, int], rows: int, kind: str, rounds: int) -> list[Line]:
    layout = bs.BlockLayout.random(shape, 16, 0.25 if "25%" in kind else 1.0)
    blocks = normal(layout.weight_shape, stddev=shape[0] ** -0.5)
    matrix, is_int8 = layout.unpack(blocks), "int8" in kind
    weights = bs.prepack(blocks, layout, quantize="int8" if is_int8 else None)
    # As a transformer's activations, which have a few huge channels.
    huge = np.isin(range(shape[0]), np.random.default_rng(0).choice(shape[0], 6))
    x = normal([rows, shape[0]]) * np.where(huge, 50, 1).astype(np.float32)
    # A call of a tf.function takes some 100 µs, which a model pays once and not for each product.
    repeats = max(1, 2**30 // (rows * shape[0] * shape[1]))
    zero = tf.zeros([])

    def ours() -> tf.Tensor:
        y = bs.matmul(x, weights)
        for _ in range(repeats - 1):  # each waits for the last, so that none is dropped
            y = bs.matmul(x, weights, bias=y[0] * zero)
        return y

    if is_int8:
        target = 1.05 if layout.density == 1 else 3.0
        baselines = peers.onnx_runtime_int8(x, matrix, target)
    else:
        baselines = peers.onnx_runtime("MatMul", x, matrix, faster=1.05)
    baselines = baselines or [Baseline("`tf.matmul`", traced(tf.matmul, x, matrix))]
    exact, run = harness.in_float64(tf.matmul, x, matrix), traced(ours)
    lines = harness.compare(
        run,
        baselines,
        rounds,
        exact=exact,
        tolerance=_INT8_TOLERANCE if is_int8 else 1e-5,
        traffic=harness.moving(64, 1),
        arithmetic=2 * rows * int(tf.size(blocks)) / peak_flops("float32") / (1 + is_int8),
        repeats=repeats,
    )
    if kind != "int8 dense" or baselines[0].same_result:
        return lines
    mine, its = (
        float(np.linalg.norm(np.squeeze(y) - exact[0]) / np.linalg.norm(exact[0]))
        for y in (run(), baselines[0].run())
    )
    cells = f"{mine:.2%}", "its error", f"{its:.2%}", f"{mine / its:.2f}x", "at most 0.5x"
    return [*lines, harness.beside(lines[0], *cells, mine <= its / 2)]


def _chain(dtype: str, rounds: int) -> list[Line]:
    """256 MiB of weights, which no cache here holds."""
    size, is_int8 = 4096, dtype == "int8"
    data = "float32" if is_int8 else dtype
    matrices = (normal([size, size], data, size**-0.5) for _ in range(16 if is_int8 else 8))
    chain = [bs.prepack(matrix, quantize="int8" if is_int8 else None) for matrix in matrices]
    x = exact = normal([1, size], data)
    for weights in chain:
        exact = tf.cast(exact, tf.float64) @ tf.cast(weights.unpack(), tf.float64)
    words = [normal([weights.nbytes // 4]) for weights in chain]
    read = traced(lambda: [tf.reduce_sum(each) for each in words])
    return harness.compare(
        traced(lambda: functools.reduce(bs.matmul, chain, x)),
        [Baseline("reading their bytes", read, 0.8, same_result=False)],
        rounds,
        exact=[exact],
        tolerance=_INT8_TOLERANCE,
        traffic=read,
    )


def rows() -> Iterator[Row]:
    kinds = "float32 dense", "int8 dense", "int8 25%"
    sizes = [*itertools.product(SHAPES, (32, 128, 1024)), ((1024, 2560), 640)]
    for kind, (shape, count) in itertools.product(kinds, sizes):
        name = f"packed {kind} {shape[0]}x{shape[1]} rows={count}"
        yield Row(name, functools.partial(_product, shape, count, kind))
    for dtype in "int8", "float16", "bfloat16":
        yield Row(f"packed {dtype} chain rows=1", functools.partial(_chain, dtype))
