"""Keras's initialisers and constraints, which assume a dense kernel, adapted to blocks."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import keras
import numpy as np
import tensorflow as tf
from keras import constraints, initializers
from numpy.typing import NDArray

from tf_blocksparse.layouts import BlockLayout


def _extents(layout: BlockLayout, axis: int) -> NDArray[np.int64]:
    """How many rows (axis 0) or columns (axis 1) of each block lie inside the matrix."""
    size = layout.block_size[axis]
    return np.minimum(size, layout.shape[axis] - layout.coords[:, axis] * size)


def _fan(layout: BlockLayout, axis: int) -> NDArray[np.float64]:
    """Per block, the inputs that feed its outputs (axis 0), or the outputs its inputs feed."""
    line = layout.coords[:, 1 - axis]
    return np.bincount(line, _extents(layout, axis))[line].reshape(-1, 1, 1).astype(np.float64)


def _draw(initializer: Any, layout: BlockLayout, shape: tuple[int, ...], dtype: str) -> tf.Tensor:
    taps = shape[:-3]
    if type(initializer).__call__ is initializers.VarianceScaling.__call__:
        fan_in, fan_out = _fan(layout, 0), _fan(layout, 1)
        fans = {"fan_in": fan_in, "fan_out": fan_out, "fan_avg": (fan_in + fan_out) / 2}
        # Keras takes a vector's length as its fan, so these values have the variance of a fan of 1.
        size = math.prod(shape)
        unit = initializers.VarianceScaling(
            initializer.scale * size, "fan_in", initializer.distribution, initializer.seed
        )
        values = tf.reshape(unit((size,), dtype), shape)
        return values * tf.cast((fans[initializer.mode] * math.prod(taps)) ** -0.5, dtype)
    if isinstance(initializer, initializers.Identity):
        return layout.pack(initializer(taps + layout.shape, dtype))
    if isinstance(initializer, initializers.Orthogonal):
        values = layout.pack(initializer(taps + layout.shape, dtype))
        return values * tf.cast(np.sqrt(layout.shape[0] / _fan(layout, 0)), dtype)
    return tf.cast(initializer(shape, dtype=dtype), dtype)


def sparse_initializer(initializer: Any, layout: BlockLayout) -> Callable[..., tf.Tensor]:
    """`initializer` for `[*taps, *layout.weight_shape]`, scaled by each block's real fans."""

    def initialize(shape: tuple[int, ...], dtype: str) -> tf.Tensor:
        if not layout.num_blocks:
            return tf.zeros(shape, dtype)
        # The overhang starts at zero and so stays there, out of regularisers' sums.
        rows, columns = (
            np.arange(layout.block_size[i]) < _extents(layout, i)[:, None] for i in (0, 1)
        )
        inside = tf.logical_and(rows[:, :, None], columns[:, None, :])
        return tf.where(
            inside, _draw(initializer, layout, tuple(shape), dtype), tf.zeros((), dtype)
        )

    return initialize


class _OnDenseKernel(keras.constraints.Constraint):  # type: ignore[misc]
    def __init__(self, constraint: Any, layout: BlockLayout) -> None:
        self._constraint = constraint
        self._layout = layout

    def __call__(self, blocks: Any) -> tf.Tensor:
        return self._layout.pack(self._constraint(self._layout.unpack(blocks)))


def sparse_constraint(constraint: Any, layout: BlockLayout) -> Any:
    """The norm constraints name an axis of the dense kernel; any other sees the blocks."""
    by_axis = (constraints.MaxNorm, constraints.MinMaxNorm, constraints.UnitNorm)
    return _OnDenseKernel(constraint, layout) if isinstance(constraint, by_axis) else constraint
