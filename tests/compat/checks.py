"""Compares with a float64 NumPy definition, and with its finite differences."""

import numpy as np

from kernels.checks import normal
from ops.harness import TOLERANCES, assert_close, calls


def check(mode, rng, function, definition, inputs, ops=(), vary=()):
    """Both take `inputs` by name and give one array. `ops` must run natively."""
    wide = {name: array.astype(np.float64) for name, array in inputs.items()}
    exact = definition(**wide)
    dtype = next(iter(inputs.values())).dtype
    dy = normal(rng, exact.shape, dtype)
    with calls() as counted:
        outputs, gradients = mode(lambda **x: {"y": function(**x)}, inputs, {"y": dy}, vary)
    assert set(ops) <= set(counted)
    assert np.asarray(outputs["y"]).dtype == dtype
    assert_close(outputs["y"], exact)
    for name, value in wide.items():
        gradient = np.asarray(gradients[name])
        assert (gradient.shape, gradient.dtype) == (value.shape, inputs[name].dtype)
        # Along a unit normal direction, an error shows at about the size of its norm.
        step = 1e-6 * rng.standard_normal(value.shape)
        change = definition(**wide | {name: value + step}) - definition(
            **wide | {name: value - step}
        )
        error = np.sum(change * dy.astype(np.float64)) / 2 - np.sum(
            gradient.astype(np.float64) * step
        )
        size = 1e-6 * np.linalg.norm(gradient.astype(np.float64))
        assert abs(error) <= 4 * TOLERANCES[dtype.name] * size, name
