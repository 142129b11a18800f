"""A matrix cut into blocks, and the checks of the numbers that describe one."""

from __future__ import annotations

import math
import numbers
import operator
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

Pair = tuple[int, int]
BlockSize = int | Sequence[int]
# Blocks, each named by its row-major position in the mask, in ascending order.
Cells = NDArray[np.int64]

# The limits of core/layout_plan.h.
MAX_FEATURES = 1 << 30
MAX_BLOCK_ELEMENTS = 1 << 30
MAX_LINES = 1 << 24
MAX_BLOCKS = 1 << 28


def integer(
    name: str, value: Any, low: float, high: float = math.inf, owner: str = "BlockLayout"
) -> int:
    """Returns `value` as an int from `low` to `high`."""
    try:
        result = operator.index(value)
    except TypeError:
        raise TypeError(f"{owner}: {name} must be an integer, got {value!r}") from None
    if not low <= result <= high:
        bounds = f"at least {low}" if high == math.inf else f"from {low} to {high}"
        raise ValueError(f"{owner}: {name} must be {bounds}, got {result}")
    return result


def fraction(name: str, value: Any, owner: str = "BlockLayout") -> float:
    """Returns `value` as a float from 0 to 1."""
    if not isinstance(value, numbers.Real):
        raise TypeError(f"{owner}: {name} must be a number from 0 to 1, got {value!r}")
    if not 0 <= float(value) <= 1:
        raise ValueError(f"{owner}: {name} must be from 0 to 1, got {value}")
    return float(value)


def _pair(name: str, value: Any, low: int, high: int) -> Pair:
    try:
        first, second = value
    except (TypeError, ValueError) as error:
        kind = ValueError if isinstance(error, ValueError) else TypeError
        raise kind(f"BlockLayout: {name} must be a pair of integers, got {value!r}") from None
    return integer(name, first, low, high), integer(name, second, low, high)


def block_pair(block_size: Any) -> Pair:
    """Returns `(rows, columns)` from one size or two."""
    sizes = (block_size, block_size) if np.ndim(block_size) == 0 else block_size
    rows, columns = _pair("block_size", sizes, 1, MAX_BLOCK_ELEMENTS)
    integer("the number of elements in a block", rows * columns, 1, MAX_BLOCK_ELEMENTS)
    return rows, columns


def check_count(count: int) -> int:
    """Refuses too many blocks; call it before allocating them."""
    return integer("the number of blocks", count, 0, MAX_BLOCKS)


class Grid(NamedTuple):
    """A matrix of `shape`, covered by `rows` by `columns` blocks."""

    shape: Pair
    block_size: Pair
    rows: int
    columns: int

    @classmethod
    def of(cls, shape: Any, block_size: Any) -> Grid:
        block = block_pair(block_size)
        features = _pair("shape", shape, 0, MAX_FEATURES)
        rows = integer("the number of block rows", -(-features[0] // block[0]), 0, MAX_LINES)
        columns = integer("the number of block columns", -(-features[1] // block[1]), 0, MAX_LINES)
        return cls(features, block, rows, columns)

    @property
    def size(self) -> int:
        return self.rows * self.columns

    @property
    def padded_shape(self) -> Pair:
        return self.rows * self.block_size[0], self.columns * self.block_size[1]

    def count_at(self, density: Any) -> int:
        """The number of blocks nearest to `density`; a positive density keeps at least one."""
        wanted = fraction("density", density) * self.size
        least = 1 if wanted > 0 else 0
        return check_count(max(round(wanted), least))
