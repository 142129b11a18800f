"""Measures how each matrix's inputs vary, and how sensitive the model's outputs are to its errors.

The first is the inputs' Gram matrix. The second comes from sending a random gradient back from the
outputs, which needs no labels.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import tensorflow as tf

from tf_blocksparse.graph.ir.graph import Node
from tf_blocksparse.pruning._least_squares import Array, Moments
from tf_blocksparse.pruning._matrices import Matrix
from tf_blocksparse.pruning._network import Network, as_rows, inputs_as_rows
from tf_blocksparse.pruning._subjects import Arrays

_MOST_ROWS = 1 << 15  # that a matrix is fitted on
_LEAST_WEIGHT = 0.1  # of a row in the fit, relative to the mean weight
_SHRINKAGE = 0.2  # of the gradients' correlations, which a few hundred examples overstate


@dataclasses.dataclass
class Statistics:
    """What was measured for one matrix. `gram` has the second moments of its inputs."""

    gram: Array
    mean: Array  # of the inputs; zeros for a matrix with no bias, whose `gram` is not centred
    importance: Array  # the summed squared gradient of each output
    # The correlations between those gradients. They are kept only if they are no larger than the
    # matrix, or if it makes queries, keys or values.
    correlation: Array | None
    samples: list[tuple[Array, Array]]  # for each batch, the rows that count and their weights

    def covariance(self) -> Array:
        """The covariance of the outputs' gradients."""
        spread = np.sqrt(self.importance)
        return np.asarray(self.correlation * spread * spread[:, None])

    def set_covariance(self, covariance: Array) -> None:
        self.importance = np.maximum(covariance.diagonal(), 0)
        self.correlation = _correlation(covariance)

    def weigh(self, weights: Array) -> Array:
        """Scales weights so that a plain squared error in their results estimates the model's."""
        weights = weights * np.sqrt(self.importance)
        if self.correlation is None:
            return weights
        shrunk = (1 - _SHRINKAGE) * self.correlation + _SHRINKAGE * np.eye(weights.shape[1])
        return np.asarray(weights @ np.linalg.cholesky(shrunk))


def _correlation(covariance: Array) -> Array:
    spread = np.sqrt(abs(covariance.diagonal().astype(np.float64))) + 1e-15
    return np.asarray(covariance / spread / spread[:, None], np.float32)


class _Sums:
    """Collects one matrix's statistics, a batch at a time."""

    def __init__(self, matrix: Matrix, most_rows: int, makes_heads: bool) -> None:
        self._correlates = makes_heads or matrix.shape[-1] ** 2 <= matrix.size
        self._matrix, self._most_rows, self._rng = matrix, most_rows, np.random.default_rng(0)
        self.inputs = Moments(is_centred=matrix.bias is not None)
        self._gradients = Moments(is_centred=False)
        self._importance = np.zeros(matrix.shape[-1])
        self._samples: list[tuple[Array, Array]] = []

    def add(self, node: Node, x: tf.Tensor, gradient: Array) -> None:
        squares = np.square(gradient)
        self._importance += squares.sum(0)
        norms = np.sqrt(squares.sum(1))
        rows = np.flatnonzero(norms)  # No gradient reaches padding, so that is left out.
        if len(rows) > self._most_rows:
            rows = np.sort(self._rng.choice(rows, self._most_rows, replace=False))
        weights, inputs = norms[rows], inputs_as_rows(self._matrix, node, x, rows)
        if not (np.isfinite(weights).all() and (abs(inputs) < 1e15).all()):
            raise ValueError(f"prune: on this data, '{self._matrix.name}' meets NaN or infinity")
        if len(rows):
            weights = weights / weights.mean() + _LEAST_WEIGHT
            self.inputs.add(weights, inputs)
            if self._correlates:
                self._gradients.add(np.ones(len(rows)), gradient[rows])
        self._samples.append((rows, weights))

    def finish(self) -> Statistics:
        correlation = None
        if self._correlates:
            _, (covariance,) = self._gradients.finish()
            correlation = _correlation(covariance)
        (mean,), (gram,) = self.inputs.finish()
        return Statistics(gram, mean, self._importance, correlation, self._samples)


def kernels_of(network: Network) -> list[tf.Tensor]:
    return [tf.constant(matrix.kernel.read()) for matrix in network.matrices]


def _defined_rows(gradient: tf.Tensor) -> Array:
    """The gradient as rows, with zeros for a few that are not finite.

    The distance between two equal vectors has no gradient, for example. Many such rows are a fault.
    """
    rows = as_rows(gradient)
    is_undefined = ~np.isfinite(rows.sum(1, keepdims=True))
    is_rare = 0 < is_undefined.sum() <= len(rows) / 4
    return np.where(is_undefined, np.float32(0), rows) if is_rare else np.asarray(rows)


def _evened(gradients: list[Array], row_examples: list[Any], count: int) -> Iterator[Array]:
    """Divides each example's gradients by the square root of their norm.

    Otherwise the few examples that are near a decision would outweigh all the others.
    """
    owners = [_owners(len(g), own, count) for g, own in zip(gradients, row_examples, strict=True)]
    squares = np.full(count, 1e-30)
    for g, own in zip(gradients, owners, strict=True):
        if own is not None:
            squares += np.bincount(own, np.einsum("ij,ij->i", g, g), count)
    scales = (squares**-0.25).astype(np.float32)[:, None]
    for g, own in zip(gradients, owners, strict=True):
        yield g if own is None else g * scales[own]


def _owners(rows: int, examples: Any, count: int) -> Array | None:
    """The example that each row belongs to, or None if the examples share the rows."""
    examples = np.arange(count) if examples is None else np.asarray(examples)
    if rows % max(len(examples), 1) or examples.max(initial=0) >= count:
        return None
    return np.repeat(examples, rows // max(len(examples), 1))


def gather(
    network: Network, batches: list[Arrays], heads: set[Matrix], progress: Callable[[float], None]
) -> dict[Matrix, Statistics]:
    """The statistics of each matrix that a gradient reaches.

    `heads` are the matrices that make queries, keys or values, which need their gradients'
    correlations.
    """
    most_rows = max(1, _MOST_ROWS // len(batches))
    sums = {matrix: _Sums(matrix, most_rows, matrix in heads) for matrix in network.matrices}
    kernels = kernels_of(network)
    for index, batch in enumerate(batches):
        xs, tensors, row_examples = network.gradients(batch, kernels, index)
        gradients = _evened(list(map(_defined_rows, tensors)), row_examples, len(batch[0]))
        for node, x, gradient in zip(network.matrix_of, xs, gradients, strict=True):
            sums[network.matrix_of[node]].add(node, x, gradient)
        progress((index + 1) / len(batches))
    return {matrix: each.finish() for matrix, each in sums.items() if each.inputs.total}
