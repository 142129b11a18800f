"""Finds the weights of a traced model that can be pruned, with their biases and residual sums."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
import tensorflow as tf

from tf_blocksparse.graph.ir import stock_ops
from tf_blocksparse.graph.ir.graph import Graph, Node, Value
from tf_blocksparse.graph.rules import affine
from tf_blocksparse.graph.rules.branches import sum_after
from tf_blocksparse.graph.rules.units import linear_of
from tf_blocksparse.layouts._tiling import TILE
from tf_blocksparse.ops._payoff import why_too_narrow
from tf_blocksparse.pruning._least_squares import Array
from tf_blocksparse.pruning._weights import StoredWeight, Weights

_INSIDE = "it is inside a loop, a branch or a function that needs XLA"
_NO_MATRIX = "it is not the matrix of a product or a plain convolution"


@dataclasses.dataclass(eq=False)
class Matrix:
    """The weight of a product or a convolution. The latter has a row for each tap and input."""

    name: str
    nodes: list[Node]  # several, if it is shared
    kernel: StoredWeight
    shape: tuple[int, ...]  # any taps, the inputs and the outputs
    takes_blocks: bool = True  # or else it can only be narrowed
    bias: StoredWeight | None = None  # which may be the offset of a batch norm after it
    bias_scale: Any = 1  # what its result is multiplied by before the bias is added
    residual: Value | None = None  # what its result is added to
    residual_scale: Any = 1  # what its result is multiplied by before that
    is_branch: bool = False  # whether it is the last layer of a residual branch
    # What must be added to the bias after its outputs have changed their basis. The graph still has
    # the old bias.
    offset: Any = 0

    def weights(self) -> Array:
        """The current weights, as `[rows, outputs]`."""
        return self.kernel.read().reshape(-1, self.shape[-1])

    @property
    def size(self) -> int:
        return int(np.prod(self.shape))

    def rows(self, inputs: Array) -> Array:
        """The rows of all taps for these inputs, which lie along the array's last axis."""
        taps = np.arange(self.size // self.shape[-1], step=self.shape[-2])
        return (inputs[..., None] + taps).reshape(*inputs.shape[:-1], -1)


def upstream(values: Iterable[Value], stops: tuple[str, ...] = ()) -> set[Node]:
    """The nearest layers that these floats are computed from. The search ends at the `stops`."""
    found, stack = set(), list(values)
    seen = set(stack)
    while stack:
        node = stack.pop().node
        if node and node.op == "Linear":
            found.add(node)
        elif node and node.op not in stops:
            new = [x for x in node.inputs if x.dtype.is_floating and x not in seen]
            seen.update(new)
            stack += new
    return found


def last_layers(graph: Graph, results: Iterable[Value]) -> set[Node]:
    """The layers that give these results, with no norm between, and feed no other layer."""
    inner = upstream(node.inputs[0] for node in graph.nodes if node.op == "Linear")
    return upstream(results, ("Norm",)) - inner


def find_matrices(
    graph: Graph,
    weights: Weights,
    block_size: int,
    may_change: Callable[[Any], bool] | None,
    narrows_any: bool,
) -> tuple[list[Matrix], dict[str, str]]:
    """The matrices that can be pruned, and by name the reason to leave each other one.

    Some matrices have no blocks to lose, or would gain no time by losing any. With `narrows_any`
    those are returned too, as matrices that can only be narrowed.
    """
    uses: dict[Any, list[Node]] = {}
    for node in graph.walk():
        if linear := linear_of(node):
            uses.setdefault(linear.weight.key, []).append(node)
    last, known = last_layers(graph, graph.results.inputs), weights.by_source
    matrices, left = [], {}
    for nodes in uses.values():
        linear = linear_of(nodes[0])
        assert linear
        sources = [known[x.variable] for x in linear.weight.parts() if x.variable in known]
        if not sources:
            continue
        name, layer = sources[0].name, sources[0].owner or sources[0]
        stored, shape = weights.stored(linear.weight, nodes), linear.weight.shape
        too_narrow = why_too_narrow(shape[-2:], (block_size, block_size))
        if isinstance(stored, str):
            left[name] = stored
        elif may_change and not may_change(layer):
            left[name] = "layer_filter excludes it"
        elif not may_change and last.intersection(nodes):
            left[name] = "it is a last layer"
        elif any(node.graph is not graph for node in nodes):
            left[name] = _INSIDE
        elif len(shape) > 4:
            left[name] = "it is a 3-D convolution"
        elif too_narrow and not narrows_any:
            left[name] = too_narrow
        else:
            takes_blocks = not too_narrow and not (narrows_any and _tiles_straddle_taps(shape))
            matrices.append(Matrix(name, nodes, stored, shape, takes_blocks))
            if len(nodes) == 1:
                _find_bias_and_residual(matrices[-1], weights)
    named = {matrix.name for matrix in matrices} | set(left)
    return matrices, left | _other_weights(graph, weights, named)


def _tiles_straddle_taps(shape: tuple[int, ...]) -> bool:
    """Whether a packed tile would hold rows of two taps, so that a zero block saves no time."""
    return bool(np.prod(shape[:-2]) > 1 and shape[-2] % TILE)


def _other_weights(graph: Graph, weights: Weights, named: set[str]) -> dict[str, str]:
    """The reason to leave each weight that looks like a matrix, and is not among the `named`."""
    left = {}
    for source, weight in reversed(weights.by_source.items()):
        is_matrix = sum(size > 1 for size in weight.shape) > 1 and "bias" not in weight.name[-6:]
        if is_matrix and weight.name not in named:
            is_inner = any(node.graph is not graph for node in weights.readers[source])
            left[weight.name] = _INSIDE if is_inner else _NO_MATRIX
            if weight.original.dtype == tf.float64:
                left[weight.name] = "it is in float64"
    return left


def _find_bias_and_residual(matrix: Matrix, weights: Weights) -> None:
    """Fills in what is added to the matrix's result, which refitting uses."""
    (y,), outputs = matrix.nodes[0].outputs, matrix.shape[-1]
    unscaled = affine.after(y, outputs, y.sole_reader, may_scale=False)
    whole = affine.after(y, outputs, y.sole_reader)
    matrix.bias = _last_bias(unscaled.nodes, outputs, weights)
    scale = 1 if whole.scale is None else whole.scale.astype(np.float32)
    if matrix.bias is None and whole.scale is not None:
        matrix.bias = _offset_of_batch_norm(whole.nodes, outputs, weights)
        matrix.bias_scale = scale
    if found := sum_after(whole.result):
        branch, total = found
        residual = total.other_input(branch)
        if residual.op == "BroadcastTo":
            residual = residual.inputs[0]
        if not residual.constant:
            matrix.residual, matrix.residual_scale = residual, scale
            matrix.is_branch = _goes_round(residual, matrix.nodes[0])


def _last_bias(nodes: list[Node], outputs: int, weights: Weights) -> StoredWeight | None:
    """The last weight that one of these nodes adds, with a number for each output."""
    bias = None
    for node in nodes:
        if node.op not in stock_ops.ADDITIONS:
            continue
        for term in (x.constant for x in node.inputs if x.constant and x.size == outputs):
            if not isinstance(stored := weights.stored(term, [node]), str):
                bias = stored
    return bias


def _offset_of_batch_norm(nodes: list[Node], outputs: int, weights: Weights) -> StoredWeight | None:
    last = [node for node in nodes if node.op != "Cast"][-1]
    if last.op in stock_ops.BATCH_NORMS:
        terms = last.inputs[2:3]
    else:
        terms = last.inputs if last.op in stock_ops.ADDITIONS else []
    constants = [x.constant for x in terms if x.constant and x.size == outputs]
    return weights.term_of(constants[0], last) if constants else None


def _goes_round(residual: Value, node: Node) -> bool:
    """Whether the node ends a branch that the residual bypasses.

    It does if the layers just before it play no part in the residual. They do play one if the node
    is the projection on a block's shortcut.
    """
    inner = upstream(node.inputs[:1])
    return bool(inner) and inner.isdisjoint(_all_layers_before(residual))


def _all_layers_before(value: Value) -> set[Node]:
    found, stack, seen = set(), [value], {value}
    while stack:
        if (node := stack.pop().node) is None:
            continue
        if node.op == "Linear":
            found.add(node)
            inputs = node.inputs[:1]
        else:
            inputs = [x for x in node.inputs if x.dtype.is_floating]
        stack += [x for x in inputs if x not in seen]
        seen.update(inputs)
    return found
