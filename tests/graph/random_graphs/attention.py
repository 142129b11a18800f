"""Blocks of attention, and of functions that only resemble it."""

import numpy as np
import tensorflow as tf

from .products import linear


def _offsets(keep):
    """Each query's position less each key's, as `[1, 1, queries, keys]`."""
    positions = tf.range(tf.shape(keep)[1])
    return (positions[:, None] - positions)[None, None]


# Each is true where a key is seen, and broadcasts to `[batch, heads, queries, keys]`.
_MASKS = {
    "padding": lambda keep: keep[:, None, None, :],
    "padding of both": lambda keep: keep[:, None, :, None] & keep[:, None, None, :],
    "padded queries": lambda keep: keep[:, None, :, None],
    "the first example's padding": lambda keep: keep[:1, None, None, :],
    "causal": lambda keep: _offsets(keep) >= 0,
    "causal, of rank 2": lambda keep: _offsets(keep)[0, 0] >= 0,
    "earlier keys only": lambda keep: _offsets(keep) > 0,
    "window": lambda keep: tf.abs(_offsets(keep)) < 3,
    "causal and padding": lambda keep: (_offsets(keep) >= 0) & keep[:, None, None, :],
}


def _multiplied(scores, mask, fill):
    seen = tf.cast(mask, scores.dtype)
    return scores * seen - (-fill) * (1 - seen)


_SELECTIONS = {
    "where": lambda s, mask, fill: tf.where(mask, s, fill),
    "where not": lambda s, mask, fill: tf.where(~mask, fill, s),
    "added by where": lambda s, mask, fill: tf.where(mask, tf.zeros_like(fill), fill) + s,
}
_ARITHMETIC = {
    "added": lambda s, mask, fill: s + (1 - tf.cast(mask, s.dtype)) * fill,
    "subtracted": lambda s, mask, fill: s - tf.cast(~mask, s.dtype) * -fill,
    "multiplied": _multiplied,
}
_FILLS = {tf.float32: [-1e9, -1e9, -1e4, -1e4, -1e30, -5.0], tf.float16: [-3e4, -1e4, -5.0]}


def _masking(draw, fills, ways):
    mask, hide, fill = draw.pick("mask", _MASKS), draw.pick("by", ways), draw.pick("fill", fills)
    fill = float(draw.precision.as_numpy_dtype(fill))
    return lambda s, run: run.absorbed(hide(s, mask(run.keep), tf.constant(fill, s.dtype)))


def _soft_cap(draw):
    inner, outer = draw.pick("soft cap", [(2.0, 2.0), (30.0, 30.0), (2.0, 3.0), (2.0, -2.0)])
    return lambda s, run: run.absorbed(outer * tf.tanh(s / inner))


def _position_bias(draw, heads):
    slopes = tf.Variable(draw.normal(heads, 1, 1) / 4)

    def step(s, run):
        return run.absorbed(s + run.cast(slopes) * tf.cast(_offsets(run.keep), s.dtype))

    return step


def _score_steps(draw, heads):
    """What happens to the scores before the softmax, most often in the usual order."""
    steps = []
    if draw.chance("capped", 0.2):
        steps.append(_soft_cap(draw))
    if draw.chance("position bias", 0.25):
        steps.append(_position_bias(draw, heads))
    fills, ways = _FILLS[draw.precision], _SELECTIONS | _ARITHMETIC
    count = draw.pick("masks", [0, 1, 1, 1, 2, 2])
    if count == 1 and draw.precision == tf.float32:  # two of the lowest would add up to -inf
        fills = [*fills, tf.float32.min]
    steps += [_masking(draw, fills, ways) for _ in range(count)]
    return steps[::-1] if draw.chance("steps reversed", 0.15) else steps


def _split_heads(y, heads):
    shape = [tf.shape(y)[0], tf.shape(y)[1], heads, y.shape[-1] // heads]
    return tf.transpose(tf.reshape(y, shape), [0, 2, 1, 3])


def _by_matmul(a, b, transpose_b):
    return a @ (tf.transpose(b, [0, 1, -1, -2]) if transpose_b else b)


def _by_einsum(a, b, transpose_b):
    equation = "bkhd,bhqd->bhqk" if transpose_b else "bkhd,bhqk->bhqd"
    return tf.einsum(equation, tf.transpose(b, [0, 2, 1, 3]), a)


def _by_folding_heads(a, b, transpose_b):
    def fold(y):
        return tf.reshape(y, [tf.shape(y)[0] * y.shape[1], tf.shape(y)[2], tf.shape(y)[3]])

    y = tf.matmul(fold(a), fold(b), transpose_b=transpose_b)
    return tf.reshape(y, [tf.shape(a)[0], a.shape[1], tf.shape(y)[1], tf.shape(y)[2]])


# Each multiplies two tensors of shape `[batch, heads, rows, columns]`.
_PRODUCTS = {
    "matmul": lambda a, b, transpose_b: tf.matmul(a, b, transpose_b=transpose_b),
    "matmul of a negative transpose": _by_matmul,
    "einsum": _by_einsum,
    "heads folded into the batch": _by_folding_heads,
}
# Each gives every query head its key head.
_GROUPINGS = {
    "repeated": lambda y, group: tf.repeat(y, group, axis=1),
    "tiled": lambda y, group: tf.tile(y, [1, group, 1, 1]),
}
_SOFTMAXES = {
    "zeroed at padding": lambda s, keep: tf.nn.softmax(s) * tf.cast(keep[:, None, None], s.dtype),
    "over the queries": lambda s, keep: tf.nn.softmax(s, axis=2),
    "plus 1e-3": lambda s, keep: tf.nn.softmax(s) + 1e-3,
    "at most 0.9": lambda s, keep: tf.minimum(tf.nn.softmax(s), 0.9),
    "doubled": lambda s, keep: tf.nn.softmax(s) * 2,
}


def _projections(draw, heads, key_heads, size):
    query = draw.matrix(draw.width, heads * size)
    output = draw.matrix(heads * size, draw.width)
    if draw.chance("unused query features", 0.2):
        query[:, ::3] = 0
    dead = {"none": [], "first head": np.s_[:size], "half": np.s_[: heads * size // 2]}
    output[draw.pick("dead", dead | {"features": np.s_[::4]})] = 0
    key, value = (draw.matrix(draw.width, key_heads * size) for _ in range(2))
    return [linear(draw, matrix) for matrix in (query, key, value, output)]


def _attention(draw, heads, steps, softmax):
    group, size = draw.pick("group", [1, 1, 2]), draw.pick("size", [4, 8, 16])
    ungroup = draw.pick("keys", _GROUPINGS) if group > 1 else lambda y, group: y
    multiply = draw.pick("products", _PRODUCTS)
    scaled = draw.pick("scaled", ["queries", "scores", "scores, by their shape"])
    # Only a mask can then give the result its whole batch, or all its queries.
    broadcasts = multiply not in (_by_einsum, _by_folding_heads)
    one_example = broadcasts and draw.chance("one example", 0.2)
    one_query = draw.chance("one query", 0.12)
    returns_weights = draw.chance("the weights are returned too", 0.08)
    query, key, value, output = _projections(draw, heads, heads // group, size)

    def block(x, run):
        source = x[:1] if one_example else x
        q = _split_heads(query(source[:, :1] if one_query else source, run), heads)
        k = ungroup(_split_heads(key(source, run), heads // group), group)
        v = ungroup(_split_heads(value(source, run), heads // group), group)
        if scaled == "queries":
            scores = multiply(q * size**-0.5, k, True)
        elif scaled == "scores":
            scores = multiply(q, k, True) / size**0.5
        else:
            scores = multiply(q, k, True) / tf.sqrt(tf.cast(tf.shape(k)[-1], k.dtype))
        scores = run.rounded(scores)
        for step in steps:
            scores = step(scores, run)
        weights = run.rounded(softmax(scores, run.keep))
        if returns_weights:
            run.outputs.append(weights)
        y = tf.transpose(run.rounded(multiply(weights, v, False)), [0, 2, 1, 3])
        y = output(tf.reshape(y, [tf.shape(y)[0], tf.shape(y)[1], heads * size]), run)
        if one_example or one_query:
            run.outputs.append(y)  # or the sum below would hide a wrong shape
            return x + y
        return y

    return block


def _softmax(scores, keep):
    return tf.nn.softmax(scores)


def attention(draw):
    heads = draw.pick("heads", [2, 4])
    softmax = draw.pick("softmax", _SOFTMAXES) if draw.chance("near", 0.2) else _softmax
    return _attention(draw, heads, _score_steps(draw, heads), softmax)


def attention_hidden_by_infinity(draw):
    """It gives NaN for a query that sees no key, so it comes last."""
    return _attention(draw, 2, [_masking(draw, [-np.inf], _SELECTIONS)], _softmax)
