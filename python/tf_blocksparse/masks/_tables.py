"""The masks that are tables, and so hold up to some length."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tf_blocksparse.layouts._geometry import integer
from tf_blocksparse.layouts._scipy import is_sparse
from tf_blocksparse.layouts.block_layout import _mask_entries
from tf_blocksparse.masks._bitmap import Bitmap, Pool
from tf_blocksparse.masks.mask import MAX_SIZE, Mask, Postfix
from tf_blocksparse.reference._mask import Kind, Node

# These bound the memory that building a table takes: it holds 32 whole rows at a time, and a word
# for each tile of 1024 cells.
_MAX_SIDE, _MAX_CELLS = 1 << 22, 1 << 36


@dataclasses.dataclass(frozen=True, init=False, repr=False)
class _Table(Mask):
    block_size: int
    _bitmap: Bitmap

    @property
    def lengths(self) -> tuple[int, int]:
        """The longest query and key lengths that it covers."""
        return self._bitmap.rows * self.block_size, self._bitmap.columns * self.block_size

    def _fill(
        self, name: str, shape: Any, block_size: int, make: Callable[[int, int], Bitmap]
    ) -> _Table:
        """Checks the sizes and sets the fields. `make(rows, columns)` builds the bitmap."""
        label = type(self).__name__
        size = integer("block_size", block_size, 1, MAX_SIZE, label)
        most = min(MAX_SIZE // size, _MAX_SIDE)
        rows, columns = (integer(name, side, 1, most, label) for side in shape)
        integer("the number of cells", rows * columns, 1, _MAX_CELLS, label)
        vars(self).update(block_size=size, _bitmap=make(rows, columns), _positions=rows * size)
        return self

    def _lower(self, pool: Pool) -> Postfix:
        place = pool.add(self._bitmap, self.block_size)
        return Postfix([Node(Kind.NESTED_BITMAP, self.block_size, place)])

    def _fields(self) -> dict[str, Any]:
        shape = [self._bitmap.rows, self._bitmap.columns]
        return {"shape": shape, "block_size": self.block_size, "pattern": self._bitmap.to_text()}

    @classmethod
    def _from_fields(cls, **fields: Any) -> Mask:
        def make(rows: int, columns: int) -> Bitmap:
            return Bitmap.from_text(rows, columns, fields["pattern"])

        return cls.__new__(cls)._fill("shape", fields["shape"], fields["block_size"], make)

    def __repr__(self) -> str:
        return f"{type(self).__name__}(lengths={self.lengths}, block_size={self.block_size})"


class Blocks(_Table):
    """Keeps the pairs for which `mask[i // block_size, j // block_size]` is not zero.

    Args:
        mask: `[query blocks, key blocks]`: a list, NumPy array, eager tensor or SciPy matrix.
        block_size: the side of a block, in positions.

    Raises:
        ValueError: if `mask` is not 2-D, holds NaN, or is an additive mask of 0 and `-inf`.

    Examples:
        >>> bs.masks.Blocks([[1, 0], [1, 1]], 2).to_dense(3, 3).astype(int).tolist()
        [[1, 1, 0], [1, 1, 0], [1, 1, 1]]
    """

    def __init__(self, mask: Any, block_size: int) -> None:
        sparse = is_sparse(mask)
        table = _mask_entries("Blocks: mask", mask)
        if table.ndim != 2:
            raise ValueError(
                f"Blocks: mask must be 2-D, [query blocks, key blocks], got shape {table.shape}"
            )

        def make(rows: int, columns: int) -> Bitmap:
            if not sparse:
                return Bitmap.of(rows, columns, lambda chunk: table[chunk] != 0)
            by_row = mask.tocsr()
            return Bitmap.of(rows, columns, lambda chunk: by_row[chunk].toarray() != 0)

        self._fill("each size of mask", table.shape, block_size, make)


class FromFunction(_Table):
    """Keeps the pairs for which `fn(i, j)` is true.

    Args:
        fn: takes a column of some query positions and a row of all key positions, as NumPy arrays,
            and gives booleans. It is called here and never again; the mask keeps the pattern.
        lengths: the longest sequence that the mask covers: an int, or `(queries, keys)`.

    Raises:
        ValueError: if what `fn` gives does not broadcast to the shape of its arguments.

    Examples:
        >>> bs.masks.FromFunction(lambda i, j: i + j == 2, 3).to_dense(3, 3).astype(int).tolist()
        [[0, 0, 1], [0, 1, 0], [1, 0, 0]]
    """

    def __init__(self, fn: Callable[[Any, Any], Any], lengths: int | Sequence[int]) -> None:
        if not callable(fn):
            raise TypeError(f"FromFunction: fn must be callable, got {type(fn).__name__}")
        shape = (lengths, lengths) if np.ndim(lengths) == 0 else lengths
        if np.shape(shape) != (2,):
            raise ValueError(f"FromFunction: lengths must be an int or a pair, got {lengths!r}")

        def make(rows: int, columns: int) -> Bitmap:
            return Bitmap.of(rows, columns, lambda chunk: _evaluate(fn, chunk, columns))

        self._fill("lengths", shape, 1, make)


def _evaluate(fn: Callable[[Any, Any], Any], rows: slice, columns: int) -> NDArray[np.bool_]:
    shape = (rows.stop - rows.start, columns)
    kept = np.asarray(fn(*np.ogrid[rows, :columns]))
    if kept.dtype.kind not in "biu":
        raise TypeError(f"FromFunction: fn must give booleans, got {kept.dtype}")
    _mask_entries("FromFunction: what fn gives", kept)
    try:
        return np.broadcast_to(kept.astype(bool, copy=False), shape)
    except ValueError:
        raise ValueError(
            f"FromFunction: fn must give the broadcast shape of i and j, {shape}, got {kept.shape}"
        ) from None
