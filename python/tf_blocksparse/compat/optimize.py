"""Pruning by a gate. `param` is `[blocks, rows, columns]`, and a gate is `[blocks]`."""

from __future__ import annotations

import numbers
from collections.abc import Iterable
from typing import Any

import tensorflow as tf

from tf_blocksparse.compat._tensors import flat, scalar, shaped, sizes
from tf_blocksparse.compat.ewops import filter_tensor
from tf_blocksparse.layouts._geometry import integer
from tf_blocksparse.ops._arguments import Arguments
from tf_blocksparse.reference._common import widen

__all__ = ["blocksparse_l2_decay", "blocksparse_norm", "blocksparse_prune", "global_norm"]


def _blocks(op: str, param: Any) -> tf.Tensor:
    return widen(shaped(op, "param", param, [None, None, None]))


def _check_variable(op: str, name: str, value: Any) -> None:
    if not hasattr(value, "assign"):
        raise TypeError(Arguments(op).message(name, "a variable", type(value).__name__))


def blocksparse_norm(param: Any, norm: str = "max") -> tf.Tensor:
    """Measures the size of each block of some weights.

    Args:
        param: the weights, of shape `[blocks, rows, columns]`.
        norm: "max" for a block's largest magnitude, or "l2" for its Euclidean norm.

    Returns:
        A vector with one norm for each block, in float32 at least.

    Raises:
        TypeError: if `param` is not floating-point.
        ValueError: if `param` does not have three axes, or `norm` is unknown.

    Examples:
        >>> bs.compat.blocksparse_norm([[[3.0, -4.0]], [[1.0, 0.0]]]).numpy().tolist()
        [4.0, 1.0]
    """
    blocks = _blocks("blocksparse_norm", param)
    if Arguments("blocksparse_norm").choice("norm", str(norm).lower(), ("max", "l2")) == "max":
        return tf.reduce_max(tf.abs(blocks), [1, 2])
    return tf.sqrt(tf.reduce_sum(tf.square(blocks), [1, 2]))


def blocksparse_prune(
    param: Any,
    gate: Any,
    step: Any,
    sparsity: Any = None,
    threshold: Any = None,
    norm: str = "max",
    frequency: int = 1,
) -> tf.Tensor:
    """Sets a gate to 1 for the largest blocks, and to 0 for the others.

    Give either `sparsity` or `threshold`. The choice depends only on the weights, so a block that
    was gated off can come back.

    Args:
        param: the weights, of shape `[blocks, rows, columns]`.
        gate: the variable to rewrite, of shape `[blocks]`.
        step: the number of the training step, as an integer or a tensor.
        sparsity: the share of the blocks to gate off, from 0 to 1. The number of blocks to keep is
            rounded to the nearest integer.
        threshold: the least norm of a block that is kept.
        norm: "max" or "l2", as for `blocksparse_norm`.
        frequency: the gate changes only when `step` is a multiple of this.

    Returns:
        The result of the assignment to `gate`. In a session, run it to update the gate.

    Raises:
        TypeError: if `gate` is not a variable, `param` or `gate` is not floating-point, or
            `frequency` is not an integer.
        ValueError: if both or neither of `sparsity` and `threshold` are given, a shape is wrong,
            `norm` is unknown, or `sparsity` or `frequency` is out of range.

    Examples:
        >>> gate = tf.Variable([1.0, 1.0])
        >>> update = bs.compat.blocksparse_prune([[[1.0]], [[-2.0]]], gate, step=0, sparsity=0.5)
        >>> gate.numpy().tolist()
        [0.0, 1.0]
    """
    op = "blocksparse_prune"
    if (sparsity is None) == (threshold is None):
        raise ValueError(f"{op} takes either sparsity or threshold")
    if isinstance(sparsity, numbers.Real) and not 0 <= float(sparsity) <= 1:
        raise ValueError(Arguments(op).message("sparsity", "from 0 to 1", sparsity))
    _check_variable(op, "gate", gate)
    blocks = _blocks(op, param)
    current = shaped(op, "gate", gate, sizes(blocks)[:1])

    def choose() -> tf.Tensor:
        norms = blocksparse_norm(blocks, norm)
        if sparsity is None:
            return tf.cast(norms >= scalar(threshold, norms.dtype), current.dtype)
        count = scalar(tf.size(norms), tf.float64) * (1 - scalar(sparsity, tf.float64))
        ranks = tf.argsort(tf.argsort(norms, direction="DESCENDING", stable=True))
        return tf.cast(ranks < tf.cast(count + 0.5, tf.int32), current.dtype)

    due = tf.equal(scalar(step, tf.int64) % integer("frequency", frequency, 1, owner=op), 0)
    return gate.assign(tf.cond(due, choose, lambda: current))


def blocksparse_l2_decay(
    param: Any, gate: Any = None, rate: Any = 0.05, epsilon: float = 1e-12
) -> tf.Tensor:
    """Shrinks each block of a variable, so that its L2 norm falls by `rate` or reaches zero.

    Args:
        param: the variable to rewrite, of shape `[blocks, rows, columns]`.
        gate: one value for each block. A block whose gate is zero is left as it is.
        rate: the amount to take from each norm, as a number or a scalar tensor.
        epsilon: is added to each block's sum of squares.

    Returns:
        The result of the assignment to `param`. In a session, run it to update the weights.

    Raises:
        TypeError: if `param` is not a variable, or `param` or `gate` is not floating-point.
        ValueError: if `param` does not have three axes, or `gate` has the wrong number of values.

    Examples:
        >>> param = tf.Variable([[[3.0, 4.0]]])
        >>> update = bs.compat.blocksparse_l2_decay(param, rate=2.5)
        >>> param.numpy().round(3).tolist()
        [[[1.5, 2.0]]]
    """
    op = "blocksparse_l2_decay"
    _check_variable(op, "param", param)
    blocks = _blocks(op, param)
    squares = tf.reduce_sum(tf.square(blocks), [1, 2])
    decay = tf.minimum(scalar(rate, blocks.dtype) * tf.math.rsqrt(squares + epsilon), 1)
    if gate is not None:
        closed = tf.equal(flat(op, "gate", gate, sizes(blocks)[0], blocks.dtype), 0)
        decay = tf.where(closed, tf.zeros_like(decay), decay)
    return param.assign(tf.cast(blocks * (1 - decay)[:, None, None], param.dtype))


def global_norm(
    grads: Iterable[Any],
    grad_scale: Any = 1.0,
    saturate: float = 0.0,
    zero_infs: bool = False,
    zero_nans: bool = False,
) -> tf.Tensor:
    """Computes the L2 norm of several tensors together, after filtering and then scaling them.

    Args:
        grads: the tensors, which may have any shapes.
        grad_scale: a number or a scalar tensor that multiplies each element after the filtering.
        saturate: if it is not zero, each element is clipped to at most this magnitude.
        zero_infs: if True, infinities count as zero.
        zero_nans: if True, NaNs count as zero.

    Returns:
        A scalar tensor, in float32 at least.

    Raises:
        TypeError: if one of `grads` is not floating-point.

    Examples:
        >>> norm = bs.compat.global_norm([[3.0, np.nan], [4.0]], zero_nans=True)
        >>> round(float(norm), 3)
        5.0
    """
    wide = [widen(Arguments("global_norm").data("grads", grad)) for grad in grads]
    filtered = [filter_tensor(x, 1.0, saturate, zero_infs, zero_nans) for x in wide]
    return tf.linalg.global_norm([x * scalar(grad_scale, x.dtype) for x in filtered])
