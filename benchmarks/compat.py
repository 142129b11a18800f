"""The calls of `tf_blocksparse.compat` against their native forms."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator
from typing import Any

import tensorflow as tf

import tf_blocksparse as bs
from benchmarks import harness
from benchmarks.harness import Baseline, Line, Row, normal, traced
from benchmarks.machine import peak_flops
from tf_blocksparse import compat

TITLE = "The compat layer"


def _work(forward: Callable[..., tf.Tensor], gradients: bool) -> Callable[..., Any]:
    return harness.with_gradients(forward) if gradients else forward


def _matmul(axis: int, batch: int, gradients: bool, rounds: int) -> list[Line]:
    op = compat.BlocksparseMatMul(bs.BlockLayout.random((128, 128), 1, 0.1).mask, 32, axis)
    x, weights = normal(op.i_shape(batch)), normal(op.w_shape, stddev=0.05)
    upstream = [normal(op.o_shape(batch))] * gradients
    layout, blocks = op.to_native(weights)

    def turn(x: tf.Tensor) -> tf.Tensor:
        return x if axis else tf.transpose(x)

    def dense(x: tf.Tensor, weights: tf.Tensor) -> tf.Tensor:
        return turn(turn(x) @ layout.unpack(op.to_native(weights)[1]))

    product = _work(lambda x, blocks: bs.matmul(x, blocks, layout), gradients)
    native = traced(product, turn(x), blocks, *map(turn, upstream))
    return harness.compare(
        traced(_work(op, gradients), x, weights, *upstream),
        [Baseline("`bs.matmul`", native, within=1.15 if axis else 1.35, same_result=False)],
        rounds,
        exact=harness.in_float64(_work(dense, gradients), x, weights, *upstream),
        tolerance=1e-5,
        traffic=harness.moving(4 * op.C * batch, 1),
        arithmetic=op.flops * batch * (3 if gradients else 1) / peak_flops("float32"),
    )


def _conv(step: int, gradients: bool, rounds: int) -> list[Line]:
    groups = [[range(step * b, step * b + 32)] * 2 for b in range(8)]
    op = compat.BlocksparseConv(groups, (3, 3), (28, 28))
    x, weights = normal([8, op.C, 28, 28]), normal(op.f_shape(), stddev=0.05)
    upstream = [normal(x.shape)] * gradients
    layout, filters, keywords = op.to_native(weights)

    def dense(weights: tf.Tensor, x: tf.Tensor) -> tf.Tensor:
        kernel = layout.unpack(op.to_native(weights)[1])
        y = tf.nn.conv2d(tf.transpose(x, [0, 2, 3, 1]), kernel, 1, "SAME")
        return tf.transpose(y, [0, 3, 1, 2])

    product = _work(lambda filters, x: bs.conv(x, filters, layout, **keywords), gradients)
    native = traced(product, filters, x, *upstream)
    return harness.compare(
        traced(_work(op, gradients), weights, x, *upstream),
        [Baseline("`bs.conv`", native, within=1.35, same_result=False)],
        rounds,
        exact=harness.in_float64(_work(dense, gradients), weights, x, *upstream),
        tolerance=1e-5,
        traffic=harness.moving(4 * int(tf.size(x)), 1),
        arithmetic=op.flops * 8 * (3 if gradients else 1) / peak_flops("float32"),
    )


def rows() -> Iterator[Row]:
    for gradients, work in enumerate(("forward", "gradients")):
        for axis, batch in ((1, 512), (1, 16), (0, 512), (0, 16)):
            name = f"compat 4096x4096 10% axis={axis} batch={batch} {work}"
            yield Row(name, functools.partial(_matmul, axis, batch, bool(gradients)))
        for step, pattern in ((32, "diagonal"), (16, "overlapping")):
            name = f"compat 8 groups of 32x32 {pattern} 8x28x28 {work}"
            yield Row(name, functools.partial(_conv, step, bool(gradients)))
