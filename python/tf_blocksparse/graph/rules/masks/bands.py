"""Finds the masks that follow from positions: causal ones, sliding windows and chunks.

Models spell these as comparisons of ranges, as `MatrixBandPart`, as constant matrices, or as slices
of any of those. Each `of_...` function reads one spelling and returns conditions that must all hold
for a pair to be kept, or None. `as_positions` then combines the conditions.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from tf_blocksparse.graph.ir import sizes, stock_ops
from tf_blocksparse.graph.ir.constants import Array
from tf_blocksparse.graph.ir.graph import Node
from tf_blocksparse.graph.ir.operations import Positions
from tf_blocksparse.graph.ir.sizes import Size
from tf_blocksparse.graph.ir.views import View
from tf_blocksparse.graph.rules.masks.affine import (
    KEY,
    QUERY,
    Affine,
    Lengths,
    affine,
    of_element,
    spans,
)

# For each comparison of `a` with `b`: whether it holds for a large `a`, and whether it is strict.
_ORDERS = {
    "Greater": (True, True),
    "GreaterEqual": (True, False),
    "Less": (False, True),
    "LessEqual": (False, False),
}


class Limit(NamedTuple):
    """With `i` a query's index and `j` a key's: `j - i <= bound`, or else `j - i >= bound`."""

    is_upper: bool
    bound: Affine


class Chunks(NamedTuple):
    """`i // size == j // size`."""

    size: int


Condition = Limit | Chunks


def of_comparison(view: View, is_negated: bool, lengths: Lengths) -> list[Condition] | None:
    """The conditions that a comparison of positions sets, or with `is_negated` its opposite."""
    op, operands = view.value.op, view.operands()
    if not operands:
        return None
    if op == ("NotEqual" if is_negated else "Equal"):
        return _of_equal_quotients(operands, lengths)
    if op not in _ORDERS:
        return None
    is_first_larger, is_strict = _ORDERS[op]
    if is_negated:  # `not a > b` is `a <= b`
        is_first_larger, is_strict = not is_first_larger, not is_strict
    larger, smaller = operands if is_first_larger else operands[::-1]
    is_distance = smaller.value.op == "Abs" and bool(smaller.operands())
    most = affine(larger, lengths)
    least = affine(smaller.operands()[0] if is_distance else smaller, lengths)
    if most is None or least is None:
        return None
    signs = (1, -1) if is_distance else (1,)  # `most >= abs(least)` sets two limits
    gap = Affine(1 if is_strict else 0)
    limits = [_limit(most - least * sign - gap, lengths) for sign in signs]
    return [*filter(None, limits)] if all(limits) else None


def _limit(surplus: Affine, lengths: Lengths) -> Limit | None:
    """The limit that `surplus >= 0` sets, if that depends only on the distance of a pair."""
    of_query, of_key = surplus.factor(QUERY), surplus.factor(KEY)
    if abs(of_key) != 1 or (of_query != -of_key and lengths[QUERY] != 1):
        return None
    return Limit(of_key < 0, surplus.without(QUERY, KEY) * -of_key)


def _of_equal_quotients(operands: list[View], lengths: Lengths) -> list[Condition] | None:
    found = [_as_quotient(each, lengths) for each in operands]
    size = found[0][1] if found[0] else 0
    return [Chunks(size)] if set(found) == {(QUERY, size), (KEY, size)} else None


def _as_quotient(view: View, lengths: Lengths) -> tuple[int, int] | None:
    """The axis and the divisor, if it is that axis's positions divided by a positive constant."""
    axes = [axis for axis in view.along if axis is not None]
    if len(axes) != 1:
        return None
    if view.value.constant and spans(view, lengths):
        values = view.value.constant.array().ravel()
        size = max(int(np.sum(values == 0)), 1)
        return (axes[0], size) if (values == np.arange(len(values)) // size).all() else None
    if view.value.op != "FloorDiv" or not (operands := view.operands()):
        return None
    positions, divisor = (affine(each, lengths) for each in operands)
    if positions != Affine.of_atom(axes[0]) or not divisor or divisor.multiples:
        return None
    return (axes[0], divisor.constant) if divisor.constant > 0 else None


def of_band_part(view: View, lengths: Lengths) -> list[Condition] | None:
    """The limits within which a `MatrixBandPart` keeps its input."""
    x, *counts = view.value.inputs
    along = view.along[-2:]
    if set(along) != {QUERY, KEY}:
        return None
    if not all(sizes.covers(view.size_along(axis), lengths[axis]) for axis in (QUERY, KEY)):
        return None
    limits: list[Condition] = []
    for count, is_upper in zip(counts, (along[0] == KEY, along[0] == QUERY), strict=True):
        # A count that is cut to the side of the matrix keeps the same pairs.
        if count.op == "Minimum" and x.axes[-2] == x.axes[-1]:
            others = [each for each in count.inputs if each.elements != x.axes[-1:]]
            count = others[0] if len(others) == 1 else count
        if (number := count.scalar()) is None:
            return None
        if number >= 0:
            limits.append(Limit(is_upper, Affine(int(number if is_upper else -number))))
    return limits


def of_matrix(kept: Array) -> list[Condition] | None:
    """The conditions that give exactly these constant booleans of `[queries, keys]`."""
    rows, columns = kept.shape
    counts = kept.sum(1)
    if not counts.all():
        return None
    # Each query must keep one unbroken range of keys.
    firsts = kept.argmax(1)
    lasts = columns - 1 - kept[:, ::-1].argmax(1)
    if (lasts - firsts + 1 != counts).any():
        return None
    i = np.arange(rows)
    low, high = int((firsts - i).min()), int((lasts - i).max())
    no_chunks = columns + rows
    # First try without chunks. Then try with chunks, of which the second starts at the first query
    # that does not keep key 0.
    for chunk in no_chunks, int(firsts.astype(bool).argmax()) or rows:
        start = i // chunk * chunk
        end = np.minimum(start + chunk, columns) - 1
        firsts_fit = (firsts == np.maximum(i + low, start)).all()
        lasts_fit = (lasts == np.minimum(i + high, end)).all()
        if not (firsts_fit and lasts_fit):
            continue
        found: list[Condition] = []
        if chunk < columns:
            found.append(Chunks(chunk))
        if (i + low > start).any():
            found.append(Limit(is_upper=False, bound=Affine(low)))
        if (i + high < end).any():
            found.append(Limit(is_upper=True, bound=Affine(high)))
        return found
    return None


class Sliced(NamedTuple):
    """A slice of a larger mask."""

    whole: View
    lengths: Lengths  # of the whole
    shift: Affine  # the first query's index in it, less the first key's

    @classmethod
    def of(cls, view: View, lengths: Lengths) -> Sliced | None:
        node = view.value.node
        if node is None or node.op not in ("Slice", "StridedSlice"):
            return None
        x, begin = node.inputs[:2]
        if x.rank != view.value.rank:
            return None
        # The one query of a decoding step picks a row.
        along = [
            QUERY if axis is None and size != 1 and lengths[QUERY] == 1 else axis
            for axis, size in zip(view.along, x.axes, strict=True)
        ]
        axes = [axis for axis in along if axis is not None]
        if sorted(axes) != [QUERY, KEY] or len(axes) != sum(size != 1 for size in x.axes):
            return None
        whole = View(x, tuple(along))
        if node.op == "Slice":
            i, j = (of_element(begin, along.index(axis)) for axis in (QUERY, KEY))
            shift = i - j if i and j and spans(view, lengths) else None
        else:
            last_lengths = [None if axis is None else lengths.get(axis) for axis in along[-2:]]
            shift = Affine() if _is_corner(node, last_lengths) else None
        own = {axis: whole.size_along(axis) for axis in (QUERY, KEY)}
        return cls(whole, own, shift) if shift else None

    def moved(self, conditions: list[Condition]) -> list[Condition] | None:
        """The conditions on the slice, from those on the whole mask. Chunks cannot be moved."""
        limits = [each for each in conditions if isinstance(each, Limit)]
        moved: list[Condition] = [Limit(each.is_upper, each.bound + self.shift) for each in limits]
        return moved if len(limits) == len(conditions) else None


def _is_corner(node: Node, lengths: list[Size | None]) -> bool:
    """Whether it is `x[..., :rows, :columns]` of a matrix of known size, as large as the scores."""
    x, _, end, _ = node.inputs
    index = stock_ops.slice_index(node) or []
    is_plain = all(isinstance(each, slice) and each == slice(each.stop) for each in index)
    if not is_plain or len(index) != x.rank or x.size is None:
        return False
    ends = (end.integers() or end.elements or ())[-2:]
    if len(ends) < 2 or any(each.stop is None for each in index[-2:]):
        return False
    # Its size is the smaller of its end and the matrix's, so it is 1 only if its end is.
    triples = zip(ends, node.outputs[0].axes[-2:], lengths, strict=True)
    return all(
        end is not None and length is not None and sizes.covers(sizes.broadcast([end, own]), length)
        for end, own, length in triples
    )


def as_positions(conditions: list[Condition]) -> tuple[Positions, Affine] | None:
    """The conditions as `Positions`, together with the position of the first query."""
    chunks = {each.size for each in conditions if isinstance(each, Chunks)}
    limits = [each for each in conditions if isinstance(each, Limit)]
    highs = [each.bound for each in limits if each.is_upper]
    lows = [each.bound for each in limits if not each.is_upper]
    if len({each.bound.multiples for each in limits}) > 1 or len(chunks) > 1:
        return None
    high = min(highs, key=lambda bound: bound.constant, default=None)
    low = max(lows, key=lambda bound: bound.constant, default=None)
    anchor = high or low or Affine()
    offset = anchor if anchor.multiples else Affine()
    left = offset.constant - low.constant if low else None
    right = high.constant - offset.constant if high else None
    if min(left or 0, right or 0) < 0 or (chunks and offset.multiples):
        return None
    return Positions(left, right, min(chunks, default=None)), offset
