"""Translates a chain of elementwise ops, op by op, into instructions."""

from __future__ import annotations

import functools

import numpy as np
import tensorflow as tf

from tf_blocksparse.graph.ir import stock_ops
from tf_blocksparse.graph.ir.constants import Array
from tf_blocksparse.graph.ir.graph import Node, Value
from tf_blocksparse.graph.rules.chains.swaps import swap_of
from tf_blocksparse.graph.rules.images.windows import are_one_size, have_one_shape
from tf_blocksparse.graph.rules.rule import NoMatch
from tf_blocksparse.reference._elementwise import MOST_INSTRUCTIONS, OPERANDS, Instruction, Kind

_DIRECT = {
    **dict.fromkeys(stock_ops.ADDITIONS, Kind.ADD),
    **dict.fromkeys(stock_ops.DIVISIONS, Kind.DIVIDE),
    "Abs": Kind.ABS,
    "Elu": Kind.ELU,
    "Greater": Kind.GREATER,
    "GreaterEqual": Kind.GREATER_EQUAL,
    "Maximum": Kind.MAXIMUM,
    "Minimum": Kind.MINIMUM,
    "Mul": Kind.MULTIPLY,
    "Neg": Kind.NEGATE,
    "Relu": Kind.RELU,
    "Relu6": Kind.RELU6,
    "Sigmoid": Kind.SIGMOID,
    "Softplus": Kind.SOFTPLUS,
    "Sub": Kind.SUBTRACT,
    "Tanh": Kind.TANH,
}
_MIRRORED = {"Less": Kind.GREATER, "LessEqual": Kind.GREATER_EQUAL}
_SELU_SLOPE, _SELU_SCALE = 1.6732632423543772, 1.0507009873554805


class Program:
    """The instructions that compute `y` by the ops of the chain, and all that they read."""

    def __init__(self, y: Value, chain: set[Node]) -> None:
        """Raises `NoMatch` if the op cannot do that."""
        self.y, self.chain, self.channels = y, chain, int(y.axes[-1])  # type: ignore[arg-type]
        self.instructions: list[Instruction] = []
        self.constants: list[Array] = []
        self.operands: list[Value] = []  # The first has the shape of `y`.
        self._numbers: dict[Value, int] = {}
        self._translate(y)
        self._put_whole_operand_first()
        if len(self.operands) > len(OPERANDS) or len(self.instructions) > MOST_INSTRUCTIONS:
            raise NoMatch

    def _put_whole_operand_first(self) -> None:
        old = self.operands
        self.operands = sorted(old, key=lambda x: not have_one_shape(x, self.y))
        if not old or not have_one_shape(self.operands[0], self.y):
            raise NoMatch
        for index, (kind, first, _) in enumerate(self.instructions):
            if kind in (Kind.INPUT, Kind.SWAPPED_INPUT):
                self.instructions[index] = Instruction(kind, self.operands.index(old[first]))

    def _add(self, kind: Kind, first: int, second: int = 0) -> int:
        self.instructions.append(Instruction(kind, first, second))
        return len(self.instructions) - 1

    def _translate(self, value: Value) -> int:
        """The number of the instruction that gives the value."""
        if value not in self._numbers:
            node = value.node if value.node in self.chain else None
            if value.dtype != self.y.dtype and not (node and value.dtype == tf.bool):
                raise NoMatch
            self._numbers[value] = self._translate_op(node) if node else self._read(value)
        return self._numbers[value]

    def _read(self, value: Value) -> int:
        if value.constant and value.constant.shape[:-1] == (1,) * (value.rank - 1):
            return self._constant(value.constant.array().ravel())
        if not _suits_as_operand(value, self.y):
            raise NoMatch
        if swap := swap_of(value):
            swapped = self._add(Kind.SWAPPED_INPUT, self._operand(swap.x))
            return self._add(Kind.MULTIPLY, swapped, self._constant(swap.signs))
        return self._add(Kind.INPUT, self._operand(value))

    def _operand(self, x: Value) -> int:
        if x not in self.operands:
            self.operands.append(x)
        return self.operands.index(x)

    def _constant(self, numbers: Array | float) -> int:
        self.constants.append(np.asarray(numbers, np.float32))
        return self._add(Kind.CONSTANT, len(self.constants) - 1)

    def _select(self, condition: int, if_true: int, if_false: int) -> int:
        parts = self._add(Kind.IF, condition, if_true), self._add(Kind.UNLESS, condition, if_false)
        return self._add(Kind.ADD, *parts)

    def _translate_op(self, node: Node) -> int:
        is_alike = node.graph is self.y.graph and have_one_shape(node.outputs[0], self.y)
        if not (stock_ops.is_elementwise(node) and is_alike):
            raise NoMatch
        add, operands = self._add, [self._translate(x) for x in node.inputs]
        x = operands[0]
        if node.op in _DIRECT:
            return add(_DIRECT[node.op], *operands)
        if node.op in _MIRRORED:
            return add(_MIRRORED[node.op], *reversed(operands))
        if node.op == "AddN" and len(operands) > 1:
            return functools.reduce(functools.partial(add, Kind.ADD), operands)
        if node.op == "Cast" and node.inputs[0].dtype == tf.bool != node.outputs[0].dtype:
            return x
        if node.op == "LeakyRelu":
            return add(Kind.LEAKY_RELU, x, self._constant(node.attribute("alpha")))
        if node.op in ("Select", "SelectV2") and node.outputs[0].dtype != tf.bool:
            return self._select(*operands)
        if node.op == "Selu":
            # A leaky relu would give the same values, but the steep side's gradient at zero.
            elu, is_negative = add(Kind.ELU, x), add(Kind.GREATER, self._constant(0), x)
            steep = add(Kind.MULTIPLY, elu, self._constant(_SELU_SLOPE))
            return add(
                Kind.MULTIPLY, self._select(is_negative, steep, elu), self._constant(_SELU_SCALE)
            )
        if node.op == "Softsign":
            return add(Kind.DIVIDE, x, add(Kind.ADD, add(Kind.ABS, x), self._constant(1)))
        if node.op == "Square":
            return add(Kind.MULTIPLY, x, x)
        raise NoMatch


def _suits_as_operand(x: Value, y: Value) -> bool:
    """Whether it has the channels of `y`, and otherwise some neighbouring axes of `y` or none."""
    if not 1 <= x.rank <= y.rank or x.axes[-1] != y.axes[-1]:
        return False
    own = (*[1] * (y.rank - x.rank), *x.axes[:-1])
    kept = [axis for axis, size in enumerate(own) if size != 1]
    spanned = range(kept[0], kept[-1] + 1) if kept else ()
    return all(are_one_size(own[axis], y.axes[axis]) for axis in spanned)
