"""Finds and removes things in a meta graph."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import Any

import tensorflow as tf
from tensorflow.core.protobuf import meta_graph_pb2

INIT_OP = "__saved_model_init_op"
_INIT_COLLECTIONS = ("saved_model_main_op", "legacy_init_op")
_ASSETS = "saved_model_assets"


class Unsupported(Exception):
    """A meta graph that must be copied as it is. The message says why."""


def signatures_of(meta_graph: Any) -> dict[str, Any]:
    """The signatures that a client may call, by name."""
    pairs = sorted(meta_graph.signature_def.items())
    return {name: each for name, each in pairs if not name.startswith("__saved_model_")}


def is_for_serving(meta_graph: Any) -> bool:
    return bool(signatures_of(meta_graph)) and "train" not in meta_graph.meta_info_def.tags


def tensors_of(info: Any) -> list[tuple[Any, str]]:
    """The messages and fields that name the tensors of a signature's input or output."""
    kind = info.WhichOneof("encoding")
    if kind == "coo_sparse":
        parts = ("indices", "values", "dense_shape")
        return [(info.coo_sparse, f"{part}_tensor_name") for part in parts]
    if kind == "composite_tensor":
        return [each for part in info.composite_tensor.components for each in tensors_of(part)]
    return [(info, "name")]


def names_of(infos: Iterable[Any]) -> list[str]:
    """The names of all tensors of these inputs or outputs."""
    return [getattr(*field) for info in infos for field in tensors_of(info)]


def node_name(name: str) -> str:
    return name.removeprefix("^").split(":")[0]


def fed_nodes(meta_graph: Any) -> list[str]:
    """The nodes that are fed: the signatures' inputs, and the paths of the assets."""
    assets = list(meta_graph.asset_file_def)
    if _ASSETS in meta_graph.collection_def:
        packed = meta_graph.collection_def[_ASSETS].any_list.value
        assets += [meta_graph_pb2.AssetFileDef.FromString(each.value) for each in packed]
    inputs = [x for each in signatures_of(meta_graph).values() for x in each.inputs.values()]
    return [*map(node_name, names_of([*inputs, *(asset.tensor_info for asset in assets)]))]


def init_nodes(meta_graph: Any) -> list[str]:
    """The nodes that the loader runs once it has restored the variables."""
    collections = [
        meta_graph.collection_def[k] for k in _INIT_COLLECTIONS if k in meta_graph.collection_def
    ]
    names = [name for collection in collections for name in collection.node_list.value]
    if INIT_OP in meta_graph.signature_def:
        names += names_of(meta_graph.signature_def[INIT_OP].outputs.values())
    return [*map(node_name, names)]


def imported(meta_graph: Any) -> tf.Graph:
    graph = tf.Graph()
    with graph.as_default():
        tf.graph_util.import_graph_def(meta_graph.graph_def, name="")
    return graph


def float_constants(graph_def: Any) -> Iterator[Any]:
    """The `TensorProto` of each float constant in the graph and in its functions."""
    for node in all_nodes(graph_def):
        if node.op == "Const" and tf.as_dtype(node.attr["dtype"].type).is_floating:
            yield node.attr["value"].tensor


def all_nodes(graph_def: Any) -> Iterator[Any]:
    yield from graph_def.node
    for function in graph_def.library.function:
        yield from function.node_def


def function_references(node: Any) -> Iterator[Any]:
    """The messages, each with a `name`, by which a node refers to functions."""
    for attribute in node.attr.values():
        yield from [attribute.func] if attribute.HasField("func") else attribute.list.func


def nodes_needed(graph_def: Any, roots: Iterable[str], stops: Iterable[str] = ()) -> list[Any]:
    """The nodes that the roots need, in the graph's order. The search ends at the `stops`."""
    by_name, ends = {node.name: node for node in graph_def.node}, set(stops)
    needed, stack = set(), list(roots)
    while stack:
        if (name := node_name(stack.pop())) not in needed:
            needed.add(name)
            if name not in ends:
                stack += by_name[name].input
    return [node for node in graph_def.node if node.name in needed]


def functions_needed(library: Any, nodes: Iterable[Any], roots: Iterable[str] = ()) -> list[Any]:
    """The functions named in `roots` or called by these nodes, and all that those call."""

    def callees(nodes: Iterable[Any]) -> Iterator[str]:
        for node in nodes:
            yield from (node.op, *(reference.name for reference in function_references(node)))

    def interface(function: Any) -> bytes | None:
        return function.attr["api_implements"].s if "api_implements" in function.attr else None

    by_name = {function.signature.name: function for function in library.function}
    needed, stack = set(), [*roots, *callees(nodes)]
    while stack:
        if (name := stack.pop()) in by_name and name not in needed:
            needed.add(name)
            stack += callees(by_name[name].node_def)
            if own := interface(by_name[name]):  # Grappler may swap in another implementation.
                stack += [other for other, each in by_name.items() if interface(each) == own]
    return [function for function in library.function if function.signature.name in needed]


def keep_only(repeated: Any, messages: Iterable[Any]) -> None:
    """Sets a repeated field to some of its own messages."""
    copies = [type(each).FromString(each.SerializeToString()) for each in messages]
    del repeated[:]
    repeated.extend(copies)


def unused_prefix(stem: str, names: Iterable[str]) -> str:
    """The stem, lengthened until none of the names starts with it."""
    names = list(names)
    while any(name.startswith(stem) for name in names):
        stem += "_again"
    return stem
