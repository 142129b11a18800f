"""A window takes in the zeros that pad its input, and a convolution its dilations."""

from __future__ import annotations

import dataclasses
from collections.abc import Hashable
from typing import Any, NamedTuple

import numpy as np

from tf_blocksparse.graph._context import Context
from tf_blocksparse.graph.ir import stock_ops
from tf_blocksparse.graph.ir.graph import Node, Value
from tf_blocksparse.graph.ir.operations import Linear, Pool, Window
from tf_blocksparse.graph.rules.images import windows
from tf_blocksparse.graph.rules.rule import Rule


class _Found(NamedTuple):
    node: Node  # the convolution or the pooling
    x: Value
    window: Window
    result: Value


def _build(found: _Found, context: Context) -> None:
    node, x, window, result = found
    assert isinstance(node.operation, Linear | Pool)
    operation = dataclasses.replace(node.operation, window=window)
    result.replace(windows.apply(node.graph, operation, [x], node.name))


def explicit_pads(node: Node) -> tuple[tuple[int, int], ...] | None:
    """At a stride of 1, a convolution's "same" pads alike for every size."""
    window = windows.window_of(node)
    if window is None or window.pads is not None:
        return window.pads if window else None
    if isinstance(node.operation, Pool) or (max(window.strides) > 1 and max(window.extents) > 1):
        return None
    return tuple(((extent - 1) // 2, extent // 2) for extent in window.extents)


def _zeros_round(x: Value) -> list[list[int]] | None:
    """On each spatial axis, if `x` is an image that is padded with them and nowhere else."""
    is_zeros = x.op == "Pad" or (x.op == "PadV2" and x.inputs[2].scalar() == 0)
    flat = x.inputs[1].integers() if is_zeros and x.inputs[0].rank == x.rank else None
    if not flat or min(flat) < 0 or any(flat[:2] + flat[-2:]):
        return None
    return [flat[i : i + 2] for i in range(2, len(flat) - 2, 2)]


def _match_pads(node: Node, context: Context) -> _Found | None:
    window, pads, x = windows.window_of(node), explicit_pads(node), node.inputs[0]
    if window is None or pads is None or not _zeros_round(x):
        return None
    while more := _zeros_round(x):
        pads = tuple((a + c, b + d) for (a, b), (c, d) in zip(pads, more, strict=True))
        x = x.inputs[0]
    return _Found(node, x, dataclasses.replace(window, pads=pads), node.outputs[0])


PADS = Rule(["Linear", "Pool"], _match_pads, _build)


def _element(value: Value, index: tuple[int, ...]) -> tuple[int, Hashable]:
    """One integer of a tensor, as a number plus something unknown or None."""
    if value.constant:
        return int(value.constant.array()[index]), None
    node = value.node
    if node and node.op == "Pack" and node.attribute("axis") == 0:
        return _element(node.inputs[index[0]], index[1:])
    where = stock_ops.slice_index(node) if node and node.op == "StridedSlice" else None
    if where and value.inputs[0].size and all(map(stock_ops.is_static, where)):
        source: Any = value.inputs[0]
        place = np.arange(source.size).reshape(source.axes)[tuple(where)][index]
        return _element(source, tuple(map(int, np.unravel_index(place, source.axes))))
    is_sum = node and node.op in stock_ops.ADDITIONS
    if is_sum and all(x.shape == value.shape for x in value.inputs):
        (a, first), (b, second) = (_element(x, index) for x in value.inputs)
        if first is None or second is None:
            return a + b, first or second
    return 0, (value, index)


def _match_dilations(node: Node, context: Context) -> _Found | None:
    """TensorFlow deals the positions into more images, convolves those, and deals them back.

    It pads the image to a multiple of the dilation for that, and crops as much from the result.
    """
    y, blocks, crops = node.inputs
    window = windows.window_of(y.node) if windows.convolution_of(y.node) else None
    if not (y.node and window and y.sole_reader and y.inputs[0].op == "SpaceToBatchND"):
        return None
    x, own_blocks, paddings = y.inputs[0].inputs
    dilations, rank = blocks.integers(), window.rank
    is_plain = window.pads and not window.has_pads and max(*window.strides, *window.dilations) == 1
    if not (is_plain and dilations and dilations == own_blocks.integers()):
        return None
    if x.rank != rank + 2 or {paddings.shape, crops.shape} != {(rank, 2)} or min(dilations) < 1:
        return None
    pads = []
    for index in np.ndindex(rank, 2):
        (added, unknown), (cropped, same) = _element(paddings, index), _element(crops, index)
        if unknown != same or added < cropped:
            return None
        pads.append(added - cropped)
    pairs = tuple(zip(pads[::2], pads[1::2], strict=True))
    dilated = dataclasses.replace(window, dilations=tuple(dilations), pads=pairs)
    return _Found(y.node, x, dilated, node.outputs[0]) if y.node.graph is node.graph else None


DILATIONS = Rule(["BatchToSpaceND"], _match_dilations, _build)
