"""Chooses which units, heads, features of heads and whole branches to keep, under one budget.

Each structure lists its options, from keeping nothing up to keeping all, with what each is worth.
All structures start whole. Then the step that adds the least error for the cost that it saves is
taken, again and again, until the budget is reached.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Callable

import numpy as np
import tensorflow as tf

from tf_blocksparse.pruning._costs import Costs
from tf_blocksparse.pruning._heads import Heads
from tf_blocksparse.pruning._least_squares import Array, eliminate
from tf_blocksparse.pruning._matrices import Matrix
from tf_blocksparse.pruning._network import Network, as_rows
from tf_blocksparse.pruning._plan import Plan
from tf_blocksparse.pruning._statistics import Statistics, kernels_of
from tf_blocksparse.pruning._structures import Structure
from tf_blocksparse.pruning._subjects import Arrays
from tf_blocksparse.pruning._weights import StoredWeight

Side = tuple[Matrix, int]  # a matrix's inputs (0) or its outputs (1)
# The estimate is of small changes, and understates the harm of removing a whole branch.
_BRANCH_CAUTION = 2


@dataclasses.dataclass(eq=False)
class _Options:
    """The ways to narrow a structure. Option 0 keeps nothing, and the last keeps all."""

    structure: Structure
    widths: dict[Side, Array]  # what each option leaves of each side that it narrows
    gains: Array  # for each, how much less the outputs' squared error is than with nothing
    take: Callable[[int], None]  # writes an option into the plans
    chosen: int = -1


def _rank_groups(structure: Structure, statistics: dict[Matrix, Statistics]) -> tuple[Array, Array]:
    """The structure's features from the best to the worst, and what each live group is worth."""
    groups, consumers = structure.groups, structure.consumers
    weights = {matrix: matrix.weights() for matrix in consumers}
    # The groups that an earlier pruning removed need no ranking, and come last.
    is_live = np.zeros(len(groups), bool)
    for matrix in consumers:
        is_live |= np.asarray(weights[matrix].any(1))[matrix.rows(groups)].any(1)
    if not is_live.any():
        is_live[0] = True
    live, gone = groups[is_live], groups[~is_live]
    layers = [
        (statistics[m].gram, statistics[m].weigh(weights[m]), m.rows(live)) for m in consumers
    ]
    worst_first, costs = map(np.array, zip(*eliminate(*layers), strict=True))
    return np.concatenate([live[worst_first[::-1]].ravel(), gone.ravel()]), costs[::-1]


def _fewer_units(
    structure: Structure,
    plans: dict[Matrix, Plan],
    statistics: dict[Matrix, Statistics],
    block_size: int,
) -> _Options:
    """The options for a structure of plain units. Each keeps some number of the best ones."""
    ranking, worth = _rank_groups(structure, statistics)
    group_size = structure.groups.shape[1]
    live_features = len(worth) * group_size
    # Units that can be reordered are sorted, and go a block at a time, so that whole blocks stay.
    can_reorder = structure.companions is not None
    step = block_size if can_reorder else group_size
    counts = np.array([*range(0, live_features, step), live_features])
    sides = [(m, 0) for m in structure.consumers] + [(m, 1) for m in structure.producers]

    def take(option: int) -> None:
        # For heads, `_follow_dead_heads` finds later which outputs of the producers go.
        for matrix, axis in sides[:1] if structure.is_heads else sides:
            plans[matrix].live[axis][ranking[counts[option] :]] = False
            if can_reorder:
                plans[matrix].orders[axis] = ranking

    gains = np.append(0, worth.cumsum())[counts // group_size]
    shares = counts / structure.groups.size
    widths = {(matrix, axis): shares * matrix.shape[-2:][axis] for matrix, axis in sides}
    return _Options(structure, widths, gains, take)


def _smaller_heads(
    structure: Structure,
    heads: Heads,
    plans: dict[Matrix, Plan],
    statistics: dict[Matrix, Statistics],
    block_size: int,
) -> _Options:
    """The options that keep fewer heads, or fewer features of each. This changes their bases."""
    others = [matrix for matrix in structure.producers if matrix is not heads.value]
    importance = heads.reorder(statistics, block_size)
    sizes = heads.options(importance, block_size, sum(matrix.size for matrix in others))

    def take(option: int) -> None:
        size = sizes[option]

        def kept(features: int, width: int, first: int) -> Array:
            """Marks the `first` features of each head that stays. A head has `width`."""
            mask = np.zeros((heads.count, features // heads.count // width, width), bool)
            mask[size.heads, :, :first] = True
            return mask.ravel()

        for matrix, axis in (heads.output, 0), (heads.value, 1):
            plans[matrix].live[axis] &= kept(matrix.shape[axis], heads.value_size, size.value_size)
        for matrix in heads.scores:
            width = matrix.shape[1]
            plans[matrix].silenced = ~kept(width, width // heads.count, size.key_size)
            plans[matrix].live[1] &= ~plans[matrix].silenced

    shares = np.array([len(size.heads) / heads.count for size in sizes])
    values = shares * [size.value_size / heads.value_size for size in sizes]
    widths = {(m, a): values * m.shape[a] for m, a in ((heads.output, 0), (heads.value, 1))}
    for matrix in others:
        of_keys = np.array([heads.count * size.key_size for size in sizes])
        widths[matrix, 1] = shares * (of_keys if heads.scores else matrix.shape[-1])
    return _Options(structure, widths, np.array([size.gain for size in sizes]), take)


class _Choice:
    """Chooses an option for each structure.

    A layer costs its inputs times its outputs, so each step changes what its neighbours' steps
    save.
    """

    def __init__(self, options: list[_Options], costs: Costs) -> None:
        self._options, self._costs = options, costs
        self._matrices = dict.fromkeys(m for own in options for m in own.structure.matrices)
        self._widths: dict[Side, float] = {
            (matrix, axis): width
            for matrix in self._matrices
            for axis, width in enumerate(matrix.shape[-2:])
        }
        self._steps: dict[_Options, tuple[Array, Array]] = {}
        for own in options:
            self._choose(own, len(own.gains) - 1)

    def _cost(self, matrices: list[Matrix], changed: dict[Side, Array]) -> Array:
        def width(side: Side) -> Array | float:
            return changed.get(side, self._widths[side])

        return np.asarray(sum(self._costs.of(m, width((m, 0)), width((m, 1))) for m in matrices))

    def cost(self) -> float:
        return float(self._cost(list(self._matrices), {}))

    def _choose(self, own: _Options, option: int) -> None:
        own.chosen = option
        self._widths |= {side: widths[option] for side, widths in own.widths.items()}
        for other in self._options:
            if not set(other.structure.matrices).isdisjoint(own.structure.matrices):
                self._steps.pop(other, None)
        if option > 0:
            return
        for other in self._options:  # What only the removed branch read goes too.
            is_read = any(self._widths[m, 1] for m in other.structure.consumers)
            if other.chosen > 0 and not is_read:
                self._choose(other, 0)

    def _steps_of(self, own: _Options) -> tuple[Array, Array]:
        """For each smaller option, the harm for each unit of cost saved, and that saving."""
        if own not in self._steps:
            costs = self._cost(own.structure.matrices, own.widths)
            saved = costs[own.chosen] - costs[: own.chosen]
            harms = own.gains[own.chosen] - own.gains[: own.chosen]
            # Option 0 removes the whole structure, which only a branch allows.
            if own.structure.may_vanish:
                harms[:1] *= _BRANCH_CAUTION
            else:
                harms[:1] = np.inf
            self._steps[own] = np.where(saved > 0, harms / np.maximum(saved, 1e-9), np.inf), saved
        return self._steps[own]

    def _cheapest(self, most: float) -> tuple[float, _Options | None, int]:
        """The price, the structure and the option of the best step that saves at most `most`."""
        best: tuple[float, _Options | None, int] = np.inf, None, 0
        for own in self._options:
            prices, saved = self._steps_of(own)
            prices = np.where(saved <= most, prices, np.inf)
            if len(prices) and prices.min() < best[0]:
                best = prices.min(), own, int(prices.argmin())
        return best

    def shrink_to(self, budget: float) -> None:
        """Takes the cheapest steps, and never goes under the budget.

        It stops early if the steps that still fit are far dearer than the best one that does not.
        """
        while True:
            price, own, option = self._cheapest(self.cost() - budget)
            if own is None or price > 2 * self._cheapest(np.inf)[0] + 1e-30:
                return
            self._choose(own, option)


def narrow(
    network: Network,
    structures: list[Structure],
    heads: dict[Matrix, Heads],
    plans: dict[Matrix, Plan],
    statistics: dict[Matrix, Statistics],
    batch: Arrays,
    costs: Costs,
    budget: float,
    progress: Callable[[float], None],
) -> list[tuple[StoredWeight, Array]]:
    """Narrows the plans until the structures cost about `budget`.

    Returns the other weights that must be reordered with their units, each with its new order.
    """
    block_size = next(iter(plans.values())).block_size
    options = []
    for each in structures:
        if own_heads := heads.get(each.consumers[0]):
            options.append(_smaller_heads(each, own_heads, plans, statistics, block_size))
        else:
            options.append(_fewer_units(each, plans, statistics, block_size))
        progress(len(options) / len(structures))
    _Choice(options, costs).shrink_to(budget)
    for own in options:
        own.take(own.chosen)
        if own.chosen == 0:
            for matrix in own.structure.producers:
                plans[matrix].live[1][:] = False
    _follow_dead_heads(network, plans, [s for s in structures if s.is_heads], batch)
    return [
        (stored, plans[each.consumers[0]].orders[0])
        for each in structures
        for stored in each.companions or ()
    ]


def _follow_dead_heads(
    network: Network, plans: dict[Matrix, Plan], structures: list[Structure], batch: Arrays
) -> None:
    """Marks as dead the queries, keys and values of the heads that were removed.

    They are found as those that no gradient reaches any more, which works however the model groups
    or rotates them.
    """
    if not structures:
        return
    kernels = kernels_of(network)
    before = network.gradients(batch, kernels, 0)[1]
    for (consumer,) in (each.consumers for each in structures):
        live = plans[consumer].live[0]
        # An attention that is removed entirely keeps its weights here. Without it, the gradient
        # might not reach what another layer makes.
        if live.any():
            kernels[network.matrices.index(consumer)] *= tf.cast(live[:, None], tf.float32)
    after = network.gradients(batch, kernels, 0)[1]
    producers = {matrix for each in structures for matrix in each.producers}
    for matrix, old, new in zip(network.matrix_of.values(), before, after, strict=True):
        if matrix not in producers:
            continue
        # An output that this batch never reached stays, unless it was pruned before.
        is_unseen = ~as_rows(old).any(0) & matrix.weights().any(0)
        if (alive := as_rows(new).any(0) | is_unseen).any():
            plans[matrix].live[1] &= alive
