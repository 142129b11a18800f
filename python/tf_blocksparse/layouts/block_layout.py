"""`BlockLayout`, which says which blocks of a matrix exist.

The class holds a `Grid` and the cells of its blocks, and the private modules beside this one do its
work. Pickles name this module, so it keeps its path.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any

import numpy as np
import tensorflow as tf
from numpy.typing import NDArray

from tf_blocksparse.layouts import _encoding, _packing, _patterns, _plot, _scipy
from tf_blocksparse.layouts._geometry import BlockSize, Cells, Grid, Pair, block_pair, check_count
from tf_blocksparse.layouts._value import LayoutValue


def _numbers(label: str, value: Any) -> NDArray[Any]:
    """Returns a list, array, eager tensor or variable as a NumPy array."""
    if tf.is_symbolic_tensor(value):
        raise TypeError(
            f"{label} must be known when tracing, got a symbolic tensor; "
            "make it outside tf.function"
        )
    try:
        array = np.asarray(value)
    except ValueError as error:
        raise ValueError(f"{label} must be a rectangular array: {error}") from None
    if array.dtype.kind in "SU":
        raise TypeError(f"{label} must hold numbers, got strings")
    if array.dtype.kind in "OMm":
        for item in array.flat:
            if not isinstance(item, (int, float, np.integer, np.floating, np.bool_)):
                raise TypeError(f"{label} must hold numbers, got {item!r}")
        return np.array(array.tolist()).reshape(array.shape)
    return array


def _mask_entries(label: str, mask: Any) -> Any:
    """Checks a mask whose non-zero entries are the kept ones, and returns it as an array.

    A SciPy matrix is returned as it is. An additive mask is refused, since it means the opposite.
    """
    sparse = _scipy.is_sparse(mask)
    entries = mask.tocoo().data if sparse else _numbers(label, mask)
    if entries.dtype != bool and entries.size:
        with np.errstate(invalid="ignore"):
            least, most = float(entries.real.min()), float(entries.real.max())
        # Models hide a pair by adding anything from -100 down.
        if least == -np.inf or (least <= -100 and most <= 0):
            raise ValueError(
                f"{label} keeps the entries that are not zero, got {least:g}, as in a mask that is "
                "added to scores; pass `mask == 0` for such a mask, and otherwise `mask != 0`"
            )
        if not np.isfinite(most):
            raise ValueError(
                f"{label} must hold booleans or finite numbers, got {most}; replace it by 0 or 1"
            )
    return mask if sparse else entries


def _frozen(array: NDArray[Any]) -> NDArray[Any]:
    array.flags.writeable = False
    return array


class BlockLayout(LayoutValue):
    """Which blocks of an `[inputs, outputs]` matrix exist. An immutable value.

    Blocks are stored in the row-major order of the mask, which is also SciPy's BSR order.

    Args:
        mask: `[input blocks, output blocks]`; any non-zero entry is a block. A list, NumPy array,
            eager tensor or SciPy sparse matrix.
        block_size: an int, or `(rows, columns)`.
        shape: `(inputs, outputs)`, where the last blocks overhang the matrix.

    Raises:
        TypeError: if `mask` holds anything but numbers and booleans.
        ValueError: if it is not 2-D or holds NaN, or if `shape` does not fit it.

    Examples:
        >>> layout = bs.BlockLayout([[1, 0, 1], [0, 1, 0]], block_size=32)
        >>> layout.shape, layout.weight_shape, layout.density
        ((64, 96), (3, 32, 32), 0.5)
    """

    _grid: Grid
    _cells: Cells

    def __init__(self, mask: Any, block_size: BlockSize, shape: Sequence[int] | None = None):
        sparse = _scipy.is_sparse(mask)
        mask = _mask_entries("BlockLayout: mask", mask)
        if mask.ndim != 2:
            raise ValueError(
                "BlockLayout: mask must be 2-D, [input blocks, output blocks], "
                f"got shape {mask.shape}"
            )
        block = block_pair(block_size)
        whole = (mask.shape[0] * block[0], mask.shape[1] * block[1])
        grid = Grid.of(whole if shape is None else shape, block)
        if (grid.rows, grid.columns) != mask.shape:
            raise ValueError(
                f"BlockLayout: shape {grid.shape} in blocks of {block} needs a mask of shape "
                f"{(grid.rows, grid.columns)}, got {mask.shape}"
            )
        if not sparse:
            check_count(int(np.count_nonzero(mask)))
        self._set(grid, _scipy.nonzero_cells(mask) if sparse else np.flatnonzero(mask != 0))

    def _set(self, grid: Grid, cells: Cells) -> BlockLayout:
        check_count(len(cells))
        self.__dict__.update(_grid=grid, _cells=_frozen(cells))
        return self

    @classmethod
    def _of(cls, grid: Grid, cells: Cells) -> BlockLayout:
        return cls.__new__(cls)._set(grid, cells)

    @classmethod
    def random(
        cls, shape: Sequence[int], block_size: BlockSize, density: float, seed: int = 0
    ) -> BlockLayout:
        """Keeps `density` of the blocks, leaving no row or column empty if there are enough.

        Args:
            shape: `(inputs, outputs)`, in features.
            block_size: an int, or `(rows, columns)`.
            density: from 0 to 1. A positive one keeps at least one block.
            seed: names the same layout in every process and under every version of NumPy.

        Returns:
            The layout.

        Raises:
            ValueError: if an argument is out of range.

        Examples:
            >>> bs.BlockLayout.random((128, 128), 32, density=0.25).num_blocks
            4
        """
        grid = Grid.of(shape, block_size)
        return cls._of(grid, _patterns.random(grid, density, seed))

    @classmethod
    def banded(cls, shape: Sequence[int], block_size: BlockSize, width: int) -> BlockLayout:
        """Keeps the corner-to-corner diagonal and `width` blocks on each side of it in a row.

        Args:
            shape: `(inputs, outputs)`, in features.
            block_size: an int, or `(rows, columns)`.
            width: in blocks; 1 gives a tridiagonal mask.

        Returns:
            The layout.

        Raises:
            ValueError: if `width` is negative.

        Examples:
            >>> bs.BlockLayout.banded((3, 3), 1, width=1).mask.astype(int).tolist()
            [[1, 1, 0], [1, 1, 1], [0, 1, 1]]
        """
        grid = Grid.of(shape, block_size)
        return cls._of(grid, _patterns.banded(grid, width))

    @classmethod
    def block_diagonal(
        cls, shape: Sequence[int], block_size: BlockSize, groups: int
    ) -> BlockLayout:
        """Connects inputs to outputs within `groups` runs, as equal as whole blocks allow.

        Args:
            shape: `(inputs, outputs)`, in features.
            block_size: an int, or `(rows, columns)`.
            groups: as in a grouped convolution.

        Returns:
            The layout.

        Raises:
            ValueError: if there are more groups than blocks along a side.

        Examples:
            >>> bs.BlockLayout.block_diagonal((2, 4), 1, groups=2).mask.astype(int).tolist()
            [[1, 1, 0, 0], [0, 0, 1, 1]]
        """
        grid = Grid.of(shape, block_size)
        return cls._of(grid, _patterns.block_diagonal(grid, groups))

    @classmethod
    def small_world(
        cls,
        shape: Sequence[int],
        block_size: BlockSize,
        neighbours: int,
        rewire: float,
        seed: int = 0,
    ) -> BlockLayout:
        """A Watts-Strogatz graph of blocks, with the diagonal.

        Each node of a ring is linked to `neighbours // 2` on each side, and each link then moves
        to a random node with probability `rewire`.

        Args:
            shape: `(inputs, outputs)`, in features.
            block_size: an int, or `(rows, columns)`.
            neighbours: how many links a node has in the ring.
            rewire: the probability that a link moves.
            seed: names the same layout in every process and under every version of NumPy.

        Returns:
            The layout.

        Raises:
            ValueError: if the ring has too few nodes for `neighbours`.

        Examples:
            >>> bs.BlockLayout.small_world((8, 8), 1, neighbours=2, rewire=0.5).num_blocks
            24
        """
        grid = Grid.of(shape, block_size)
        return cls._of(grid, _patterns.small_world(grid, neighbours, rewire, seed))

    @classmethod
    def scale_free(
        cls, shape: Sequence[int], block_size: BlockSize, attachments: int, seed: int = 0
    ) -> BlockLayout:
        """A Barabasi-Albert graph of blocks, with the diagonal.

        Each new node is linked to `attachments` earlier ones, drawn in proportion to their degree.

        Args:
            shape: `(inputs, outputs)`, in features.
            block_size: an int, or `(rows, columns)`.
            attachments: how many links each new node makes.
            seed: names the same layout in every process and under every version of NumPy.

        Returns:
            The layout.

        Raises:
            ValueError: if the graph has too few nodes for `attachments`.

        Examples:
            >>> bs.BlockLayout.scale_free((8, 8), 1, attachments=1).num_blocks
            22
        """
        grid = Grid.of(shape, block_size)
        return cls._of(grid, _patterns.scale_free(grid, attachments, seed))

    @classmethod
    def from_dense(
        cls, weights: Any, block_size: BlockSize, density: float | None = None
    ) -> BlockLayout:
        """Keeps the blocks that are not all zeros or, given a density, the largest ones.

        Args:
            weights: `[..., inputs, outputs]`. Leading axes count towards a block's size.
            block_size: an int, or `(rows, columns)`.
            density: the share of blocks to keep, by their mean square.

        Returns:
            The layout. Its `pack` takes the blocks out of `weights`.

        Raises:
            ValueError: if `weights` has fewer than two axes, or with a density if it holds NaN.

        Examples:
            >>> bs.BlockLayout.from_dense(np.eye(4), 2).mask.tolist()
            [[True, False], [False, True]]
        """
        array = _numbers("BlockLayout.from_dense: weights", weights)
        if array.ndim < 2:
            raise ValueError(
                "BlockLayout.from_dense: weights must have shape [..., inputs, outputs], "
                f"got {array.shape}"
            )
        grid = Grid.of(array.shape[-2:], block_size)
        return cls._of(grid, _patterns.from_dense(grid, array, density))

    @classmethod
    def from_scipy(
        cls, matrix: Any, block_size: BlockSize | None = None
    ) -> tuple[BlockLayout, NDArray[Any]]:
        """Takes a SciPy sparse matrix apart, with a block wherever it stores an entry.

        Args:
            matrix: in any of SciPy's sparse formats.
            block_size: by default that of `matrix.tobsr()`.

        Returns:
            The layout, and its blocks as a NumPy array.

        Examples:
            >>> import scipy.sparse
            >>> layout, blocks = bs.BlockLayout.from_scipy(scipy.sparse.eye_array(4), 2)
            >>> blocks.shape
            (2, 2, 2)
        """
        grid, cells, blocks = _scipy.from_matrix(matrix, block_size)
        return cls._of(grid, cells), blocks

    @classmethod
    def from_config(cls, config: Mapping[str, Any]) -> BlockLayout:
        """The layout that gave `config`."""
        return cls._of(*_encoding.from_config(config))

    def get_config(self) -> dict[str, Any]:
        """A dict that JSON can hold, which lists the blocks in a byte or two each."""
        return _encoding.to_config(self._grid, self._cells)

    @property
    def shape(self) -> Pair:
        """`(inputs, outputs)` of the dense matrix."""
        return self._grid.shape

    @property
    def block_size(self) -> Pair:
        """`(rows, columns)` of a block."""
        return self._grid.block_size

    @property
    def num_blocks(self) -> int:
        """How many blocks exist."""
        return len(self._cells)

    @property
    def density(self) -> float:
        """The fraction of the mask that is set."""
        return self.num_blocks / max(1, self._grid.size)

    @property
    def weight_shape(self) -> tuple[int, int, int]:
        """`(num_blocks, rows, columns)`, the shape of the blocks as `pack` gives them."""
        return (self.num_blocks, *self.block_size)

    @cached_property
    def mask(self) -> NDArray[np.bool_]:
        """Read-only booleans, `[input blocks, output blocks]`."""
        mask = np.zeros((self._grid.rows, self._grid.columns), bool)
        mask.ravel()[self._cells] = True
        return _frozen(mask)

    @cached_property
    def coords(self) -> NDArray[np.int64]:
        """The read-only `(row, column)` of each block, equal to `np.argwhere(mask)`."""
        return _frozen(np.stack(np.divmod(self._cells, self._grid.columns), axis=1))

    @cached_property
    def _encoded(self) -> bytes:
        return _encoding.to_attribute(self._grid, self._cells)

    def _stored_at(self, places: NDArray[Any]) -> BlockLayout:
        """For the ops alone: this layout, with block i at `places[i]` of the weights."""
        stored = self._of(self._grid, self._cells)
        stored.__dict__.update(_encoded=self._encoded + places.astype("<i4").tobytes())
        return stored

    def pack(self, dense: Any) -> tf.Tensor:
        """Takes the layout's blocks out of a dense matrix. It is differentiable.

        Args:
            dense: `[..., inputs, outputs]`.

        Returns:
            `[..., num_blocks, rows, columns]`, with zeros where a block overhangs the matrix.

        Raises:
            ValueError: if `dense` has another shape.

        Examples:
            >>> bs.BlockLayout([[0, 1]], 1).pack([[3.0, 4.0]]).numpy().tolist()
            [[[4.0]]]
        """
        return _packing.pack(self._grid, self._cells, dense)

    def unpack(self, blocks: Any) -> tf.Tensor:
        """Builds the dense matrix from its blocks. It is differentiable.

        Args:
            blocks: `[..., num_blocks, rows, columns]`.

        Returns:
            `[..., inputs, outputs]`, with zeros between the blocks.

        Raises:
            ValueError: if `blocks` has another shape.

        Examples:
            >>> bs.BlockLayout([[0, 1]], 1).unpack([[[4.0]]]).numpy().tolist()
            [[0.0, 4.0]]
        """
        return _packing.unpack(self._grid, self._cells, blocks)

    def to_scipy(self, blocks: Any) -> Any:
        """A copy as a SciPy BSR array, or as CSR where blocks overhang, which BSR cannot hold.

        SciPy has no 16-bit floats, so those become float32.
        """
        array = _numbers("BlockLayout.to_scipy: blocks", blocks)
        return _scipy.to_matrix(self._grid, self._cells, array)

    def plot(self, ax: Any = None) -> Any:
        """Draws the blocks on the Matplotlib axes `ax`, or on new ones, and returns the axes."""
        return _plot.plot(self._grid, self.coords, ax)

    def __repr__(self) -> str:
        return (
            f"BlockLayout(shape={self.shape}, block_size={self.block_size}, "
            f"num_blocks={self.num_blocks}, density={self.density:.3g})"
        )

    def __getstate__(self) -> dict[str, Any]:
        return self.get_config()

    def __setstate__(self, config: Mapping[str, Any]) -> None:
        self._set(*_encoding.from_config(config))
