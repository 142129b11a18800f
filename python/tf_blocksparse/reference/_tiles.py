"""A convolution's filters, of a layout or of channel groups, as batches of small dense matrices."""

import collections
import functools
import itertools
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import tensorflow as tf
from numpy.typing import NDArray

from tf_blocksparse.layouts._groups import Group, describes_groups, from_attribute
from tf_blocksparse.reference._blocks import clear_overhang, sides, unpack
from tf_blocksparse.reference._common import Size
from tf_blocksparse.reference._cost import Cost


class Tiles(NamedTuple):
    """Blocks or groups of one size. On an overhang, an id is one past the last real one."""

    inputs: NDArray[np.int32]  # [tiles, height]
    outputs: NDArray[np.int32]  # [tiles, width]
    weights: tf.Tensor  # [taps, tiles, height, width]


class Tiling(NamedTuple):
    inputs: int
    outputs: int
    batches: list[Tiles]  # at least one
    dense: Callable[[], tf.Tensor]  # builds `[taps, inputs, outputs]`

    def cost(self, taps: int) -> Cost:
        count = sum(len(tiles.inputs) for tiles in self.batches)
        copied = sum(tiles.inputs.size + tiles.outputs.size for tiles in self.batches)
        return Cost(self.inputs, self.outputs, count, copied, taps)

    def used(self) -> list[NDArray[np.bool_]]:
        """For the inputs and for the outputs: whether a tile has the channel."""
        ids = ([tiles[side].ravel() for tiles in self.batches] for side in (0, 1))
        pairs = zip((self.inputs, self.outputs), ids, strict=True)
        return [np.isin(np.arange(count), np.concatenate(each)) for count, each in pairs]


def tiling(layout: bytes, filters: tf.Tensor, taps: Size) -> Tiling:
    return (_of_groups if describes_groups(layout) else _of_blocks)(layout, filters, taps)


def _of_blocks(layout: bytes, filters: tf.Tensor, taps: Size) -> Tiling:
    rows, columns = sides(layout)
    inputs, outputs = (
        np.minimum(s.lines[:, None] * s.block + np.arange(s.block, dtype=np.int32), s.features)
        for s in (rows, columns)
    )
    blocks = tf.reshape(filters, [taps, len(rows.lines), rows.block, columns.block])
    tiles = Tiles(inputs, outputs, clear_overhang(blocks, rows, columns))
    dense = functools.partial(unpack, blocks, rows, columns, taps)
    return Tiling(rows.features, columns.features, [tiles], dense)


def _of_groups(layout: bytes, filters: tf.Tensor, taps: Size) -> Tiling:
    groups, shape = from_attribute(layout)
    # Neighbouring groups of one size are split off the filters together, and then joined by size.
    filled = [group for group in groups if all(map(len, group))]
    by_size = itertools.groupby(filled, lambda group: (len(group[0]), len(group[1])))
    runs = [(size, list(run)) for size, run in by_size] or [((1, 1), [])]
    counts = [len(run) * height * width for (height, width), run in runs]
    parts = tf.split(tf.reshape(filters, [taps, sum(counts)]), counts, axis=1)
    members: dict[tuple[int, int], list[Group]] = collections.defaultdict(list)
    weights = collections.defaultdict(list)
    for (size, run), part in zip(runs, parts, strict=True):
        members[size] += run
        weights[size].append(tf.reshape(part, [taps, len(run), *size]))
    batches = []
    for size, run in members.items():
        inputs, outputs = (
            np.array([group[side] for group in run], np.int32).reshape(-1, size[side])
            for side in (0, 1)
        )
        batches.append(Tiles(inputs, outputs, tf.concat(weights[size], 1)))
    return Tiling(*shape, batches, functools.partial(_add_up, batches, *shape, taps))


def _add_up(batches: list[Tiles], inputs: int, outputs: int, taps: Size) -> tf.Tensor:
    """Builds the dense kernel of channel groups, adding where they overlap.

    The weights' places are computed in the graph, since a constant would be as large as the
    weights.
    """
    cells, weights = [], []
    for tiles in batches:
        rows, columns = (tf.constant(ids, tf.int64) for ids in (tiles.inputs, tiles.outputs))
        cells.append(tf.reshape(rows[:, :, None] * outputs + columns[:, None, :], [-1]))
        weights.append(tf.reshape(tiles.weights, [taps, -1]))
    sums = tf.math.unsorted_segment_sum(
        tf.transpose(tf.concat(weights, 1)), tf.concat(cells, 0), inputs * outputs
    )
    return tf.reshape(tf.transpose(sums), [taps, inputs, outputs])
