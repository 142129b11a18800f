"""Puts other weights in the place of a model's own, as `prune` does for a function.

A weight is known by its values, which serves variables, captured tensors and constants alike.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Hashable, Iterator

import tensorflow as tf

from tf_blocksparse.graph._context import Context
from tf_blocksparse.graph.ir.constants import Constant
from tf_blocksparse.graph.ir.graph import Graph, Value


def _by_value(graph: Graph) -> Iterator[tuple[Value, Constant]]:
    """Yields each weight of two or more floats, with a constant whose key is their hash."""
    for value in dict.fromkeys(x for node in graph.walk() for x in node.inputs):
        if not value.dtype.is_floating or (value.size or 0) < 2:
            continue
        if value.constant:
            name = value.constant.name or value.readers[0].name  # A captured tensor has none.
            yield value, Constant.of(value.constant.array(), name=name)
        elif value.node and value.op == "Const":
            array = tf.make_ndarray(value.node.attributes["value"].tensor)
            yield value, Constant.of(array, name=value.node.name)


def weights_in(graph: Graph) -> tuple[list[Constant], NewWeights]:
    """Makes the graph read each weight as a constant whose key stands for its values.

    Each gets that key as its `variable` too, so that equal ones count as one shared weight.
    Returns those constants, and a pass that has seen them but replaces none yet.
    """
    found: dict[Hashable, Constant] = {}
    seen = set()
    for value, constant in list(_by_value(graph)):
        if value.constant:
            seen.add(constant.key)
        constant.variable = constant.key
        value.replace(Value.of(found.setdefault(constant.key, constant)))
    graph.refresh()
    return list(found.values()), NewWeights(frozenset(seen))


@dataclasses.dataclass
class NewWeights:
    """The pass that replaces weights. `by_key` has the new ones, by the old values' keys."""

    seen: frozenset[Hashable]  # the keys of the variables that pruning took account of
    by_key: dict[Hashable, Constant] = dataclasses.field(default_factory=dict)

    def __call__(self, graph: Graph, context: Context) -> None:
        for value, own in list(_by_value(graph)):
            if own.key in self.by_key:
                value.replace(Value.of(self.by_key[own.key]))
            elif value.constant and value.rank > 1 and own.key not in self.seen:
                raise ValueError(
                    f"prune: this call reads the weight '{own.name}', which no call on the data "
                    "did, and which may expect units that are gone. Prune with data for this call."
                )
