"""Packed weights, as core/weights.h lays them out.

The matrix is cut into tiles of 16 inputs by 16 outputs, and only the tiles that hold weights are
kept. The tiles of the same 16 outputs form a panel, and they are stored panel by panel.
"""

from __future__ import annotations

import math
from functools import cached_property
from typing import Any

import numpy as np
import tensorflow as tf
from numpy.typing import NDArray

from tf_blocksparse._cache import BoundedCache
from tf_blocksparse.layouts import _encoding
from tf_blocksparse.layouts._geometry import Grid, Pair
from tf_blocksparse.layouts.block_layout import BlockLayout

TILE = 16
INT8_LIMIT = 127
_ZERO_POINT = 128  # an int8 weight is stored as an unsigned byte, with this added


class Tiling:
    """The tiles that cover a layout's blocks. Values may have leading axes, such as of groups."""

    def __init__(self, shape: Pair, keys: NDArray[np.int64]) -> None:
        """Each tile has the key `panel * grid.rows + row`. `keys` lists them in ascending order."""
        self.grid = Grid.of(shape, TILE)
        self.count = len(keys)
        # A dense matrix has no list, and in a graph is one block.
        self._keys = None if self.count == self.grid.size else keys

    @classmethod
    def of(cls, layout: BlockLayout) -> Tiling:
        keys = _pieces(layout)[0]
        return cls(layout.shape, np.unique(keys[keys >= 0]))

    @property
    def keys(self) -> NDArray[np.int64]:
        return np.arange(self.count) if self._keys is None else self._keys

    @property
    def panels(self) -> NDArray[np.int64]:
        """The panel of each tile."""
        return self.keys // max(self.grid.rows, 1)

    def _cells(self) -> NDArray[np.int64]:
        """Each tile's row-major position in the grid, which is how a `BlockLayout` names blocks."""
        return self.keys % max(self.grid.rows, 1) * self.grid.columns + self.panels

    @cached_property
    def index(self) -> BlockLayout:
        """The layout that tells the packed ops which tiles there are."""
        if self._keys is None and self.count:
            return BlockLayout([[1]], self.grid.padded_shape, self.grid.shape)
        return BlockLayout._of(self.grid, np.sort(self._cells()))

    def as_layout(self) -> BlockLayout:
        """A layout whose blocks are these tiles in their order, for the ops on unpacked blocks."""
        cells = self._cells()
        places = np.argsort(cells)
        return BlockLayout._of(self.grid, cells[places])._stored_at(places)

    def pack(self, layout: BlockLayout, blocks: NDArray[Any]) -> NDArray[Any]:
        """Rearranges the blocks of `layout`, which this tiling covers, into tiles."""
        keys, (height, width), rows, columns = _pieces(layout)
        count, down, across = keys.shape
        pieces = blocks.reshape(count, down, height, across, width).swapaxes(2, 3)
        tiles = np.zeros((self.count, TILE // height, TILE // width, height, width), blocks.dtype)
        inside = keys >= 0
        at = np.searchsorted(self.keys, keys[inside]), rows[inside], columns[inside]
        tiles[at] = pieces[inside]
        tiles = tiles.swapaxes(2, 3).reshape(-1, TILE, TILE)
        # A block may hold anything where it overhangs the matrix, but a tile must hold zeros.
        inputs, outputs = self.grid.shape
        tile_rows = self.keys % max(self.grid.rows, 1)
        tiles[tile_rows == inputs // TILE, inputs % TILE :] = 0
        tiles[self.panels == outputs // TILE, :, outputs % TILE :] = 0
        return tiles

    def quantize(self, tiles: NDArray[Any]) -> tuple[NDArray[np.int8], NDArray[np.float32]]:
        """The int8 tiles, and a scale for each output."""
        *leading, count, _, _ = tiles.shape
        starts = np.searchsorted(self.panels, np.arange(self.grid.columns + 1))
        codes = np.empty((*leading, count, 4, TILE, 4), np.uint8)
        scales = np.zeros((*leading, self.grid.columns, TILE), np.float32)
        # A panel at a time, so that there is never a float32 copy of all the weights.
        for panel in np.flatnonzero(np.diff(starts)):
            span = slice(starts[panel], starts[panel + 1])
            values = tiles[..., span, :, :].astype(np.float32)
            peaks = np.abs(values).max((-3, -2))
            if not np.isfinite(peaks).all():
                output = TILE * panel + np.argwhere(~np.isfinite(peaks))[0, -1]
                raise ValueError(
                    f"int8 needs finite weights, got NaN or an infinity in output {output}"
                )
            scales[..., panel, :] = scale = peaks / np.float32(INT8_LIMIT)
            values /= np.where(scale > 0, scale, np.float32(1))[..., None, None, :]
            values = np.rint(values).clip(-INT8_LIMIT, INT8_LIMIT).reshape(*leading, -1, 4, 4, TILE)
            # An int8 tile is [j, output, b], for input j + 4 b.
            codes[..., span, :, :, :] = np.moveaxis(values, -3, -1) + _ZERO_POINT
        outputs = scales.reshape(*leading, self.grid.padded_shape[1])[..., : self.grid.shape[1]]
        return codes.view(np.int8).reshape(tiles.shape), outputs

    def dequantize(self, codes: Any, scales: Any) -> tf.Tensor:
        """The float32 tiles that int8 tiles and their scales stand for."""
        # The tensor is int8, but its bytes are unsigned: those from 128 on read as negative.
        signed = tf.cast(codes, tf.float32)
        values = signed + tf.where(signed < 0, float(_ZERO_POINT), float(-_ZERO_POINT))
        quads = tf.reshape(values, [-1, 4, TILE, 4])
        tiles = tf.reshape(tf.transpose(quads, [0, 3, 1, 2]), codes.shape)
        leading = scales.shape[:-1]
        padded = tf.pad(scales, [(0, 0)] * len(leading) + [(0, -self.grid.shape[1] % TILE)])
        by_panel = tf.reshape(padded, [*leading, self.grid.columns, 1, TILE])
        return tiles * tf.gather(by_panel, self.panels.astype(np.int32), axis=len(leading))

    def unpack(self, tiles: Any) -> tf.Tensor:
        """Float tiles to `[..., inputs, outputs]`."""
        cells = self._cells()
        places = np.argsort(cells).astype(np.int32)
        # Once gathered from directly, a variable is copied on every read.
        ordered = tf.gather(tf.convert_to_tensor(tiles), places, axis=len(tiles.shape) - 3)
        return BlockLayout._of(self.grid, cells[places]).unpack(ordered)


def tile_matrix(matrix: NDArray[Any], like: Tiling | None = None) -> tuple[Tiling, NDArray[Any]]:
    """Cuts `[..., inputs, outputs]` into the tiles of `like`, or else into its non-zero tiles."""
    *leading, inputs, outputs = matrix.shape
    grid = Grid.of((inputs, outputs), TILE)
    if grid.padded_shape != grid.shape:
        padded = np.zeros((*leading, *grid.padded_shape), matrix.dtype)
        padded[..., :inputs, :outputs] = matrix
        matrix = padded
    split = matrix.reshape(math.prod(leading), grid.rows, TILE, grid.columns, TILE)
    if like is None:
        kept = (split != 0).any((0, 2)).any(-1).T
    else:
        kept = np.isin(np.arange(grid.size), like.keys).reshape(grid.columns, grid.rows)
    tiles = split.transpose(0, 3, 1, 2, 4)[:, kept]
    tiling = Tiling((inputs, outputs), np.flatnonzero(kept))
    return tiling, tiles.reshape(*leading, tiling.count, TILE, TILE)


def _pieces(layout: BlockLayout) -> tuple[NDArray[np.int64], Pair, Any, Any]:
    """Cuts the blocks into equal pieces that each lie within one tile.

    Returns the key of each piece's tile, which is negative outside the matrix; the size of a piece;
    and each piece's row and column among the pieces of its tile. The arrays are `[blocks, down,
    across]`.
    """
    size = math.gcd(layout.block_size[0], TILE), math.gcd(layout.block_size[1], TILE)
    firsts = [
        layout.coords[:, axis, None] * side + np.arange(0, side, size[axis])
        for axis, side in enumerate(layout.block_size)
    ]
    rows, columns = np.broadcast_arrays(firsts[0][:, :, None], firsts[1][:, None, :])
    tiles_down = -(-layout.shape[0] // TILE)
    keys = (columns // TILE) * tiles_down + rows // TILE
    keys[(rows >= layout.shape[0]) | (columns >= layout.shape[1])] = -1
    return keys, size, rows % TILE // size[0], columns % TILE // size[1]


def _of_attribute(index: bytes) -> Tiling:
    return Tiling.of(BlockLayout._of(*_encoding.from_attribute(index)))


# For the plain form and the gradient, which have only the op's attribute.
tiling_of = BoundedCache(_of_attribute, lambda index, _: 4 * len(index))
