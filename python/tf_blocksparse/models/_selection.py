"""Which blocks a layer keeps when it is cut to a density."""

from __future__ import annotations

from typing import Any

import keras
from numpy.typing import NDArray

from tf_blocksparse import _internals
from tf_blocksparse.layouts import BlockLayout, _patterns
from tf_blocksparse.layouts._geometry import Grid, Pair
from tf_blocksparse.models._forms import SPARSE
from tf_blocksparse.models._objects import walk

_TRANSPOSED = tuple(stock for stock, ours in SPARSE.items() if ours._TRANSPOSED)


def output_axis(layer: Any) -> int:
    """The axis of a layer's layout that its outputs lie along."""
    return 0 if isinstance(layer, _TRANSPOSED) else 1


def nonzero_blocks(matrix: NDArray[Any], block_size: Pair | None) -> BlockLayout:
    """The layout of a matrix's non-zero blocks.

    By default they are 32 wide. They are 16 wide, as `prune` leaves them, if that drops more zeros.
    """
    if block_size:
        return BlockLayout.from_dense(matrix, block_size)
    coarse, fine = (BlockLayout.from_dense(matrix, side) for side in (32, 16))
    rows, columns = fine.mask.shape
    is_same = (coarse.mask.repeat(2, 0).repeat(2, 1)[:rows, :columns] == fine.mask).all()
    return coarse if is_same else fine


def largest_blocks(
    layer: Any, matrix: NDArray[Any], block_size: Pair, density: float, is_last: bool
) -> BlockLayout:
    """In a last layer every output keeps a block, even if that takes more than `density`."""
    grid = Grid.of(matrix.shape[-2:], block_size)
    spared_axis = output_axis(layer) if is_last else None
    return BlockLayout._of(grid, _patterns.from_dense(grid, matrix, density, spared_axis))


def last_layers(model: Any) -> set[Any]:
    """The layers with a kernel whose results may reach an output through no other such layer."""
    if isinstance(model, keras.Sequential):
        for layer in reversed(model.layers):
            if inner := last_layers(layer):
                return inner
        return set()
    if not isinstance(model, keras.Function):  # only running its code would tell
        return {layer for layer in walk(model) if isinstance(layer, tuple(SPARSE))}
    found: set[Any] = set()
    seen, stack = set(map(id, model.inputs)), list(model.outputs)
    while stack:
        if id(tensor := stack.pop()) in seen:
            continue
        seen.add(id(tensor))
        operation, inputs = _internals.producers(tensor)
        if isinstance(operation, keras.Layer) and (inner := last_layers(operation)):
            found |= inner
        else:
            stack += inputs
    return found
