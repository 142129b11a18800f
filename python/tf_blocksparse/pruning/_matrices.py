"""The matrices of a traced model, and the variables that hold them."""

from __future__ import annotations

import collections
import dataclasses
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np
import tensorflow as tf

from tf_blocksparse import _internals
from tf_blocksparse.graph._fixed import Fixed, View, places_in
from tf_blocksparse.graph._ir import Graph, Node, Value
from tf_blocksparse.graph._match import POINTWISE, other_operand, sole_reader
from tf_blocksparse.graph._products import as_bias, through_reshapes
from tf_blocksparse.graph._units import kernel_of
from tf_blocksparse.models._objects import walk
from tf_blocksparse.models._payoff import why_too_narrow
from tf_blocksparse.pruning._least_squares import Array

_SUMS = ("Add", "AddV2", "BiasAdd")


@dataclasses.dataclass
class Stored:
    """A variable, and the views through which the graph reads it."""

    variable: Any
    views: list[View]

    def places(self) -> Array:
        """Of each element that the graph sees, in the flattened variable."""
        return places_in(self.variable.shape, self.views)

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
        self.owners = {
            id(weight.handle): (layer, weight)
            for layer in reversed(walk(model))
            for weight in _internals.own_weights(layer)
        }
        self.readers: dict[int, set[Node]] = collections.defaultdict(set)
        for node in graph.walk():
            for fixed in (kernel_of(node), *(value.fixed for value in node.inputs)):
                for part in parts_of(fixed):
                    if part.source:
                        self.readers[part.source].add(node)

    def stored(self, fixed: Fixed, readers: Iterable[Node]) -> Stored | str:
        """The variable that it is a view of, if only those nodes read it. Or else why not."""
        fixed, views = fixed.unviewed()
        if fixed.source not in self.owners or "float" not in self.owners[fixed.source][1].dtype:
            return "its kernel is computed, as a quantised, sparse or LoRA layer's is"
        if self.readers[fixed.source] - set(readers):
            return "its kernel has another use, as a tied embedding has"
        return Stored(self.owners[fixed.source][1], views)

    def by_feature(self, fixed: Fixed, count: int, readers: list[Node]) -> list[Stored] | None:
        """The variables whose elements each make the same element of it, if nothing else does."""
        found = []
        for part in parts_of(fixed):
            shape = part.tensor().shape
            if shape.num_elements() == 1 or (shape.rank == 1 and part.tensor().dtype.is_integer):
                continue
            if not shape.num_elements() == max(shape) == count:
                return None
            if not part.operands:
                found.append(self.stored(part, readers))
            elif not part.view and part.op not in POINTWISE:
                return None
        return None if any(isinstance(each, str) for each in found) else found  # type: ignore[return-value]


def parts_of(fixed: Fixed | None) -> Iterator[Fixed]:
    if fixed:
        yield fixed
        for operand in fixed.operands[: 1 if fixed.view else None]:
            yield from parts_of(operand)


def upstream(values: Iterable[Value], stops: tuple[str, ...] = ()) -> set[Node]:
    """The nearest products and convolutions that these floats are computed from."""
    found, stack = set(), list(values)
    seen = set(stack)
    while stack:
        node = stack.pop().node
        if node and node.op in ("Product", "Conv2D"):
            found.add(node)
        elif node and node.op not in stops:
            new = [x for x in node.inputs if x.dtype.is_floating and x not in seen]
            seen.update(new)
            stack += new
    return found


def last_layers(graph: Graph, results: Iterable[Value]) -> set[Node]:
    """Those that give these results, and feed no other layer. A norm after one makes it inner."""
    inner = upstream(node.inputs[0] for node in graph.nodes if node.op in ("Product", "Conv2D"))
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
        if kernel := kernel_of(node):
            uses.setdefault(kernel.key, []).append(node)
    last, paths = last_layers(graph, graph.results.inputs), walk(model)
    names = {
        source: paths[layer] + ("" if "kernel" in weight.name[:6] else f"/{weight.name}")
        for source, (layer, weight) in variables.owners.items()
    }
    matrices, left = [], {}
    for nodes in uses.values():
        kernel = kernel_of(nodes[0])
        assert kernel
        sources = [part.source for part in parts_of(kernel) if part.source in names]
        if not sources:
            continue
        name, layer = names[sources[0]], variables.owners[sources[0]][0]
        stored, shape = variables.stored(kernel, nodes), tuple(kernel.tensor().shape)
        if isinstance(stored, str):
            left[name] = stored
        elif may_change and not may_change(layer):
            left[name] = "layer_filter excludes it"
        elif not may_change and last.intersection(nodes):
            left[name] = "it is a last layer"
        elif any(node.graph is not graph for node in nodes):
            left[name] = "it is inside a loop or a branch"
        elif nodes[0].op == "Conv2D" and nodes[0].attribute("padding") == "EXPLICIT":
            left[name] = "it has explicit padding"
        elif reason := why_too_narrow(shape[-2:], (block_size, block_size)):
            left[name] = reason
        else:
            matrices.append(Matrix(name, nodes, stored, shape))
            if len(nodes) == 1:
                _find_sums(matrices[-1], variables)
    known = {matrix.name for matrix in matrices} | set(left)
    for source, (_, weight) in reversed(variables.owners.items()):
        if len(weight.shape) > 1 and weight.name != "bias" and names[source] not in known:
            left[names[source]] = "it is not the matrix of a product or a plain convolution"
    return matrices, left


def _find_sums(matrix: Matrix, variables: Variables) -> None:
    y, outputs = matrix.nodes[0].outputs[0], matrix.shape[-1]
    while (reader := sole_reader(y := through_reshapes(y))) and reader.op in _SUMS:
        term = other_operand(reader, y)
        if not term.fixed:
            matrix.residual = term
            return
        if term.size == outputs and as_bias(y, term, outputs) is not None:
            stored = variables.stored(term.fixed, [reader])
            matrix.bias = matrix.bias if isinstance(stored, str) else stored
        y = reader.outputs[0]
