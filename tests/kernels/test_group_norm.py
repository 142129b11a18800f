"""Group norm and instance norm."""

import numpy as np
import pytest

from . import dense
from .checks import DTYPES, assert_close, case_id, normal, pairwise

pytestmark = pytest.mark.packed

EPSILON = 2.0**-10


def run(backend, x, groups, gain=1, offset=0, activation="none"):
    ones = np.ones(x.shape[-1], np.float32)
    inputs = {"x": x, "gain": ones * gain, "offset": ones * offset}
    attributes = {"groups": groups, "epsilon": EPSILON, "activation": activation}
    return backend.run("GroupNorm", inputs, attributes)["y"]


def check(backend, rng, shape, groups, dtype, activation="none"):
    channels = shape[-1]
    x = (normal(rng, shape, "float32") + normal(rng, channels, "float32")).astype(dtype)
    gain, offset = normal(rng, (2, channels), "float32")
    exact = dense.activate(dense.group_norm(x, gain, offset, groups, EPSILON), activation)[0]
    assert_close(run(backend, x, groups, gain, offset, activation), exact)


@pytest.mark.parametrize(
    "case",
    pairwise(
        leading=[(3, 7), (2, 23, 25), (1, 2, 3, 4)],
        channels=[(5, 1), (1, 24), (35, 3), (32, 5)],  # groups, and those of one
        dtype=DTYPES,
        activation=["none", "relu", "silu"],
    ),
    ids=case_id,
)
def test_options(backend, rng, case):
    groups, width = case["channels"]
    shape = (*case["leading"], groups * width)
    check(backend, rng, shape, groups, case["dtype"], case["activation"])


@pytest.mark.parametrize("shape", [(0, 4, 8), (2, 0, 8), (2, 4, 0)])
def test_empty_images(backend, shape):
    assert run(backend, np.zeros(shape, np.float32), 2).shape == shape


def test_many_positions_that_drift_far_from_zero(backend, rng):
    x = normal(rng, (1, 20_000, 4), "float32", 100) + np.linspace(0, 3, 20_000, dtype="f")[:, None]
    assert_close(run(backend, x, 2), dense.group_norm(x, 1, 0, 2, EPSILON), tolerance=1e-5)


def test_a_flat_image_gives_the_offset(backend):
    x = np.full((1, 700, 6), 12345.678, np.float32)
    np.testing.assert_array_equal(run(backend, x, 3, offset=2), 2)


@pytest.mark.parametrize("value", [np.nan, np.inf])
def test_a_value_that_is_not_finite_stays_in_its_group(backend, rng, value):
    x = normal(rng, (2, 600, 6), "float32")
    expected = run(backend, x, 3).copy()
    x[1, 555, 2], expected[1, :, 2:4] = value, np.nan
    np.testing.assert_array_equal(run(backend, x, 3), expected)


def test_an_image_has_the_same_bits_in_any_batch(backend, rng):
    x = normal(rng, (3, 600, 20), "float32")
    np.testing.assert_array_equal(run(backend, x, 5)[2:], run(backend, x[2:], 5))


@pytest.mark.parametrize(
    ("shape", "groups", "message"),
    [((2, 8), 2, "the rank of x"), ((1, 4, 9), 2, "multiple of the 2"), ((1, 4, 8), 0, "groups")],
)
def test_bad_arguments(backend, shape, groups, message):
    with pytest.raises(ValueError, match=message):
        run(backend, np.zeros(shape, np.float32), groups)
