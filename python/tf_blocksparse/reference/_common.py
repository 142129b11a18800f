"""Small helpers that the plain forms and the ops' wrappers share."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import tensorflow as tf

Tensors = dict[str, tf.Tensor]
Size = Any  # an int, or a scalar int64 tensor


def widen(tensor: tf.Tensor) -> tf.Tensor:
    """The tensor in the dtype that sums are made in."""
    return tensor if tensor.dtype == tf.float64 else tf.cast(tensor, tf.float32)


def ensure_shape(tensor: tf.Tensor, shape: Sequence[int | None]) -> tf.Tensor:
    """`tf.ensure_shape`, only where it is needed, as it fails in forward mode inside a graph."""
    is_known = tensor.shape.is_subtype_of(tf.TensorShape(shape))
    return tensor if is_known else tf.ensure_shape(tensor, shape)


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

    def targets_and_seeds() -> tuple[list[tf.Tensor], list[tf.Tensor]]:
        outputs = function(**inputs)
        seeds = [tf.cast(gradient, outputs[name].dtype) for name, gradient in gradients.items()]
        return [outputs[name] for name in gradients], seeds

    if tf.executing_eagerly():
        with tf.GradientTape(watch_accessed_variables=False) as tape:
            tape.watch(sources)
            targets, seeds = targets_and_seeds()
        return present(**tape.gradient(targets, sources, seeds))
    # A tape would record nothing while TensorFlow builds a function's forward derivative.
    targets, seeds = targets_and_seeds()
    results = tf.gradients(targets, list(sources.values()), seeds)
    return present(**dict(zip(sources, results, strict=True)))
