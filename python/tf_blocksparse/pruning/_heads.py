"""Orders each head's features by how much they matter, so that heads can become smaller.

A head depends only on the product of its queries and keys, and on that of its values and output
weights. So either pair may change its basis without changing the result. In the best basis, keeping
only the leading features is a low-rank fit.

`Heads.reorder` changes the weights to that basis and measures each feature. `Heads.options` then
lists the best ways to make the heads smaller.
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

# An estimated error in the scores does about this many times as much harm as an equal one in the
# values.
_SCORE_COST = 3


class HeadOption(NamedTuple):
    """One way to make an attention smaller.

    All heads that stay keep as many features, so that the layer's products stay dense.
    """

    weights: float  # how many stay
    gain: float  # how much less the squared error is than with no heads
    heads: Array  # those that stay
    key_size: int
    value_size: int


class Importance(NamedTuple):
    """What each head's features are worth.

    A group is `block_size` neighbouring features of a head. Column `n` of the gains and of the
    losses is for keeping the first `n + 1` groups.
    """

    heads: Array  # those still in use, which have a row each in the other two
    value_gains: Array
    score_losses: Array


@dataclasses.dataclass
class Heads:
    """The matrices of one attention. Heads that share their keys and values count as one."""

    count: int
    value: Matrix
    output: Matrix
    # Those of the queries and the keys. It is empty if their basis cannot change, as with rotary
    # positions.
    scores: list[Matrix]

    @property
    def producers(self) -> list[Matrix]:
        return [*self.scores, self.value]

    @property
    def value_size(self) -> int:
        return self.value.shape[-1] // self.count

    def reorder(self, statistics: dict[Matrix, Statistics], block_size: int) -> Importance:
        """Changes the weights and their statistics to the best bases, and measures the features."""
        shape = self.count, -1, self.value_size, self.output.shape[1]
        is_used = np.asarray(self.output.weights().reshape(shape).any((1, 3)))
        if not is_used.any():
            is_used[0, 0] = True
        heads, groups = np.flatnonzero(is_used.any(1)), _groups_used(is_used, block_size)
        self._change_value_basis(statistics)
        gains = self._value_gains(statistics[self.output], heads, block_size)[:, :groups].cumsum(1)
        if not self.scores:
            return Importance(heads, gains, np.zeros((len(heads), 1)))

        query = self.scores[0]
        is_used = query.weights().any(0) | (_bias(query) != 0)
        groups = _groups_used(is_used.reshape(self.count, -1), block_size)
        costs = self._change_score_basis(statistics)[heads]
        kept = costs.cumsum(1)[:, block_size - 1 :: block_size][:, :groups]
        return Importance(heads, gains, _SCORE_COST * (kept[:, -1:] - kept))

    def options(self, importance: Importance, block_size: int, others: float) -> list[HeadOption]:
        """The best way to keep each number of weights, from none up.

        `others` is the number of weights that make the queries and keys.
        """
        heads, gains, losses = importance
        per_value = (self.value.size + self.output.size) / (self.count * self.value_size)
        options = []
        for key_index, value_index in np.ndindex(losses.shape[1], gains.shape[1]):
            key_size, key_share = 0, 1.0
            if self.scores:
                key_size = (key_index + 1) * block_size
                key_share = key_size / (self.scores[0].shape[-1] // self.count)
            value_size = (value_index + 1) * block_size
            per_head = others / self.count * key_share + value_size * per_value
            net_gains = gains[:, value_index] - losses[:, key_index]
            best_first = np.argsort(-net_gains, kind="stable")
            for count, gain in enumerate(net_gains[best_first].cumsum(), 1):
                kept = heads[best_first[:count]]
                options.append(HeadOption(count * per_head, gain, kept, key_size, value_size))
        # An option is worth having only if it gains more than every smaller one.
        best = [HeadOption(0, 0, heads[:0], 0, 0)]
        for option in sorted(options, key=lambda option: (option.weights, -option.gain)):
            if len(best) == 1 or option.gain > best[-1].gain:
                best.append(option)
        return best

    def _change_value_basis(self, statistics: dict[Matrix, Statistics]) -> None:
        """Changes the basis of the values, and that of the output matrix's inputs to match."""
        own = statistics[self.output]
        weighed = own.weigh(self.output.weights())
        weighed = weighed.reshape(-1, self.value_size, self.output.shape[1])
        query_heads = len(weighed)

        def summed_by_head(blocks: Array) -> Array:
            """Sums the blocks of the query heads that share their values."""
            return np.asarray(blocks.reshape(self.count, -1, *blocks.shape[1:]).sum(1))

        moments = summed_by_head(_diagonal_blocks(own.gram, query_heads))
        basis, dual, _ = _bases(moments, summed_by_head(weighed @ _transposed(weighed)))
        _change_outputs(self.value, statistics[self.value], basis, dual)
        basis, dual = (np.repeat(x, query_heads // self.count, 0) for x in (basis, dual))
        self.output.kernel.write(_times_blocks(self.output.weights().T, dual).T)
        # The ridge is added in the old basis. In the new one, a weak feature's own ridge would be
        # too small to cover the rounding of the strong ones.
        own.gram[np.diag_indices_from(own.gram)] += ridge(own.gram)
        own.gram = _times_blocks(_times_blocks(own.gram, basis).T, basis)
        own.mean = _times_blocks(own.mean, basis)

    def _value_gains(self, own: Statistics, heads: Array, block_size: int) -> Array:
        """What each group of these heads' values is worth, if the rest make up for its loss."""
        per_head = self.value_size // block_size
        rows = np.arange(len(own.gram)).reshape(self.count, -1, per_head, block_size)
        groups = rows[heads].swapaxes(1, 2).reshape(len(heads) * per_head, -1)
        gains = np.zeros(len(groups))
        for group, cost in eliminate((own.gram, own.weigh(self.output.weights()), groups)):
            gains[group] = cost
        return gains.reshape(len(heads), -1)

    def _change_score_basis(self, statistics: dict[Matrix, Statistics]) -> Array:
        """Changes the basis of the queries and keys. Returns the cost of removing each feature."""
        query, key = self.scores
        own, weights = statistics[query], query.weights().astype(np.float64)
        mean = own.mean @ weights + _bias(query)
        moments = _diagonal_blocks(
            weights.T @ own.gram @ weights + np.outer(mean, mean), self.count
        )
        basis, dual, costs = _bases(moments, _diagonal_blocks(own.covariance(), self.count))
        _change_outputs(query, own, basis, dual)
        _change_outputs(key, statistics[key], dual, basis)
        return costs


def find_heads(network: Network, block_size: int) -> dict[Matrix, Heads]:
    """The attentions whose heads are several blocks wide, by the matrix that reads them."""

    def matrix_of(attention: Node, index: int) -> Matrix | None:
        """The matrix of its queries (0), keys (1) or values (2), if that may change its basis."""
        size, found = attention.inputs[index].axes[3], projection(attention, index)
        matrix = network.matrix_of.get(found.product) if found else None
        if not (found and matrix and isinstance(size, int)) or len(matrix.nodes) > 1:
            return None
        known_biases = 0 if matrix.bias is None else 1
        is_plain = found.biases == known_biases and not np.ndim(matrix.bias_scale)
        return matrix if is_plain and size > block_size and size % block_size == 0 else None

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


def _groups_used(used: Array, block_size: int) -> int:
    """How many groups of features are in use. An earlier pruning may have emptied the last."""
    return int(np.flatnonzero(used.any(0)).max(initial=0)) // block_size + 1


def _bias(matrix: Matrix) -> Array:
    return matrix.bias.read().ravel() if matrix.bias else np.zeros(matrix.shape[-1], np.float32)


def _transposed(blocks: Array) -> Array:
    return blocks.swapaxes(1, 2)


def _diagonal_blocks(matrix: Array, count: int) -> Array:
    """The `count` square blocks on the matrix's diagonal."""
    size = len(matrix) // count
    return np.asarray(np.einsum("hihj->hij", matrix.reshape(count, size, count, size)), np.float64)


def _times_blocks(matrix: Array, blocks: Array) -> Array:
    """Multiplies by the matrix that has these blocks on its diagonal."""
    parts = matrix.reshape(-1, *blocks.shape[:2]).swapaxes(0, 1)
    return np.asarray((parts @ blocks).swapaxes(0, 1).reshape(matrix.shape), matrix.dtype)


def _bases(moments: Array, gradients: Array) -> tuple[Array, Array, Array]:
    """For each head: a basis, its dual, and the cost of removing each feature in that basis.

    The basis makes the head's `moments` diagonal, and the dual does so for its `gradients`. The
    features are in the order of their costs, the highest first.
    """
    floors = np.array([ridge(each).mean() for each in moments])
    root = np.linalg.cholesky(moments + floors[:, None, None] * np.eye(moments.shape[1]))
    costs, vectors = (
        each[..., ::-1] for each in np.linalg.eigh(_transposed(root) @ gradients @ root)
    )
    basis, dual = np.linalg.solve(_transposed(root), vectors), root @ vectors
    # Each feature is rescaled so that the basis and its dual have a like size. Otherwise the
    # weights would be uneven, which harms further training and 16-bit floats.
    balance = np.sqrt(np.linalg.norm(dual, axis=1) / np.linalg.norm(basis, axis=1))[:, None]
    return basis * balance, dual / balance, np.maximum(costs, 0)


def _change_outputs(matrix: Matrix, own: Statistics, basis: Array, dual: Array) -> None:
    """Changes the basis of a matrix's outputs, in its weights, its bias and its statistics."""
    matrix.kernel.write(_times_blocks(matrix.weights(), basis))
    matrix.offset = _times_blocks(_bias(matrix), basis) - _bias(matrix)
    own.set_covariance(_times_blocks(_times_blocks(own.covariance(), dual).T, dual))
