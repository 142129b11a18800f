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
    """Each value that holds several floats, with a constant whose key stands for them."""
    for value in dict.fromkeys(x for node in graph.walk() for x in node.inputs):
        if not value.dtype.is_floating or (value.size or 0) < 2:
            continue
        if value.constant:
            yield value, Constant.of(value.constant.array(), name=value.constant.name)
        elif value.node and value.op == "Const":
            array = tf.make_ndarray(value.node.attributes["value"].tensor)
            yield value, Constant.of(array, name=value.node.name)


def weights_in(graph: Graph) -> list[Constant]:
    """Gives each its key as its `variable` too, so that equal ones count as one shared weight."""
    found: dict[Hashable, Constant] = {}
    for value, constant in list(_by_value(graph)):
        constant.variable = constant.key
        value.replace(Value.of(found.setdefault(constant.key, constant)))
    graph.refresh()
    return list(found.values())


@dataclasses.dataclass
class NewWeights:
    seen: frozenset[Hashable] = (
        frozenset()
    )  # the keys of the variables that pruning took account of
    by_key: dict[Hashable, Constant] = dataclasses.field(default_factory=dict)

    @classmethod
    def for_graph(cls, graph: Graph) -> NewWeights:
        return cls(frozenset(own.key for value, own in _by_value(graph) if value.constant))

    def __call__(self, graph: Graph, context: Context) -> None:
        for value, own in list(_by_value(graph)):
            if own.key in self.by_key:
                value.replace(Value.of(self.by_key[own.key]))
            elif value.constant and value.rank > 1 and own.key not in self.seen:
                raise ValueError(
                    f"prune: this call reads the weight '{own.name}', which no call on the data "
                    "did, and which may expect units that are gone. Prune with data for this call."
                )
