"""Arranges the operands of an attention that has rows for only some tokens.

Such operands are `[1, rows, heads, size]`, and attention can take them in two ways:

- Side by side, as one long sequence in which each example is a segment. That copies nothing. It
  keeps the order of the tokens but not their distances, so it suits only some masks.
- Padded again to `[batch, length, heads, size]`, which always works.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import tensorflow as tf

from tf_blocksparse.graph.ir.masking import row_numbers
from tf_blocksparse.graph.ir.operations import CAUSAL, EVERYWHERE, Attention, Operands


class Arranged(NamedTuple):
    """The operands after they are arranged, and the way back to the queries' rows."""

    operands: Operands  # as plain attention takes them
    key_mask: Any = None
    segment_ids: Any = None
    query_index: Any = None  # of the rows to take from a padded result

    def result(self, y: tf.Tensor) -> tf.Tensor:
        """Takes attention's output back to the rows of the queries."""
        if self.query_index is None:
            return y
        # Not by gather_nd, whose gradient XLA cannot compile for a length that depends on the data.
        places = self.query_index[:, 0] * tf.shape(y)[1] + self.query_index[:, 1]
        return tf.expand_dims(tf.gather(tf.reshape(y, [-1, *y.shape[2:]]), places), 0)

    def by_row(self, x: tf.Tensor, keeps_order: bool = True) -> tf.Tensor:
        """Takes `[batch, heads, queries, any]` to the result's rows, and to its order of axes.

        A caller who reduces over the axes anyway may save a transpose with `keeps_order=False`.
        """
        if self.query_index is None and not keeps_order:
            return x
        x = tf.transpose(x, [0, 2, 1, 3])
        if self.query_index is None:
            return x
        return self.result(_spread(x, tf.shape(self.operands.query)[:2]))


def is_by_query(term: tf.Tensor) -> bool:
    """Whether a mask or a bias varies with the query, and not with the key."""
    return bool(term.shape[3] == 1 and term.shape[2] != 1)


def for_kernel(attention: Attention, operands: Operands) -> Arranged:
    """Side by side if the masks and the biases allow it, and otherwise padded."""
    query_rows, key_rows = operands.query_rows, operands.key_rows
    has_same_rows = query_rows and key_rows and query_rows[1] is key_rows[1]
    needs_only_order = operands.offset is None and all(
        step.positions in (EVERYWHERE, CAUSAL) for step in attention.steps
    )
    has_no_term_for_pairs = all(
        term.shape[2] == 1 or (step.hides and is_by_query(term))
        for step, terms in zip(attention.steps, operands.terms, strict=True)
        for term in terms
    )
    if has_same_rows and needs_only_order and has_no_term_for_pairs:
        return _side_by_side(operands)
    return padded(operands)


def _side_by_side(operands: Operands) -> Arranged:
    """Makes the examples the segments of one long sequence."""
    marks, index = operands.key_rows
    shape = tf.shape(marks)

    def at_rows(term: tf.Tensor) -> tf.Tensor:
        order = [0, 2, 1, 3] if is_by_query(term) else [0, 3, 1, 2]
        if term.shape[1] == 1:  # the usual case, in fewer ops
            taken = tf.gather_nd(tf.broadcast_to(tf.squeeze(term, order[2:]), shape), index)
            return tf.reshape(taken, [-1 if axis == order[1] else 1 for axis in range(4)])
        taken = tf.gather_nd(_spread(tf.transpose(term, order), shape), index)
        return tf.transpose(tf.expand_dims(taken, 0), [order.index(axis) for axis in range(4)])

    terms = tuple(tuple(map(at_rows, of_step)) for of_step in operands.terms)
    segment_ids = tf.expand_dims(tf.cast(index[:, 0], tf.int64), 0)
    # Under XLA the rows are padded, and so is this mask, with False.
    return Arranged(operands._replace(terms=terms), tf.ones_like(segment_ids, tf.bool), segment_ids)


def _spread(x: tf.Tensor, shape: tf.Tensor) -> tf.Tensor:
    """Broadcasts the first two axes of `x` to `shape`."""
    spread = tf.broadcast_to(x, tf.concat([shape, tf.shape(x)[2:]], 0))
    spread.set_shape([None, None, *x.shape[2:]])
    return spread


def padded(operands: Operands, zeroes_gaps: bool = False) -> Arranged:
    """Puts each row at its position again, up to the last position at which any example has a row.

    A gap gets a copy of another row, to which attention gives no weight. Stock ops would still
    spread a NaN from that row, so they ask for zeros in the gaps of the keys and the values.
    """
    query, key, value, terms = operands[:4]
    key_mask = index = None
    if operands.query_rows:
        index = operands.query_rows[1]
        kept, places = _places(*operands.query_rows)
        query, terms = tf.gather(_rows(query), places), _cut(terms, 2, kept)
    if operands.key_rows:
        key_mask, places = _places(*operands.key_rows)
        key, value, terms = _rows(key), _rows(value), _cut(terms, 3, key_mask)
        if zeroes_gaps:
            key, value = (tf.pad(x, [[1, 0], [0, 0], [0, 0]]) for x in (key, value))
            places = tf.where(key_mask, places + 1, 0)
        key, value = tf.gather(key, places), tf.gather(value, places)
    elif operands.query_rows:
        # Under XLA, the op accepts a length that depends on the data only if it has a key mask.
        key_mask = tf.ones(tf.shape(key)[:2], tf.bool)
    return Arranged(Operands(query, key, value, terms, operands.offset), key_mask, None, index)


def _rows(x: tf.Tensor) -> tf.Tensor:
    return tf.squeeze(x, 0)


def _places(marks: tf.Tensor, index: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
    """The marks and each token's row, both cut after the last position that has a row."""
    # The length is a tensor's size, since XLA compiles again for each value that ends a slice.
    is_before_last = tf.range(tf.shape(marks)[1]) <= tf.reduce_max(index[:, 1])
    length = tf.shape(tf.where(is_before_last))[0]
    return marks[:, :length], row_numbers(marks)[:, :length]


def _cut(terms: Any, axis: int, marks: tf.Tensor) -> Any:
    """Cuts an axis of each term to the length of the marks."""
    index = (*[slice(None)] * axis, slice(tf.shape(marks)[1]))
    return tf.nest.map_structure(lambda x: x if x.shape[axis] == 1 else x[index], terms)
