"""Evens out the few features of a product's input that are out of scale."""

from __future__ import annotations

import dataclasses
import functools

import numpy as np

from tf_blocksparse.graph._context import Context
from tf_blocksparse.graph.ir import build
from tf_blocksparse.graph.ir.constants import Array, Constant
from tf_blocksparse.graph.ir.graph import Graph, Node, Value
from tf_blocksparse.graph.ir.operations import Linear, Norm

_HUGE_GAIN = 4  # times the median of a norm's gains
_OUTLYING_ROW = 32  # times the median size of a weight's rows


def equalise(graph: Graph, x: Value, nodes: list[Node], context: Context) -> None:
    """Moves scale from the few huge features of `x` into the weights of the products that read it.

    This is SmoothQuant (Xiao et al., 2023), with a norm's gains and the weights' rows in the place
    of calibration data. The factors are powers of two, which round nothing.
    """
    products = [node.operation for node in nodes if isinstance(node.operation, Linear)]
    factors = _factors_from_gains(x, products[0].weight.shape[0])
    rows = functools.reduce(np.maximum, (row_sizes(each.weight, context) for each in products))
    factors *= _factors_from_rows(rows * factors)
    if x.dtype.size < 4:
        factors = factors.clip(2.0**-6, 2.0**6)  # 16 bits have little range to spare
    if (factors == 1).all():
        return
    scaled = build.elementwise(graph, "Mul", x, build.constant(1 / factors, x.dtype))
    column = Constant.of(factors[:, None], x.dtype)
    for node, linear in zip(nodes, products, strict=True):
        weight = linear.weight.derive("Mul", None, linear.weight.shape, np.multiply, [column])
        if context.int8:
            context.int8.sources[weight.key] = linear.weight.key
        node.inputs[0], node.operation = scaled, dataclasses.replace(linear, weight=weight)
    context.notes.gained("features of unusual scale: evened out for int8")


def _factors_from_gains(x: Value, width: int) -> Array:
    """What to divide each feature by, if `x` comes from a norm with some huge gains."""
    while x.node and x.node.type in ("Cast", "Identity", "Reshape", "StridedSlice"):
        x = x.inputs[0]
    norm = x.node.operation if x.node and x is x.node.outputs[0] else None
    if not isinstance(norm, Norm) or norm.gain.size != width:
        return np.ones(width)
    gains = abs(norm.gain.array().astype(np.float64))
    if not 0 < (median := np.median(gains)) < gains.max() / _HUGE_GAIN:
        return np.ones(width)
    # The square root of each gain's excess moves into the weights.
    return np.asarray(2 ** np.round(np.log2(np.clip(gains / median, 1, 64)) / 2))


def _factors_from_rows(rows: Array) -> Array:
    """What to divide each feature by, from the sizes of the weights' rows.

    A feature whose weights are tiny is likely to be huge, and the other way round.
    """
    if not rows.any():
        return np.ones(len(rows))
    ratios = np.where(rows > 0, np.median(rows[rows > 0]) / np.where(rows > 0, rows, 1), 1)
    is_outlier = (ratios > _OUTLYING_ROW) | (ratios < 1 / _OUTLYING_ROW)
    return np.where(is_outlier, 2 ** np.round(np.log2(ratios)).clip(-40, 40), 1)


def row_sizes(weight: Constant, context: Context) -> Array:
    """The root mean square of each input's weights."""

    def measure() -> Array:
        values = weight.as_float32().array().reshape(-1, *weight.shape[-2:])
        squares = np.einsum("gij,gij->i", values, values) / (weight.size / weight.shape[-2])
        return np.asarray(np.nan_to_num(np.sqrt(squares), posinf=0))

    return context.store.once(("row sizes", weight.key), measure)
