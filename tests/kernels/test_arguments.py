"""What core/ refuses before any kernel runs."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from .layouts import Layout

LAYOUT = Layout.of([[1, 0, 1], [0, 1, 1]], 8)
WORDS = LAYOUT.words()


def matmul(native, layout, features=16):
    inputs = {"x": ("float32", [4, features]), "blocks": ("float32", LAYOUT.weight_shape)}
    return native.Call("Matmul", {"layout": layout}, inputs)


def with_word(index, value):
    words = WORDS.copy()
    words[index] = value
    return words.tobytes()


@pytest.mark.parametrize(
    ("index", "value", "message"),
    [
        (0, 0, "not an encoded layout"),
        (1, 2, "format version 2"),
        (2, -1, "inputs must be from 0"),
        (2, 17, "damaged: expected"),
        (3, 2**31 - 1, "outputs must be from 0"),
        (3, 16, "must rise and stay below 2"),
        (4, 0, "block height must be from 1"),
        (5, 2**30, "block width must be from 1"),
        (6, -4, "number of blocks must be from 0"),
        (6, 2**27, "damaged: expected"),
        (7, 1, "row starts must rise"),
        (8, 5, "row starts must rise"),
        (9, 3, "row starts must rise"),
        (10, -1, "columns of block row 0"),
        (11, 0, "columns of block row 0"),
        (13, 3, "columns of block row 1"),
    ],
)
def test_damaged_layout(native, index, value, message):
    with pytest.raises(ValueError, match=f"matmul.*{message}"):
        matmul(native, with_word(index, value))


@pytest.mark.parametrize("order", [[0, 1, 2, 2], [0, 1, 2, 4], [-1, 0, 1, 2]])
def test_an_order_that_is_no_permutation(native, order):
    with pytest.raises(ValueError, match="order must name each block once"):
        matmul(native, LAYOUT.encode() + np.array(order, "<i4").tobytes())


def test_layout_of_the_wrong_length(native):
    whole = LAYOUT.encode()
    assert matmul(native, whole).outputs == {"y": ("float32", [4, 24])}
    for layout in [*(whole[:size] for size in range(len(whole))), whole + b"\0", whole + bytes(4)]:
        with pytest.raises(ValueError, match="layout"):
            matmul(native, layout)


@settings(deadline=None, database=None, derandomize=True, max_examples=300)
@given(st.integers(0, len(WORDS) - 1), st.integers(-2, 30) | st.integers(-(2**31), 2**31 - 1))
def test_any_changed_word_is_refused_or_means_what_it_says(native, index, value):
    try:
        outputs = matmul(native, with_word(index, value)).outputs
    except ValueError as error:
        assert "matmul" in str(error)
    else:
        assert outputs == {"y": ("float32", [4, value if index == 3 else 24])}


def test_wrong_feature_axis(native):
    with pytest.raises(ValueError, match=r"x must have size 16 .*\[4, 64\]"):
        matmul(native, LAYOUT.encode(), features=64)


@pytest.mark.parametrize(
    ("attributes", "inputs", "message"),
    [
        ({"kind": "batch"}, {}, "kind must be one of 'layer', 'rms', got 'batch'"),
        ({"axis": 2}, {}, "axis 2 must lie within x"),
        ({"num_axes": 2}, {}, "2 axes from axis -1"),
        ({"groups": 4}, {}, "groups must divide the 6"),
        ({"epsilon": -1.0}, {}, "epsilon must be finite and not negative"),
        ({"dropout": 1.0}, {}, r"dropout must be in \[0, 1\)"),
        ({"dropout": 0.5}, {}, "dropout needs a seed"),
        ({"keep_unquantized": False}, {}, "needs quantize"),
        ({}, {"gamma": ("float16", [5])}, r"gamma must have shape \[6\], got \[5\]"),
        ({}, {"beta": ("bfloat16", [6])}, "beta must be float32 or have the data's dtype"),
        ({}, {"x": ("int32", [3, 6])}, "x must be float32, float16 or bfloat16"),
    ],
)
def test_bad_norm(native, attributes, inputs, message):
    with pytest.raises(ValueError, match=f"norm.*{message}"):
        native.Call("Norm", attributes, {"x": ("float16", [3, 6]), **inputs})
