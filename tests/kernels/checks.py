"""Test data, option coverage, and comparison at the documented tolerances."""

import itertools
import random

import ml_dtypes
import numpy as np

from .dense import wide

TOLERANCES = {"float32": 1e-5, "float16": 2e-3, "bfloat16": 1e-2}
TOLERANCE_TF32 = TOLERANCES["float16"]  # both keep ten bits
DTYPES = list(TOLERANCES)


def normal(rng, shape, dtype, mean=0.0, deviation=1.0):
    return (mean + deviation * rng.standard_normal(shape, np.float32)).astype(dtype)


def parameter(rng, shape, dtype, choice, mean=0.0, deviation=1.0):
    """`choice` is None for an absent one, "same" for the data's dtype, or "float32"."""
    return choice and normal(rng, shape, dtype if choice == "same" else choice, mean, deviation)


def present(**arrays):
    return {name: array for name, array in arrays.items() if array is not None}


def assert_close(actual, exact, name="result", tolerance=None, floor=0.0):
    """Checks the error's norm relative to the exact one, and that no single element stands out.

    `floor` is the size of an element's terms, for a result in which they cancel.
    """
    assert actual.shape == exact.shape, name
    tolerance = tolerance or TOLERANCES[actual.dtype.name]
    errors = abs(wide(actual) - exact)
    size = max(np.linalg.norm(exact), floor * exact.size**0.5)
    peak = max(abs(exact).max(initial=0), floor)
    error = np.linalg.norm(errors)
    if error <= tolerance * size and errors.max(initial=0) <= 4 * tolerance * peak:
        return
    worst = tuple(map(int, np.unravel_index(np.argmax(errors), errors.shape)))
    wrong = np.argwhere(~(errors <= tolerance * peak))
    raise AssertionError(
        f"{name} {actual.dtype}{list(actual.shape)}: error {error:.3g} on a norm of {size:.3g} "
        f"is over {tolerance}; at {worst} got {actual[worst]} for {exact[worst]}; "
        f"{len(wrong)} elements stand out, first {wrong[:4].tolist()}"
    )


def assert_quantized(actual, quotient):
    """Each value is the nearest one, give or take float32's error in the quotient."""
    assert actual.shape == quotient.shape
    if actual.dtype == ml_dtypes.float8_e4m3fn:
        step = 2.0 ** (np.floor(np.log2(np.maximum(abs(quotient), 2.0**-6))) - 3)
    else:
        step = 1
    excess = abs(wide(actual) - quotient) - step / 2
    assert excess.max(initial=0) <= TOLERANCES["float32"] * abs(quotient).max(initial=0)


def pairwise(valid=lambda case: True, **options):
    """Cases in which every two values of two options meet, if `valid` lets them."""
    draw = random.Random(0)
    pool = [{name: draw.choice(values) for name, values in options.items()} for _ in range(1500)]
    pool = [(case, set(itertools.combinations(case.items(), 2))) for case in pool if valid(case)]
    missing = set().union(*(pairs for _, pairs in pool))
    cases = []
    while missing:
        case, pairs = max(pool, key=lambda entry: len(entry[1] & missing))
        cases.append(case)
        missing -= pairs
    return cases


def case_id(case):
    return "-".join(str(value).replace(" ", "") for value in case.values())
