"""A convolution takes in the dilations that TensorFlow spells with `SpaceToBatchND`.

Pattern: `SpaceToBatchND` spreads an image's positions over several smaller images, a plain
convolution runs on those, and `BatchToSpaceND` puts the positions back. TensorFlow pads the image
to a multiple of the dilation for that, and crops as much from the result.

Check: both ops have the same blocks, and the padding exceeds the cropping by a known amount. Build:
one convolution with the blocks as its dilations, and that excess as its padding.
"""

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


class _Found(NamedTuple):
    convolution: Node
    x: Value
    has_channels_first: bool
    dilations: list[int]
    pads: list[tuple[int, int]]  # before and after each spatial axis
    result: Value


def _match(node: Node, context: Context) -> _Found | None:
    y, blocks, crops = node.inputs
    # With the channels first, the convolution lies between two transposes.
    channels_first = y.rank > 2 and build.permutation(y.node) == windows.channels_to_first(y.rank)
    if channels_first and y.sole_reader:
        y = y.inputs[0]
    window = windows.window_of(y.node) if windows.convolution_of(y.node) else None
    if not (y.node and window and y.sole_reader and y.node.graph is node.graph):
        return None
    spread = y.inputs[0]
    if channels_first:
        if build.permutation(spread.node) != windows.channels_to_last(spread.rank):
            return None
        spread = spread.inputs[0]
    is_plain = window.pads and not window.has_pads and max(*window.strides, *window.dilations) == 1
    if spread.op != "SpaceToBatchND" or not is_plain:
        return None

    x, spread_blocks, paddings = spread.inputs
    dilations = blocks.integers()
    if not dilations or dilations != spread_blocks.integers() or min(dilations) < 1:
        return None
    # Both ops treat channels that come first as one more axis, which they must leave alone.
    axes = window.rank + 1 if channels_first else window.rank
    if x.rank != window.rank + 2 or {paddings.shape, crops.shape} != {(axes, 2)}:
        return None
    if (pads := _excess(paddings, crops, axes)) is None:
        return None
    if channels_first:
        if dilations[0] != 1 or any(integer_at(paddings, (0, end)) != (0, None) for end in (0, 1)):
            return None
        dilations, pads = dilations[1:], pads[1:]
    return _Found(y.node, x, channels_first, dilations, pads, node.outputs[0])


def _excess(paddings: Value, crops: Value, axes: int) -> list[tuple[int, int]] | None:
    """How much more is padded than cropped at both ends of each axis, if that is known."""
    excess = []
    for index in np.ndindex(axes, 2):
        padded, unknown_padded = integer_at(paddings, index)
        cropped, unknown_cropped = integer_at(crops, index)
        if unknown_padded != unknown_cropped or padded < cropped:
            return None
        excess.append(padded - cropped)
    return list(zip(excess[::2], excess[1::2], strict=True))


def _build(found: _Found, context: Context) -> None:
    node, x, has_channels_first, dilations, pads, result = found
    linear = windows.convolution_of(node)
    assert linear and linear.window
    window = dataclasses.replace(linear.window, dilations=tuple(dilations), pads=tuple(pads))
    linear = dataclasses.replace(linear, window=window)
    result.replace(apply_in_layout(node.graph, linear, x, has_channels_first, node.name))


RULE = Rule(["BatchToSpaceND"], _match, _build)
