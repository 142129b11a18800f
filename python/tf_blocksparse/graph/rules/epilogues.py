"""A product or a convolution takes in the scales, the bias and the activation that follow it.

Pattern: a `Linear`, then any constant scales and offsets (`affine.py`), then perhaps an activation
(`algebra.py`), with reshapes anywhere between them. Check: nothing else reads the values on the
way, and a scale neither copies a large shared weight nor leaves float16's range. Build: one
`Linear` with the scale in its weight, the offsets in its bias, and the activation.
"""

from __future__ import annotations

import collections
import dataclasses
import functools
import math
from collections.abc import Hashable
from typing import NamedTuple

import numpy as np
import tensorflow as tf

from tf_blocksparse.graph._context import Context
from tf_blocksparse.graph.ir import stock_ops
from tf_blocksparse.graph.ir.constants import Array, Constant
from tf_blocksparse.graph.ir.graph import Graph, Node, Value
from tf_blocksparse.graph.ir.operations import Linear
from tf_blocksparse.graph.rules import affine, algebra
from tf_blocksparse.graph.rules.algebra import X
from tf_blocksparse.graph.rules.rule import Rule

# A shared weight of at most this many elements may be copied, so that each use can scale its own.
_MOST_COPIED = 1 << 20
_SMALLEST_HALF_SCALE = 2.0**-6  # under that, float16 weights would lose digits

_GELU_TANH_ARGUMENT = (X + X**3 * 0.044715) * math.sqrt(2 / math.pi)
_ACTIVATIONS = {
    "relu": algebra.relu(X),
    "gelu": X * (algebra.odd("erf", X * math.sqrt(0.5)) + 1) * 0.5,
    "gelu_tanh": X * (algebra.odd("tanh", _GELU_TANH_ARGUMENT) + 1) * 0.5,
    "silu": X * algebra.sigmoid(X),
    "relu6": algebra.relu6(X),
    "hard_swish": X * algebra.relu6(X + 3) * (1 / 6),
}


class _Found(NamedTuple):
    node: Node
    linear: Linear  # with its epilogue
    result: Value


def through_reshapes(y: Value) -> Value:
    """The value that `y` becomes after any reshapes that are its only readers."""
    while (reader := y.sole_reader) and stock_ops.is_reshape(reader) and reader.inputs[0] is y:
        y = reader.outputs[0]
    return y


def activation_of(x: Value) -> tuple[str, Value] | None:
    """The name and the result of the activation that follows `x`, if nothing else reads `x`."""
    region = algebra.Region(x)
    for y, form in region.results():
        for name, known in _ACTIVATIONS.items():
            is_same = y.dtype == x.dtype and form.matches(known, algebra.rounding_of(x.dtype))
            if is_same and region.is_private(y):
                return name, y
    return None


def _match(uses: collections.Counter[Hashable], node: Node, context: Context) -> _Found | None:
    assert isinstance(node.operation, Linear)
    if node.operation.activation:
        return None
    linear, result = with_epilogue(node.operation, node.outputs[0], uses)
    return None if result is node.outputs[0] else _Found(node, linear, result)


def with_epilogue(
    layer: Linear, y: Value, uses: collections.Counter[Hashable]
) -> tuple[Linear, Value]:
    """The layer that gives `y`, with the epilogue that follows, and what it then gives."""
    linear, result = layer, y
    if linear.kind != "experts":
        outputs = linear.weight.shape[-1]
        found = affine.after(y, outputs, y.sole_reader)
        if found.scale is not None and not _may_scale(linear.weight, found.scale, uses):
            found = affine.after(y, outputs, y.sole_reader, may_scale=False)
        linear, result = _folded(linear, found), found.result
    if activation := activation_of(through_reshapes(result)):
        name, result = activation
        linear = dataclasses.replace(linear, activation=name)
    return (linear, result) if result.graph is y.graph else (layer, y)


def _may_scale(weight: Constant, scale: Array, uses: collections.Counter[Hashable]) -> bool:
    """Whether to fold the scale into the weight. `uses` counts each large weight's readers.

    A scaled weight is a new one, so a tied embedding could no longer share it.
    """
    if weight.size > _MOST_COPIED and any(uses[key] > 1 for key in _large_sources(weight)):
        return False
    if weight.dtype != tf.float16:
        return True
    peaks = abs(weight.array()).reshape(-1, len(scale)).max(0, initial=0) * abs(scale)
    return bool(peaks.max() < tf.float16.max and np.median(abs(scale)) >= _SMALLEST_HALF_SCALE)


def _large_sources(constant: Constant) -> set[Hashable]:
    """The keys of the large weights that the constant is computed from."""
    return {part.key for part in constant.parts() if not part.operands and part.size > _MOST_COPIED}


def _folded(linear: Linear, found: affine.ScaleAndOffset) -> Linear:
    """The layer with this scale in its weight, and this offset in its bias."""
    bias = linear.bias.array().astype(np.float64) if linear.bias else None
    if found.scale is not None:
        weight, scale = linear.weight, Constant.of(found.scale, tf.float32)
        scaled = weight.derive("Scale", None, weight.shape, _scaled, [scale])
        offset, statistics = (
            None if each is None else Constant.of(each, tf.float32)
            for each in (found.last_offset, found.statistics)
        )
        linear = dataclasses.replace(
            linear, weight=scaled, standardising_offset=offset, statistics=statistics
        )
        bias = None if bias is None else bias * found.scale
    terms = [term for term in (bias, found.offset) if term is not None]
    return dataclasses.replace(linear, bias=Constant.of(sum(terms), tf.float32) if terms else None)


def _scaled(weight: Array, scale: Array) -> Array:
    return np.asarray(weight * scale, weight.dtype)


def _build(found: _Found, context: Context) -> None:
    node, linear, result = found
    (y,) = node.copy(node.inputs, [node.outputs[0].shape], operation=linear).outputs
    assert isinstance(node.operation, Linear)
    if linear.weight is not node.operation.weight:
        context.notes.gained("batch norm or other fixed scale: folded into the weights")
    replace_with_epilogue(node.outputs[0], result, y)


def replace_with_epilogue(old: Value, result: Value, y: Value) -> None:
    """Puts `y`, which has the shape of `old`, in the place of the `result` of its epilogue."""
    reshapes = _reshapes_between(old, result)
    # What reads the old result's sizes would otherwise keep the old layer running too.
    old.replace(y)
    # The reshapes on the way may have sizes that only they can tell, so they are made again.
    for reshape in reshapes:
        (y,) = reshape.copy([y, *reshape.inputs[1:]], [reshape.outputs[0].shape]).outputs
        reshape.outputs[0].replace(y)
    result.replace(y)


def _reshapes_between(first: Value, last: Value) -> list[Node]:
    reshapes = []
    value = last
    while value is not first:
        if value.node and stock_ops.is_reshape(value.node):
            reshapes.append(value.node)
        value = next(x for x in value.inputs if not x.constant)
    return reshapes[::-1]


def take_epilogues(graph: Graph, context: Context) -> None:
    uses = collections.Counter(
        key
        for node in graph.walk()
        for key in {key for constant in node.constants() for key in _large_sources(constant)}
    )
    Rule(["Linear"], functools.partial(_match, uses), _build)(graph, context)
