"""Finds the nodes inside TensorFlow 1's conditionals and loops, so that no rule touches them.

These have no bodies. They are made of `Switch`, `Merge`, `Enter` and `Exit` nodes in the graph
itself. Between those, a tensor may be dead or belong to one iteration, which a rewrite would have
to preserve.
"""

from __future__ import annotations

from collections.abc import Hashable

from tf_blocksparse.graph.ir.graph import Graph, Node, Value, is_back_edge

OBSTACLE = "it is inside a TensorFlow 1 conditional or loop"
_OPS = ("Switch", "Merge", "Enter", "Exit", "NextIteration", "LoopCond", "ControlTrigger")
_FRAME, _UNKNOWN = "frame", "unknown"

# The loops and conditionals that a node is inside, the outermost first. An entry is `_FRAME` for a
# loop, and for a conditional its predicate together with the side of the `Switch`.
Scope = tuple[Hashable, ...]


def mark(graph: Graph) -> None:
    """Sets the obstacle of each node that is inside such a conditional or loop."""
    scopes: dict[Node, Scope] = {}

    def scope_of(value: Value) -> Scope:
        node = value.node
        if node is None or node not in scopes:
            return ()
        if _kind(node) == "Switch":
            return (*scopes[node], (node.inputs[1], node.outputs.index(value)))
        return scopes[node]

    for node in graph.nodes[:-1]:
        given = [scope_of(x) for x in node.inputs if not is_back_edge(x)]
        given += [scopes.get(control, ()) for control in node.controls]
        scopes[node] = _scope_after(_kind(node), given)
        if scopes[node] or _kind(node) in _OPS:
            node.obstacle = OBSTACLE
        for body in node.bodies:
            mark(body)


def is_in(graph: Graph) -> bool:
    """Whether the graph, which has been marked, has any such conditional or loop."""
    return any(node.obstacle == OBSTACLE for node in graph.nodes)


def _kind(node: Node) -> str:
    return node.type.removeprefix("Ref")


def _scope_after(kind: str, given: list[Scope]) -> Scope:
    """The scope of a node of this kind, from the scopes of its inputs."""
    inner = max(given, key=len, default=())
    if kind == "Merge" and _are_both_sides(given):
        return inner[:-1]
    if any(scope != inner[: len(scope)] for scope in given):
        return (_UNKNOWN,)
    if kind == "Enter":
        return (*inner, _FRAME)
    if kind == "Exit" and _FRAME in inner:
        innermost_frame = max(i for i, entry in enumerate(inner) if entry == _FRAME)
        return inner[:innermost_frame]
    return inner


def _are_both_sides(scopes: list[Scope]) -> bool:
    """Whether these are the two sides of one conditional, so that a `Merge` of them ends it."""
    if len(scopes) != 2 or not all(scope and isinstance(scope[-1], tuple) for scope in scopes):
        return False
    (*first_outer, first), (*second_outer, second) = scopes
    assert isinstance(first, tuple) and isinstance(second, tuple)
    return first_outer == second_outer and first[0] is second[0] and first[1] != second[1]
