"""Which units, heads, features of heads and whole branches to keep, under one budget."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable

import numpy as np
import tensorflow as tf

from tf_blocksparse.pruning._costs import Costs
from tf_blocksparse.pruning._examples import Arrays
from tf_blocksparse.pruning._heads import Heads
from tf_blocksparse.pruning._least_squares import Array, eliminate
from tf_blocksparse.pruning._matrices import Matrix
from tf_blocksparse.pruning._network import Network, as_rows
from tf_blocksparse.pruning._plan import Plan
from tf_blocksparse.pruning._statistics import Statistics, kernels_of
from tf_blocksparse.pruning._structures import Structure
from tf_blocksparse.pruning._weights import Stored

Side = tuple[Matrix, int]  # its inputs (0) or its outputs (1)
# The estimate is of small changes, and understates the harm of removing a whole branch.
_CAUTION = 2


@dataclasses.dataclass(eq=False)
class _Options:
    """Ways to narrow a structure, from nothing at all up to what it is now."""

    structure: Structure
    widths: dict[Side, Array]
    gains: Array  # how much less the outputs' squared error is than with nothing
    take: Callable[[int], None]
    chosen: int = -1


def _fewer_units(
    structure: Structure, plans: dict[Matrix, Plan], statistics: dict[Matrix, Statistics], side: int
) -> _Options:
    groups, consumers = structure.groups, structure.consumers
    weights = [matrix.weights() for matrix in consumers]
    # Those that an earlier pruning removed need no ranking.
    pairs = zip(consumers, weights, strict=True)
    is_live = np.logical_or.reduce([np.asarray(w.any(1))[m.rows(groups)].any(1) for m, w in pairs])
    is_live[0] |= not is_live.any()
    groups, gone = groups[is_live], groups[~is_live].ravel()
    problems = [
        (statistics[m].gram, statistics[m].weigh(w), m.rows(groups))
        for m, w in zip(consumers, weights, strict=True)
    ]
    order, costs = map(np.array, zip(*eliminate(*problems), strict=True))
    ranking = np.concatenate([groups[order[::-1]].ravel(), gone])
    # From the best unit on, so that what stays is whole blocks.
    step = groups.shape[1] if structure.companions is None else side
    counts = np.array([*range(0, groups.size, step), groups.size])
    sides = [(m, 0) for m in consumers] + [(m, 1) for m in structure.producers]

    def take(option: int) -> None:
        # Which outputs make a head is found later.
        for matrix, axis in sides[:1] if structure.is_heads else sides:
            plans[matrix].live[axis][ranking[counts[option] :]] = False
            if structure.companions is not None:
                plans[matrix].orders[axis] = ranking

    gains = np.append(0, costs[::-1].cumsum())[counts // groups.shape[1]]
    shares = counts / structure.groups.size
    return _Options(structure, {(m, a): shares * m.shape[a - 2] for m, a in sides}, gains, take)


def _smaller_heads(
    structure: Structure,
    heads: Heads,
    plans: dict[Matrix, Plan],
    statistics: dict[Matrix, Statistics],
    side: int,
) -> _Options:
    others = [matrix for matrix in structure.producers if matrix is not heads.value]
    sizes = heads.sizes(statistics, side, sum(matrix.size for matrix in others))

    def take(option: int) -> None:
        size = sizes[option]

        def kept(features: int, width: int, first: int) -> Array:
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
    """A layer costs its inputs times its outputs, so each step changes what its neighbours save."""

    def __init__(self, options: list[_Options], costs: Costs) -> None:
        self._options, self._costs = options, costs
        self._matrices = dict.fromkeys(m for own in options for m in own.structure.matrices)
        self._widths: dict[Side, float] = {
            (matrix, axis): matrix.shape[axis - 2] for matrix in self._matrices for axis in (0, 1)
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
        for other in self._options if option == 0 else ():  # What only that branch read goes too.
            is_read = any(self._widths[m, 1] for m in other.structure.consumers)
            if other.chosen > 0 and not is_read:
                self._choose(other, 0)

    def _steps_of(self, own: _Options) -> tuple[Array, Array]:
        """For each smaller option, the harm for each unit of cost saved, and that saving."""
        if own not in self._steps:
            costs = self._cost(own.structure.matrices, own.widths)
            saved, harms = (x[own.chosen] - x[: own.chosen] for x in (costs, own.gains))
            harms[:1] = harms[:1] * _CAUTION if own.structure.may_vanish else np.inf
            self._steps[own] = np.where(saved > 0, harms / np.maximum(saved, 1e-9), np.inf), saved
        return self._steps[own]

    def _cheapest(self, most: float) -> tuple[float, _Options | None, int]:
        best: tuple[float, _Options | None, int] = np.inf, None, 0
        for own in self._options:
            prices, saved = self._steps_of(own)
            prices = np.where(saved <= most, prices, np.inf)
            if len(prices) and prices.min() < best[0]:
                best = prices.min(), own, int(prices.argmin())
        return best

    def come_near(self, budget: float) -> None:
        """From above. It stops where the steps that still fit are far dearer than the next one."""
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
) -> list[tuple[Stored, Array]]:
    """Until the structures cost about `budget`. Gives each other weight's new order."""
    options, side = [], next(iter(plans.values())).side
    for each in structures:
        if each.consumers[0] in heads:
            options.append(_smaller_heads(each, heads[each.consumers[0]], plans, statistics, side))
        else:
            options.append(_fewer_units(each, plans, statistics, side))
        progress(len(options) / len(structures))
    _Choice(options, costs).come_near(budget)
    for own in options:
        own.take(own.chosen)
        for matrix in own.structure.producers if own.chosen == 0 else ():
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
    """No gradient reaches their queries, keys and values, however those are grouped or rotated."""
    if not structures:
        return
    kernels = kernels_of(network)
    before = network.gradients(batch, kernels, 0)[1]
    for (consumer,) in (each.consumers for each in structures):
        live = plans[consumer].live[0]
        # Without its attention, a layer might hide from the gradient what another one makes.
        kernels[network.matrices.index(consumer)] *= tf.cast(
            live[:, None] | ~live.any(), tf.float32
        )
    after = network.gradients(batch, kernels, 0)[1]
    producers = {matrix for each in structures for matrix in each.producers}
    for matrix, old, new in zip(network.matrix_of.values(), before, after, strict=True):
        if matrix not in producers:
            continue
        # An output that this batch never reached stays, unless it was pruned before.
        is_unseen = ~as_rows(old).any(0) & matrix.weights().any(0)
        if (alive := as_rows(new).any(0) | is_unseen).any():
            plans[matrix].live[1] &= alive
