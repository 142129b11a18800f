"""Proves how large attention's scores can be, and so that a mask's low score hides a key.

A model hides a key by giving it a low score, such as -10,000. That equals leaving the key out only
if no real score comes near. This pass changes no computation. It stores a bound in each
`Attention`, with which lowering can drop a check and `rows/` can skip the padding.

The bound comes from the weights alone: a norm bounds the length of its result, and a product's
weights bound how much it magnifies that.
"""

from __future__ import annotations

import dataclasses
import math

import numpy as np

from tf_blocksparse.graph._context import Context
from tf_blocksparse.graph.ir import build, stock_ops
from tf_blocksparse.graph.ir.constants import Array, Constant
from tf_blocksparse.graph.ir.graph import Graph, Node, Value
from tf_blocksparse.graph.ir.loops import carried_by
from tf_blocksparse.graph.ir.operations import Attention, Linear, Lookup, Norm

_SLACK = 1.1  # for the rounding of 16-bit floats
_MOST_STEPS = 40  # back from the queries or the keys
_WITHIN_ONE = ("Cos", "Sigmoid", "Sin", "Softmax", "Tanh")
# No element of their results is larger than the largest of their float inputs.
_MOVES = {
    *("BroadcastTo", "Cast", "ConcatV2", "ExpandDims", "Fill", "GatherV2", "Neg", "Pack"),
    *("Reshape", "SelectV2", "Slice", "Split", "SplitV", "Squeeze", "StridedSlice", "Tile"),
    *("Identity", "Relu", "Transpose", "Unpack", "XlaDynamicUpdateSlice"),
}


def bound_scores(graph: Graph, context: Context) -> None:
    nodes = list(graph.walk())
    carried = (each for node in nodes if node.op == "While" for each in carried_by(node))
    loops = {each.old: (each.start, each.new) for each in carried}
    for node in nodes:
        attention = node.operation
        if isinstance(attention, Attention) and any(s.terms or s.hides for s in attention.steps):
            query, key = (_Bounds(context, loops, {}).of_head(x) for x in node.inputs[:2])
            largest = _SLACK * query * key if query and key else 0.0
            node.operation = dataclasses.replace(attention, largest_product=largest)


@dataclasses.dataclass
class _Bounds:
    """Bounds values by walking back from them. `known` has the bounds that were found so far."""

    context: Context
    loops: dict[Value, tuple[Value, Value]]  # each state's first value, and its next one
    known: dict[Value, float]

    def of(self, value: Value, steps: int = _MOST_STEPS) -> float:
        """A bound on the absolute value of each element. It is infinite if nothing is proved."""
        if value not in self.known:
            bound = self._find(value, steps - 1) if steps else math.inf
            self.known[value] = math.inf if math.isnan(bound) else bound
        return self.known[value]

    def of_head(self, value: Value) -> float:
        """The most that the Euclidean length of a head can be."""
        size = value.axes[3]
        assert isinstance(size, int)
        return min(math.sqrt(size) * self.of(value), self._of_groups(value, size))

    def _of_groups(self, value: Value, size: int, part: tuple[int, int] = (0, 1)) -> float:
        """A bound on the Euclidean length of each group of `size` neighbouring features.

        `part` is `(index, count)`: only that one of so many equal parts of the last axis counts, as
        after the split of a joint projection into queries, keys and values. If the groups come
        straight from a product, the bound is tight enough for a mask of -10,000.
        """
        node, width = value.node, value.axes[-1] if value.rank > 0 else None
        if node is None or not isinstance(width, int) or width % size or not node.inputs:
            return math.inf
        if isinstance(node.operation, Linear):
            return self._of_projection(node, node.operation, size, part)
        x, order = node.inputs[0], build.permutation(node)
        is_as_wide = x.rank > 0 and x.axes[-1] == width
        if scaled := stock_ops.scaled(value):
            unscaled, scale = scaled
            return abs(scale) * self._of_groups(unscaled, size, part)
        if node.op in stock_ops.ADDITIONS and is_as_wide and (bias := node.inputs[1].constant):
            return self._of_groups(x, size, part) + math.sqrt(size) * self._largest(bias)
        if node.op == "Split" and stock_ops.axes_of(x, value.rank) == [value.rank - 1]:
            own = node.outputs.index(value), len(node.outputs)
            return self._of_groups(node.inputs[1], size, own)
        if stock_ops.is_reshape(node):
            return self._of_groups(x, size, part if is_as_wide else (0, 1))
        keeps_groups = order[-1] == x.rank - 1 if order else node.op in ("BroadcastTo", "Cast")
        return self._of_groups(x, size, part) if keeps_groups and is_as_wide else math.inf

    def _of_projection(self, node: Node, linear: Linear, size: int, part: tuple[int, int]) -> float:
        """As `_of_groups`, for a product that reads a norm's result.

        A normalised row is at most `sqrt(width)` long. A group's columns of the weight magnify that
        by at most their spectral norm, and the offsets add their own length.
        """
        norm = _norm_that_makes(node.inputs[0])
        if norm is None or linear.kind != "product":
            return math.inf

        def of_each_group() -> Array:
            weight = linear.weight.as_float32().array()
            shift = norm.offset.as_float32().array() @ weight if norm.offset else 0 * weight[0]
            shift = shift + linear.bias.array() if linear.bias else shift
            gained = norm.gain.as_float32().array()[:, None] * weight
            if norm.kind == "layer":  # A row's mean is zero.
                gained -= gained.mean(0)
            groups = gained.reshape(len(weight), -1, size).transpose(1, 0, 2)
            if not np.isfinite(grams := groups.transpose(0, 2, 1) @ groups).all():
                return np.full(len(groups), math.inf)
            magnified = np.sqrt(len(weight) * np.linalg.eigvalsh(grams)[:, -1].clip(0))
            return np.asarray(magnified + np.linalg.norm(shift.reshape(-1, size), axis=1))

        constants = linear.weight, linear.bias, norm.gain, norm.offset
        key = "longest groups", size, norm.kind, *(each and each.key for each in constants)
        index, count = part
        longest = float(np.split(self.context.store.once(key, of_each_group), count)[index].max())
        return math.inf if math.isnan(longest) else longest

    def _find(self, value: Value, steps: int) -> float:
        node = value.node
        if value.constant:
            return self._largest(value.constant)
        if value in self.loops:
            return self._of_state(value, steps)
        if node is None:
            return math.inf
        if _norm_that_makes(value):  # One feature may hold all of a row's length.
            return self._row_length(value, steps)
        if isinstance(node.operation, Norm):  # the sum that it normalises
            return sum(self.of(x, steps) for x in node.inputs)
        if isinstance(node.operation, Lookup):
            return self._largest(node.operation.table)
        if isinstance(node.operation, Attention):  # a weighted mean of the values
            return self.of(node.inputs[2], steps)
        if isinstance(node.operation, Linear):
            return self._of_product(node, node.operation, steps)
        if node.op in _WITHIN_ONE or (node.op == "Cast" and node.inputs[0].dtype.is_bool):
            return 1.0
        if node.op not in (*_MOVES, *stock_ops.ADDITIONS, "Mul", "Sub"):
            return math.inf
        bounds = [self.of(x, steps) for x in node.inputs if x.dtype.is_floating]
        if node.op in _MOVES:
            return max(bounds, default=math.inf)
        return math.prod(bounds) if node.op == "Mul" else sum(bounds)

    def _of_state(self, state: Value, steps: int) -> float:
        """A bound on a loop's state, by induction: a step that starts within it ends within it."""
        start, result = self.loops[state]

        def after_step(before: float) -> float:
            assuming = _Bounds(self.context, self.loops, {**self.known, state: before})
            return assuming.of(result, steps)

        bound = max(self.of(start, steps), after_step(0.0))
        return bound if after_step(bound) <= bound else math.inf

    def _of_product(self, node: Node, linear: Linear, steps: int) -> float:
        """An element is at most the length of its row times that of its column."""
        length = self._row_length(node.inputs[0], steps) if linear.kind == "product" else math.inf
        if math.isinf(length):
            return math.inf

        def longest_column() -> float:
            values = linear.weight.as_float32().array()
            return math.sqrt(np.einsum("ij,ij->j", values, values).max())

        column = self.context.store.once(("longest column", linear.weight.key), longest_column)
        return length * column + self._largest(linear.bias)

    def _row_length(self, value: Value, steps: int) -> float:
        """The most that the Euclidean length of a row can be."""
        if norm := _norm_that_makes(value):
            largest = self._largest(norm.gain) + self._largest(norm.offset)
            return math.sqrt(norm.gain.size) * largest
        width = value.axes[-1]
        return math.sqrt(width) * self.of(value, steps) if isinstance(width, int) else math.inf

    def _largest(self, constant: Constant | None) -> float:
        if constant is None or not constant.size:
            return 0.0

        def find() -> float:
            values = constant.array()
            return max(-float(values.min()), float(values.max()))

        return self.context.store.once(("largest", constant.key), find)


def _norm_that_makes(value: Value) -> Norm | None:
    while value.op == "Cast" and value.inputs[0].dtype.is_floating:
        value = value.inputs[0]
    norm = value.node.operation if value.node and value is value.node.outputs[0] else None
    return norm if isinstance(norm, Norm) else None
