"""What a model's layers cost: in weights, or in time.

Time is counted in multiply-adds of a packed product on AVX2. It is worked out from the graph that
`optimize` makes, and from the sizes of its tensors on one batch. Nothing is timed, so on one kind
of processor the same arguments give the same model.
"""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Hashable, Iterable
from typing import Any

import numpy as np
import tensorflow as tf

from tf_blocksparse import _native
from tf_blocksparse.graph._traces import Trace
from tf_blocksparse.graph.ir import stock_ops
from tf_blocksparse.graph.ir.constants import Constant
from tf_blocksparse.graph.ir.graph import Node, Value
from tf_blocksparse.graph.ir.operations import Attention, GroupNorm, Linear, Norm, Pool, Recurrence
from tf_blocksparse.graph.ir.write import Writer
from tf_blocksparse.layouts._tiling import TILE
from tf_blocksparse.pruning._matrices import Matrix

# The fixed time of a call of the model, of one of our ops, and of one of TensorFlow's.
_CALL, _NATIVE_OP, _STOCK_OP = 3e7, 6e5, 1e5
_READ_ROWS = 6  # Reading a weight from memory takes as long as multiplying so many rows by it.
# The time for each element that an op reads or writes.
_PRODUCT_INPUT, _PRODUCT_OUTPUT, _CONVOLUTION_ELEMENT = 10, 10, 5
_NARROW_PATCH_ELEMENT, _ELEMENTWISE, _NORM = 8, 15, 20
# With Winograd's method, transforming a weight takes as long as multiplying so many rows by it, and
# each element that is read or written takes this much longer.
_WINOGRAD_WEIGHT_ROWS, _WINOGRAD_ELEMENT = 6, 10
# The time for each element that an activation is applied to.
_ACTIVATIONS = {"gelu": 24, "gelu_tanh": 18, "silu": 16, "hard_swish": 6}
# For a depthwise convolution or a pooling, the time for each tap of an output, and for each input
# element.
_DEPTHWISE_TAP, _DEPTHWISE_INPUT = 1.3, 9
_EXPANDED_INPUT = 4  # replaces _DEPTHWISE_INPUT where the op has just made that input itself
# The time for each of attention's scores, and for each feature that goes into one.
_SCORE, _SCORE_FEATURE = 30, 3
_MOST_CACHED = 1 << 22  # elements; a larger image goes through memory between two ops

Shapes = dict[Value, tuple[int, ...]]


@dataclasses.dataclass
class Cost:
    """The cost of one matrix. It includes the work on its inputs since the layers before it."""

    per_weight: float = 0.0
    per_input: float = 0.0
    per_output: float = 0.0


@dataclasses.dataclass
class Costs:
    matrices: dict[Matrix, Cost]
    fixed: float = 0.0  # of all else
    is_time: bool = False

    @classmethod
    def in_weights(cls, matrices: Iterable[Matrix]) -> Costs:
        return cls({matrix: Cost(per_weight=1.0) for matrix in matrices})

    @classmethod
    def in_time(cls, matrices: Iterable[Matrix], trace: Trace, batch: list[tf.Tensor]) -> Costs:
        """Estimates the times on this batch. `trace` is the original model, optimised."""
        costs = cls({matrix: Cost() for matrix in matrices}, fixed=_CALL, is_time=True)
        shapes = _shapes_on(trace, batch)
        by_value = {_key_of_values(m.kernel.weight.original): m for m in costs.matrices}
        others: dict[Node, float] = {}
        for node in trace.graph.nodes[:-1]:
            linear = node.operation
            costs.fixed += _NATIVE_OP if node.emit else _STOCK_OP
            if not isinstance(linear, Linear) or linear.is_depthwise:
                others[node] = _time_of_other(node, shapes)
                linear = linear.expansion if isinstance(linear, Linear) else None
            if linear:
                leaves = (x for x in linear.weight.parts() if not x.operands and len(x.shape) > 1)
                own = [m for x in leaves if (m := by_value.get(_key_of_values(x)))]
                costs._add(node, linear, own, shapes, others)
        costs.fixed += sum(others.values())
        return costs

    def _add(
        self,
        node: Node,
        linear: Linear,
        own: list[Matrix],
        shapes: Shapes,
        others: dict[Node, float],
    ) -> None:
        """Adds the time of one layer, and charges it to the matrices in its weight.

        A merged product has several, and a layer that cannot be pruned has none. The nodes that get
        narrower with the layer's inputs are charged to it too, and so leave `others`.
        """
        per_weight, reading, per_output = _time_of_layer(node, linear, shapes)
        experts = linear.weight.shape[0] if linear.kind == "experts" else 1
        weights_per_row = linear.weight.size // experts
        # All of it counts as fixed at first. What a matrix is charged with is taken off again.
        self.fixed += per_weight * weights_per_row + reading + per_output * linear.weight.shape[-1]
        if own:
            between = _take_between(node.inputs[0], shapes, others)
            reading += between
            self.fixed += between
        for matrix in own:
            before = self.of(matrix, *matrix.shape[-2:])
            cost = self.matrices[matrix]
            cost.per_weight += per_weight
            cost.per_input += reading / len(own) / matrix.shape[-2]
            cost.per_output += per_output
            self.fixed -= self.of(matrix, *matrix.shape[-2:]) - before

    def of(self, matrix: Matrix, inputs: Any, outputs: Any) -> Any:
        """The matrix's cost with so many inputs and outputs, which may be arrays of options.

        With no inputs or no outputs the layer is gone, and costs nothing.
        """
        cost, weights = self.matrices[matrix], math.prod(matrix.shape[:-2]) * inputs * outputs
        sides = cost.per_input * inputs + cost.per_output * outputs
        return cost.per_weight * weights + np.where(weights > 0, sides, 0)

    def whole(self, matrices: Iterable[Matrix]) -> float:
        """The cost of these matrices with nothing removed."""
        return float(sum(self.of(matrix, *matrix.shape[-2:]) for matrix in matrices))

    @property
    def slack(self) -> float:
        """How far a budget may be missed. Time is only estimated, and weights are counted."""
        return 0.005 * self.total if self.is_time else 0.0

    @property
    def total(self) -> float:
        return self.fixed + self.whole(self.matrices)


def _multiply_add() -> float:
    """The time of a multiply-add on this processor.

    AVX-512 does twice as many as AVX2. It moves data no faster, so only arithmetic is scaled by
    this.
    """
    return 0.5 if _native.cpu_isa().startswith(("avx512", "amx")) else 1.0


def _slowdown(elements: int) -> int:
    """How much longer each element of an image takes to move, if the image has so many."""
    return 2 if elements > _MOST_CACHED else 1


def _key_of_values(constant: Constant) -> Hashable:
    return Constant.of(constant.array()).key


def _shapes_on(trace: Trace, batch: list[tf.Tensor]) -> Shapes:
    """The shapes that the tensors have on this batch, outside of loops and branches.

    These show how many rows are really computed.
    """
    graph = trace.graph
    values = [*graph.arguments, *(y for node in graph.nodes for y in node.outputs)]
    values = [x for x in values if x.dtype.is_floating or x.dtype.is_bool]

    def measure(*inputs: tf.Tensor) -> list[tf.Tensor]:
        arguments = dict(zip(graph.arguments, inputs, strict=True))
        writer = Writer(trace.context.store.read, trace.outer | arguments)
        writer.write_nodes(graph.nodes[:-1])
        return [tf.shape(writer.tensor(x)) for x in values]

    found = tf.function(measure, autograph=False)(*batch)
    return {x: tuple(map(int, shape.numpy())) for x, shape in zip(values, found, strict=True)}


def _time_of_layer(node: Node, linear: Linear, shapes: Shapes) -> tuple[float, float, float]:
    """Three times of a layer: for each weight, for reading all its input, and for each output."""
    *_, inputs, outputs = linear.weight.shape
    is_expansion = linear is not node.operation
    rows = math.prod(shapes[node.inputs[0] if is_expansion else node.outputs[0]][:-1])
    input_elements = math.prod(shapes[node.inputs[0]])
    plain_outputs = sum(linear.parts[len(linear.parts) - linear.plain_parts :])
    activated_share = 1 - plain_outputs / outputs
    per_output = rows * activated_share * _ACTIVATIONS.get(linear.activation or "", 0)
    per_output *= _multiply_add()
    if linear.window:
        reading = _CONVOLUTION_ELEMENT * input_elements * _slowdown(input_elements)
        # With so few channels, its rows are gathered in short pieces, which takes longer.
        if inputs < TILE:
            reading += _NARROW_PATCH_ELEMENT * rows * math.prod(linear.window.taps) * inputs
        writing = _CONVOLUTION_ELEMENT * (1 if is_expansion else _slowdown(rows * outputs))
        per_output += rows * writing * (2 if linear.has_residual else 1)
        if _suits_winograd(linear):
            batch, height, width, _ = shapes[node.outputs[0]]
            squares = batch * math.ceil(height / 2) * math.ceil(width / 2)
            # For each square it multiplies by 16 transformed weights, which stand for 9.
            rows = min(rows, (squares + _WINOGRAD_WEIGHT_ROWS) * 16 // 9)
            reading += _WINOGRAD_ELEMENT * input_elements
            per_output += _WINOGRAD_ELEMENT * batch * height * width
    else:
        reading = _PRODUCT_INPUT * input_elements
        per_output += rows * _PRODUCT_OUTPUT
    return rows * _multiply_add() + _READ_ROWS, reading, per_output


def _suits_winograd(linear: Linear) -> bool:
    """Whether the CPU runs the layer by Winograd's method, if its image is large enough."""
    window, inputs = linear.window, linear.weight.shape[-2]
    if not window or inputs % TILE or linear.has_gains:
        return False
    return window.taps == (3, 3) and window.strides == window.dilations == (1, 1)


def _time_of_other(node: Node, shapes: Shapes) -> float:
    """The time of a node that has no matrix."""
    operation = node.operation
    given, made = (
        max((math.prod(shapes[x]) for x in values if x in shapes), default=0)
        for values in (node.inputs, node.outputs)
    )
    if isinstance(operation, Linear | Pool) and operation.window:
        per_output = _DEPTHWISE_TAP * math.prod(operation.window.taps)
        activation = getattr(operation, "activation", None) or ""
        per_output += _ACTIVATIONS.get(activation, 0) * _multiply_add()
        per_input = _DEPTHWISE_INPUT * _slowdown(given)
        if isinstance(operation, Linear) and operation.expansion:
            given = given // operation.expansion.weight.shape[-2] * operation.groups
            per_input = _EXPANDED_INPUT
        return float(made * per_output + per_input * given)
    if isinstance(operation, Attention):
        return _time_of_attention(node, operation, shapes)
    if isinstance(operation, Norm | GroupNorm):
        return _NORM * made * math.sqrt(len(node.inputs))
    if isinstance(operation, Recurrence):
        steps, batch, _ = shapes[node.inputs[0]]
        per_step = operation.weight.size * (batch * _multiply_add() + _READ_ROWS / 2)
        return steps * per_step + _ACTIVATIONS["silu"] * given
    if node.op in stock_ops.CONTRACTIONS and node.inputs[0] in shapes:
        return made * shapes[node.inputs[0]][-1] * _multiply_add()
    if stock_ops.is_reshape(node):
        return 0
    return _ELEMENTWISE * (given if node.op in stock_ops.REDUCTIONS else made)


def _time_of_attention(node: Node, attention: Attention, shapes: Shapes) -> float:
    query, key = (shapes[x] for x in node.inputs[:2])
    keys = float(key[1])
    if attention.has_key_rows:  # They lie side by side, and a query sees those of its example.
        keys /= max(shapes[attention.operands(node.inputs).key_rows[0]][0], 1)
    scores = math.prod(query[:3]) * keys
    moved = math.prod(query) + math.prod(key)
    per_score = (_SCORE + _SCORE_FEATURE * query[3]) * _multiply_add()
    return scores * per_score + _ELEMENTWISE * moved


def _take_between(x: Value, shapes: Shapes, others: dict[Node, float]) -> float:
    """Takes the nodes that get narrower with `x` out of `others`, and returns their time."""
    total, stack = 0.0, [x]
    while stack:
        node = stack.pop().node
        if node is None or node not in others or isinstance(node.operation, Norm):
            continue
        total += others.pop(node)
        is_moved = stock_ops.is_reshape(node) or node.op in ("GatherV2", "Transpose")
        alike = [y for y in node.inputs if y in shapes and shapes[y][-1:] == shapes[x][-1:]]
        stack += node.inputs[:1] if is_moved else alike
    return total
