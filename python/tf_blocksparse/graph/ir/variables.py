"""Finds the variables that a graph only reads, and puts constants in their place.

A variable is a resource, which nodes use through a handle, or in TensorFlow 1 a reference, which
nodes read like any other tensor.
"""

from __future__ import annotations

import tensorflow as tf

from tf_blocksparse import _internals
from tf_blocksparse.graph.ir import build
from tf_blocksparse.graph.ir.constants import Constant
from tf_blocksparse.graph.ir.graph import Graph, Node, Value

REFERENCE_VARIABLES = ("Variable", "VariableV2")
_ELEMENT_READS = ("ReadVariableOp", "ResourceGather", "ResourceGatherNd")
_READS = (*_ELEMENT_READS, "VariableShape")
_NO_EFFECT = ("DisableCopyOnRead",)


def declared_in(graph: Graph) -> dict[Value, tuple[str, str]]:
    """The variables that are nodes, as in TensorFlow 1, with a key that is equal for aliases."""
    return {
        node.outputs[0]: (node.attribute("container"), node.attribute("shared_name") or node.name)
        for node in graph.walk()
        if node.type in ("VarHandleOp", *REFERENCE_VARIABLES)
    }


def uses_of(handle: Value) -> list[Node]:
    """The nodes that use a resource, directly or by way of an `Identity`."""
    uses = []
    for node in handle.readers:
        if node.type in ("Identity", "IdentityN") and not node.obstacle:
            pairs = zip(node.inputs, node.outputs, strict=True)
            uses += [use for x, y in pairs if x is handle for use in uses_of(y)]
        else:
            uses.append(node)
    return uses


def is_reference(value: Value | tf.Tensor) -> bool:
    return bool(value.dtype != value.dtype.base_dtype)


def is_only_read(variable: Value) -> bool:
    if is_reference(variable):
        return not any(map(_takes_reference, variable.readers))
    return all(node.type in _READS + _NO_EFFECT and not node.obstacle for node in uses_of(variable))


def dtype_read(handle: Value) -> tf.DType | None:
    """The dtype of a variable's elements, if any node reads them."""
    reads = (node for node in uses_of(handle) if node.type in _ELEMENT_READS)
    return next((node.outputs[0].dtype for node in reads), None)


def _takes_reference(node: Node) -> bool:
    definition = _internals.op_definition(node.type)
    return definition is not None and any(argument.is_ref for argument in definition.input_arg)


def freeze(variable: Value, constant: Constant) -> None:
    """Puts a constant in the place of a variable for which `is_only_read` holds."""
    weight = Value.of(constant)
    if is_reference(variable):
        variable.replace(weight)
        return
    for node in uses_of(variable):
        if node.type in _READS:
            result = _read_of_constant(node, weight)
            assert result.node
            result.node.controls, result.node.name = list(node.controls), node.name
            node.outputs[0].replace(result)
        # What waited for the read now waits only for what the read waited for.
        node.type, node.inputs, node.outputs, node.attributes = "NoOp", [], [], {}
        node.is_stateful = node.keeps_name = False


def _read_of_constant(node: Node, weight: Value) -> Value:
    """What this read of a variable gives, now that the variable is `weight`."""
    graph, (result,) = node.graph, node.outputs
    if node.type == "ResourceGather":
        batch_dims = node.attribute("batch_dims")
        axis = batch_dims + node.inputs[1].rank if batch_dims < 0 else batch_dims
        inputs = [weight, node.inputs[1], build.constant(axis)]
        return build.stock(graph, "GatherV2", inputs, result.shape, batch_dims=batch_dims)
    if node.type == "ResourceGatherNd":
        return build.stock(graph, "GatherNd", [weight, node.inputs[1]], result.shape)
    if node.type == "VariableShape":
        weight = build.constant(weight.shape, result.dtype)
    return build.stock(graph, "Identity", [weight], weight.shape)


def protect_references(graph: Graph) -> None:
    """Keeps rules away from the readers of references.

    A reference is read only when its reader runs, so moving the reader could change what it gets.
    """
    for node in graph.walk():
        if any(map(is_reference, node.inputs)):
            node.obstacle = node.obstacle or "it reads a variable that the model also writes"
