"""A product takes in the bias and the activation that follow it."""

from __future__ import annotations

import dataclasses
import math
from typing import Any, NamedTuple

import numpy as np

from tf_blocksparse.graph._context import Context
from tf_blocksparse.graph.ir import sizes, stock_ops
from tf_blocksparse.graph.ir.constants import Constant
from tf_blocksparse.graph.ir.graph import Node, Value
from tf_blocksparse.graph.ir.operations import Linear
from tf_blocksparse.graph.rules import algebra
from tf_blocksparse.graph.rules.algebra import X
from tf_blocksparse.graph.rules.rule import Rule

_ACTIVATIONS = {
    "relu": algebra.relu(X),
    "gelu": X * (algebra.odd("erf", X * math.sqrt(0.5)) + 1) * 0.5,
    "gelu_tanh": X
    * (algebra.odd("tanh", (X + X**3 * 0.044715) * math.sqrt(2 / math.pi)) + 1)
    * 0.5,
    "silu": X * algebra.sigmoid(X),
}


class _Found(NamedTuple):
    node: Node
    linear: Linear  # with its epilogue
    result: Value


def through_reshapes(y: Value) -> Value:
    while (reader := y.sole_reader) and stock_ops.is_reshape(reader) and reader.inputs[0] is y:
        y = reader.outputs[0]
    return y


def added_to(y: Value) -> tuple[Value, Value] | None:
    """The term and the sum, if all that reads `y` is an addition."""
    reader = y.sole_reader
    if reader and reader.op in stock_ops.ADDITIONS and stock_ops.is_elementwise(reader):
        return reader.other_input(y), reader.outputs[0]
    return None


def as_bias(y: Value, term: Value, outputs: int) -> Constant | None:
    """The term as one value for each of a product's outputs, or None if it varies by row."""
    if not term.constant or not 0 <= term.rank <= y.rank:
        return None
    tails = (y.axes[-count:] for count in range(1, y.rank + 1))
    tail: Any = next((each for each in tails if sizes.product(each) == outputs), None)
    own = term.constant.shape[-len(tail) :] if tail else ()
    if not tail or math.prod(own) != term.size or sizes.broadcast_shapes([own, tail]) != tail:
        return None
    bias = term.constant.as_float32().reshaped(own)
    if bias.size != outputs:
        bias = bias.derive("Broadcast", tail, tail, lambda array: np.broadcast_to(array, tail))
    return bias.reshaped([outputs])


def _activation_of(x: Value) -> tuple[str, Value] | None:
    """Its name and its result, if nothing else reads `x`."""
    region = algebra.Region(x)
    for y, form in region.results():
        for name, known in _ACTIVATIONS.items():
            is_same = y.dtype == x.dtype and form.matches(known, algebra.rounding_of(x.dtype))
            if is_same and region.is_private(y):
                return name, y
    return None


def _match(node: Node, context: Context) -> _Found | None:
    linear = node.operation
    assert isinstance(linear, Linear)
    if linear.window or linear.activation:
        return None
    result = node.outputs[0]
    y = through_reshapes(result)
    while linear.kind == "product" and (addition := added_to(y)):
        term, total = addition
        if not (bias := as_bias(y, term, linear.weight.shape[-1])):
            break
        if linear.bias:
            bias = bias.derive("Add", None, bias.shape, np.add, [linear.bias])
        linear, result = dataclasses.replace(linear, bias=bias), total
        y = through_reshapes(result)
    if found := _activation_of(y):
        linear, result = dataclasses.replace(linear, activation=found[0]), found[1]
    is_local = result.graph is node.graph
    return _Found(node, linear, result) if result is not node.outputs[0] and is_local else None


def _build(found: _Found, context: Context) -> None:
    node, linear, result = found
    (y,) = node.copy(node.inputs, [node.outputs[0].shape], operation=linear).outputs
    # The reshapes on the way may have sizes that only they can tell, so they are made again.
    steps = []
    value = result
    while value is not node.outputs[0]:
        steps += [value.node] if stock_ops.is_reshape(value.node) else []
        value = next(x for x in value.inputs if not x.constant)
    for step in reversed(steps):
        assert step
        (y,) = step.copy([y, *step.inputs[1:]], [step.outputs[0].shape]).outputs
        step.outputs[0].replace(y)
    result.replace(y)


RULE = Rule(["Linear"], _match, _build)
