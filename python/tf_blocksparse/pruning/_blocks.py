"""Which blocks to keep, under one budget."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from tf_blocksparse.pruning._costs import Costs
from tf_blocksparse.pruning._least_squares import Array, falling
from tf_blocksparse.pruning._matrices import Matrix
from tf_blocksparse.pruning._plan import Plan
from tf_blocksparse.pruning._statistics import Statistics


class _Prices:
    """Of one matrix's blocks: the error per unit of cost of removing each.

    They start as that of removing a block alone. That is a lower bound, and near zero for every
    block where inputs are redundant, so a column that may lose a block is priced again, in turn.
    """

    def __init__(self, plan: Plan, own: Statistics, per_weight: float) -> None:
        self._plan, self._own = plan, own
        self._rows, self._columns = plan.rows()[1], plan.runs(1)
        self.sizes = per_weight * np.outer([*map(len, self._rows)], [*map(len, self._columns)])
        costs = plan.regression(own.gram).alone(self._rows) * own.importance
        self.values = np.stack([costs[:, run].sum(1) for run in self._columns], 1) / self.sizes
        self._is_bound = np.ones(len(self._columns), bool)

    def refine(self, limit: float) -> bool:
        """Whether any bound was under the limit. It also does those near it, to save rounds."""
        lowest = np.where(self._is_bound, self.values.min(0), np.inf)
        if not (lowest <= limit).any():
            return False
        regression = self._plan.regression(self._own.gram)
        for index in np.flatnonzero(lowest <= 1.5 * limit):
            order, run = np.argsort(-self.values[:, index], kind="stable"), self._columns[index]
            gains = regression.in_turn([self._rows[i] for i in order], run)
            gains = gains @ self._own.importance[run]
            self.values[order, index] = falling(gains, self.sizes[order, index])
            self._is_bound[index] = False
        return True

    def ranks(self) -> Array:
        """No matrix is emptied."""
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
    """Until the matrices cost at most `budget`."""
    open_plans, prices = [], []
    for matrix, plan in plans.items():
        plan.kept = np.ones([len(plan.runs(axis)) for axis in (0, 1)], bool)
        widths = (sum(map(len, plan.runs(axis))) for axis in (0, 1))
        budget -= costs.of(matrix, *widths)
        if matrix.takes_blocks and not plan.is_gone and costs.matrices[matrix].per_weight:
            open_plans.append(plan)
    if budget >= -costs.slack or not open_plans:
        return progress(1)
    for plan in open_plans:
        prices.append(
            _Prices(plan, statistics[plan.matrix], costs.matrices[plan.matrix].per_weight)
        )
        progress(len(prices) / len(open_plans) / 3)
    size, done = np.concatenate([each.sizes.ravel() for each in prices]), 1 / 3
    budget += size.sum()  # It was what all blocks would leave.
    while True:
        price = np.concatenate([each.ranks() for each in prices])
        order, kept = np.argsort(-price, kind="stable"), np.isinf(price)
        kept[order[np.cumsum(size[order]) <= budget]] = True
        limit, is_final = price[~kept].max(initial=-1), True
        for each in prices:
            is_final &= not each.refine(limit)
            progress(done := done + (1 - done) / (2 * len(prices)))
        if is_final:
            break
    parts = np.split(kept, np.cumsum([each.sizes.size for each in prices])[:-1])
    for plan, part, each in zip(open_plans, parts, prices, strict=True):
        plan.kept = part.reshape(each.sizes.shape)
