"""A recurrent layer over a whole sequence."""

import numpy as np
import pytest

from . import dense
from .checks import assert_close, case_id, normal, pairwise, present
from .layouts import Layout
from .test_packed import QUANTIZED, tiles_of

pytestmark = pytest.mark.packed

INPUT, PRODUCT, STATE, CONSTANT, ADD, SUBTRACT, MULTIPLY, MOST, LEAST, SELECT, SIGMOID, TANH = (
    range(12)
)


def cell_of(units, is_masked):
    """It uses every kind of instruction, and swaps its two states."""
    return [
        *[(INPUT, 1, 0), (PRODUCT, 0, 0), (ADD, 0, 1), (SIGMOID, 2, 0)],
        *[(INPUT, units, 0), (PRODUCT, units, 0), (SUBTRACT, 4, 5), (TANH, 6, 0)],
        *[(STATE, 1, 0), (MULTIPLY, 3, 8), (ADD, 9, 7)],
        *[(CONSTANT, 0, 0), (MOST, 10, 11), (CONSTANT, 1, 0), (LEAST, 12, 13)],
        *[(STATE, 0, 0), (SELECT, 14, 15) if is_masked else (LEAST, 14, 14)],
    ]


def exact(x, initial, matrix, constants, mask):
    """What that cell gives."""
    (first, second), units, outputs = dense.wide(initial), len(matrix), []
    for index, step in enumerate(dense.wide(x)):
        product = first @ matrix
        gate = 1 / (1 + np.exp(-step[:, 1 : units + 1] - product[:, :units]))
        outputs.append(gate * second + np.tanh(step[:, units:] - product[:, units:]))
        new = np.clip(outputs[-1], *constants)
        first, second = new if mask is None else np.where(mask[index, :, None], new, first), first
    return np.stack([first, second]), np.reshape(outputs, (len(x), *first.shape))


def arguments(rng, steps=3, batch=2, units=5, int8=False, is_masked=False, keeps_steps=True):
    grid = -(-units // 16), -(-2 * units // 16)
    layout = Layout.of(np.ones(grid, bool), 16, (-units % 16, -2 * units % 16))
    scales = None
    if int8:
        tiles, matrix = tiles_of(layout, rng.integers(-128, 128, layout.shape, np.int8))
        scales = np.full(2 * units, 0.01 / units**0.5, np.float32)
        matrix = matrix * dense.wide(scales)
    else:
        tiles, matrix = tiles_of(layout, normal(rng, layout.shape, "float32", 0, units**-0.5))
    inputs = present(
        x=normal(rng, (steps, batch, 2 * units), "float32"),
        initial=normal(rng, (2, batch, units), "float32"),
        tiles=tiles,
        constants=normal(rng, (2, units), "float32", 0, 0.1) + np.float32([[-1], [1]]),
        scales=scales,
        mask=rng.random((steps, batch)) < 0.6 if is_masked else None,
    )
    attributes = {
        "layout": layout.encode(),
        "states": 2,
        "cell": np.ravel(cell_of(units, is_masked)).tolist(),
        "results": [16, 15, 10] if keeps_steps else [16, 15],
    }
    return inputs, attributes, dense.wide(matrix)


def check(backend, rng, **options):
    inputs, attributes, matrix = arguments(rng, **options)
    last, y = exact(inputs["x"], inputs["initial"], matrix, inputs["constants"], inputs.get("mask"))
    outputs = backend.run("Recurrence", inputs, attributes)
    tolerance = QUANTIZED if "scales" in inputs else None
    assert_close(outputs["last"], last, "last", tolerance)
    assert ("y" in outputs) == options.get("keeps_steps", True)
    if "y" in outputs:
        assert_close(outputs["y"], y, "y", tolerance)


@pytest.mark.parametrize(
    "case",
    pairwise(
        steps=[0, 1, 4],
        batch=[0, 1, 19],
        units=[5, 32, 150],
        int8=[False, True],
        is_masked=[False, True],
        keeps_steps=[False, True],
    ),
    ids=case_id,
)
def test_options(backend, rng, case):
    check(backend, rng, **case)


def test_a_nan_passes_through_a_limit_and_stays_in_its_example(backend, rng):
    inputs, attributes, _ = arguments(rng)
    inputs["x"][0, 1] = np.nan
    last = backend.run("Recurrence", inputs, attributes)["last"]
    assert np.isnan(last[:, 1]).all() and np.isfinite(last[:, 0]).all()


@pytest.mark.parametrize(
    ("attributes", "message"),
    [
        ({"cell": []}, "the number of instructions"),
        ({"cell": [STATE, 0, 0] * 65}, "the number of instructions"),
        ({"cell": [STATE, 0]}, "three numbers"),
        ({"cell": [12, 0, 0]}, "kind"),
        ({"cell": [ADD, 0, 0]}, "operand"),
        ({"cell": [STATE, 2, 0]}, "operand"),
        ({"cell": [PRODUCT, 6, 0]}, "operand"),
        ({"cell": [INPUT, -1, 0]}, "operand"),
        ({"cell": [INPUT, 6, 0]}, "a column of x"),
        ({"cell": [CONSTANT, 2, 0]}, "a constant's number"),
        ({"cell": [STATE, 0, 0, SELECT, 0, 0]}, "needs a mask"),
        ({"results": [0]}, "the number of results"),
        ({"results": [0, 17]}, "results must"),
        ({"states": 3, "results": [0, 0, 0]}, "initial must"),
    ],
)
def test_bad_cells(backend, rng, attributes, message):
    inputs, good, _ = arguments(rng)
    with pytest.raises(ValueError, match=message):
        backend.call("Recurrence", inputs, good | {"results": [0, 0]} | attributes)
