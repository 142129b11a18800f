"""Ways to write a mask and a head. Some are near misses, which must not be taken for the rest."""

import keras
import numpy as np
import tensorflow as tf

LONGEST = 12  # of the constants that masks are cut from


def _by_ranges(keeps):
    return lambda n, w, shift: keeps(tf.range(n)[:, None], tf.range(n)[None], w, shift)


def _band(n, below, above):
    return tf.linalg.band_part(tf.ones([n, n]), tf.minimum(below, n), tf.minimum(above, n))


def _by_counts(n, w, shift):
    ones = tf.ones([1, n, n], tf.int32)
    return (tf.cumsum(ones, 1) >= tf.cumsum(ones, 2, exclusive=w == 1))[0]


def _constant(matrix):
    return tf.constant(matrix(np.ones((1, 1, LONGEST, LONGEST), bool)))


# From the length, a small number and an input's scalar, to booleans `[queries, keys]`.
POSITIONS = {
    "causal": _by_ranges(lambda i, j, w, s: j <= i),
    "not ahead": _by_ranges(lambda i, j, w, s: ~(j > i)),
    "strictly causal": _by_ranges(lambda i, j, w, s: j < i),
    "transposed": _by_ranges(lambda i, j, w, s: tf.transpose(j <= i)),
    "looks ahead": _by_ranges(lambda i, j, w, s: j < i + w),
    "sliding": _by_ranges(lambda i, j, w, s: (i >= j) & (i - j < w)),
    "around": _by_ranges(lambda i, j, w, s: tf.abs(i - j) <= w),
    "far": _by_ranges(lambda i, j, w, s: tf.abs(i - j) >= w),
    "chunks": _by_ranges(lambda i, j, w, s: tf.equal(i // w, j // w)),
    "causal chunks": _by_ranges(lambda i, j, w, s: tf.equal(i // w, j // w) & (j <= i)),
    "moved chunks": _by_ranges(lambda i, j, w, s: tf.equal((i + 1) // w, (j + 1) // w)),
    "shifted": _by_ranges(lambda i, j, w, s: j <= i + s),
    "shifted window": _by_ranges(lambda i, j, w, s: (j <= i + s) & (j > i + s - w)),
    "given window": _by_ranges(lambda i, j, w, s: j >= i - s),
    "prefix": _by_ranges(lambda i, j, w, s: (j <= i) | (j < w)),
    "lower band": lambda n, w, s: _band(n, -1, 0) > 0,
    "band": lambda n, w, s: tf.cast(_band(n, w, 1), tf.bool),
    "not upper band": lambda n, w, s: tf.equal(1 - _band(n, 0, -1), 0),
    "counts": _by_counts,
    "corner": lambda n, w, s: _constant(np.tril)[:, :, :n, :n][0, 0],
    "moved corner": lambda n, w, s: tf.slice(_constant(np.tril)[0, 0], [w, 0], [n, n]),
}


def _real(mask):
    return tf.not_equal(mask, 0)


# From integers `[batch, length]` to a mask that broadcasts to the scores.
PADDINGS = {
    "keys": lambda mask: _real(mask)[:, None, None],
    "integer keys": lambda mask: mask[:, None, None],
    "positive keys": lambda mask: tf.expand_dims(tf.expand_dims(mask, 1), 1) > 0,
    "pairs": lambda mask: (_real(mask)[:, :, None] & _real(mask)[:, None])[:, None],
    "queries": lambda mask: _real(mask)[:, None, :, None],
    "segments": lambda mask: tf.equal(mask[:, None, :, None], mask[:, None, None]),
    "reversed keys": lambda mask: _real(mask)[:, None, None, ::-1],
}


def _blended(scores, kept, low):
    kept = tf.cast(kept, scores.dtype)
    return scores * kept + low * (1 - kept)


# From the scores, a mask and a low score.
HIDINGS = {
    "where": lambda s, kept, low: tf.where(tf.cast(kept, tf.bool), s, low),
    "where not": lambda s, kept, low: tf.where(~tf.cast(kept, tf.bool), low, s),
    "chosen bias": lambda s, kept, low: (
        s + tf.where(tf.cast(kept, tf.bool), tf.zeros_like(low), low)
    ),
    "added": lambda s, kept, low: s + (1 - tf.cast(kept, s.dtype)) * low,
    "subtracted": lambda s, kept, low: s - -low * (1 - tf.cast(kept, s.dtype)),
    "blended": _blended,
}


def _factor(y, mask):
    return tf.cast(mask, y.dtype)[..., None]


def _last_real(mask, y):
    return tf.broadcast_to(tf.maximum(tf.reduce_sum(tf.sign(mask), 1) - 1, 0), tf.shape(y)[:1])


def _regrouped(y, mask, picks):
    shape = tf.shape(y)
    return tf.reshape(y, [shape[1], shape[0], y.shape[2]])[:1]


# From the last layer's result, the mask, and positions `[batch, 2]`.
HEADS = {
    "first": lambda y, mask, picks: y[:, 0],
    "last": lambda y, mask, picks: y[:, -1],
    "last slice": lambda y, mask, picks: y[:, -1:, :4],
    "last real": lambda y, mask, picks: tf.gather(y, _last_real(mask, y), batch_dims=1),
    "picked": lambda y, mask, picks: tf.gather(y, picks, batch_dims=1),
    "shared picks": lambda y, mask, picks: tf.gather(y, tf.reshape(picks, [-1]), axis=1),
    "pairs": lambda y, mask, picks: tf.gather_nd(
        y, tf.stack([tf.range(tf.shape(y)[0]), picks[:, 0]], 1)
    ),
    "along axis": lambda y, mask, picks: keras.ops.take_along_axis(y, picks[:, :, None], 1),
    "boolean mask": lambda y, mask, picks: tf.boolean_mask(
        y, tf.broadcast_to(_real(mask), tf.shape(y)[:2])
    ),
    "sum": lambda y, mask, picks: tf.reduce_sum(y * _factor(y, mask), 1),
    "product": lambda y, mask, picks: tf.matmul(_factor(y, mask), y, transpose_a=True),
    "maximum": lambda y, mask, picks: tf.reduce_max(tf.where(_real(mask)[..., None], y, -9), 1),
    "multiplied": lambda y, mask, picks: y * _factor(y, mask),
    "padding": lambda y, mask, picks: tf.where(_real(mask)[..., None], tf.zeros_like(y), y),
    "time major": lambda y, mask, picks: tf.transpose(y, [1, 0, 2])[-1],
    "regrouped": _regrouped,
    "mean": lambda y, mask, picks: tf.reduce_mean(y, 1),
}

# What may come between two layers.
MIXINGS = {
    "none": lambda x, mask: x,
    "zeroed": lambda x, mask: x * _factor(x, mask),
    "rolled": lambda x, mask: tf.roll(x, 1, 1),
    "reversed": lambda x, mask: x[:, ::-1],
    "centred": lambda x, mask: x - tf.reduce_mean(x, 1, keepdims=True),
    "plus first": lambda x, mask: x + x[:, :1],
    "merged": lambda x, mask: tf.reshape(tf.tanh(tf.reshape(x, [-1, x.shape[2]])), tf.shape(x)),
}
