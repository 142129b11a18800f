"""Conversions to and from SciPy's sparse matrices. Only `to_matrix` imports SciPy."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import NDArray

from tf_blocksparse.layouts._encoding import compressed_rows
from tf_blocksparse.layouts._geometry import BlockSize, Cells, Grid


def is_sparse(value: Any) -> bool:
    return hasattr(value, "tocoo")


def nonzero_cells(mask: Any) -> Cells:
    rows = mask.tocsr(copy=True)
    rows.sum_duplicates()  # which also sorts each row
    row, column = rows.nonzero()
    return np.asarray(row.astype(np.int64) * mask.shape[1] + column)


def to_matrix(grid: Grid, cells: Cells, blocks: NDArray[Any]) -> Any:
    import scipy.sparse

    expected = (len(cells), *grid.block_size)
    if blocks.shape != expected:
        raise ValueError(
            f"BlockLayout.to_scipy: blocks must have shape {expected}, got {blocks.shape}"
        )
    dtype = np.float32 if blocks.dtype.name in ("float16", "bfloat16") else blocks.dtype
    starts, columns = compressed_rows(grid, cells)
    matrix = scipy.sparse.bsr_array(
        (blocks.astype(dtype), columns, starts), shape=grid.padded_shape, blocksize=grid.block_size
    )
    if grid.padded_shape == grid.shape:
        return matrix
    return matrix.tocsr()[: grid.shape[0], : grid.shape[1]]


def from_matrix(matrix: Any, block_size: BlockSize | None) -> tuple[Grid, Cells, NDArray[Any]]:
    if not is_sparse(matrix):
        raise TypeError(
            "BlockLayout.from_scipy: matrix must be a SciPy sparse matrix, got "
            f"{type(matrix).__name__}; from_dense takes dense weights"
        )
    grid = Grid.of(matrix.shape, matrix.tobsr().blocksize if block_size is None else block_size)
    place: tuple[
        Any, ...
    ] = ()  # of each value within its block, unless the values are whole blocks
    if matrix.format == "bsr" and matrix.blocksize == grid.block_size:
        rows = np.repeat(np.arange(grid.rows), np.diff(matrix.indptr))
        columns, values = matrix.indices[: len(rows)], matrix.data[: len(rows)]
    else:
        entries = matrix.tocoo()
        rows, down = np.divmod(entries.row, grid.block_size[0])
        columns, across = np.divmod(entries.col, grid.block_size[1])
        place, values = (down, across), entries.data
    cells, index = np.unique(rows.astype(np.int64) * grid.columns + columns, return_inverse=True)
    blocks = np.zeros((len(cells), *grid.block_size), matrix.dtype)
    np.add.at(blocks, (index, *place), values)
    return grid, cells, blocks
