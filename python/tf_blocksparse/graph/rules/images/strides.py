"""Leaves out the positions of an image that nothing reads.

Pattern: a value whose readers all have one tap and the same stride. In the first ResNets a block
starts so, and reads only a quarter of the block before it. Check: only elementwise ops lie between
that value and a convolution with a stride of 1. Build: the stride moves up to the last convolution
with more than one tap, and all that follows it runs on the smaller image.
"""

from __future__ import annotations

import dataclasses

from tf_blocksparse.graph._context import Context
from tf_blocksparse.graph.ir import sizes, stock_ops
from tf_blocksparse.graph.ir.graph import Graph, Node, Value
from tf_blocksparse.graph.ir.operations import Linear, Pool, Window
from tf_blocksparse.graph.rules.images import windows
from tf_blocksparse.graph.rules.images.padding import explicit_pads

Strides = tuple[int, ...]


def move_strides_up(graph: Graph, context: Context) -> None:
    for node in list(graph.walk()):
        for value in node.outputs:
            strides = _strides_of_readers(value)
            if strides is None or not _can_be_strided(value):
                continue
            fewer = _strided(value, strides)
            for reader in list(value.readers):
                reader.outputs[0].replace(_at_stride(reader, fewer, (1,) * len(strides)))
            context.notes.gained("positions that a stride passes over: left out")


def _has_one_tap(node: Node) -> bool:
    window = windows.window_of(node)
    is_mean = isinstance(node.operation, Pool) and node.operation.kind == "image_mean"
    return window is not None and max(window.taps) == 1 and not window.has_pads and not is_mean


def _strides_of_readers(value: Value) -> Strides | None:
    """The readers' strides, if all readers have one tap and the same strides above 1."""
    if not value.readers or not all(map(_has_one_tap, value.readers)):
        return None
    found = {window.strides for node in value.readers if (window := windows.window_of(node))}
    is_local = all(node.graph is value.graph for node in value.readers)
    if not is_local or len(found) > 1:
        return None
    (strides,) = found
    return strides if max(strides) > 1 else None


def _is_private(value: Value, reader: Node) -> bool:
    return set(value.readers) == {reader} and value.graph is reader.graph


def _can_be_strided(value: Value) -> bool:
    """Whether computing only some positions of the value would save a convolution any work."""
    node = value.node
    if node is None:
        return False
    if linear := windows.convolution_of(node):
        window = linear.window
        return window is not None and max(*window.strides, *window.dilations) == 1
    return _is_by_position(node) and any(
        _is_private(x, node) and _can_be_strided(x) for x in node.inputs
    )


def _is_by_position(node: Node) -> bool:
    """Whether the node treats each position by itself."""
    rank = node.outputs[0].rank
    return stock_ops.is_elementwise(node) and all(
        _is_same_everywhere(x) or (x.rank == rank and x.dtype == node.outputs[0].dtype)
        for x in node.inputs
    )


def _is_same_everywhere(x: Value) -> bool:
    return x.rank >= 0 and all(size == 1 for size in x.axes[:-1])


def _strided(value: Value, strides: Strides) -> Value:
    """A copy of the value that computes only the positions at these strides."""
    node = value.node
    assert node
    if not windows.window_of(node):
        inputs = [_strided_input(x, node, strides) for x in node.inputs]
        return node.copy(inputs, [sizes.broadcast_shapes(x.axes for x in inputs)]).outputs[0]
    x = node.inputs[0]
    if _has_one_tap(node) and _is_private(x, node) and _can_be_strided(x):
        return _at_stride(node, _strided(x, strides), (1,) * len(strides))
    return _at_stride(node, x, strides)


def _strided_input(x: Value, reader: Node, strides: Strides) -> Value:
    if _is_same_everywhere(x):
        return x
    if _is_private(x, reader) and _can_be_strided(x):
        return _strided(x, strides)
    return windows.apply(reader.graph, Pool("max", Window.of_one_tap(strides)), [x], reader.name)


def _at_stride(node: Node, x: Value, strides: Strides) -> Value:
    """The result of a copy of a convolution or a pooling, on `x` and with these strides."""
    operation = node.operation
    assert isinstance(operation, Linear | Pool) and operation.window
    pads = explicit_pads(node) or ((0, 0),) * len(strides)
    window = dataclasses.replace(operation.window, strides=strides, pads=pads)
    return windows.apply(node.graph, dataclasses.replace(operation, window=window), [x], node.name)
