"""Boolean tables, kept as the tiles of core/mask.h so that a regular pattern stays small."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from tf_blocksparse.layouts._encoding import deflate, inflate
from tf_blocksparse.reference._mask import EMPTY_TILE, FULL_TILE, TILE

_STRIP_CELLS = 1 << 22
_TILE_BYTES = 4 * TILE


def strips(rows: int, columns: int) -> list[slice]:
    """Runs of rows, in whole tiles, that are small enough to hold densely."""
    height = max(_STRIP_CELLS // max(columns, 1) // TILE, 1) * TILE
    return [slice(first, min(first + height, rows)) for first in range(0, rows, height)]


class Bitmap(NamedTuple):
    rows: int
    columns: int
    codes: bytes  # an int32 for each tile: empty, full, or an index into `tiles`
    tiles: bytes  # the distinct partial ones, in order of first use

    @classmethod
    def of(cls, rows: int, columns: int, read: Callable[[slice], NDArray[np.bool_]]) -> Bitmap:
        """`read` gives some of the table's rows."""
        codes = []
        distinct: dict[bytes, int] = {}
        for strip in strips(rows, columns):
            cells = read(strip)
            cells = np.ascontiguousarray(np.pad(cells, [(0, -n % TILE) for n in cells.shape]))
            words = np.packbits(cells, axis=1, bitorder="little").view("<i4")
            tiles = words.reshape(-1, TILE, words.shape[1]).swapaxes(1, 2).reshape(-1, TILE)
            full = (tiles == -1).all(1)
            partial = tiles.any(1) & ~full
            code = np.where(full, FULL_TILE, EMPTY_TILE).astype("<i4")
            code[partial] = [
                distinct.setdefault(t.tobytes(), len(distinct)) for t in tiles[partial]
            ]
            codes.append(code.tobytes())
        return cls(rows, columns, b"".join(codes), b"".join(distinct))

    def to_text(self) -> str:
        return deflate(self.codes + self.tiles)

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
                return cls(rows, columns, data[:size], data[size:])
        raise ValueError(f"Mask: the config's pattern does not fit its {rows} by {columns} cells")


class Pool:
    """The words of all of a mask's bitmaps. Each bitmap and each tile is there once."""

    def __init__(self) -> None:
        self._data = bytearray()
        self._places: dict[bytes, int] = {}

    def add(self, bitmap: Bitmap, block_size: int) -> int:
        tiles = [
            bitmap.tiles[n : n + _TILE_BYTES] for n in range(0, len(bitmap.tiles), _TILE_BYTES)
        ]
        # The two negative codes index the end of this table.
        places = np.array([*map(self._place, tiles), FULL_TILE, EMPTY_TILE], "<i4")
        lengths = np.array([bitmap.rows * block_size, bitmap.columns * block_size], "<i4")
        return self._place(lengths.tobytes() + places[np.frombuffer(bitmap.codes, "<i4")].tobytes())

    def words(self) -> NDArray[np.int32]:
        return np.frombuffer(self._data, "<i4")

    def _place(self, words: bytes) -> int:
        if words not in self._places:
            self._places[words] = len(self._data) // 4
            self._data += words
        return self._places[words]
