"""A convolution with a constant kernel becomes a `Linear`, on images with their channels last.

Pattern: one of the `CONVOLUTIONS`. Check: its dtype, rank and channels are known and fit, and its
window is valid. Build: a `Linear` with that window. If the channels come first, it goes between two
transposes, which `layouts.py` later removes.
"""

from __future__ import annotations

import dataclasses
from typing import NamedTuple

import tensorflow as tf

from tf_blocksparse.graph._context import Context
from tf_blocksparse.graph.ir import build, stock_ops
from tf_blocksparse.graph.ir.graph import FLOATS, Graph, Node, Value
from tf_blocksparse.graph.ir.operations import Linear, Pool, Window
from tf_blocksparse.graph.rules.images import windows
from tf_blocksparse.graph.rules.rule import NoMatch, Rule

CONVOLUTIONS = ("Conv2D", "Conv3D", "DepthwiseConv2dNative")
_MOVES = ("BatchToSpaceND", "Pad", "SpaceToBatchND", "Transpose")


class Found(NamedTuple):
    """A convolution or a pooling, which makes `result` from `x`."""

    node: Node
    x: Value
    window: Window
    result: Value


def without_unit_axis(node: Node, window: Window) -> Found:
    """Finds a convolution or a pooling along one axis, if the node is part of one.

    TensorFlow has no ops for one spatial axis. It adds an axis of size 1, uses the op for two, and
    removes that axis again. Where the node is no such op, the result describes it as it is.
    """
    x, y = node.inputs[0], node.outputs[0]
    as_it_is = Found(node, x, window, y)
    axis = 2 if windows.has_channels_first(node) else 1
    squeeze = y.sole_reader
    pads_first_axis = bool(window.pads and any(window.pads[0]))
    ignores_first_axis = window.rank == 2 and window.taps[0] == 1 and not pads_first_axis
    if not (ignores_first_axis and x.axes[axis] == 1 and stock_ops.is_reshape(x.node)):
        return as_it_is
    if not (squeeze and stock_ops.is_reshape(squeeze) and squeeze.graph is node.graph):
        return as_it_is
    source, result = x.inputs[0], squeeze.outputs[0]
    for wide, narrow in (x, source), (y, result):
        if narrow.axes != (*wide.axes[:axis], *wide.axes[axis + 1 :]):
            return as_it_is
    pads = window.pads and window.pads[1:]
    line = Window(window.taps[1:], window.strides[1:], window.dilations[1:], pads)
    return Found(node, source, line, result)


def replace(found: Found, operation: Linear | Pool, name: str) -> None:
    """Puts the operation, with the window that was found, in the place of the stock op."""
    node, x, window, result = found
    operation = dataclasses.replace(operation, window=window)
    has_channels_first = windows.has_channels_first(node)
    y = apply_in_layout(node.graph, operation, x, has_channels_first, name)
    result.replace(y)
    if result is not node.outputs[0]:
        # What reads the stock op's sizes would keep it running, so it gets an empty image. Only the
        # added axis may be the empty one: whatever needs its size already has the constant 1.
        added = 2 if has_channels_first else 1
        shape = (*y.axes[:added], 0, *y.axes[added:])
        empty = build.indexing(node.graph, tf.zeros, [build.of_sizes(shape)], tf.float32, shape)
        node.outputs[0].replace(empty)


def apply_in_layout(
    graph: Graph, operation: Linear | Pool, x: Value, has_channels_first: bool, name: str
) -> Value:
    """Applies `operation`, which takes its channels last, and gives the layout that `x` has."""
    if not has_channels_first:
        return windows.apply(graph, operation, [x], name)
    x = build.transpose(graph, x, windows.channels_to_last(x.rank))
    y = windows.apply(graph, operation, [x], name)
    return build.transpose(graph, y, windows.channels_to_first(y.rank))


def _match(node: Node, context: Context) -> tuple[Found, Linear] | None:
    x, kernel = node.inputs
    if x.constant or not (weight := kernel.constant):
        return None
    if x.dtype not in FLOATS:
        raise NoMatch(f"it is in {x.dtype.name}")
    if x.rank != kernel.rank or node.outputs[0].rank != x.rank:
        raise NoMatch("the rank of its input is not known")
    *taps, inputs, outputs = weight.shape
    channels = x.axes[1 if windows.has_channels_first(node) else -1]
    dilations = windows.spatial(node, node.attribute("dilations"))
    if node.op == "DepthwiseConv2dNative":
        # On the CPU this op ignores them, but not under XLA.
        if dilations != (1, 1):
            raise NoMatch("its dilations mean different things on different devices")
        channels, inputs, outputs = inputs, 1, inputs * outputs
        weight = weight.reshaped([*taps, inputs, outputs])
    if not isinstance(channels, int):
        raise NoMatch("its number of channels is not known")
    window = dilations and windows.stock_window(node, taps, dilations)
    if not (window and weight.size and _has_whole_groups(channels, inputs, outputs)):
        raise NoMatch("its sizes or strides are not those of a convolution")
    return without_unit_axis(node, window), Linear(weight, groups=channels // inputs)


def _has_whole_groups(channels: int, group_inputs: int, outputs: int) -> bool:
    groups, remainder = divmod(channels, group_inputs)
    return groups > 0 and remainder == 0 and outputs % groups == 0


def _build(match: tuple[Found, Linear], context: Context) -> None:
    found, linear = match
    weight = linear.weight.reshaped([*found.window.taps, *linear.weight.shape[-2:]])
    replace(found, dataclasses.replace(linear, weight=weight), weight.name or found.node.name)


RULE = Rule(CONVOLUTIONS, _match, _build)


def unwrap_compiled(graph: Graph, context: Context) -> None:
    """Takes a lone convolution out of a function that XLA compiles.

    Keras wraps each convolution that TensorFlow's CPU ops lack in such a function. Ours need no
    XLA.
    """
    for call in [node for node in graph.walk() if node.op == "Compiled"]:
        (body,) = call.bodies
        if not body.results.controls and _is_one_convolution(body.nodes[:-1]):
            build.inline(call)


def _is_one_convolution(nodes: list[Node]) -> bool:
    """Whether they are one convolution, and ops that only move its data or work out sizes."""

    def is_auxiliary(node: Node) -> bool:
        if stock_ops.is_reshape(node) or node.op in _MOVES:
            return True
        gives_integers = all(y.dtype.is_integer for y in node.outputs)
        return bool(node.op) and not node.is_stateful and gives_integers

    computing = [node for node in nodes if not is_auxiliary(node)]
    return len(computing) == 1 and windows.convolution_of(computing[0]) is not None
