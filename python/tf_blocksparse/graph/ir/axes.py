"""Axis rules: where the units along an axis of a node's output lie in its inputs.

A unit is a hidden feature, a channel or a head: something that can be removed whole. To remove one,
narrowing and `prune` follow it from the layer that reads it back to the layer that makes it, one
node at a time. `places_in_inputs` takes one such step.
"""

from __future__ import annotations

import dataclasses

import numpy as np

from tf_blocksparse.graph.ir import build, sizes, stock_ops
from tf_blocksparse.graph.ir.constants import Array
from tf_blocksparse.graph.ir.graph import Node, Value
from tf_blocksparse.graph.ir.operations import Attention, Linear, Norm, Pool

_HEADS, _FEATURES = 2, 3  # axes of attention's queries, keys, values and result
_RESIZES = (
    "ResizeArea",
    "ResizeBicubic",
    "ResizeBilinear",
    "ResizeNearestNeighbor",
    "ScaleAndTranslate",
)


@dataclasses.dataclass(frozen=True)
class Place:
    """Where a value has its units.

    There are `count` units along `axis`, each of `width` neighbouring elements, and that pattern
    repeats to fill the axis. On an axis of 12 heads with 64 features each, the heads have
    `count=12, width=64`, and the features that all heads have in common `count=64, width=1`.
    """

    axis: int
    count: int
    width: int = 1

    def at(self, axis: int) -> Place:
        """The same units on another axis."""
        return Place(axis, self.count, self.width)

    def unit_of_each(self, size: int) -> Array:
        """The unit that each element belongs to, along an axis of that size."""
        return np.arange(size) // self.width % self.count

    def indices(self, units: Array, size: int) -> Array:
        """The indices of the elements of these units, along an axis of that size."""
        return np.flatnonzero(np.isin(self.unit_of_each(size), units))


def places_in_inputs(node: Node, place: Place) -> list[Place | None] | None:
    """For each input of the node, where it has the units that the output has at `place`.

    An entry is None if all units share that input, as they share a scalar. The list is a proof that
    each unit of the output depends on no other unit of the inputs. Where that cannot be proved, the
    result is None.
    """
    has_one_result = node.op in stock_ops.BATCH_NORMS or len(node.outputs) == 1
    has_ranks = node.inputs and all(x.rank >= 0 for x in node.inputs)
    if not (node.op and has_one_result and has_ranks):
        return None
    x, y = node.inputs[0], node.outputs[0]
    others = [None] * (len(node.inputs) - 1)
    if isinstance(node.operation, Attention):
        return _through_attention(node, place)
    if isinstance(node.operation, Linear):
        return _through_linear(node, node.operation, place)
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
    if node.op in _RESIZES:
        return [place, *others] if place.axis == y.rank - 1 else None
    if node.op in ("BatchToSpaceND", "SpaceToBatchND"):  # round a dilated convolution
        is_moved = place.axis <= (node.inputs[1].size or y.rank)
        return None if is_moved else [place, *others]
    if node.op == "StridedSlice" and x.rank == y.rank and (index := stock_ops.slice_index(node)):
        is_crop = all(isinstance(each, slice) for each in index)
        return [place, *others] if is_crop and index[place.axis] == slice(None) else None
    if node.op == "Tile":
        return [place, *others] if x.axes[place.axis] == y.axes[place.axis] else None
    if node.op in ("MirrorPad", "Pad") and (pads := node.inputs[1].integers()):
        return None if any(pads[2 * place.axis : 2 * place.axis + 2]) else [place, *others]
    if node.op == "GatherV2" and y.rank == x.rank and not node.attribute("batch_dims"):
        axes = stock_ops.axes_of(node.inputs[2], x.rank)
        return [place, *others] if axes and axes[0] != place.axis else None
    if node.op == "BroadcastTo" and (before := _broadcast(x, place.at(place.axis - y.rank))):
        return [before, *others]
    if stock_ops.is_elementwise(node):
        return [_broadcast(each, place.at(place.axis - y.rank)) for each in node.inputs]
    return None


def _through_linear(node: Node, linear: Linear, place: Place) -> list[Place | None] | None:
    """A product mixes only the last axis. A convolution also mixes the positions."""
    x, y = node.inputs[0], node.outputs[0]
    if len(node.inputs) > 1:
        return None
    unmixed_axes = [0] if linear.window else list(range(y.rank - 1))
    if linear.is_depthwise and x.axes[-1] == y.axes[-1]:
        unmixed_axes.append(y.rank - 1)
    return [place] if place.axis in unmixed_axes else None


def _through_channels(node: Node, place: Place) -> list[Place | None] | None:
    """The rule for a stock pooling or batch norm, which treats each channel by itself."""
    if place.axis != node.outputs[0].rank - 1 or node.attribute("data_format")[-1] != "C":
        return None
    if node.op in stock_ops.POOLS:
        keeps_channels = node.attribute("ksize")[-1] == node.attribute("strides")[-1] == 1
        return [place] if keeps_channels else None
    if not stock_ops.is_inference_batch_norm(node):
        return None
    of_vector = place.at(0)  # for the scale, the offset, the mean and the variance
    return [place, of_vector, of_vector, of_vector, of_vector]


def _broadcast(x: Value, from_end: Place) -> Place | None:
    """Where `x` has the units, unless it is broadcast along them. The given axis is negative."""
    axis = x.rank + from_end.axis
    return None if axis < 0 or x.axes[axis] == 1 else from_end.at(axis)


def _across_reshape(value: Value, other: Value, place: Place) -> Place | None:
    """Where `other`, a reshape of `value`, has the units, if they lie along one axis there."""
    stride = sizes.product([place.width, *value.axes[place.axis + 1 :]])
    for axis, size in enumerate(other.axes):
        width = sizes.divide(stride, sizes.product(other.axes[axis + 1 :]))
        if not (isinstance(width, int) and isinstance(size, int) and width and size):
            continue
        if size % (width * place.count) == 0:
            return Place(axis, place.count, width)
    return None


def _through_attention(node: Node, place: Place) -> list[Place | None] | None:
    query, key, _, *terms = node.inputs
    if place.axis == _FEATURES:
        return [None, None, place, *[None] * len(terms)]
    if place.axis != _HEADS:
        return None
    # Query heads that share a key head can only be removed together.
    group = sizes.divide(query.axes[_HEADS], key.axes[_HEADS])
    width = sizes.divide(place.width, group or 0)
    if key.axes[_HEADS] != 1 and not isinstance(width, int):
        return None
    of_keys = Place(_HEADS, place.count, width) if isinstance(width, int) else None
    # A mask or a bias has the heads on its second axis, unless all heads share it.
    of_terms = [None if term.rank != 4 or term.axes[1] == 1 else place.at(1) for term in terms]
    return [place, of_keys, of_keys, *of_terms]
