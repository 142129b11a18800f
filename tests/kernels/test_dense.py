"""The expected gradients against differences of the expected results."""

import numpy as np
import pytest

from . import dense
from .layouts import Layout


def assert_gradients(rng, loss, inputs, gradients):
    for name, value in inputs.items():
        step = 1e-6 * rng.standard_normal(value.shape)
        change = loss(**{**inputs, name: value + step}) - loss(**{**inputs, name: value - step})
        assert np.vdot(gradients[f"d{name}"], step) == pytest.approx(change / 2, rel=1e-5), name


@pytest.mark.parametrize("kind", ["layer", "rms"])
def test_norm(rng, kind):
    x, residual, dy, dtotal = rng.standard_normal((4, 2, 12, 3))
    gamma, beta, bias = rng.standard_normal((3, 12))
    inputs = {"x": x, "residual": residual, "gamma": gamma, "beta": beta, "bias": bias}
    options = {"kind": kind, "axis": 1, "groups": 2, "gamma_offset": 1.0, "activation": "relu"}
    options |= {"dropout": 0.3, "seed": (1, 2)}

    def loss(**inputs):
        outputs = dense.norm(**inputs, **options)
        return np.vdot(outputs["y"], dy) + np.vdot(outputs["total"], dtotal)

    total = dense.norm(**inputs, **options)["total"]
    assert_gradients(rng, loss, inputs, dense.norm_grad(dy, total, gamma, beta, dtotal, **options))


@pytest.mark.parametrize("epsilon", [1e-12, 1e3])
def test_l2_normalize(rng, epsilon):
    layout = Layout.of([[1, 0], [1, 1]], 3, (1, 1))
    weights, dy = rng.standard_normal((2, 2, *layout.weight_shape))
    inputs = {"weights": weights, "gain": rng.standard_normal(5)}

    def loss(**inputs):
        return np.vdot(dense.l2_normalize(**inputs, layout=layout, epsilon=epsilon)["y"], dy)

    gradients = dense.l2_normalize(**inputs, layout=layout, epsilon=epsilon, dy=dy)
    assert_gradients(rng, loss, inputs, gradients)


@pytest.mark.parametrize("activation", ["relu", "gelu", "gelu_tanh", "silu", "relu6", "hard_swish"])
def test_activations(rng, activation):
    z = rng.standard_normal(50)
    slopes = {"dz": dense.activate(z, activation)[1]}
    assert_gradients(rng, lambda z: dense.activate(z, activation)[0].sum(), {"z": z}, slopes)
