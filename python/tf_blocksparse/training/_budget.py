"""How many weights some layers may keep between them."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from tf_blocksparse.layouts import BlockLayout
from tf_blocksparse.training._mask import KernelMask
from tf_blocksparse.training._ranking import Scored, without_weakest


class Budget:
    """The blocks of these layers are ranked together. Amounts are numbers of weights.

    `remaining` is the part of the schedule's pruning that is still to come, from 1 down to 0.
    """

    def __init__(self, masks: Sequence[KernelMask], densities: Sequence[float]) -> None:
        self.masks, self._densities = list(masks), densities
        kernels = [mask.scored() for mask in masks]
        # How many weights are unpruned now. Only the values can say what an earlier run pruned.
        self._amount = sum(each.block_cost * int(each.unpruned.sum()) for each in kernels)
        self._final_amount = self._cost(without_weakest(self._ranked(kernels), self._allowed(0)))

    def would_cut(self, remaining: float) -> bool:
        """Whether the layers have more blocks than that point of the schedule allows."""
        return max(self._allowed(remaining), self._final_amount) < self._amount

    def prune(self, remaining: float) -> None:
        """Chooses the blocks that each mask keeps at this point of the schedule."""
        kernels = [mask.scored() for mask in self.masks]
        # Nothing tells the blocks of a kernel apart while it is still all zeros. So until the
        # schedule ends such a kernel waits, and the others are pruned first.
        waiting = [bool(remaining) and not each.scores.any() for each in kernels]
        if all(waiting):
            return
        kernels = [
            _ranked_first(each) if waits else each
            for each, waits in zip(self._ranked(kernels), waiting, strict=True)
        ]
        budget = min(self._allowed(remaining), max(self._amount, self._allowed(0)))
        layouts = without_weakest(kernels, budget)
        for mask, layout in zip(self.masks, layouts, strict=True):
            mask.keep(layout)

    def renew_masks(self) -> None:
        """Replaces the masks whose layouts changed. The next `prune` finds their zeros again."""
        for index, mask in enumerate(self.masks):
            if mask.is_stale:
                self.masks[index] = KernelMask(mask.layer, mask.grid.block_size)
        self._amount = self._cost([mask.kept for mask in self.masks])

    def is_over(self) -> bool:
        """Whether they keep more than their final densities."""
        return self._cost([mask.kept for mask in self.masks]) > self._allowed(0)

    def _ranked(self, kernels: list[Scored]) -> list[Scored]:
        """The kernels, with scores under which the final budget can be met if that is possible.

        Every row and column keeps a block. At very low densities, dropping the weakest blocks first
        can leave more blocks than that rule needs. In that case, the smallest set of blocks that
        covers all rows and columns gets the highest scores.
        """
        if self._cost(without_weakest(kernels, self._allowed(0))) <= self._allowed(0):
            return kernels
        return [each.with_smallest_cover() for each in kernels]

    def _allowed(self, remaining: float) -> int:
        """How many weights the schedule allows while `remaining` of the pruning is to come."""
        return sum(
            mask.block_cost * mask.grid.count_at(density + (1 - density) * remaining)
            for mask, density in zip(self.masks, self._densities, strict=True)
        )

    def _cost(self, layouts: Sequence[BlockLayout]) -> int:
        pairs = zip(self.masks, layouts, strict=True)
        return sum(mask.block_cost * layout.num_blocks for mask, layout in pairs)


def _ranked_first(kernel: Scored) -> Scored:
    return kernel._replace(scores=np.full(len(kernel.scores), np.inf))
