"""Copies a model object by object.

`clone_model` and `copy.deepcopy` go through configs. Many subclassed layers have none, and a config
loses what is shared between layers and what was set after construction.
"""

from __future__ import annotations

import collections
import contextlib
import functools
import types
from collections.abc import Callable
from typing import Any

import keras
import tensorflow as tf
from keras.src.ops.function import make_node_key
from keras.src.utils.tracking import Tracker
from tensorflow.python.trackable import data_structures as wrappers

from tf_blocksparse.models._objects import TF_FUNCTION, attributes, held

_ALWAYS_COPIED = (keras.Operation, Tracker, keras.dtype_policies.DTypePolicyMap)


def copy_model(model: Any) -> Any:
    """An uncompiled copy. TensorFlow shares each variable's memory until one side writes to it."""
    copier = _Copier()
    copy = copier.copy(model)
    copier.fill(model, copy, _inbound_nodes=[])  # calls of the model are no part of it
    copier.finish()
    return copy


def become(layer: Any, other: Any) -> None:
    """Turns `layer` into the unbuilt `other` in place, so all that refers to it follows."""
    nodes = {name: list(vars(layer)[name]) for name in ("_inbound_nodes", "_outbound_nodes")}
    place = {name: vars(layer).get(name) for name in ("_path", "_parent_path", "_remat_mode")}
    vars(layer).clear()
    object.__setattr__(layer, "__class__", type(other))
    copier = _Copier()
    copier.fill(other, layer)
    copier.finish()
    vars(layer).update(place)
    for name, items in nodes.items():
        vars(layer)[name].extend(items)


class _Copier:
    """Copies containers and whatever leads to a layer or a variable. The rest is shared."""

    def __init__(self) -> None:
        self._copies: dict[int, tuple[Any, Any]] = {}  # holding the original keeps its id unique
        # Objects start empty and are filled later: a deep model would overflow the stack.
        self._unfilled: dict[int, Callable[[], None]] = {}
        self._dependencies: list[tuple[Any, Any, str]] = []  # as tf.train.Checkpoint follows them

    def copy(self, value: Any) -> Any:
        if isinstance(value, str | int | float | None):
            return value
        if id(value) not in self._copies:
            self._copies[id(value)] = value, self._make(value)
        return self._copies[id(value)][1]

    def fill(self, value: Any, copy: Any, **overrides: Any) -> Any:
        """Has `finish` give `copy` the attributes of `value`."""

        def run() -> None:
            state = attributes(value) | overrides
            if isinstance(value, keras.Operation):  # these would lead on to other models
                state["_outbound_nodes"] = []
            vars(copy).update({name: self.copy(item) for name, item in state.items()})
            for name, item in vars(value).get("_self_unconditional_dependency_names", {}).items():
                if state.get(name) is item and self.copy(item) is not None:
                    self._dependencies.append((copy, self.copy(item), name))

        self._copies[id(value)] = value, copy
        self._unfilled[id(value)] = run
        return copy

    def finish(self) -> None:
        while self._unfilled:
            self._unfilled.popitem()[1]()
        # Keras keeps two indices by id().
        for value, copy in list(self._copies.values()):
            if isinstance(value, Tracker):
                copy.stored_ids = {name: set(map(id, s)) for name, (_, s) in copy.config.items()}
            elif isinstance(value, keras.Function):
                copy._nodes = {
                    make_node_key(self.copy(operation), index)
                    for operation in value.operations
                    for index in range(len(operation._inbound_nodes))
                    if make_node_key(operation, index) in value._nodes
                }
        for parent, child, name in self._dependencies:
            parent._track_trackable(child, name)

    def _make(self, value: Any) -> Any:
        kind = type(value)
        if kind is wrappers.ListWrapper:
            return kind(self.copy(value._storage))
        if kind in (wrappers._DictWrapper, wrappers._TupleWrapper):
            return kind(self.copy(value.__wrapped__))
        if isinstance(value, tuple):
            return tuple.__new__(kind, map(self.copy, value))
        if isinstance(value, list | set | dict):
            return self._container(value)
        if isinstance(value, keras.Variable):
            return self.fill(value, object.__new__(kind))
        if isinstance(value, tf.Variable):
            return tf.Variable(
                tf.convert_to_tensor(value),
                trainable=value.trainable,
                name=value.name.split(":")[0],
                shape=value.shape,
                aggregation=value.aggregation,
                synchronization=value.synchronization,
            )
        if isinstance(value, keras.Optimizer):
            return None
        if isinstance(value, keras.layers.TFSMLayer):  # its graph reads these very variables
            self._copies |= {id(weight): (weight, weight) for weight in value.weights}
        if not isinstance(value, _ALWAYS_COPIED) and next(held(value), None) is None:
            return value
        if callable(value) and (function := self._function(value)) is not None:
            return function
        return self.fill(value, kind() if kind is types.SimpleNamespace else object.__new__(kind))

    def _container(self, value: Any) -> Any:
        """Goes round the methods of Keras's subclasses, which would track each item again."""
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
            return value._clone(self.copy(value.python_function))
        if not isinstance(value, types.FunctionType):
            return None
        cells = tuple(map(self._cell, value.__closure__ or ()))
        copy = types.FunctionType(
            value.__code__, value.__globals__, value.__name__, self.copy(value.__defaults__), cells
        )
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
