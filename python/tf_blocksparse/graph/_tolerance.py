"""Finds the fewest weights that must stay float for the outputs to be within a tolerance."""

from __future__ import annotations

import bisect
from collections.abc import Callable
from typing import Protocol, TypeVar

import numpy as np

from tf_blocksparse.graph._context import Int8Choices
from tf_blocksparse.graph.ir.constants import Array
from tf_blocksparse.graph.lowering.switches import SWITCHES


class Attempt(Protocol):
    """A rewritten model with examples to run it on."""

    def worst_error(self) -> float: ...

    def set_switches(self, values: Array) -> None: ...


_Attempt = TypeVar("_Attempt", bound=Attempt)


def within_tolerance(build: Callable[[Int8Choices], _Attempt], tolerance: float) -> _Attempt:
    """Builds the model with as much int8 as the tolerance allows.

    1. Try int8 everywhere, which is often good enough.
    2. Build a trial with a switch for each layer, and measure the error of each layer alone.
    3. Find by bisection how many of the worst layers must stay float, and build that model.

    The attempt that is returned is the last one built. If none is within the tolerance, it has no
    int8.
    """
    attempt = build(choices := Int8Choices())
    if not choices.candidates or attempt.worst_error() <= tolerance:
        return attempt
    trial = build(choices := Int8Choices(is_trial=True))
    keys = list(choices.candidates)

    def error_with(in_int8: list[int]) -> float:
        switches = np.zeros(SWITCHES.shape, np.int32)
        switches[in_int8] = 1
        trial.set_switches(switches)
        return trial.worst_error()

    harms = [error_with([index]) for index in range(len(keys))]
    worst_first = sorted(range(len(keys)), key=lambda index: -harms[index])

    def is_enough(float_count: int) -> bool:
        return error_with(worst_first[float_count:]) <= tolerance

    count = bisect.bisect_left(range(len(keys)), True, lo=1, key=is_enough)
    while True:  # Merged products round a little differently from the trial's.
        attempt = build(Int8Choices(frozenset(keys[index] for index in worst_first[:count])))
        if count >= len(keys) or attempt.worst_error() <= tolerance:
            return attempt
        count += max(1, count // 4)
