"""Moves features and weights to and from the blocks of a layout."""

from typing import NamedTuple

import numpy as np
import tensorflow as tf
from numpy.typing import NDArray

from tf_blocksparse.reference._common import Size


class Side(NamedTuple):
    """The input or the output features of a layout."""

    features: int
    block: int
    lines: NDArray[np.int32]  # the block row, or block column, of each block

    @property
    def num_lines(self) -> int:
        return -(-self.features // self.block)

    def spread(self, rows: tf.Tensor) -> tf.Tensor:
        """`[rows, features]` to what each block sees of it: `[blocks, rows, block]`."""
        padded = tf.pad(rows, [[0, 0], [0, self.num_lines * self.block - self.features]])
        split = tf.reshape(padded, [tf.shape(rows, tf.int64)[0], self.num_lines, self.block])
        return tf.gather(tf.transpose(split, [1, 0, 2]), self.lines)

    def collect(self, parts: tf.Tensor) -> tf.Tensor:
        """Sums `[blocks, rows, block]` to `[rows, features]`."""
        sums = tf.math.unsorted_segment_sum(parts, self.lines, self.num_lines)
        shape = [tf.shape(parts, tf.int64)[1], self.num_lines * self.block]
        return tf.reshape(tf.transpose(sums, [1, 0, 2]), shape)[:, : self.features]

    def used(self) -> NDArray[np.bool_]:
        """`[features]`: whether a block has it."""
        return np.isin(np.arange(self.features) // self.block, self.lines)

    def inside(self) -> NDArray[np.bool_]:
        """`[blocks, block]`: false where a block overhangs the matrix."""
        return np.less(np.arange(self.block), (self.features - self.lines * self.block)[:, None])


def sides(layout: bytes) -> tuple[Side, Side]:
    """The input side and the output side of a layout, from the attribute of core/layout_plan.h."""
    words = np.frombuffer(layout, "<i4")
    inputs, outputs, height, width, count = words[2:7].tolist()
    edges = -(-inputs // height) + 1
    starts, columns, places = np.split(words[7:], [edges, edges + count])
    rows = np.repeat(np.arange(edges - 1, dtype=np.int32), np.diff(starts))
    order = np.argsort(places) if len(places) else slice(None)
    return Side(inputs, height, rows[order]), Side(outputs, width, columns[order])


def clear_overhang(blocks: tf.Tensor, inputs: Side, outputs: Side) -> tf.Tensor:
    """Zeroes the parts of blocks that lie outside the matrix, which may hold anything."""
    if inputs.features % inputs.block == 0 and outputs.features % outputs.block == 0:
        return blocks
    inside = tf.logical_and(inputs.inside()[:, :, None], outputs.inside()[:, None, :])
    return tf.where(inside, blocks, tf.zeros([], blocks.dtype))


def clear_unused(x: tf.Tensor, used: NDArray[np.bool_]) -> tf.Tensor:
    """Zeroes the features that no block has. A dense kernel's zeros would pass on a NaN in them."""
    return x if used.all() else tf.where(used, x, tf.zeros([], x.dtype))


def unpack(blocks: tf.Tensor, inputs: Side, outputs: Side, taps: Size = 1) -> tf.Tensor:
    """`[taps, blocks, height, width]` to `[taps, inputs, outputs]`.

    Unlike `BlockLayout.unpack`, it puts no table of the whole grid into the graph.
    """
    rows, columns = inputs.num_lines, outputs.num_lines
    # Each row of each block goes straight to its place, so the matrix is never transposed.
    lines = tf.constant(inputs.lines, tf.int64)[:, None] * inputs.block + np.arange(inputs.block)
    places = tf.reshape(lines * columns + tf.constant(outputs.lines, tf.int64)[:, None], [1, -1])
    count = rows * inputs.block * columns
    places += tf.range(taps, dtype=tf.int64)[:, None] * count
    shape = tf.cast(tf.stack([taps * count, outputs.block]), tf.int64)
    flat = tf.scatter_nd(
        tf.reshape(places, [-1, 1]), tf.reshape(blocks, [-1, outputs.block]), shape
    )
    padded = tf.reshape(flat, [taps, rows * inputs.block, columns * outputs.block])
    return padded[:, : inputs.features, : outputs.features]


def pack(dense: tf.Tensor, inputs: Side, outputs: Side) -> tf.Tensor:
    """`[inputs, outputs]` to `[blocks, height, width]`."""
    rows, columns = inputs.num_lines, outputs.num_lines
    padded = tf.pad(dense, [[0, -side.features % side.block] for side in (inputs, outputs)])
    grid = tf.transpose(tf.reshape(padded, [rows, inputs.block, columns, -1]), [0, 2, 1, 3])
    cells = inputs.lines.astype(np.int64) * columns + outputs.lines
    return tf.gather(tf.reshape(grid, [rows * columns, inputs.block, outputs.block]), cells)
