"""`bs.layer_norm` and `bs.rms_norm` against a plain op and against Keras's layers."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import keras
import tensorflow as tf

import tf_blocksparse as bs
from benchmarks import harness, peers
from benchmarks.harness import Baseline, Line, Row, normal, traced

TITLE = "Norms"
KINDS = ("layer", "rms")
DTYPES = ("float32", "bfloat16")
SHAPES = ((4096, 768), (1024, 4096), (16384, 1024))
EPSILON = 1e-5


@dataclass(frozen=True)
class Norm:
    kind: str
    shape: tuple[int, int]
    dtype: str

    def row(self, family: str, work: str, measure: Callable[[Norm, int], list[Line]]) -> Row:
        name = f"{family} {self.kind} {self.shape[0]}x{self.shape[1]} {self.dtype} {work}"
        return Row(name, functools.partial(measure, self))

    def data(self) -> tf.Tensor:
        return normal(self.shape, self.dtype)

    def parameters(self) -> list[tf.Tensor]:
        """gamma, and beta for a layer norm."""
        return [normal(self.shape[1:]) for _ in range(2 if self.kind == "layer" else 1)]

    @property
    def size(self) -> int:
        return int(self.shape[0] * self.shape[1] * tf.as_dtype(self.dtype).size)

    @property
    def tolerance(self) -> float:
        return harness.TOLERANCES[self.dtype]

    def ours(self, x: tf.Tensor, *parameters: tf.Tensor) -> tf.Tensor:
        norm: Callable[..., tf.Tensor] = bs.layer_norm if self.kind == "layer" else bs.rms_norm
        return norm(x, *parameters, epsilon=EPSILON)

    def maths(self, x: tf.Tensor, gamma: tf.Tensor, beta: Any = 0.0) -> tf.Tensor:
        """The norm in stock ops, left in gamma's dtype."""
        x = tf.cast(x, gamma.dtype)
        if self.kind == "layer":
            x -= tf.reduce_mean(x, -1, keepdims=True)
        return x * tf.math.rsqrt(tf.reduce_mean(x * x, -1, keepdims=True) + EPSILON) * gamma + beta

    def keras_layer(self) -> Callable[..., tf.Tensor]:
        layers = {"layer": keras.layers.LayerNormalization, "rms": keras.layers.RMSNormalization}
        policy = self.dtype if self.dtype == "float32" else f"mixed_{self.dtype}"
        layer = layers[self.kind](epsilon=EPSILON, dtype=policy)
        layer.build(self.shape)
        return lambda x, *parameters: layer.stateless_call(parameters, [], x)[0]


def _forward(norm: Norm, rounds: int) -> list[Line]:
    inputs = [norm.data(), *norm.parameters()]
    within = 1.33 if norm.dtype == "float32" else 1.5
    traffic = harness.moving(norm.size, 1)
    baselines = [Baseline("moving its bytes", traffic, within=within, same_result=False)]

    def in_torch(torch: Any, x: Any, *parameters: Any) -> harness.Run:
        function = getattr(torch.nn.functional, f"{norm.kind}_norm")
        return functools.partial(function, x, norm.shape[1:], *parameters, eps=EPSILON)

    if norm.shape == SHAPES[0]:
        op = "LayerNormalization" if norm.kind == "layer" else "RMSNormalization"
        baselines += peers.pytorch(f"`{norm.kind}_norm`", in_torch, inputs)
        baselines += peers.onnx_runtime(op, *inputs, epsilon=EPSILON)
    return harness.compare(
        traced(norm.ours, *inputs),
        baselines,
        rounds,
        exact=harness.in_float64(norm.maths, *inputs),
        tolerance=norm.tolerance,
        traffic=traffic,
    )


def _gradients(norm: Norm, rounds: int) -> list[Line]:
    inputs = [norm.data(), *norm.parameters(), norm.data()]
    stock = harness.with_gradients(norm.keras_layer())
    return harness.compare(
        traced(harness.with_gradients(norm.ours), *inputs),
        [
            Baseline("Keras, XLA", traced(stock, *inputs, xla=True), faster=2.5),
            Baseline("Keras", traced(stock, *inputs), faster=5),
        ],
        rounds,
        exact=harness.in_float64(harness.with_gradients(norm.maths), *inputs),
        tolerance=norm.tolerance,
        traffic=harness.moving(norm.size, 1, 2),
    )


def rows() -> Iterator[Row]:
    for case in itertools.product(KINDS, SHAPES, (*DTYPES, "float16")):
        yield Norm(*case).row("norm", "forward", _forward)
    for case in itertools.product(KINDS, SHAPES, DTYPES):
        yield Norm(*case).row("norm", "gradients", _gradients)
