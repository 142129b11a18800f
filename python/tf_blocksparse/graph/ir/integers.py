"""Follows one element of a small integer tensor, such as a padding, to where it comes from."""

from __future__ import annotations

from collections.abc import Hashable
from typing import Any

import numpy as np

from tf_blocksparse.graph.ir import sizes, stock_ops
from tf_blocksparse.graph.ir.graph import Value


def integer_at(value: Value, index: tuple[int, ...]) -> tuple[int, Hashable]:
    """The element at `index`, as the sum of a number and an unknown part.

    The unknown part is None if the number is all there is. Two elements with equal unknown parts
    differ by just as much as their numbers do.
    """
    if value.constant:
        return int(value.constant.array()[index]), None
    if source := _moved_from(value, index):
        return integer_at(*source)
    if value.op in stock_ops.ADDITIONS and all(x.shape == value.shape for x in value.inputs):
        (a, a_unknown), (b, b_unknown) = (integer_at(x, index) for x in value.inputs)
        if a_unknown is None or b_unknown is None:
            return a + b, a_unknown or b_unknown
    return 0, (value, index)


def linear_in(value: Value, index: tuple[int, ...], size: sizes.Size) -> tuple[int, int] | None:
    """The factor and the term with which the element at `index` is `factor * size + term`.

    This follows differences too, which symbolic sizes cannot hold.
    """
    if value.constant:
        return 0, int(value.constant.array()[index])
    known = value.elements[index[0] if index else 0] if value.elements else None
    if known is not None and (found := _size_linear_in(known, size)):
        return found
    if source := _moved_from(value, index):
        return linear_in(*source, size)
    if value.op not in (*stock_ops.ADDITIONS, "Mul", "Sub") or index:
        return None
    first, second = (linear_in(x, (), size) for x in value.inputs)
    if not (first and second):
        return None
    (a, b), (c, d) = first, second
    if value.op == "Mul":
        return None if a and c else (a * d + b * c, b * d)
    return (a - c, b - d) if value.op == "Sub" else (a + c, b + d)


def _size_linear_in(known: sizes.Size, size: sizes.Size) -> tuple[int, int] | None:
    if isinstance(known, int):
        return 0, known
    if isinstance(factor := sizes.divide(known, size), int):
        return factor, 0
    if isinstance(symbol := sizes.lone_symbol(known), sizes.Sum):
        parts: list[Any] = [_size_linear_in(part, size) for part in symbol.parts]
        return (sum(a for a, _ in parts), sum(b for _, b in parts)) if all(parts) else None
    return None


def _moved_from(value: Value, index: tuple[int, ...]) -> tuple[Value, tuple[int, ...]] | None:
    """The input and the index from which a stack, a concatenation or a slice takes the element."""
    node = value.node
    if node is None:
        return None
    if node.op == "Pack" and node.attribute("axis") == 0:
        return node.inputs[index[0]], index[1:]
    if node.op == "ConcatV2" and node.inputs[-1].integers() == [0]:
        first, *rest = index
        for part in node.inputs[:-1]:
            count = part.axes[0] if part.rank > 0 else None
            if not isinstance(count, int):
                return None
            if first < count:
                return part, (first, *rest)
            first -= count
    where = stock_ops.slice_index(node) if node.op == "StridedSlice" else None
    if where and node.inputs[0].size and all(map(stock_ops.is_static, where)):
        source: Any = node.inputs[0]
        flat_index = np.arange(source.size).reshape(source.axes)[tuple(where)][index]
        return source, tuple(map(int, np.unravel_index(flat_index, source.axes)))
    return None
