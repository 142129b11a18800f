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
    """Each block's largest magnitude, or its "l2" norm."""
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
    """Rewrites the variable `gate` with zeros and ones when `step % frequency == 0`.

    It keeps the largest `1 - sparsity` of the blocks, or those whose norm is at least `threshold`.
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
    """Shortens each block of the variable `param` by `rate`, unless its gate is zero."""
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
    """The L2 norm of all the tensors, which are filtered first and scaled afterwards."""
    wide = [widen(Arguments("global_norm").data("grads", grad)) for grad in grads]
    filtered = [filter_tensor(x, 1.0, saturate, zero_infs, zero_nans) for x in wide]
    return tf.linalg.global_norm([x * scalar(grad_scale, x.dtype) for x in filtered])
