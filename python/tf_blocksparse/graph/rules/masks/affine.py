"""Reads an integer tensor as a sum of a query's position, a key's, and shared numbers.

A causal mask may be spelt `range(n)[:, None] + past >= range(m)`. With both sides in this form,
`bands.py` can subtract them and read off the limit.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Hashable, Mapping

import numpy as np
import tensorflow as tf

from tf_blocksparse.graph.ir import build, sizes, stock_ops
from tf_blocksparse.graph.ir.graph import Graph, Value
from tf_blocksparse.graph.ir.sizes import Size
from tf_blocksparse.graph.ir.views import View

QUERY, KEY = 2, 3  # axes of the scores
Lengths = Mapping[int, Size]  # the numbers of queries and of keys, by those axes
_EXACT = (tf.int32, tf.int64, tf.float32, tf.float64)  # dtypes that hold any position exactly
_LARGEST = 1 << 23  # of a constant, so that sums stay exact in float32
_FARTHEST = 1 << 29
_MOST_STEPS = 12


@dataclasses.dataclass(frozen=True)
class Affine:
    """A constant plus integer multiples of atoms.

    An atom is `QUERY` or `KEY` for the position along that axis, an unknown size, or a `Value` that
    is one integer.
    """

    constant: int = 0
    multiples: frozenset[tuple[Hashable, int]] = frozenset()

    @classmethod
    def of_atom(cls, atom: Hashable) -> Affine:
        return cls(0, frozenset({(atom, 1)}))

    @classmethod
    def of_size(cls, size: Size) -> Affine:
        if isinstance(size, int):
            return cls(size)
        (symbol, _), *_ = size.powers
        if isinstance(symbol, sizes.Sum) and size == sizes.of_symbol(symbol):
            return sum(map(cls.of_size, symbol.parts), cls())
        return cls.of_atom(sizes.Unknown(1, size.powers)) * size.factor

    def __add__(self, other: Affine) -> Affine:
        atoms = {atom for atom, _ in self.multiples | other.multiples}
        sums = ((atom, self.factor(atom) + other.factor(atom)) for atom in atoms)
        return Affine(self.constant + other.constant, frozenset(each for each in sums if each[1]))

    def __mul__(self, factor: int) -> Affine:
        multiples = frozenset((atom, own * factor) for atom, own in self.multiples if factor)
        return Affine(self.constant * factor, multiples)

    def __sub__(self, other: Affine) -> Affine:
        return self + other * -1

    def factor(self, atom: Hashable) -> int:
        return dict(self.multiples).get(atom, 0)

    def without(self, *atoms: Hashable) -> Affine:
        return Affine(self.constant, frozenset(x for x in self.multiples if x[0] not in atoms))

    def build(self, graph: Graph) -> Value:
        """Builds it as an int32 scalar. It must not depend on a position."""
        parts = []
        if self.constant or not self.multiples:
            parts.append(build.constant(self.constant))
        for atom, factor in self.multiples:
            assert isinstance(atom, Value | sizes.Unknown)
            x = atom if isinstance(atom, Value) else build.of_sizes([atom], rank=0)
            x = build.reshape(graph, x, ())
            if x.dtype != tf.int32:
                x = build.indexing(graph, _as_int32, [x], tf.int32, ())
            times = build.constant(factor)
            parts.append(x if factor == 1 else build.elementwise(graph, "Mul", x, times))
        total, *others = parts
        for part in others:
            total = build.elementwise(graph, "AddV2", total, part)
        return total


def _as_int32(x: tf.Tensor) -> tf.Tensor:
    """Casts and clips. A position that is clipped is beyond every sequence anyway."""
    return tf.cast(tf.clip_by_value(tf.cast(x, tf.int64), -_FARTHEST, _FARTHEST), tf.int32)


def of_scalar(value: Value) -> Affine | None:
    return affine(View.of(value), {}) if value.size == 1 else None


def of_element(vector: Value, index: int) -> Affine | None:
    """One element of a short vector of integers, such as the start of a slice."""
    known = vector.integers() or vector.elements
    if known and (size := known[index]) is not None:
        return Affine.of_size(size)
    return of_scalar(vector.inputs[index]) if vector.op == "Pack" and vector.rank == 1 else None


def spans(view: View, lengths: Lengths) -> bool:
    """Whether each of the view's axes is as long as that of the scores, and so is not broadcast."""
    axes = [axis for axis in view.along if axis is not None]
    return all(a in lengths and sizes.covers(view.size_along(a), lengths[a]) for a in axes)


def affine(view: View, lengths: Lengths, steps: int = _MOST_STEPS) -> Affine | None:
    """The view's elements as an `Affine`, if they can be written so."""
    view = view.source()
    value = view.value
    if value.dtype not in _EXACT or not steps:
        return None
    if value.constant:
        return _of_constant(view, lengths)
    if value.elements and value.size == 1 and (size := value.elements[0]) is not None:
        return Affine.of_size(size)
    if value.op == "Range":
        return _of_range(view, lengths)
    if value.op == "Cumsum":
        return _of_count(view, lengths)
    if value.op in ("Add", "AddV2", "Cast", "Mul", "Neg", "Sub"):
        operands = [affine(each, lengths, steps - 1) for each in view.operands()]
        if operands and all(operands) and (found := _combined(value.op, *filter(None, operands))):
            return found
    return Affine.of_atom(value) if value.size == 1 and value.dtype.is_integer else None


def _combined(op: str, first: Affine, second: Affine | None = None) -> Affine | None:
    if second is None:
        return first * -1 if op == "Neg" else first
    if op != "Mul":
        return first - second if op == "Sub" else first + second
    if first.multiples and second.multiples:
        return None
    return first * second.constant if first.multiples else second * first.constant


def _of_constant(view: View, lengths: Lengths) -> Affine | None:
    """A constant must be one integer, or evenly spaced integers along one axis."""
    assert view.value.constant
    axes = [axis for axis in view.along if axis is not None]
    if len(axes) > 1 or not view.value.size or not spans(view, lengths):
        return None
    values = view.value.constant.array().astype(np.float64).ravel()
    if not (abs(values) < _LARGEST).all() or (values % 1).any():
        return None
    slopes = np.unique(np.diff(values))
    if len(slopes) > 1:
        return None
    start = Affine(int(values[0]))
    return start + Affine.of_atom(axes[0]) * int(slopes[0]) if axes else start


def _of_range(view: View, lengths: Lengths) -> Affine | None:
    start, limit, delta = map(of_scalar, view.value.inputs)
    (axis,) = view.along
    if axis is None:  # It has only one element.
        return start
    if start is None or delta != Affine(1):
        return None
    is_as_long = limit and axis in lengths and limit - start == Affine.of_size(lengths[axis])
    return start + Affine.of_atom(axis) if is_as_long or spans(view, lengths) else None


def _of_count(view: View, lengths: Lengths) -> Affine | None:
    """Keras finds the positions for a causal mask by summing ones."""
    node = view.value.node
    assert node
    ones, axes = node.inputs[0], stock_ops.axes_of(node.inputs[1], view.value.rank)
    if not axes or node.attribute("reverse") or affine(View.of(ones), {}) != Affine(1):
        return None
    first, axis = Affine(0 if node.attribute("exclusive") else 1), view.along[axes[0]]
    if axis is None:
        return first
    is_whole = axis in lengths and sizes.covers(view.size_along(axis), lengths[axis])
    return first + Affine.of_atom(axis) if is_whole else None
