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

from tf_blocksparse.layouts import BlockLayout, ChannelGroups
from tf_blocksparse.layouts._groups import cells

Layout = BlockLayout | ChannelGroups
# These name an axis of the dense kernel, so they are applied to that.
BY_AXIS = (constraints.MaxNorm, constraints.MinMaxNorm, constraints.UnitNorm)


def _extents(layout: BlockLayout, axis: int) -> NDArray[np.int64]:
    """How many rows (axis 0) or columns (axis 1) of each block lie inside the matrix."""
    size = layout.block_size[axis]
    return np.minimum(size, layout.shape[axis] - layout.coords[:, axis] * size)


def _fan(layout: Layout, axis: int) -> NDArray[np.float64]:
    """Per weight, the inputs that feed its output (axis 0), or the outputs that its input feeds."""
    if isinstance(layout, ChannelGroups):
        channel = cells(layout._groups, 1 - axis)
        return np.bincount(channel)[channel].astype(np.float64)
    line = layout.coords[:, 1 - axis]
    return np.bincount(line, _extents(layout, axis))[line].reshape(-1, 1, 1).astype(np.float64)


def _pack(layout: Layout, dense: Any) -> tf.Tensor:
    return layout._pack(dense) if isinstance(layout, ChannelGroups) else layout.pack(dense)


def _draw(
    initializer: Any, layout: Layout, transposed: bool, shape: tuple[int, ...], dtype: str
) -> tf.Tensor:
    taps = shape[: -len(layout.weight_shape)]
    source = int(transposed)
    if type(initializer).__call__ is initializers.VarianceScaling.__call__:
        fan_in, fan_out = _fan(layout, source), _fan(layout, 1 - source)
        fans = {"fan_in": fan_in, "fan_out": fan_out, "fan_avg": (fan_in + fan_out) / 2}
        # Keras takes a vector's length as its fan, so these values have the variance of a fan of 1.
        size = math.prod(shape)
        unit = initializers.VarianceScaling(
            initializer.scale * size, "fan_in", initializer.distribution, initializer.seed
        )
        values = tf.reshape(unit((size,), dtype), shape)
        return values * tf.cast((fans[initializer.mode] * math.prod(taps)) ** -0.5, dtype)
    if isinstance(initializer, initializers.Identity):
        return _pack(layout, initializer(taps + layout.shape, dtype))
    if isinstance(initializer, initializers.Orthogonal):
        values = _pack(layout, initializer(taps + layout.shape, dtype))
        return values * tf.cast(np.sqrt(layout.shape[source] / _fan(layout, source)), dtype)
    return tf.cast(initializer(shape, dtype=dtype), dtype)


def sparse_initializer(
    initializer: Any, layout: Layout, transposed: bool = False
) -> Callable[..., tf.Tensor]:
    """`initializer` for `[*taps, *layout.weight_shape]`, scaled by each weight's real fans."""

    def initialize(shape: tuple[int, ...], dtype: str) -> tf.Tensor:
        if not math.prod(shape):
            return tf.zeros(shape, dtype)
        values = _draw(initializer, layout, transposed, tuple(shape), dtype)
        if isinstance(layout, ChannelGroups):
            return values
        # The overhang starts at zero and so stays there, out of regularisers' sums.
        rows, columns = (
            np.arange(layout.block_size[i]) < _extents(layout, i)[:, None] for i in (0, 1)
        )
        inside = tf.logical_and(rows[:, :, None], columns[:, None, :])
        return tf.where(inside, values, tf.zeros((), dtype))

    return initialize


class _OnDenseKernel(keras.constraints.Constraint):  # type: ignore[misc]
    def __init__(self, constraint: Any, layout: Layout) -> None:
        self._constraint = constraint
        self._layout = layout

    def __call__(self, blocks: Any) -> tf.Tensor:
        return _pack(self._layout, self._constraint(self._layout.unpack(blocks)))


def sparse_constraint(constraint: Any, layout: Layout) -> Any:
    """Any constraint but those of `BY_AXIS` sees the blocks."""
    return _OnDenseKernel(constraint, layout) if isinstance(constraint, BY_AXIS) else constraint
