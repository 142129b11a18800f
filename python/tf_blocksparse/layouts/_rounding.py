"""Rounds a convolution's kernel to int8 so that the rounding errors cancel.

Neighbouring pixels are alike, and after a relu all channels have a positive mean. So what harms the
result most is the sum of the errors: over the taps of one input, and over all inputs of one output.
Rounding a few weights that lie near a half the other way brings both sums under half of the
output's scale (SQuant, Guo et al., 2022).

That second sum takes all inputs to be alike. Where their moments are known, the weights are instead
rounded so that the expected square of the output's error is small.
"""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import NDArray

from tf_blocksparse.layouts._tiling import INT8_LIMIT

Floats = NDArray[np.float32]

_MOST_CHANGES = 64  # for one output; later ones gain next to nothing
_OUTPUTS_AT_ONCE = 64  # so that their errors stay in the cache
_LEAST_ERROR = 1e-3  # under that a weight counts as exact, and is not changed


def round_to_int8_grid(kernel: NDArray[Any], moments: Floats | None = None) -> Floats:
    """Rounds `[*taps, inputs, outputs]` to whole multiples of each output's int8 scale.

    The result is still float32, and quantising it loses nothing more. Zeros and each output's
    largest weight stay as they are. `moments` is the mean product of each pair of inputs.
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
    sums = errors.sum(-1)
    changes = _corrections(sums) if moments is None else _best_corrections(sums, moments)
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


def _best_corrections(errors: Floats, moments: Floats) -> Floats:
    """A change of -1, 0 or 1 for each error, which makes `row @ moments @ row` small for each row.

    A change rounds its weight the other way. Each step makes the one that gains most in each row,
    or takes it back.
    """
    first_moves = np.where(abs(errors) < _LEAST_ERROR, np.float32(0), -np.sign(errors))
    all_moves, all_slopes, costs = first_moves.copy(), errors @ moments, moments.diagonal() / 2
    for first in range(0, len(errors), _OUTPUTS_AT_ONCE):
        moves, slopes = (each[first : first + _OUTPUTS_AT_ONCE] for each in (all_moves, all_slopes))
        for _ in range(_MOST_CHANGES):
            losses = moves * slopes + costs
            (rows,) = np.nonzero(losses.min(1) < 0)
            if not len(rows):
                break
            inputs = losses.argmin(1)[rows]
            slopes[rows] += moves[rows, inputs, None] * moments[inputs]
            moves[rows, inputs] *= -1
    return np.where(all_moves == first_moves, np.float32(0), first_moves)
