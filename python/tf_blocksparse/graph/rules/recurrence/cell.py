"""Translates the step of an RNN, op by op, into the instructions of a cell.

An instruction gives one value for each unit. A step's tensors are often several gates wide, so each
is translated once for each of its slices that is used.
"""

from __future__ import annotations

import functools

import numpy as np
import tensorflow as tf

from tf_blocksparse.graph.ir import sizes, stock_ops
from tf_blocksparse.graph.ir.constants import Array, Constant, side_by_side
from tf_blocksparse.graph.ir.graph import Graph, Node, Value
from tf_blocksparse.graph.ir.operations import Linear
from tf_blocksparse.graph.ir.sizes import Size
from tf_blocksparse.graph.rules.rule import NoMatch
from tf_blocksparse.reference._elementwise import MOST_INSTRUCTIONS, Instruction, Kind

_DIRECT = {
    **dict.fromkeys((*stock_ops.ADDITIONS, "BiasAdd"), Kind.ADD),
    "Maximum": Kind.MAXIMUM,
    "Minimum": Kind.MINIMUM,
    "Mul": Kind.MULTIPLY,
    "Sigmoid": Kind.SIGMOID,
    "Sub": Kind.SUBTRACT,
    "Tanh": Kind.TANH,
}
_LIMITS = {"Relu": (0,), "Relu6": (0, 6)}


class Products:
    """The products of one value, whose weights are laid side by side."""

    def __init__(self) -> None:
        self.x: Value | None = None
        self._weights: dict[Node, Constant] = {}

    def first_column(self, node: Node, x: Value, weight: Constant) -> int:
        if self.x not in (None, x):
            raise NoMatch("its step multiplies more than one input and one state")
        self.x = x
        self._weights.setdefault(node, weight)
        before = list(self._weights)[: list(self._weights).index(node)]
        return sum(self._weights[each].shape[1] for each in before)

    def weight(self) -> Constant:
        weights = list(self._weights.values())
        return weights[0] if len(weights) == 1 else side_by_side(weights)


class Cell:
    """The instructions so far, and all that they read."""

    def __init__(self, body: Graph, states: list[Value], units: int) -> None:
        self._body, self._units = body, units
        self.states = list(states)  # Tensors from outside the loop join these, and never change.
        self.instructions: list[Instruction] = []
        self.constants: list[Array] = []
        self.of_input, self.of_state = Products(), Products()
        self.mask: Value | None = None  # one boolean for each example
        self.ones: list[Value] = []  # from outside the loop, and left out

    def translate(self, value: Value, start: int = 0) -> int:
        """The number of the instruction that gives the value's columns from `start` on."""
        if value.dtype != tf.float32:
            raise NoMatch(f"its step is in {value.dtype.name}")
        if value.constant and value.size == (value.axes[-1] if value.rank else 1):
            numbers = value.constant.array().ravel()
            return self._constant(numbers if value.size == 1 else numbers[start:][: self._units])
        width = value.axes[1] if value.rank == 2 else None
        if not isinstance(width, int) or start + self._units > width:
            raise NoMatch("its step has a tensor that is not one of units")
        if value in self.states or value.graph is not self._body:
            if width != self._units:
                raise NoMatch("its step reads a tensor from outside that is wider than its state")
            if value not in self.states:
                self.states.append(value)
            return self.add(Kind.STATE, self.states.index(value))
        if not value.node:
            raise NoMatch("its states differ in size")
        return self._translate_op(value.node, value, start)

    def add(self, kind: Kind, first: int, second: int = 0) -> int:
        if (instruction := Instruction(kind, first, second)) not in self.instructions:
            self.instructions.append(instruction)
        if len(self.instructions) > MOST_INSTRUCTIONS:
            raise NoMatch("its step has too many ops")
        return self.instructions.index(instruction)

    def _constant(self, numbers: Array | float) -> int:
        row = np.broadcast_to(np.float32(numbers), self._units)
        known = [each.tobytes() for each in self.constants]
        if row.tobytes() not in known:
            self.constants.append(row)
        return self.add(Kind.CONSTANT, [*known, row.tobytes()].index(row.tobytes()))

    def _translate_op(self, node: Node, value: Value, start: int) -> int:
        operand = functools.partial(self.translate, start=start)
        if weight := _weight_of(node):
            x = self._without_ones(node.inputs[0])
            is_of_state = x in self.states
            products = self.of_state if is_of_state else self.of_input
            column = products.first_column(node, x, weight) + start
            return self.add(Kind.PRODUCT if is_of_state else Kind.INPUT, column)
        if source := _sliced_from(node, value):
            return self.translate(source[0], source[1] + start)
        if node.op == "Fill":
            return self.translate(node.inputs[1])
        if node.op in _DIRECT and stock_ops.is_elementwise(node):
            return self.add(_DIRECT[node.op], *map(operand, node.inputs))
        if node.op in ("Select", "SelectV2") and stock_ops.is_elementwise(node):
            self._take_mask(node.inputs[0])
            return self.add(Kind.SELECT, *map(operand, node.inputs[1:]))
        if scaled := stock_ops.scaled(value):  # a division, as in a hard sigmoid
            return self.add(Kind.MULTIPLY, operand(scaled[0]), self._constant(scaled[1]))
        if node.op == "Neg":
            return self.add(Kind.MULTIPLY, operand(node.inputs[0]), self._constant(-1))
        if node.op in _LIMITS:
            result = operand(node.inputs[0])
            for kind, limit in zip((Kind.MAXIMUM, Kind.MINIMUM), _LIMITS[node.op], strict=False):
                result = self.add(kind, result, self._constant(limit))
            return result
        raise NoMatch(f"its step has the op {node.type}")

    def _without_ones(self, x: Value) -> Value:
        """Keras 2 multiplies by ones where dropout is off."""
        if x.op != "Mul" or stock_ops.uniform(ones := x.inputs[1]) != 1:
            return x
        if ones.rank != 2 or x.inputs[0].axes[1:] != x.axes[1:]:
            return x
        self.ones += [] if ones.graph is self._body else [ones]
        return x.inputs[0]

    def batches(self, of_input: Size, of_mask: Size, of_states: list[Size]) -> list[Size]:
        """The batch size that each instruction broadcasts to, given those of what it may read."""
        found: list[Size] = []
        for kind, first, second in self.instructions:
            if kind == Kind.STATE:
                parts = [of_states[first]]
            elif kind <= Kind.CONSTANT:
                parts = [{Kind.INPUT: of_input, Kind.PRODUCT: of_states[0]}.get(kind, 1)]
            elif kind in (Kind.SIGMOID, Kind.TANH):
                parts = [found[first]]
            else:
                parts = [found[first], found[second], of_mask if kind == Kind.SELECT else 1]
            found.append(sizes.broadcast(parts))
        return found

    def _take_mask(self, mask: Value) -> None:
        while mask.op in ("BroadcastTo", "Tile") and mask.inputs[0].axes[1:] == (1,):
            mask = mask.inputs[0]
        if self.mask not in (None, mask) or mask.axes[1:] != (1,):
            raise NoMatch("its step selects by more than one mask")
        self.mask = mask


def _weight_of(node: Node) -> Constant | None:
    """The weight, if the node is a plain product. `products.py` leaves a small one as it is."""
    if isinstance(linear := node.operation, Linear) and node.op:
        return linear.weight if linear == Linear(linear.weight) else None
    is_plain = node.op == "MatMul" and not any(map(node.attribute, ("transpose_a", "transpose_b")))
    return node.inputs[1].constant if is_plain else None


def _sliced_from(node: Node, value: Value) -> tuple[Value, int] | None:
    """The matrix of which the value is some columns, and the first of those."""
    if node.op in ("Split", "SplitV"):
        x, axis = node.inputs[::-1] if node.op == "Split" else node.inputs[::2]
        first = sizes.total(y.axes[1] for y in node.outputs[: node.outputs.index(value)])
        return (x, first) if axis.integers() in ([1], [-1]) and isinstance(first, int) else None
    index = stock_ops.slice_index(node) if node.op == "StridedSlice" else None
    if not index or len(index) != 2 or index[0] != slice(None) or node.inputs[0].rank != 2:
        return None
    x, columns = node.inputs[0], index[1]
    if not (isinstance(columns, slice) and stock_ops.is_static(columns)):
        return None
    taken = range(x.axes[1])[columns] if isinstance(x.axes[1], int) else None
    return (x, taken.start) if taken and taken.step == 1 else None
