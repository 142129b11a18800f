"""The old `transformer` module's helpers for dense tensors. All work on the last axis."""

from __future__ import annotations

from typing import Any

import tensorflow as tf

from tf_blocksparse.compat._tensors import scalar
from tf_blocksparse.ops._arguments import Arguments
from tf_blocksparse.reference._common import widen


def softmax(x: Any, scale: Any = 1.0, bench: int = 0) -> tf.Tensor:
    """Of `scale * x`."""
    return masked_softmax(x, None, scale)


def masked_softmax(x: Any, mask: Any = None, scale: Any = 1.0, bench: int = 0) -> tf.Tensor:
    """Of `scale * mask * x` where the mask is not zero. A row that it hides whole is uniform."""
    x = Arguments("softmax").data("x", x)
    z = widen(x)
    z *= scalar(scale, z.dtype)
    if mask is not None:
        mask = tf.cast(mask, z.dtype)
        z = tf.where(tf.equal(mask, 0), tf.constant(z.dtype.min, z.dtype), z * mask)
    return tf.cast(tf.nn.softmax(z), x.dtype)


def softmax_cross_entropy(logits: Any = None, labels: Any = None) -> tf.Tensor:
    """Each row's loss, in float32 at least. `labels` holds one class for each, in any shape."""
    arguments = Arguments("softmax_cross_entropy")
    logits = widen(arguments.data("logits", logits))
    labels = tf.reshape(arguments.integers("labels", labels), tf.shape(logits)[:-1])
    return tf.nn.sparse_softmax_cross_entropy_with_logits(labels, logits)


def top_k(x: Any, k: int) -> tuple[tf.Tensor, tf.Tensor]:
    """The largest values, in descending order, and their indices."""
    values, indices = tf.math.top_k(x, k)
    return values, indices


def transpose_2d(x: Any) -> tf.Tensor:
    return tf.transpose(x, [1, 0])


def transpose_0213(x: Any) -> tf.Tensor:
    return tf.transpose(x, [0, 2, 1, 3])


def clear_bst_constants() -> None:
    """Has no effect: no constant outlives its graph here."""
