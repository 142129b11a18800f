"""What kinds of things each value of a graph is computed from.

`uses.py` tells a padding mask from any other factor by that: a mask comes from the model's integer
or boolean inputs, through no layer.
"""

from __future__ import annotations

import enum

from tf_blocksparse.graph.ir.graph import Graph, Value


class Origin(enum.Flag):
    LAYERS = enum.auto()  # a product or an attention
    FLOATS = enum.auto()  # an input that can get a gradient through it
    INTEGERS = enum.auto()  # any other input


class Origins:
    """Each value's `Origin`. Constants and sizes have none, and outer values count as inputs."""

    def __init__(self, graph: Graph) -> None:
        self._of: dict[Value, Origin] = {}
        for node in graph.nodes:
            if node.bodies:
                origin = Origin.FLOATS | Origin.LAYERS
            elif not node.inputs:
                origin = Origin.FLOATS
            elif node.type in ("Attention", "Linear"):
                origin = Origin.LAYERS
            else:
                origin = Origin(0)
            if node.type != "Sizes":
                for x in node.inputs:
                    origin |= self[x]
            self._of.update((y, _in_type_of(y, origin)) for y in node.outputs)

    def __getitem__(self, value: Value) -> Origin:
        if value in self._of:
            return self._of[value]
        return Origin(0) if value.constant else _in_type_of(value, Origin.FLOATS)


def _in_type_of(value: Value, origin: Origin) -> Origin:
    """No gradient passes through a value that is not a float, so `FLOATS` becomes `INTEGERS`."""
    if value.dtype.is_floating or Origin.FLOATS not in origin:
        return origin
    return origin & ~Origin.FLOATS | Origin.INTEGERS
