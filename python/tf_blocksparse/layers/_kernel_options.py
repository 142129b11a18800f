"""Keras's initialisers, regularisers and constraints, which assume a dense kernel, on blocks."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import numpy as np
import tensorflow as tf
from keras import constraints, initializers, regularizers
from numpy.typing import NDArray

from tf_blocksparse.layers._blocks import Blocks
from tf_blocksparse.layers._packing import Layout, Packing
from tf_blocksparse.layouts import BlockLayout, ChannelGroups
from tf_blocksparse.layouts._groups import cells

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


def _draw(initializer: Any, packing: Packing, source: int, dtype: str) -> tf.Tensor:
    """`source` is the layout's axis by which the data enters."""
    layout, shape = packing.layout, packing.shape
    if type(initializer).__call__ is initializers.VarianceScaling.__call__:
        fan_in, fan_out = _fan(layout, source), _fan(layout, 1 - source)
        fans = {"fan_in": fan_in, "fan_out": fan_out, "fan_avg": (fan_in + fan_out) / 2}
        # Keras takes a vector's length as its fan, so these values have the variance of a fan of 1.
        size = math.prod(shape)
        unit = initializers.VarianceScaling(
            initializer.scale * size, "fan_in", initializer.distribution, initializer.seed
        )
        values = tf.reshape(unit((size,), dtype), shape)
        return values * tf.cast((fans[initializer.mode] * math.prod(packing.taps)) ** -0.5, dtype)
    if isinstance(initializer, initializers.Orthogonal):
        values = packing.pack(initializer(packing.kernel_shape, dtype))
        return values * tf.cast(np.sqrt(layout.shape[source] / _fan(layout, source)), dtype)
    is_dense = isinstance(initializer, initializers.Identity)
    if isinstance(initializer, initializers.Constant):
        given = np.shape(initializer.value)
        is_dense = 0 < len(given) <= len(packing.kernel_shape) and given != shape
        is_dense &= all(
            size in (1, wanted)
            for size, wanted in zip(given[::-1], packing.kernel_shape[::-1], strict=False)
        )
    values = tf.cast(initializer(packing.kernel_shape if is_dense else shape, dtype=dtype), dtype)
    # A function may ignore the shape, and give the matrix that it gave `Dense`.
    return packing.pack(values) if values.shape == packing.kernel_shape != shape else values


def sparse_initializer(
    initializer: Any, packing: Packing, transposed: bool
) -> Callable[..., tf.Tensor]:
    """`initializer` for the blocks, scaled by each weight's real fans."""
    layout = packing.layout

    def initialize(shape: tuple[int, ...], dtype: str) -> tf.Tensor:
        if not math.prod(shape):
            return tf.zeros(shape, dtype)
        values = _draw(initializer or initializers.GlorotUniform(), packing, int(transposed), dtype)
        if isinstance(layout, ChannelGroups):
            return values
        # The overhang starts at zero and so stays there, out of regularisers' sums.
        rows, columns = (
            np.arange(layout.block_size[i]) < _extents(layout, i)[:, None] for i in (0, 1)
        )
        inside = tf.logical_and(rows[:, :, None], columns[:, None, :])
        return tf.where(inside, values, tf.zeros((), dtype))

    return initialize


def sparse_constraint(constraint: Any, blocks: Blocks) -> Any:
    """Any constraint but those of `BY_AXIS` sees the blocks."""
    if isinstance(constraint, BY_AXIS):
        return lambda values: blocks.packing.pack(constraint(blocks.packing.unpack(values)))
    return constraint


def sparse_regularizer(regularizer: Any, blocks: Blocks) -> Any:
    if isinstance(regularizer, regularizers.OrthogonalRegularizer):
        return lambda values: regularizer(blocks.packing.unpack(values))
    return regularizer
