"""Follows an attention's heads to the products round it, and removes the features that are dead."""

from __future__ import annotations

import dataclasses
from typing import Any

import numpy as np

from tf_blocksparse.graph._ir import Context, Graph, Node, Value
from tf_blocksparse.graph._match import is_pointwise, scaled
from tf_blocksparse.graph._products import product_of
from tf_blocksparse.graph._units import live_features, narrow_product, resize


@dataclasses.dataclass
class Projection:
    """A product whose features are the heads', in order, and which nothing between them mixes."""

    product: Node
    axes: dict[Value, int]  # the values between, and where each has a head's features
    biases: int  # how many fixed terms are added to those


def _step(node: Node, value: Value, is_input: bool) -> Value | None:
    """The value on the far side of a node that treats all features alike, or adds a bias."""
    if len(node.outputs) != 1:
        return None
    (made,) = node.outputs
    if node.op in ("Reshape", "Transpose", "Cast"):
        x = node.inputs[0]
    elif step := scaled(made):
        x = step[0]
    elif node.op in ("Add", "AddV2", "BiasAdd") and is_pointwise(node) and is_input:
        x = node.inputs[bool(node.inputs[0].fixed)]
        if not any(each.fixed for each in node.inputs) or x.shape != made.shape:
            return None
    else:
        return None
    return x if is_input else made if x is value else None


def _projection(value: Value, is_input: bool) -> Projection | None:
    heads, size = (value.shape or ())[-2:]
    head, feature, axes, biases = -2, -1, {}, 0
    while heads and size and value.shape and value.dtype.is_floating:
        readers = [node for node in value.readers if node.op != "Shape"]
        if len(readers) != 1 or not (node := value.node if is_input else readers[0]):
            return None
        axes[value] = feature
        if node.op == "Product":
            is_flat = feature == -1 and value.shape[-1] == heads * size
            return Projection(node, axes, biases) if is_flat else None
        if not (far := _step(node, value, is_input)) or not far.shape:
            return None
        if node.op == "Transpose":
            if not (order := node.inputs[1].integers()):
                return None
            order = order if is_input else np.argsort(order).tolist()
            head, feature = (order[axis] - len(order) for axis in (head, feature))
        elif node.op == "Reshape":
            is_flat = far.shape[-1] == heads * size
            if feature != -1 or head < -2 or not (is_flat or far.shape[-2:] == (heads, size)):
                return None
            head = -1 if is_flat else -2
        biases += "Add" in node.op
        value = far
    return None


def projections(attention: Node) -> list[Projection | None]:
    """Of its queries, keys, values and result. Grouped heads have none."""
    sides = [*attention.inputs[:3], attention.outputs[0]]
    is_plain = attention.attribute("heads")[:4] == [-2] * 4 and all(x.shape for x in sides)
    if not is_plain or len({x.shape[-2] for x in sides if x.shape}) > 1:
        return [None] * 4
    return [_projection(x, is_input=x.node is not attention) for x in sides]


def _live(projection: Projection, axis: int, context: Context) -> Any:
    product = product_of(projection.product)
    live = live_features(product.matrix, axis, context)
    return live if axis == -2 or product.bias is None else live | (product.bias != 0)


def _narrow(heads: int, live: Any, sides: list[tuple[Projection, int]], context: Context) -> None:
    live = live.reshape(heads, -1)
    size, kept = live.shape[1], np.flatnonzero(live.any(0))
    if not 0 < len(kept) < size:
        return
    places = np.arange(live.size).reshape(live.shape)[:, kept].ravel()
    for projection, axis in sides:
        narrow_product(projection.product, axis, places)
        for value, place in projection.axes.items():
            resize(value, place, len(kept), size)
    context.notes["features that no head uses: removed"] += live.size - len(places)


def remove_dead_features(graph: Graph, context: Context) -> None:
    """Those that are zero in each head's queries or keys, or have no weight in its result."""
    for node in [node for node in graph.walk() if node.op == "Attention"]:
        q, k, v, result = (None if each and each.biases else each for each in projections(node))
        heads = (node.inputs[0].shape or (0, 0))[-2] or 0
        if q and k and not any(product_of(each.product).activation for each in (q, k)):
            live = _live(q, -1, context) & _live(k, -1, context)
            _narrow(heads, live, [(q, -1), (k, -1)], context)
        if v and result:
            _narrow(heads, _live(result, -2, context), [(v, -1), (result, -2)], context)
