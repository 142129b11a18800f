"""Finds the nodes inside TensorFlow 1's conditionals and loops.

There a tensor may be dead or belong to an iteration, which a rewrite would have to preserve.
"""

from __future__ import annotations

from collections.abc import Hashable

from tf_blocksparse.graph.ir.graph import Graph, Node, Value, is_back_edge

OBSTACLE = "it is inside a TensorFlow 1 conditional or loop"
_OPS = ("Switch", "Merge", "Enter", "Exit", "NextIteration", "LoopCond", "ControlTrigger")
_FRAME, _UNKNOWN = "frame", "unknown"

# From the outermost in: a loop's frame, or a predicate with the side of its `Switch`.
Scope = tuple[Hashable, ...]


def mark(graph: Graph) -> None:
    """Gives each such node its obstacle."""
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
    return any(node.obstacle == OBSTACLE for node in graph.nodes)


def _kind(node: Node) -> str:
    return node.type.removeprefix("Ref")


def _scope_after(kind: str, given: list[Scope]) -> Scope:
    inner = max(given, key=len, default=())
    if kind == "Merge" and _are_both_sides(given):
        return inner[:-1]
    if any(scope != inner[: len(scope)] for scope in given):
        return (_UNKNOWN,)
    if kind == "Enter":
        return (*inner, _FRAME)
    if kind == "Exit" and _FRAME in inner:
        return inner[: len(inner) - 1 - inner[::-1].index(_FRAME)]
    return inner


def _are_both_sides(scopes: list[Scope]) -> bool:
    """Whether one of two values is alive wherever their conditional is."""
    if len(scopes) != 2 or not all(scope and isinstance(scope[-1], tuple) for scope in scopes):
        return False
    (*first_outer, first), (*second_outer, second) = scopes
    assert isinstance(first, tuple) and isinstance(second, tuple)
    return first_outer == second_outer and first[0] is second[0] and first[1] != second[1]
