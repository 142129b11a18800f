"""The layers that get narrower together: those that make some units, and those that read them."""

from __future__ import annotations

import dataclasses
from collections.abc import Collection

import numpy as np

from tf_blocksparse.graph.ir.graph import Node
from tf_blocksparse.graph.ir.operations import Linear
from tf_blocksparse.graph.rules.units import Units, attention_before, shared_units, units_before
from tf_blocksparse.pruning._least_squares import Array
from tf_blocksparse.pruning._matrices import Matrix, upstream
from tf_blocksparse.pruning._network import Network
from tf_blocksparse.pruning._weights import StoredWeight


@dataclasses.dataclass(eq=False)
class Structure:
    """Some units, with the matrices that make them and the matrices that read them."""

    consumers: list[Matrix]  # several, for a residual stream or squeeze-and-excitation
    producers: list[Matrix]
    groups: Array  # Each row lists inputs of the consumers that can only be removed together.
    is_heads: bool = False
    # If its units can be reordered, the biases and the like that must move with them.
    companions: list[StoredWeight] | None = None

    @property
    def matrices(self) -> list[Matrix]:
        return [*self.consumers, *self.producers]

    @property
    def may_vanish(self) -> bool:
        """Whether all its units may be removed, which holds where it ends a residual branch."""
        return len(self.consumers) == 1 and self.consumers[0].is_branch


def find_structures(network: Network, block_size: int) -> list[Structure]:
    found: list[Structure] = []
    for matrix in network.matrices:
        is_new = len(matrix.nodes) == 1 and not any(matrix in each.consumers for each in found)
        if is_new and (structure := _structure(network, matrix, block_size)):
            found.append(structure)
    return found


def _structure(network: Network, matrix: Matrix, block_size: int) -> Structure | None:
    """The structure whose units this matrix reads, if all its layers can be narrowed."""
    (node,), inputs = matrix.nodes, np.arange(matrix.shape[-2])
    heads = attention_before(node)
    units = (None if heads else shared_units(node)) or units_before(node)
    if units is None:
        return None
    nodes = upstream(heads.attention.inputs[:3]) if heads else units.producers
    readers = [edge.reader for edge in units.consumers]
    producers, consumers = _matrices_of(network, nodes), _matrices_of(network, readers)
    if heads:
        by_head = inputs.reshape(-1, heads.features.count)
        return Structure(consumers, producers, by_head, is_heads=True)
    if len(producers) < len(nodes) or len(consumers) < len(readers):
        return None
    if any(not edge.value.constant for edge in units.ends):
        return None
    if any(producer.shape[-1] != len(inputs) for producer in producers):
        return None
    if (companions := _companions(network, units, len(inputs))) is not None:
        return Structure(consumers, producers, inputs[:, None], companions=companions)
    if len(inputs) % block_size:
        return None
    # Units that cannot be reordered go in whole blocks.
    return Structure(consumers, producers, inputs.reshape(-1, block_size))


def _matrices_of(network: Network, nodes: Collection[Node]) -> list[Matrix]:
    """The matrices of these nodes, without any that is shared."""
    return [m for m in network.matrices if len(m.nodes) == 1 and m.nodes[0] in nodes]


def _companions(network: Network, units: Units, count: int) -> list[StoredWeight] | None:
    """The other weights that have the units on their last axis, if all can be reordered."""
    weights, readers = network.weights, [edge.reader for edge in units.ends]
    found: list[StoredWeight] = []
    for constant in filter(None, (edge.value.constant for edge in units.ends)):
        if (parts := weights.by_feature(constant, count, readers)) is None:
            return None
        found += parts
    for node in filter(None, (value.node for value in units.places)):
        if isinstance(node.operation, Linear) and node.operation.is_depthwise:
            if isinstance(filters := weights.stored(node.operation.weight, [node]), str):
                return None
            found.append(filters)
    return list({each.weight: each for each in found}.values())
