"""Brings a graph to one form, so that the other rules meet fewer spellings.

In one walk it infers symbolic shapes, folds constants, removes ops that do nothing, turns
arithmetic on shapes into `Sizes`, and merges nodes that compute the same.
"""

from __future__ import annotations

from collections.abc import Hashable
from typing import Any

import tensorflow as tf

from tf_blocksparse.graph._context import Context
from tf_blocksparse.graph.ir import build, shapes, sizes, stock_ops, variables
from tf_blocksparse.graph.ir.graph import Graph, Node, Value
from tf_blocksparse.graph.rules import folding

_Known = dict[Hashable, Any]  # the nodes and constants met so far, by what they compute


def simplify(graph: Graph, context: Context) -> None:
    variables.protect_references(graph)
    _simplify(graph, {}, follows_loops=True)


def tidy(graph: Graph, context: Context) -> None:
    """Simplifies again after other rewrites, when the shapes in loops are known already."""
    _simplify(graph, {}, follows_loops=False)


def _simplify(graph: Graph, known: _Known, follows_loops: bool) -> None:
    for node in graph.nodes:
        _simplify_node(node, known, follows_loops)
    if graph.parent:
        _unwrap_results(graph.results)
    graph.results.controls = [node for node in graph.results.controls if _has_effect(node)]


def _simplify_node(node: Node, known: _Known, follows_loops: bool) -> None:
    node.controls = _without_idle_nodes(node.controls)
    for index, value in enumerate(node.inputs):
        if value.constant:
            _set_input(node, index, known.setdefault(value.constant.key, value))
    if node.type == "CustomGradient":
        _drop_frozen_weights(node)
    # A conditional on a constant gives way to its branch, as for a batch norm's `is_training`.
    taken = node.taken_branch()
    if taken is not None and node.op and not any(n.is_stateful for n in node.bodies[taken].walk()):
        body = node.bodies[taken]
        moved, body.results.controls = body.nodes[:-1], []
        build.inline(node, taken)
        body.nodes = [body.results]
        for inner in moved:
            _simplify_node(inner, known, follows_loops)
        return
    for body in node.bodies:
        _simplify(body, dict(known), follows_loops)
    shapes.infer(node)
    if node.type == "While" and follows_loops:
        _keep_sizes_round_loop(node, known)
    if node.op and node.outputs and not node.bodies and not node.is_stateful:
        simpler = _simpler(node) or _equal_node(node, known).outputs
        for old, new in zip(node.outputs, simpler, strict=True):
            old.replace(_merged(new, known))


def _drop_frozen_weights(node: Node) -> None:
    """Takes from a custom gradient the inputs that are constants, and their gradients.

    It would otherwise keep a layer's float weights in the graph, beside the packed ones.
    """
    (body,) = node.bodies
    ports = list(zip(node.inputs, node.outputs, body.arguments, strict=True))
    kept = [
        i for i, (x, y, seed) in enumerate(ports) if y.readers or seed.readers or not x.constant
    ]
    if len(kept) in (0, len(ports)):
        return
    gradients = dict(zip(node.attribute("given"), body.results.inputs, strict=True))
    node.inputs[:], node.outputs[:], body.arguments[:] = zip(*(ports[i] for i in kept), strict=True)
    body.results.inputs[:] = [gradients[i] for i in kept if i in gradients]
    given = [place for place, i in enumerate(kept) if i in gradients]
    node.attributes["given"] = tf.compat.v1.AttrValue(list={"i": given})


def _unwrap_results(results: Node) -> None:
    """Removes each `Identity` that only makes a result wait for the graph's effects.

    The results wait for those anyway, and the `Identity` would hide a loop's state from patterns.
    """
    for index, value in enumerate(results.inputs):
        node = value.node
        is_identity = node and node.type == "Identity" and not node.obstacle
        if node and is_identity and set(node.controls) <= set(results.controls):
            _set_input(results, index, node.inputs[0])


def _set_input(node: Node, index: int, value: Value) -> None:
    if node.inputs[index] is not value:
        node.inputs[index].readers.remove(node)
        node.inputs[index] = value
        value.readers.append(node)


def _merged(value: Value, known: _Known) -> Value:
    """The existing value that equals one which was just built, or else that one."""
    node = value.node
    if value.constant:
        return known.setdefault(value.constant.key, value)  # type: ignore[no-any-return]
    if node and node.op in ("Reshape", "Transpose", "Fill"):
        return _equal_node(node, known).outputs[0]
    return value


def _equal_node(node: Node, known: _Known) -> Node:
    """The first node that was met with the same op, attributes and inputs."""
    if node.operation:
        return node
    attributes = [(name, each.SerializeToString()) for name, each in node.attributes.items()]
    inputs = [x.constant.key if x.constant else x for x in node.inputs]
    # A value from outside a loop becomes part of its state, in which XLA takes no strings or lists.
    may_cross = all(y.dtype not in (tf.string, tf.variant) for y in node.outputs)
    key = node.type, node.device, frozenset(attributes), None if may_cross else node.graph, *inputs
    return known.setdefault(key, node)  # type: ignore[no-any-return]


def _without_idle_nodes(controls: list[Node]) -> list[Node]:
    """Replaces each control edge from a node that computes nothing with that node's own."""
    flat: list[Node] = []
    for node in controls:
        is_empty = node.type in ("Const", "Identity", "NoOp") and not node.obstacle
        is_empty = is_empty and all(x.constant for x in node.inputs)
        # This was ordered only for its reads of variables, which have become constants.
        is_pure = node.type in ("Compiled", "While") and not _has_effect(node)
        flat += node.controls if is_empty or is_pure else [node]
    return list(dict.fromkeys(flat))


def _has_effect(node: Node) -> bool:
    """Whether the node may have an effect.

    A loop or a branch may have none left, once its reads of variables have become constants.
    """
    if not node.bodies or node.obstacle or node.controls:
        return True
    return any(inner.is_stateful for body in node.bodies for inner in body.walk())


def _simpler(node: Node) -> list[Value] | None:
    """Simpler values that equal the node's outputs, if there are any."""
    graph, result = node.graph, node.outputs[0]
    # Only a `Session` can feed a placeholder, and only by a name that is kept.
    is_unfed = node.op == "PlaceholderWithDefault" and not node.keeps_name
    if is_unfed or node.op in ("Identity", "IdentityN", "Snapshot"):
        return list(node.inputs)
    if folded := folding.fold(node):
        return folded
    if all(y.elements and None not in y.elements for y in node.outputs):
        return [_as_sizes(y) for y in node.outputs]
    if not node.inputs or min(node.inputs[0].rank, result.rank) < 0:
        return None
    x = node.inputs[0]
    if order := build.permutation(node):
        return [build.transpose(graph, x, order)]
    if node.op in ("OnesLike", "ZerosLike") and (x.dtype.is_floating or x.dtype.is_bool):
        number = build.constant(1 if node.op == "OnesLike" else 0, x.dtype)
        fill = build.stock_node(graph, "Fill", [build.of_sizes(x.axes), number])
        return [fill.add_output(x.dtype, x.shape)]
    is_unchanged = (x.dtype, x.shape) == (result.dtype, result.shape)
    if node.op in ("BroadcastTo", "Cast", "Tile") and is_unchanged:
        return [x]
    is_widened = x.op == "Cast" and (x.inputs[0].dtype, x.dtype) == (tf.int32, tf.int64)
    if node.op == "Cast" and is_widened and result.dtype == tf.int32:
        return [x.inputs[0]]
    if node.op == "XlaDynamicUpdateSlice" and node.inputs[1].shape == x.shape:
        return [node.inputs[1]]
    if node.op == "Reshape" and not any(is_own_size(result, size) for size in result.axes):
        return [build.reshape(graph, x, result.axes)]
    if part := _part_of_stack(node):
        return [part]
    return None


def _as_sizes(value: Value) -> Value:
    elements = [size for size in value.elements or () if size is not None]
    return build.of_sizes(elements, value.dtype, value.rank)


def is_own_size(value: Value, size: sizes.Size) -> bool:
    """Whether that size is known only from the value's own shape, and not from an earlier one.

    A rewrite that needs such a size would keep the value's node alive.
    """
    return any(origin.value.current() is value for origin in sizes.origins(size))


def part_taken(node: Node) -> tuple[int, int] | None:
    """The axis and the index, if the node is `x[:, ..., :, index]`."""
    index = stock_ops.slice_index(node) if node.op == "StridedSlice" else None
    taken = [(axis, each) for axis, each in enumerate(index or ()) if each != slice(None)]
    return taken[0] if len(taken) == 1 and isinstance(taken[0][1], int) else None


def _part_of_stack(node: Node) -> Value | None:
    """The part, if the node takes one part out of a `Pack`."""
    stack = node.inputs[0]
    if stack.node is None or stack.op != "Pack" or not (taken := part_taken(node)):
        return None
    axis, index = taken
    is_inside = -len(stack.inputs) <= index < len(stack.inputs)
    is_along_stack = stack.node.attribute("axis") % stack.rank == axis
    return stack.inputs[index] if is_inside and is_along_stack else None


def _keep_sizes_round_loop(loop: Node, known: _Known) -> None:
    """Proves by induction which sizes of a loop's state stay as they start.

    It assumes that all unknown sizes do, infers the shapes of one step, and drops each assumption
    that the step does not keep. It repeats that until all that remain hold.
    """
    step = loop.bodies[1]
    assumed = {
        (index, axis)
        for index, (start, state) in enumerate(zip(loop.inputs, step.arguments, strict=True))
        for axis in range(state.rank if start.rank == state.rank else 0)
        if not isinstance(state.axes[axis], int) and not isinstance(start.axes[axis], int)
    }
    if not assumed:
        return
    declared = [sizes.static(state.shape) for state in step.arguments]

    def assume(state: list[Value]) -> None:
        for index, (value, shape) in enumerate(zip(state, declared, strict=True)):
            if shape is not None:
                start = loop.inputs[index]
                value.set_shape(
                    start.axes[axis] if (index, axis) in assumed else size
                    for axis, size in enumerate(shape)
                )

    def holds(index: int, axis: int) -> bool:
        start, result = loop.inputs[index], step.results.inputs[index]
        return result.rank == start.rank and result.axes[axis] == start.axes[axis]

    step.sort()
    proved = [(y, y.shape) for node in step.nodes for y in node.outputs]
    while True:
        for value, shape in proved:  # What followed from a failed assumption must not stay.
            value.shape = shape
        assume(step.arguments)
        for node in step.nodes:
            shapes.infer(node)
        if all(holds(*each) for each in assumed):
            break
        assumed = {each for each in assumed if holds(*each)}
    assume(loop.outputs)
    for body in loop.bodies:
        assume(body.arguments)
        body.sort()
        _simplify(body, dict(known), follows_loops=False)
