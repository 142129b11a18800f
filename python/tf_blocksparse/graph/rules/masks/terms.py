"""Splits a mask into the conditions that must all hold, and finds the masks in a bias."""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import Any, Literal, NamedTuple

import numpy as np

from tf_blocksparse.graph.ir import stock_ops
from tf_blocksparse.graph.ir.graph import Value
from tf_blocksparse.graph.ir.views import View
from tf_blocksparse.graph.rules.masks import bands
from tf_blocksparse.graph.rules.masks.affine import KEY, QUERY, Lengths, spans
from tf_blocksparse.graph.rules.masks.bands import Condition

HIDING = -1e3  # a score from here down is meant to get no weight
_MOST_STEPS = 12
_MOVES = ("BroadcastTo", "Cast", "MatrixBandPart", "Slice", "StridedSlice", "Tile", "Transpose")
_ARITHMETIC: dict[str, Callable[..., float]] = {
    "Add": operator.add,
    "AddV2": operator.add,
    "Cast": float,
    "Mul": operator.mul,
    "Neg": operator.neg,
    "Sub": operator.sub,
}

# Which elements keep their pairs. "checked" is "positive" for a tensor that may not be negative.
Test = Literal["nonzero", "zero", "positive", "checked"]


class Factor(NamedTuple):
    """A condition that is a tensor."""

    view: View
    test: Test


def is_ones_and_zeros(value: Value) -> bool:
    while not value.dtype.is_bool and (stock_ops.is_reshape(value.node) or value.op in _MOVES):
        value = value.inputs[0]
    if value.constant:
        return bool(np.isin(value.constant.array().astype(np.float64), (0, 1)).all())
    if value.op == "Fill":
        return is_ones_and_zeros(value.inputs[1])
    if value.op in ("Minimum", "Mul"):
        return all(map(is_ones_and_zeros, value.inputs))
    return bool(value.dtype.is_bool)


def conditions(view: View, test: Test, lengths: Lengths) -> list[Condition | Factor]:
    """A pair is kept if all of them hold."""
    view = view.source()
    if test in ("positive", "checked") and is_ones_and_zeros(view.value):
        test = "nonzero"
    found = _split(view, test, lengths)
    return [Factor(view, test)] if found is None else found


def _split(view: View, test: Test, lengths: Lengths) -> list[Any] | None:
    value, op, operands = view.value, view.value.op, view.operands()
    is_negated = test == "zero"

    def of_all(views: list[View], test: Test) -> list[Condition | Factor]:
        return [found for each in views for found in conditions(each, test, lengths)]

    if value.constant:
        return _of_constant(view, test, lengths)
    if op == "MatrixBandPart" and not is_negated:
        limits = bands.of_band_part(view, lengths)
        return (
            None if limits is None else limits + of_all([View(value.inputs[0], view.along)], test)
        )
    if sliced := bands.Sliced.of(view, lengths):
        inner: list[Any] = conditions(sliced.whole, test, sliced.lengths)
        return None if any(isinstance(each, Factor) for each in inner) else sliced.moved(inner)
    if not operands:
        return None
    if op == ("LogicalOr" if is_negated else "LogicalAnd"):
        return of_all(operands, test)
    if op == "LogicalNot":
        return of_all(operands, "nonzero" if is_negated else "zero")
    if op == "Cast" and _keeps_signs(operands[0].value, value):
        return of_all(operands, test)
    if op == "Minimum" and not is_negated:  # A negative element would make it nonzero by itself.
        return of_all(operands, "positive" if test == "positive" else "checked")
    if op == "Mul" and not is_negated and any(is_ones_and_zeros(x.value) for x in operands):
        return of_all(operands, test)
    if op in ("Select", "SelectV2") and not is_negated and uniform(operands[2]) == 0:
        return of_all(operands[:1], "nonzero") + of_all(operands[1:2], test)
    if op == "Sub" and uniform(operands[0]) == 1 and is_ones_and_zeros(operands[1].value):
        return of_all(operands[1:], "nonzero" if is_negated else "zero")
    if limits := bands.of_comparison(view, is_negated, lengths):
        return limits
    if op in ("Equal", "NotEqual") and uniform(operands[1]) == 0:
        return of_all(operands[:1], "zero" if (op == "Equal") != is_negated else "nonzero")
    if op == "Greater" and not is_negated and uniform(operands[1]) == 0:
        return of_all(operands[:1], "positive")
    return None


def _keeps_signs(x: Value, cast: Value) -> bool:
    """Whether zeros stay zeros, and the rest keep their signs as far as the new type has them."""
    if x.dtype.is_bool or is_ones_and_zeros(x):
        return True
    if cast.dtype.is_bool:
        return bool(x.dtype.is_integer or x.dtype.is_floating)
    is_wider = cast.dtype.size >= x.dtype.size and not (
        cast.dtype.is_unsigned or x.dtype.is_unsigned
    )
    return bool(x.dtype.is_integer and (cast.dtype.is_floating or is_wider))


def _of_constant(view: View, test: Test, lengths: Lengths) -> list[Condition] | None:
    assert view.value.constant
    values = view.value.constant.array()
    if test == "checked" and not (values >= 0).all():
        return None
    kept = values == 0 if test == "zero" else values != 0 if test == "nonzero" else values > 0
    if kept.all():
        return []
    axes = [axis for axis in view.along if axis is not None]
    if sorted(axes) != [QUERY, KEY] or not spans(view, lengths):
        return None
    return bands.of_matrix(kept.squeeze() if axes[0] == QUERY else kept.squeeze().T)


class Choice(NamedTuple):
    """A tensor that is `where(condition, chosen, other)`, for two numbers."""

    condition: View | None  # of ones and zeros; None if the numbers are the same
    chosen: float
    other: float


def uniform(view: View) -> float | None:
    """The number that all its elements are."""
    found = choice(view)
    return found.chosen if found and found.condition is None else None


def choice(view: View, steps: int = _MOST_STEPS) -> Choice | None:
    view = view.source()
    value, operands = view.value, view.operands()
    if not steps or not (value.dtype.is_floating or value.dtype.is_integer or value.dtype.is_bool):
        return None
    if value.constant:
        numbers = np.unique(value.constant.array().astype(np.float64))
        if len(numbers) == 1:
            return Choice(None, float(numbers[0]), float(numbers[0]))
        return Choice(view, float(numbers.sum()), 0) if len(numbers) == 2 and 0 in numbers else None
    if is_ones_and_zeros(value):
        return Choice(view, 1, 0)
    is_select = value.op in ("Select", "SelectV2")
    if not operands or not (is_select or value.op in _ARITHMETIC):
        return None
    parts = [each for x in operands[is_select:] if (each := choice(x, steps - 1))]
    varying = [each.condition for each in parts if each.condition]
    if len(parts) < len(operands) - is_select or len(varying) + is_select > 1:
        return None
    if is_select:
        return Choice(operands[0], parts[0].chosen, parts[1].chosen)
    with np.errstate(over="ignore", invalid="ignore"):  # in the graph's type, so it rounds alike
        numbers = np.array(
            [_ARITHMETIC[value.op](*(each[side] for each in parts)) for side in (1, 2)]
        )
        chosen, other = numbers.astype(value.dtype.as_numpy_dtype).astype(np.float64).tolist()
    return Choice(varying[0] if varying else None, chosen, other)


def summands(view: View, steps: int = 3) -> list[View]:
    view = view.source()
    operands = view.operands() if steps and view.value.op in ("Add", "AddV2") else []
    return [each for operand in operands for each in summands(operand, steps - 1)] or [view]
