"""A layout or channel groups as batches of dense matrices, so that no dense filter is formed."""

import collections
from typing import NamedTuple

import numpy as np
import tensorflow as tf
from numpy.typing import NDArray

from tf_blocksparse.layouts._groups import describes_groups, from_attribute
from tf_blocksparse.reference._blocks import sides


class Tiles(NamedTuple):
    """Blocks or groups of one size. On an overhang, an id is one past the last real one."""

    inputs: NDArray[np.int32]  # [tiles, height]
    outputs: NDArray[np.int32]  # [tiles, width]
    weights: tf.Tensor  # [tiles, height, width], into the flat weights of a tap

    def transposed(self) -> "Tiles":
        return Tiles(self.outputs, self.inputs, tf.transpose(self.weights, [0, 2, 1]))


class Tiling(NamedTuple):
    inputs: int
    outputs: int
    weights: int  # of one tap
    batches: list[Tiles]  # at least one

    def transposed(self) -> "Tiling":
        batches = [tiles.transposed() for tiles in self.batches]
        return Tiling(self.outputs, self.inputs, self.weights, batches)


def tiling(layout: bytes) -> Tiling:
    return _of_groups(layout) if describes_groups(layout) else _of_blocks(layout)


def _runs(starts: NDArray[np.int64], height: int, width: int) -> tf.Tensor:
    """Computed in the graph, where a constant would be as large as the weights."""
    offsets = tf.reshape(tf.range(height * width, dtype=tf.int64), [height, width])
    return tf.constant(starts, tf.int64)[:, None, None] + offsets


def _of_blocks(layout: bytes) -> Tiling:
    rows, columns = sides(layout)
    inputs, outputs = (
        np.minimum(s.lines[:, None] * s.block + np.arange(s.block, dtype=np.int32), s.features)
        for s in (rows, columns)
    )
    count, size = len(rows.lines), rows.block * columns.block
    inside = tf.logical_and(rows.inside()[:, :, None], columns.inside()[:, None, :])
    runs = _runs(np.arange(count, dtype=np.int64) * size, rows.block, columns.block)
    weights = tf.where(inside, runs, tf.constant(count * size, tf.int64))
    return Tiling(rows.features, columns.features, count * size, [Tiles(inputs, outputs, weights)])


def _of_groups(layout: bytes) -> Tiling:
    groups, shape = from_attribute(layout)
    by_size, start = collections.defaultdict(list), 0
    for inputs, outputs in groups:
        if len(inputs) and len(outputs):
            by_size[len(inputs), len(outputs)].append((inputs, outputs, start))
            start += len(inputs) * len(outputs)
    batches = []
    for (height, width), members in (by_size or {(1, 1): []}).items():
        rows = np.array([member[0] for member in members], np.int32).reshape(-1, height)
        columns = np.array([member[1] for member in members], np.int32).reshape(-1, width)
        starts = np.array([member[2] for member in members], np.int64)
        batches.append(Tiles(rows, columns, _runs(starts, height, width)))
    return Tiling(*shape, start, batches)
