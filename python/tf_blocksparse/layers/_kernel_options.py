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
    """For each weight, how many inputs feed its output (axis 0), or outputs its input feeds."""
    if isinstance(layout, ChannelGroups):
        channel = cells(layout._groups, 1 - axis)
        return np.bincount(channel)[channel].astype(np.float64)
    line = layout.coords[:, 1 - axis]
    return np.bincount(line, _extents(layout, axis))[line].reshape(-1, 1, 1).astype(np.float64)


def _draw(initializer: Any, packing: Packing, source: int, dtype: str) -> tf.Tensor:
    """The blocks' initial values. `source` is the layout's axis by which the data enters."""
    layout, shape = packing.layout, packing.shape
    if type(initializer).__call__ is initializers.VarianceScaling.__call__:
        return _draw_by_fans(initializer, packing, source, dtype)
    if isinstance(initializer, initializers.Orthogonal):
        values = packing.pack(initializer(packing.kernel_shape, dtype))
        return values * tf.cast(np.sqrt(layout.shape[source] / _fan(layout, source)), dtype)
    asked_shape = packing.kernel_shape if _describes_dense_kernel(initializer, packing) else shape
    values = tf.cast(initializer(asked_shape, dtype=dtype), dtype)
    # A function may ignore the shape, and give the matrix that it gave `Dense`.
    if values.shape == packing.kernel_shape and packing.kernel_shape != shape:
        return packing.pack(values)
    return values


def _draw_by_fans(initializer: Any, packing: Packing, source: int, dtype: str) -> tf.Tensor:
    """What a `VarianceScaling` initialiser gives if each weight has fans of its own."""
    layout, shape = packing.layout, packing.shape
    fan_in, fan_out = _fan(layout, source), _fan(layout, 1 - source)
    fans = {"fan_in": fan_in, "fan_out": fan_out, "fan_avg": (fan_in + fan_out) / 2}
    # Keras takes a vector's length as its fan, so these values have the variance of a fan of 1.
    size = math.prod(shape)
    unit = initializers.VarianceScaling(
        initializer.scale * size, "fan_in", initializer.distribution, initializer.seed
    )
    values = tf.reshape(unit((size,), dtype), shape)
    return values * tf.cast((fans[initializer.mode] * math.prod(packing.taps)) ** -0.5, dtype)


def _describes_dense_kernel(initializer: Any, packing: Packing) -> bool:
    """Whether it is the identity, or an array that broadcasts to the dense kernel."""
    if not isinstance(initializer, initializers.Constant):
        return isinstance(initializer, initializers.Identity)
    given = np.shape(initializer.value)
    if not 0 < len(given) <= len(packing.kernel_shape) or given == packing.shape:
        return False
    last_sizes = zip(reversed(given), reversed(packing.kernel_shape), strict=False)
    return all(size in (1, wanted) for size, wanted in last_sizes)


def sparse_initializer(
    initializer: Any, packing: Packing, transposed: bool
) -> Callable[..., tf.Tensor]:
    """`initializer` for the blocks, scaled by each weight's real fans."""
    layout = packing.layout

    def initialize(shape: tuple[int, ...], dtype: str) -> tf.Tensor:
        if not math.prod(shape):
            return tf.zeros(shape, dtype)
        source = 1 if transposed else 0
        values = _draw(initializer or initializers.GlorotUniform(), packing, source, dtype)
        if isinstance(layout, ChannelGroups):
            return values
        # The part of a block that overhangs the matrix starts at zero. It gets no gradient, so it
        # stays zero and adds nothing to a regulariser's sum.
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
