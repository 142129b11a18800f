"""Which blocks are the weakest."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from tf_blocksparse.layouts import BlockLayout
from tf_blocksparse.training._cover import smallest_cover


class Scored(NamedTuple):
    """The blocks of one kernel."""

    layout: BlockLayout
    scores: NDArray[np.float64]  # one for each block
    block_cost: int = 1  # what each block counts for in a budget

    @property
    def unpruned(self) -> NDArray[np.bool_]:
        """Whether each block still counts as present.

        A block of zeros counts as pruned already. But where a row or a column has only such blocks,
        its first one counts as present, so that the row or column keeps a block.
        """
        if not self.scores.any():  # The kernel starts at zero.
            return np.ones(len(self.scores), bool)
        unpruned = self.scores > 0
        for line in self.layout.coords.T:
            lines, firsts = np.unique(line, return_index=True)
            unpruned[firsts[~np.isin(lines, line[unpruned])]] = True
        return unpruned

    def with_smallest_cover(self) -> Scored:
        """Ranks first the fewest blocks that leave every feature a weight."""
        order = np.argsort(-self.scores, kind="stable")
        blocks = [(row, column) for row, column in self.layout.coords.tolist()]
        cover = smallest_cover([blocks[index] for index in order[self.unpruned[order]]])
        is_in_cover = [block in cover for block in blocks]
        return self._replace(scores=np.where(is_in_cover, np.inf, self.scores))


def mean_squares(
    label: str, layout: BlockLayout, blocks: NDArray[np.generic]
) -> NDArray[np.float64]:
    """The mean square of each block in `[*taps, *layout.weight_shape]`.

    A block at the matrix's edge counts only the weights that lie inside.
    """
    taps = np.reshape(blocks, (int(np.prod(blocks.shape[:-3])), *layout.weight_shape))
    sums = np.square(taps, dtype=np.float64).sum((0, 2, 3))
    if np.isnan(sums).any():
        raise ValueError(f"{label} holds NaN, so its blocks cannot be ranked")
    extents = np.minimum(layout.block_size, layout.shape - layout.coords * layout.block_size)
    return np.asarray(sums / (len(taps) * extents.prod(1)))


def without_weakest(kernels: Sequence[Scored], budget: int) -> list[BlockLayout]:
    """Drops blocks, from the lowest score up, until those of all the kernels cost at most `budget`.

    The last block of a row or a column stays, so that no feature is left without a weight. The
    result can therefore be over the budget.
    """
    owners = np.concatenate([np.full(len(each.scores), i) for i, each in enumerate(kernels)])
    indices = np.concatenate([np.arange(len(each.scores)) for each in kernels])
    order = np.argsort(np.concatenate([each.scores for each in kernels]), kind="stable")
    choices = [_Choice(each) for each in kernels]
    cost = sum(each.block_cost * len(each.scores) for each in kernels)
    for owner, index in zip(owners[order].tolist(), indices[order].tolist(), strict=True):
        if cost <= budget:
            break
        if choices[owner].drop(index):
            cost -= kernels[owner].block_cost
    return [choice.layout() for choice in choices]


class _Choice:
    """The blocks that one kernel still has, and how many of them each row and column has."""

    def __init__(self, kernel: Scored) -> None:
        self._layout = kernel.layout
        self._kept = np.ones(len(kernel.scores), bool)
        connects = kernel.unpruned
        rows, columns = kernel.layout.coords.T
        self._connects, self._rows, self._columns = (x.tolist() for x in (connects, rows, columns))
        self._in_row = np.bincount(rows, connects).tolist()
        self._in_column = np.bincount(columns, connects).tolist()

    def drop(self, index: int) -> bool:
        """Drops a block unless it is the last of its row or column. Returns whether it did."""
        if self._connects[index]:
            row, column = self._rows[index], self._columns[index]
            if self._in_row[row] == 1 or self._in_column[column] == 1:
                return False
            self._in_row[row] -= 1
            self._in_column[column] -= 1
        self._kept[index] = False
        return True

    def layout(self) -> BlockLayout:
        return BlockLayout._of(self._layout._grid, self._layout._cells[self._kept])
