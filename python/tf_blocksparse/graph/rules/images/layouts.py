"""Keeps the channels last from one convolution to the next, in a graph that has them first.

Each convolution of such a graph lies between two transposes. The second moves down past each op
that can take its channels last, until it meets the first of the next convolution and they cancel.
"""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
import tensorflow as tf

from tf_blocksparse.graph._context import Context
from tf_blocksparse.graph.ir import build, stock_ops
from tf_blocksparse.graph.ir.graph import Graph, Node, Value
from tf_blocksparse.graph.rules.images import windows


def move_channels_last(graph: Graph, context: Context) -> None:
    images: set[Value] = set()  # with their channels last

    def is_moved(x: Value) -> bool:
        """Whether it is one of those images, transposed to have its channels first."""
        order = build.permutation(x.node)
        return order == windows.channels_to_first(x.rank) and x.inputs[0] in images

    for node in list(graph.walk()):
        if windows.window_of(node):
            images.add(node.outputs[0])
            _pad_after_transposing(node.inputs[0])
        elif not any(map(is_moved, node.inputs)) or not node.outputs:
            continue
        elif order := build.permutation(node):
            node.outputs[0].replace(build.transpose(node.graph, node.inputs[0], order))
        else:
            rank = next(filter(is_moved, node.inputs)).rank
            if not (y := _with_channels_last(node, rank)):
                continue
            if y.rank == rank:
                images.add(y)
                y = build.transpose(node.graph, y, windows.channels_to_first(rank))
            node.outputs[0].replace(y)


def _pad_after_transposing(x: Value) -> None:
    """Moves a transpose in front of a `Pad`, so that the first convolution finds its padding."""
    if build.permutation(x.node) == windows.channels_to_last(x.rank):
        pad = x.inputs[0].node
        if pad and pad.op == "Pad" and (moved := _with_channels_last(pad, x.rank)):
            x.replace(moved)


def _with_channels_last(node: Node, rank: int) -> Value | None:
    """The result of a copy of the node that has its channels last, if one can be made."""
    graph, result, order = node.graph, node.outputs[0], windows.channels_to_last(rank)
    x, *others = node.inputs
    attributes = node.attributes

    def moved(values: Sequence[Value]) -> list[Value]:
        return [_moved(graph, value, order) for value in values]

    def moved_axes(value: Value) -> Value:
        axes = [order.index(axis) for axis in stock_ops.axes_of(value, rank) or ()]
        assert value.constant
        return build.constant(np.reshape(axes, value.constant.shape), value.dtype)

    if result.rank < 0 or any(y.readers for y in node.outputs[1:]):
        return None
    if node.op in ("BiasAdd", *stock_ops.BATCH_NORMS) and windows.has_channels_first(node):
        if node.op != "BiasAdd" and node.attribute("is_training"):
            return None
        name = b"NDHWC" if rank == 5 and node.op != "BiasAdd" else b"NHWC"
        attributes = attributes | {"data_format": tf.compat.v1.AttrValue(s=name)}
        inputs = [*moved([x]), *others]
    elif stock_ops.is_elementwise(node) and node.op != "BiasAdd" and result.rank == rank:
        if not all(each.constant or each.rank in (0, rank) for each in node.inputs):
            return None
        inputs = moved(node.inputs)
    elif node.op == "ConcatV2" and stock_ops.axes_of(others[-1], rank):
        if any(each.rank != rank for each in node.inputs[:-1]):
            return None
        inputs = [*moved(node.inputs[:-1]), moved_axes(others[-1])]
    elif node.op == "Pad" and (pads := others[0].integers()):
        inputs = [*moved([x]), build.constant(np.reshape(pads, (rank, 2))[order], others[0].dtype)]
    elif node.op == "Mean" and sorted(stock_ops.axes_of(others[0], rank) or ()) == order[1:-1]:
        inputs = [*moved([x]), moved_axes(others[0])]
    else:
        return None
    shape = tuple(result.axes[axis] for axis in order) if result.rank == rank else result.shape
    shapes = [shape, *(y.shape for y in node.outputs[1:])]
    return node.copy(inputs, shapes, attributes=attributes).outputs[0]


def _moved(graph: Graph, value: Value, order: list[int]) -> Value:
    """Transposes an input, after giving it the leading axes that it would get by broadcasting."""
    if value.rank == 0:
        return value
    value = build.reshape(graph, value, (1,) * (len(order) - value.rank) + value.axes)
    return build.transpose(graph, value, order)
