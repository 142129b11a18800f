"""Keras and TensorFlow: giving a variable a new shape, which neither has a way to do.

A variable does not know the optimisers that train it or the functions that read it, and weights
are loaded where neither is at hand. So both are found through the garbage collector.
"""

from __future__ import annotations

import functools
import gc
from collections.abc import Sequence
from typing import Any, NoReturn

import keras
import tensorflow as tf
from tensorflow.python.eager.polymorphic_function.polymorphic_function import Function


class VariableUsers:
    """The Keras optimisers and the `tf.function`s that may use some Keras variables."""

    def __init__(self, variables: Sequence[Any]) -> None:
        self._variables = variables
        kinds = _with_subclasses(keras.Optimizer) | _with_subclasses(Function)
        kinds.add(type(variables[0]))
        found = _objects_of(kinds)
        if not any(each is variables[0] for each in found):
            gc.unfreeze()  # `gc.freeze` has hidden the model.
            found = _objects_of(kinds)
        self._functions = [each for each in found if hasattr(each, "_function_cache")]
        self._optimizers = [each for each in found if hasattr(each, "_trainable_variables")]

    def optimizers_of(self, *variables: Any) -> list[Any]:
        """The optimisers that have been built for any of these variables."""
        return [
            optimizer
            for optimizer in self._optimizers
            if any(_index_in(optimizer, variable) is not None for variable in variables)
        ]

    def forget_traces(self) -> None:
        """Each function that reads one of the variables is traced again at its next call."""
        handles = {id(x.handle) for each in self._variables for x in _replicas(each._value)}
        for function in self._functions:
            traces = function._function_cache.values()
            if any(id(x) in handles for trace in traces for x in trace.graph.external_captures):
                function._function_cache.clear()


def _objects_of(kinds: set[type]) -> list[Any]:
    # By type, since `isinstance` would run the code of proxies and of lazy modules.
    return [each for each in gc.get_objects() if type(each) in kinds]


def _with_subclasses(kind: type) -> set[type]:
    return {kind}.union(*map(_with_subclasses, kind.__subclasses__()))


def _index_in(optimizer: Any, variable: Any) -> int | None:
    return next((i for i, x in enumerate(optimizer._trainable_variables) if x is variable), None)


def _replicas(variable: tf.Variable) -> Sequence[tf.Variable]:
    return getattr(variable, "values", [variable])


def optimizer_state(optimizer: Any, variable: Any) -> list[Any]:
    """An optimiser's variables for one weight: its moments, its moving average and so on.

    The optimiser keeps each kind in a list, in the order of the weights that it trains.
    """
    index, count = _index_in(optimizer, variable), len(optimizer._trainable_variables)
    assert index is not None
    lists = [
        value
        for name, value in vars(optimizer).items()
        if isinstance(value, list) and len(value) == count
        if name not in ("_variables", "_trainable_variables")
    ]
    return [each[index] for each in lists if isinstance(each[index], keras.Variable)]


def placed_like(variable: Any) -> Any:
    """A scope whose new variables are on the same devices."""
    strategy = variable._value._distribute_strategy
    return strategy.scope() if strategy else tf.device(variable._value.device)


def _refuse_saving(path: str, *args: Any, **kwargs: Any) -> NoReturn:
    raise ValueError(
        f"The layout of '{path}' has changed since this checkpoint or export took its inner "
        "tf.Variable. Make the checkpoint or the export again."
    )


def _starting_from(value: Any) -> Any:
    """A scope in which each replica of a new variable gets `value` directly.

    Across workers, a strategy would broadcast it, and so fail if only one of them loads weights.
    The public `tf.variable_creator_scope` cannot act after the strategy's creator.
    """

    def create(next_creator: Any, **options: Any) -> Any:
        return next_creator(**{**options, "initial_value": value})

    return tf.compat.v1.get_default_graph()._variable_creator_scope(create, priority=0)


def replace_value(variable: Any, value: Any) -> None:
    """Puts a new `tf.Variable` inside a Keras variable."""
    old_replicas = _replicas(variable._value)
    variable._value._trackable_children = functools.partial(_refuse_saving, variable.path)
    with tf.init_scope(), placed_like(variable), _starting_from(value):
        variable._shape = tuple(value.shape)
        variable._initialize(value)
        for old, new in zip(old_replicas, _replicas(variable._value), strict=True):
            # Optimisers know a variable by this id.
            new._unique_id, new._handle_name = old._unique_id, old._handle_name
            # Emptied, it frees its memory, and a concrete function that still reads it fails.
            with tf.device(old.device):
                tf.raw_ops.AssignVariableOp(resource=old.handle, value=tf.zeros([0], old.dtype))
