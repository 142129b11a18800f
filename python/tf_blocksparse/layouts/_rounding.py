"""Rounds a convolution's kernel to int8 so that the errors cancel.

Neighbouring pixels are alike, and after a relu all channels have a positive mean. So what harms
most is the sum of the errors: over the taps of one input, and over all inputs of one output.
Rounding a few near halves the other way brings both under half a step (SQuant, Guo et al., 2022).
"""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import NDArray

from tf_blocksparse.layouts._tiling import INT8_LIMIT

Floats = NDArray[np.float32]


def on_int8_steps(kernel: NDArray[Any]) -> Floats:
    """`[*taps, inputs, outputs]` in whole steps of each output, which quantising then keeps.

    Zeros and each output's largest weight stay as they are.
    """
    if not kernel.size or not np.isfinite(kernel).all():
        return kernel.astype(np.float32)
    by_tap = kernel.reshape(-1, *kernel.shape[-2:])
    exact = np.array(by_tap.T, np.float32, order="C")  # [outputs, inputs, taps]
    steps = abs(exact).max((1, 2), keepdims=True) / np.float32(INT8_LIMIT)
    exact /= np.where(steps > 0, steps, np.float32(1))
    rounded = np.rint(exact)
    if len(by_tap) > 1:
        rounded += _corrections(rounded - exact)
    errors = rounded - exact
    # An input whose sum must change takes that from the tap that it harms least.
    changes = _corrections(errors.sum(-1))
    outputs, inputs = np.nonzero(changes)
    signs = changes[outputs, inputs]
    rounded[outputs, inputs, np.argmin(errors[outputs, inputs] * signs[:, None], -1)] += signs
    return np.asarray((rounded * steps).T.reshape(kernel.shape))


def _corrections(errors: Floats) -> Floats:
    """-1, 0 or 1 for each, so that the sums along the last axis come nearest to zero."""
    totals = np.rint(errors.sum(-1, keepdims=True))
    order = np.argsort(-errors * np.sign(totals), -1)
    corrections = np.zeros_like(errors)
    is_changed = np.arange(errors.shape[-1]) < abs(totals)
    np.put_along_axis(corrections, order, -np.sign(totals) * is_changed, -1)
    return corrections
