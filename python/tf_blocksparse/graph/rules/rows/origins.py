"""What kinds of things each value of a graph is computed from."""

from __future__ import annotations

import enum

from tf_blocksparse.graph.ir.graph import Graph, Value


class Origin(enum.Flag):
    LAYERS = enum.auto()  # a product or an attention
    FLOATS = enum.auto()  # an input that can get a gradient through it
    INTEGERS = enum.auto()  # any other input


class Origins:
    """Constants and sizes have none. What comes from outside the graph is an input."""

    def __init__(self, graph: Graph) -> None:
        self._of: dict[Value, Origin] = {}
        for node in graph.nodes:
            origin = Origin.LAYERS if node.type in ("Attention", "Linear") else Origin(0)
            if node.bodies or not node.inputs:
                origin = Origin.FLOATS | (Origin.LAYERS if node.bodies else Origin(0))
            for x in node.inputs if node.type != "Sizes" else ():
                origin |= self[x]
            self._of.update((y, _in_type_of(y, origin)) for y in node.outputs)

    def __getitem__(self, value: Value) -> Origin:
        if value in self._of:
            return self._of[value]
        return Origin(0) if value.constant else _in_type_of(value, Origin.FLOATS)


def _in_type_of(value: Value, origin: Origin) -> Origin:
    if value.dtype.is_floating or Origin.FLOATS not in origin:
        return origin
    return origin & ~Origin.FLOATS | Origin.INTEGERS
