"""Makes an attention's heads smaller, by removing the features that none of them uses.

`prune` leaves such features as zeros in the weights. A feature of the queries and keys is dead if,
in each head, one of the two projections gives zero for it. A feature of the values is dead if the
next product gives it no weight in any head. `units.py` does the narrowing itself.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from tf_blocksparse.graph._context import Context
from tf_blocksparse.graph.ir import stock_ops
from tf_blocksparse.graph.ir.axes import Place
from tf_blocksparse.graph.ir.constants import Array
from tf_blocksparse.graph.ir.graph import Graph, Node
from tf_blocksparse.graph.rules import units
from tf_blocksparse.graph.rules.units import Edge, Units, linear_of


class Projection(NamedTuple):
    """The product that makes the queries, keys or values: one output for each feature, in order."""

    product: Node
    biases: int  # how many constants are added on the way


def _features(attention: Node, index: int) -> Edge:
    size = attention.inputs[index].axes[3]
    assert isinstance(size, int)
    return Edge(attention, index, Place(3, size))


def projection(attention: Node, index: int) -> Projection | None:
    """The projection of the attention's queries (0), keys (1) or values (2).

    It is None unless only biases, scales and ops that move elements lie between the two.
    """
    _, _, heads, size = attention.inputs[index].axes
    assert isinstance(heads, int) and isinstance(size, int)
    by_feature = Units.behind(_features(attention, index))
    by_head = Units.behind(Edge(attention, index, Place(2, heads)))
    if not by_feature or not by_head or len(by_feature.producers) != 1:
        return None
    (product,) = by_feature.producers
    y = product.outputs[0]
    is_in_order = by_feature.places[y].width == 1 and y.axes[-1] == heads * size
    if not is_in_order or (heads > 1 and by_head.places.get(y) != Place(y.rank - 1, heads, size)):
        return None
    biases = 0
    for value in by_feature.places.keys() - {y}:
        if value.op in stock_ops.ADDITIONS and any(x.constant for x in value.inputs):
            biases += 1
        elif not (
            stock_ops.is_reshape(value.node)
            or stock_ops.scaled(value)
            or value.op in ("BroadcastTo", "Cast", "GatherV2", "Transpose")
        ):
            return None
    return Projection(product, biases)


def attention_read_by(consumer: Node) -> Node | None:
    """The attention whose features are this product's inputs, in order and with no other reader."""
    if not (found := units.attention_before(consumer)):
        return None
    y = found.attention.outputs[0]
    for place, axis in (found.heads, 2), (found.features, 3):
        between = Units.behind(Edge(consumer, 0, place))
        if not between or y not in between.places:
            return None
        is_only_head = axis == 2 and place.count == 1  # which may be found on any axis
        if between.places[y].axis != axis and not is_only_head:
            return None
    return found.attention


def _nonzero_outputs(found: Projection | None, context: Context) -> Array | None:
    """Booleans for the outputs of a projection that may differ from zero, if that is known."""
    linear = linear_of(found.product) if found and not found.biases else None
    if linear is None or linear.activation:
        return None
    live = units.live_features(linear.weight, -1, context)
    return live | (linear.bias.array() != 0) if linear.bias else live


def _narrow_scores(attention: Node, context: Context) -> int:
    """Removes the dead features of the queries and keys, and returns their number."""
    query, key = (_nonzero_outputs(projection(attention, index), context) for index in (0, 1))
    if query is None or key is None or len(query) != len(key):
        return 0
    edges = _features(attention, 0), _features(attention, 1)
    live, size = units.live_units(query & key, edges[0].place), edges[0].place.count
    if not 0 < len(live) < size or not (found := Units.behind(*edges)):
        return 0
    (result,) = attention.outputs
    copy = attention.copy([*found.narrowed_inputs(live), *attention.inputs[2:]], [result.shape])
    result.replace(copy.outputs[0])
    return len(query) // size * (size - len(live))


def _narrow_values(consumer: Node, context: Context) -> int:
    """Removes the dead features of the values that a product reads, and returns their number."""
    linear, before = linear_of(consumer), units.attention_before(consumer)
    if not (linear and before):
        return 0
    features, place = units.live_features(linear.weight, -2, context), before.features
    live = units.live_units(features, place)
    if not 0 < len(live) < place.count:
        return 0
    found = Units.behind(Edge(consumer, 0, place))
    if not found or not found.producers:
        return 0
    units.narrow_inputs(found, live)
    return int(np.sum(~np.isin(place.unit_of_each(len(features)), live)))


def remove_dead_features(graph: Graph, context: Context) -> None:
    for op, narrow in ("Attention", _narrow_scores), ("Linear", _narrow_values):
        # From the last back, since a copy replaces the nodes before it.
        for node in reversed([node for node in graph.walk() if node.op == op]):
            if node.outputs[0].readers and (removed := narrow(node, context)):
                graph.refresh()
                context.notes.gained("features that no head uses: removed", removed)
