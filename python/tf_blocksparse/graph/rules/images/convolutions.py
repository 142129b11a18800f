"""A convolution with a constant kernel becomes a `Linear`, on images with their channels last."""

from __future__ import annotations

import dataclasses
from typing import NamedTuple

from tf_blocksparse.graph._context import Context
from tf_blocksparse.graph.ir import build, stock_ops
from tf_blocksparse.graph.ir.graph import FLOATS, Graph, Node, Value
from tf_blocksparse.graph.ir.operations import Linear, Pool, Window
from tf_blocksparse.graph.rules.images import windows
from tf_blocksparse.graph.rules.rule import NoMatch, Rule

CONVOLUTIONS = ("Conv2D", "Conv3D", "DepthwiseConv2dNative")
_MOVES = ("BatchToSpaceND", "Pad", "SpaceToBatchND", "Transpose")


class Found(NamedTuple):
    node: Node
    x: Value
    window: Window
    result: Value


def without_unit_axis(node: Node, window: Window) -> Found:
    """TensorFlow has no ops for one spatial axis, and convolves an image of one line instead."""
    x, y = node.inputs[0], node.outputs[0]
    found, axis = Found(node, x, window, y), 2 if windows.has_channels_first(node) else 1
    squeeze = y.sole_reader
    is_idle = window.rank == 2 and window.taps[0] == 1 and not any((window.pads or [()])[0])
    if not (is_idle and x.axes[axis] == 1 and stock_ops.is_reshape(x.node)):
        return found
    if not (squeeze and stock_ops.is_reshape(squeeze) and squeeze.graph is node.graph):
        return found
    source, result = x.inputs[0], squeeze.outputs[0]
    for wide, narrow in (x, source), (y, result):
        if narrow.axes != (*wide.axes[:axis], *wide.axes[axis + 1 :]):
            return found
    pads = window.pads and window.pads[1:]
    line = Window(window.taps[1:], window.strides[1:], window.dilations[1:], pads)
    return Found(node, source, line, result)


def replace(found: Found, operation: Linear | Pool, name: str) -> None:
    node, x, window, result = found
    operation = dataclasses.replace(operation, window=window)
    is_first = windows.has_channels_first(node)
    result.replace(apply_in_layout(node.graph, operation, x, is_first, name))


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
    if (
        not (window and weight.size and channels)
        or channels % inputs
        or outputs % (channels // inputs)
    ):
        raise NoMatch("its sizes or strides are not those of a convolution")
    return without_unit_axis(node, window), Linear(weight, groups=channels // inputs)


def _build(match: tuple[Found, Linear], context: Context) -> None:
    found, linear = match
    weight = linear.weight.reshaped([*found.window.taps, *linear.weight.shape[-2:]])
    replace(found, dataclasses.replace(linear, weight=weight), weight.name or found.node.name)


RULE = Rule(CONVOLUTIONS, _match, _build)


def unwrap_compiled(graph: Graph, context: Context) -> None:
    """Keras has XLA compile each convolution that TensorFlow's CPU ops lack. Ours need no XLA."""
    for call in [node for node in graph.walk() if node.op == "Compiled"]:
        (body,) = call.bodies
        nodes = body.nodes[:-1]
        if not body.results.controls and _is_one_convolution(nodes):
            for node in nodes:
                node.graph = call.graph
                for y in node.outputs:
                    y.graph = call.graph
            for old, new in zip(call.outputs, body.results.inputs, strict=True):
                old.replace(new)


def _is_one_convolution(nodes: list[Node]) -> bool:
    """With ops that only move its data, or work out sizes."""
    computing = [
        node
        for node in nodes
        if not (stock_ops.is_reshape(node) or node.op in _MOVES)
        and not (node.op and not node.is_stateful and all(y.dtype.is_integer for y in node.outputs))
    ]
    return len(computing) == 1 and windows.convolution_of(computing[0]) is not None
