"""Layer and batch normalisation."""

from __future__ import annotations

from typing import Any

import tensorflow as tf

from tf_blocksparse.compat._tensors import flat, per_channel, sizes, wide_dtype, with_features
from tf_blocksparse.ops._norms import fused_norm
from tf_blocksparse.reference._common import widen

__all__ = ["batch_norm", "batch_norm_inference", "layer_norm"]


def layer_norm(
    x: Any,
    g: Any,
    b: Any,
    axis: int = 1,
    segments: int = 1,
    epsilon: float = 1e-6,
    relu: bool = False,
    atomics: bool = True,
    bench: int = 0,
    use_tf: bool = False,
) -> tf.Tensor:
    """Normalises `x` along one axis, and then applies a gain and a bias.

    Args:
        x: the data.
        g: the gain, with one value for each feature, in any shape.
        b: the bias, with one value for each feature, in any shape.
        axis: the axis of the features.
        segments: the number of equal slices of that axis, each of which is normalised separately.
        epsilon: is added to the variance.
        relu: if True, a ReLU is applied last.
        atomics: is accepted and ignored.
        bench: is accepted and ignored.
        use_tf: is accepted and ignored.

    Returns:
        A tensor with the shape and the dtype of `x`.

    Raises:
        TypeError: if an argument has the wrong type or dtype.
        ValueError: if `x` has no such axis, `g` or `b` has the wrong number of values, or
            `segments` does not divide the features. Where the op itself finds this, the error is
            `tf.errors.InvalidArgumentError`.

    Examples:
        >>> y = bs.compat.layer_norm([[1.0, 3.0]], g=[2.0, 2.0], b=[0.0, 1.0])
        >>> y.numpy().round(3).tolist()
        [[-2.0, 3.0]]
    """
    x = with_features("layer_norm", "x", x, axis, None)
    return fused_norm(
        x,
        flat("layer_norm", "g", g, sizes(x)[axis], wide_dtype(x)),
        flat("layer_norm", "b", b, sizes(x)[axis], wide_dtype(x)),
        kind="layer",
        axis=axis,
        epsilon=epsilon,
        groups=segments,
        activation="relu" if relu else None,
    ).y


def batch_norm(
    x: Any, g: Any, b: Any, epsilon: float = 1e-6
) -> tuple[tf.Tensor, tf.Tensor, tf.Tensor]:
    """Normalises each channel by its mean and its variance over all the other axes.

    Args:
        x: the data, with its channels on axis 1.
        g: the gain, with one value for each channel, in any shape.
        b: the bias, with one value for each channel, in any shape.
        epsilon: is added to the variance.

    Returns:
        The tuple `(y, mean, variance)`. `y` has the shape and the dtype of `x`. The mean and the
            biased variance have one value for each channel, in float32 at least.

    Raises:
        TypeError: if `x`, `g` or `b` is not floating-point.
        ValueError: if `x` has no axis 1, or `g` or `b` has the wrong number of values.

    Examples:
        >>> y, mean, variance = bs.compat.batch_norm([[1.0], [3.0]], g=[1.0], b=[0.0])
        >>> y.numpy().round(3).tolist(), mean.numpy().tolist(), variance.numpy().tolist()
        ([[-1.0], [1.0]], [2.0], [1.0])
    """
    x = with_features("batch_norm", "x", x, 1, None)
    mean, variance = tf.nn.moments(widen(x), [0, *range(2, x.shape.rank)])
    return _normalize("batch_norm", x, epsilon, g=g, b=b, m=mean, v=variance), mean, variance


def batch_norm_inference(
    x: Any, g: Any, b: Any, m: Any, v: Any, epsilon: float = 1e-6
) -> tf.Tensor:
    """Normalises each channel by a given mean and variance: `(x - m) / sqrt(v + epsilon) * g + b`.

    Args:
        x: the data, with its channels on axis 1.
        g: the gain. Like `b`, `m` and `v`, it has one value for each channel, in any shape.
        b: the bias.
        m: the mean.
        v: the variance.
        epsilon: is added to the variance.

    Returns:
        A tensor with the shape and the dtype of `x`.

    Raises:
        TypeError: if `x`, `g`, `b`, `m` or `v` is not floating-point.
        ValueError: if `x` has no axis 1, or `g`, `b`, `m` or `v` has the wrong number of values.

    Examples:
        >>> y = bs.compat.batch_norm_inference([[5.0]], g=[1.0], b=[10.0], m=[1.0], v=[4.0])
        >>> y.numpy().round(3).tolist()
        [[12.0]]
    """
    x = with_features("batch_norm_inference", "x", x, 1, None)
    return _normalize("batch_norm_inference", x, epsilon, g=g, b=b, m=m, v=v)


def _normalize(op: str, x: tf.Tensor, epsilon: float, **parameters: Any) -> tf.Tensor:
    wide = widen(x)
    g, b, m, v = (per_channel(op, name, value, wide) for name, value in parameters.items())
    return tf.cast((wide - m) * (g * tf.math.rsqrt(v + epsilon)) + b, x.dtype)
