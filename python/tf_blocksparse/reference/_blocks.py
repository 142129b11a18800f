"""Moves features to and from the blocks of a layout, without ever forming the dense matrix."""

from typing import NamedTuple

import numpy as np
import tensorflow as tf
from numpy.typing import NDArray


class Side(NamedTuple):
    """The input or the output features of a layout."""

    features: int
    block: int
    lines: NDArray[np.int32]  # the block row, or block column, of each block

    @property
    def num_lines(self) -> int:
        return -(-self.features // self.block)

    def spread(self, rows: tf.Tensor) -> tf.Tensor:
        """`[..., features]` to what each block sees of it: `[blocks, rows, block]`."""
        count = tf.reduce_prod(tf.shape(rows, tf.int64)[:-1])
        overhang = self.num_lines * self.block - self.features
        padded = tf.pad(tf.reshape(rows, [count, self.features]), [[0, 0], [0, overhang]])
        split = tf.reshape(padded, [count, self.num_lines, self.block])
        return tf.gather(tf.transpose(split, [1, 0, 2]), self.lines)

    def collect(self, parts: tf.Tensor) -> tf.Tensor:
        """Sums `[blocks, rows, block]` to `[rows, features]`."""
        sums = tf.math.unsorted_segment_sum(parts, self.lines, self.num_lines)
        shape = [tf.shape(parts, tf.int64)[1], self.num_lines * self.block]
        return tf.reshape(tf.transpose(sums, [1, 0, 2]), shape)[:, : self.features]

    def inside(self) -> NDArray[np.bool_]:
        """`[blocks, block]`: false where a block overhangs the matrix."""
        return np.less(np.arange(self.block), (self.features - self.lines * self.block)[:, None])


def sides(layout: bytes) -> tuple[Side, Side]:
    """Reads the attribute that core/layout_plan.h describes."""
    words = np.frombuffer(layout, "<i4")
    inputs, outputs, height, width, count = words[2:7].tolist()
    edges = -(-inputs // height) + 1
    starts, columns, places = np.split(words[7:], [edges, edges + count])
    rows = np.repeat(np.arange(edges - 1, dtype=np.int32), np.diff(starts))
    order = np.argsort(places) if len(places) else slice(None)
    return Side(inputs, height, rows[order]), Side(outputs, width, columns[order])


def clear_overhang(blocks: tf.Tensor, inputs: Side, outputs: Side) -> tf.Tensor:
    if inputs.features % inputs.block == 0 and outputs.features % outputs.block == 0:
        return blocks
    inside = tf.logical_and(inputs.inside()[:, :, None], outputs.inside()[:, None, :])
    return tf.where(inside, blocks, tf.zeros([], blocks.dtype))
