"""Random numbers that depend on the seed alone.

NumPy may change what its generators draw in any release, and a seed must name one layout for
good, so this is SplitMix64 in plain integer arithmetic.
"""

from __future__ import annotations

import math
from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray

from tf_blocksparse.layouts._geometry import integer


def _mix(words: NDArray[np.uint64]) -> NDArray[np.uint64]:
    words = (words ^ (words >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    words = (words ^ (words >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return words ^ (words >> np.uint64(31))


class Stream:
    """A sequence of 64-bit words. None repeats, so sorting by them has no ties."""

    def __init__(self, seed: int) -> None:
        self._origin = _mix(np.array([integer("seed", seed, -math.inf) % 2**64], np.uint64))
        self._used = 0

    def words(self, count: int) -> NDArray[np.uint64]:
        steps = np.arange(self._used + 1, self._used + count + 1, dtype=np.uint64)
        self._used += count
        return _mix(self._origin + steps * np.uint64(0x9E3779B97F4A7C15))

    def below(self, limit: int, count: int) -> NDArray[np.int64]:
        return (self.words(count) % np.uint64(limit)).astype(np.int64)

    def chances(self, probability: float, count: int) -> NDArray[np.bool_]:
        return self.below(2**53, count) < int(probability * 2**53)

    def permutation(self, count: int) -> NDArray[np.int64]:
        return np.argsort(self.words(count)).astype(np.int64)

    def __iter__(self) -> Iterator[int]:
        while True:
            yield from self.words(4096).tolist()
