"""Keras: optimisers and their state."""

from __future__ import annotations

import inspect
from typing import Any


def moving_averages(optimizer: Any, variable: Any) -> list[Any]:
    """Its average, if there is one. `variables` does not say which stands for which."""
    averages = getattr(optimizer, "_model_variables_moving_average", ())
    pairs = zip(optimizer._trainable_variables, averages, strict=False)
    return [average for source, average in pairs if source is variable and average is not None]


def caller(kind: type) -> Any:
    """The nearest such object whose method is running, or None.

    A callback is not told of its `CallbackList`, nor a constraint of its optimiser.
    """
    frame = inspect.currentframe()
    while frame is not None:
        if isinstance(found := frame.f_locals.get("self"), kind):
            return found
        frame = frame.f_back
    return None
