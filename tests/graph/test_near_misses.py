"""Graphs that resemble a pattern, or fit it only for some inputs, keep their values."""

import keras
import numpy as np
import pytest
import tensorflow as tf

import tf_blocksparse as bs
from layers.checks import normal

from .checks import weight


def assert_unchanged(function, *inputs, unknown=(0,), rtol=1e-4, atol=1e-5):
    """Element by element, with known sizes and with these axes unknown. Gives the result."""
    inputs = [tf.constant(x) for x in inputs]
    specs = [
        tf.TensorSpec([None if a in unknown else n for a, n in enumerate(x.shape)], x.dtype)
        for x in inputs
    ]
    expected, fast = function(*inputs), bs.optimize(function, report=None)
    for each in fast, fast.get_concrete_function(*specs):
        actual = each(*inputs)
        for a, e in zip(tf.nest.flatten(actual), tf.nest.flatten(expected), strict=True):
            np.testing.assert_allclose(a.numpy(), e.numpy(), rtol, atol, strict=True)
    return actual


def integers(*shape, seed=0):
    """Their products and sums are exact, so no rounding can hide a difference."""
    return np.round(normal(*shape, seed=seed) * 2)


def mean(x):
    return tf.reduce_mean(x, -1, keepdims=True)


def total(x):
    return tf.reduce_sum(x, -1, keepdims=True)


ACTIVATIONS = {
    "a floor": lambda y: tf.math.log(tf.maximum(y, 1e-7)),
    "an epsilon": lambda y: tf.math.log(tf.nn.relu(y) + 1e-6),
    "a tiny epsilon": lambda y: tf.math.log(tf.nn.relu(y) + 1e-30),
    "an epsilon after silu": lambda y: tf.math.log(tf.abs(y * tf.sigmoid(y) + 1e-9) * 1e9),
    "a dent from 20 to 60": lambda y: tf.nn.relu(y) - tf.nn.relu(20 - tf.maximum(y - 40, 40 - y)),
    "a dent at 7": lambda y: tf.nn.relu(y) - tf.nn.relu(0.5 - tf.square(y - 7)),
    "a slight leak": lambda y: tf.maximum(y, 1e-9 * y),
    "a distant ceiling": lambda y: -tf.maximum(-tf.nn.relu(y), -1e6),
    "a distant second kink": lambda y: tf.nn.relu(y) + tf.nn.relu(-y - 1e6),
}


@pytest.mark.parametrize("activation", ACTIVATIONS.values(), ids=ACTIVATIONS)
def test_what_is_nearly_an_activation(activation):
    w, b = tf.Variable(integers(32, 48, seed=1)), tf.Variable(integers(48, seed=2))
    x = integers(16, 32)
    x[-2:] *= 2**17
    assert_unchanged(lambda x: activation(x @ w + b), x, atol=0)


@pytest.mark.parametrize(
    "activation",
    [
        lambda y: y * tf.sigmoid(1.001 * y),
        lambda y: y * (1 + tf.math.erf(y * 0.707)) / 2,
        lambda y: y * (1 + tf.tanh(0.7978845608 * (y + 0.045 * y**3))) / 2,
    ],
)
def test_an_activation_with_a_slightly_wrong_constant(activation):
    w = tf.Variable(integers(32, 48, seed=1) / 16)
    assert_unchanged(lambda x: activation(x @ w), integers(16, 32), rtol=2e-6, atol=2e-6)


def test_a_log_mel_of_silence():
    mel = tf.signal.linear_to_mel_weight_matrix(32, 129, 16000)

    def log_mel(audio):
        power = tf.abs(tf.signal.stft(audio, 256, 128)) ** 2
        return tf.math.log(tf.maximum(tf.tensordot(power, mel, 1), 1e-10))

    result = assert_unchanged(log_mel, np.stack([np.zeros(1024, np.float32), normal(1024)]))
    np.testing.assert_allclose(result[0], np.log(1e-10), rtol=1e-6)


NORMS = {
    "an epsilon outside the root": lambda x: x / (tf.sqrt(total(x * x)) + 2.2e-16),
    "epsilons on both sides": lambda x: x / (tf.sqrt(mean(x * x) + 1e-36) + 1e-16),
    "a floor under the root": lambda x: x * tf.math.rsqrt(tf.maximum(total(x * x), 1e-30)),
    "a tiny epsilon": lambda x: x * tf.math.rsqrt(mean(x * x) + 1e-30),
    "no epsilon": lambda x: x * tf.math.rsqrt(mean(x * x)),
    "an epsilon above": lambda x: (x + 1e-16) * tf.math.rsqrt(mean(x * x) + 1e-6),
    "a tiny offset": lambda x: x * tf.math.rsqrt(mean(x * x) + 1e-6) + 1e-14,
    "a fourth power": lambda x: x * tf.math.rsqrt(mean(x * x + 1e-24 * x**2 * x**2) + 1e-6),
}


@pytest.mark.parametrize("norm", NORMS.values(), ids=NORMS)
def test_what_is_nearly_a_norm(norm):
    scales = np.float32([0, 1e-16, 1e-8, 1, 1e12])[:, None]
    assert_unchanged(norm, np.abs(normal(5, 32)) * scales, atol=0)


@pytest.mark.parametrize("order", [[-1, 0], [1, -2], [-1, -2], [-2, -1], [0, -1]])
def test_a_transpose_with_negative_axes(order):
    w = weight(32, 32)
    assert_unchanged(lambda x: tf.transpose(x, order), np.int32([[1, 2], [3, 4]]))
    assert_unchanged(lambda x: tf.transpose(x @ tf.transpose(w, order), order), normal(32, 32))


@pytest.mark.parametrize("axis", [-1, -2, -3, 1, 2])
def test_other_ops_with_negative_axes(axis):
    def function(x):
        square = tf.reduce_mean(x * x, axis, keepdims=True)
        weights = tf.nn.softmax(tf.matmul(x, x, transpose_b=True) / 8, axis)
        return x * tf.math.rsqrt(square + 1e-6), weights @ x

    assert_unchanged(function, normal(16, 16, 16))


def test_a_weight_beside_its_integer_part():
    w = tf.Variable(tf.fill([16, 16], 1.5))

    def function(x, y):
        return x @ w, y @ tf.cast(tf.cast(w, tf.int32), tf.float32)

    whole, truncated = assert_unchanged(function, *np.ones([2, 1, 16], np.float32))
    assert (whole[0, 0], truncated[0, 0]) == (24, 16)


@pytest.mark.parametrize(
    "view",
    [
        lambda w: tf.cast(tf.cast(w, tf.bfloat16), tf.float32),
        lambda w: tf.cast(tf.cast(w, tf.float16), tf.float32),
        lambda w: tf.cast(tf.cast(w, tf.bool), tf.float32),
        lambda w: tf.transpose(w),
        lambda w: tf.reshape(tf.transpose(tf.reshape(w, [32, 4, 8]), [0, 2, 1]), [32, 32]),
        lambda w: w[::-1],
    ],
)
def test_two_views_of_one_weight(view):
    w = weight(32, 32)
    assert_unchanged(lambda x: (x @ w, x @ view(w), (x + 1) @ view(w)), normal(5, 32))


@pytest.mark.parametrize(
    "join",
    [
        lambda h, b: h @ b + h,
        lambda h, b: h * tf.sigmoid(h @ b),
        lambda h, b: h * ((h * (h @ b) + h) @ b) + h,
    ],
    ids=["residual", "gate", "cross network"],
)
@pytest.mark.parametrize("middle_is_dead_too", [False, True])
def test_units_whose_reader_is_also_their_producer(join, middle_is_dead_too):
    a, b, c = weight(32, 64), weight(64, 64, seed=2), weight(64, 16, seed=3)
    c[32:].assign(tf.zeros([32, 16]))
    if middle_is_dead_too:
        b[24:48].assign(tf.zeros([24, 64]))
    assert_unchanged(lambda x: join(x @ a, b) @ c, normal(5, 32))


Q, K, V = (normal(3, 2, 6, 8, seed=seed) for seed in range(3))
CAUSAL = np.tri(6, dtype=bool)
# Padded on the left, not at all, and wholly.
KEEP = (np.arange(6) >= np.array([3, 0, 6])[:, None])[:, None, None]


def attend(q, k, v, hide):
    return tf.nn.softmax(hide(tf.matmul(q, k, transpose_b=True) * 0.25)) @ v


def added(scores, keep, fill=-1e9):
    return scores + (1 - tf.cast(keep, scores.dtype)) * fill


def multiplied(scores, keep):
    seen = tf.cast(keep, scores.dtype)
    return scores * seen - 1e4 * (1 - seen)


MASKINGS = {
    "added, then where": lambda s, keep: tf.where(CAUSAL, added(s, keep), -1e9),
    "added, then a milder where": lambda s, keep: tf.where(CAUSAL, added(s, keep), -1e4),
    "added, then a lower where": lambda s, keep: tf.where(CAUSAL, added(s, keep), tf.float32.min),
    "where, then added": lambda s, keep: added(tf.where(CAUSAL, s, -1e9), keep),
    "two wheres": lambda s, keep: tf.where(keep, tf.where(CAUSAL, s, -1e4), -1e9),
    "added twice": lambda s, keep: added(added(s, keep), CAUSAL),
    "multiplied, then added": lambda s, keep: added(multiplied(s, CAUSAL), keep),
    "added and taken back": lambda s, keep: added(added(s, keep), keep, 1e9),
    "the lowest float added": lambda s, keep: added(s, keep, tf.float32.min),
    "where, with -inf": lambda s, keep: tf.where(keep, s, -np.inf),
}


@pytest.mark.parametrize("hide", MASKINGS.values(), ids=MASKINGS)
def test_masks_that_combine_or_hide_whole_rows(hide):
    def function(q, k, v, keep):
        return attend(q, k, v, lambda scores: hide(scores, keep))

    assert_unchanged(function, Q, K, V, KEEP)


@pytest.mark.parametrize(
    "hide", [lambda s: tf.where(CAUSAL, s, -1e4), lambda s: multiplied(s, CAUSAL)]
)
def test_scores_that_are_lower_than_the_fill(hide):
    assert_unchanged(lambda *qkv: attend(*qkv, hide), np.abs(Q) * 300, np.abs(K) * -300, V)


@pytest.mark.parametrize("fill", [-3e4, -1e4])
def test_a_float16_row_that_a_sum_hides(fill):
    def function(q, k, v, keep):
        return attend(q, k, v, lambda scores: added(scores, keep, fill))

    halves = [x.astype(np.float16) for x in (Q, K, V)]
    assert_unchanged(function, *halves, KEEP, rtol=0, atol=1e-2)


@pytest.mark.parametrize("hide", [added, multiplied, lambda s, keep: tf.where(keep, s, -1e9)])
@pytest.mark.parametrize(
    ("q", "k", "v", "keep"),
    [
        (Q[:1], K[:1], V[:1], KEEP),
        (Q[:1], K, V, KEEP[:1]),
        (Q, K[:1], V[:1], KEEP),
        (Q[:1], K[:1], V, KEEP[:1]),
        (Q[:, :, :1], K, V, KEEP & CAUSAL),
        (Q[:, :1], K, V, KEEP),
    ],
    ids=["only the mask", "one query batch", "one key batch", "only v", "one query", "one head"],
)
def test_attention_that_broadcasts(q, k, v, keep, hide):
    def function(q, k, v, keep):
        return attend(q, k, v, lambda scores: hide(scores, keep))

    assert assert_unchanged(function, q, k, v, keep, unknown=(0, 2)).shape == Q.shape


@pytest.mark.parametrize(("tokens", "routings"), [(5, 1), (1, 5)])
def test_experts_whose_routing_broadcasts(tokens, routings):
    up, down = weight(6, 32, 16), weight(6, 16, 32)

    def function(x, logits):
        values, chosen = tf.math.top_k(tf.nn.softmax(logits), 2)
        shares = tf.reduce_sum(tf.one_hot(chosen, 6) * values[..., None], 1)
        results = tf.einsum("eth,ehd->etd", tf.nn.relu(tf.einsum("td,edh->eth", x, up)), down)
        return tf.reduce_sum(results * tf.transpose(shares)[..., None], 0)

    assert assert_unchanged(function, normal(tokens, 32), normal(routings, 6)).shape == (5, 32)


@pytest.mark.parametrize(("batch", "queries", "keys"), [(2, 3, 0), (2, 0, 3), (0, 3, 3)])
def test_keras_attention_over_an_empty_axis(batch, queries, keys):
    layer = keras.layers.MultiHeadAttention(2, 16)
    layer.build((None, None, 32), (None, None, 32))
    inputs = normal(batch, queries, 32), normal(batch, keys, 32), normal(batch, queries, keys) > 0
    assert_unchanged(lambda x, y, mask: layer(x, y, attention_mask=mask), *inputs, unknown=(0, 1))


@pytest.mark.parametrize("batch", [0, 2])
def test_a_distilbert_layer_on_an_empty_batch(batch):
    query, key, value, output = (weight(32, 32, seed=seed) for seed in range(4))
    bias = weight(32)

    def layer(x, keep):
        size, length = tf.shape(x)[0], tf.shape(x)[1]

        def heads(w):
            y = tf.reshape(tf.tensordot(x, w, 1) + bias, [size, -1, 4, 8])
            return tf.transpose(y, [0, 2, 1, 3])

        mask = tf.reshape(keep, [size, 1, 1, length])
        y = attend(heads(query), heads(key), heads(value), lambda s: s - 1e30 * (1 - mask))
        y = tf.tensordot(tf.reshape(tf.transpose(y, [0, 2, 1, 3]), [size, -1, 32]), output, 1) + x
        return tf.nn.batch_normalization(y, *tf.nn.moments(y, [2], keepdims=True), None, None, 1e-9)

    assert_unchanged(layer, normal(batch, 5, 32), np.ones([batch, 5], np.float32), unknown=(0, 1))


@pytest.mark.parametrize("batch", [0, 2])
@pytest.mark.parametrize(
    "guarded", [lambda size: 10 // size, lambda size: tf.gather(tf.range(size), size - 1)]
)
def test_what_would_fail_in_a_branch_that_is_not_taken(guarded, batch):
    w = weight(32, 16)

    def function(x):
        size = tf.shape(x)[0]
        return x @ w, tf.cond(size > 0, lambda: guarded(size), lambda: tf.constant(-1))

    assert_unchanged(function, normal(batch, 32))


@pytest.mark.parametrize("shape", [(0, 16), (16, 0)])
def test_a_weight_with_an_empty_axis(shape):
    w, b = tf.Variable(tf.zeros(shape)), tf.Variable(normal(shape[1]))
    assert_unchanged(lambda x: tf.nn.relu(x @ w + b), normal(3, shape[0]))


def test_a_sum_over_no_inputs_with_both_operands_transposed():
    """Where TensorFlow uses oneDNN, it aborts on this product unless it is rewritten."""
    w, b = tf.Variable(tf.zeros((16, 0))), tf.Variable(normal(16))
    assert_unchanged(lambda x: tf.matmul(x, w, True, True) + b, normal(0, 3), unknown=(0, 1))


@pytest.mark.parametrize(("dtype", "number"), [(np.float32, 41), (np.float64, 49)])
@pytest.mark.parametrize(
    "step",
    [tf.floor, lambda y: tf.cast(y[None] + 0, tf.int32), lambda y: tf.cast(y >= 1, tf.int32)],
)
def test_a_whole_quotient_by_a_variable(step, dtype, number):
    divisor = tf.Variable(dtype(number))
    y = assert_unchanged(lambda x: step(x / divisor), np.full(3, number, dtype))
    assert (y.numpy() == 1).all()


@pytest.mark.parametrize(("width", "expected"), [(7, 1), (0, np.inf)])
def test_a_whole_quotient_of_sizes(width, expected):
    def windows(x):
        side = tf.minimum(tf.shape(x)[2], 7)
        side = tf.cond(side <= 7, lambda: side, lambda: 7)
        return tf.floor(tf.shape(x)[1] / (side * side))

    assert assert_unchanged(windows, np.ones((1, 49, width), np.float32), unknown=(1,)) == expected


@pytest.mark.parametrize(
    ("function", "value"),
    [
        pytest.param(lambda x, v: tf.math.log(1.0 - x + v), 1e-8, id="an epsilon"),
        pytest.param(lambda x, v: 1.7e9 * x - 1.7e9 + v, 30.0, id="a timestamp"),
        pytest.param(lambda x, v: x[:, None] ** v, [2.0, 2.0, 2.0], id="equal exponents"),
        pytest.param(lambda x, v: tf.sqrt(41 * x / v - 1), 41.0, id="a quotient of one"),
        pytest.param(lambda x, v: 1e38 * x / v, 2e38, id="a huge divisor"),
    ],
)
def test_arithmetic_on_a_variable_is_done_as_it_is_written(function, value):
    variable = tf.Variable(value)
    y = assert_unchanged(lambda x: function(x, variable), np.ones(2, np.float32))
    assert np.isfinite(y).all()


@pytest.mark.parametrize(
    "choose",
    [
        lambda k, first, second: tf.cond(k > 0, first, second),
        lambda k, first, second: tf.switch_case(k + 0, [first, first, second]),
    ],
)
def test_a_branch_that_a_variable_turns_off_may_be_invalid(choose):
    k = tf.Variable(-1)
    assert_unchanged(lambda x: choose(k, lambda: tf.math.top_k(x, k)[0], lambda: -x), normal(2, 4))


def test_a_shape_from_a_quotient_compiles():
    side = tf.Variable(2.0)

    def function(x):
        rows = tf.cast(tf.cast(tf.size(x), tf.float32) / side, tf.int32)
        return tf.reshape(x, [rows, -1])

    fast = bs.optimize(tf.function(function, [tf.TensorSpec([None])]), report=None)
    assert tf.function(lambda x: fast(x), jit_compile=True)(tf.ones(6)).shape == (3, 2)


def test_a_shape_from_literals_compiles_inside_a_loop():
    def halved(image):
        size = tf.cast(tf.cast(tf.shape(image)[:2], tf.float32) / 4 * 2, tf.int32)
        return tf.image.resize(image, size)

    fast = bs.optimize(tf.function(halved, [tf.TensorSpec([None, None, 1])]), report=None)
    assert not fast.get_concrete_function(tf.TensorSpec([None, None, 1])).variables
    mapped = tf.function(lambda x: tf.map_fn(fast, x), jit_compile=True)
    assert mapped(tf.ones((3, 4, 4, 1))).shape == (3, 2, 2, 1)
