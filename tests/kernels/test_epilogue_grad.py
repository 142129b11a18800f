"""The gradient of a product's bias and activation."""

import numpy as np
import pytest

from . import dense
from .checks import DTYPES, assert_close, case_id, normal, pairwise, parameter, present

SHAPES = [
    ((0, 16), -1),
    ((1, 5), -1),
    ((7, 769), 1),
    ((3, 100, 64), -1),
    ((5001, 8), -1),
    ((2, 9000), -1),
    ((3, 10, 7, 5), 1),
    ((2, 6, 1024), 1),
    ((2, 6, 0), 1),
    ((33, 130), 0),
]
OPTIONS = pairwise(
    lambda case: case["bias"] or case["activation"] != "none",
    dtype=DTYPES,
    shape=SHAPES,
    activation=["none", "relu", "gelu", "gelu_tanh", "silu", "relu6", "hard_swish"],
    bias=[None, "same", "float32"],
    offset=[False, True],
)


def check(backend, dy, saved, bias, activation, axis=-1, offset=False):
    attributes = {"activation": activation, "axis": axis}
    inputs = present(dy=dy, saved=saved, bias=bias)
    outputs = backend.run("EpilogueGrad", inputs, attributes, offset=offset)
    assert outputs.keys() == present(dz=saved, dbias=bias).keys()
    exact = dense.epilogue_grad(dy, saved, **attributes)
    for name, actual in outputs.items():
        assert_close(actual, exact[name], name)


@pytest.mark.parametrize("case", OPTIONS, ids=case_id)
def test_options(backend, rng, case):
    (shape, axis), dtype, activation = case["shape"], case["dtype"], case["activation"]
    saved = None if activation == "none" else normal(rng, shape, dtype, deviation=2)
    bias = parameter(rng, shape[axis], dtype, case["bias"])
    check(backend, normal(rng, shape, dtype), saved, bias, activation, axis, case["offset"])


@pytest.mark.parametrize("activation", ["relu", "gelu", "gelu_tanh", "silu", "relu6", "hard_swish"])
def test_extreme_preactivations(backend, activation):
    saved = np.float32([[-1e30, -1e4, -100, -20, -0.0, 0, 1e-30, 20, 100, 1e4, 1e30]])
    check(backend, np.ones_like(saved), saved, None, activation)


def test_bias_sum_is_kept_in_float32(backend):
    check(backend, np.ones((4097, 64), "bfloat16"), None, np.zeros(64, "float32"), "none")
