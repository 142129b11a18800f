"""How far a result is from the original's, and how much faster it comes.

Both `optimize(examples=...)` and the command use this comparison. Each output has an error, which
is a number for the report. It also has a fault if rounding cannot explain the difference.
"""

from __future__ import annotations

import dataclasses
import re
import statistics
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from tf_blocksparse.graph.ir.constants import Array

Outputs = Mapping[str, Array]  # of one batch, by name
# How far rounding may move an element of a deep model's output, relative to the output's size.
_ROUNDING = {tf.float32: 2e-3, tf.float16: 0.05, tf.bfloat16: 0.25}
# The share of an integer or text output that may differ, because rounding can flip a close choice.
_TIES = {tf.float32: 0.01, tf.float16: 0.05, tf.bfloat16: 0.2}
_NEARLY_ZERO = 5e-7  # what is left when numbers of about one cancel
NOT_FINITE = "has NaN or infinity where the original has a number"
# An element that is at least this large, and did not change, is taken to be a mask's fill value.
_MASKED = 1e4
# Before a result is refused, the original runs this many more times, to see whether the output is
# random. Two runs may make the same random choice by chance.
RUNS_BEFORE_REFUSING = 12
_TIMING_SECONDS, _MOST_ROUNDS = 2.0, 25


def is_float(array: Array) -> bool:
    return array.dtype.kind in "fV"  # NumPy takes bfloat16 for raw bytes


def as_rows(arrays: Sequence[Array]) -> Array:
    """All batches as one matrix, with a column for each feature if they have the same ones."""
    widths = {array.shape[-1] if array.ndim > 1 else 1 for array in arrays}
    width = widths.pop() if len(widths) == 1 else 1
    return np.concatenate([array.reshape(-1, width or 1) for array in arrays])


def relative_error(actual: Array, expected: Array) -> float:
    """The error of a matrix, relative to the spread of `expected` about each column's mean."""
    actual, expected = actual.astype(np.float64), expected.astype(np.float64)
    if not (error := np.linalg.norm(actual - expected)):
        return 0.0
    size = np.linalg.norm(expected)
    # If the rows are all alike, as with one example, their elements share one mean. If those are
    # all alike too, the output has only its size to go by.
    spreads = (np.linalg.norm(expected - mean) for mean in (expected.mean(0), expected.mean()))
    return float(error / next((each for each in spreads if each > 1e-6 * size), size or 1e-300))


def without_masked(actual: Array, expected: Array) -> tuple[Array, Array]:
    """Two matrices, with each column's mean in the place of its masked and its infinite elements.

    A masked logit would swamp the spread of the others.
    """
    is_compared = np.isfinite(expected) & ~((actual == expected) & (abs(expected) >= _MASKED))
    means = np.where(is_compared, expected, 0).sum(0) / np.maximum(is_compared.sum(0), 1)
    return np.where(is_compared, actual, means), np.where(is_compared, expected, means)


@dataclasses.dataclass
class Difference:
    """How one output differs from the original's, over all batches."""

    name: str
    error: float  # for integers and text, the share of elements that differ
    is_float: bool
    fault: str | None  # what rounding cannot explain

    @classmethod
    def of(cls, name: str, new: list[Array], old: list[Array], dtype: tf.DType) -> Difference:
        if any((a.shape, a.dtype) != (b.shape, b.dtype) for a, b in zip(new, old, strict=True)):
            return cls(name, np.inf, is_float(old[0]), "has another shape")
        actual, expected = as_rows(new), as_rows(old)
        if is_float(expected):
            return cls._of_floats(name, actual, expected, dtype)
        differs = actual != expected
        share = float(np.mean(differs)) if expected.size else 0.0
        is_fault = share > _TIES[dtype] and not _may_encode_floats(expected[differs])
        return cls(name, share, False, f"differs in {share:.1%}" if is_fault else None)

    @classmethod
    def _of_floats(cls, name: str, actual: Array, expected: Array, dtype: tf.DType) -> Difference:
        actual, expected = actual.astype(np.float64), expected.astype(np.float64)
        if not np.isfinite(actual[np.isfinite(expected)]).all():
            return cls(name, np.inf, True, NOT_FINITE)
        actual, expected = without_masked(actual, expected)
        typical = np.sqrt(np.mean(expected**2)) if expected.size else 0
        excess = (
            abs(actual - expected) - _ROUNDING[dtype] * (abs(expected) + typical) - _NEARLY_ZERO
        )
        fault = None
        if (excess > 0).any():
            worst = np.unravel_index(excess.argmax(), excess.shape)
            fault = f"has {actual[worst]:.6g} where the original has {expected[worst]:.6g}"
        return cls(name, relative_error(actual, expected), True, fault)

    def __str__(self) -> str:
        if self.is_float:
            return f"{self.name}: error {self.error:.2g} of its spread"
        return f"{self.name}: {self.error:.1%} of its elements differ"


def report_line(name: str, difference: Difference | None) -> str:
    """The report's line for one output. `difference` is None if the output is random."""
    return f"  {difference}" if difference else f"  {name}: random, so not compared"


def _may_encode_floats(elements: Array) -> bool:
    """Whether these are strings that rounding can change.

    Rounding can change printed numbers, images and serialised tensors, but not labels.
    """
    return elements.dtype == object and all(re.search(rb"\d\.\d|[^ -~]", x) for x in elements)


def differences(
    new: Sequence[Outputs], old: Sequence[Outputs], dtype: tf.DType
) -> dict[str, Difference]:
    """The difference of each output. `dtype` is the least precise that the model computes in."""
    names = dict.fromkeys(name for batch in old for name in batch)

    def each(batches: Sequence[Outputs], name: str) -> list[Array]:
        return [batch[name] for batch in batches if name in batch]

    return {name: Difference.of(name, each(new, name), each(old, name), dtype) for name in names}


def steady_outputs(
    first: Sequence[Outputs], second: Sequence[Outputs], dtype: tf.DType
) -> set[str]:
    """The names of the outputs that two runs of the original agree on. The others are random."""
    return {name for name, each in differences(second, first, dtype).items() if not each.fault}


def speed_up(run_old: Callable[[], Any], run_new: Callable[[], Any]) -> float:
    """The median ratio of the times, in alternating rounds. Both must be warmed up already."""
    ratios: list[float] = []
    start = time.perf_counter()
    while len(ratios) < 3 or (
        len(ratios) < _MOST_ROUNDS and time.perf_counter() < start + _TIMING_SECONDS
    ):
        ratios.append(_seconds(run_old) / _seconds(run_new))
    return statistics.median(ratios)


def _seconds(run: Callable[[], Any]) -> float:
    start = time.perf_counter()
    run()
    return time.perf_counter() - start
