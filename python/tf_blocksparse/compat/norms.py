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
    """Normalises each of `segments` equal slices of `axis`. The last three have no effect."""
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
    """`(y, mean, biased variance)`, with channels on axis 1."""
    x = with_features("batch_norm", "x", x, 1, None)
    mean, variance = tf.nn.moments(widen(x), [0, *range(2, x.shape.rank)])
    return _normalize("batch_norm", x, epsilon, g=g, b=b, m=mean, v=variance), mean, variance


def batch_norm_inference(
    x: Any, g: Any, b: Any, m: Any, v: Any, epsilon: float = 1e-6
) -> tf.Tensor:
    """`batch_norm` with a given mean and variance."""
    x = with_features("batch_norm_inference", "x", x, 1, None)
    return _normalize("batch_norm_inference", x, epsilon, g=g, b=b, m=m, v=v)


def _normalize(op: str, x: tf.Tensor, epsilon: float, **parameters: Any) -> tf.Tensor:
    wide = widen(x)
    g, b, m, v = (per_channel(op, name, value, wide) for name, value in parameters.items())
    return tf.cast((wide - m) * (g * tf.math.rsqrt(v + epsilon)) + b, x.dtype)
