"""With no examples, int8 keeps away from the products that it would harm."""

import keras
import numpy as np
import pytest
import tensorflow as tf

import tf_blocksparse as bs
from layers.checks import f64, normal, runs_natively

from .checks import to_float64, weight


def in_int8(function, x, *weights):
    """Its error against float64, relative to the spread, and the report."""
    lines = []
    with runs_natively("PackedMatmul"):
        y = bs.optimize(lambda x: function(x, *weights), quantize="int8", report=lines.append)(x)
    exact = f64(function(*map(to_float64, (x, *weights))))
    return np.linalg.norm(f64(y) - exact) / np.linalg.norm(exact - exact.mean(0)), lines[0]


def mlp(x, first, bias, second, third):
    return tf.nn.relu(tf.nn.relu(x @ first + bias) @ second) @ third


@pytest.mark.parametrize("features", [16, 64, 512])
@pytest.mark.parametrize(
    ("scale", "mean"), [(100, 0), (1000, 0), (1e-3, 0), (1, 300), (1000, 5000)], ids=str
)
def test_inputs_in_any_units(features, scale, mean):
    """The first layer holds their standardisation."""
    scales = np.where(np.arange(features) % 16 == 3, scale, 1).astype(np.float32)
    first = weight(features, 256) / scales[:, None]
    weights = first, -mean * tf.reduce_sum(first, 0), weight(256, 256), weight(256, 32)
    error, report = in_int8(mlp, normal(200, features) * scales + np.float32(mean), *weights)
    assert error < 0.03 and "2  product: stays" not in report and "as int8" in report


@pytest.mark.parametrize("features", [64, 256])
def test_inputs_far_from_zero_that_only_a_later_batch_norm_removes(features):
    x, first, second = normal(500, features), weight(features, 64), weight(64, 64, seed=2)
    x[:, 3] += 2000
    hidden = tf.nn.relu(x @ first) @ second

    def function(x, first, second, mean, variance, last):
        y = tf.nn.batch_normalization(
            tf.nn.relu(x @ first) @ second, mean, variance, None, None, 1e-3
        )
        return tf.nn.relu(y) @ last

    error, report = in_int8(function, x, first, second, *tf.nn.moments(hidden, 0), weight(64, 4096))
    assert error < 0.03 and "about a large mean" in report and "as int8" in report


@pytest.mark.parametrize("groups", [64, 4], ids=["instance norm", "group norm"])
def test_an_image_with_little_contrast_before_a_norm(groups):
    keras.utils.set_random_seed(0)
    convolutions = [keras.layers.Conv2D(64, 3, activation=name) for name in ("relu", None)]
    norm = keras.layers.GroupNormalization(groups, epsilon=1e-6)
    model = keras.Sequential([keras.Input([None, None, 3]), *convolutions, norm])
    x, lines = 0.6 + 0.01 * normal(2, 16, 16, 3), []
    y = bs.optimize(model, quantize="int8", report=lines.append)(x)
    assert np.linalg.norm(y - model(x)) < 0.03 * np.linalg.norm(model(x))
    assert ("an instance norm" if groups == 64 else "as int8") in lines[0]


@pytest.mark.parametrize(
    "select",
    [
        lambda x: tf.gather(x, np.arange(64)[::-1], axis=1),
        lambda x: x[:, ::-1] * tf.sigmoid(x @ (1e-7 * normal(64, 64)) + 12),
        lambda x: x[:, ::-1] + tf.tanh(x @ (1e-7 * normal(64, 64))),
    ],
    ids=["gathered", "gated", "summed"],
)
def test_inputs_far_from_zero_stay_so_through_other_ops(select):
    first = weight(64, 256)
    weights = first, -300 * tf.reduce_sum(first, 0), weight(256, 256), weight(256, 32)
    error, report = in_int8(lambda x, *w: mlp(select(x), *w), normal(200, 64) + 300, *weights)
    assert error < 0.03 and "as int8" in report


@pytest.mark.parametrize(
    "distance",
    [
        tf.math.squared_difference,
        lambda x, y: abs(x - y),
        lambda x, y: ((y - x) / np.linspace(1, 2, 256, dtype=np.float32)) ** 2,
        lambda x, y: tf.square(x - 100 * tf.tanh(y / 100)),
    ],
)
def test_the_error_of_a_reconstruction(distance):
    basis = np.float32(np.linalg.qr(normal(256, 64))[0])

    def score(x, encoder, decoder):
        return tf.reduce_sum(distance(x, x @ encoder @ decoder), 1, keepdims=True)

    x = normal(200, 64) @ basis.T + 0.003 * normal(200, 256, seed=2)
    error, report = in_int8(score, x, basis, basis.T)
    assert error < 0.01 and "2  product: stays float, as the model measures" in report


@pytest.mark.parametrize(
    "reader",
    [lambda y: 1 / y, lambda y: tf.cast(y * 9, tf.int32), tf.sqrt, tf.acos, lambda y: y**0.5],
)
def test_denominators_roots_and_truncated_results_stay_float(reader):
    w, lines = weight(256, 64), []
    bs.optimize(lambda x: reader(x @ w), quantize="int8", report=lines.append)(normal(9, 256))
    assert "stays float" in lines[0]


def test_hidden_units_of_any_scale():
    scales = np.where(np.arange(256) % 16 == 3, 1000, 1).astype(np.float32)
    weights = weight(16, 256) * scales, tf.zeros(256), weight(256, 256) / scales[:, None]
    error, report = in_int8(mlp, normal(200, 16), *weights, weight(256, 32))
    assert error < 0.03 and "evened out" in report


def test_the_log_mel_of_a_pure_tone():
    angles = np.outer(np.arange(256), np.arange(128)) * 2 * np.pi / 256
    cosines, sines = (np.float32(f(angles) * np.hanning(256)[:, None]) for f in (np.cos, np.sin))
    bands = np.kron(np.eye(64), np.ones((2, 1))).astype(np.float32)

    def function(x, cosines, sines, bands, first, second):
        power = tf.square(x @ cosines) + tf.square(x @ sines)
        return tf.tanh(tf.math.log(power @ bands + 1e-3) @ first / 8) @ second

    tones = np.sin(np.outer(np.linspace(0.2, 2.5, 50), np.arange(256))).astype(np.float32)
    error, report = in_int8(
        function, tones, cosines, sines, bands, weight(64, 256), weight(256, 64)
    )
    assert error < 0.03 and "3  product: stays float, as a logarithm" in report


@pytest.mark.parametrize("score", [tf.identity, tf.sigmoid, tf.nn.softmax])
def test_a_router_chooses_as_in_float32(score):
    router, other, x = weight(256, 48), weight(256, 512, seed=2), normal(2000, 256)

    def function(x):
        x = x * tf.math.rsqrt(tf.reduce_mean(x * x, -1, keepdims=True))
        return tf.math.top_k(score(x @ router), 4).indices, x @ other

    chosen, y = bs.optimize(function, quantize="int8", report=None)(x)
    expected, exact = function(x)
    assert np.mean(chosen != expected) < 1e-3
    assert 1e-4 < np.linalg.norm(y - exact) / np.linalg.norm(exact) < 0.02


def test_a_residual_stream_that_starts_at_the_input_is_quantised():
    weights = [weight(64, 64, seed=seed) for seed in range(12)]

    def function(x, *weights):
        for each in weights:
            x += tf.tanh(x @ each)
        return x

    error, report = in_int8(function, normal(50, 64), *weights)
    assert error < 0.03 and "11  product: packed as int8" in report


def test_a_stream_with_something_added_to_it_is_quantised():
    weights = [weight(64, 64, seed=seed) for seed in range(12)]
    gains = np.linspace(0.2, 0.4, 64, dtype=np.float32)

    def function(x, *weights):
        x += tf.tanh(x)
        for each in weights:
            x += tf.nn.relu((x @ each) * gains - gains)
        return x

    error, report = in_int8(function, normal(50, 64), *weights)
    assert error < 0.03 and "11  product with its bias and relu: packed as int8" in report


@pytest.mark.parametrize("positive", [tf.square, tf.nn.softplus])
def test_the_root_of_what_cannot_be_negative_is_quantised(positive):
    weights = weight(256, 256), tf.zeros(256), weight(256, 256, seed=2), weight(256, 256, seed=3)
    error, report = in_int8(lambda *all: tf.sqrt(positive(mlp(*all))), normal(50, 256), *weights)
    assert error < 0.05 and "stays float" not in report


def test_a_conditional_and_a_narrow_gated_layer_are_quantised():
    def function(x, first, second, third):
        hidden = tf.tanh(x @ first)
        hidden = tf.cond(tf.reduce_sum(x) > 0, lambda: 2 * hidden, lambda: hidden)
        gate, up = tf.split(hidden @ second, 2, 1)
        return (gate * tf.sigmoid(gate) * up) @ third

    error, report = in_int8(
        function, normal(50, 64), weight(64, 64), weight(64, 128), weight(64, 64)
    )
    assert error < 0.03 and "2  product: packed as int8" in report


def test_a_constant_that_is_spread_over_the_batch_is_no_raw_input():
    token, first, second = weight(1, 1, 64), weight(64, 64), weight(64, 64, seed=2)
    lines = []

    def function(x):
        tokens = tf.broadcast_to(token, [tf.shape(x)[0], 1, 64])
        return tf.concat([tokens, x @ first], 1) @ second

    fast = bs.optimize(function, quantize="int8", report=lines.append)
    fast.get_concrete_function(tf.TensorSpec([None, 5, 64]))
    assert "1  product: packed as int8" in lines[0]


TABLE, COLUMN = normal(4096, 32), np.arange(32) == 5


@pytest.mark.parametrize(
    ("table", "reader"),
    [
        pytest.param(TABLE * np.float32([1000] + [1] * 31), tf.identity, id="one large column"),
        pytest.param(5 * TABLE + 1013, tf.identity, id="far from zero"),
        pytest.param(np.where(TABLE < 0.5, -1e9, TABLE), tf.nn.softmax, id="mostly masked"),
        pytest.param(np.where(TABLE < -4, -9999, TABLE), tf.identity, id="seldom masked"),
        pytest.param(
            np.where(COLUMN, 3 + TABLE / 100, TABLE),
            lambda y: y * np.float32(1 + 99 * COLUMN) - np.float32(300 * COLUMN),
            id="one column far from zero, and standardised",
        ),
        pytest.param(
            np.concatenate([np.where(TABLE < -2, -9999, TABLE), TABLE[:1] * 1e5]),
            tf.identity,
            id="masked, and one larger row",
        ),
        pytest.param(abs(TABLE), lambda y: tf.math.xlogy(1.0, y), id="xlogy"),
        pytest.param(abs(TABLE), tf.math.log, id="logarithm"),
        pytest.param(np.round(1000 * TABLE), lambda y: tf.cast(y, tf.int32), id="integers"),
    ],
)
def test_a_table_that_int8_would_harm_stays_float(table, reader):
    fast = bs.optimize(lambda ids: reader(tf.gather(table, ids)), quantize="int8", report=None)
    np.testing.assert_allclose(fast(tf.range(99)), reader(table[:99]), rtol=1e-6)


@pytest.mark.parametrize(
    "table",
    [TABLE, np.maximum(TABLE - 1, 0), np.where(COLUMN, 1 + TABLE / 1000, TABLE)],
    ids=["normal", "mostly zeros", "a steady column"],
)
def test_other_tables_are_quantised(table):
    lines = []
    fast = bs.optimize(lambda ids: tf.gather(table, ids), quantize="int8", report=lines.append)
    np.testing.assert_allclose(fast(tf.range(99)), table[:99], atol=0.02)
    assert "embedding: kept as int8" in lines[0]


@pytest.mark.parametrize("count", [2, 4, 7])
def test_a_few_examples_hold_the_tolerance(count):
    weights = weight(256, 256), tf.zeros(256), weight(256, 256, seed=2), weight(256, 32)
    offsets, x = 5 * normal(32), 1 + 0.05 * normal(count, 256)
    fast = bs.optimize(
        lambda x: mlp(x, *weights) + offsets,
        quantize="int8",
        examples=x,
        tolerance=0.01,
        report=None,
    )
    exact = f64(mlp(*map(to_float64, (x, *weights)))) + offsets
    assert np.linalg.norm(f64(fast(x)) - exact) < 0.01 * np.linalg.norm(exact - exact.mean(0))


def test_a_tolerance_needs_examples():
    with pytest.raises(ValueError, match="a tolerance needs examples"):
        bs.optimize(tf.identity, quantize="int8", tolerance=1e-3)


@pytest.mark.parametrize("has_embedding", [True, False])
def test_only_an_rnn_on_the_models_own_inputs_keeps_its_first_product_float(has_embedding):
    keras.utils.set_random_seed(0)
    first = [keras.Input([None], dtype="int32"), keras.layers.Embedding(50, 64)]
    first = first if has_embedding else [keras.Input([None, 64])]
    rnn = keras.layers.LSTM(512, return_sequences=True)
    model, lines = keras.Sequential([*first, rnn, keras.layers.Dense(2000)]), []
    x = np.arange(10, dtype="int32").reshape(2, 5) if has_embedding else normal(2, 5, 64)
    y = bs.optimize(model, quantize="int8", report=lines.append)(x)
    assert np.linalg.norm(y - model(x)) < 0.05 * np.linalg.norm(model(x))
    assert ("1  product: stays float, as it is a small one" in lines[0]) == (not has_embedding)
    assert ("own inputs" in lines[0]) == (not has_embedding)
