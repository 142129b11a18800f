"""A convolution takes in the dilations that TensorFlow spells with `SpaceToBatchND`."""

from __future__ import annotations

import dataclasses
from typing import NamedTuple

import numpy as np

from tf_blocksparse.graph._context import Context
from tf_blocksparse.graph.ir import build
from tf_blocksparse.graph.ir.graph import Node, Value
from tf_blocksparse.graph.ir.integers import integer_at
from tf_blocksparse.graph.rules.images import windows
from tf_blocksparse.graph.rules.images.convolutions import apply_in_layout
from tf_blocksparse.graph.rules.rule import Rule


class _Dealt(NamedTuple):
    convolution: Node
    x: Value
    is_first: bool  # of the channels
    dilations: list[int]
    pads: list[int]  # before and after each axis in turn
    result: Value


def _match_dilations(node: Node, context: Context) -> _Dealt | None:
    """TensorFlow deals the positions into more images, convolves those, and deals them back.

    It pads the image to a multiple of the dilation for that, and crops as much from the result.
    """
    y, blocks, crops = node.inputs
    is_first = y.rank > 2 and build.permutation(y.node) == windows.channels_to_first(y.rank)
    y = y.inputs[0] if is_first and y.sole_reader else y
    window = windows.window_of(y.node) if windows.convolution_of(y.node) else None
    if not (y.node and window and y.sole_reader and y.node.graph is node.graph):
        return None
    dealt = y.inputs[0]
    if is_first:
        if build.permutation(dealt.node) != windows.channels_to_last(dealt.rank):
            return None
        dealt = dealt.inputs[0]
    is_plain = window.pads and not window.has_pads and max(*window.strides, *window.dilations) == 1
    if dealt.op != "SpaceToBatchND" or not is_plain:
        return None
    (x, own_blocks, paddings), dilations = dealt.inputs, blocks.integers()
    count = window.rank + is_first  # Channels that come first are an axis with blocks of 1.
    if not dilations or dilations != own_blocks.integers() or min(dilations) < 1:
        return None
    if x.rank != window.rank + 2 or {paddings.shape, crops.shape} != {(count, 2)}:
        return None
    pads = []
    for index in np.ndindex(count, 2):
        (added, unknown), (cropped, same) = integer_at(paddings, index), integer_at(crops, index)
        if unknown != same or added < cropped:
            return None
        if is_first and index[0] == 0 and (added or unknown or dilations[0] != 1):
            return None
        pads.append(added - cropped)
    return _Dealt(y.node, x, is_first, dilations[is_first:], pads[2 * is_first :], node.outputs[0])


def _build_dilated(found: _Dealt, context: Context) -> None:
    node, x, is_first, dilations, pads, result = found
    graph, linear = node.graph, windows.convolution_of(node)
    assert linear and linear.window
    pairs = tuple(zip(pads[::2], pads[1::2], strict=True))
    window = dataclasses.replace(linear.window, dilations=tuple(dilations), pads=pairs)
    linear = dataclasses.replace(linear, window=window)
    result.replace(apply_in_layout(graph, linear, x, is_first, node.name))


RULE = Rule(["BatchToSpaceND"], _match_dilations, _build_dilated)
