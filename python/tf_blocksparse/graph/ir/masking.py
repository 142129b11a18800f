"""TensorFlow functions on attention's masks, which both the rules for rows and lowering use."""

from __future__ import annotations

import functools
import operator
from typing import Any

import tensorflow as tf

from tf_blocksparse.graph.ir.operations import EVERYWHERE, Positions

MARGIN = 40  # a key whose score is this far under the best has no weight in float32
LARGE = 256  # beyond this size, a score's rounding depends on how its biases were added


def all_of(conditions: list[Any]) -> Any:
    return functools.reduce(operator.and_, conditions)


def kept_at(positions: Positions, queries: Any, keys: Any, offset: Any = None) -> list[tf.Tensor]:
    """Boolean masks with four axes, which keep a pair if all of them do.

    `queries` and `keys` are the two lengths, and `offset` is the position of the first query.
    """
    if positions == EVERYWHERE:
        return []
    i = tf.reshape(tf.range(queries), [1, 1, -1, 1])
    j = tf.reshape(tf.range(keys), [1, 1, 1, -1])
    if offset is not None:
        i += tf.reshape(offset, [-1, 1, 1, 1])
    kept = []
    if positions.chunk is not None:
        kept.append(tf.equal(i // positions.chunk, j // positions.chunk))
    if positions.left is not None:
        kept.append(j >= i - positions.left)
    if positions.right is not None:
        kept.append(j <= i + positions.right)
    return kept


def row_numbers(marks: tf.Tensor) -> tf.Tensor:
    """For each marked token, the number of its row among the marked ones.

    An unmarked token gets the number of a marked one's row, so that it can be used as an index too.
    """
    counts = tf.cumsum(tf.reshape(tf.cast(marks, tf.int32), [-1]))
    return tf.reshape(tf.maximum(counts - 1, 0), tf.shape(marks))
