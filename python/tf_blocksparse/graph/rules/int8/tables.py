"""Whether an embedding's values survive one int8 scale for each row."""

from __future__ import annotations

import numpy as np

from tf_blocksparse.graph._context import Context
from tf_blocksparse.graph.ir.constants import Array, Constant
from tf_blocksparse.layouts._tiling import INT8_LIMIT

_FEWEST_ROWS = 2048  # of an embedding that is worth quantising
_MOST_TABLE_ERROR = 0.05  # relative, in any column of an embedding
# A value this many times its neighbours stands for something else, such as "masked".
_FILL_VALUE = 1000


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
        return "some of its values are far larger than the rest of their rows"
    if _worst_column_error(sample) > _MOST_TABLE_ERROR:
        return "some of its columns vary little beside a row's largest value"
    return None


def _has_fill_value(values: Array) -> bool:
    """Whether the table's largest magnitude dwarfs the other values of the rows that have it."""
    peaks = np.maximum(values.max(1), -values.min(1)).astype(np.float64)
    sizes = abs(values[np.flatnonzero(peaks == peaks.max())[:_FEWEST_ROWS]].astype(np.float64))
    others = sizes[(sizes > 0) & (sizes < peaks.max())]
    return bool(others.size and peaks.max() > _FILL_VALUE * np.quantile(others, 0.25))


def _worst_column_error(rows: Array) -> float:
    """The largest error of any column, relative to its spread, or to its size if it is constant."""
    # With a scale of a 127th of each row's peak, rounding leaves this much noise.
    noise = 1 / INT8_LIMIT / np.sqrt(12)
    varying = rows - np.where(np.ptp(rows, 0) > 0, rows.mean(0), 0)
    columns = np.sqrt(np.mean((varying / abs(rows).max(1, keepdims=True)) ** 2, 0))
    return float(noise / columns[columns > 0].min())
