"""Masks that a graph builds from positions become values of `bs.masks`, and no others do."""

import keras
import numpy as np
import pytest
import tensorflow as tf

import tf_blocksparse as bs
from layers.checks import normal, runs_natively

from .checks import ops_of

LENGTH = 70  # Its square is too large to be folded into a constant.


def i(n):
    return tf.range(n)[:, None]


def j(n):
    return tf.range(n)[None]


def band(n, *limits):
    return tf.linalg.band_part(tf.ones([n, n]), *limits)


def sums(n, axis):
    return tf.cumsum(tf.ones([n, n], tf.int32), axis)


TABLE = np.tril(np.ones((100, 100), bool))
FOUND = {
    "by ranges": ("causal", lambda n: i(n) >= j(n)),
    "in floats": ("causal", lambda n: tf.cast(i(n), tf.float32) + 1 > tf.cast(j(n), tf.float32)),
    "negated": ("causal", lambda n: ~(j(n) > i(n))),
    "by band_part": ("causal", lambda n: band(n, -1, 0) > 0),
    "transposed": ("causal", lambda n: tf.cast(tf.transpose(band(n, 0, -1)), tf.bool)),
    "by sums of ones": ("causal", lambda n: sums(n, 0) >= sums(n, 1)),
    "by Keras's tril": ("causal", lambda n: keras.ops.tril(tf.ones([n, n], tf.bool))),
    "from a table": ("causal", lambda n: tf.constant(TABLE)[:n, :n]),
    "sliding": ("causal and a window", lambda n: (i(n) >= j(n)) & (i(n) - j(n) < 5)),
    "by a minimum": (
        "causal and a window",
        lambda n: tf.minimum(band(n, -1, 0), band(n, 4, -1)) > 0,
    ),
    "both ways": ("a window", lambda n: tf.abs(i(n) - j(n)) <= 3),
    "ahead": ("a window", lambda n: ~((j(n) < i(n)) | (j(n) > i(n) + 40))),
    "chunks": ("in chunks", lambda n: tf.equal(i(n) // 16, j(n) // 16)),
    "causal chunks": (
        "causal and in chunks",
        lambda n: tf.equal(j(n) // 9, i(n) // 9) & (j(n) <= i(n)),
    ),
}
NEAR_MISSES = {
    "without the diagonal": lambda n: i(n) > j(n),
    "twice as steep": lambda n: 2 * i(n) >= j(n),
    "against the diagonal": lambda n: i(n) + j(n) <= 40,
    "with a global key": lambda n: (i(n) >= j(n)) | tf.equal(j(n), 50),
    "uneven chunks": lambda n: tf.equal(i(n) // 16, j(n) // 8),
    "shifted chunks": lambda n: tf.equal((i(n) + 3) // 16, (j(n) + 3) // 16),
    "one column for all": lambda n: i(n) >= j(1) + 2,
    "rounded positions": lambda n: (
        tf.cast(i(n) + 300, tf.bfloat16) >= tf.cast(j(n) + 300, tf.bfloat16)
    ),
    "a table with a hole": lambda n: tf.constant(
        TABLE ^ (np.arange(10000) == 903).reshape(100, 100)
    )[:n, :n],
}
USES = {
    "replaced": lambda s, kept: tf.where(kept, s, tf.constant(-1e9, s.dtype)),
    "added": lambda s, kept: s + (1 - tf.cast(kept, s.dtype)) * -1e4,
    "subtracted": lambda s, kept: s - tf.cast(~kept, s.dtype) * 1e9,
    "chosen": lambda s, kept: s + tf.cast(tf.where(kept, 0.0, -np.inf), s.dtype),
}


def attention(make_mask, use="replaced"):
    def attend(query, key, value, *others):
        scores = tf.matmul(query, key, transpose_b=True) / 4
        length = query.shape[2] or tf.shape(query)[2]
        return tf.nn.softmax(USES[use](scores, make_mask(length, *others))) @ value

    return attend


def reports(function, inputs, target="cpu"):
    """With known and unknown lengths, once the results match float64."""
    lines, inputs = [], [tf.constant(x) for x in inputs]
    exact = function(*(tf.cast(x, tf.float64) if x.dtype.is_floating else x for x in inputs))
    # One tensor, so that the three lengths are known to be equal.
    fast = bs.optimize(
        lambda x, *others: function(*tf.unstack(x), *others), report=lines.append, target=target
    )
    inputs = [tf.stack(inputs[:3]), *inputs[3:]]
    specs = [tf.TensorSpec([3, None, 2, None, 16]), *map(tf.TensorSpec.from_tensor, inputs[1:])]
    for each in fast, fast.get_concrete_function(*specs):
        np.testing.assert_allclose(each(*inputs), exact, atol=2e-5)
    return lines


QKV = [normal(2, 2, LENGTH, 16, seed=seed) for seed in range(3)]


@pytest.mark.parametrize("name", FOUND)
def test_each_spelling_is_found(name):
    words, make_mask = FOUND[name]
    with runs_natively("Attention"):
        assert all(f"mask: {words}, so it" in x for x in reports(attention(make_mask), QKV))
    reports(attention(make_mask), QKV, "stock")


@pytest.mark.parametrize("use", USES)
def test_each_use_is_found(use):
    lines = reports(attention(FOUND["sliding"][1], use), QKV)
    assert all("mask: causal and a window" in each for each in lines)


@pytest.mark.parametrize("name", NEAR_MISSES)
def test_a_near_miss_stays_a_tensor(name):
    assert "mask:" not in "".join(reports(attention(NEAR_MISSES[name]), QKV))


@pytest.mark.parametrize("name", ["sliding", "both ways", "chunks", "causal chunks"])
def test_a_constant_mask_is_read_by_its_values(name):
    words, make_mask = FOUND[name]
    constant = make_mask(LENGTH).numpy()
    assert f"mask: {words}, so it" in reports(attention(lambda n: constant), QKV)[0]


@pytest.mark.parametrize("offset", [0, 7, -3, 200, 2**32])
def test_an_offset_that_is_a_tensor(offset):
    def window(n, offset):
        query, key = (tf.cast(each(n), offset.dtype) for each in (i, j))
        return (key <= query + offset) & (key > query + offset - 9)

    lines = reports(attention(window), [*QKV, offset])
    assert all("mask: causal and a window" in each for each in lines)


def test_scores_that_outweigh_an_added_mask_get_the_models_result():
    query, key, value = QKV
    inputs = np.round(query) * 256, np.round(key) * 256, value  # which float32 holds exactly
    assert "mask: causal" in reports(attention(FOUND["by ranges"][1], "added"), inputs)[0]


def test_no_tensor_of_all_pairs_is_made():
    x = keras.Input([None, 32])
    normalised = keras.layers.LayerNormalization()(x)
    layer = keras.layers.MultiHeadAttention(2, 16)
    model = keras.Model(x, layer(normalised, normalised, use_causal_mask=True))
    ops = set(ops_of(bs.optimize(model, report=None), tf.TensorSpec([None, None, 32])))
    assert "TfBlocksparseAttention" in ops
    assert not ops & {"Cumsum", "GreaterEqual", "LessEqual", "Range", "MatrixBandPart"}


def test_a_negative_entry_under_a_minimum_is_refused():
    def merged(n, padding):
        causal = tf.cast(i(n) >= j(n), tf.int32)
        return tf.cast(tf.minimum(padding[:, None, None], causal), tf.bool)

    padding = np.arange(2 * LENGTH, dtype=np.int32).reshape(2, LENGTH) % 3 + 1
    padding[:, 50:] = 0
    assert "mask: causal" in reports(attention(merged), [*QKV, padding])[0]
    with pytest.raises(tf.errors.InvalidArgumentError, match="padding mask has a negative entry"):
        reports(attention(merged), [*QKV, -padding])
