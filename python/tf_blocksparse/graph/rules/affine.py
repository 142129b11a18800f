"""Finds the constant scales and offsets that follow a value: biases, batch norms and layer scales.

`after` walks forwards from a value and folds each such op into one scale and one offset for each
feature. It changes nothing. Other rules put the result into a layer's weights and bias.
"""

from __future__ import annotations

import dataclasses
import math
from typing import Any

import numpy as np
import tensorflow as tf

from tf_blocksparse.graph.ir import sizes, stock_ops
from tf_blocksparse.graph.ir.constants import Array, Constant
from tf_blocksparse.graph.ir.graph import Node, Value

_LARGEST_SCALE = 1e15  # so that no sane weight overflows with it


@dataclasses.dataclass(frozen=True)
class ScaleAndOffset:
    """Says that `result` is `y * scale + offset`, where `y` is the value that the walk began at.

    `scale` and `offset` have a number for each feature. None stands for ones or for zeros.
    """

    result: Value
    nodes: list[Node]  # that compute it
    scale: Array | None = None
    offset: Array | None = None
    # The largest offset that a later scale multiplied, as it does a batch norm's mean. It is in the
    # units of `y`.
    largest_mean: float = 0.0
    # `offset` without a plain bias that was added to `y` first.
    last_offset: Array | None = None
    # As `Linear.statistics`, for `result`, if one of the nodes is a batch norm.
    statistics: Array | None = None

    def then(self, node: Node) -> ScaleAndOffset:
        """The same scale and offset, with the result one node further on."""
        return dataclasses.replace(self, result=node.outputs[0], nodes=[*self.nodes, node])

    def scaled(self, factor: Array) -> ScaleAndOffset:
        scale = np.ones_like(factor) if self.scale is None else self.scale
        offset, last, statistics = (
            None if each is None else each * factor
            for each in (self.offset, self.last_offset, self.statistics)
        )
        means = 0 if self.offset is None else self.offset / np.where(scale, scale, np.inf)
        largest = max(self.largest_mean, float(np.max(np.abs(means))))
        return ScaleAndOffset(
            self.result, self.nodes, scale * factor, offset, largest, last, statistics
        )

    def shifted(self, term: Array, may_be_bias: bool = False) -> ScaleAndOffset:
        offset = term if self.offset is None else self.offset + term
        if may_be_bias and self.scale is None and self.offset is None:
            return dataclasses.replace(self, offset=offset)
        last = term if self.last_offset is None else self.last_offset + term
        statistics = None if self.statistics is None else self.statistics + np.outer([1, 0], term)
        return dataclasses.replace(self, offset=offset, last_offset=last, statistics=statistics)

    def with_statistics(self, mean: Array, spread: Array) -> ScaleAndOffset:
        return dataclasses.replace(self, statistics=np.stack([mean, spread]))


def by_feature(y: Value, term: Value, features: int) -> Array | None:
    """The term as one number for each feature of `y`, if it is a constant that broadcasts so.

    The features may span several of the last axes.
    """
    if not term.constant or not 0 <= term.rank <= y.rank:
        return None
    trailing_shapes = (y.axes[-count:] for count in range(1, y.rank + 1))
    tail: Any = next((each for each in trailing_shapes if sizes.product(each) == features), None)
    own = term.constant.shape[-len(tail) :] if tail else ()
    if not tail or math.prod(own) != term.size or sizes.broadcast_shapes([own, tail]) != tail:
        return None
    numbers = term.constant.array().astype(np.float64).reshape(own)
    return np.broadcast_to(numbers, tail).reshape(features)


def after(
    y: Value,
    features: int,
    first: Node | None,
    *,
    through_reshapes: bool = True,
    may_scale: bool = True,
) -> ScaleAndOffset:
    """The scales and offsets that follow `y`, starting at `first`, one of its readers.

    The walk goes on for as long as each node is the only reader of the one before. It ends at the
    last scale or offset that has the dtype of `y`.
    """
    best = found = ScaleAndOffset(y, [])
    node = first
    while node and node.op and node.outputs:
        x = found.result
        if node.op == "Cast" and node.outputs[0].dtype in (y.dtype, tf.float32):
            found = found.then(node)  # Under mixed precision, a batch norm is in float32.
        elif stock_ops.is_reshape(node) and node.inputs[0] is x:
            if not through_reshapes or x.dtype != y.dtype:
                break
            found = found.then(node)
        else:
            with np.errstate(all="ignore"):
                step = _with_node(found, node, features)
            if step is None or not _has_usable_scale(step, may_scale):
                break
            found = step
        if found.result.dtype == y.dtype and not stock_ops.is_reshape(node):
            best = found
        node = found.result.sole_reader
    return best


def _has_usable_scale(found: ScaleAndOffset, may_scale: bool) -> bool:
    return found.scale is None or (may_scale and bool((abs(found.scale) < _LARGEST_SCALE).all()))


def _with_node(found: ScaleAndOffset, node: Node, features: int) -> ScaleAndOffset | None:
    """`found` with this node folded in, if the node scales or shifts by constants."""
    x = found.result
    if node.op in stock_ops.BATCH_NORMS:
        return _batch_norm(found, node, features)
    if len(node.inputs) != 2 or not stock_ops.is_elementwise(node):
        return None
    if (numbers := by_feature(x, node.other_input(x), features)) is None:
        return None
    if node.op in stock_ops.ADDITIONS:
        shifted = found.then(node).shifted(numbers, may_be_bias=True)
        statistics = _statistics_in_arithmetic(found, node.other_input(x).constant, features)
        return shifted if statistics is None else shifted.with_statistics(*statistics)
    if node.op == "Mul":
        return found.then(node).scaled(numbers)
    if node.op == "Sub" and node.inputs[0] is x:
        return found.then(node).shifted(-numbers)
    if node.op in stock_ops.DIVISIONS and node.inputs[0] is x:
        return found.then(node).scaled(1 / numbers)
    return None


def _batch_norm(found: ScaleAndOffset, node: Node, features: int) -> ScaleAndOffset | None:
    x, *parameters = node.inputs
    if x is not found.result or not stock_ops.is_inference_batch_norm(node):
        return None
    if node.attribute("data_format")[-1] != "C":
        return None
    arrays = [p.constant.array() for p in parameters if p.constant and p.shape == (features,)]
    if len(arrays) != 4 or x.rank < 1 or x.axes[-1] != features:
        return None
    gain, offset, mean, variance = (array.astype(np.float64) for array in arrays)
    scale = gain / np.sqrt(variance + node.attribute("epsilon"))
    normalised = found.then(node).shifted(-mean).scaled(scale).shifted(offset)
    return normalised.with_statistics(offset, scale * np.sqrt(variance))


def _statistics_in_arithmetic(
    found: ScaleAndOffset, term: Constant | None, features: int
) -> tuple[Array, Array] | None:
    """The mean and the spread of `found.result + term`, if that sum ends a batch norm.

    Keras 3 writes one as `x * factor + (offset - mean * factor)`, where the factor is
    `gain * rsqrt(variance + epsilon)`. The term still shows how it was computed.
    """
    parts = [each for each in term.parts() if each.size == features] if term else []
    root = next((each for each in parts if each.op == "Rsqrt"), None)
    if root is None or found.scale is None:
        return None
    variance = [each for each in root.parts() if each.size == features][-1]
    offset = next((each.operands[0] for each in parts if each.op == "Sub"), None)
    if offset and offset.size not in (1, features):
        return None
    mean = offset.array().astype(np.float64).ravel() if offset else 0
    spread = found.scale * np.sqrt(variance.array().astype(np.float64).ravel())
    return mean + np.zeros(features), spread
