"""Splits a mask into the conditions that must all hold, and finds the masks in a bias.

`conditions` walks back through the ops that combine masks, such as `and`, `minimum` and `multiply`.
What it reaches is either a condition on positions (`bands.py`), or a `Factor`, which stays a
tensor. `choice` recognises a bias that takes only two values, such as `(1 - mask) * -1e9`.
"""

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

# Which elements of a mask keep their pairs. "checked" is like "positive", but a negative element
# is an error when the graph runs.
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
    """The conditions that all hold just where the view's elements pass the test."""
    view = view.source()
    if test in ("positive", "checked") and is_ones_and_zeros(view.value):
        test = "nonzero"
    found = _split(view, test, lengths)
    return [Factor(view, test)] if found is None else found


def _split(view: View, test: Test, lengths: Lengths) -> list[Any] | None:
    """The conditions, if the op that makes the view can be taken apart."""
    value, op, operands = view.value, view.value.op, view.operands()
    is_negated = test == "zero"

    def of_all(views: list[View], test: Test) -> list[Condition | Factor]:
        return [found for each in views for found in conditions(each, test, lengths)]

    if value.constant:
        return _of_constant(view, test, lengths)
    if op == "MatrixBandPart" and not is_negated:
        limits = bands.of_band_part(view, lengths)
        if limits is None:
            return None
        return limits + of_all([View(value.inputs[0], view.along)], test)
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
        keeps_zeros = op == ("NotEqual" if is_negated else "Equal")
        return of_all(operands[:1], "zero" if keeps_zeros else "nonzero")
    if op == "Greater" and not is_negated and uniform(operands[1]) == 0:
        return of_all(operands[:1], "positive")
    return None


def _keeps_signs(x: Value, cast: Value) -> bool:
    """Whether zeros stay zeros, and the rest keep their signs as far as the new type has them."""
    if x.dtype.is_bool or is_ones_and_zeros(x):
        return True
    if cast.dtype.is_bool:
        return bool(x.dtype.is_integer or x.dtype.is_floating)
    are_signed = not cast.dtype.is_unsigned and not x.dtype.is_unsigned
    is_wider = are_signed and cast.dtype.size >= x.dtype.size
    return bool(x.dtype.is_integer and (cast.dtype.is_floating or is_wider))


def _of_constant(view: View, test: Test, lengths: Lengths) -> list[Condition] | None:
    assert view.value.constant
    values = view.value.constant.array()
    if test == "checked" and not (values >= 0).all():
        return None
    if test == "zero":
        kept = values == 0
    elif test == "nonzero":
        kept = values != 0
    else:
        kept = values > 0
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
    """The number that all the view's elements equal, if there is one."""
    found = choice(view)
    return found.chosen if found and found.condition is None else None


def choice(view: View, steps: int = _MOST_STEPS) -> Choice | None:
    """The view as a choice between two numbers, if it is one."""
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
    if operands and value.op in ("Select", "SelectV2"):
        return _of_select(operands, steps)
    if operands and value.op in _ARITHMETIC:
        return _of_arithmetic(value, operands, steps)
    return None


def _of_select(operands: list[View], steps: int) -> Choice | None:
    """A select is a choice if each of its two sides is one number."""
    condition, *sides = operands
    first, second = (choice(side, steps - 1) for side in sides)
    if not first or not second or first.condition or second.condition:
        return None
    return Choice(condition, first.chosen, second.chosen)


def _of_arithmetic(value: Value, operands: list[View], steps: int) -> Choice | None:
    """Arithmetic is a choice if at most one operand is a choice, and the others are numbers."""
    parts = [part for x in operands if (part := choice(x, steps - 1))]
    varying = [part.condition for part in parts if part.condition]
    if len(parts) < len(operands) or len(varying) > 1:
        return None
    compute = _ARITHMETIC[value.op]
    with np.errstate(over="ignore", invalid="ignore"):
        exact = [compute(*(x.chosen for x in parts)), compute(*(x.other for x in parts))]
        rounded = np.array(exact).astype(value.dtype.as_numpy_dtype)  # as the graph rounds them
        chosen, other = rounded.astype(np.float64).tolist()
    return Choice(varying[0] if varying else None, chosen, other)


def summands(view: View, steps: int = 3) -> list[View]:
    """The terms whose sum the view is, or else the view alone."""
    view = view.source()
    operands = view.operands() if steps and view.value.op in ("Add", "AddV2") else []
    return [each for operand in operands for each in summands(operand, steps - 1)] or [view]
