"""What a model's layers cost: in weights, or in time.

Time is counted in multiply-adds of a packed product, from the graph that `optimize` makes and the
sizes of its tensors on one batch. Nothing is timed, so the same arguments give the same model. The
rates are those of the AVX2 kernels.
"""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Hashable, Iterable
from typing import Any

import tensorflow as tf

from tf_blocksparse.graph._traces import Trace
from tf_blocksparse.graph.ir import stock_ops
from tf_blocksparse.graph.ir.constants import Constant
from tf_blocksparse.graph.ir.graph import Node, Value
from tf_blocksparse.graph.ir.operations import Attention, Linear, Norm, Pool
from tf_blocksparse.graph.ir.write import Writer
from tf_blocksparse.layouts._tiling import TILE
from tf_blocksparse.pruning._matrices import Matrix

_CALL, _NATIVE_OP, _STOCK_OP = 3e7, 6e5, 1e5
_READ_ROWS = 6  # Reading a weight from memory takes as long as so many rows.
# For each element.
_PRODUCT_INPUT, _PRODUCT_OUTPUT, _CONVOLUTION_ELEMENT = 10, 10, 5
_GATHERED, _ELEMENTWISE, _NORM, _SCORE = 25, 15, 20, 30
_ACTIVATIONS = {"gelu": 24, "gelu_tanh": 18, "silu": 16, "hard_swish": 6}
_DEPTHWISE_TAP, _DEPTHWISE_INPUT, _SCORE_FEATURE = 1.3, 9, 3
_MOST_CACHED = 1 << 22  # elements; a larger image goes through memory on its way to the filters

Sizes = dict[Value, tuple[int, ...]]


@dataclasses.dataclass
class Cost:
    """Of a matrix, with the work between it and the layers before it."""

    per_weight: float = 0.0
    per_input: float = 0.0
    per_output: float = 0.0


@dataclasses.dataclass
class Costs:
    matrices: dict[Matrix, Cost]
    fixed: float = 0.0  # of all else

    @classmethod
    def in_weights(cls, matrices: Iterable[Matrix]) -> Costs:
        return cls({matrix: Cost(per_weight=1.0) for matrix in matrices})

    @classmethod
    def in_time(cls, matrices: Iterable[Matrix], trace: Trace, batch: list[tf.Tensor]) -> Costs:
        """`trace` is the original model, optimised."""
        costs, sizes = cls({matrix: Cost() for matrix in matrices}, _CALL), _sizes(trace, batch)
        by_value = {_by_value(m.kernel.weight.original): m for m in costs.matrices}
        others: dict[Node, float] = {}
        for node in trace.graph.nodes[:-1]:
            linear = node.operation
            costs.fixed += _NATIVE_OP if node.emit else _STOCK_OP
            if not isinstance(linear, Linear) or linear.is_depthwise:
                others[node] = _time_of_other(node, sizes)
                continue
            leaves = (x for x in linear.weight.parts() if not x.operands and len(x.shape) > 1)
            own = [m for x in leaves if (m := by_value.get(_by_value(x)))]
            costs._add(node, linear, own, sizes, others)
        costs.fixed += sum(others.values())
        return costs

    def _add(
        self, node: Node, linear: Linear, own: list[Matrix], sizes: Sizes, others: dict[Node, float]
    ) -> None:
        """A merged product has several matrices. `others` loses the nodes that lead up to it."""
        *_, inputs, outputs = linear.weight.shape
        rows, given = math.prod(sizes[node.outputs[0]][:-1]), math.prod(sizes[node.inputs[0]])
        per_weight = rows + _READ_ROWS
        activated = 1 - sum(linear.parts[len(linear.parts) - linear.plain_parts :]) / outputs
        per_output = rows * activated * _ACTIVATIONS.get(linear.activation or "", 0)
        if linear.window:
            reading = float(_CONVOLUTION_ELEMENT * given)
            if inputs < TILE:  # Its rows are put together element by element.
                reading += _GATHERED * rows * math.prod(linear.window.taps) * inputs
            per_output += rows * _CONVOLUTION_ELEMENT * (1 + linear.has_residual)
        else:
            reading, per_output = _PRODUCT_INPUT * given, per_output + rows * _PRODUCT_OUTPUT
        size = linear.weight.size // (linear.weight.shape[0] if linear.kind == "experts" else 1)
        self.fixed += per_weight * size + reading + per_output * outputs
        if own:
            between = _take_between(node.inputs[0], sizes, others)
            reading, self.fixed = reading + between, self.fixed + between
        for matrix in own:
            before = self.of(matrix, *matrix.shape[-2:])
            cost = self.matrices[matrix]
            cost.per_weight += per_weight
            cost.per_input += reading / len(own) / matrix.shape[-2]
            cost.per_output += per_output
            self.fixed -= self.of(matrix, *matrix.shape[-2:]) - before

    def of(self, matrix: Matrix, inputs: Any, outputs: Any) -> Any:
        """With so many of each, which may be arrays. With none of either, the layer is gone."""
        cost, weights = self.matrices[matrix], math.prod(matrix.shape[:-2]) * inputs * outputs
        sides = cost.per_input * inputs + cost.per_output * outputs
        return cost.per_weight * weights + sides * (weights > 0)

    def whole(self, matrices: Iterable[Matrix]) -> float:
        """Of these as they are."""
        return float(sum(self.of(matrix, *matrix.shape[-2:]) for matrix in matrices))

    @property
    def slack(self) -> float:
        """How far a budget may be missed. Time is only estimated, and weights are counted."""
        return 0.005 * self.total if self.fixed else 0.0

    @property
    def total(self) -> float:
        return self.fixed + self.whole(self.matrices)


def _by_value(constant: Constant) -> Hashable:
    return Constant.of(constant.array()).key


def _sizes(trace: Trace, batch: list[tf.Tensor]) -> Sizes:
    """Of each tensor outside the loops and branches. Skipped rows are not among them."""
    graph = trace.graph
    values = [*graph.arguments, *(y for node in graph.nodes for y in node.outputs)]
    values = [x for x in values if x.dtype.is_floating or x.dtype.is_bool]

    def shapes(*inputs: tf.Tensor) -> list[tf.Tensor]:
        arguments = dict(zip(graph.arguments, inputs, strict=True))
        writer = Writer(trace.context.store.read, trace.outer | arguments)
        writer.write_nodes(graph.nodes[:-1])
        return [tf.shape(writer.tensor(x)) for x in values]

    found = tf.function(shapes, autograph=False)(*batch)
    return {x: tuple(map(int, shape.numpy())) for x, shape in zip(values, found, strict=True)}


def _time_of_other(node: Node, sizes: Sizes) -> float:
    operation = node.operation
    given, made = (
        max((math.prod(sizes[x]) for x in values if x in sizes), default=0)
        for values in (node.inputs, node.outputs)
    )
    if isinstance(operation, Linear | Pool) and operation.window:
        per_output = _DEPTHWISE_TAP * math.prod(operation.window.taps)
        per_output += _ACTIVATIONS.get(getattr(operation, "activation", None) or "", 0)
        per_input = _DEPTHWISE_INPUT * (2 if given > _MOST_CACHED else 1)
        return float(made * per_output + per_input * given)
    if isinstance(operation, Attention):
        return _time_of_attention(node, operation, sizes)
    if isinstance(operation, Norm):
        return _NORM * made * math.sqrt(len(node.inputs))
    if node.op in stock_ops.CONTRACTIONS and node.inputs[0] in sizes:
        return made * sizes[node.inputs[0]][-1]
    if stock_ops.is_reshape(node):
        return 0
    return _ELEMENTWISE * (given if node.op in stock_ops.REDUCTIONS else made)


def _time_of_attention(node: Node, attention: Attention, sizes: Sizes) -> float:
    query, key = (sizes[x] for x in node.inputs[:2])
    keys = float(key[1])
    if attention.has_key_rows:  # They lie side by side, and a query sees those of its example.
        keys /= max(sizes[attention.operands(node.inputs).key_rows[0]][0], 1)
    scores = math.prod(query[:3]) * keys
    moved = math.prod(query) + math.prod(key)
    return scores * (_SCORE + _SCORE_FEATURE * query[3]) + _ELEMENTWISE * moved


def _take_between(x: Value, sizes: Sizes, others: dict[Node, float]) -> float:
    """The time of the nodes before a layer's input that get narrower with it."""
    total, stack = 0.0, [x]
    while stack:
        node = stack.pop().node
        if node is None or node not in others or isinstance(node.operation, Norm):
            continue
        total += others.pop(node)
        is_moved = stock_ops.is_reshape(node) or node.op in ("GatherV2", "Transpose")
        alike = [y for y in node.inputs if y in sizes and sizes[y][-1:] == sizes[x][-1:]]
        stack += node.inputs[:1] if is_moved else alike
    return total
