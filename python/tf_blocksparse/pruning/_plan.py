"""What is to be kept of a matrix."""

from __future__ import annotations

import numpy as np

from tf_blocksparse.pruning._least_squares import Array, Regression
from tf_blocksparse.pruning._matrices import Matrix


class Plan:
    """Blocks are runs of its inputs and outputs in their new orders."""

    def __init__(self, matrix: Matrix, side: int) -> None:
        self.matrix, self.side = matrix, side
        self.orders = [np.arange(size) for size in matrix.shape[-2:]]
        self.live = [np.ones(size, bool) for size in matrix.shape[-2:]]
        self.silenced = np.zeros(matrix.shape[-1], bool)  # dead outputs that lose their bias too
        self.kept: Array = np.empty((0, 0), bool)  # by live run of inputs and of outputs

    @property
    def is_gone(self) -> bool:
        return not all(live.any() for live in self.live)

    def runs(self, axis: int) -> list[Array]:
        """Those with a live input (0) or output (1)."""
        order = self.orders[axis]
        runs = np.split(order, range(self.side, len(order), self.side))
        return [run for run in runs if self.live[axis][run].any()]

    def rows(self) -> tuple[Array, list[Array]]:
        """The matrix's live rows, and the places of each run among them."""
        runs = [self.matrix.rows(run) for run in self.runs(0)]
        rows = np.concatenate(runs)
        return rows, np.split(np.arange(len(rows)), np.cumsum([len(run) for run in runs])[:-1])

    def regression(self, gram: Array) -> Regression:
        """Of its own results, from the Gram matrix of all its inputs."""
        (rows, _), weights = self.rows(), self.matrix.weights()
        return Regression(gram[np.ix_(rows, rows)], gram[rows] @ weights, weights[rows])
