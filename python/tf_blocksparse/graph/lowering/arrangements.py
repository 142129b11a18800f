"""How attention meets operands that have only some rows: side by side, or padded again."""

from __future__ import annotations

from typing import Any, NamedTuple

import tensorflow as tf

from tf_blocksparse.graph.ir.operations import CAUSAL, EVERYWHERE, Attention, Operands


class Arranged(NamedTuple):
    operands: Operands  # as plain attention takes them
    key_mask: Any = None
    segment_ids: Any = None
    query_index: Any = None  # of the rows to take from a padded result

    def result(self, y: tf.Tensor) -> tf.Tensor:
        if self.query_index is None:
            return y
        # Not by gather_nd, whose gradient XLA cannot compile for a length that depends on the data.
        places = self.query_index[:, 0] * tf.shape(y)[1] + self.query_index[:, 1]
        return tf.expand_dims(tf.gather(tf.reshape(y, [-1, *y.shape[2:]]), places), 0)

    def by_row(self, x: tf.Tensor, keeps_order: bool = True) -> tf.Tensor:
        """From `[batch, heads, queries, any]` to the result's rows, and to its order of axes."""
        if self.query_index is None and not keeps_order:
            return x
        x = tf.transpose(x, [0, 2, 1, 3])
        if self.query_index is None:
            return x
        return self.result(_spread(x, tf.shape(self.operands.query)[:2]))


def is_by_query(term: tf.Tensor) -> bool:
    return bool(term.shape[3] == 1 and term.shape[2] != 1)


def for_kernel(attention: Attention, operands: Operands) -> Arranged:
    """Side by side copies nothing, but keeps only the order of positions, not their distances."""
    rows = operands.query_rows, operands.key_rows
    is_self = all(rows) and rows[0][1] is rows[1][1]
    is_by_order = operands.offset is None and all(
        step.positions in (EVERYWHERE, CAUSAL) for step in attention.steps
    )
    pairs = zip(attention.steps, operands.terms, strict=True)
    is_by_row = all(
        term.shape[2] == 1 or (step.hides and is_by_query(term))
        for step, terms in pairs
        for term in terms
    )
    return _side_by_side(operands) if is_self and is_by_order and is_by_row else padded(operands)


def _side_by_side(operands: Operands) -> Arranged:
    """The examples are the segments of one long sequence."""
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
    """Its first two axes, to these sizes."""
    spread = tf.broadcast_to(x, tf.concat([shape, tf.shape(x)[2:]], 0))
    spread.set_shape([None, None, *x.shape[2:]])
    return spread


def padded(operands: Operands, zeroes_gaps: bool = False) -> Arranged:
    """Each row is at its position again, up to the last position that any example has a row at.

    A gap gets a copy of another row, which has no weight. Stock ops would still spread that row's
    NaN, so they need zeros in the gaps of the keys and the values.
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
    elif operands.query_rows:  # Under XLA, the op takes a length from the data only with this.
        key_mask = tf.ones(tf.shape(key)[:2], tf.bool)
    return Arranged(Operands(query, key, value, terms, operands.offset), key_mask, None, index)


def _rows(x: tf.Tensor) -> tf.Tensor:
    return tf.squeeze(x, 0)


def row_numbers(marks: tf.Tensor) -> tf.Tensor:
    """For each marked token its place among the rows, and for any other that of some row."""
    counts = tf.cumsum(tf.reshape(tf.cast(marks, tf.int32), [-1]))
    return tf.reshape(tf.maximum(counts - 1, 0), tf.shape(marks))


def _places(marks: tf.Tensor, index: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
    # The length is a tensor's size, since XLA compiles again for each value that ends a slice.
    is_before_last = tf.range(tf.shape(marks)[1]) <= tf.reduce_max(index[:, 1])
    length = tf.shape(tf.where(is_before_last))[0]
    return marks[:, :length], row_numbers(marks)[:, :length]


def _cut(terms: Any, axis: int, marks: tf.Tensor) -> Any:
    """To the length of the marks."""
    index = (*[slice(None)] * axis, slice(tf.shape(marks)[1]))
    return tf.nest.map_structure(lambda x: x if x.shape[axis] == 1 else x[index], terms)
