"""Follows a layer's inputs back to the layers that make them, and removes those that are dead.

A unit is a hidden feature, a convolution's channel, or a key head with its group of query heads.
"""

from __future__ import annotations

import dataclasses
import functools
from typing import Any

import numpy as np
import tensorflow as tf
from numpy.typing import NDArray

from tf_blocksparse.graph._fixed import Fixed
from tf_blocksparse.graph._ir import Context, Graph, Node, Value
from tf_blocksparse.graph._match import is_pointwise
from tf_blocksparse.graph._products import product_of
from tf_blocksparse.layers._einsum import reshape_last
from tf_blocksparse.layouts._tiling import TILE

Indices = NDArray[np.int64]


def kernel_of(node: Node | None) -> Fixed | None:
    """Of a product or a plain convolution. Its last two axes are the inputs and the outputs."""
    if node and node.op == "Product":
        return product_of(node).matrix
    if node and node.op == "Conv2D" and node.attribute("data_format") == "NHWC":
        x, kernel = node.inputs
        is_whole = x.shape and kernel.shape and x.shape[-1] == kernel.shape[-2]
        return kernel.fixed if is_whole else None
    return None


def _size(value: Value, axis: int) -> int | None:
    if value.shape is None:
        return None
    return value.shape[axis] if -axis <= value.rank else 1


def _period(value: Value, axis: int) -> int | None:
    return tf.TensorShape(value.shape)[axis:].num_elements()  # type: ignore[no-any-return]


def _axes_before(value: Value, axis: int) -> list[int | None] | None:
    """Where each input of its node has this axis, counted from the end. None if it is not known."""
    node, inputs = value.node, value.inputs
    if node is None:
        return None
    others = [None] * (len(inputs) - 1)
    if node.op == "Attention":
        return node.attribute("heads")[1:] if axis == node.attribute("heads")[0] else None
    if node.op == "Transpose" and (order := inputs[1].integers()):
        return [order[axis] - len(order), *others]
    if node.op == "Reshape" and (period := _period(value, axis)):
        found = (a for a in range(-1, -inputs[0].rank - 1, -1) if _period(inputs[0], a) == period)
        return next(([a, *others] for a in found), None)
    if node.op == "Pad" and (pads := inputs[1].integers()) and axis == -1:
        return None if any(pads[-2:]) else [axis, *others]
    return [axis] * len(inputs) if is_pointwise(node) else None


@dataclasses.dataclass
class Units:
    """Each value between the layers has the units in equal runs along one axis."""

    consumer: Node
    count: int
    attention: Node | None
    axes: dict[Value, int] = dataclasses.field(default_factory=dict)
    producers: list[Node] = dataclasses.field(default_factory=list)
    # Inputs that have the units, but are fixed, read elsewhere or made in an unknown way.
    ends: list[tuple[Node, int, int]] = dataclasses.field(default_factory=list)

    @classmethod
    def before(cls, consumer: Node) -> Units | None:
        x = source = consumer.inputs[0]
        while source.op in ("Reshape", "Transpose", "Cast"):
            source = source.inputs[0]
        attention, count = source.node if source.op == "Attention" else None, _size(x, -1)
        if attention:
            pairs = zip(attention.inputs[:2], attention.attribute("heads")[1:], strict=False)
            sizes = [_size(value, axis) or 0 for value, axis in pairs if axis]
            count = min((size for size in sizes if size != 1), default=0)
        shared: set[Value] = set()
        while count and (units := cls(consumer, count, attention))._follow(shared):
            inside = {consumer, *(value.node for value in units.axes)}
            if not (read := {v for v in units.axes if not inside.issuperset(v.data_readers)}):
                return units if units.producers or source in units.axes else None
            shared |= read
        return None

    def _follow(self, shared: set[Value]) -> bool:
        stack = [(self.consumer, 0, -1)]
        while stack:
            reader, index, axis = stack.pop()
            value = reader.inputs[index]
            if (size := _size(value, axis)) == 1:  # it is broadcast
                continue
            if not size or size % self.count or self.axes.get(value, axis) != axis:
                return False
            if value in self.axes:
                continue
            is_producer = axis == -1 and kernel_of(value.node) is not None
            before = [] if is_producer else _axes_before(value, axis)
            if before is None or value in shared or value.node is None:
                self.ends.append((reader, index, axis))
                continue
            self.axes[value] = axis
            self.producers += [value.node] * is_producer
            stack += [(value.node, i, a) for i, a in enumerate(before) if a is not None]
        return True

    def places(self, units: Indices, size: int) -> Indices:
        """Of these units along an axis of that size."""
        return np.arange(size).reshape(self.count, -1)[units].ravel()


def _gathered(source: Fixed, places: Indices, axis: int) -> Fixed:
    key = source.key, axis, places.tobytes()
    return Fixed(key, lambda: tf.gather(source.tensor(), places, axis=axis))


def _resized(value: Value, axis: int, size: int) -> tuple[int | None, ...]:
    shape = list(value.shape or ())
    shape[axis] = size
    return tuple(shape)


def _narrow_input(node: Node, index: int, axis: int, units: Units, live: Indices) -> None:
    value = node.inputs[index]
    places = units.places(live, _size(value, axis) or 0)
    shape = _resized(value, axis, len(places))
    if value.fixed:
        node.inputs[index] = Value(value.dtype, shape, fixed=_gathered(value.fixed, places, axis))
    else:
        gather = functools.partial(tf.gather, indices=places, axis=axis)
        node.inputs[index] = node.graph.call("Narrow", gather, [value], value.dtype, shape)
    node.inputs[index].readers.append(node)


def _narrow_kernel(node: Node, axis: int, units: Units, live: Indices) -> None:
    if node.op == "Product":
        narrow_product(node, axis, units.places(live, product_of(node).shape[axis]))
    else:
        _narrow_input(node, 1, axis, units, live)


def narrow_product(node: Node, axis: int, places: Indices) -> None:
    product = product_of(node)
    product.matrix = _gathered(product.matrix, places, axis)
    if axis == -1 and product.bias is not None:
        product.bias = product.bias[places]
    product.shape = (
        (product.shape[0], len(places)) if axis == -1 else (len(places), product.shape[1])
    )


def _reshape(last: list[Any], x: tf.Tensor, shape: tf.Tensor) -> tf.Tensor:
    return tf.reshape(x, tf.concat([shape[: -len(last)], last], 0))


def _old_shape(old: dict[int, int], dtype: tf.DType, x: tf.Tensor) -> tf.Tensor:
    sizes = tf.unstack(tf.shape(x, dtype))
    for axis, size in old.items():
        sizes[axis] = size
    return tf.stack(sizes)


def resize(value: Value, axis: int, kept: int, count: int) -> None:
    """To `kept` of `count` equal parts. What reads its shape goes on getting the old one."""
    size, node = _size(value, axis) or 0, value.node
    for reader in (each for each in value.readers if each.op == "Shape"):
        old = reader.attributes["old"] = {axis: size} | reader.attributes.get("old", {})
        reader.emit = functools.partial(_old_shape, old, reader.outputs[0].dtype)
    value.shape = _resized(value, axis, size // count * kept)
    if node and node.op == "Reshape" and node.source:
        first = node.attributes["first"] = min(axis, node.attributes.get("first", axis))
        node.emit = functools.partial(_reshape, list(value.shape[first:]))
    elif node and node.op == "Reshape":
        axes = node.attribute("count")
        sizes: Any = list(value.shape[node.inputs[0].rank - axes :])
        node.emit = functools.partial(reshape_last, count=axes, sizes=sizes)


def _narrow(units: Units, live: Indices) -> None:
    for reader, index, axis in units.ends:
        _narrow_input(reader, index, axis, units, live)
    for producer in units.producers:
        _narrow_kernel(producer, -1, units, live)
    _narrow_kernel(units.consumer, -2, units, live)
    for value, axis in units.axes.items():
        resize(value, axis, len(live), units.count)


def live_features(kernel: Fixed, axis: int, context: Context) -> Any:
    """Booleans for its inputs (-2) or outputs (-1)."""
    return context.store.once(("live", kernel.key, axis), lambda: _find_live(kernel, axis))


def _find_live(kernel: Fixed, axis: int) -> NDArray[np.bool_]:
    """In whole tiles if the rest is sparse, so that its blocks stay aligned."""
    values = np.moveaxis(kernel.array() != 0, axis, 0)
    live: NDArray[np.bool_] = values.reshape(len(values), -1).any(1)
    if live.all() or not live.any() or values[live].mean() > 0.9:
        return live
    return np.isin(np.arange(len(live)) // TILE, np.flatnonzero(live) // TILE)


def remove_dead_units(graph: Graph, context: Context) -> None:
    """Those to which the layer that reads them gives no weight."""
    for node in reversed(list(graph.walk())):  # a layer's dead outputs may leave inputs dead
        if not (kernel := kernel_of(node)) or not (units := Units.before(node)):
            continue
        inputs = live_features(kernel, -2, context)
        live = np.flatnonzero(inputs.reshape(units.count, -1).any(1))
        if 0 < len(live) < units.count:
            _narrow(units, live)
            kind = "heads" if units.attention else "hidden units"
            context.notes[f"{kind} whose weights are all zeros: removed"] += units.count - len(live)
