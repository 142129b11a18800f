"""The same dropout in a layer's call and in its recomputation under `keras.RematScope`."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import tensorflow as tf


def repeating_dropout(call: Callable[..., Any], generator: Any) -> Callable[..., Any]:
    """Wraps `call`, so that each run after the first draws the seeds that the first drew.

    The gradient would otherwise be that of another dropout than the one that gave the output.
    """
    if generator is None:
        return call
    state, start = generator.state, None

    def repeating(*args: Any, **kwargs: Any) -> Any:
        nonlocal start
        now = tf.identity(state.value)
        if start is None:
            start = now
            return call(*args, **kwargs)
        state.assign(start)
        try:
            return call(*args, **kwargs)
        finally:
            state.assign(now)  # The layer may have been called again since.

    return repeating
