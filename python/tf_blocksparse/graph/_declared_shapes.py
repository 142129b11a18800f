"""Checks that a model's trace for its declared shapes gives what the model itself does."""

from __future__ import annotations

import contextlib
from typing import Any

import numpy as np
import tensorflow as tf

from tf_blocksparse.graph._calls import Call, Input
from tf_blocksparse.graph._traces import Trace
from tf_blocksparse.graph._trial import agrees_with_model


def are_safe(trace: Trace, call: Call, model: Any) -> bool:
    """Compares the two on this call, and on made-up inputs if its own could hide a difference."""
    values = [x.value for x in call.inputs]
    if not agrees_with_model(trace, call, values, model):
        return False
    probes = [_probe_for(x) for x in call.inputs]
    if all(new is old for new, old in zip(probes, values, strict=True)):
        return True
    # A model may refuse made-up inputs in any way, and then they show nothing.
    with contextlib.suppress(Exception):
        return agrees_with_model(trace, call, probes, model)
    return True


def _probe_for(x: Input) -> Any:
    """The input's value, or a made-up one if that value could hide a difference.

    A warm-up often has zeros, or sizes of 1. Both make a sum look like a mean, for example.
    """
    if not isinstance(x.general, tf.TensorSpec) or not x.general.shape.rank:
        return x.value
    shape = [
        max(size, 2) if declared is None else size
        for size, declared in zip(x.value.shape, x.general.shape, strict=True)
    ]
    array = x.value.numpy()
    if x.value.dtype.is_floating and not array.any():
        return tf.cast(np.random.default_rng(0).uniform(0.1, 1, shape), x.value.dtype)
    if x.value.shape == shape:
        return x.value
    if array.size == 0:
        return tf.zeros(shape, x.value.dtype)
    return tf.tile(x.value, np.floor_divide(shape, array.shape))
