"""Elementwise programs."""

import numpy as np
import pytest

from . import dense
from .checks import DTYPES, assert_close, case_id, normal, pairwise

pytestmark = pytest.mark.packed

INPUT, PRODUCT, STATE, CONSTANT, ADD, SUBTRACT, MULTIPLY, _, _, SELECT = range(10)
LEAKY_RELU, IF, UNLESS, SWAPPED_INPUT = 17, 22, 23, 24
# By the number of each kind, which saved models hold.
ARITHMETIC = {
    ADD: np.add,
    SUBTRACT: np.subtract,
    MULTIPLY: np.multiply,
    7: np.maximum,
    8: np.minimum,
    10: lambda a, _: 1 / (1 + np.exp(-a)),
    11: lambda a, _: np.tanh(a),
    12: np.divide,
    13: lambda a, _: -a,
    14: lambda a, _: abs(a),
    15: lambda a, _: np.maximum(a, 0),
    16: lambda a, _: np.clip(a, 0, 6),
    LEAKY_RELU: lambda a, b: np.where(a > 0, a, a * b),
    18: lambda a, _: np.where(a > 0, a, np.expm1(a)),
    19: lambda a, _: np.logaddexp(a, 0),
    20: lambda a, b: 1.0 * (a > b),
    21: lambda a, b: 1.0 * (a >= b),
    IF: lambda a, b: np.where(a != 0, b, 0),
    UNLESS: lambda a, b: np.where(a == 0, b, 0),
}
OPERANDS = "x", "second", "third", "fourth", "fifth", "sixth"


def run(backend, program, inputs, **options):
    return backend.run("Elementwise", inputs, {"program": np.ravel(program).tolist()}, **options)[
        "y"
    ]


def broadcast_shape(rng, shape):
    """Some neighbouring axes keep their size, and so do the channels."""
    first, end = np.sort(rng.integers(0, len(shape), 2))
    return [size if first <= axis < end else 1 for axis, size in enumerate(shape[:-1])] + [
        shape[-1]
    ]


def check(backend, rng, shape, dtype, broadcasts=False, **options):
    """Each operand is added to a leaky relu of the sum so far, with a swap if it can have one."""
    shapes = [shape, *(broadcast_shape(rng, shape) if broadcasts else shape for _ in range(5))]
    inputs = {name: normal(rng, each, dtype) for name, each in zip(OPERANDS, shapes, strict=True)}
    constants = normal(rng, (2, shape[-1]), "float32")
    program = [(CONSTANT, 0, 0), (CONSTANT, 1, 0), (INPUT, 0, 0)]
    exact = dense.wide(inputs["x"])
    for step, index in enumerate([5, 4, 3, 2, 1, 0]):
        swaps = index % 2 == 0 and shape[-1] % 2 == 0 and shape[-1] <= 512
        last = len(program) - 1
        program += [(LEAKY_RELU, last, step % 2), (SWAPPED_INPUT if swaps else INPUT, index, 0)]
        program += [(ADD, last + 1, last + 2)]
        operand = np.roll(dense.wide(inputs[OPERANDS[index]]), swaps * shape[-1] // 2, -1)
        exact = ARITHMETIC[LEAKY_RELU](exact, constants[step % 2]) + operand
    assert_close(run(backend, program, inputs | {"constants": constants}, **options), exact)


@pytest.mark.parametrize(
    "case",
    pairwise(
        leading=[(3,), (5, 7), (3, 13, 5), (2, 1, 9), (2, 2, 3, 4)],
        channels=[1, 6, 25, 64, 258, 512, 1100],
        dtype=DTYPES,
        broadcasts=[False, True],
        offset=[False, True],
    ),
    ids=case_id,
)
def test_options(backend, rng, case):
    case = dict(case)
    check(backend, rng, (*case.pop("leading"), case.pop("channels")), **case)


@pytest.mark.parametrize("channels", [6, 64, 600])
@pytest.mark.parametrize("dtype", DTYPES)
def test_several_tasks(backend, rng, channels, dtype):
    """On the CPU, the result lies over x."""
    aliases = {"y": "x"} if backend.counter == "cpu" else None
    check(backend, rng, (3, 5, 4200 // channels, channels), dtype, True, aliases=aliases)


@pytest.mark.parametrize("kind", ARITHMETIC)
def test_each_kind_element_by_element(backend, rng, kind):
    """The activations keep their relative precision near zero and in their tails."""
    sizes = np.concatenate([np.geomspace(1e-12, 60, 150), np.linspace(0, 2, 81), [6, 1e18, np.inf]])
    a = np.float32([*sizes, *-sizes, np.nan])
    special = np.float32([0, 1.5, -6, np.inf, np.nan])
    a, b = (each.copy() for each in np.broadcast_arrays(a, special[:, None]))
    y = run(backend, [(INPUT, 0, 0), (INPUT, 1, 0), (kind, 0, 1)], {"x": a, "second": b})
    with np.errstate(all="ignore"):
        exact = ARITHMETIC[kind](dense.wide(a), dense.wide(b))
    np.testing.assert_allclose(y, exact, rtol=1e-5, atol=1e-37)


def test_a_selection_keeps_the_bits_of_what_it_selects(backend):
    x = np.float32([[0.0, -0.0, np.inf, 1e-20]] * 2)
    condition = np.float32([[1] * 4, [0] * 4])
    program = [(INPUT, 0, 0), (INPUT, 1, 0), (13, 0, 0), (IF, 1, 0), (UNLESS, 1, 2), (ADD, 3, 4)]
    y = run(backend, program, {"x": x, "second": condition})
    assert y.tobytes() == np.where(condition, x, -x).tobytes()


def test_the_longest_program(backend, rng):
    x = normal(rng, (2, 9, 40), "float32")
    program = [(INPUT, 0, 0), *[(ADD, index, 0) for index in range(63)]]
    assert_close(run(backend, program, {"x": x}), 64 * dense.wide(x))


@pytest.mark.parametrize("shape", [(0, 4, 8), (2, 0, 8), (2, 4, 0)])
def test_empty_tensors(backend, rng, shape):
    check(backend, rng, shape, "float32", broadcasts=True)


@pytest.mark.parametrize(
    ("program", "changes", "message"),
    [
        ([INPUT, 0], {}, "three numbers"),
        ([], {}, "the number of instructions"),
        ([INPUT, 0, 0] * 64 + [ADD, 0, 0], {}, "the number of instructions"),
        ([INPUT, 0, 0], {}, "must compute"),
        ([25, 0, 0], {}, "kind"),
        ([PRODUCT, 0, 0], {}, "only for a recurrence"),
        ([INPUT, 0, 0, SELECT, 0, 0], {}, "only for a recurrence"),
        ([INPUT, 0, 0, ADD, 0, 1], {}, "operand"),
        ([INPUT, 6, 0, ADD, 0, 0], {}, "operand"),
        ([INPUT, 2, 0, ADD, 0, 0], {}, "reads third, which is not given"),
        ([STATE, 0, 0], {}, "only for a recurrence"),
        ([CONSTANT, 0, 0, ADD, 0, 0], {}, "reads constants, which is not given"),
        ([CONSTANT, 1, 0, ADD, 0, 0], {"constants": (1, 8)}, "a constant's number"),
        ([SWAPPED_INPUT, 0, 0, ADD, 0, 0], {"x": (2, 7)}, "must be even"),
        ([SWAPPED_INPUT, 0, 0, ADD, 0, 0], {"x": (2, 514)}, "at most 512"),
        ([INPUT, 0, 0, ADD, 0, 0], {"constants": (1, 7)}, "constants"),
        ([INPUT, 0, 0, ADD, 0, 0], {"second": (2, 2, 8)}, "second"),
        ([INPUT, 0, 0, ADD, 0, 0], {"second": (2, 3, 1)}, "second"),
        ([INPUT, 0, 0, ADD, 0, 0], {"second": (3, 8)}, "second"),
        ([INPUT, 0, 0, ADD, 0, 0], {"x": (2, 3, 4, 8), "third": (2, 1, 4, 8)}, "between two"),
        ([INPUT, 0, 0, ADD, 0, 0], {"x": (8,)}, "the rank of x"),
    ],
)
def test_bad_arguments(backend, program, changes, message):
    inputs = {name: np.zeros(shape, "f") for name, shape in ({"x": (2, 3, 8)} | changes).items()}
    with pytest.raises(ValueError, match=message):
        backend.call("Elementwise", inputs, {"program": program})
