"""Writes a rewritten trace as a SavedModel."""

from __future__ import annotations

import collections
import inspect
import keyword
import os
import re
import types
from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf

from tf_blocksparse.graph._calls import Call, Declared, Input, leaves_by_path
from tf_blocksparse.graph._record import record_of
from tf_blocksparse.graph._snapshots import read_handle, table_contents
from tf_blocksparse.graph._traces import Trace
from tf_blocksparse.graph.ir import variables
from tf_blocksparse.graph.ir.graph import Node, Value


def call_to_export(declared: Declared, last: Call | None, signature: Any) -> Call:
    """The call that `export` saves. The `given` specs of its inputs become the signature."""
    if signature is None and last is None:
        if call := declared.call():
            return call
        raise ValueError("export: call it once first, or give an input_signature")
    args: Any = ()
    kwargs: Any = {}
    if last:
        args, kwargs = last.with_inputs([_spec(x, declared) for x in last.inputs])
    if signature is not None:
        signature = signature if isinstance(signature, list | tuple) else [signature]
        # If the signature has more arguments than the call had, the call gave them by keyword.
        covers_keywords = len(signature) > len(args)
        args = (*signature, *args[len(signature) :])
        kwargs = {k: x for k, x in kwargs.items() if not (covers_keywords and _has_tensors(x))}
    return Call.of(declared, args, kwargs)


def _spec(x: Input, declared: Declared) -> tf.TypeSpec:
    """The declared spec of an input, or else its given one with any batch size."""
    if x.declared is not None:
        return x.declared if declared.is_own else x.general
    if isinstance(x.given, tf.TensorSpec) and x.given.shape.rank:
        return tf.TensorSpec([None, *x.given.shape[1:]], x.given.dtype)
    if isinstance(x.given, tf.SparseTensorSpec) and x.given.shape.rank:
        return tf.SparseTensorSpec([None, *x.given.shape[1:]], x.given.dtype)
    if isinstance(ragged := x.given, tf.RaggedTensorSpec):
        shape = [None, *ragged.shape[1:]]
        return tf.RaggedTensorSpec(shape, ragged.dtype, ragged.ragged_rank, ragged.row_splits_dtype)
    return x.given


def _has_tensors(argument: Any) -> bool:
    return any(isinstance(leaf, tf.TypeSpec) for leaf in tf.nest.flatten(argument))


def with_arguments(function: Callable[[list[Any]], Any]) -> Callable[..., Any]:
    """Wraps a function of a list of tensors, so that it takes a call's own arguments."""

    def structured(*args: Any, **kwargs: Any) -> Any:
        return function([each.value for each in Call.of(Declared(), args, kwargs).inputs])

    return structured


def _named_specs(call: Call, parameters: Sequence[str]) -> list[tf.TypeSpec]:
    """The specs of the call's inputs. One without a name takes its dict key or its parameter's.

    TensorFlow would number them, and a client could then swap two without noticing.
    """
    args, kwargs = call.structure
    arguments = {**dict(zip(parameters, args, strict=False)), **kwargs}
    arguments |= {f"args_{i}": args[i] for i in range(len(parameters), len(args))}
    paths = {x: path for path, x in leaves_by_path(arguments) if isinstance(x, Input)}
    uses_of_key = collections.Counter(path[-1] for path in paths.values())

    def named(x: Input) -> tf.TypeSpec:
        if not isinstance(x.given, tf.TensorSpec) or x.given.name or x not in paths:
            return x.given
        key = paths[x][-1]
        is_enough = isinstance(key, str) and uses_of_key[key] == 1
        name = key if is_enough else "_".join(map(str, paths[x]))
        return tf.TensorSpec.from_spec(x.given, _as_identifier(name))

    specs = [named(x) for x in call.inputs]
    # TensorFlow refuses names that are equal but for their case. It then numbers the inputs.
    names = [spec.name.lower() for spec in specs if getattr(spec, "name", None)]
    return specs if len(set(names)) == len(names) else [x.given for x in call.inputs]


def _as_identifier(name: str) -> str:
    """A signature's input must have a name that both a parameter and a node could have."""
    name = re.sub(r"\W", "_", name, flags=re.ASCII)
    is_allowed = name[:1].isalpha() and not keyword.iskeyword(name) and name != "self"
    return name if is_allowed else f"input_{name}"


def save(trace: Trace, call: Call, owner: Any, parameters: Sequence[str], path: str) -> None:
    """Writes the trace to `path`.

    `owner` is the model, which holds any tables and assets. `parameters` names its arguments.
    """
    if any(variables.is_reference(y) for node in trace.graph.walk() for y in node.outputs):
        raise ValueError(
            "export: this function writes a TensorFlow 1 reference variable, which Python cannot "
            "save. Run `tf-blocksparse optimize` on its SavedModel instead."
        )
    tracked, handles = _resources(trace, owner)
    body = tf.function(lambda *inputs: trace.write(inputs, handles), autograph=False)
    concrete = body.get_concrete_function(*(each.given for each in call.inputs))
    module = tf.Module()
    args, kwargs = call.with_inputs(_named_specs(call, parameters))
    # Without a signature, the loaded function would be traced again for each new shape.
    is_plain = not kwargs and len(call.inputs) == len(call.leaves)
    serve = with_arguments(lambda xs: concrete(*xs))
    module.serve = tf.function(serve, args if is_plain else None, autograph=False)
    # Keywords with Python values are part of the export, and may be left out.
    module.serve.get_concrete_function(*args, **kwargs)
    kwargs = {name: each for name, each in kwargs.items() if _has_tensors(each)}
    module.serve.get_concrete_function(*args, **kwargs)
    flat = tf.function(with_arguments(lambda xs: _flat(concrete(*xs))), autograph=False)
    signature = flat.get_concrete_function(*args, **kwargs)
    captured = {id(handle) for handle in concrete.captured_inputs}
    frozen = [
        each for each in trace.context.store.variables.values() if id(each.handle) in captured
    ]
    live = [each for each in trace.live_variables() if id(each.handle) in captured]
    module.held = frozen + live + tracked
    module.record = record_of([concrete.graph.as_graph_def()], map(tf.convert_to_tensor, frozen))
    tf.saved_model.save(module, path, dict.fromkeys(("serve", "serving_default"), signature))


def _flat(outputs: Any) -> Any:
    """Flattens outputs for a signature, which gives only a tensor, or a list or dict of them."""
    leaves = [(path, y) for path, y in leaves_by_path(outputs) if y is not None]
    if len(leaves) == len(tf.nest.flatten(outputs)) and all(len(path) < 2 for path, _ in leaves):
        return outputs
    return {"_".join(map(str, path)): y for path, y in leaves}


def saved_with(traces: Sequence[Trace], owner: Any) -> dict[str, Any]:
    """What a user's own SavedModel must hold, by name, if its functions call these traces."""
    if not traces:
        return {}
    stores = dict.fromkeys(trace.context.store for trace in traces)
    frozen = [variable for store in stores for variable in store.variables.values()]
    live = [x for trace in traces for x in (*trace.live_variables(), *_tracked(trace, owner))]
    graph_defs = [trace.function.graph.as_graph_def() for trace in traces]
    record = record_of(graph_defs, map(tf.convert_to_tensor, frozen))
    return {"record": record} | {str(index): each for index, each in enumerate(frozen + live)}


def _tracked(trace: Trace, owner: Any) -> list[Any]:
    """The model's tables and assets that the trace reads."""
    holders = [owner]
    if inspect.isfunction(owner):
        variables_of_closure = inspect.getclosurevars(owner)
        holders = [*variables_of_closure.nonlocals.values(), *variables_of_closure.globals.values()]
    parts = [part for holder in holders for part in _parts_of(holder)]
    tracked = [x for x in parts if hasattr(x, "resource_handle") or hasattr(x, "asset_path")]
    captured = {id(tensor) for tensor in trace.outer.values()}
    return [each for each in tracked if id(_handle(each)) in captured]


def _resources(trace: Trace, owner: Any) -> tuple[list[Any], dict[int, tf.Tensor]]:
    """The tables and assets that the export must track, and the handles of those it had to copy.

    A loaded signature has only the handles of its resources, and a bare handle cannot be saved. So
    such a resource is copied, and the dict gives the copy's handle by the id of the old one.
    """
    tracked = _tracked(trace, owner)
    known = {id(_handle(each)) for each in (*tracked, *trace.live_variables())}
    handles = {}
    for value, tensor in trace.outer.items():
        if id(tensor) not in known and (copy := _copy_of(value, tensor)) is not None:
            tracked.append(copy)
            handles[id(tensor)] = _handle(copy)
    return tracked, handles


def _parts_of(holder: Any) -> list[Any]:
    """All the objects that a model or a module tracks."""
    marks = ("signatures", "trainable_variables", "resource_handle", "asset_path")
    if isinstance(holder, type | types.ModuleType | tf.types.experimental.ConcreteFunction):
        return []
    is_trackable = any(hasattr(holder, mark) for mark in marks)
    return list(tf.train.TrackableView(holder).descendants()) if is_trackable else []


def _handle(resource: Any) -> tf.Tensor:
    names = ("resource_handle", "asset_path", "handle")
    return next(getattr(resource, name) for name in names if hasattr(resource, name))


def _copy_of(value: Value, tensor: tf.Tensor) -> Any:
    """A new asset, table or variable with the contents of a captured tensor, if it is one."""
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
    if not (contents := table_contents(handle, uses)):
        return None
    keys, values = contents
    if keys.shape.rank > 1:  # These are its buckets, and nothing tells which of them are empty.
        raise ValueError(
            "export: a signature alone does not hold enough of a DenseHashTable to save it. "
            "Run `tf-blocksparse optimize` on its SavedModel instead."
        )
    key_dtype, value_dtype = keys.dtype, values.dtype
    # Each lookup brings its own default.
    default = tf.zeros(values.shape[1:], value_dtype)
    only_reads = all(node.type.startswith(("LookupTableFind", "LookupTableSize")) for node in uses)
    # A static table is preferred, because it supports more dtypes than a mutable one.
    if only_reads and values.shape.rank == 1 and len(keys):
        return tf.lookup.StaticHashTable(tf.lookup.KeyValueTensorInitializer(keys, values), default)
    table = tf.lookup.experimental.MutableHashTable(key_dtype, value_dtype, default)
    table.insert(keys, values)
    return table
