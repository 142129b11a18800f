"""Estimates the moments of each convolution's inputs, from the statistics that batch norms hold.

A batch norm says what mean and spread each channel has after it. Taking the channels to be normally
distributed, those can be followed through activations and sums to the next convolution (Nagel et
al., 2019), and the weights say how the channels are correlated. No data is needed.

The estimates only choose which way each weight is rounded. A poor one costs a little precision,
and cannot make a result wrong.
"""

from __future__ import annotations

import collections
import math
from collections.abc import Container, Iterator
from typing import NamedTuple

import numpy as np
import tensorflow as tf

from tf_blocksparse import _internals
from tf_blocksparse.graph.ir import stock_ops
from tf_blocksparse.graph.ir.constants import Array
from tf_blocksparse.graph.ir.graph import Graph, Node, Value
from tf_blocksparse.graph.ir.operations import Linear, Pool
from tf_blocksparse.graph.rules.images.windows import convolution_of
from tf_blocksparse.reference._epilogue import activate

_MOST_CHANNELS = 4096  # A covariance of that many takes 64 MB.
_POINTS, _WEIGHTS = np.polynomial.hermite_e.hermegauss(48)  # for means over a normal distribution
_WEIGHTS /= _WEIGHTS.sum()


class Moments(NamedTuple):
    """Of the channels of an image."""

    mean: Array
    covariance: Array


def input_moments(graph: Graph, wanted: Container[Node]) -> Iterator[tuple[Node, Array]]:
    """Yields the `wanted` convolutions, each with the mean product of each pair of its inputs.

    They must have no groups. One whose inputs come from no batch norm is left out.
    """
    nodes = list(graph.walk())
    readers_left = collections.Counter(x for node in nodes for x in node.inputs)
    known: dict[Value, Moments] = {}
    for node in nodes:
        inputs = [known.get(x) for x in node.inputs]
        linear, products = convolution_of(node), None
        with np.errstate(all="ignore"):  # What overflows is dropped below.
            result = _after_convolution(linear, inputs) if linear else _after_op(node, inputs)
            if linear and inputs[0] and node in wanted:
                products = _products(linear, inputs[0])
        if products is not None and np.isfinite(products).all():
            yield node, products
        if result and all(np.isfinite(each).all() for each in result):
            known[node.outputs[0]] = result
        readers_left.subtract(node.inputs)
        for x in node.inputs:
            if not readers_left[x]:
                known.pop(x, None)


def _after_op(node: Node, inputs: list[Moments | None]) -> Moments | None:
    first = inputs[0] if inputs else None
    if first is None or not node.outputs or (node.outputs[0].shape or ())[-1:] != first.mean.shape:
        return None
    if node.op in stock_ops.ADDITIONS:
        return _sum(first, inputs[1])
    if node.op in ("Relu", "Relu6"):
        return _activated(first, node.op.lower())
    keeps_values = node.op in ("Cast", "Identity", "Pad") or stock_ops.is_reshape(node)
    return first if keeps_values or isinstance(node.operation, Pool) else None


def _sum(first: Moments, second: Moments | None) -> Moments | None:
    """Takes the terms to be independent."""
    if second is None or first.mean.shape != second.mean.shape:
        return None
    return Moments(first.mean + second.mean, first.covariance + second.covariance)


def _activated(z: Moments, activation: str, slopes: Array | None = None) -> Moments:
    spread = np.sqrt(z.covariance.diagonal())
    with _internals.eagerly():
        y = activate(tf.constant(z.mean + np.outer(_POINTS, spread)), activation, slopes).numpy()
    mean = _WEIGHTS @ y
    # Correlations pass through the straight line that fits the activation best.
    gains = np.float32(_ratio((_WEIGHTS * _POINTS) @ y, spread))
    covariance = z.covariance * np.outer(gains, gains)
    np.fill_diagonal(covariance, _WEIGHTS @ (y - mean) ** 2)
    return Moments(mean, covariance)


def _by_tap(linear: Linear) -> Array:
    """The kernel as `[taps, inputs of one group, outputs]`."""
    *taps, inputs, outputs = linear.weight.shape
    return linear.weight.as_float32().array().reshape(math.prod(taps), inputs, outputs)


def _after_convolution(linear: Linear, inputs: list[Moments | None]) -> Moments | None:
    x = _after_convolution(linear.expansion, inputs) if linear.expansion else inputs[0]
    *_, channels, outputs = linear.weight.shape
    if linear.statistics is None or outputs > _MOST_CHANNELS:
        return None
    mean, spread = linear.statistics.array()
    matrix = _by_tap(linear).sum(0)  # Neighbouring positions are taken to be equal.
    if linear.groups == 1:
        covariance = matrix.T @ (x.covariance @ matrix if x else matrix)
    elif x and channels == 1 and outputs == linear.groups:
        covariance = x.covariance * np.outer(matrix, matrix)
    else:
        covariance = np.eye(outputs, dtype=np.float32)
    factors = _ratio(abs(spread), np.sqrt(covariance.diagonal()))
    covariance *= np.outer(factors, factors)
    np.fill_diagonal(covariance, spread**2)
    z: Moments | None = Moments(mean, covariance)
    if z and linear.has_residual:
        z = _sum(z, inputs[-1])
    if z and linear.activation:
        z = _activated(z, linear.activation, linear.slopes.array() if linear.slopes else None)
    return z


def _products(linear: Linear, x: Moments) -> Array:
    """The mean product of each pair of inputs, weighted by the harm that its errors do.

    Both estimates of the mean count, since either may be off. Each input gets some more variance,
    so that no weight's error is taken to be harmless. The factors here and in `_fitted_mean` were
    chosen on six pretrained classifiers, and matter little.
    """
    variances = x.covariance.diagonal()
    means = np.array([x.mean, _fitted_mean(linear, x)], np.float32)
    products = x.covariance + (means.T * np.array([0.1, 0.3], np.float32)) @ means
    return np.asarray(products + np.diag(0.2 * (variances + variances.mean())), np.float32)


def _fitted_mean(linear: Linear, x: Moments) -> Array:
    """Corrects the inputs' means by those of the outputs, which a batch norm has measured."""
    if linear.statistics is None:
        return x.mean
    output_means, spreads = linear.statistics.array().astype(np.float64)
    by_tap = _by_tap(linear)
    matrix = by_tap.sum(0)
    misses = output_means - (linear.bias.array() if linear.bias else 0) - x.mean @ matrix
    # How far off each input's mean may be, and each output's. At an image's border some taps read
    # padding, which adds to the second.
    sizes = abs(x.mean) + 0.3 * np.sqrt(x.covariance.diagonal())
    input_doubts, output_doubts = sizes + 0.1 * sizes.mean(), 0.03 * abs(spreads)
    if len(by_tap) > 1:
        output_doubts += 0.1 * np.linalg.norm(np.float32(sizes) @ by_tap, axis=0)
    effects = input_doubts.astype(np.float64)[:, None] * matrix
    # The second term keeps the system regular where an output has next to no spread.
    weights = _ratio(1, output_doubts + 1e-4 * np.linalg.norm(effects, axis=0))
    steps = _ridge_regression((effects * weights).T, misses * weights)
    return np.asarray(x.mean + steps.clip(-1, 1) * input_doubts)


def _ridge_regression(a: Array, b: Array) -> Array:
    """The `x` with the least `|a x - b|^2 + |x|^2`, from the smaller of its two linear systems."""
    rows, columns = a.shape
    if columns < rows:
        return np.linalg.solve(a.T @ a + np.eye(columns), a.T @ b)
    return np.asarray(a.T @ np.linalg.solve(a @ a.T + np.eye(rows), b))


def _ratio(numerator: Array | float, denominator: Array) -> Array:
    """Zero where the denominator is, as for a channel that never varies."""
    return np.asarray(numerator / np.where(denominator > 0, denominator, np.inf))
