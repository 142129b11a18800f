"""Keras's two norm layers on the fused kernels.

Only `call` differs. The classes keep Keras's names because weight files are keyed by them.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import keras
import tensorflow as tf

from tf_blocksparse.layers._saving import serializable
from tf_blocksparse.ops._norms import layer_norm, rms_norm


def _value(x: Any) -> Any:
    return tf.convert_to_tensor(x) if isinstance(x, tf.Variable | keras.Variable) else x


def _fusable_axes(x: Any, axis: int | Sequence[int]) -> list[int]:
    """`axis` counted from the front, or nothing where only Keras defines the result."""
    if not isinstance(x, tf.Tensor) or not x.dtype.is_floating or not x.shape.rank:
        return []
    return sorted(a + x.shape.rank if a < 0 else a for a in tf.nest.flatten(axis))


def _parameter(weight: Any, x: tf.Tensor) -> tf.Tensor | None:
    """`weight` in a dtype that the op takes beside `x`, which need not follow the policy."""
    if weight is None:
        return None
    value = tf.convert_to_tensor(weight)
    if value.dtype == x.dtype:
        return value
    return tf.cast(value, tf.float64 if x.dtype == tf.float64 else tf.float32)


def _epsilon(epsilon: float | None) -> float:
    return float(keras.config.epsilon() if epsilon is None else epsilon)


@serializable
class LayerNormalization(keras.layers.LayerNormalization):  # type: ignore[misc]
    """`keras.layers.LayerNormalization`, fused, with its arguments, defaults and weights.

    Examples:
        >>> bs.layers.LayerNormalization(epsilon=0.0)(tf.constant([[1.0, 3.0]])).numpy()
        array([[-1.,  1.]], dtype=float32)
    """

    def call(self, inputs: Any) -> Any:
        inputs = _value(inputs)
        axes = _fusable_axes(inputs, self.axis)
        # The deprecated rms_scaling divides uncentred data by its deviation, which is neither norm.
        if self.rms_scaling or not axes:
            return super().call(inputs)
        gamma, beta = _parameter(self.gamma, inputs), _parameter(self.beta, inputs)
        if len(axes) > 1:  # Keras 3.15 shapes them in another order, and then reshapes them too
            sizes = inputs.shape.as_list()
            gamma, beta = (
                p if p is None else tf.reshape(p, [sizes[a] for a in axes]) for p in (gamma, beta)
            )
        y = layer_norm(inputs, gamma, beta, axis=axes, epsilon=_epsilon(self.epsilon))
        return tf.cast(y, self.compute_dtype)


@serializable
class RMSNormalization(keras.layers.RMSNormalization):  # type: ignore[misc]
    """`keras.layers.RMSNormalization`, fused, with its arguments, defaults and weights.

    Examples:
        >>> bs.layers.RMSNormalization(epsilon=0.0)(tf.constant([[1.0, 7.0]])).numpy()
        array([[0.2, 1.4]], dtype=float32)
    """

    def call(self, x: Any) -> Any:
        x = _value(x)
        axes = _fusable_axes(x, self.axis)
        # Keras broadcasts the scale against the last axes, whichever ones it normalises.
        if not axes or axes != list(range(axes[0], x.shape.rank)):
            return super().call(x)
        return rms_norm(x, _parameter(self.scale, x), axis=axes, epsilon=_epsilon(self.epsilon))
