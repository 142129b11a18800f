"""Rounds a convolution's kernel to int8 so that the rounding errors cancel.

Neighbouring pixels are alike, and after a relu all channels have a positive mean. So what harms the
result most is the sum of the errors: over the taps of one input, and over all inputs of one output.
Rounding a few weights that lie near a half the other way brings both sums under half of the
output's scale (SQuant, Guo et al., 2022).
"""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import NDArray

from tf_blocksparse.layouts._tiling import INT8_LIMIT

Floats = NDArray[np.float32]


def round_to_int8_grid(kernel: NDArray[Any]) -> Floats:
    """Rounds `[*taps, inputs, outputs]` to whole multiples of each output's int8 scale.

    The result is still float32, and quantising it loses nothing more. Zeros and each output's
    largest weight stay as they are.
    """
    if not kernel.size or not np.isfinite(kernel).all():
        return kernel.astype(np.float32)
    by_tap = kernel.reshape(-1, *kernel.shape[-2:])
    exact = np.array(by_tap.T, np.float32, order="C")  # [outputs, inputs, taps]
    scales = abs(exact).max((1, 2), keepdims=True) / np.float32(INT8_LIMIT)
    exact /= np.where(scales > 0, scales, np.float32(1))
    rounded = np.rint(exact)
    if len(by_tap) > 1:
        rounded += _corrections(rounded - exact)
    errors = rounded - exact
    # The second sum is over an output's inputs. Where one of them must change, that is done at the
    # tap where it adds the least error.
    changes = _corrections(errors.sum(-1))
    outputs, inputs = np.nonzero(changes)
    signs = changes[outputs, inputs]
    rounded[outputs, inputs, np.argmin(errors[outputs, inputs] * signs[:, None], -1)] += signs
    return np.asarray((rounded * scales).T.reshape(kernel.shape))


def _corrections(errors: Floats) -> Floats:
    """A change of -1, 0 or 1 for each error, which brings the sums along the last axis near zero.

    The errors that contribute most to a sum are changed first.
    """
    totals = np.rint(errors.sum(-1, keepdims=True))
    order = np.argsort(-errors * np.sign(totals), -1)
    corrections = np.zeros_like(errors)
    is_changed = np.arange(errors.shape[-1]) < abs(totals)
    np.put_along_axis(corrections, order, np.where(is_changed, -np.sign(totals), 0), -1)
    return corrections
