"""Looks through the reshapes, transposes and broadcasts that only spread a value out.

A padding mask of `[batch, keys]` is often blown up to the shape of attention's scores. A `View`
ties a value's axes to those of such a large tensor, so that a rule can walk back to the small value
and still know which axis is which.
"""

from __future__ import annotations

from typing import NamedTuple

from tf_blocksparse.graph.ir import build, sizes, stock_ops
from tf_blocksparse.graph.ir.graph import Graph, Value
from tf_blocksparse.graph.ir.sizes import Size

_MOST_STEPS = 8  # back through elementwise ops


class View(NamedTuple):
    """A value, seen as spread out over a larger tensor."""

    value: Value
    # For each axis of the value, the tensor's axis that it lies along, or None if its size is 1.
    along: tuple[int | None, ...]

    @classmethod
    def of(cls, value: Value, rank: int | None = None) -> View:
        """The value in a tensor of its own shape, or in one of this rank that it broadcasts to."""
        return cls(value, tuple(range(value.rank if rank is None else rank)))._aligned(value)

    def _aligned(self, value: Value) -> View:
        """The view of a value that broadcasts to this one."""
        pairs = zip(value.axes, self.along[len(self.along) - value.rank :], strict=True)
        return View(value, tuple(None if size == 1 else axis for size, axis in pairs))

    def size_along(self, axis: int) -> Size:
        """The value's size along an axis of the tensor."""
        return self.value.axes[self.along.index(axis)] if axis in self.along else 1

    def source(self) -> View:
        """The view of the earliest value that this one only rearranges or repeats."""
        value, node = self.value, self.value.node
        if node is None or not node.op or not node.inputs or node.inputs[0].rank < 0:
            return self
        x = node.inputs[0]
        if order := build.permutation(node):
            return View(x, tuple(self.along[order.index(a)] for a in range(x.rank))).source()
        if stock_ops.is_reshape(node) and _long_axes(x) == _long_axes(value):
            along = (axis for axis, size in zip(self.along, value.axes, strict=True) if size != 1)
            return View(x, tuple(None if size == 1 else next(along) for size in x.axes)).source()
        if node.op == "Fill":
            return View(node.inputs[1], ()).source()
        if node.op == "Tile" and all(a in (1, b) for a, b in zip(x.axes, value.axes, strict=True)):
            return self._aligned(x).source()
        return self._aligned(x).source() if node.op == "BroadcastTo" else self

    def operands(self) -> list[View]:
        """The sources of its inputs, if an elementwise op makes it."""
        node = self.value.node
        if node is None or not stock_ops.is_elementwise(node):
            return []
        is_known = all(x.rank >= 0 for x in node.inputs)
        return [self._aligned(x).source() for x in node.inputs] if is_known else []

    def varies_along(self, steps: int = _MOST_STEPS) -> set[int]:
        """The tensor's axes along which the value may vary, looking back so many steps."""
        view = self.source()
        if steps and (operands := view.operands()):
            return {axis for each in operands for axis in each.varies_along(steps - 1)}
        return {axis for axis in view.along if axis is not None}

    def compact(self, graph: Graph, rank: int, steps: int = _MOST_STEPS) -> Value:
        """Builds the value with the tensor's axes, but with size 1 wherever it only repeats."""
        view = self.source()
        value, node = view.value, view.value.node
        if node and view.varies_along(steps) < view.varies_along(0):
            # Its operands were spread out before the op, so the op is redone on compact ones.
            inputs = [each.compact(graph, rank, steps - 1) for each in view.operands()]
            shape = sizes.broadcast_shapes(x.axes for x in inputs)
            return node.copy(inputs, [shape], graph=graph).outputs[0]
        # Sort the axes that are longer than 1 into the tensor's order, and leave the others.
        long = [own for own, axis in enumerate(view.along) if axis is not None]
        remaining = iter(sorted(long, key=lambda own: view.along[own] or 0))
        order = [next(remaining) if own in long else own for own in range(value.rank)]
        shape = tuple(view.size_along(axis) for axis in range(rank))
        return build.reshape(graph, build.transpose(graph, value, order), shape)


def _long_axes(value: Value) -> list[Size]:
    return [size for size in value.axes if size != 1]
