"""What to keep: first whole units and heads, and then blocks, each under one budget."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable

import numpy as np
import tensorflow as tf

from tf_blocksparse.graph._units import Units
from tf_blocksparse.pruning._examples import Arrays
from tf_blocksparse.pruning._least_squares import Array, Regression, eliminate, falling
from tf_blocksparse.pruning._matrices import Matrix, Stored, upstream
from tf_blocksparse.pruning._network import Network, as_rows
from tf_blocksparse.pruning._statistics import Statistics, kernels_of


class Plan:
    """For one matrix. Blocks are runs of its inputs and outputs in their new orders."""

    def __init__(self, matrix: Matrix, side: int) -> None:
        self.matrix, self._side = matrix, side
        self.orders = [np.arange(size) for size in matrix.shape[-2:]]
        self.live = [np.ones(size, bool) for size in matrix.shape[-2:]]
        self.kept: Array = np.empty((0, 0), bool)  # by live run of inputs and of outputs

    def runs(self, axis: int) -> list[Array]:
        """Those with a live input (0) or output (1)."""
        order = self.orders[axis]
        runs = np.split(order, range(self._side, len(order), self._side))
        return [run for run in runs if self.live[axis][run].any()]

    def rows(self) -> tuple[Array, list[Array]]:
        """The matrix's live rows, and the places of each run among them."""
        runs = [self.matrix.rows(run) for run in self.runs(0)]
        rows = np.concatenate(runs)
        return rows, np.split(np.arange(len(rows)), np.cumsum([len(run) for run in runs])[:-1])

    def regression(self, gram: Array) -> Regression:
        """Of its own results, from the Gram matrix of all its inputs."""
        (rows, _), weights = self.rows(), self.matrix.weights()
        return Regression(gram[np.ix_(rows, rows)], gram[rows] @ weights, weights[rows])


@dataclasses.dataclass
class _Structure:
    consumer: Matrix
    producers: list[Matrix]
    groups: Array  # of the consumer's inputs, which go together
    is_heads: bool = False
    # If its units can be reordered, the biases and the like that must move with them.
    companions: list[Stored] | None = None

    def remove(self, plans: dict[Matrix, Plan], units: Array) -> None:
        plans[self.consumer].live[0][units] = False
        for producer in () if self.is_heads else self.producers:
            plans[producer].live[1][units] = False


def _structure(network: Network, matrix: Matrix, side: int) -> _Structure | None:
    units = Units.before(matrix.nodes[0]) if len(matrix.nodes) == 1 else None
    if units is None:
        return None
    inputs = np.arange(matrix.shape[-2])
    nodes = upstream(units.attention.inputs[:3]) if units.attention else units.producers
    producers = [m for m in network.matrices if len(m.nodes) == 1 and m.nodes[0] in nodes]
    if units.attention:
        size = (units.attention.outputs[0].shape or ())[-1]
        if not size or len(inputs) % size:
            return None
        return _Structure(matrix, producers, inputs.reshape(-1, size), is_heads=True)
    ends = [(node, node.inputs[index].fixed) for node, index, _ in units.ends]
    if len(producers) < len(nodes) or not all(fixed for _, fixed in ends):
        return None
    readers = [node for node, _ in ends]
    found = [network.variables.by_feature(f, len(inputs), readers) for _, f in ends if f]
    if None not in found:
        companions = {id(each.variable): each for part in found for each in part or ()}
        return _Structure(matrix, producers, inputs[:, None], companions=[*companions.values()])
    return None if len(inputs) % side else _Structure(matrix, producers, inputs.reshape(-1, side))


def narrow(
    network: Network,
    plans: dict[Matrix, Plan],
    statistics: dict[Matrix, Statistics],
    batch: Arrays,
    share: float,
    side: int,
    progress: Callable[[float], None],
) -> list[tuple[Stored, Array]]:
    """Keeps that share of the structures' weights. Gives each other variable's new order."""
    found = (_structure(network, matrix, side) for matrix in plans)
    structures = [s for s in found if s and all(m in plans for m in s.producers)]
    spare = (1 - share) * sum(
        m.size for m in {m for s in structures for m in (s.consumer, *s.producers)}
    )
    steps: list[tuple[float, int, float, int]] = []
    rankings, moves = [], []
    for index, each in enumerate(structures):
        matrix, own, plan = each.consumer, statistics[each.consumer], plans[each.consumer]
        weights = own.weigh(matrix.weights())
        # Those that an earlier pruning removed need no ranking.
        is_live = np.asarray(abs(matrix.weights()).max(1)[matrix.rows(each.groups)].max(1) > 0)
        is_live[0] |= not is_live.any()
        groups, gone = each.groups[is_live], each.groups[~is_live].ravel()
        order, costs = map(
            np.array, zip(*eliminate(own.gram, weights, matrix.rows(groups)), strict=True)
        )
        rankings.append(np.concatenate([groups[order[::-1]].ravel(), gone]))
        # From the best unit on, so that what stays is whole blocks.
        starts = np.arange(0, groups.size, groups.shape[1] if each.companions is None else side)
        costs = np.add.reduceat(costs[::-1], starts // groups.shape[1])
        per_input = sum(m.size for m in (matrix, *each.producers)) / matrix.shape[-2]
        freed, spare = np.diff([*starts, groups.size]) * per_input, spare - len(gone) * per_input
        prices = falling(costs, freed)[:0:-1]
        steps += zip(prices, -starts[:0:-1], freed[:0:-1], [index] * len(prices), strict=True)
        each.remove(plans, gone)
        if each.companions is not None:
            plan.orders[0] = rankings[-1]
            for producer in each.producers:
                plans[producer].orders[1] = rankings[-1]
            moves += [(stored, rankings[-1]) for stored in each.companions]
        progress((index + 1) / len(structures))
    for _, start, size, index in sorted(steps):
        if (spare := spare - size) < 0:
            break
        structures[index].remove(plans, rankings[index][-start:])
    _follow_dead_heads(network, plans, [s for s in structures if s.is_heads], batch)
    return moves


def _follow_dead_heads(
    network: Network, plans: dict[Matrix, Plan], structures: list[_Structure], batch: Arrays
) -> None:
    """No gradient reaches their queries, keys and values, however those are grouped or rotated."""
    if not structures:
        return
    kernels = kernels_of(network)
    before = network.gradients(batch, kernels, 0)[1]
    for each in structures:
        index = network.matrices.index(each.consumer)
        kernels[index] *= tf.cast(plans[each.consumer].live[0][:, None], tf.float32)
    after = network.gradients(batch, kernels, 0)[1]
    producers = {matrix for each in structures for matrix in each.producers}
    for matrix, old, new in zip(network.matrix_of.values(), before, after, strict=True):
        if matrix not in producers:
            continue
        # An output that this batch never reached stays, unless it was pruned before.
        is_unseen = ~as_rows(old).any(0) & matrix.weights().any(0)
        if (alive := as_rows(new).any(0) | is_unseen).any():
            plans[matrix].live[1] &= alive


class _Prices:
    """Of one matrix's blocks: the error per weight of removing each.

    They start as that of removing a block alone. That is a lower bound, and near zero for every
    block where inputs are redundant, so a column that may lose a block is priced again, in turn.
    """

    def __init__(self, plan: Plan, own: Statistics) -> None:
        self._plan, self._own = plan, own
        self._rows, self._columns = plan.rows()[1], plan.runs(1)
        self.sizes = np.outer([*map(len, self._rows)], [*map(len, self._columns)])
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
    density: float,
    progress: Callable[[float], None],
) -> None:
    prices = []
    for matrix, plan in plans.items():
        prices.append(_Prices(plan, statistics[matrix]))
        progress(len(prices) / len(plans) / 3)
    size, done = np.concatenate([each.sizes.ravel() for each in prices]), 1 / 3
    while True:
        price = np.concatenate([each.ranks() for each in prices])
        order, kept = np.argsort(-price, kind="stable"), np.isinf(price)
        kept[order[np.cumsum(size[order]) <= density * sum(m.size for m in plans)]] = True
        limit, is_final = price[~kept].max(initial=-1), True
        for each in prices:
            is_final &= not each.refine(limit)
            progress(done := done + (1 - done) / (2 * len(prices)))
        if is_final:
            break
    parts = np.split(kept, np.cumsum([each.sizes.size for each in prices])[:-1])
    for plan, part, each in zip(plans.values(), parts, prices, strict=True):
        plan.kept = part.reshape(each.sizes.shape)
