"""A model as Python objects: what each holds, and where a layer keeps its children."""

from __future__ import annotations

import collections
import contextlib
import dis
import functools
import gc
import types
import weakref
from collections.abc import Iterator, Mapping
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from tf_blocksparse._internals import CHILD_LISTS, attributes, sublayers

TF_FUNCTION = tf.types.experimental.PolymorphicFunction
_LIBRARIES = ("builtins", "keras", "keras_hub", "numpy", "tensorflow", "tf_blocksparse")


def is_from_library(value: type | types.FunctionType) -> bool:
    return str(value.__module__).partition(".")[0] in _LIBRARIES


def _global_names(code: types.CodeType) -> Iterator[str]:
    for instruction in dis.get_instructions(code):
        if instruction.opname == "LOAD_GLOBAL":
            yield instruction.argval
        elif isinstance(instruction.argval, types.CodeType):
            yield from _global_names(instruction.argval)


def globals_of(function: types.FunctionType) -> dict[str, Any]:
    """The global variables that a user's function reads. A library's hold nothing of a model."""
    if is_from_library(function):
        return {}
    known = function.__globals__
    return {name: known[name] for name in _global_names(function.__code__) if name in known}


def slot_values(value: Any) -> dict[Any, Any]:
    """What its `__slots__` hold, by descriptor."""
    found = {}
    for kind in type(value).__mro__:
        for member in vars(kind).values() if "__slots__" in vars(kind) else ():
            if isinstance(member, types.MemberDescriptorType):
                with contextlib.suppress(AttributeError):  # the slot is empty
                    found[member] = member.__get__(value)
    return found


def _referents(value: Any) -> list[Any]:
    """The objects that `value` refers to directly, as far as they could be part of a model."""
    if isinstance(value, Mapping):
        return [*value, *value.values()]
    if isinstance(value, list | tuple | set | frozenset | collections.deque):
        return list(value)
    if isinstance(value, np.ndarray):
        return list(value.flat) if value.dtype == object else []
    if isinstance(value, types.MethodType):
        return [value.__self__, value.__func__]
    if isinstance(value, types.FunctionType):
        return [value.__closure__, value.__defaults__, value.__kwdefaults__, globals_of(value)]
    if isinstance(value, functools.partial):
        return [value.func, value.args, value.keywords]
    if isinstance(value, weakref.ref):
        return [value()]
    if isinstance(value, TF_FUNCTION) and hasattr(value, "python_function"):
        return [value.python_function]
    # TensorFlow's own objects, such as tables, tensors and strategies, are never looked into.
    closed = isinstance(value, type | types.ModuleType | types.FrameType | keras.Optimizer)
    if closed or (
        type(value).__module__.startswith("tensorflow.") and type(value) is not tf.Module
    ):
        return []
    if hasattr(value, "__dict__"):
        return [*attributes(value).values(), *slot_values(value).values()]
    return gc.get_referents(value)


def held(value: Any) -> Iterator[Any]:
    """The layers and variables that `value` refers to, not looking inside any other layer."""
    seen, stack = {id(value): value}, _referents(value)
    while stack:
        item = stack.pop()
        if id(item) not in seen:
            seen[id(item)] = item
            if isinstance(item, keras.Operation | keras.Variable | tf.Variable):
                yield item
            elif not isinstance(item, str | int | float | None):
                stack += _referents(item)


def walk(root: Any) -> dict[Any, str]:
    """Each layer once, in the order of definition, with the names that lead to it from `root`."""
    paths: dict[Any, str] = {}

    def visit(layer: Any, path: str) -> None:
        if layer not in paths:
            paths[layer] = path or layer.name
            for child in sublayers(layer):
                visit(child, f"{path}/{child.name}" if path else child.name)

    visit(root, "")
    return paths


def slots(layer: Any) -> dict[str, Any]:
    """The children by attribute, as in `blocks/0`, and then by position, as in `#3`.

    Unlike a child's name, which Keras may draw from a counter, a slot is the same in each process.
    """
    tracked = [
        child for child in sublayers(layer) if not isinstance(child, keras.layers.InputLayer)
    ]
    found: dict[str, Any] = {}

    def visit(value: Any, slot: str) -> None:
        if isinstance(value, keras.Layer):
            if value in tracked:
                found[slot] = value
        elif isinstance(value, Mapping | list | tuple):
            for key, item in value.items() if isinstance(value, Mapping) else enumerate(value):
                visit(item, f"{slot}/{key}")

    for name, value in attributes(layer).items():
        if name not in CHILD_LISTS:
            visit(value, name)
    return found | {f"#{index}": child for index, child in enumerate(tracked)}
