"""Proves how large attention's scores can be, which lets lowering leave out a check.

A norm bounds its result, and a product's weights bound how much it magnifies that.
"""

from __future__ import annotations

import dataclasses
import math

import numpy as np

from tf_blocksparse.graph._context import Context
from tf_blocksparse.graph.ir import stock_ops
from tf_blocksparse.graph.ir.constants import Constant
from tf_blocksparse.graph.ir.graph import Graph, Node, Value
from tf_blocksparse.graph.ir.operations import Attention, Linear, Norm

_SLACK = 2  # for rounding, also to int8
_MOST_STEPS = 40  # back from the queries or the keys
_WITHIN_ONE = ("Cos", "Sigmoid", "Sin", "Softmax", "Tanh")
# No element of their results is larger than the largest of their float inputs.
_MOVES = {
    *("BroadcastTo", "Cast", "ConcatV2", "ExpandDims", "Fill", "GatherV2", "Neg", "Pack"),
    *("Reshape", "SelectV2", "Slice", "Split", "SplitV", "Squeeze", "StridedSlice", "Tile"),
    *("Transpose", "Unpack", "XlaDynamicUpdateSlice"),
}


def bound_scores(graph: Graph, context: Context) -> None:
    nodes = list(graph.walk())
    loops = {
        state: (start, result)
        for loop in nodes
        if loop.op == "While"
        for state, start, result in zip(
            loop.bodies[1].arguments, loop.inputs, loop.bodies[1].results.inputs, strict=True
        )
    }
    for node in nodes:
        attention = node.operation
        if isinstance(attention, Attention) and any(s.kind == "mask" for s in attention.steps):
            query, key = (_Bounds(context, loops, {}).of(x) for x in node.inputs[:2])
            largest = _SLACK * query * key * node.inputs[0].axes[3]  # type: ignore[operator]
            node.operation = dataclasses.replace(attention, largest_product=largest)


@dataclasses.dataclass
class _Bounds:
    context: Context
    loops: dict[Value, tuple[Value, Value]]  # each state's first value, and its next one
    known: dict[Value, float]

    def of(self, value: Value, steps: int = _MOST_STEPS) -> float:
        """No element is larger in size. It is infinite where nothing can be proved."""
        if value not in self.known:
            bound = self._find(value, steps - 1) if steps else math.inf
            self.known[value] = math.inf if math.isnan(bound) else bound
        return self.known[value]

    def _find(self, value: Value, steps: int) -> float:
        node = value.node
        if value.constant:
            return _largest(value.constant)
        if value in self.loops:
            return self._of_state(value, steps)
        if node is None:
            return math.inf
        if isinstance(node.operation, Norm):  # One feature may hold all of a row's length.
            return _row_length(value)
        if isinstance(node.operation, Linear):
            return self._of_product(node, node.operation)
        if node.op in _WITHIN_ONE:
            return 1.0
        if node.op not in (*_MOVES, *stock_ops.ADDITIONS, "Mul", "Sub"):
            return math.inf
        bounds = [self.of(x, steps) for x in node.inputs if x.dtype.is_floating]
        if node.op in _MOVES:
            return max(bounds, default=math.inf)
        return math.prod(bounds) if node.op == "Mul" else sum(bounds)

    def _of_state(self, state: Value, steps: int) -> float:
        """By induction: a step that starts within the bound must end within it."""
        start, result = self.loops[state]

        def after_step(before: float) -> float:
            return _Bounds(self.context, self.loops, {**self.known, state: before}).of(
                result, steps
            )

        bound = max(self.of(start, steps), after_step(0.0))
        return bound if after_step(bound) <= bound else math.inf

    def _of_product(self, node: Node, linear: Linear) -> float:
        """By the Cauchy-Schwarz inequality."""
        if linear.kind != "product" or math.isinf(length := _row_length(node.inputs[0])):
            return math.inf

        def longest_column() -> float:
            values = linear.weight.as_float32().array()
            return math.sqrt(np.einsum("ij,ij->j", values, values).max())

        column = self.context.store.once(("longest column", linear.weight.key), longest_column)
        return length * column + _largest(linear.bias)


def _row_length(value: Value) -> float:
    """The most that the Euclidean length of a row can be, if a norm made it."""
    while value.op == "Cast":
        value = value.inputs[0]
    norm = value.node.operation if value.node and value is value.node.outputs[0] else None
    if not isinstance(norm, Norm):
        return math.inf
    return math.sqrt(norm.gain.size) * (_largest(norm.gain) + _largest(norm.offset))


def _largest(constant: Constant | None) -> float:
    return float(abs(constant.array().astype(np.float64)).max(initial=0)) if constant else 0.0
