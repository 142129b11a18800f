"""Which units, heads and features of heads to keep, under one budget."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import tensorflow as tf

from tf_blocksparse.graph.rules.units import attention_before, units_before
from tf_blocksparse.pruning._examples import Arrays
from tf_blocksparse.pruning._heads import Heads
from tf_blocksparse.pruning._least_squares import Array, eliminate, falling
from tf_blocksparse.pruning._matrices import Matrix, Stored, upstream
from tf_blocksparse.pruning._network import Network, as_rows
from tf_blocksparse.pruning._plan import Plan
from tf_blocksparse.pruning._statistics import Statistics, kernels_of


class _Options(NamedTuple):
    """Ways to narrow a structure, from the smallest up, and a function that takes one."""

    weights: Array
    gains: Array
    take: Callable[[int], None]


@dataclasses.dataclass
class _Structure:
    consumer: Matrix
    producers: list[Matrix]
    groups: Array  # of the consumer's inputs, which go together
    is_heads: bool = False
    # If its units can be reordered, the biases and the like that must move with them.
    companions: list[Stored] | None = None

    @property
    def size(self) -> int:
        return sum(matrix.size for matrix in (self.consumer, *self.producers))


def _structure(network: Network, matrix: Matrix, side: int) -> _Structure | None:
    units = units_before(matrix.nodes[0]) if len(matrix.nodes) == 1 else None
    if units is None:
        return None
    inputs, heads = np.arange(matrix.shape[-2]), attention_before(matrix.nodes[0])
    nodes = upstream(heads[0].inputs[:3]) if heads else units.producers
    producers = [m for m in network.matrices if len(m.nodes) == 1 and m.nodes[0] in nodes]
    if heads:
        return _Structure(matrix, producers, inputs.reshape(-1, heads[2].count), is_heads=True)
    constants = [edge.value.constant for edge in units.ends if edge.value.constant]
    if len(producers) < len(nodes) or len(constants) < len(units.ends):
        return None
    if any(producer.shape[-1] != len(inputs) for producer in producers):
        return None
    readers = [edge.reader for edge in units.ends]
    found = [network.variables.by_feature(each, len(inputs), readers) for each in constants]
    if None not in found:
        companions = {id(each.variable): each for part in found for each in part or ()}
        return _Structure(matrix, producers, inputs[:, None], companions=[*companions.values()])
    return None if len(inputs) % side else _Structure(matrix, producers, inputs.reshape(-1, side))


def _fewer_units(
    structure: _Structure, plans: dict[Matrix, Plan], own: Statistics, side: int
) -> _Options:
    matrix, groups = structure.consumer, structure.groups
    # Those that an earlier pruning removed need no ranking.
    is_live = np.asarray(abs(matrix.weights()).max(1)[matrix.rows(groups)].max(1) > 0)
    is_live[0] |= not is_live.any()
    groups, gone = groups[is_live], groups[~is_live].ravel()
    eliminated = eliminate(own.gram, own.weigh(matrix.weights()), matrix.rows(groups))
    order, costs = map(np.array, zip(*eliminated, strict=True))
    ranking = np.concatenate([groups[order[::-1]].ravel(), gone])
    # From the best unit on, so that what stays is whole blocks.
    step = groups.shape[1] if structure.companions is None else side
    counts = np.array([*range(step, groups.size, step), groups.size])

    def take(option: int) -> None:
        producers = () if structure.is_heads else structure.producers
        for each, axis in (matrix, 0), *((each, 1) for each in producers):
            plans[each].live[axis][ranking[counts[option] :]] = False
            if structure.companions is not None:
                plans[each].orders[axis] = ranking

    gains = costs[::-1].cumsum()[counts // groups.shape[1] - 1]
    return _Options(counts * (structure.size / matrix.shape[-2]), gains, take)


def _smaller_heads(
    structure: _Structure,
    heads: Heads,
    plans: dict[Matrix, Plan],
    statistics: dict[Matrix, Statistics],
    side: int,
) -> _Options:
    sizes = heads.sizes(statistics, side, structure.size - heads.value.size - heads.output.size)

    def take(option: int) -> None:
        size = sizes[option]

        def kept(features: int, first: int) -> Array:
            mask = np.zeros((heads.count, features // heads.count), bool)
            mask[size.heads, :first] = True
            return mask.ravel()

        for matrix, axis in (heads.output, 0), (heads.value, 1):
            plans[matrix].live[axis] &= kept(matrix.shape[axis], size.value_size)
        for matrix in heads.scores:
            plans[matrix].silenced = ~kept(matrix.shape[1], size.key_size)
            plans[matrix].live[1] &= ~plans[matrix].silenced

    return _Options(np.array([s.weights for s in sizes]), np.array([s.gain for s in sizes]), take)


def narrow(
    network: Network,
    heads: dict[Matrix, Heads],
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
    options = []
    for index, each in enumerate(structures):
        if each.consumer in heads:
            options.append(_smaller_heads(each, heads[each.consumer], plans, statistics, side))
        else:
            options.append(_fewer_units(each, plans, statistics[each.consumer], side))
        weights, gains, _ = options[-1]
        spare -= each.size - weights[-1]
        freed = np.diff(weights)
        prices = enumerate(falling(np.diff(gains), freed))
        steps += [(price, -option, freed[option], index) for option, price in prices]
        progress((index + 1) / len(structures))
    taken = [-1] * len(options)
    for _, option, size, index in sorted(steps):
        if (spare := spare - size) < 0:
            break
        taken[index] = -option
    for own, option in zip(options, taken, strict=True):
        own.take(option)
    _follow_dead_heads(network, plans, [s for s in structures if s.is_heads], batch)
    return [
        (stored, plans[each.consumer].orders[0])
        for each in structures
        for stored in each.companions or ()
    ]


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
