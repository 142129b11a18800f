"""Weight normalisation and its gradient."""

import numpy as np
import pytest

from . import dense
from .checks import DTYPES, assert_close, case_id, pairwise, parameter, present
from .layouts import Layout
from .test_conv import overlapping_groups

OPTIONS = pairwise(
    dtype=DTYPES,
    block=[1, 3, 8, 32, 128, (16, 64), (2, 300)],
    overhang=[False, True],
    taps=[(), (3,), (2, 2), (0,)],
    gain=[None, "same", "float32"],
    offset=[False, True],
)


def check(backend, rng, layout, weights, gain, epsilon=1e-12, offset=False):
    inputs = present(weights=weights, gain=gain)
    dy = layout.weights(rng, weights.dtype, weights.shape[:-3])
    attributes = {"layout": layout.encode(), "epsilon": epsilon}
    outputs = backend.run("L2Normalize", inputs, attributes, offset=offset)
    outputs |= backend.run("L2NormalizeGrad", {"dy": dy, **inputs}, attributes, offset=offset)
    assert ("dgain" in outputs) == (gain is not None)
    exact = dense.l2_normalize(weights, layout, gain, epsilon, dy)
    for name, actual in outputs.items():
        assert_close(actual, exact[name], name)
        assert name == "dgain" or not actual[..., ~layout.inside()].any()


@pytest.mark.parametrize("case", OPTIONS, ids=case_id)
def test_options(backend, rng, case):
    mask = [[1, 0, 1], [0, 0, 0], [1, 0, 1], [1, 0, 1]]
    sides = Layout.of(mask, case["block"]).block
    layout = Layout.of(mask, sides, [side // 3 * case["overhang"] for side in sides])
    weights = layout.weights(rng, case["dtype"], case["taps"])
    gain = parameter(rng, layout.shape[1], case["dtype"], case["gain"])
    check(backend, rng, layout, weights, gain, offset=case["offset"])


@pytest.mark.parametrize("dtype", DTYPES)
def test_features_below_epsilon(backend, rng, dtype):
    layout = Layout.random(rng, (40, 3), 8)
    weights = layout.weights(rng, dtype)
    weights[..., 1] = 0
    weights[..., 2] *= np.asarray(1 / 64, dtype)
    check(backend, rng, layout, weights, parameter(rng, 24, dtype, "float32"), epsilon=1 / 64)


@pytest.mark.parametrize("dtype", DTYPES)
def test_channel_groups(backend, rng, dtype):
    groups = overlapping_groups(rng)
    weights, dy = (groups.weights(rng, dtype, (2, 3)) for _ in range(2))
    gain = parameter(rng, groups.shape[1], dtype, "float32")
    inputs, attributes = {"weights": weights, "gain": gain}, {"layout": groups.encode()}
    outputs = backend.run("L2Normalize", inputs, attributes)
    outputs |= backend.run("L2NormalizeGrad", {"dy": dy, **inputs}, attributes)
    exact = dense.l2_normalize(weights, groups.apart(), gain, dy=dy)
    assert outputs.keys() == exact.keys()
    for name, actual in outputs.items():
        assert_close(actual, exact[name], name)


def test_empty_mask(backend, rng):
    layout = Layout.of(np.zeros((2, 2)), 8)
    check(backend, rng, layout, layout.weights(rng, "float32"), np.ones(16, "float32"))


def test_blocks_stored_in_another_order(backend, rng):
    layout = Layout.random(rng, (5, 4), 8, overhang=(3, 5))
    layout.places = rng.permutation(layout.weight_shape[0])
    check(backend, rng, layout, layout.weights(rng, "float32", (2,)), None)
