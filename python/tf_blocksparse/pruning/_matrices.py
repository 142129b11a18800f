"""The matrices of a traced model, and the variables that hold them."""

from __future__ import annotations

import collections
import dataclasses
import functools
import math
from collections.abc import Callable, Hashable, Iterable
from typing import Any

import numpy as np
import tensorflow as tf

from tf_blocksparse import _internals
from tf_blocksparse.graph.ir import stock_ops
from tf_blocksparse.graph.ir.constants import Constant, View
from tf_blocksparse.graph.ir.graph import Graph, Node, Value
from tf_blocksparse.graph.rules.affine import by_feature
from tf_blocksparse.graph.rules.epilogues import added_to, through_reshapes
from tf_blocksparse.graph.rules.units import linear_of
from tf_blocksparse.models._objects import walk
from tf_blocksparse.ops._payoff import why_too_narrow
from tf_blocksparse.pruning._least_squares import Array

_INSIDE = "it is inside a loop or a branch"
_NO_MATRIX = "it is not the matrix of a product or a plain convolution"


@dataclasses.dataclass
class Stored:
    """A variable, and the views through which the graph reads it."""

    variable: Any
    views: list[View]

    def places(self) -> Array:
        """Of each element that the graph sees, in the flattened variable."""
        size = math.prod(self.variable.shape)
        places = np.arange(size, dtype=np.min_scalar_type(size)).reshape(self.variable.shape)
        return functools.reduce(lambda array, view: view(array), self.views, places)

    def read(self) -> Array:
        return np.asarray(tf.cast(self.variable.value, tf.float32)).ravel()[self.places()]

    def write(self, values: Array) -> None:
        flat = np.empty(values.size, np.float32)
        flat[self.places().ravel()] = values.ravel()
        self.variable.assign(tf.cast(flat.reshape(self.variable.shape), self.variable.value.dtype))


@dataclasses.dataclass(eq=False)
class Matrix:
    """A convolution's has a row for each tap and input, as its patches have."""

    name: str
    nodes: list[Node]  # several, if it is shared
    kernel: Stored
    shape: tuple[int, ...]  # any taps, the inputs and the outputs
    bias: Stored | None = None
    residual: Value | None = None  # what its result is added to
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


class Variables:
    """Of a model: whose they are, and which nodes read them."""

    def __init__(self, model: Any, graph: Graph) -> None:
        self.owners: dict[Hashable, tuple[Any, Any]] = {
            id(weight.handle): (layer, weight)
            for layer in reversed(walk(model))
            for weight in _internals.own_weights(layer)
        }
        self.readers: dict[Hashable, set[Node]] = collections.defaultdict(set)
        for node in graph.walk():
            for part in (part for constant in node.constants() for part in constant.parts()):
                self.readers[part.variable].add(node)

    def stored(self, constant: Constant, readers: Iterable[Node]) -> Stored | str:
        """The variable that it is a view of, if only those nodes read it. Or else why not."""
        views: list[View] = []
        while constant.view:
            views.insert(0, constant.view)
            constant = constant.operands[0]
        _, variable = self.owners.get(constant.variable, (None, None))
        if variable is None or "float" not in variable.dtype:
            return "its kernel is computed, as a quantised, sparse or LoRA layer's is"
        if self.readers[constant.variable] - set(readers):
            return "its kernel has another use, as a tied embedding has"
        return Stored(variable, views)

    def by_feature(
        self, constant: Constant, count: int, readers: list[Node]
    ) -> list[Stored] | None:
        """The variables whose elements each make the same element of it, if nothing else does."""
        found = []
        for part in constant.parts():
            if part.size == 1:
                continue
            if not part.size == max(part.shape) == count:
                return None
            if not part.operands:
                if isinstance(stored := self.stored(part, readers), str):
                    return None
                found.append(stored)
            elif not part.view and part.op not in stock_ops.ELEMENTWISE:
                return None
        return found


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
    model: Any,
    graph: Graph,
    variables: Variables,
    block_size: int,
    may_change: Callable[[Any], bool] | None,
) -> tuple[list[Matrix], dict[str, str]]:
    """Those that can be pruned, and by name why each other one is left."""
    uses: dict[Any, list[Node]] = {}
    for node in graph.walk():
        if linear := linear_of(node):
            uses.setdefault(linear.weight.key, []).append(node)
    last, paths = last_layers(graph, graph.results.inputs), walk(model)
    names = {
        source: paths[layer] + ("" if "kernel" in weight.name[:6] else f"/{weight.name}")
        for source, (layer, weight) in variables.owners.items()
    }
    matrices, left = [], {}
    for nodes in uses.values():
        linear = linear_of(nodes[0])
        assert linear
        sources = [part.variable for part in linear.weight.parts() if part.variable in names]
        if not sources:
            continue
        name, layer = names[sources[0]], variables.owners[sources[0]][0]
        stored, shape = variables.stored(linear.weight, nodes), linear.weight.shape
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
        elif reason := why_too_narrow(shape[-2:], (block_size, block_size)):
            left[name] = reason
        else:
            matrices.append(Matrix(name, nodes, stored, shape))
            if len(nodes) == 1:
                _find_sums(matrices[-1], variables)
    known = {matrix.name for matrix in matrices} | set(left)
    for source, (_, weight) in reversed(variables.owners.items()):
        if len(weight.shape) > 1 and weight.name != "bias" and names[source] not in known:
            is_inner = any(node.graph is not graph for node in variables.readers[source])
            left[names[source]] = _INSIDE if is_inner else _NO_MATRIX
    return matrices, left


def _find_sums(matrix: Matrix, variables: Variables) -> None:
    y, outputs = matrix.nodes[0].outputs[0], matrix.shape[-1]
    while addition := added_to(y := through_reshapes(y)):
        term, total = addition
        if not term.constant:
            matrix.residual = term
            return
        if term.size == outputs and total.node and by_feature(y, term, outputs) is not None:
            stored = variables.stored(term.constant, [total.node])
            matrix.bias = matrix.bias if isinstance(stored, str) else stored
        y = total
