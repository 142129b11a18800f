"""Gradients in a graph."""

from __future__ import annotations

from typing import Any

import tensorflow as tf

__all__ = ["gradients"]


def gradients(
    ys: Any,
    xs: Any,
    grad_ys: Any = None,
    stop_grads: Any = None,
    group_aggregations: int = 8,
    custom_matmul_grad: bool = True,
) -> list[tf.Tensor | None]:
    """Builds gradients in a graph, as `tf.gradients` does, and makes each of them dense.

    Args:
        ys: a tensor or a list of tensors, whose sum is differentiated.
        xs: a tensor or a variable, or a list of them, to differentiate with respect to.
        grad_ys: the gradient that arrives at each of `ys`; by default ones.
        stop_grads: tensors to treat as constants.
        group_aggregations: is accepted and ignored.
        custom_matmul_grad: is accepted and ignored.

    Returns:
        A list with one gradient for each of `xs`, or None for one that `ys` does not depend on.

    Raises:
        RuntimeError: if it is called eagerly. Call it in a graph or in a `tf.function`.

    Examples:
        >>> with tf.Graph().as_default(), tf.compat.v1.Session() as session:
        ...     x = tf.constant(3.0)
        ...     (dx,) = session.run(bs.compat.gradients(x * x, [x]))
        >>> float(dx)
        6.0
    """
    results = tf.gradients(ys, xs, grad_ys, stop_gradients=stop_grads)
    return [None if result is None else tf.convert_to_tensor(result) for result in results]
