"""Axis rules: where the units along an axis of a node's output lie in its inputs.

Narrowing and `prune` follow units through a graph with these.
"""

from __future__ import annotations

import dataclasses

import numpy as np

from tf_blocksparse.graph.ir import build, sizes, stock_ops
from tf_blocksparse.graph.ir.constants import Array
from tf_blocksparse.graph.ir.graph import Node, Value
from tf_blocksparse.graph.ir.operations import Attention, Linear, Norm, Pool

_HEADS, _FEATURES = 2, 3  # axes of attention's queries, keys, values and result


@dataclasses.dataclass(frozen=True)
class Place:
    """`count` units along an axis, each a run of `run` elements. They repeat to fill the axis."""

    axis: int
    count: int
    run: int = 1

    def at(self, axis: int) -> Place:
        return Place(axis, self.count, self.run)

    def unit_of_each(self, size: int) -> Array:
        return np.arange(size) // self.run % self.count

    def indices(self, units: Array, size: int) -> Array:
        """Of the elements of these units, along an axis of that size."""
        return np.flatnonzero(np.isin(self.unit_of_each(size), units))


def places_in_inputs(node: Node, place: Place) -> list[Place | None] | None:
    """For each input where it has the units, or None if all units share that input.

    A unit of the output depends on no other unit of the inputs. Where that cannot be proved, the
    result is None.
    """
    has_one_result = node.op in stock_ops.BATCH_NORMS or len(node.outputs) == 1
    if not node.op or not has_one_result or any(x.rank < 0 for x in node.inputs):
        return None
    x, y = node.inputs[0], node.outputs[0]
    others = [None] * (len(node.inputs) - 1)
    if isinstance(node.operation, Attention):
        return _through_attention(node, place)
    if isinstance(node.operation, Linear):
        rows = range(1) if node.operation.window else range(y.rank - 1)
        keeps_channels = node.operation.is_depthwise and x.axes[-1] == y.axes[-1]
        is_apart = place.axis in rows or (place.axis == y.rank - 1 and keeps_channels)
        return [place] if is_apart and not others else None
    if isinstance(node.operation, Pool):
        return [place] if place.axis in (0, y.rank - 1) else None
    if isinstance(node.operation, Norm):
        return [place] if place.axis < y.rank - 1 else None
    if node.op in (*stock_ops.POOLS, *stock_ops.BATCH_NORMS):
        return _through_channels(node, place)
    if node.op == "Mean" and place.axis == y.rank - 1:
        axes = stock_ops.axes_of(node.inputs[1], x.rank)
        return None if axes is None or x.rank - 1 in axes else [place.at(x.rank - 1), *others]
    if order := build.permutation(node):
        return [place.at(order[place.axis]), *others]
    if stock_ops.is_reshape(node):
        before = _across_reshape(y, x, place)
        return [before, *others] if before else None
    if node.op == "Pad" and (pads := node.inputs[1].integers()):
        return None if any(pads[2 * place.axis : 2 * place.axis + 2]) else [place, *others]
    if node.op == "GatherV2" and y.rank == x.rank and not node.attribute("batch_dims"):
        axes = stock_ops.axes_of(node.inputs[2], x.rank)
        return [place, *others] if axes and axes[0] != place.axis else None
    if node.op == "BroadcastTo" and (before := _broadcast(x, place.at(place.axis - y.rank))):
        return [before, *others]
    if stock_ops.is_elementwise(node):
        return [_broadcast(each, place.at(place.axis - y.rank)) for each in node.inputs]
    return None


def _through_channels(node: Node, place: Place) -> list[Place | None] | None:
    """Of a pooling or a batch norm."""
    if place.axis != node.outputs[0].rank - 1 or node.attribute("data_format")[-1] != "C":
        return None
    if node.op in stock_ops.POOLS:
        return (
            [place] if node.attribute("ksize")[-1] == node.attribute("strides")[-1] == 1 else None
        )
    is_fixed = not node.attribute("is_training") and not any(y.readers for y in node.outputs[1:])
    return [place, *[place.at(0)] * 4] if is_fixed else None


def _broadcast(x: Value, from_end: Place) -> Place | None:
    axis = x.rank + from_end.axis
    return None if axis < 0 or x.axes[axis] == 1 else from_end.at(axis)


def _across_reshape(value: Value, other: Value, place: Place) -> Place | None:
    """Where a reshape of the value has its units, if they lie along one axis there."""
    stride = sizes.product([place.run, *value.axes[place.axis + 1 :]])
    for axis, size in enumerate(other.axes):
        run = sizes.divide(stride, sizes.product(other.axes[axis + 1 :]))
        if not (isinstance(run, int) and isinstance(size, int) and run and size):
            continue
        if size % (run * place.count) == 0:
            return Place(axis, place.count, run)
    return None


def _through_attention(node: Node, place: Place) -> list[Place | None] | None:
    query, key, _, *terms = node.inputs
    if place.axis == _FEATURES:
        return [None, None, place, *[None] * len(terms)]
    if place.axis != _HEADS:
        return None
    # Query heads that share a key head go only together.
    group = sizes.divide(query.axes[_HEADS], key.axes[_HEADS])
    run = sizes.divide(place.run, group or 0)
    if key.axes[_HEADS] != 1 and not isinstance(run, int):
        return None
    of_keys = Place(_HEADS, place.count, run) if isinstance(run, int) else None
    of_terms = [None if term.rank != 4 or term.axes[1] == 1 else place.at(1) for term in terms]
    return [place, of_keys, of_keys, *of_terms]
