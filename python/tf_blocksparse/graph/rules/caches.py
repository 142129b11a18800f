"""Keeps a decoding step from copying its whole key-value cache.

Pattern: a loop with a tensor in its state that each step builds by stacking parts, such as the
caches of all layers. Check: the loop reads that tensor only one part at a time, along the same
axis. Build: the loop carries the parts as separate state, so nothing is stacked inside it.
"""

from __future__ import annotations

from tf_blocksparse.graph._context import Context
from tf_blocksparse.graph.ir import build
from tf_blocksparse.graph.ir.graph import Graph, Node, Value
from tf_blocksparse.graph.rules import simplify


def split_loop_state(graph: Graph, context: Context) -> None:
    split: set[Node] = set()
    # A part may be a stack itself, as a layer's keys and values are.
    while found := [(n, i) for n in graph.walk() if n.op == "While" for i in _stacked_state(n)]:
        for loop, index in reversed(found):  # so that the other indices stay valid
            _split(loop, index)
            split.add(loop)
        graph.refresh()
        simplify.tidy(graph, context)  # which turns each slice of a stack into that part
        graph.refresh()
    if split:
        context.notes.gained("a loop's stacked state: carried in parts", len(split))


def _stack_axis(value: Value) -> int | None:
    """The axis along which the value is stacked, if a `Pack` makes it."""
    if value.node is None or value.op != "Pack" or value.rank <= 0:
        return None
    return int(value.node.attribute("axis") % value.rank)


def _stacked_state(loop: Node) -> list[int]:
    """The indices of the state that each step stacks, and that is read only part by part."""
    found = []
    step = loop.bodies[1]
    for index, (state, result) in enumerate(zip(step.arguments, step.results.inputs, strict=True)):
        axis = _stack_axis(result)
        if axis is None or state.rank != result.rank or state.axes[axis] != len(result.inputs):
            continue
        readers = [node for body in loop.bodies for node in body.arguments[index].data_readers]
        taken = [simplify.part_taken(node) for node in readers]
        if taken and all(each and each[0] == axis for each in taken):
            found.append(index)
    return found


def _split(loop: Node, index: int) -> None:
    """Replaces the state at `index` with its parts, in the loop's bodies, inputs and outputs."""
    results = loop.bodies[1].results
    stacked = results.inputs[index]
    axis, count = _stack_axis(stacked) or 0, len(stacked.inputs)

    def in_parts(whole: Value, graph: Graph, node: Node | None = None) -> list[Value]:
        """New values, whose stack takes the place of the whole."""
        shape = (*whole.axes[:axis], *whole.axes[axis + 1 :])
        own = [None if simplify.is_own_size(whole, size) else size for size in shape]
        parts = [Value(whole.dtype, own, graph, node) for _ in range(count)]
        whole.replace(build.stock(graph, "Pack", parts, whole.shape, axis=axis))
        return parts

    for body in loop.bodies:
        body.arguments[index : index + 1] = in_parts(body.arguments[index], body)
    results.inputs[index : index + 1] = stacked.inputs
    loop.inputs[index : index + 1] = _unstacked(loop.graph, loop.inputs[index], axis, count)
    loop.outputs[index : index + 1] = in_parts(loop.outputs[index], loop.graph, loop)


def _unstacked(graph: Graph, x: Value, axis: int, count: int) -> list[Value]:
    if _stack_axis(x) == axis:
        return list(x.inputs)
    node = build.stock_node(graph, "Unpack", [x], num=count, axis=axis)
    shape = x.shape and (*x.shape[:axis], *x.shape[axis + 1 :])
    return [node.add_output(x.dtype, shape) for _ in range(count)]
