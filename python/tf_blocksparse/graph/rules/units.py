"""Removes the units that the next layer gives no weight, as `prune` leaves them.

A unit is a hidden feature, a convolution's channel, a head, or one feature of every head. In
grouped-query attention, heads that share keys are one unit. The layers that make the units are
producers, and those that read them are consumers.

Pattern: a consumer whose weights are all zeros for some of its inputs. Check: the axis rules of
`ir/axes.py` lead from there back to the producers, through ops that keep the units apart. Build:
copies of the producers, the ops between and the consumers, with only the live units.
"""

from __future__ import annotations

import dataclasses
from typing import NamedTuple

import numpy as np

from tf_blocksparse.graph._context import Context
from tf_blocksparse.graph.ir import build, stock_ops
from tf_blocksparse.graph.ir.axes import Place, places_in_inputs
from tf_blocksparse.graph.ir.constants import Array, Constant
from tf_blocksparse.graph.ir.graph import Graph, Node, Value
from tf_blocksparse.graph.ir.operations import Linear
from tf_blocksparse.graph.rules.simplify import is_own_size
from tf_blocksparse.layouts._tiling import TILE


class Edge(NamedTuple):
    """One input of a node, and where it has the units."""

    reader: Node
    input: int
    place: Place

    @property
    def value(self) -> Value:
        return self.reader.inputs[self.input]


def linear_of(node: Node | None) -> Linear | None:
    """The node's `Linear`, if it is a product or an ungrouped convolution.

    The weight of either has the inputs and the outputs as its last two axes.
    """
    operation = node.operation if node else None
    if isinstance(operation, Linear) and operation.kind != "experts" and operation.groups == 1:
        return operation
    return None


@dataclasses.dataclass
class Units:
    """All that lies between some consumers' inputs and the layers that make them."""

    consumers: list[Edge]
    places: dict[Value, Place] = dataclasses.field(default_factory=dict)  # of the values between
    edges: list[Edge] = dataclasses.field(default_factory=list)  # that lead to those values
    producers: list[Node] = dataclasses.field(default_factory=list)
    # Edges at which the walk stops: their values are constant, read elsewhere or made in an unknown
    # way. Narrowing gathers the live units from those.
    ends: list[Edge] = dataclasses.field(default_factory=list)

    @classmethod
    def behind(cls, *consumers: Edge) -> Units | None:
        """Walks back from these inputs. Returns None if the units cannot be followed."""
        # A value that something else reads must stay whole, so the next walk ends there.
        shared: set[Value] = set()
        while True:
            units = cls(list(consumers))
            if not units._follow(shared):
                return None
            followed = [edge.value for edge in units.edges]
            read_elsewhere = {x for x in units.places if len(x.data_readers) > followed.count(x)}
            if not read_elsewhere:
                return units
            shared |= read_elsewhere

    def _follow(self, shared: set[Value]) -> bool:
        """Fills in the fields, with ends at the `shared` values. Returns whether that worked."""
        stack = list(self.consumers)
        while stack:
            edge = stack.pop()
            value, place = edge.value, edge.place
            size = value.axes[place.axis]
            if not isinstance(size, int) or size % (place.count * place.width):
                return False
            if self.places.get(value, place) != place:
                return False
            is_producer = place.axis == value.rank - 1 and linear_of(value.node) is not None
            before = None
            if value.node and value not in shared and not _has_own_size(value):
                before = [] if is_producer else places_in_inputs(value.node, place)
            if value.node is None or before is None:
                self.ends.append(edge)
                continue
            self.edges.append(edge)
            if value not in self.places:
                self.places[value] = place
                if is_producer:
                    self.producers.append(value.node)
                stack += [Edge(value.node, i, each) for i, each in enumerate(before) if each]
        return True

    def narrowed_inputs(self, live: Array) -> list[Value]:
        """Copies of the consumers' inputs with only these units, for copies of the consumers."""
        copies: dict[Value, Value] = {}

        def narrowed(edge: Edge) -> Value:
            """At an end, the live units are gathered. Any other value is copied, once."""
            value, place = edge.value, edge.place
            indices = place.indices(live, value.axes[place.axis])  # type: ignore[arg-type]
            if edge in self.ends:
                return _taken(edge.reader.graph, value, indices, place.axis)
            if value not in copies:
                copies[value] = copy(value, place, indices)
            return copies[value]

        def copy(value: Value, place: Place, indices: Array) -> Value:
            """Copies the node that makes the value, so that it makes only those indices."""
            node = value.node
            assert node
            shape = (*value.axes[: place.axis], len(indices), *value.axes[place.axis + 1 :])
            if node in self.producers:
                operation = _with_outputs(linear_of(node), indices)
                return node.copy(node.inputs, [shape], operation=operation).outputs[0]
            inputs = list(node.inputs)
            for edge in self.edges + self.ends:
                if edge.reader is node and edge not in self.consumers:
                    inputs[edge.input] = narrowed(edge)
            if isinstance(node.operation, Linear) and place.axis == value.rank - 1:  # depthwise
                fewer = _with_outputs(node.operation, indices)
                fewer = dataclasses.replace(fewer, groups=len(indices))
                return node.copy(inputs, [shape], operation=fewer).outputs[0]
            if stock_ops.is_reshape(node):
                return build.reshape(node.graph, inputs[0], shape)
            if node.op == "BroadcastTo":
                return build.broadcast_to(node.graph, inputs[0], shape)
            return node.copy(inputs, [shape, *[None] * len(node.outputs[1:])]).outputs[0]

        inputs = [narrowed(edge) for edge in self.consumers]
        # What reads an old value's sizes would otherwise keep the wide layers running too.
        for old, new in copies.items():
            old.replace(new)
        return inputs


def _has_own_size(value: Value) -> bool:
    """Whether it is a reshape or a broadcast with a size that only it can tell.

    A narrower copy would need that size, and so the old node too.
    """
    takes_shape = stock_ops.is_reshape(value.node) or value.op == "BroadcastTo"
    return takes_shape and any(is_own_size(value, n) for n in value.axes)


def _taken(graph: Graph, value: Value, indices: Array, axis: int) -> Value:
    if value.constant:
        return Value.of(value.constant.taken(indices, axis))
    return build.gather(graph, value, build.constant(indices), axis)


def _with_outputs(linear: Linear | None, indices: Array) -> Linear:
    """The layer with only these outputs."""
    assert linear
    bias = linear.bias and linear.bias.taken(indices, 0)
    offset = linear.standardising_offset and linear.standardising_offset.taken(indices, 0)
    statistics = linear.statistics and linear.statistics.taken(indices, -1)
    weight = linear.weight.taken(indices, -1)
    return dataclasses.replace(
        linear, weight=weight, bias=bias, standardising_offset=offset, statistics=statistics
    )


class AttentionBefore(NamedTuple):
    """An attention, and where the product that reads it has its two kinds of units."""

    attention: Node
    heads: Place
    features: Place


def attention_before(consumer: Node) -> AttentionBefore | None:
    """The attention, if the product reads all of one's heads."""
    x = source = consumer.inputs[0]
    while stock_ops.is_reshape(source.node) or source.op in ("Cast", "GatherV2", "Transpose"):
        source = source.inputs[0]
    if source.node is None or source.op != "Attention":
        return None
    *_, heads, size = source.axes
    key_heads = source.inputs[1].axes[2]
    assert isinstance(heads, int) and isinstance(size, int) and isinstance(key_heads, int)
    if x.axes[-1] != heads * size:
        return None
    count = heads if key_heads == 1 else key_heads
    of_heads = Place(x.rank - 1, count, width=heads // count * size)
    return AttentionBefore(source.node, of_heads, features=Place(x.rank - 1, size))


def units_before(consumer: Node) -> Units | None:
    """The heads or the hidden units that a layer reads, if some layer or attention makes them."""
    x, linear = consumer.inputs[0], linear_of(consumer)
    assert linear
    if found := attention_before(consumer):
        units = Units.behind(Edge(consumer, 0, found.heads))
        return units if units and found.attention.outputs[0] in units.places else None
    units = Units.behind(Edge(consumer, 0, Place(x.rank - 1, linear.weight.shape[-2])))
    return units if units and units.producers else None


def shared_units(consumer: Node) -> Units | None:
    """The features that a layer reads, with all other layers that read them.

    Those are several where a residual stream or a squeeze-and-excitation carries the features.
    None if anything but layers makes them or reads them.
    """
    width = consumer.inputs[0].axes[-1]
    if not isinstance(width, int):
        return None

    def sources(node: Node | None) -> list[Value] | None:
        """The inputs that have the features of its result."""
        if node is None or not node.outputs:
            return None
        if (y := node.outputs[0]).rank < 1 or y.axes[-1] != width:
            return None
        if (places := places_in_inputs(node, Place(y.rank - 1, width))) is None:
            return None
        pairs = [(x, place) for x, place in zip(node.inputs, places, strict=True) if place]
        are_last = all(place == Place(x.rank - 1, width) for x, place in pairs)
        return [x for x, _ in pairs if not x.constant] if are_last else None

    values, consumers = [consumer.inputs[0]], {consumer: None}
    for value in values:  # The list grows as the loop finds more values with these features.
        before = [] if linear_of(value.node) else sources(value.node)
        others = [node for node in value.data_readers if not linear_of(node)]
        if before is None or not all(value in (sources(node) or ()) for node in others):
            return None
        consumers |= dict.fromkeys(filter(linear_of, value.data_readers))
        neighbours = [*before, *(node.outputs[0] for node in others)]
        values += dict.fromkeys(x for x in neighbours if x not in values)
    # A layer that reads its own kind of units would need both of its sides narrowed at once.
    if any(node.outputs[0] in values for node in consumers):
        return None
    return Units.behind(
        *(Edge(node, 0, Place(node.inputs[0].rank - 1, width)) for node in consumers)
    )


def live_features(weight: Constant, axis: int, context: Context) -> Array:
    """Booleans for the weight's inputs (axis -2) or outputs (-1) that are not all zeros."""
    return context.store.once(("live", weight.key, axis), lambda: _find_live(weight, axis))


def _find_live(weight: Constant, axis: int) -> Array:
    """Marks the features along `axis` that have a weight other than zero.

    If the weights of those features are sparse themselves, each tile with such a feature counts as
    live whole, so that the zero blocks stay aligned after narrowing.
    """
    values = np.moveaxis(weight.array() != 0, axis, 0)
    live: Array = values.any(tuple(range(1, values.ndim)))
    if live.all() or not live.any() or values[live].mean() > 0.9:
        return live
    return np.isin(np.arange(len(live)) // TILE, np.flatnonzero(live) // TILE)


def live_units(features: Array, place: Place) -> Array:
    """The indices of the units that have a live feature."""
    return np.unique(place.unit_of_each(len(features))[features])


def narrow_inputs(units: Units, live: Array) -> None:
    """Replaces the consumers with copies that read only the live units."""
    for edge, x in zip(units.consumers, units.narrowed_inputs(live), strict=True):
        linear, (result,) = linear_of(edge.reader), edge.reader.outputs
        assert linear
        weight = linear.weight.taken(edge.place.indices(live, linear.weight.shape[-2]), -2)
        operation = dataclasses.replace(linear, weight=weight)
        result.replace(edge.reader.copy([x], [result.shape], operation=operation).outputs[0])


def remove_dead_units(graph: Graph, context: Context) -> None:
    done: set[Node] = set()
    while consumer := _last_with_dead_inputs(graph, done, context):
        done.add(consumer)
        is_heads = attention_before(consumer) is not None
        # Narrowing all readers of the features together saves most, so that is tried first.
        searches = (units_before,) if is_heads else (shared_units, units_before)
        for search in searches:
            units = search(consumer)
            if units and (removed := _narrow_to_live(units, context)):
                graph.refresh()
                kind = "heads" if is_heads else "hidden units"
                context.notes.gained(f"{kind} whose weights are all zeros: removed", removed)
                break


def _narrow_to_live(units: Units, context: Context) -> int:
    """Removes the units to which no consumer gives any weight, and returns their number."""
    place = units.consumers[0].place
    layers = [linear_of(edge.reader) for edge in units.consumers]
    is_read = [live_features(linear.weight, -2, context) for linear in layers if linear]
    live = live_units(np.any(is_read, 0), place)
    if not 0 < len(live) < place.count:
        return 0
    narrow_inputs(units, live)
    return place.count - len(live)


def _last_with_dead_inputs(graph: Graph, done: set[Node], context: Context) -> Node | None:
    """The last layer that is not `done`, and that gives some of its inputs no weight.

    Later layers go first, because removing a layer's outputs may leave some of its inputs dead.
    """
    for node in reversed([node for node in graph.walk() if node not in done]):
        if (linear := linear_of(node)) and not live_features(linear.weight, -2, context).all():
            return node
    return None
