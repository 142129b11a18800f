"""The old `transformer` module's helpers for dense tensors. All work on the last axis."""

from __future__ import annotations

from typing import Any

import tensorflow as tf

from tf_blocksparse.compat._tensors import scalar
from tf_blocksparse.ops._arguments import Arguments
from tf_blocksparse.reference._common import widen


def softmax(x: Any, scale: Any = 1.0, bench: int = 0) -> tf.Tensor:
    """Takes the softmax of `scale * x` over the last axis of a dense tensor.

    Args:
        x: the scores.
        scale: a number or a scalar tensor that multiplies the scores.
        bench: is accepted and ignored.

    Returns:
        A tensor with the shape and the dtype of `x`.

    Raises:
        TypeError: if `x` is not floating-point.

    Examples:
        >>> bs.compat.softmax([[0.0, 1.0]], scale=1.1).numpy().round(2).tolist()
        [[0.25, 0.75]]
    """
    return masked_softmax(x, None, scale)


def masked_softmax(x: Any, mask: Any = None, scale: Any = 1.0, bench: int = 0) -> tf.Tensor:
    """Takes the softmax of `scale * mask * x` over the last axis, where the mask is not zero.

    Args:
        x: the scores, as a dense tensor.
        mask: numbers or booleans that broadcast to `x`. A zero hides its score, and any other value
            multiplies it. By default nothing is hidden.
        scale: a number or a scalar tensor that multiplies the scores.
        bench: is accepted and ignored.

    Returns:
        A tensor with the shape and the dtype of `x`. A row that is wholly hidden has equal weights.

    Raises:
        TypeError: if `x` is not floating-point.

    Examples:
        >>> y = bs.compat.masked_softmax([[1.0, 1.0, 9.0]], mask=[[1.0, 1.0, 0.0]])
        >>> y.numpy().round(2).tolist()
        [[0.5, 0.5, 0.0]]
    """
    x = Arguments("softmax").data("x", x)
    z = widen(x)
    z *= scalar(scale, z.dtype)
    if mask is not None:
        mask = tf.cast(mask, z.dtype)
        z = tf.where(tf.equal(mask, 0), tf.constant(z.dtype.min, z.dtype), z * mask)
    return tf.cast(tf.nn.softmax(z), x.dtype)


def softmax_cross_entropy(logits: Any = None, labels: Any = None) -> tf.Tensor:
    """Computes the cross-entropy between the softmax of each row and that row's label.

    Args:
        logits: the scores, with the classes on the last axis. They must be given.
        labels: the index of one class for each row, in any shape. They must be given.

    Returns:
        The losses, shaped as `logits` without its last axis. They are float32, or float64 for
            float64 logits.

    Raises:
        TypeError: if an argument is missing, `logits` is not floating-point, or `labels` does not
            hold integers.

    Examples:
        >>> losses = bs.compat.softmax_cross_entropy(logits=[[0.0, 0.0]], labels=[1])
        >>> round(float(losses[0]), 3)
        0.693
    """
    arguments = Arguments("softmax_cross_entropy")
    logits = widen(arguments.data("logits", logits))
    labels = tf.reshape(arguments.integers("labels", labels), tf.shape(logits)[:-1])
    return tf.nn.sparse_softmax_cross_entropy_with_logits(labels, logits)


def top_k(x: Any, k: int) -> tuple[tf.Tensor, tf.Tensor]:
    """Finds the `k` largest values along the last axis.

    Args:
        x: the data.
        k: how many values to take from each row.

    Returns:
        The values in descending order, and their indices.

    Examples:
        >>> values, indices = bs.compat.top_k([1.0, 3.0, 2.0], 2)
        >>> values.numpy().tolist(), indices.numpy().tolist()
        ([3.0, 2.0], [1, 2])
    """
    values, indices = tf.math.top_k(x, k)
    return values, indices


def transpose_2d(x: Any) -> tf.Tensor:
    """Transposes a matrix.

    Args:
        x: a tensor with two axes.

    Returns:
        `x` with its axes swapped.

    Examples:
        >>> bs.compat.transpose_2d([[1.0, 2.0]]).numpy().tolist()
        [[1.0], [2.0]]
    """
    return tf.transpose(x, [1, 0])


def transpose_0213(x: Any) -> tf.Tensor:
    """Swaps the two middle axes of four, such as the positions and the heads.

    Args:
        x: a tensor with four axes.

    Returns:
        `x` with its axes in the order 0, 2, 1, 3.

    Examples:
        >>> bs.compat.transpose_0213(tf.zeros([2, 3, 4, 5])).shape.as_list()
        [2, 4, 3, 5]
    """
    return tf.transpose(x, [0, 2, 1, 3])


def clear_bst_constants() -> None:
    """Does nothing, because no constant outlives its graph here.

    Examples:
        >>> bs.compat.clear_bst_constants() is None
        True
    """
