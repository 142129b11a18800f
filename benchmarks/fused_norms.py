"""`bs.fused_norm` against the same maths under XLA."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Iterator
from typing import Any

import tensorflow as tf

import tf_blocksparse as bs
from benchmarks import harness
from benchmarks.harness import Baseline, Line, Row, normal, traced
from benchmarks.norms import DTYPES, EPSILON, KINDS, Norm

TITLE = "Fused norms"
_XLA = "the same maths, XLA"


def _inputs(norm: Norm) -> list[tf.Tensor]:
    return [norm.data(), normal(norm.shape[1:]), norm.data(), *norm.parameters()]


def _ours(norm: Norm, save: str = "input") -> Callable[..., Any]:
    def run(x: tf.Tensor, bias: tf.Tensor, residual: tf.Tensor, *parameters: tf.Tensor) -> Any:
        return bs.fused_norm(
            x, *parameters, kind=norm.kind, epsilon=EPSILON, bias=bias, residual=residual, save=save
        )[:2]

    return run


def _maths(norm: Norm) -> Callable[..., Any]:
    def run(x: tf.Tensor, bias: tf.Tensor, residual: tf.Tensor, *parameters: tf.Tensor) -> Any:
        total = tf.cast(x, bias.dtype) + bias + tf.cast(residual, bias.dtype)
        return tf.cast(norm.maths(total, *parameters), x.dtype), tf.cast(total, x.dtype)

    return run


def _forward(norm: Norm, rounds: int) -> list[Line]:
    inputs, traffic = _inputs(norm), harness.moving(norm.size, 1, 1)
    return harness.compare(
        traced(_ours(norm), *inputs),
        [
            Baseline("moving its bytes", traffic, within=1.4, same_result=False),
            Baseline(_XLA, traced(_maths(norm), *inputs, xla=True), faster=1),
        ],
        rounds,
        exact=harness.in_float64(_maths(norm), *inputs),
        tolerance=norm.tolerance,
        traffic=traffic,
    )


def _gradients(norm: Norm, rounds: int, save: str = "input") -> list[Line]:
    inputs = [*_inputs(norm), norm.data(), norm.data()]
    inputs[3] = 1 + 0.1 * inputs[3]  # save="output" divides by the gain, so keep it off zero
    maths = harness.with_gradients(_maths(norm), 2)

    def ours(save: str) -> harness.Run:
        return traced(harness.with_gradients(_ours(norm, save), 2), *inputs)

    if save == "input":
        baseline = Baseline(_XLA, traced(maths, *inputs, xla=True), faster=2.5)
    else:
        baseline = Baseline('`save="input"`', ours("input"), within=1.15)
    return harness.compare(
        ours(save),
        [baseline],
        rounds,
        exact=harness.in_float64(maths, *inputs),
        tolerance=norm.tolerance,
        traffic=harness.moving(norm.size, 1, 1, 3),
    )


def _int8(norm: Norm, rounds: int) -> list[Line]:
    def ours(x: tf.Tensor, gamma: tf.Tensor) -> Any:
        result = bs.fused_norm(
            x, gamma, kind=norm.kind, epsilon=EPSILON, quantize="int8", keep_unquantized=False
        )
        return result.quantized, result.scale

    def maths(x: tf.Tensor, gamma: tf.Tensor) -> Any:
        y = norm.maths(x, gamma)
        scale = tf.reduce_max(tf.abs(y), -1) / 127
        return tf.cast(tf.round(y / scale[:, None]), tf.int8), scale

    inputs = [norm.data(), *norm.parameters()]
    width = inputs[0].dtype.size
    return harness.compare(
        traced(ours, *inputs),
        [
            Baseline("`bs.rms_norm`", traced(norm.ours, *inputs), within=1.2, same_result=False),
            Baseline(_XLA, traced(maths, *inputs, xla=True), faster=1.5),
        ],
        rounds,
        exact=[tf.cast(value, tf.float64) for value in harness.in_float64(maths, *inputs)],
        # A quotient within float32's error of a half may round either way.
        tolerance=max(1e-3, norm.tolerance),
        traffic=harness.moving(norm.size // width, width),
    )


def rows() -> Iterator[Row]:
    shapes = ((4096, 768), (16384, 1024))
    works: dict[str, Callable[[Norm, int], list[Line]]] = {
        "residual forward": _forward,
        "residual gradients": _gradients,
        "residual save=output": functools.partial(_gradients, save="output"),
    }
    for work, measure in works.items():
        for case in itertools.product(KINDS, shapes, DTYPES):
            yield Norm(*case).row("fused", work, measure)
    for shape, dtype in itertools.product(shapes, DTYPES):
        yield Norm("rms", shape, dtype).row("fused", "int8", _int8)
