"""Writes a rewritten trace as a SavedModel."""

from __future__ import annotations

import os
from collections.abc import Callable
from typing import Any

import tensorflow as tf

from tf_blocksparse.graph._calls import Call, Declared, Input
from tf_blocksparse.graph._snapshots import read_handle
from tf_blocksparse.graph._traces import Trace
from tf_blocksparse.graph.ir import variables
from tf_blocksparse.graph.ir.graph import Node, Value


def call_to_export(declared: Declared, last: Call | None, signature: Any) -> Call:
    """Its inputs' `given` specs are the export's."""
    if signature is None and last is None:
        if call := declared.call():
            return call
        raise ValueError("export: call it once first, or give an input_signature")
    args, kwargs = last.with_inputs([_spec(x, declared) for x in last.inputs]) if last else ((), {})
    if signature is not None:
        # If the signature has more arguments than the call had, the call gave them by keyword.
        covers_keywords = len(signature) > len(args)
        args = (*signature, *args[len(signature) :])
        kwargs = {k: x for k, x in kwargs.items() if not (covers_keywords and _has_tensors(x))}
    return Call.of(declared, args, kwargs)


def _spec(x: Input, declared: Declared) -> tf.TypeSpec:
    if x.declared is not None:
        return x.declared if declared.is_own else x.general
    if isinstance(x.given, tf.TensorSpec) and x.given.shape.rank:
        return tf.TensorSpec([None, *x.given.shape[1:]], x.given.dtype)
    return x.given


def _has_tensors(argument: Any) -> bool:
    return any(isinstance(leaf, tf.TypeSpec) for leaf in tf.nest.flatten(argument))


def with_arguments(function: Callable[[list[Any]], Any]) -> Callable[..., Any]:
    """A function of a call's own arguments, from one of the list of its tensors."""

    def structured(*args: Any, **kwargs: Any) -> Any:
        return function([each.value for each in Call.of(Declared(), args, kwargs).inputs])

    return structured


def save(trace: Trace, call: Call, owner: Any, path: str) -> None:
    if any(variables.is_reference(y) for node in trace.graph.walk() for y in node.outputs):
        raise ValueError(
            "export: this function writes a TensorFlow 1 reference variable, which Python cannot "
            "save. Run `tf-blocksparse optimize` on its SavedModel instead."
        )
    tracked, handles = _resources(trace, owner)
    body = tf.function(lambda *inputs: trace.write(inputs, handles), autograph=False)
    concrete = body.get_concrete_function(*(each.given for each in call.inputs))
    module = tf.Module()
    module.serve = tf.function(with_arguments(lambda xs: concrete(*xs)), autograph=False)
    args, kwargs = call.with_inputs([each.given for each in call.inputs])
    # Keywords with Python values are part of the export, and may be left out.
    module.serve.get_concrete_function(*args, **kwargs)
    kwargs = {name: each for name, each in kwargs.items() if _has_tensors(each)}
    signature = module.serve.get_concrete_function(*args, **kwargs)
    captured = {id(handle) for handle in concrete.captured_inputs}
    held = [*trace.context.store.variables.values(), *trace.live_variables()]
    module.held = [each for each in held if id(each.handle) in captured] + tracked
    tf.saved_model.save(module, path, dict.fromkeys(("serve", "serving_default"), signature))


def _resources(trace: Trace, owner: Any) -> tuple[list[Any], dict[int, tf.Tensor]]:
    """The tables and assets to track, and by id the handles of those that had to be copied.

    A loaded signature has only the handles of its resources, and those cannot be saved.
    """
    is_trackable = hasattr(owner, "signatures") or hasattr(owner, "trainable_variables")
    is_trackable = is_trackable and not isinstance(owner, tf.types.experimental.ConcreteFunction)
    parts = tf.train.TrackableView(owner).descendants() if is_trackable else []
    tracked = [x for x in parts if hasattr(x, "resource_handle") or hasattr(x, "asset_path")]
    known = {id(_handle(each)) for each in (*tracked, *trace.live_variables())}
    handles = {}
    for value, tensor in trace.outer.items():
        if id(tensor) not in known and (copy := _copy_of(value, tensor)) is not None:
            tracked.append(copy)
            handles[id(tensor)] = _handle(copy)
    return tracked, handles


def _handle(resource: Any) -> tf.Tensor:
    names = ("resource_handle", "asset_path", "handle")
    return next(getattr(resource, name) for name in names if hasattr(resource, name))


def _copy_of(value: Value, tensor: tf.Tensor) -> Any:
    if value.dtype == tf.string:
        is_file = tensor.shape.rank == 0 and os.path.isfile(tensor.numpy())
        is_read = any(node.type == "ReadFile" for node in variables.uses_of(value))
        return tf.saved_model.Asset(tensor) if is_file and is_read else None
    uses = variables.uses_of(value)
    if any(node.type.startswith("LookupTable") for node in uses):
        return _copy_of_table(tensor, uses)
    typed = [node for node in uses if "dtype" in node.attributes]
    if value.dtype == tf.resource and typed:
        dtype = tf.as_dtype(typed[0].attribute("dtype"))
        return tf.Variable(read_handle(tensor, dtype), trainable=False)
    return None


def _copy_of_table(handle: tf.Tensor, uses: list[Node]) -> Any:
    typed = next((node for node in uses if {"Tin", "Tout"} <= node.attributes.keys()), None)
    if typed is None:
        return None
    key_dtype, value_dtype = (tf.as_dtype(typed.attribute(name)) for name in ("Tin", "Tout"))
    keys, values = tf.raw_ops.LookupTableExportV2(
        table_handle=handle, Tkeys=key_dtype, Tvalues=value_dtype
    )
    # Each lookup brings its own default.
    default = tf.zeros(values.shape[1:], value_dtype)
    table = tf.lookup.experimental.MutableHashTable(key_dtype, value_dtype, default)
    table.insert(keys, values)
    return table
