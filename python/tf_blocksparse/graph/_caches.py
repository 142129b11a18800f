"""Keeps a decoding step from copying its whole cache.

A loop that restacks its state on every step carries the parts instead, each updated in place.
"""

from __future__ import annotations

import functools
from typing import Any

import tensorflow as tf

from tf_blocksparse._library import RAW_OPS
from tf_blocksparse.graph._ir import Context, Graph, Node, Value
from tf_blocksparse.ops._portable import is_portable


def _part_taken(node: Node) -> tuple[int, int] | None:
    """The axis and the index, if it is `x[:, ..., :, index]`."""
    if node.op != "StridedSlice" or node.attribute("new_axis_mask"):
        return None
    begin, strides, shrunk = (
        node.inputs[1].integers(),
        node.inputs[3].integers(),
        node.attribute("shrink_axis_mask"),
    )
    if not begin or not strides or set(strides) != {1} or shrunk.bit_count() != 1:
        return None
    axis, ellipsis = shrunk.bit_length() - 1, node.attribute("ellipsis_mask")
    whole = node.attribute("begin_mask") & node.attribute("end_mask") | shrunk | ellipsis
    is_plain = whole == (1 << len(begin)) - 1 and not ellipsis & (shrunk - 1)
    return (axis, begin[axis]) if is_plain else None


def _stack(graph: Graph, parts: list[Value], axis: int, like: Value) -> Value:
    return graph.call(
        "Pack", lambda *x: tf.stack(x, axis), parts, like.dtype, like.shape, axis=axis
    )


def simplify(graph: Graph, context: Context) -> None:
    """Takes a part straight from what was stacked, and merges transposes."""
    for node in list(graph.walk()):
        if node.op == "Transpose" and (order := node.inputs[1].integers()):
            x = node.inputs[0]
            if order == sorted(order) or (x.op == "Transpose" and x.inputs[1].fixed):
                node.outputs[0].replace(node.graph.transpose(x, order))
        elif (taken := _part_taken(node)) and (stack := node.inputs[0].node) and stack.op == "Pack":
            rank, count = node.inputs[0].rank, len(stack.inputs)
            if (
                rank > 0
                and stack.attribute("axis") % rank == taken[0]
                and -count <= taken[1] < count
            ):
                node.outputs[0].replace(stack.inputs[taken[1]])


def _split_state(loop: Node) -> bool:
    step = loop.bodies[1]
    for index, result in enumerate(step.results.inputs):
        state = step.arguments[index]
        if result.node is None or result.op != "Pack" or not state.shape:
            continue
        axis, parts = result.node.attribute("axis") % state.rank, list(result.inputs)
        readers = [reader for body in loop.bodies for reader in body.arguments[index].readers]
        is_by_parts = all((_part_taken(r) or (-1,))[0] == axis or r.op == "Shape" for r in readers)
        if state.shape[axis] != len(parts) or not readers or not is_by_parts:
            continue
        shape = (*state.shape[:axis], *state.shape[axis + 1 :])
        for body in loop.bodies:
            arguments = [Value(state.dtype, shape) for _ in parts]
            body.arguments[index].replace(_stack(body, arguments, axis, state))
            body.arguments[index : index + 1] = arguments
        step.results.inputs[index : index + 1] = parts
        loop.inputs[index : index + 1] = _parts_of(
            loop.graph, loop.inputs[index], axis, len(parts), shape
        )
        outputs = [Value(state.dtype, shape, loop) for _ in parts]
        loop.outputs[index].replace(_stack(loop.graph, outputs, axis, state))
        loop.outputs[index : index + 1] = outputs
        return True
    return False


def _parts_of(graph: Graph, x: Value, axis: int, count: int, shape: Any) -> list[Value]:
    if x.node and x.op == "Pack" and x.rank > 0 and x.node.attribute("axis") % x.rank == axis:
        return list(x.inputs)
    node = Node("Unpack", [x], graph, emit=functools.partial(tf.unstack, num=count, axis=axis))
    return [node.give(x.dtype, shape) for _ in range(count)]


def split_loop_state(graph: Graph, context: Context) -> None:
    for loop in [node for node in graph.walk() if node.op == "While"]:
        is_split = False
        while _split_state(loop):
            is_split = True
            while _split_state(loop):
                continue
            graph.refresh()
            simplify(loop.bodies[1], context)
            graph.refresh()
        if is_split:
            context.note("a loop's stacked state: carried in parts")


def _update(x: tf.Tensor, update: tf.Tensor, start: tf.Tensor) -> tf.Tensor:
    return RAW_OPS.tf_blocksparse_update_slice(x, update, tf.cast(start, tf.int32))


def update_in_place(graph: Graph, context: Context) -> None:
    """Outside XLA, the stock op is compiled by itself and copies the operand."""
    for node in [node for node in graph.walk() if node.op == "XlaDynamicUpdateSlice"]:
        if not (context.on_gpu or is_portable()):
            node.emit = _update
