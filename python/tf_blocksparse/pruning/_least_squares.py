"""What removing weights costs once the others make up for it, and the weights that then fit best.

`H` is the inputs' Gram matrix with a ridge, and `P` its inverse. Removing the rows `S` of weights
`W` adds `W[S]ᵀ · P[S, S]⁻¹ · W[S]` to the squared error (Hassibi and Stork, 1993).
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]
_RIDGE = 0.01
# Rows are collected up to this number, so that the Gram matrix is not updated for every few.
_BUFFERED = 2048
_ONE_IN = 24  # Each round of `eliminate` removes one in so many of the groups that are left.


class Moments:
    """Weighted means and second moments of a layer's inputs `x`, and of any targets `y`.

    Each of `x` and `y` is called a side.
    """

    def __init__(self, is_centred: bool) -> None:
        self._is_centred = is_centred
        self._rows: list[tuple[Array, ...]] = []
        # These are near the means, and are subtracted first, or float32 would lose the spread.
        self._offsets: list[Any] = []
        self._sums: list[Any] = []
        self._products: list[Any] = []
        self.total = 0.0

    def add(self, weights: Array, *sides: Array) -> None:
        """Adds rows: a weight for each, and the rows of each side, with `x` first."""
        self._rows.append((weights, *sides))
        self.total += float(weights.sum())
        if sum(len(each[0]) for each in self._rows) >= _BUFFERED:
            self._flush()

    def _flush(self) -> None:
        weights, *sides = map(np.concatenate, zip(*self._rows, strict=True))
        if not self._offsets:
            self._offsets = [x.mean(0) if self._is_centred else np.zeros_like(x[0]) for x in sides]
            self._sums = [np.zeros_like(offset) for offset in self._offsets]
            self._products = [0.0] * len(sides)
        roots, self._rows = np.sqrt(weights, dtype=np.float32), []
        for index, side in enumerate(sides):
            side -= self._offsets[index]
            side *= roots[:, None]
            if self._is_centred:
                self._sums[index] += roots @ side
            self._products[index] += sides[0].T @ side

    def finish(self) -> tuple[list[Array], list[Array]]:
        """Returns two lists with an entry for each side: its means, and the mean of `xᵀ` times it.

        If the moments are centred, the products are taken about the means. Otherwise the means are
        zeros.
        """
        if self._rows:
            self._flush()
        shifts = [each / self.total for each in self._sums]
        for product, shift in zip(self._products, shifts, strict=True):
            product /= self.total
            product -= np.outer(shifts[0], shift)
        means, gram = [a + b for a, b in zip(self._offsets, shifts, strict=True)], self._products[0]
        # The variance of an input that never varies is only rounding, and may be negative.
        gram[np.diag_indices_from(gram)] += 1e-9 * np.square(means[0])
        return means, self._products


def ridge(gram: Array) -> Array:
    """What to add to the Gram matrix's diagonal, so that inputs that barely vary do no harm."""
    diagonal = np.maximum(gram.diagonal().astype(np.float64), 0)
    floor = max(np.median(diagonal), 1e-3 * diagonal.mean(), 1e-20)
    return np.asarray(_RIDGE * (diagonal + floor) / 2)


def _costs(inverse: Array, weights: Array, groups: Array) -> Array:
    """The squared error of removing each group of rows alone, for each column."""
    roots = np.linalg.cholesky(inverse[groups[:, :, None], groups[:, None]])
    return np.asarray(np.square(np.linalg.inv(roots) @ weights[groups]).sum(1))


class _Elimination:
    """The rows of one layer that are left, refitted after each removal."""

    def __init__(self, gram: Array, weights: Array, groups: Array) -> None:
        order, self._size = groups.ravel(), groups.shape[1]
        self._inverse = np.linalg.inv((gram + np.diag(ridge(gram)))[np.ix_(order, order)])
        self._weights = weights[order].astype(np.float64)

    def _places(self) -> Array:
        return np.arange(len(self._inverse)).reshape(-1, self._size)

    def costs(self) -> Array:
        """The squared error of removing each group alone."""
        return np.asarray(_costs(self._inverse, self._weights, self._places()).sum(1))

    def remove(self, going: Array, staying: Array) -> Array:
        """Removes groups, and returns the cost of each, given that those before it are gone."""
        gone, kept = (self._places()[each].ravel() for each in (going, staying))
        inverse = self._inverse
        whiten = np.linalg.inv(np.linalg.cholesky(inverse[np.ix_(gone, gone)]))
        lost, coupling = whiten @ self._weights[gone], whiten @ inverse[np.ix_(gone, kept)]
        self._weights = self._weights[kept] - coupling.T @ lost
        self._inverse = inverse.take(kept, 0).take(kept, 1)
        self._inverse -= coupling.T @ coupling
        return np.asarray(np.square(lost).reshape(len(going), -1).sum(1))


def eliminate(*layers: tuple[Array, Array, Array]) -> Iterator[tuple[int, float]]:
    """Removes groups of rows, the cheapest first, and yields each one's index and cost.

    A layer is its Gram matrix, its weights, and its rows for each group. If there are several
    layers, each group goes from all of them, and their costs add up.
    """
    each, left = [_Elimination(*layer) for layer in layers], np.arange(len(layers[0][2]))
    while len(left):
        ranked = np.argsort(sum(layer.costs() for layer in each), kind="stable")
        going, staying = np.split(ranked, [max(1, len(left) // _ONE_IN)])
        staying.sort()  # so that the copies read memory in order
        costs = np.sum([layer.remove(going, staying) for layer in each], 0)
        yield from zip(left[going], costs, strict=True)
        left = left[staying]


def non_increasing_rates(gains: Array, sizes: Array) -> Array:
    """Each step's gain for its size, evened out so that the rates never rise.

    A step that pays less than the next one is pooled with it, as in isotonic regression.
    """
    pools: list[Array] = []  # each with its gain, its size and its number of steps
    for gain, size in zip(gains, sizes, strict=True):
        pool = np.array([gain, size, 1])
        while pools and pools[-1][0] * pool[1] < pool[0] * pools[-1][1]:
            pool += pools.pop()
        pools.append(pool)
    return np.repeat([gain / size for gain, size, _ in pools], [int(pool[2]) for pool in pools])


class Regression:
    """Fits targets from some of the inputs, with a ridge that pulls towards the `prior` weights."""

    def __init__(self, gram: Array, cross: Array, prior: Array, strength: float = 1) -> None:
        penalty = strength * ridge(gram)
        self._gram, self._cross = gram + np.diag(penalty), cross + penalty[:, None] * prior
        self._inverse = np.linalg.inv(self._gram)
        self._weights = self._inverse @ self._cross

    def alone(self, groups: list[Array]) -> Array:
        """The error of removing each group of rows and no other, for each column."""
        costs = [_costs(self._inverse, self._weights, group[None]) for group in groups]
        return np.concatenate(costs)

    def in_turn(self, groups: list[Array], columns: Array) -> Array:
        """The error of removing each group, when those later in the list are gone already."""
        rows = np.concatenate(groups)
        root = np.linalg.cholesky(self._gram.take(rows, 0).take(rows, 1))
        gains = np.square(root.T @ self._weights[np.ix_(rows, columns)])
        return np.add.reduceat(gains, np.cumsum([0, *map(len, groups[:-1])]))

    def solve(self, kept: Array, columns: Array) -> Array:
        """The best weights for these columns in the `kept` rows, with zeros in the others.

        It solves for the kept rows or for the others, whichever are fewer.
        """
        gone = ~kept
        weights: Array = self._weights[:, columns]
        if kept.sum() <= gone.sum():
            cross = self._cross[np.ix_(kept, columns)]
            weights[kept] = np.linalg.solve(self._gram[np.ix_(kept, kept)], cross)
        else:
            rows = self._inverse[gone]
            weights -= rows.T @ np.linalg.solve(rows[:, gone], weights[gone])
        weights[gone] = 0
        return weights
