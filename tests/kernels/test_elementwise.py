"""Elementwise programs on images."""

import numpy as np
import pytest

from . import dense
from .checks import DTYPES, assert_close, case_id, normal, pairwise

pytestmark = pytest.mark.packed

INPUT, PRODUCT, VECTOR, CONSTANT, ADD, SUBTRACT, MULTIPLY, _, _, SELECT = range(10)
LEAKY_RELU, IF, UNLESS = 17, 22, 23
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
# It reads all that a program can, and each in another way.
PROGRAM = [
    *[(INPUT, 3, 0), (VECTOR, 1, 0), (MULTIPLY, 0, 1), (INPUT, 1, 0), (SUBTRACT, 2, 3)],
    *[(CONSTANT, 1, 0), (LEAKY_RELU, 4, 5), (INPUT, 2, 0), (CONSTANT, 0, 0), (MULTIPLY, 7, 8)],
    *[(ADD, 6, 9), (VECTOR, 0, 0), (SUBTRACT, 10, 11), (INPUT, 0, 0), (ADD, 12, 13)],
]
IMAGES = "x", "second", "third", "fourth"


def run(backend, program, inputs, **options):
    return backend.run("Elementwise", inputs, {"program": np.ravel(program).tolist()}, **options)[
        "y"
    ]


def check(backend, rng, shape, dtype, has_vectors=True, **options):
    inputs = {name: normal(rng, shape, dtype) for name in IMAGES}
    inputs["constants"] = normal(rng, (2, shape[-1]), "float32")
    x, second, third, fourth, constants = map(dense.wide, inputs.values())
    program, vectors = [(CONSTANT, *e[1:]) if e[0] == VECTOR else e for e in PROGRAM], constants
    if has_vectors:
        program, inputs["vectors"] = PROGRAM, normal(rng, (2, shape[0], shape[-1]), dtype)
        vectors = dense.wide(inputs["vectors"])[:, :, *[None] * (len(shape) - 2)]
    exact = ARITHMETIC[LEAKY_RELU](fourth * vectors[1] - second, constants[1])
    exact += third * constants[0] - vectors[0] + x
    assert_close(run(backend, program, inputs, **options), exact)


@pytest.mark.parametrize(
    "case",
    pairwise(
        leading=[(3,), (5, 7), (3, 13, 5), (1, 2, 3, 4)],
        channels=[1, 3, 24, 256, 257, 1100],
        dtype=DTYPES,
        has_vectors=[False, True],
        offset=[False, True],
        overwrites=[None, "x", "fourth"],
    ),
    ids=case_id,
)
def test_options(backend, rng, case):
    case = dict(case)
    shape, overwritten = (*case.pop("leading"), case.pop("channels")), case.pop("overwrites")
    check(backend, rng, shape, **case, aliases=overwritten and {"y": overwritten})


@pytest.mark.parametrize("channels", [5, 600])
def test_tasks_that_start_within_an_image(backend, rng, channels):
    check(backend, rng, (3, 21_000 // channels, channels), "float32")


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
def test_empty_images(backend, rng, shape):
    check(backend, rng, shape, "float32")


@pytest.mark.parametrize(
    ("program", "changes", "message"),
    [
        ([INPUT, 0], {}, "three numbers"),
        ([], {}, "the number of instructions"),
        ([INPUT, 0, 0] * 64 + [ADD, 0, 0], {}, "the number of instructions"),
        ([INPUT, 0, 0], {}, "must compute"),
        ([24, 0, 0], {}, "kind"),
        ([PRODUCT, 0, 0], {}, "only for a recurrence"),
        ([INPUT, 0, 0, SELECT, 0, 0], {}, "only for a recurrence"),
        ([INPUT, 0, 0, ADD, 0, 1], {}, "operand"),
        ([INPUT, 4, 0, ADD, 0, 0], {}, "operand"),
        ([INPUT, 2, 0, ADD, 0, 0], {}, "reads third, which is not given"),
        ([VECTOR, 0, 0, ADD, 0, 0], {}, "reads vectors, which is not given"),
        ([CONSTANT, 1, 0, ADD, 0, 0], {"constants": (1, 8)}, "number 1 of 1 constants"),
        ([INPUT, 0, 0, ADD, 0, 0], {"constants": (1, 7)}, "constants"),
        ([INPUT, 0, 0, ADD, 0, 0], {"vectors": (1, 3, 8)}, "vectors"),
        ([INPUT, 0, 0, ADD, 0, 0], {"second": (2, 1, 8)}, "second"),
        ([INPUT, 0, 0, ADD, 0, 0], {"x": (8,)}, "the rank of x"),
    ],
)
def test_bad_arguments(backend, program, changes, message):
    inputs = {name: np.zeros(shape, "f") for name, shape in ({"x": (2, 3, 8)} | changes).items()}
    with pytest.raises(ValueError, match=message):
        backend.call("Elementwise", inputs, {"program": program})
