"""What is to be kept of a matrix."""

from __future__ import annotations

import numpy as np

from tf_blocksparse.pruning._least_squares import Array, Regression
from tf_blocksparse.pruning._matrices import Matrix


class Plan:
    """The choices for one matrix. Its lists have an entry for the inputs (0) and the outputs (1).

    Narrowing marks features as dead in `live`, and may reorder them so that the live ones come
    first. In those `orders`, each `block_size` neighbours are a group. A block is a group of inputs
    by a group of outputs, and `kept` says which blocks stay.
    """

    def __init__(self, matrix: Matrix, block_size: int) -> None:
        self.matrix, self.block_size = matrix, block_size
        self.orders = [np.arange(size) for size in matrix.shape[-2:]]
        self.live = [np.ones(size, bool) for size in matrix.shape[-2:]]
        self.silenced = np.zeros(matrix.shape[-1], bool)  # dead outputs that lose their bias too
        self.kept: Array = np.empty((0, 0), bool)  # by live group of inputs, then of outputs

    @property
    def is_gone(self) -> bool:
        return not all(live.any() for live in self.live)

    def groups(self, axis: int) -> list[Array]:
        """The groups of inputs (0) or of outputs (1) that have a live feature."""
        order = self.orders[axis]
        groups = np.split(order, range(self.block_size, len(order), self.block_size))
        return [group for group in groups if self.live[axis][group].any()]

    def rows(self) -> tuple[Array, list[Array]]:
        """The matrix's rows for the live groups of inputs, and each group's indices among those."""
        groups = [self.matrix.rows(group) for group in self.groups(0)]
        rows = np.concatenate(groups)
        ends = np.cumsum([len(group) for group in groups])
        return rows, np.split(np.arange(len(rows)), ends[:-1])

    def regression(self, gram: Array) -> Regression:
        """The regression onto the matrix's own results. `gram` is that of all its inputs."""
        (rows, _), weights = self.rows(), self.matrix.weights()
        return Regression(gram[np.ix_(rows, rows)], gram[rows] @ weights, weights[rows])
