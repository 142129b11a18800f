"""The matrices of a traced model."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from tf_blocksparse.graph.ir import stock_ops
from tf_blocksparse.graph.ir.graph import Graph, Node, Value
from tf_blocksparse.graph.rules import affine
from tf_blocksparse.graph.rules.branches import sum_after
from tf_blocksparse.graph.rules.units import linear_of
from tf_blocksparse.layouts._tiling import TILE
from tf_blocksparse.ops._payoff import why_too_narrow
from tf_blocksparse.pruning._least_squares import Array
from tf_blocksparse.pruning._weights import Stored, Weights

_INSIDE = "it is inside a loop or a branch"
_NO_MATRIX = "it is not the matrix of a product or a plain convolution"


@dataclasses.dataclass(eq=False)
class Matrix:
    """A convolution's has a row for each tap and input, as its patches have."""

    name: str
    nodes: list[Node]  # several, if it is shared
    kernel: Stored
    shape: tuple[int, ...]  # any taps, the inputs and the outputs
    takes_blocks: bool = True  # or else it can only be narrowed
    bias: Stored | None = None  # which may be the offset of a batch norm after it
    bias_scale: Any = 1  # of its result, by the time that the bias is added
    residual: Value | None = None  # what its result is added to
    residual_scale: Any = 1  # of its result, by then
    is_branch: bool = False  # whether that residual goes round it
    offset: Any = 0  # what a new basis of its outputs adds to the bias, which the graph lacks

    def weights(self) -> Array:
        return self.kernel.read().reshape(-1, self.shape[-1])

    @property
    def size(self) -> int:
        return int(np.prod(self.shape))

    def rows(self, inputs: Array) -> Array:
        """Those of some inputs, which are along the last axis."""
        taps = np.arange(self.size // self.shape[-1], step=self.shape[-2])
        return (inputs[..., None] + taps).reshape(*inputs.shape[:-1], -1)


def upstream(values: Iterable[Value], stops: tuple[str, ...] = ()) -> set[Node]:
    """The nearest products and convolutions that these floats are computed from."""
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
    """Those that give these results, and feed no other layer. A norm after one makes it inner."""
    inner = upstream(node.inputs[0] for node in graph.nodes if node.op == "Linear")
    return upstream(results, ("Norm",)) - inner


def find_matrices(
    graph: Graph,
    weights: Weights,
    block_size: int,
    may_change: Callable[[Any], bool] | None,
    narrows_any: bool,
) -> tuple[list[Matrix], dict[str, str]]:
    """Those that can be pruned, and by name why each other one is left.

    With `narrows_any`, they take in those that have no blocks to lose, or gain no time by that.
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
            straddles_taps = (
                narrows_any and len(shape) > 2 and np.prod(shape[:-2]) > 1 and shape[-2] % TILE
            )
            matrices.append(Matrix(name, nodes, stored, shape, not (too_narrow or straddles_taps)))
            if len(nodes) == 1:
                _find_sums(matrices[-1], weights)
    named = {matrix.name for matrix in matrices} | set(left)
    for source, weight in reversed(known.items()):
        is_matrix = sum(size > 1 for size in weight.shape) > 1 and "bias" not in weight.name[-6:]
        if is_matrix and weight.name not in named:
            is_inner = any(node.graph is not graph for node in weights.readers[source])
            left[weight.name] = _INSIDE if is_inner else _NO_MATRIX
    return matrices, left


def _find_sums(matrix: Matrix, weights: Weights) -> None:
    (y,), outputs = matrix.nodes[0].outputs, matrix.shape[-1]
    unscaled, whole = (affine.after(y, outputs, y.sole_reader, may_scale=x) for x in (False, True))
    for node in unscaled.nodes:
        for term in (x.constant for x in node.inputs if x.constant and x.size == outputs):
            stored = weights.stored(term, [node]) if node.op in stock_ops.ADDITIONS else ""
            matrix.bias = matrix.bias if isinstance(stored, str) else stored
    scale = 1 if whole.scale is None else whole.scale.astype(np.float32)
    if matrix.bias is None and whole.scale is not None:
        matrix.bias = _offset_of_batch_norm(whole.nodes, outputs, weights)
        matrix.bias_scale = scale
    if found := sum_after(whole.result):
        residual = found[1].other_input(found[0])
        residual = residual.inputs[0] if residual.op == "BroadcastTo" else residual
        if not residual.constant:
            matrix.residual, matrix.residual_scale = residual, scale
            matrix.is_branch = _goes_round(residual, matrix.nodes[0])


def _offset_of_batch_norm(nodes: list[Node], outputs: int, weights: Weights) -> Stored | None:
    last = [node for node in nodes if node.op != "Cast"][-1]
    if last.op in stock_ops.BATCH_NORMS:
        terms = last.inputs[2:3]
    else:
        terms = last.inputs if last.op in stock_ops.ADDITIONS else []
    constants = [x.constant for x in terms if x.constant and x.size == outputs]
    return weights.term_of(constants[0], last) if constants else None


def _goes_round(residual: Value, node: Node) -> bool:
    """Whether the layers before the node play no part in the residual. A projection's do."""
    inner = upstream(node.inputs[:1])
    return bool(inner) and not inner & _before(upstream([residual]))


def _before(nodes: set[Node]) -> set[Node]:
    """Those layers, and the ones that they read, and so on."""
    found, stack = set(nodes), list(nodes)
    while stack:
        new = upstream(stack.pop().inputs[:1]) - found
        found |= new
        stack += new
    return found
