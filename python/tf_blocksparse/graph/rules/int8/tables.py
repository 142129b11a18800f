"""Whether an embedding's values survive one int8 scale for each row."""

from __future__ import annotations

import numpy as np

from tf_blocksparse.graph._context import Context
from tf_blocksparse.graph.ir.constants import Array, Constant
from tf_blocksparse.layouts._tiling import INT8_LIMIT

_FEWEST_ROWS = 2048  # of an embedding that is worth quantising
_MOST_TABLE_ERROR = 0.05  # relative, in any column of an embedding
# A recurring value this many times its neighbours stands for something else, such as "masked".
_FILL_RATIO = 100


def why_table_stays(table: Constant, context: Context) -> str | None:
    if table.shape[0] < _FEWEST_ROWS or table.shape[1] < 8:
        return "it is too small to gain"
    if context.target == "gpu":
        return "it is on a GPU"
    return context.store.once(("table", table.key), lambda: _why_values_need_float(table.array()))


def _why_values_need_float(values: Array) -> str | None:
    if not np.isfinite(values).all():
        return "it is not finite"
    sample = values[:: max(1, len(values) // _FEWEST_ROWS)].astype(np.float64)
    sample = sample[sample.any(1)]
    if not len(sample):
        return None
    if _has_fill_value(values):
        return "it has a fill value, which would drown the rest of a row"
    peaks = abs(sample).max(1, keepdims=True)
    if _column_errors(sample / peaks).max() > _MOST_TABLE_ERROR:
        return "its columns differ in scale"
    # Only the usual column counts here. GPT-2 has a few that are nearly constant, and do no harm.
    errors = _column_errors((sample - sample.mean(0)) / peaks)
    if errors.size and np.median(errors) > _MOST_TABLE_ERROR:
        return "its values vary little about a large mean"
    return None


def _has_fill_value(values: Array) -> bool:
    """Whether the largest magnitude recurs, and dwarfs the other values of the rows with it."""
    peaks = np.maximum(values.max(1), -values.min(1)).astype(np.float64)
    least_fill = 0.999 * peaks.max()  # since a mask may have been added to other values
    sizes = abs(values[np.flatnonzero(peaks >= least_fill)[:_FEWEST_ROWS]].astype(np.float64))
    others = sizes[(sizes > 0) & (sizes < least_fill)]
    recurs = np.count_nonzero(sizes >= least_fill) > 1
    return bool(recurs and others.size and least_fill > _FILL_RATIO * np.median(others))


def _column_errors(rows: Array) -> Array:
    """The noise of int8, relative to each column that is not all zeros.

    The rows are in units of their peaks.
    """
    noise = 1 / INT8_LIMIT / np.sqrt(12)
    sizes = np.sqrt(np.mean(rows**2, 0))
    return np.asarray(noise / sizes[sizes > 0])
