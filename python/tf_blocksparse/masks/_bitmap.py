"""Boolean tables, stored as the nested bitmaps of core/mask.h so that a regular pattern is small.

A tile is 32 by 32 cells, and a region is 32 by 32 tiles. Each has a code, which says that it is
empty, that it is full, or which of the distinct partly filled ones it is.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from tf_blocksparse.layouts._encoding import deflate, inflate
from tf_blocksparse.reference._mask import EMPTY_TILE, FULL_TILE, TILE

_CHUNK_CELLS = 1 << 22
_TILE_BYTES, _REGION_BYTES = 4 * TILE, 4 * TILE * TILE


def row_chunks(rows: int, columns: int) -> list[slice]:
    """Runs of rows, in whole tiles, that are small enough to hold densely."""
    height = max(_CHUNK_CELLS // max(columns, 1) // TILE, 1) * TILE
    return [slice(first, min(first + height, rows)) for first in range(0, rows, height)]


def _codes(
    words: NDArray[np.int32], empty: int, full: int, distinct: dict[bytes, int]
) -> NDArray[np.int32]:
    """The code of each row of `words`, which is a tile or a region.

    A row that is all `empty` or all `full` gets that code. Any other gets its index in `distinct`,
    to which it is added if it is new.
    """
    is_full = (words == full).all(1)
    partial = (words != empty).any(1) & ~is_full
    codes = np.where(is_full, FULL_TILE, EMPTY_TILE).astype("<i4")
    codes[partial] = [distinct.setdefault(row.tobytes(), len(distinct)) for row in words[partial]]
    return codes


class Bitmap(NamedTuple):
    rows: int
    columns: int
    codes: bytes  # an int32 for each region: empty, full, or an index into `regions`
    regions: bytes  # the distinct partial ones: such a code for each tile, into `tiles`
    tiles: bytes  # the distinct partial ones, in order of first use

    @classmethod
    def of(cls, rows: int, columns: int, read: Callable[[slice], NDArray[np.bool_]]) -> Bitmap:
        """Builds the bitmap a chunk at a time. `read` gives a slice of the table's rows."""
        codes = []
        distinct: dict[bytes, int] = {}
        for chunk in row_chunks(rows, columns):
            cells = read(chunk)
            cells = np.ascontiguousarray(np.pad(cells, [(0, -n % TILE) for n in cells.shape]))
            words = np.packbits(cells, axis=1, bitorder="little").view("<i4")
            tiles = words.reshape(-1, TILE, words.shape[1]).swapaxes(1, 2).reshape(-1, TILE)
            codes.append(_codes(tiles, 0, -1, distinct))
        return cls._nest(rows, columns, np.concatenate(codes), b"".join(distinct))

    @classmethod
    def _nest(cls, rows: int, columns: int, by_tile: NDArray[np.int32], tiles: bytes) -> Bitmap:
        """Groups the codes of all tiles into regions."""
        by_tile = by_tile.reshape(-1, -(-columns // TILE))
        codes = []
        distinct: dict[bytes, int] = {}
        for first in range(0, len(by_tile), TILE):
            chunk = by_tile[first : first + TILE]
            chunk = np.pad(chunk, [(0, -n % TILE) for n in chunk.shape], constant_values=EMPTY_TILE)
            regions = chunk.reshape(TILE, -1, TILE).swapaxes(0, 1).reshape(-1, TILE * TILE)
            codes.append(_codes(regions, EMPTY_TILE, FULL_TILE, distinct).tobytes())
        return cls(rows, columns, b"".join(codes), b"".join(distinct), tiles)

    def to_text(self) -> str:
        """The form that configs hold: a code for each tile, row by row, and then the tiles."""
        down, across = -(-self.rows // TILE), -(-self.columns // TILE)
        # A full and an empty region go last, where their negative codes index them.
        uniform = np.repeat(np.array([FULL_TILE, EMPTY_TILE], "<i4"), TILE * TILE).tobytes()
        regions = np.frombuffer(self.regions + uniform, "<i4").reshape(-1, TILE, TILE)
        codes = np.frombuffer(self.codes, "<i4").reshape(-(-down // TILE), -1)
        by_tile = regions[codes].swapaxes(1, 2).reshape(len(codes) * TILE, -1)
        return deflate(by_tile[:down, :across].tobytes() + self.tiles)

    @classmethod
    def from_text(cls, rows: int, columns: int, text: Any) -> Bitmap:
        size = 4 * -(-rows // TILE) * -(-columns // TILE)
        try:
            data = inflate(text, size + size // 4 * _TILE_BYTES)
        except (TypeError, ValueError) as error:
            raise ValueError(f"Mask: the config's pattern is damaged: {error}") from None
        count, rest = divmod(len(data) - size, _TILE_BYTES)
        if count >= 0 and rest == 0:
            codes = np.frombuffer(data[:size], "<i4")
            if codes.min() >= FULL_TILE and codes.max() < count:
                return cls._nest(rows, columns, codes, data[size:])
        raise ValueError(f"Mask: the config's pattern does not fit its {rows} by {columns} cells")


class Pool:
    """The words of all of a mask's bitmaps. Each bitmap, region and tile is there once."""

    def __init__(self) -> None:
        self._data = bytearray()
        self._places: dict[bytes, int] = {}

    def add(self, bitmap: Bitmap, block_size: int) -> int:
        """Adds a bitmap, and returns the index of its first word."""
        regions = self._relocate(bitmap.regions, bitmap.tiles, _TILE_BYTES)
        lengths = np.array([bitmap.rows * block_size, bitmap.columns * block_size], "<i4")
        return self._place(lengths.tobytes() + self._relocate(bitmap.codes, regions, _REGION_BYTES))

    def words(self) -> NDArray[np.int32]:
        return np.frombuffer(self._data, "<i4")

    def _relocate(self, codes: bytes, items: bytes, size: int) -> bytes:
        """Adds the items, and gives the codes with their places instead of their indices."""
        places = [self._place(items[n : n + size]) for n in range(0, len(items), size)]
        # The two negative codes index the end of this table.
        table = np.array([*places, FULL_TILE, EMPTY_TILE], "<i4")
        return table.take(np.frombuffer(codes, "<i4")).tobytes()

    def _place(self, words: bytes) -> int:
        if words not in self._places:
            self._places[words] = len(self._data) // 4
            self._data += words
        return self._places[words]
