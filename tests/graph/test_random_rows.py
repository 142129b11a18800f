"""Skipping rows and taking masks apart keep the values of random transformers.

A failing seed runs alone with `check(SEED)`.
"""

import numpy as np
import tensorflow as tf

import tf_blocksparse as bs

from .checks import to_float64
from .random_rows.transformer import Transformer

SEEDS = 30


def check(seed):
    """The report's lines, once every element matches float64."""
    model, lines = Transformer.drawn(seed), []
    fast = bs.optimize(lambda *x: model(*x), target=model.target, report=lines.append)
    if model.uses_xla:
        fast = tf.function(fast, jit_compile=True)
    fast = fast.get_concrete_function(*model.specs())
    # Next to 10,000, float32 rounds a blind query's scores to a thousandth.
    tolerance = 5e-3 if any(layer.low == -1e4 for layer in model.layers) else 1e-4
    for inputs in model.inputs():
        message = f"{model}\nwith the mask {inputs[1].numpy().tolist()} and the shift {inputs[3]}"
        for actual, expected in zip(fast(*inputs), model(*map(to_float64, inputs)), strict=True):
            assert actual.shape == expected.shape, message
            # A blind query's NaN spreads through weights of zero, unless its row is skipped.
            is_number = np.isfinite(expected)
            np.testing.assert_allclose(
                actual.numpy()[is_number],
                expected.numpy()[is_number],
                rtol=tolerance,
                atol=tolerance,
                err_msg=message,
            )
    return "\n".join(lines)


def test_random_transformers_keep_their_values():
    reports = [check(seed) for seed in range(SEEDS)]
    assert sum("only for" in report for report in reports) >= SEEDS / 2
    assert sum("rows: attention only for" in report for report in reports) >= SEEDS / 3
    assert sum("so it is never built" in report for report in reports) >= SEEDS / 5
