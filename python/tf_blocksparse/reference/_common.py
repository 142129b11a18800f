"""Small helpers that the plain forms and the ops' wrappers share."""

from collections.abc import Callable, Mapping
from typing import Any

import tensorflow as tf

Tensors = dict[str, tf.Tensor]
Size = Any  # an int, or a scalar int64 tensor


def widen(tensor: tf.Tensor) -> tf.Tensor:
    """The tensor in the dtype that sums are made in."""
    return tensor if tensor.dtype == tf.float64 else tf.cast(tensor, tf.float32)


def present(**tensors: tf.Tensor | None) -> Tensors:
    """The arguments that are not None, by name."""
    return {name: tensor for name, tensor in tensors.items() if tensor is not None}


def pull_back(
    function: Callable[..., Tensors], inputs: Tensors, gradients: Mapping[str, tf.Tensor]
) -> Tensors:
    """The gradients of a function's inputs, given those of some of its outputs."""
    # One tensor may stand for several inputs, and each needs a gradient of its own.
    inputs = {name: tf.identity(tensor) for name, tensor in inputs.items()}
    sources = {name: tensor for name, tensor in inputs.items() if tensor.dtype.is_floating}
    with tf.GradientTape(watch_accessed_variables=False) as tape:
        tape.watch(sources)
        outputs = function(**inputs)
    targets = [outputs[name] for name in gradients]
    seeds = [tf.cast(gradient, outputs[name].dtype) for name, gradient in gradients.items()]
    return present(**tape.gradient(targets, sources, seeds))
