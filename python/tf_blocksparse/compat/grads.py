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
    """`tf.gradients`, with every result dense. The last two have no effect."""
    results = tf.gradients(ys, xs, grad_ys, stop_gradients=stop_grads)
    return [None if result is None else tf.convert_to_tensor(result) for result in results]
