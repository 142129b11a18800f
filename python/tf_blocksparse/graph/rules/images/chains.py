"""On the CPU, the elementwise ops that no convolution took in become one pass over the images.

Pattern: an elementwise op on images, and the elementwise ops before it that nothing else reads.
Check: each has an instruction, and each operand is an image of the result's shape, a vector for
each image, or a constant along the last axes. Build: an `Elementwise` with the same arithmetic.

TensorFlow's own ops would each make a pass, and must first take their threads from ours.
"""

from __future__ import annotations

import contextlib
import functools
import itertools
import math
from collections.abc import Callable
from typing import Any

import numpy as np
import tensorflow as tf

from tf_blocksparse.graph._context import Context
from tf_blocksparse.graph.ir import build, stock_ops
from tf_blocksparse.graph.ir.constants import Array, Constant
from tf_blocksparse.graph.ir.graph import FLOATS, Graph, Node, Value
from tf_blocksparse.graph.ir.operations import Elementwise
from tf_blocksparse.graph.rules.images.windows import have_one_shape, images_in
from tf_blocksparse.graph.rules.rule import NoMatch
from tf_blocksparse.ops._portable import is_portable
from tf_blocksparse.reference._elementwise import IMAGE_INPUTS, MOST_INSTRUCTIONS, Instruction, Kind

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


def fuse_chains(graph: Graph, context: Context) -> None:
    if context.target != "cpu" or is_portable():
        return
    images, nodes = images_in(graph), list(graph.walk())
    order = {node: index for index, node in enumerate(nodes)}
    fused: set[Node] = set()
    for node in reversed(nodes):
        if node in fused or node.graph.is_gradient or not stock_ops.is_elementwise(node):
            continue
        y = node.outputs[0]
        if y in images and _suits(y) and (program := _longest_program(node, order.__getitem__)):
            fused |= program.chain
            _build(program, context)


def _suits(y: Value) -> bool:
    """An image of one position, as in squeeze-and-excitation, is too small to gain."""
    return y.dtype in FLOATS and isinstance(y.axes[-1], int) and set(y.axes[1:-1]) != {1}


def _longest_program(last: Node, order: Callable[[Node], int]) -> _Program | None:
    """Takes in the ops before `last` one by one, the later ones first, while they fit."""
    program, tried = None, set()
    chain: set[Node] = set()
    node: Node | None = last
    while node:
        tried.add(node)
        # The op takes no booleans, so it makes each comparison itself.
        longer = {*chain, node, *(x.node for x in node.inputs if x.node and x.dtype == tf.bool)}
        with contextlib.suppress(NoMatch):
            program, chain = _Program(last.outputs[0], longer), longer
        before = {x.node for each in chain for x in each.inputs if x.node} - tried - chain
        private = [each for each in before if chain.issuperset(each.outputs[0].readers)]
        node = max(private, key=order, default=None)
    return program


class _Program:
    """The instructions that compute `y` by the ops of the chain, and all that they read."""

    def __init__(self, y: Value, chain: set[Node]) -> None:
        self.y, self.chain = y, chain
        self.instructions: list[Instruction] = []
        self.images: list[Value] = []
        self.vectors: list[Value] = []
        self.constants: list[Array] = []
        self._numbers: dict[Value, int] = {}
        self._translate(y)
        # A constant for each position makes the axes that it spans count as channels.
        self.channel_axes = max([1, *(each.ndim for each in self.constants)])
        if not self.images or (self.vectors and self.channel_axes > 1):
            raise NoMatch
        if len(self.images) > len(IMAGE_INPUTS) or len(self.instructions) > MOST_INSTRUCTIONS:
            raise NoMatch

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
        batch, *positions, channels = self.y.axes
        if value.constant:
            shape = tuple(itertools.dropwhile(lambda size: size == 1, value.constant.shape))
            if len(shape) >= self.y.rank or shape != self.y.axes[self.y.rank - len(shape) :]:
                raise NoMatch
            return self._constant(value.constant.array().reshape(shape))
        if value.rank == self.y.rank and have_one_shape(value, self.y):
            self.images.append(value)
            return self._add(Kind.INPUT, len(self.images) - 1)
        if value.shape == (batch, *[1] * len(positions), channels):
            self.vectors.append(value)
            return self._add(Kind.STATE, len(self.vectors) - 1)
        raise NoMatch

    def _constant(self, numbers: Array | float) -> int:
        self.constants.append(np.asarray(numbers, np.float32))
        return self._add(Kind.CONSTANT, len(self.constants) - 1)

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
            return add(Kind.ADD, add(Kind.IF, x, operands[1]), add(Kind.UNLESS, x, operands[2]))
        if node.op == "Selu":
            steeper = add(Kind.LEAKY_RELU, add(Kind.ELU, x), self._constant(_SELU_SLOPE))
            return add(Kind.MULTIPLY, steeper, self._constant(_SELU_SCALE))
        if node.op == "Softsign":
            return add(Kind.DIVIDE, x, add(Kind.ADD, add(Kind.ABS, x), self._constant(1)))
        if node.op == "Square":
            return add(Kind.MULTIPLY, x, x)
        raise NoMatch


def _build(program: _Program, context: Context) -> None:
    y, first_axis = program.y, program.y.rank - program.channel_axes
    assert y.node
    graph = y.node.graph
    channels: Any = y.axes[first_axis:]
    rows = [np.broadcast_to(each, channels).ravel() for each in program.constants]
    operation = Elementwise(
        tuple(program.instructions), len(program.images), Constant.of(rows) if rows else None
    )
    images = [
        build.reshape(graph, x, (*x.axes[:first_axis], math.prod(channels))) for x in program.images
    ]
    node = build.typed(graph, operation, [*images, *program.vectors], y.node.name)
    result = node.add_output(y.dtype, images[0].shape)
    y.replace(build.reshape(graph, result, program.images[0].axes))
    context.notes.gained("elementwise ops on images: fused")
