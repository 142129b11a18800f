"""A normal form for arithmetic on one value, which proves what function a region computes.

Norms and activations have too many spellings to list. So each is turned into a polynomial in `x`
and in atoms such as `erf(p)` or `mean(p)`, where `p` is a polynomial again. Two regions compute the
same function if their polynomials have the same terms, with equal coefficients.

For example, `x * sigmoid(x)` and `x / (1 + exp(-x))` both become
`0.5 * x + 0.5 * x * tanh(0.5 * x)`. A simplification that would not hold in floating point, or for
every input, raises `NotUnderstood`.
"""

from __future__ import annotations

import dataclasses
import functools
import math
import operator
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from tf_blocksparse.graph.ir import sizes, stock_ops
from tf_blocksparse.graph.ir.graph import Node, Value

_MOST_NODES, _MOST_TERMS = 48, 16  # of a region, and of a polynomial


class NotUnderstood(Exception):
    """The arithmetic has no normal form here, so the region ends before it."""

    pass


@dataclasses.dataclass(frozen=True, eq=False)
class Atom:
    """`x`, or a function of a polynomial.

    The function "itself" is the identity. It wraps a sum so that the sum can be raised to a power.
    """

    function: str
    argument: Polynomial | None = None

    @functools.cached_property
    def _key(self) -> Any:
        terms = self.argument.terms.items() if self.argument else ()
        return self.function, frozenset((term, np.asarray(c).tobytes()) for term, c in terms)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Atom) and self._key == other._key

    def __hash__(self) -> int:
        return hash(self._key)

    @property
    def is_row_constant(self) -> bool:
        """Whether it is the same for all features of a row, as a mean is."""
        if self.function in ("mean", "stopped mean"):
            return True
        return self.argument is not None and self.argument.is_row_constant


Term = frozenset[tuple[Atom, float]]  # atoms with their exponents
ONE: Term = frozenset()


@dataclasses.dataclass(frozen=True, eq=False)
class Polynomial:
    """A sum of terms. A coefficient is a float64 number, or a vector with one per feature."""

    terms: dict[Term, Any]

    @classmethod
    def of(cls, value: Any) -> Polynomial:
        if isinstance(value, Polynomial):
            return value
        if isinstance(value, Atom):
            return cls({frozenset({(value, 1.0)}): np.float64(1)})
        return cls({ONE: np.float64(value)} if np.any(value) else {})

    @property
    def is_row_constant(self) -> bool:
        has_vectors = any(np.ndim(coefficient) for coefficient in self.terms.values())
        return not has_vectors and all(a.is_row_constant for term in self.terms for a, _ in term)

    def __add__(self, other: Any) -> Polynomial:
        terms = dict(self.terms)
        for term, coefficient in Polynomial.of(other).terms.items():
            total = terms.get(term, 0) + coefficient
            # In floats `(x + 1e8) - 1e8` is not `x`, and a model may rely on that.
            cancels = term in terms and np.max(abs(total)) < np.max(abs(coefficient)) / 16
            # `tf.nn.moments` shifts by the mean so that it cancels, which only gains precision.
            is_shift = any(atom.function == "stopped mean" for atom, _ in term)
            if not cancels:
                terms[term] = total
            elif is_shift and not np.any(total):
                del terms[term]
            else:
                raise NotUnderstood
        if len(terms) > _MOST_TERMS:
            raise NotUnderstood
        return Polynomial(terms)

    def __sub__(self, other: Any) -> Polynomial:
        return self + Polynomial.of(other) * -1

    def __mul__(self, other: Any) -> Polynomial:
        terms: dict[Term, Any] = {}
        for left, a in self.terms.items():
            for right, b in Polynomial.of(other).terms.items():
                term = _times(left, right)
                terms[term] = terms.get(term, 0) + a * b
        if not terms:  # zero times an infinity is not zero
            raise NotUnderstood
        return Polynomial({}) + Polynomial(terms)  # The addition checks the number of terms.

    def __pow__(self, exponent: float) -> Polynomial:
        if exponent in (1, 2, 3):
            return functools.reduce(operator.mul, [self] * int(exponent))
        if len(self.terms) != 1:
            return _power_of_sum(self, exponent)
        ((term, coefficient),) = self.terms.items()
        is_reciprocal = exponent == -1
        # `sqrt(x * x)` is not `x`, so a root is taken only of a first power.
        if not is_reciprocal and (sum(abs(p) for _, p in term) > 1 or np.any(coefficient <= 0)):
            raise NotUnderstood
        atoms = frozenset((atom, power * exponent) for atom, power in term)
        return Polynomial({atoms: coefficient**exponent})

    def matches(self, other: Polynomial, tolerance: float) -> bool:
        """Whether the two are equal term by term, within a relative tolerance for rounding."""
        return len(self.terms) == len(other.terms) and all(
            any(
                _same_term(term, theirs, tolerance) and np.allclose(a, b, tolerance, 0)
                for theirs, b in other.terms.items()
            )
            for term, a in self.terms.items()
        )


def _times(left: Term, right: Term) -> Term:
    """The product of two terms, which adds the exponents of their atoms."""
    powers = dict(left)
    for atom, power in right:
        if powers.get(atom, 0) * power < 0 or powers.get(atom, 0) % 1:  # `x / x` is not 1 at zero
            raise NotUnderstood
        powers[atom] = powers.get(atom, 0) + power
    return frozenset(powers.items())


def _same_term(first: Term, second: Term, tolerance: float) -> bool:
    def same(a: Atom, b: Atom) -> bool:
        if a.argument is None or b.argument is None:
            return a == b
        return a.function == b.function and a.argument.matches(b.argument, tolerance)

    return len(first) == len(second) and all(
        any(power == theirs and same(atom, other) for other, theirs in second)
        for atom, power in first
    )


X = Polynomial.of(Atom("x"))


def _power_of_sum(base: Polynomial, exponent: float) -> Polynomial:
    """A sum is not multiplied out, but `1 / (1 + exp(p))` is recognised as a sigmoid."""
    for term in base.terms:
        atoms = [atom for atom, power in term if atom.function == "exp" and power == 1]
        if exponent == -1 and atoms and base.matches(Polynomial.of(atoms[0]) + 1, 0):
            return sigmoid(Polynomial.of(atoms[0].argument) * -1)
    return Polynomial({frozenset({(Atom("itself", base), exponent)}): np.float64(1)})


def odd(function: str, argument: Polynomial) -> Polynomial:
    """An odd function of the argument. `f(-p)` is written as `-f(p)`, so both have one form."""
    is_negative = all(np.all(coefficient < 0) for coefficient in argument.terms.values())
    sign = -1 if is_negative else 1
    return Polynomial.of(Atom(function, argument * sign)) * sign


def sigmoid(argument: Polynomial) -> Polynomial:
    return (odd("tanh", argument * 0.5) + 1) * 0.5


def mean(argument: Polynomial) -> Polynomial:
    """The mean over a row. Factors that are constant along a row move out of it."""
    result = Polynomial({})
    for term, coefficient in argument.terms.items():
        if np.ndim(coefficient):
            raise NotUnderstood
        outside = frozenset(pair for pair in term if pair[0].is_row_constant)
        part = Polynomial({outside: coefficient})
        if inside := term - outside:
            part *= Atom("mean", Polynomial({inside: np.float64(1)}))
        result += part
    return result


_STOPPED_MEAN = Polynomial.of(Atom("stopped mean"))
# The two forms of a variance. The second stops the gradient of the mean, which changes no
# derivative.
VARIANCES = mean((X - mean(X)) ** 2), mean((X - _STOPPED_MEAN) ** 2)


def relu(argument: Polynomial) -> Polynomial:
    if any(argument.matches(variance, 0) for variance in VARIANCES):
        return argument  # A variance is never negative.
    if inner := _argument_of("at most 6", argument):
        return relu6(inner)
    return Polynomial.of(Atom("relu", argument))


def relu6(argument: Polynomial) -> Polynomial:
    return Polynomial.of(Atom("relu6", argument))


def _argument_of(function: str, form: Polynomial) -> Polynomial | None:
    """Returns `p`, if the form is exactly `function(p)`."""
    for atom in (atom for term in form.terms for atom, _ in term):
        if atom.function == function and form.matches(Polynomial.of(atom), 0):
            return atom.argument
    return None


def _minimum(first: Polynomial, second: Polynomial) -> Polynomial:
    for form, limit in (first, second), (second, first):
        if limit.matches(Polynomial.of(6), 0):
            inner = _argument_of("relu", form)
            return relu6(inner) if inner else Polynomial.of(Atom("at most 6", form))
    raise NotUnderstood


def _maximum(first: Polynomial, second: Polynomial) -> Polynomial:
    if first.terms and second.terms:
        raise NotUnderstood
    return relu(first if first.terms else second)


def _power(base: Polynomial, exponent: Polynomial) -> Polynomial:
    if list(exponent.terms) != [ONE] or np.ndim(exponent.terms[ONE]):
        raise NotUnderstood
    return base ** float(exponent.terms[ONE])


def _stop_gradient(argument: Polynomial) -> Polynomial:
    if not argument.matches(mean(X), 0):
        raise NotUnderstood
    return _STOPPED_MEAN


_OPS: dict[str, Callable[..., Polynomial]] = {
    **dict.fromkeys(stock_ops.ADDITIONS, operator.add),
    **dict.fromkeys(stock_ops.DIVISIONS, lambda a, b: a * b**-1),
    **dict.fromkeys(("Inv", "Reciprocal"), lambda a: a**-1),
    "Cast": lambda a: a,
    "ClipByValue": lambda a, low, high: _maximum(_minimum(a, high), low),
    "Erf": lambda a: odd("erf", a),
    "Erfc": lambda a: odd("erf", a) * -1 + 1,
    "Exp": lambda a: Polynomial.of(Atom("exp", a)),
    "Maximum": _maximum,
    "Minimum": _minimum,
    "Mul": operator.mul,
    "Neg": lambda a: a * -1,
    "Pow": _power,
    "Relu": relu,
    "Relu6": relu6,
    "Rsqrt": lambda a: a**-0.5,
    "Sigmoid": sigmoid,
    "Sqrt": lambda a: a**0.5,
    "Square": lambda a: a**2,
    "SquaredDifference": lambda a, b: (a - b) ** 2,
    "StopGradient": _stop_gradient,
    "Sub": operator.sub,
    "Tanh": lambda a: odd("tanh", a),
}


class Rows(NamedTuple):
    """What a region takes for a row. Usually that is the last axis."""

    axes: list[int]  # in order
    features: tuple[int, ...]  # the sizes of the last axes, along which a constant may vary

    def are_reduced_by(self, node: Node) -> bool:
        """Whether it is a mean or a sum over each row, which keeps those axes."""
        if node.op not in ("Mean", "Sum") or not node.attribute("keep_dims"):
            return False
        return sorted(stock_ops.axes_of(node.inputs[1], node.inputs[0].rank) or ()) == self.axes


def last_axis_of(x: Value) -> Rows | None:
    """The rows along the last axis, if its size is known."""
    width = x.axes[-1] if x.rank > 0 else None
    return Rows([x.rank - 1], (width,)) if isinstance(width, int) else None


class Region:
    """All that is computed from `x` and from constants alone, with each value's normal form.

    Only elementwise ops and scalar constants count. With `rows`, so do means and sums over those,
    and constants that vary along their features.
    """

    def __init__(self, x: Value, rows: Rows | None = None) -> None:
        self.x, self._rows = x, rows
        self.forms = {x: X}  # each value after those that it is computed from
        queue = [x]
        while queue and len(self.forms) < _MOST_NODES:
            for node in queue.pop(0).data_readers:
                if len(node.outputs) != 1 or node.outputs[0] in self.forms:
                    continue
                try:
                    with np.errstate(all="raise", under="ignore"):
                        self.forms[node.outputs[0]] = self._form(node)
                except (NotUnderstood, FloatingPointError):
                    continue
                queue.append(node.outputs[0])

    def _form(self, node: Node) -> Polynomial:
        dtype = node.outputs[0].dtype
        # A cast to fewer bits rounds, which a model may rely on.
        is_exact = dtype == self.x.dtype or (dtype.is_floating and dtype.size > self.x.dtype.size)
        if not is_exact:
            raise NotUnderstood
        if self._rows and self._rows.are_reduced_by(node):
            form = self._operand(node.inputs[0])
            own, whole = ([x.axes[i] for i in self._rows.axes] for x in (node.inputs[0], self.x))
            count = sizes.product(whole) if node.op == "Sum" else 1
            if own != whole or not isinstance(count, int):
                raise NotUnderstood
            return mean(form) * count
        if node.op not in _OPS or not stock_ops.is_elementwise(node):
            raise NotUnderstood
        return _OPS[node.op](*map(self._operand, node.inputs))

    def _operand(self, value: Value) -> Polynomial:
        if value in self.forms:
            return self.forms[value]
        if value.constant is None or value.rank > self.x.rank:
            raise NotUnderstood
        features = self._rows.features if self._rows else ()
        shape = value.constant.shape[-len(features) :] if features else ()
        if math.prod(shape) != value.size or sizes.broadcast_shapes([shape, features]) != features:
            raise NotUnderstood
        numbers = value.constant.array().astype(np.float64).reshape(shape)
        if not np.isfinite(numbers).all():
            raise NotUnderstood
        return Polynomial.of(
            numbers.item() if value.size == 1 else np.broadcast_to(numbers, features).ravel()
        )

    def results(self) -> Iterator[tuple[Value, Polynomial]]:
        """Each value with its form, those farthest from `x` first."""
        return reversed(self.forms.items())

    def behind(self, result: Value) -> list[Value]:
        """The values that `result` is computed from, `x` among them."""
        needed = {result}
        for value in reversed(self.forms):
            if value in needed and value is not self.x:
                needed.update(value.inputs)
        return [value for value in self.forms if value in needed - {result}]

    def is_private(self, result: Value) -> bool:
        """Whether `x` and all values on the way serve only to compute `result`."""
        between = self.behind(result)
        inside = {value.node for value in (*between, result) if value is not self.x}
        return all(inside.issuperset(value.data_readers) for value in between)


def rounding_of(dtype: tf.DType) -> float:
    """The relative error that a product of a few constants may have in this dtype."""
    return {tf.float16: 2e-3, tf.bfloat16: 1.2e-2}.get(dtype, 4e-7)
