"""Follows one element of a small integer tensor, such as a padding, to where it comes from."""

from __future__ import annotations

from collections.abc import Hashable
from typing import Any

import numpy as np

from tf_blocksparse.graph.ir import stock_ops
from tf_blocksparse.graph.ir.graph import Value


def integer_at(value: Value, index: tuple[int, ...]) -> tuple[int, Hashable]:
    """As a number plus something unknown or None."""
    if value.constant:
        return int(value.constant.array()[index]), None
    node = value.node
    if node and node.op == "Pack" and node.attribute("axis") == 0:
        return integer_at(node.inputs[index[0]], index[1:])
    if node and node.op == "ConcatV2" and node.inputs[-1].integers() == [0]:
        first, *rest = index
        for part in node.inputs[:-1]:
            if not isinstance(count := part.axes[0] if part.rank > 0 else None, int):
                break
            if first < count:
                return integer_at(part, (first, *rest))
            first -= count
    where = stock_ops.slice_index(node) if node and node.op == "StridedSlice" else None
    if where and value.inputs[0].size and all(map(stock_ops.is_static, where)):
        source: Any = value.inputs[0]
        place = np.arange(source.size).reshape(source.axes)[tuple(where)][index]
        return integer_at(source, tuple(map(int, np.unravel_index(place, source.axes))))
    is_sum = node and node.op in stock_ops.ADDITIONS
    if is_sum and all(x.shape == value.shape for x in value.inputs):
        (a, one), (b, other) = (integer_at(x, index) for x in value.inputs)
        if one is None or other is None:
            return a + b, one or other
    return 0, (value, index)
