"""TensorFlow: the ops of a traced graph, which `optimize` reads and makes again."""

from __future__ import annotations

import contextlib
import weakref
from collections.abc import Iterator
from typing import Any

import tensorflow as tf
from tensorflow.python.eager import context
from tensorflow.python.eager.polymorphic_function import function_context
from tensorflow.python.framework import function_def_to_graph, ops
from tensorflow.python.ops import (
    resource_variable_ops,
)
from tensorflow.python.saved_model import save, save_context

from tf_blocksparse._internals.calls import execute_unrecorded, op_definition

eagerly = context.eager_mode  # `tf.init_scope` is not eager under a TensorFlow 1 graph
_GRAPHS_OF_FUNCTIONS: weakref.WeakKeyDictionary[Any, Any] = weakref.WeakKeyDictionary()


def _find_function(graph: tf.Graph, name: str) -> Any:
    """Nothing public finds a function by its name."""
    while graph._get_function(name) is None:
        graph = graph.outer_graph
    return graph._get_function(name)


def function_graph(graph: tf.Graph, name: str) -> Any:
    """The ops of one of a graph's functions. An imported one has only its definition."""
    function = _find_function(graph, name)
    if getattr(function, "graph", None) is not None:
        return function.graph
    if function not in _GRAPHS_OF_FUNCTIONS:
        with graph.as_default():
            converted = function_def_to_graph.function_def_to_graph(function.cached_definition)
        _GRAPHS_OF_FUNCTIONS[function] = converted
    return _GRAPHS_OF_FUNCTIONS[function]


def _callees(op: tf.Operation) -> dict[str, list[str]]:
    """For each of an op's attributes that holds functions, their names."""
    named = (attribute.name for attribute in op.op_def.attr if "func" in attribute.type)
    return {name: [each.name for each in tf.nest.flatten(op.get_attr(name))] for name in named}


def functions_of(op: tf.Operation) -> dict[str, list[Any]]:
    """For each of an op's attributes that holds functions, their graphs."""
    return {
        attribute: [function_graph(op.graph, name) for name in names]
        for attribute, names in _callees(op).items()
    }


def attributes_of_callee(op: tf.Operation) -> dict[str, Any]:
    """The attributes of the function that a call op runs."""
    return dict(_find_function(op.graph, op.get_attr("f").name).cached_definition.attr)


def add_functions_of(op: tf.Operation, graph: tf.Graph) -> None:
    """Adds the functions that `op` calls to `graph`, so that a copy of the op can call them.

    In TensorFlow 1, an op's type may itself be the name of a function.
    """
    names = [op.type] if op_definition(op.type) is None else tf.nest.flatten(_callees(op))
    for name in filter(None, names):
        if not graph._is_function(name):
            for inner in function_graph(op.graph, name).get_operations():
                add_functions_of(inner, graph)
            graph._add_function_recursive(_find_function(op.graph, name))


def create_op(graph: tf.Graph, op: str, inputs: list[Any], name: str, attributes: Any) -> Any:
    """Adds an op from flat inputs and `AttrValue`s, which no public wrapper takes as they are."""
    return graph._create_op_internal(op, inputs, name=name, attrs=attributes)


def set_input(op: tf.Operation, index: int, tensor: tf.Tensor) -> None:
    """Replaces an input of an existing op. Nothing else can close a TensorFlow 1 loop's cycle."""
    op._update_input(index, tensor)


def traced_gradient(op: tf.Operation) -> Any:
    """A custom gradient as a concrete function, as `tf.saved_model.save` traces it."""
    gradient = ops.get_gradient_function(op)
    specs = [tf.TensorSpec(y.shape, y.dtype) for y in op.outputs]

    def dense(*seeds: tf.Tensor) -> list[tf.Tensor | None]:
        return [None if x is None else tf.convert_to_tensor(x) for x in gradient(op, *seeds)]

    return tf.function(dense, autograph=False).get_concrete_function(*specs)


is_saving = save_context.in_save_context  # whether `tf.saved_model.save` is at work
holds_serialised_objects = ops.get_from_proto_function  # by the name of a graph's collection


def plain_variable(next_creator: Any, **options: Any) -> tf.Variable:
    """A variable creator that bypasses `tf.function`'s, which works in the first trace only."""
    return resource_variable_ops.default_variable_creator_v2(None, **options)


@contextlib.contextmanager
def unwatched() -> Iterator[None]:
    """A scope whose reads of variables are forgotten by the functions that are being traced.

    A function that remembered them would need those variables to outlive it.
    """
    graph, before = tf.compat.v1.get_default_graph(), []
    while graph.building_function:
        before.append((graph, graph._watched_variables))
        graph._watched_variables = type(graph._watched_variables)()
        graph = graph.outer_graph
    try:
        yield
    finally:
        for graph, variables in before:
            graph._watched_variables = variables


def execute_eagerly(op: str, outputs: int, inputs: list[Any], messages: Any) -> list[Any]:
    """Runs an op eagerly, given its attributes as `AttrValue` messages."""
    attributes: list[Any] = []
    for attribute in op_definition(op).attr:
        message = messages[attribute.name]
        is_list = attribute.type.startswith("list")
        kind = attribute.type.removeprefix("list(").removesuffix(")")
        field = {"bool": "b", "float": "f", "int": "i", "string": "s"}.get(kind, kind)
        values = list(getattr(message.list, field)) if is_list else [getattr(message, field)]
        if kind == "shape":
            shapes = map(tf.TensorShape, values)
            values = [None if shape.rank is None else shape.as_list() for shape in shapes]
        attributes += [attribute.name, values if is_list else values[0]]
    with eagerly():
        return execute_unrecorded(op, outputs, inputs, tuple(attributes))


# `portable` wraps these two while its scope lasts.
TRACE_KEY = function_context, "make_function_context"  # nothing public adds to a trace's key
SAVED_OPS = save, "_verify_ops"  # nor shows the graph that is being saved


def is_tracing_for_xla() -> bool:
    """Whether a function with `jit_compile=True` is being traced. Nothing public tells that."""
    return tf.__internal__.get_enclosing_xla_context() is not None
