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
    if (sample == sample.round()).all():
        return "it holds whole numbers, such as ids or counts"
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
    """Tries the largest of the rows' peaks, and the most frequent one."""
    peaks = np.maximum(values.max(1), -values.min(1)).astype(np.float64)
    distinct, counts = np.unique(peaks[peaks > 0], return_counts=True)
    for peak in distinct[-1], distinct[counts.argmax()]:
        # Nearly equal ones count too, since a mask may have been added to other values.
        rows = np.flatnonzero(np.isclose(peaks, peak, 1e-3, 0))[:_FEWEST_ROWS]
        sizes = abs(values[rows].astype(np.float64))
        is_fill = np.isclose(sizes, peak, 1e-3, 0)
        others = sizes[~is_fill & (sizes > 0)]
        if is_fill.sum() > 1 and others.size and peak > _FILL_RATIO * np.median(others):
            return True
    return False


def _column_errors(rows: Array) -> Array:
    """The noise of int8, relative to each column that is not all zeros.

    The rows are in units of their peaks.
    """
    noise = 1 / INT8_LIMIT / np.sqrt(12)
    sizes = np.sqrt(np.mean(rows**2, 0))
    return np.asarray(noise / sizes[sizes > 0])
