"""A model as Python objects: what each holds, and where a layer keeps its children."""

from __future__ import annotations

import contextlib
import functools
import types
from collections.abc import Iterator, Mapping
from typing import Any

import keras
import tensorflow as tf

TF_FUNCTION = tf.types.experimental.PolymorphicFunction

# What `compile` and `fit` leave on a model, and the values before. The rest did not exist.
_UNCOMPILED = {
    "compiled": False,
    "steps_per_execution": 1,
    **dict.fromkeys(("loss", "_loss_tracker", "_compile_loss", "_compile_metrics")),
    **dict.fromkeys(("train_function", "test_function", "predict_function", "_initial_epoch")),
}
_COMPILED_ONLY = (
    "optimizer",
    "history",
    "_compile_config",
    "_compiled_trainable_state",
    "_eval_epoch_iterator",
)

_tracked = tf.Module()
_tracked._maybe_initialize_trackable()
_CHECKPOINT_STATE = {name for name in vars(_tracked) if name.startswith("_self_")}
_CHECKPOINT_STATE.discard("_self_setattr_tracking")


def attributes(value: Any) -> dict[str, Any]:
    """`vars(value)`, less what training, the last call and TensorFlow's checkpoints put there."""
    state = {name: item for name, item in vars(value).items() if name not in _CHECKPOINT_STATE}
    if isinstance(value, keras.Layer):
        state |= {"_losses": [], "_losses_override": [], "_loss_ids": set()}
    if isinstance(value, keras.Model):
        state = {name: item for name, item in state.items() if name not in _COMPILED_ONLY}
        state |= _UNCOMPILED
    return state


def _referents(value: Any) -> list[Any]:
    if isinstance(value, Mapping):
        return [*value, *value.values()]
    if isinstance(value, list | tuple | set):
        return list(value)
    if isinstance(value, types.MethodType):
        return [value.__self__, value.__func__]
    if isinstance(value, types.FunctionType):
        return [value.__closure__, value.__defaults__, value.__kwdefaults__]
    if isinstance(value, types.CellType):
        with contextlib.suppress(ValueError):  # the cell is empty
            return [value.cell_contents]
    if isinstance(value, functools.partial):
        return [value.func, value.args, value.keywords]
    if isinstance(value, TF_FUNCTION) and hasattr(value, "python_function"):
        return [value.python_function]
    # TensorFlow's own objects, such as tables, tensors and strategies, are never looked into.
    closed = isinstance(value, type | types.ModuleType | keras.Optimizer)
    if closed or type(value).__module__.startswith("tensorflow.") or not hasattr(value, "__dict__"):
        return []
    return list(attributes(value).values())


def held(value: Any) -> Iterator[Any]:
    """The layers and variables that `value` refers to, not looking inside any other layer."""
    seen, stack = {id(value): value}, _referents(value)
    while stack:
        item = stack.pop()
        if id(item) not in seen:
            seen[id(item)] = item
            if isinstance(item, keras.Operation | keras.Variable | tf.Variable):
                yield item
            else:
                stack += _referents(item)


def children(layer: Any) -> list[Any]:
    return list(layer._flatten_layers(include_self=False, recursive=False))


def walk(root: Any) -> dict[Any, str]:
    """Each layer once, in the order of definition, with the names that lead to it from `root`."""
    paths: dict[Any, str] = {}

    def visit(layer: Any, path: str) -> None:
        if layer not in paths:
            paths[layer] = path or layer.name
            for child in children(layer):
                visit(child, f"{path}/{child.name}" if path else child.name)

    visit(root, "")
    return paths


def slots(layer: Any) -> dict[str, Any]:
    """The children by attribute, as in `blocks/0`, and then by position, as in `#3`.

    Unlike a child's name, which Keras may draw from a counter, a slot is the same in each process.
    """
    tracked = [child for child in children(layer) if not isinstance(child, keras.layers.InputLayer)]
    found: dict[str, Any] = {}

    def visit(value: Any, slot: str) -> None:
        if isinstance(value, keras.Layer):
            if value in tracked:
                found[slot] = value
        elif isinstance(value, Mapping | list | tuple):
            for key, item in value.items() if isinstance(value, Mapping) else enumerate(value):
                visit(item, f"{slot}/{key}")

    for name, value in attributes(layer).items():
        if name not in ("_layers", "_operations", "_operations_by_depth"):
            visit(value, name)
    return found | {f"#{index}": child for index, child in enumerate(tracked)}
