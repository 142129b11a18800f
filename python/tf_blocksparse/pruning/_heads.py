"""Orders each head's features by what they matter, so that heads can become smaller.

A head sees only the product of its queries and keys, and of its values and output weights. So
either pair may change its basis, and the leading features of the best one are a low-rank fit.
"""

from __future__ import annotations

import dataclasses
from typing import NamedTuple

import numpy as np

from tf_blocksparse.graph.ir.graph import Node
from tf_blocksparse.graph.rules.heads import attention_read_by, projection
from tf_blocksparse.pruning._least_squares import Array, eliminate, ridge
from tf_blocksparse.pruning._matrices import Matrix
from tf_blocksparse.pruning._network import Network
from tf_blocksparse.pruning._statistics import Statistics

# Errors in the scores cost about so many times their estimate, beside those in the values.
_SCORE_COST = 3


class Size(NamedTuple):
    """All heads of a layer keep as many features, so that its products stay dense."""

    weights: float
    gain: float
    heads: Array
    key_size: int
    value_size: int


@dataclasses.dataclass
class Heads:
    """In grouped-query attention, the heads that share their keys and values count as one."""

    count: int
    value: Matrix
    output: Matrix
    scores: list[Matrix]  # those of queries and keys; none if positions rotate them, for example

    @property
    def producers(self) -> list[Matrix]:
        return [*self.scores, self.value]

    @property
    def value_size(self) -> int:
        return self.value.shape[-1] // self.count

    def sizes(self, statistics: dict[Matrix, Statistics], side: int, others: float) -> list[Size]:
        """Changes the bases, and gives the best way to keep each number of weights, from 0 up.

        `others` is the number of weights that make the queries and keys.
        """
        by_head = self.output.weights().reshape(
            self.count, -1, self.value_size, self.output.shape[1]
        )
        used = np.asarray(by_head.any((1, 3)))
        used[0, 0] |= not used.any()
        heads, most = np.flatnonzero(used.any(1)), _runs_used(used, side)
        gains = self._value_gains(statistics, heads, side)[:, :most].cumsum(1)
        key_size, losses = 0, np.zeros((len(heads), 1))
        if self.scores:
            query = self.scores[0]
            is_used = query.weights().any(0) | (_bias(query) != 0)
            most = _runs_used(is_used.reshape(self.count, -1), side)
            costs = self._score_costs(statistics)[heads]
            key_size, kept = costs.shape[1], costs.cumsum(1)[:, side - 1 :: side][:, :most]
            losses = _SCORE_COST * (kept[:, -1:] - kept)
        per_value = (self.value.size + self.output.size) / used.size
        sizes = []
        for a, b in np.ndindex(losses.shape[1], gains.shape[1]):
            keys, values = (a + 1) * side if self.scores else 0, (b + 1) * side
            each = others / self.count * (keys / key_size if keys else 1) + values * per_value
            own = gains[:, b] - losses[:, a]
            order = np.argsort(-own, kind="stable")
            totals = enumerate(own[order].cumsum(), 1)
            sizes += [Size(n * each, gain, heads[order[:n]], keys, values) for n, gain in totals]
        best = [Size(0, 0, heads[:0], 0, 0)]
        for size in sorted(sizes, key=lambda size: (size.weights, -size.gain)):
            if len(best) == 1 or size.gain > best[-1].gain:
                best.append(size)
        return best

    def _value_gains(self, statistics: dict[Matrix, Statistics], heads: Array, side: int) -> Array:
        """Of each run of features in these heads, where the others make up for those that go."""
        own = statistics[self.output]
        weighed = own.weigh(self.output.weights()).reshape(
            -1, self.value_size, self.output.shape[1]
        )
        moments = _diagonal(own.gram, len(weighed)), weighed @ _t(weighed)
        basis, dual, _ = _bases(*(x.reshape(self.count, -1, *x.shape[1:]).sum(1) for x in moments))
        _change_outputs(self.value, statistics[self.value], basis, dual)
        basis, dual = (np.repeat(x, len(weighed) // self.count, 0) for x in (basis, dual))
        self.output.kernel.write(_times(self.output.weights().T, dual).T)
        # Weak features get too small a ridge of their own to cover the strong ones' rounding.
        own.gram[np.diag_indices_from(own.gram)] += ridge(own.gram)
        own.gram, own.mean = _times(_times(own.gram, basis).T, basis), _times(own.mean, basis)
        rows = np.arange(len(own.gram)).reshape(self.count, -1, self.value_size // side, side)
        runs = rows[heads].swapaxes(1, 2).reshape(len(heads) * self.value_size // side, -1)
        gains = np.zeros(len(runs))
        for run, cost in eliminate((own.gram, own.weigh(self.output.weights()), runs)):
            gains[run] = cost
        return gains.reshape(len(heads), -1)

    def _score_costs(self, statistics: dict[Matrix, Statistics]) -> Array:
        """Of removing each feature of the queries and keys."""
        query, key = self.scores
        own, weights = statistics[query], query.weights().astype(np.float64)
        mean = own.mean @ weights + _bias(query)
        moments = _diagonal(weights.T @ own.gram @ weights + np.outer(mean, mean), self.count)
        basis, dual, costs = _bases(moments, _diagonal(own.covariance(), self.count))
        _change_outputs(query, own, basis, dual)
        _change_outputs(key, statistics[key], dual, basis)
        return costs


def find_heads(network: Network, side: int) -> dict[Matrix, Heads]:
    """By the matrix that reads them, those that are several blocks wide."""

    def matrix_of(attention: Node, index: int) -> Matrix | None:
        """That of its queries (0), keys (1) or values (2), if it may change its basis."""
        size, found = attention.inputs[index].axes[3], projection(attention, index)
        matrix = network.matrix_of.get(found.product) if found else None
        if not (found and matrix and isinstance(size, int)) or len(matrix.nodes) > 1:
            return None
        is_plain = found.biases == (matrix.bias is not None) and not np.ndim(matrix.bias_scale)
        return matrix if is_plain and size > side and size % side == 0 else None

    heads = {}
    for output in network.matrices:
        attention = attention_read_by(output.nodes[0]) if len(output.nodes) == 1 else None
        if attention is None:
            continue
        count, key_count = (x.axes[2] for x in attention.inputs[:2])
        query, key, value = (matrix_of(attention, index) for index in range(3))
        if value and isinstance(key_count, int):
            scores = [query, key] if query and key and count == key_count else []
            heads[output] = Heads(key_count, value, output, scores)
    return heads


def _runs_used(used: Array, side: int) -> int:
    """An earlier pruning may have left the last ones empty."""
    return int(np.flatnonzero(used.any(0)).max(initial=0)) // side + 1


def _bias(matrix: Matrix) -> Array:
    return matrix.bias.read().ravel() if matrix.bias else np.zeros(matrix.shape[-1], np.float32)


def _t(blocks: Array) -> Array:
    return blocks.swapaxes(1, 2)


def _diagonal(matrix: Array, count: int) -> Array:
    size = len(matrix) // count
    return np.asarray(np.einsum("hihj->hij", matrix.reshape(count, size, count, size)), np.float64)


def _times(matrix: Array, blocks: Array) -> Array:
    """By the matrix with these on its diagonal."""
    parts = matrix.reshape(-1, *blocks.shape[:2]).swapaxes(0, 1)
    return np.asarray((parts @ blocks).swapaxes(0, 1).reshape(matrix.shape), matrix.dtype)


def _bases(moments: Array, gradients: Array) -> tuple[Array, Array, Array]:
    """For each head a basis in which both are diagonal, its dual, and each feature's cost."""
    floors = np.array([ridge(each).mean() for each in moments])
    root = np.linalg.cholesky(moments + floors[:, None, None] * np.eye(moments.shape[1]))
    costs, vectors = (each[..., ::-1] for each in np.linalg.eigh(_t(root) @ gradients @ root))
    basis, dual = np.linalg.solve(_t(root), vectors), root @ vectors
    # Both sides get weights of like size, as training and 16 bits need.
    balance = np.sqrt(np.linalg.norm(dual, axis=1) / np.linalg.norm(basis, axis=1))[:, None]
    return basis * balance, dual / balance, np.maximum(costs, 0)


def _change_outputs(matrix: Matrix, own: Statistics, basis: Array, dual: Array) -> None:
    matrix.kernel.write(_times(matrix.weights(), basis))
    matrix.offset = _times(_bias(matrix), basis) - _bias(matrix)
    own.set_covariance(_times(_times(own.covariance(), dual).T, dual))
