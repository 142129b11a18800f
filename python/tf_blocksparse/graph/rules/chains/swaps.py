"""Finds `[-second half, first half]` of a tensor's channels, which a rotary embedding has."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from tf_blocksparse.graph.ir import stock_ops
from tf_blocksparse.graph.ir.constants import Array
from tf_blocksparse.graph.ir.graph import Value

_MOST_CHANNELS = 512  # that the op can swap


class Swap(NamedTuple):
    """`x` with the halves of its channels swapped, times a sign for each channel."""

    x: Value
    signs: Array


def swap_of(y: Value) -> Swap | None:
    channels = y.axes[-1] if y.rank > 0 else None
    if not isinstance(channels, int) or channels % 2 or not 0 < channels <= _MOST_CHANNELS:
        return None
    if len(parts := _joined(y)) != 2:
        return None
    signs = [-1 if part.op == "Neg" else 1 for part in parts]
    second, first = (part.inputs[0] if part.op == "Neg" else part for part in parts)
    x = _source(first, range(channels // 2))
    if not x or x.shape != y.shape or x is not _source(second, range(channels // 2, channels)):
        return None
    return Swap(x, np.repeat(signs, channels // 2))


def _joined(y: Value) -> list[Value]:
    """The parts that lie side by side in each row of `y`."""
    if y.op == "ConcatV2" and stock_ops.axes_of(y.inputs[-1], y.rank) == [y.rank - 1]:
        return y.inputs[:-1]
    if y.op == "Reshape" and (stack := y.inputs[0].node) and stack.op == "Pack":
        return stack.inputs if stack.attribute("axis") in (-2, y.rank - 1) else []
    return []


def _source(part: Value, channels: range) -> Value | None:
    """The tensor of which the part is these channels."""
    node = part.node
    if not node or node.op not in ("Split", "StridedSlice"):
        return None
    x = node.inputs[node.op == "Split"]
    if x.rank < 1 or not isinstance(width := x.axes[-1], int):
        return None
    if node.op == "Split":
        if stock_ops.axes_of(node.inputs[0], x.rank) != [x.rank - 1]:
            return None
        size, index = width // len(node.outputs), node.outputs.index(part)
        taken = range(index * size, (index + 1) * size)
    else:
        *leading, last = stock_ops.slice_index(node) or [None]
        is_plain = leading == [slice(None)] * (x.rank - 1) and isinstance(last, slice)
        if not (is_plain and stock_ops.is_static(last)):
            return None
        taken = range(width)[last]
    return x if taken == channels else None
