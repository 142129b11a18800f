"""A small transformer in plain TensorFlow, which runs in any float type, and batches for it."""

import numpy as np
import tensorflow as tf

from layers.checks import normal

WIDTH, HEADS, VOCABULARY = 32, 2, 200
MASKS = {
    "right": [[1] * 7, [1] * 4 + [0] * 3, [1] + [0] * 6],
    "left": [[1] * 7, [0] * 3 + [1] * 4, [0] * 6 + [1]],
    "holes": [[1, 0, 1, 1, 0, 1, 0], [0, 1, 0, 0, 1, 0, 0], [1, 1, 0, 1, 0, 0, 0]],
    "no real token": [[1] * 3 + [0] * 4, [0] * 7, [1] * 5 + [0] * 2],
    "no padding": [[1] * 7] * 2,
    "one example": [[1] * 5 + [0] * 2],
    "empty": np.zeros((0, 7)),
}
SPECS = [tf.TensorSpec([None, None], tf.int32, name) for name in ("ids", "mask")]


def batch(mask):
    mask = np.array(MASKS[mask] if isinstance(mask, str) else mask, np.int32)
    ids = np.random.default_rng(0).integers(1, VOCABULARY, mask.shape, np.int32)
    return tf.constant(ids * (mask != 0)), tf.constant(mask)


def _keys(mask):
    return tf.cast(mask, tf.bool)[:, None, None]


def _distance(scores):
    positions = tf.range(tf.shape(scores)[-1])
    return positions[:, None] - positions


def _zeroed(scores, kept):
    low, zero = (tf.constant(x, scores.dtype) for x in (-1e9, 0))
    return tf.where(kept, tf.nn.softmax(tf.where(kept, scores, low)), zero)


def _replaced(scores, kept):
    return tf.nn.softmax(tf.where(kept, scores, tf.constant(-1e9, scores.dtype)))


def _added(scores, mask, fill=-1e4):
    return tf.nn.softmax(scores + (1 - tf.cast(mask, scores.dtype))[:, None, None] * fill)


# From the scores and the padding mask to the weights.
ATTENTIONS = {
    "zeroed": lambda s, mask: _zeroed(s, _keys(mask)),
    "replaced": lambda s, mask: _replaced(s, _keys(mask)),
    "added": _added,
    "queries too": lambda s, m: _replaced(s, _keys(m) & tf.cast(m, tf.bool)[:, None, :, None]),
    "causal": lambda s, mask: _replaced(s, _keys(mask) & (_distance(s) >= 0)),
    "window": lambda s, m: _zeroed(s, _keys(m) & (_distance(s) >= 0) & (_distance(s) < 3)),
    "slopes": lambda s, mask: _added(s - tf.cast(tf.abs(_distance(s)), s.dtype) / 4, mask),
}


class Encoder:
    def __init__(self, attention="zeroed", dtype=tf.float32, gain=1.0):
        self._weights_of, self._dtype, self._gain = ATTENTIONS[attention], dtype, gain

    def weight(self, seed, *shape):
        return tf.constant(normal(*shape, seed=seed) / np.float32(shape[0] ** 0.5), self._dtype)

    def embed(self, ids):
        positions = self.weight(1, 16, WIDTH)[: tf.shape(ids)[1]]
        return tf.gather(self.weight(0, VOCABULARY, WIDTH) * 8, ids) + positions

    def attend(self, x, memory, mask, seed):
        query, key, value = (
            tf.einsum("bld,dhs->blhs", each, self.weight(seed + i, WIDTH, HEADS, WIDTH // HEADS))
            for i, each in enumerate((x, memory, memory))
        )
        weights = self._weights_of(tf.einsum("bqhs,bkhs->bhqk", query, key) * self._gain / 4, mask)
        mixed = tf.einsum("bhqk,bkhs->bqhs", weights, value)
        return tf.einsum("bqhs,hsd->bqd", mixed, self.weight(seed + 3, HEADS, 16, WIDTH) / 4)

    def layers(self, x, mask):
        for seed in 10, 20:
            x = norm(x)
            x = norm(x + self.attend(x, x, mask, seed))
            x += tf.nn.relu(x @ self.weight(seed + 4, WIDTH, 64)) @ self.weight(seed + 5, 64, WIDTH)
        return x

    def __call__(self, ids, mask):
        return self.layers(self.embed(ids), mask)


def norm(x):
    centred = x - tf.reduce_mean(x, -1, keepdims=True)
    return centred * tf.math.rsqrt(tf.reduce_mean(centred * centred, -1, keepdims=True) + 1e-5)


def mean_under(states, mask):
    ones = tf.cast(mask, states.dtype)[..., None]
    return tf.reduce_sum(states * ones, 1) / tf.maximum(tf.reduce_sum(ones, 1), 1)
