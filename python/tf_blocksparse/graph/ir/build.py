"""Makes nodes for the rules.

The functions for reshapes, transposes, broadcasts and casts add no node where they can prove that
none is needed, so a rule can call them without checking first.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from tf_blocksparse import _internals
from tf_blocksparse.graph.ir import sizes
from tf_blocksparse.graph.ir.constants import Constant
from tf_blocksparse.graph.ir.graph import Graph, Node, Value
from tf_blocksparse.graph.ir.operations import Indexing, Operation, Sizes
from tf_blocksparse.graph.ir.sizes import Shape, Size


def constant(values: Any, dtype: tf.DType = tf.int32) -> Value:
    return Value.of(Constant.of(values, dtype))


def stock_node(graph: Graph, op: str, inputs: Sequence[Value], **options: Any) -> Node:
    """One of TensorFlow's ops, with no outputs yet.

    `options` are its attributes. Those that give a type or a list's length follow from the inputs.
    """
    definition = _internals.op_definition(op)
    # One argument may be a list of tensors, as in `ConcatV2`. Each other one is a single input.
    list_length = len(inputs) - len(definition.input_arg) + 1
    index = 0
    for argument in definition.input_arg:
        if argument.type_attr:
            options[argument.type_attr] = inputs[index].dtype
        if argument.number_attr:
            options[argument.number_attr] = list_length
        index += list_length if argument.number_attr else 1
    attributes = {each.name: each.default_value for each in definition.attr}
    attributes |= {name: _attribute(value) for name, value in options.items()}
    return Node(op, list(inputs), graph, attributes=attributes)


def _attribute(value: Any) -> Any:
    if isinstance(value, tf.DType):
        return tf.compat.v1.AttrValue(type=value.as_datatype_enum)
    if isinstance(value, str):
        return tf.compat.v1.AttrValue(s=value.encode())
    if isinstance(value, bool):
        return tf.compat.v1.AttrValue(b=value)
    return tf.compat.v1.AttrValue(i=value)


def stock(graph: Graph, op: str, inputs: Sequence[Value], shape: Any, **options: Any) -> Value:
    """Makes a stock op with one output, which has its first input's dtype, and returns that."""
    return stock_node(graph, op, inputs, **options).add_output(inputs[0].dtype, shape)


def typed(graph: Graph, operation: Operation, inputs: Sequence[Value], name: str = "") -> Node:
    """A node for one of our typed operations, with no outputs yet."""
    return Node(type(operation).__name__, list(inputs), graph, name, operation=operation)


def indexing(
    graph: Graph, function: Callable[..., Any], inputs: Sequence[Value], dtype: tf.DType, shape: Any
) -> Value:
    """The result of `function`, which gets the inputs' tensors when the graph is written."""
    return typed(graph, Indexing(function), inputs).add_output(dtype, shape)


def of_sizes(elements: Sequence[Size], dtype: tf.DType = tf.int32, rank: int = 1) -> Value:
    """These sizes as an integer tensor: a vector, or with `rank=0` a scalar.

    It is made only once, and outside every loop that it does not depend on.
    """
    shape = (len(elements),) if rank else ()
    origins = tuple(dict.fromkeys(each for size in elements for each in sizes.origins(size)))
    if not origins:
        return constant(np.reshape(np.array(elements, np.int64), shape), dtype)
    inputs = [origin.value.current() for origin in origins]
    graphs = [origin.value.graph for origin in origins if origin.value.graph]
    graph = max(graphs, key=lambda each: each.depth)
    key = tuple(elements), dtype, rank
    if key not in graph.size_values:
        value = typed(graph, Sizes(tuple(elements), origins), inputs).add_output(dtype, shape)
        value.elements = tuple(elements)
        graph.size_values[key] = value
    return graph.size_values[key].current()


def _reshape_argument(x: Value, shape: Shape) -> Value:
    """The shape input of a `Reshape`. A lone unknown size is -1, which needs no ops."""
    unknown = [size for size in shape if not isinstance(size, int)]
    fits = x.shape is not None and sizes.product(x.shape) == sizes.product(shape)
    if len(unknown) == 1 and fits and 0 not in shape:
        return constant([-1 if size in unknown else size for size in shape])
    return of_sizes(shape)


def reshape(graph: Graph, x: Value, shape: Sequence[Size]) -> Value:
    shape = tuple(shape)
    if x.shape != shape and x.op == "Reshape":
        x = x.inputs[0]
    if x.shape == shape:
        return x
    if x.constant and all(isinstance(size, int) for size in shape):
        return Value.of(x.constant.reshaped(sizes.static(shape)))  # type: ignore[arg-type]
    return stock(graph, "Reshape", [x, _reshape_argument(x, shape)], shape)


def permutation(node: Node | None) -> list[int] | None:
    """The order of a transpose's axes, none of them negative, if it is constant and valid."""
    if node is None or node.op != "Transpose" or (order := node.inputs[1].integers()) is None:
        return None
    order = [axis + len(order) if axis < 0 else axis for axis in order]
    is_valid = sorted(order) == list(range(len(order))) and node.inputs[0].rank == len(order)
    return order if is_valid else None


def transpose(graph: Graph, x: Value, order: Sequence[int]) -> Value:
    if before := permutation(x.node):
        x, order = x.inputs[0], [before[axis] for axis in order]
    if list(order) == sorted(order):
        return x
    if x.constant:
        return Value.of(x.constant.transposed(order))
    return stock(graph, "Transpose", [x, constant(order)], [x.axes[axis] for axis in order])


def broadcast_to(graph: Graph, x: Value, shape: Sequence[Size]) -> Value:
    """Broadcasts `x`. When the graph runs, that copies nothing if the shapes are equal."""
    if x.shape == tuple(shape):
        return x
    return stock(graph, "BroadcastTo", [x, of_sizes(shape)], shape)


def cast(graph: Graph, x: Value, dtype: tf.DType) -> Value:
    if x.dtype == dtype:
        return x
    return stock_node(graph, "Cast", [x], DstT=dtype).add_output(dtype, x.shape)


def gather(graph: Graph, x: Value, indices: Value, axis: int) -> Value:
    shape = (*x.axes[:axis], *indices.axes, *x.axes[axis + 1 :])
    return stock(graph, "GatherV2", [x, indices, constant(axis)], shape)


def elementwise(graph: Graph, op: str, *inputs: Value, **options: Any) -> Value:
    return stock(graph, op, inputs, sizes.broadcast_shapes(x.axes for x in inputs), **options)


def inline(call: Node, index: int = 0) -> None:
    """Moves the nodes of one of a call's bodies into its own graph. Only the results are kept."""
    body = call.bodies[index]
    for node in body.nodes[:-1]:
        for inner in node.bodies:
            inner.parent = call.graph
        node.graph = call.graph
        for y in node.outputs:
            y.graph = call.graph
    for old, new in zip(call.outputs, body.results.inputs, strict=False):
        old.replace(new)
