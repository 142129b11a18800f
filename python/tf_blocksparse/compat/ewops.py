"""Element-wise helpers, on stock ops. `atomics`, `bench` and `use_tf` have no effect."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf
from tensorflow.math import exp, log, negative, reciprocal, sigmoid, sqrt, square, tanh

from tf_blocksparse.compat._tensors import flat, scalar, sizes, with_features
from tf_blocksparse.ops._arguments import Arguments
from tf_blocksparse.reference._common import widen

__all__ = [
    "add", "add_n", "add_n8", "assign_add", "bias_relu", "divide", "dropout", "elu", "exp",
    "fancy_gather", "fast_gelu", "filter_tensor", "float_cast", "gelu", "log", "maximum", "minimum",
    "multiply", "negative", "reciprocal", "reduce_max", "relu", "scale_tensor", "sigmoid", "sqrt",
    "square", "subtract", "swish", "tanh",
]  # fmt: skip


def _binary(operation: Callable[..., tf.Tensor]) -> Callable[..., tf.Tensor]:
    """Lets a binary op take 16-bit data with a float32 operand, and give a 16-bit result."""

    @functools.wraps(operation, updated=())
    def apply(x: Any, y: Any, name: str | None = None) -> tf.Tensor:
        dtypes = {tf.as_dtype(each.dtype).base_dtype for each in (x, y) if hasattr(each, "dtype")}
        for narrow in tf.float16, tf.bfloat16:
            if dtypes == {narrow, tf.float32}:  # data beside a bias or a gain
                return tf.cast(operation(widen(x), widen(y)), narrow, name)
        return operation(x, y, name)

    return apply


add, subtract, multiply, divide = map(_binary, (tf.add, tf.subtract, tf.multiply, tf.divide))
maximum, minimum = map(_binary, (tf.maximum, tf.minimum))


def _widely(op: str, x: Any, function: Callable[..., tf.Tensor], name: str | None) -> tf.Tensor:
    """Applies `function` in float32 at least, so that 16-bit data is rounded only at the end."""
    x = Arguments(op).data("x", x)
    with tf.name_scope(name or op):
        return tf.cast(function(widen(x)), x.dtype)


def relu(x: Any, name: str | None = None) -> tf.Tensor:
    return tf.nn.relu(x, name)


def elu(x: Any, alpha: float = 1.0, name: str | None = None) -> tf.Tensor:
    return _widely("elu", x, lambda z: tf.where(z > 0, z, alpha * tf.nn.elu(z)), name)


def gelu(x: Any, alpha: float = 0.044715, name: str | None = None) -> tf.Tensor:
    """The tanh form, in which `alpha` weighs the cube."""
    slope = math.sqrt(8 / math.pi)
    return _widely("gelu", x, lambda z: z * sigmoid(slope * (z + alpha * z * z * z)), name)


def swish(x: Any, alpha: float = 1.0, name: str | None = None) -> tf.Tensor:
    """`x * sigmoid(alpha * x)`."""
    return _widely("swish", x, lambda z: z * sigmoid(alpha * z), name)


def fast_gelu(x: Any, name: str | None = None) -> tf.Tensor:
    return swish(x, 1.702, name)


def bias_relu(
    x: Any,
    b: Any,
    axis: int = -1,
    relu: bool = False,
    fast_gelu: bool = False,
    atomics: bool = True,
    bench: int = 0,
    use_tf: bool = False,
) -> tf.Tensor:
    """Adds `b` along `axis`, and then applies the activation that is asked for, if any."""
    if relu and fast_gelu:
        raise ValueError("bias_relu takes either relu or fast_gelu, and got both")
    x = with_features("bias_relu", "x", x, axis, None)
    wide = widen(x)
    later_axes = -1 - axis if axis < 0 else x.shape.rank - 1 - axis
    bias = flat("bias_relu", "b", b, sizes(x)[axis], wide.dtype)
    z = wide + tf.reshape(bias, [-1] + [1] * later_axes)
    if relu:
        z = tf.nn.relu(z)
    elif fast_gelu:
        z = swish(z, 1.702)
    return tf.cast(z, x.dtype)


def float_cast(x: Any, dtype: Any, dx_dtype: Any = None, name: str | None = None) -> tf.Tensor:
    """`tf.cast`. The gradient has the dtype of `x`, whatever `dx_dtype` is."""
    return tf.cast(x, dtype, name)


def filter_tensor(
    x: Any,
    scale: Any = 1.0,
    saturate: float = 0.0,
    zero_infs: bool = False,
    zero_nans: bool = False,
) -> tf.Tensor:
    """Zeroes infinities and NaNs, scales, and clips to `±saturate`; its gradient likewise."""
    x = Arguments("filter_tensor").data("x", x)
    factor = tf.stop_gradient(scalar(scale, widen(x).dtype))

    def clean(z: tf.Tensor) -> tf.Tensor:
        if zero_infs:
            z = tf.where(tf.math.is_inf(z), tf.zeros_like(z), z)
        if zero_nans:
            z = tf.where(tf.math.is_nan(z), tf.zeros_like(z), z)
        return tf.clip_by_value(z * factor, -saturate, saturate) if saturate else z * factor

    def both_ways(x: tf.Tensor) -> Any:
        run = functools.partial(_widely, "filter_tensor", function=clean, name=None)
        return run(x), lambda dy: run(dy)

    return tf.custom_gradient(both_ways)(x)


def scale_tensor(x: Any, scale: Any = 1.0) -> tf.Tensor:
    return filter_tensor(x, scale)


def dropout(
    x: Any, keep_prob: Any, mask: Any = None, mask_shape: Sequence[Any] | None = None
) -> tuple[tf.Tensor, tf.Tensor]:
    """`(y, mask)`. Passing the mask back drops the same elements; `mask_shape` broadcasts it."""
    arguments = Arguments("dropout")
    x = arguments.data("x", x)
    if not tf.is_tensor(keep_prob) and not 0 < keep_prob <= 1:
        raise ValueError(arguments.message("keep_prob", "above 0 and at most 1", keep_prob))
    if mask is None:
        shape = tf.shape(x) if mask_shape is None or not len(mask_shape) else list(mask_shape)
        mask = tf.random.uniform(shape) < scalar(keep_prob, tf.float32)
    mask, wide = arguments.booleans("mask", mask), widen(x)
    kept = tf.where(tf.broadcast_to(mask, tf.shape(x)), wide, tf.zeros([], wide.dtype))
    return tf.cast(kept / scalar(keep_prob, wide.dtype), x.dtype), mask


def add_n(xs: Sequence[Any], name: str | None = "AddN") -> tf.Tensor:
    """Sums in float32 at least."""
    terms = [Arguments("add_n").data("xs", x) for x in xs]
    return tf.cast(tf.add_n(list(map(widen, terms)), name), terms[0].dtype)


add_n8 = add_n


def assign_add(y: Any, x: Any, name: str | None = None) -> tf.Tensor:
    """Adds `x` to the variable `y`."""
    if not hasattr(y, "assign_add"):
        raise TypeError(Arguments("assign_add").message("y", "a variable", type(y).__name__))
    with tf.name_scope(name or "assign_add"):
        return y.assign_add(x)


def fancy_gather(x: Any, idx: Any, use_tf: bool = False) -> tf.Tensor:
    """`x[i, j, idx[i, j]]`, for any rank of `idx`. A negative index reads the first entry."""
    idx = Arguments("fancy_gather").integers("idx", idx)
    return tf.gather(x, tf.maximum(idx, 0), axis=idx.shape.rank, batch_dims=idx.shape.rank)


def reduce_max(x: Any, axis: int, keepdims: bool = False, use_tf: bool = False) -> tf.Tensor:
    return tf.reduce_max(x, axis, keepdims)
