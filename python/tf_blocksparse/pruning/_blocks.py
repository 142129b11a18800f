"""Chooses which blocks to keep, under one budget for all matrices.

A block's price is the error that removing it adds, divided by the cost that this saves. The blocks
with the highest prices stay, as many as the budget allows.
"""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from tf_blocksparse.pruning._costs import Costs
from tf_blocksparse.pruning._least_squares import Array, non_increasing_rates
from tf_blocksparse.pruning._matrices import Matrix
from tf_blocksparse.pruning._plan import Plan
from tf_blocksparse.pruning._statistics import Statistics


class _Prices:
    """The prices of one matrix's blocks, as `[groups of inputs, groups of outputs]`.

    Each starts as the price of removing that block alone. That is only a lower bound: where inputs
    are redundant it is near zero for every block, although not all of them can go. So a column of
    blocks that may lose one is priced again, with its blocks removed one after another.
    """

    def __init__(self, plan: Plan, own: Statistics, per_weight: float) -> None:
        self._plan, self._statistics = plan, own
        self._rows, self._columns = plan.rows()[1], plan.groups(1)
        self.sizes = per_weight * np.outer([*map(len, self._rows)], [*map(len, self._columns)])
        costs = plan.regression(own.gram).alone(self._rows) * own.importance
        self.values = np.stack([costs[:, group].sum(1) for group in self._columns], 1) / self.sizes
        self._is_bound = np.ones(len(self._columns), bool)  # the columns not yet priced again

    def refine(self, limit: float) -> bool:
        """Prices again each column with a bound under the limit, and returns whether there was one.

        It also does the columns that are near the limit, to save rounds.
        """
        lowest = np.where(self._is_bound, self.values.min(0), np.inf)
        if not (lowest <= limit).any():
            return False
        regression = self._plan.regression(self._statistics.gram)
        for index in np.flatnonzero(lowest <= 1.5 * limit):
            order, group = np.argsort(-self.values[:, index], kind="stable"), self._columns[index]
            gains = regression.in_turn([self._rows[i] for i in order], group)
            gains = gains @ self._statistics.importance[group]
            self.values[order, index] = non_increasing_rates(gains, self.sizes[order, index])
            self._is_bound[index] = False
        return True

    def ranks(self) -> Array:
        """The prices, flat. The highest is made infinite, so that no matrix is emptied."""
        return np.where(
            np.arange(self.values.size) == self.values.argmax(), np.inf, self.values.ravel()
        )


def choose_blocks(
    plans: dict[Matrix, Plan],
    statistics: dict[Matrix, Statistics],
    costs: Costs,
    budget: float,
    progress: Callable[[float], None],
) -> None:
    """Sets each plan's `kept`, so that the matrices together cost at most `budget`."""
    open_plans, prices = [], []
    for matrix, plan in plans.items():
        plan.kept = np.ones([len(plan.groups(axis)) for axis in (0, 1)], bool)
        widths = (sum(map(len, plan.groups(axis))) for axis in (0, 1))
        budget -= costs.of(matrix, *widths)
        if matrix.takes_blocks and not plan.is_gone and costs.matrices[matrix].per_weight:
            open_plans.append(plan)
    # `budget` is now what is left if all blocks stay. Where it is negative, some must go.
    if budget >= -costs.slack or not open_plans:
        progress(1)
        return
    for plan in open_plans:
        per_weight = costs.matrices[plan.matrix].per_weight
        prices.append(_Prices(plan, statistics[plan.matrix], per_weight))
        progress(len(prices) / len(open_plans) / 3)
    kept = _blocks_to_keep(prices, budget, progress)
    parts = np.split(kept, np.cumsum([each.sizes.size for each in prices])[:-1])
    for plan, part, each in zip(open_plans, parts, prices, strict=True):
        plan.kept = part.reshape(each.sizes.shape)


def _blocks_to_keep(
    prices: list[_Prices], surplus: float, progress: Callable[[float], None]
) -> Array:
    """Booleans for the blocks that stay, which are those with the highest prices.

    `surplus` is the budget less the cost of keeping all blocks, and so is negative. The choice is
    repeated for as long as a block that goes has only a lower bound for its price.
    """
    size = np.concatenate([each.sizes.ravel() for each in prices])
    budget = surplus + size.sum()
    done = 1 / 3
    while True:
        price = np.concatenate([each.ranks() for each in prices])
        order = np.argsort(-price, kind="stable")
        kept: Array = np.isinf(price)
        kept[order[np.cumsum(size[order]) <= budget]] = True
        limit = price[~kept].max(initial=-1)
        is_final = True
        for each in prices:
            if each.refine(limit):
                is_final = False
            done += (1 - done) / (2 * len(prices))  # The number of rounds is not known.
            progress(done)
        if is_final:
            return kept
