"""Finds the products with fixed weights, each with its bias and its activation."""

from __future__ import annotations

import dataclasses
import functools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from tf_blocksparse.graph._fixed import Fixed, Store
from tf_blocksparse.graph._ir import FLOATS, Context, Graph, Node, Value
from tf_blocksparse.graph._match import (
    Contraction,
    Region,
    erfc,
    escapes,
    is_pointwise,
    other_operand,
    sole_reader,
)
from tf_blocksparse.layers._einsum import reshape_last
from tf_blocksparse.reference._blocks import sides, unpack

_FAR = 10.0 ** np.arange(2, 31, 4)  # where a clipped activation parts from its model
_PROBES: Any = np.concatenate([-_FAR, np.linspace(-12, 12, 193), _FAR])[None]
_TOLERANCES = {tf.float32: 1e-6, tf.float16: 5e-4, tf.bfloat16: 4e-3}  # of its rounded constants
with np.errstate(over="ignore"):
    _ACTIVATIONS = {
        "relu": np.maximum(_PROBES, 0),
        "gelu": _PROBES * erfc(-_PROBES / math.sqrt(2)) / 2,
        "gelu_tanh": _PROBES
        * (1 + np.tanh(math.sqrt(2 / math.pi) * (_PROBES + 0.044715 * _PROBES**3)))
        / 2,
        "silu": _PROBES / (1 + np.exp(-_PROBES)),
    }


@dataclasses.dataclass
class Product:
    """Of the node's one input, on its last axis."""

    matrix: Fixed
    shape: tuple[int, int]
    bias: Any = None
    activation: str | None = None
    parts: Sequence[Product] = ()  # side by side, if it is a merger


def product_of(node: Node) -> Product:
    product: Product = node.attributes["product"]
    return product


def new_product(graph: Graph, x: Value, product: Product) -> Value:
    shape = x.shape and (*x.shape[:-1], product.shape[1])
    return Node("Product", [x], graph, attributes={"product": product}).give(x.dtype, shape)


def _reshaped(graph: Graph, x: Value, count: int, sizes: list[int]) -> Value:
    assert x.shape is not None
    if list(x.shape[-count:]) == sizes:
        return x
    emit = functools.partial(reshape_last, count=count, sizes=sizes)
    return graph.call("Reshape", emit, [x], x.dtype, (*x.shape[:-count], *sizes), count=count)


def _from_contraction(node: Node, axes: Contraction, store: Store) -> Value | None:
    fixed = [index for index, x in enumerate(node.inputs) if x.fixed]
    if len(fixed) != 1:
        return None
    (weights, kernel), (x, data) = list(zip(node.inputs, axes, strict=False))[
        :: -1 if fixed[0] else 1
    ]
    assert weights.fixed and weights.shape and x.shape is not None
    source, size = weights.fixed, {a: n or 0 for a, n in zip(kernel, weights.shape, strict=True)}
    rows = "".join(a for a in data if a not in kernel)
    inputs = "".join(a for a in data if a in kernel)
    outputs = "".join(a for a in axes.result if a not in data)
    is_matrix = sorted(axes.result) == sorted(rows + outputs) and len(kernel) == len(
        inputs + outputs
    )
    if not (is_matrix and inputs and outputs and weights.size):
        return None
    if any(x.shape[data.index(a)] not in (None, size[a]) for a in inputs):
        return None
    if sole_reader(x) is node and x.node and x.node.graph is node.graph:
        x.shape = tuple(size.get(a, n) for a, n in zip(data, x.shape, strict=True))
    order = tuple(kernel.index(a) for a in inputs + outputs)
    shape = math.prod(map(size.__getitem__, inputs)), math.prod(map(size.__getitem__, outputs))
    matrix = Fixed(
        (source.key, order, shape),
        lambda: tf.reshape(tf.transpose(source.tensor(), order), shape),
        [source],
        lambda array: array.transpose(order).reshape(shape),
    )
    matrix.key = store.once(("unspelt", matrix.key), matrix.unspelt_key), x.dtype
    graph = node.graph
    x = _reshaped(
        graph, graph.transpose(x, [data.index(a) for a in rows + inputs]), len(inputs), [shape[0]]
    )
    y = _reshaped(
        graph, new_product(graph, x, Product(matrix, shape)), 1, [size[a] for a in outputs]
    )
    return graph.transpose(y, [(rows + outputs).index(a) for a in axes.result])


def _from_sparse(node: Node) -> Value | None:
    """This package's own product."""
    assert node.source
    x, blocks, *bias = node.inputs
    if (
        node.attribute("Tgate")
        or len(node.outputs) > 1
        or not all(v.fixed for v in node.inputs[1:])
    ):
        return None
    layout, transpose, source = (
        node.source.get_attr("layout"),
        node.attribute("transpose"),
        blocks.fixed,
    )
    inputs, outputs = sides(layout)
    # Packing goes by way of the dense matrix.
    if not source or not 0 < inputs.features * outputs.features <= 1 << 28:
        return None

    def compute() -> tf.Tensor:
        matrix = unpack(tf.cast(source.tensor(), tf.float32), inputs, outputs)[0]
        return tf.cast(tf.transpose(matrix) if transpose else matrix, x.dtype)

    shape: Any = (inputs.features, outputs.features)[:: -1 if transpose else 1]
    product = Product(Fixed((source.key, layout, transpose), compute, [source]), shape)
    product.bias = bias[0].fixed.array().astype(np.float32) if bias and bias[0].fixed else None
    product.activation = node.attribute("activation").replace("none", "") or None
    return new_product(node.graph, x, product)


def find_products(graph: Graph, context: Context) -> None:
    for node in list(graph.walk()):
        if not node.outputs or any(x.dtype != node.outputs[0].dtype for x in node.inputs[:2]):
            continue
        axes = Contraction.of(node)
        if node.outputs[0].dtype not in FLOATS or not (axes or node.op == "TfBlocksparseMatmul"):
            continue
        if y := _from_contraction(node, axes, context.store) if axes else _from_sparse(node):
            node.outputs[0].replace(y)
            for x in node.inputs[:2]:
                if x.fixed and not context.on_gpu:  # there most stay as they are
                    context.store.note_packed(x.fixed)
        elif any(x.fixed and x.rank > 1 for x in node.inputs):
            context.note("product: left, as it is not one of a matrix")


def through_reshapes(y: Value) -> Value:
    while (reader := sole_reader(y)) and reader.op == "Reshape" and reader.inputs[0] is y:
        y = reader.outputs[0]
    return y


def as_bias(y: Value, term: Value, outputs: int) -> Any:
    """A fixed term for each of the product's outputs, or None if it varies by row."""
    if not term.fixed or not y.shape or not 0 <= term.rank <= y.rank:
        return None
    for count in range(1, y.rank + 1):
        last: Any = y.shape[-count:]
        if None not in last and math.prod(last) == outputs:
            array = term.fixed.array().astype(np.float32)
            own = array.shape[-count:]
            fits = math.prod(own) == array.size and np.broadcast_shapes(own, last) == last
            return np.broadcast_to(array.reshape(own), last).ravel() if fits else None
    return None


def activation_of(x: Value) -> tuple[str, Value] | None:
    """Its name and its result, if nothing else reads `x`."""
    region = Region(x, is_pointwise, lambda value: value.size == 1 and value.rank <= x.rank)
    values = region.evaluate(_PROBES)
    for y in reversed([node.outputs[0] for node in region.nodes]):
        nodes = region.behind(y)
        if y.dtype != x.dtype or escapes([x, *(node.outputs[0] for node in nodes[:-1])], nodes):
            continue
        errors = {
            name: np.max(abs(values[y] - z) / (1 + abs(z))) for name, z in _ACTIVATIONS.items()
        }
        name = min(errors, key=errors.__getitem__)
        if errors[name] <= _TOLERANCES[x.dtype]:
            return name, y
    return None


def fuse_epilogues(graph: Graph, context: Context) -> None:
    for node in [node for node in graph.walk() if node.op == "Product"]:
        product, y = product_of(node), node.outputs[0]
        while not product.activation:
            y = through_reshapes(y)
            reader, result = sole_reader(y), None
            if reader and reader.op in ("Add", "AddV2", "BiasAdd") and is_pointwise(reader):
                bias = as_bias(y, other_operand(reader, y), product.shape[1])
                if bias is not None:
                    product.bias = bias if product.bias is None else product.bias + bias
                    result = reader.outputs[0]
            if result is None and (found := activation_of(y)):
                product.activation, result = found
            if result is None:
                break
            y.readers = [each for each in y.readers if each.op == "Shape"]
            result.replace(y)
