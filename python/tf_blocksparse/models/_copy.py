"""Copies a model object by object.

`clone_model` and `copy.deepcopy` go through configs. Many subclassed layers have none, and a config
loses what is shared between layers and what was set after construction.
"""

from __future__ import annotations

import collections
import contextlib
import functools
import types
import weakref
from collections.abc import Callable
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from tf_blocksparse import _internals
from tf_blocksparse.models._objects import (
    TF_FUNCTION,
    globals_of,
    held,
    is_from_library,
    slot_values,
    walk,
)


def _duplicate(variable: tf.Variable) -> tf.Variable:
    """A new variable with the same value, which shares its memory until either is written."""
    return tf.Variable(
        tf.convert_to_tensor(variable),
        trainable=variable.trainable,
        name=variable.name.split(":")[0],
        shape=variable.shape,
        aggregation=variable.aggregation,
        synchronization=variable.synchronization,
    )


def copy_model(model: Any) -> Any:
    """An uncompiled copy."""
    _refuse_ties_in_classes(model)
    copier = _Copier()
    copy = copier.copy(model)
    copier.fill(model, copy, **_internals.without_calls())
    copier.finish()
    return copy


def _refuse_ties_in_classes(model: Any) -> None:
    """Refuses a model whose classes' code refers to its layers or variables directly.

    A copy has the same classes, so it would go on using the original's.
    """
    layers = walk(model)
    parts = {id(part) for part in (*layers, *model.variables)}
    kinds = {kind for layer in layers for kind in type(layer).__mro__ if not is_from_library(kind)}
    for kind in kinds:
        for name, member in vars(kind).items():
            if name in ("__init__", "build"):  # which a copy does not run
                continue
            part = next((item for item in held([member]) if id(item) in parts), None)
            if part is not None:
                raise ValueError(
                    f"Cannot copy '{model.name}': {kind.__name__}.{name} reaches '{part.name}' "
                    "through a global, a closure or its class, so the copy would use the "
                    "original's. Keep it in an attribute of the layer, and read it from there."
                )


def _holds_any(value: Any) -> bool:
    """Whether `value` refers to a layer or a variable."""
    return next(held(value), None) is not None


class _Copier:
    """Copies containers and whatever leads to a layer or a variable. The rest is shared."""

    def __init__(self) -> None:
        self._copies: dict[int, tuple[Any, Any]] = {}  # holding the original keeps its id unique
        # Objects start empty and are filled later: a deep model would overflow the stack.
        self._unfilled: dict[int, Callable[[], None]] = {}
        self._dependencies: list[tuple[Any, str, Any]] = []  # as tf.train.Checkpoint follows them

    def copy(self, value: Any) -> Any:
        if isinstance(value, str | int | float | None):
            return value
        if id(value) not in self._copies:
            self._copies[id(value)] = value, self._make(value)
        return self._copies[id(value)][1]

    def fill(self, value: Any, copy: Any, **overrides: Any) -> Any:
        """Has `finish` give `copy` the attributes of `value`."""

        def run() -> None:
            for slot, item in slot_values(value).items():
                slot.__set__(copy, self.copy(item))
            if not hasattr(value, "__dict__"):
                return
            state = _internals.attributes(value) | overrides
            vars(copy).update({name: self.copy(item) for name, item in state.items()})
            for name, item in _internals.checkpoint_children(value).items():
                is_dropped = name in vars(value) and state.get(name) is not item
                if not is_dropped and self.copy(item) is not None:
                    self._dependencies.append((copy, name, self.copy(item)))

        self._copies[id(value)] = value, copy
        self._unfilled[id(value)] = run
        return copy

    def finish(self) -> None:
        while self._unfilled:
            self._unfilled.popitem()[1]()
        for value, copy in list(self._copies.values()):
            _internals.reindex(value, copy, self.copy)
        for parent, name, child in self._dependencies:
            _internals.set_checkpoint_children(parent, {name: child})

    def _make(self, value: Any) -> Any:
        kind = type(value)
        if (container := _internals.unwrapped(value)) is not None:
            return kind(self.copy(container))
        if isinstance(value, tuple):
            return tuple.__new__(kind, map(self.copy, value))
        if isinstance(value, list | set | dict):
            return self._container(value)
        if isinstance(value, keras.Variable):
            return self.fill(value, object.__new__(kind))
        if isinstance(value, tf.Variable):
            return self._variable(value)
        if isinstance(value, keras.Optimizer):
            return None
        if isinstance(value, keras.layers.TFSMLayer):  # its graph reads these very variables
            self._copies |= {id(weight): (weight, weight) for weight in value.weights}
        if not isinstance(value, _internals.ALWAYS_COPIED) and not _holds_any(value):
            return value
        if callable(value) and (function := self._function(value)) is not None:
            return function
        return self._object(value)

    def _variable(self, value: tf.Variable) -> tf.Variable:
        """Its record of a layout is copied too, or an export would name the original's layout."""
        copy = _duplicate(value)

        def run() -> None:
            for name, item in _internals.checkpoint_children(value).items():
                self._dependencies.append((copy, name, self.copy(item)))

        self._unfilled[id(value)] = run
        return copy

    def _object(self, value: Any) -> Any:
        kind = type(value)
        if isinstance(value, collections.deque):
            return kind(map(self.copy, value), value.maxlen)
        if isinstance(value, frozenset):
            return kind(map(self.copy, value))
        if isinstance(value, weakref.ref):
            return kind(self.copy(value()))
        if isinstance(value, np.ndarray):
            return np.frompyfunc(self.copy, 1, 1)(value)
        try:
            return self.fill(
                value, kind() if kind is types.SimpleNamespace else object.__new__(kind)
            )
        except TypeError:
            raise TypeError(
                f"Cannot copy the {kind.__name__} that holds '{next(held(value)).name}', so the "
                "copy would use the original's. Keep that in a list, a dict or an attribute."
            ) from None

    def _container(self, value: Any) -> Any:
        """Copies a list, a set or a dict.

        It calls the built-in type's methods, since Keras's subclasses would track each item again.
        """
        kinds = (collections.OrderedDict, dict, list, set)
        base: Any = next(kind for kind in kinds if isinstance(value, kind))
        copy = base.__new__(type(value))
        self._copies[id(value)] = value, copy
        if isinstance(value, dict):
            for key, item in value.items():
                base.__setitem__(copy, self.copy(key), self.copy(item))
        else:
            base.__init__(copy, map(self.copy, value))
        if isinstance(value, collections.defaultdict):
            copy.default_factory = value.default_factory
        if hasattr(value, "__dict__"):
            vars(copy).update(dict.fromkeys(vars(value)))
            self.fill(value, copy)
        return copy

    def _function(self, value: Any) -> Any:
        """A function that is bound to the copies, or None for any other callable."""
        if isinstance(value, types.MethodType):
            return types.MethodType(self.copy(value.__func__), self.copy(value.__self__))
        if isinstance(value, functools.partial):
            return functools.partial(
                self.copy(value.func), *self.copy(value.args), **self.copy(value.keywords)
            )
        if isinstance(value, TF_FUNCTION):
            return _internals.with_python_function(value, self.copy(value.python_function))
        if not isinstance(value, types.FunctionType):
            return None
        cells = tuple(map(self._cell, value.__closure__ or ()))
        # The copy needs globals of its own if any that it reads leads to a layer or a variable.
        own = {name: item for name, item in globals_of(value).items() if _holds_any([item])}
        names = dict(value.__globals__) if own else value.__globals__
        copy = types.FunctionType(
            value.__code__, names, value.__name__, self.copy(value.__defaults__), cells
        )
        self._copies[id(value)] = value, copy  # a function may name itself
        names.update({name: self.copy(item) for name, item in own.items()})
        copy.__kwdefaults__ = self.copy(value.__kwdefaults__)
        return self.fill(value, copy)

    def _cell(self, cell: types.CellType) -> Any:
        if id(cell) not in self._copies:
            copy = types.CellType()

            def run() -> None:
                with contextlib.suppress(ValueError):  # the cell is empty
                    copy.cell_contents = self.copy(cell.cell_contents)

            self._copies[id(cell)] = cell, copy
            self._unfilled[id(cell)] = run
        return self._copies[id(cell)][1]
