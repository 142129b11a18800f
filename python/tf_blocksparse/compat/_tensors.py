"""The old library took parameters of any shape and float dtype; these bring them into line."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import tensorflow as tf

from tf_blocksparse.ops._arguments import Arguments
from tf_blocksparse.reference._common import ensure_shape


def sizes(x: Any) -> list[Any]:
    """The static shape as ints and Nones. With TensorFlow 1's shapes, `x.shape[i]` is neither."""
    return list(tf.TensorShape(x.shape).as_list())


def scalar(value: Any, dtype: tf.DType) -> tf.Tensor:
    return tf.cast(tf.convert_to_tensor(value, dtype_hint=dtype), dtype)


def shaped(op: str, name: str, value: Any, shape: Sequence[int | None]) -> tf.Tensor:
    """`value` as a float tensor. Sizes that are unknown when tracing are checked when it runs."""
    arguments = Arguments(op)
    tensor = arguments.data(name, value)
    if not tensor.shape.is_compatible_with(shape):
        raise ValueError(arguments.message(name, f"of shape {list(shape)}", tensor.shape))
    return ensure_shape(tensor, shape)


def with_features(op: str, name: str, value: Any, axis: int, count: int | None) -> tf.Tensor:
    """`value` as a float tensor of known rank, with `count` features on `axis`."""
    arguments = Arguments(op)
    tensor = arguments.data(name, value)
    rank = tensor.shape.rank
    if rank is None or not -rank <= axis < rank:
        raise ValueError(arguments.message(name, f"known to have an axis {axis}", tensor.shape))
    shape = tensor.shape.as_list()
    shape[axis] = shape[axis] if count is None else count
    return shaped(op, name, tensor, shape)


def flat(op: str, name: str, value: Any, count: int | None, dtype: tf.DType) -> tf.Tensor:
    """`value`, of any shape with `count` elements, as a vector of `dtype`."""
    arguments = Arguments(op)
    tensor = arguments.data(name, value)
    if count is not None and tensor.shape.num_elements() not in (None, count):
        raise ValueError(arguments.message(name, f"{count} values", f"shape {tensor.shape}"))
    vector = tensor if tensor.shape == [count] else tf.reshape(tensor, [count or -1])
    return tf.cast(vector, dtype)


def per_channel(op: str, name: str, value: Any, x: tf.Tensor) -> tf.Tensor:
    """`value` in the dtype of `x`, and shaped to broadcast along its axis 1."""
    vector = flat(op, name, value, sizes(x)[1], x.dtype)
    return tf.reshape(vector, [-1] + [1] * (x.shape.rank - 2))


def wide_dtype(x: tf.Tensor) -> tf.DType:
    return tf.float64 if x.dtype == tf.float64 else tf.float32
