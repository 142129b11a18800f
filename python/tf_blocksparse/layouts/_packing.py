"""Moves values between a dense matrix and its blocks, in stock TensorFlow ops.

Leading axes are folded into one: TensorFlow's slices and pads take a limited rank, and a gather
on axis 0 would give an `IndexedSlices` gradient.
"""

from __future__ import annotations

from typing import Any

import numpy as np
import tensorflow as tf

from tf_blocksparse.layouts._geometry import Cells, Grid


def fold(label: str, value: Any, tail: tuple[int, ...]) -> tuple[tf.Tensor, tf.Tensor]:
    """Returns `value` as `[count, *tail]`, and the leading shape that was folded."""
    rank = len(tail)
    shape = value.shape
    message = f"{label} must have shape [..., {', '.join(map(str, tail))}]"
    if not shape[-rank:].is_compatible_with(tail):
        raise ValueError(f"{message}, got {shape.as_list()}")
    sizes = tf.shape(value, tf.int64)
    if not shape[-rank:].is_fully_defined():
        tf.debugging.assert_equal(sizes[-rank:], tf.constant(tail, tf.int64), message)
    return tf.reshape(value, [tf.reduce_prod(sizes[:-rank]), *tail]), sizes[:-rank]


def unfold(
    value: tf.Tensor, leading: tf.Tensor, known: tf.TensorShape, tail: tuple[int, ...]
) -> tf.Tensor:
    """Undoes `fold`. `known` is the static form of the `leading` shape."""
    result = tf.reshape(value, tf.concat([leading, tf.constant(tail, tf.int64)], 0))
    result.set_shape(known.concatenate(tail))
    return result


def pack(grid: Grid, cells: Cells, dense: Any) -> tf.Tensor:
    dense = tf.convert_to_tensor(dense)
    x, leading = fold("BlockLayout.pack: dense", dense, grid.shape)
    count, (height, width) = tf.shape(x, tf.int64)[0], grid.block_size
    if grid.padded_shape != grid.shape:
        x = tf.pad(x, [(0, 0), (0, -grid.shape[0] % height), (0, -grid.shape[1] % width)])
    x = tf.reshape(x, [count, grid.rows, height, grid.columns, width])
    x = tf.reshape(tf.transpose(x, [0, 1, 3, 2, 4]), [count, grid.size, height, width])
    x = tf.gather(x, cells, axis=1)
    return unfold(x, leading, dense.shape[:-2], (len(cells), height, width))


def unpack(grid: Grid, cells: Cells, blocks: Any) -> tf.Tensor:
    blocks = tf.convert_to_tensor(blocks)
    x, leading = fold("BlockLayout.unpack: blocks", blocks, (len(cells), *grid.block_size))
    count = tf.shape(x, tf.int64)[0]
    sources = np.full(grid.size, len(cells), np.int32)  # an absent block reads one of zeros
    sources[cells] = np.arange(len(cells))
    x = tf.gather(tf.pad(x, [(0, 0), (0, 1), (0, 0), (0, 0)]), sources, axis=1)
    x = tf.reshape(x, [count, grid.rows, grid.columns, *grid.block_size])
    x = tf.reshape(tf.transpose(x, [0, 1, 3, 2, 4]), [count, *grid.padded_shape])
    return unfold(x[:, : grid.shape[0], : grid.shape[1]], leading, blocks.shape[:-3], grid.shape)
