"""Keras: optimisers and their state."""

from __future__ import annotations

import inspect
from collections.abc import Iterator
from types import FrameType
from typing import Any

import keras
import tensorflow as tf

from tf_blocksparse._internals.resizing import _replicas


def moving_averages(optimizer: Any, variable: Any) -> list[Any]:
    """A list with the optimiser's moving average of `variable`, or empty if it keeps none.

    The public `variables` does not say which of them belongs to which weight.
    """
    averages = getattr(optimizer, "_model_variables_moving_average", ())
    pairs = zip(optimizer._trainable_variables, averages, strict=False)
    return [average for source, average in pairs if source is variable and average is not None]


def batches_seen(optimizer: Any) -> int:
    """How often it was given gradients. The public `iterations` counts whole accumulations."""
    return int(getattr(optimizer, "inner_optimizer", optimizer)._iterations.numpy())


def _frames() -> Iterator[FrameType]:
    frame = inspect.currentframe()
    while frame is not None:
        yield frame
        frame = frame.f_back


def caller(kind: type) -> Any:
    """The nearest object of this class whose method is on the call stack, or None.

    Keras does not tell a callback of its `CallbackList`, nor a constraint of its optimiser.
    """
    owners = (frame.f_locals.get("self") for frame in _frames())
    return next((owner for owner in owners if isinstance(owner, kind)), None)


def is_asked_of_tape(variable: Any) -> bool:
    """Whether the running `GradientTape.gradient`, if there is one, is for this Keras variable.

    A tape runs all the backward functions behind its target, and does not tell them its sources.
    """
    forms = {id(each) for each in (variable, variable._value, *_replicas(variable._value))}
    for frame in _frames():
        is_named_so = frame.f_code.co_name == "gradient"
        if is_named_so and issubclass(type(frame.f_locals.get("self")), tf.GradientTape):
            return any(id(x) in forms for x in tf.nest.flatten(frame.f_locals["sources"]))
    return True


def is_loaded_already(optimizer: Any) -> bool:
    """Whether a running `load_weights` has already given this optimiser its state.

    A layer may be loaded before the optimiser or after it.
    """
    loading = (frame for frame in _frames() if frame.f_code.co_name == "_load_state")
    return any(id(optimizer) in frame.f_locals["visited_saveables"] for frame in loading)


def is_setting_weights() -> bool:
    """Whether a `set_weights` is running. A model's assigns to its layers' variables past them."""
    return any(frame.f_code is keras.Layer.set_weights.__code__ for frame in _frames())
