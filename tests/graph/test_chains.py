"""`optimize` on the elementwise ops that no product or convolution takes in."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers

import tf_blocksparse as bs
from layers.checks import assert_close, normal, randomize, runs_natively

from .checks import (
    assert_matches_with_gradient_and_xla,
    copy_in_float64,
    ops_of,
    rewritten,
    to_float64,
    weight,
)
from .test_images import kernel, work_of

FUSED, OURS = "elementwise ops on images: fused", "TfBlocksparseElementwise"
X = normal(2, 6, 5, 8)
KERNEL = kernel(3, 3, 8, 8)
ACTIVATIONS = {
    "leaky relu": lambda: layers.LeakyReLU(0.1),
    "prelu": lambda: layers.PReLU(shared_axes=[1, 2]),
    "prelu for each position": layers.PReLU,
    "prelu for each column": lambda: layers.PReLU(shared_axes=[1]),
    "elu": layers.ELU,
    "steep elu": lambda: layers.ELU(1.5),
    "relu with a threshold": lambda: layers.ReLU(3, 0.25, 0.5),
    **{
        name: lambda name=name: layers.Activation(name)
        for name in ("hard_sigmoid", "mish", "selu", "sigmoid", "softplus", "softsign", "tanh")
    },
}


def conv(x):
    return tf.nn.conv2d(x, tf.cast(KERNEL, x.dtype), 1, "SAME")


def block(activation):
    x = keras.Input(X.shape[1:])
    return keras.Model(x, layers.add([x, activation()(layers.Conv2D(8, 3, padding="same")(x))]))


@pytest.mark.parametrize("name", ACTIVATIONS)
def test_an_activation_and_the_sum_after_it_are_one_op(name):
    model = block(ACTIVATIONS[name])
    randomize(model)
    exact, x = copy_in_float64(lambda: block(ACTIVATIONS[name]), model), tf.constant(X)
    fast = bs.optimize(model, report=None)
    assert_matches_with_gradient_and_xla(fast, exact, x, "Elementwise")
    assert set(work_of(fast, x)) == {"PackedConv", "Elementwise"}
    assert ops_of(fast, x).count(OURS) == 1


@pytest.mark.parametrize("name", ACTIVATIONS)
def test_the_gradient_at_zero_is_that_of_the_stock_ops(name):
    model, x = randomize(block(ACTIVATIONS[name])), tf.zeros(X.shape)
    model.layers[1].bias.assign(np.zeros(8))
    with tf.GradientTape(persistent=True) as tape:
        tape.watch(x)
        y, expected = bs.optimize(model, report=None)(x), model(x)
    assert_close(tape.gradient(y, x), tape.gradient(expected, x))


def test_a_leaky_relu_that_follows_no_convolution():
    assert f"1  {FUSED}" in rewritten(lambda x: conv(tf.nn.leaky_relu(x * x - 1, 0.25)), [X])


@pytest.mark.parametrize("policy", ["mixed_float16", "mixed_bfloat16"])
def test_mixed_precision(policy):
    keras.config.set_dtype_policy(policy)
    try:
        model = block(ACTIVATIONS["prelu for each column"])
    finally:
        keras.config.set_dtype_policy("float32")
    randomize(model)
    with runs_natively("Elementwise"):
        y = bs.optimize(model, report=None)(X)
    exact = copy_in_float64(lambda: block(ACTIVATIONS["prelu for each column"]), model)(
        np.float64(X)
    )
    assert_close(y, exact, y.dtype.name)


def test_a_vector_for_each_image():
    """As squeeze-and-excitation has before a residual sum."""

    def excited(x):
        y = conv(x)
        return tf.nn.relu(x + y * tf.sigmoid(tf.reduce_mean(y, [1, 2], True)))

    assert f"1  {FUSED}" in rewritten(excited, [X], unknown=(0, 1, 2))
    assert "Mul" not in ops_of(bs.optimize(excited, report=None), X)


def test_a_value_that_others_read_is_computed_once():
    def both(x):
        y = tf.nn.elu(conv(x))
        return y * y, tf.abs(y) - x

    assert f"3  {FUSED}" in rewritten(both, [X])


def test_a_chain_too_large_for_one_op_is_cut():
    def long(x):
        y = tf.add_n([tf.tanh(conv(x * factor)) for factor in (1, 2, 3)])
        for index in range(40):
            y = tf.tanh(y) + conv(x + index % 6)
        return y

    assert FUSED in rewritten(long, [X])


def test_images_that_may_broadcast_stay_apart():
    fast = bs.optimize(lambda x, other: tf.nn.elu(conv(x) * other), report=None)
    concrete = fast.get_concrete_function(*[tf.TensorSpec([None, None, None, 8])] * 2)
    for other in X, X[:1], X[:, :1], X[:, :1, :1]:
        exact = tf.nn.elu(conv(np.float64(X)) * other)
        assert_close(concrete(tf.constant(X), tf.constant(other)), exact)


def test_a_division_by_a_variable_stays_exact():
    divisor = tf.Variable(49.0)
    fast = bs.optimize(lambda x: tf.maximum(tf.tanh(conv(x)), x) / divisor, report=None)
    with runs_natively("Elementwise"):
        np.testing.assert_array_equal(fast(np.full_like(X, 49)), 1)


@pytest.mark.parametrize("target", ["gpu", "stock"])
def test_other_targets_keep_stock_ops(target):
    fast = bs.optimize(lambda x: tf.nn.elu(conv(x)), target=target, report=None)
    assert OURS not in ops_of(fast, X)


def turned_by_stacking(x):
    first, second = tf.split(x, 2, -1)
    return tf.reshape(tf.stack([-second, first], -2), tf.shape(x))


def rotary(turned, has_heads_first=False):
    def layer(x):
        positions = tf.cast(tf.range(tf.shape(x)[2 if has_heads_first else 1]), x.dtype)
        angles = positions[:, None] * np.tile([1, 0.5, 0.25, 0.125], 2)
        angles = angles if has_heads_first else angles[:, None]
        return x * tf.cos(angles) + turned(x) * tf.sin(angles)

    return layer


@pytest.mark.parametrize("has_heads_first", [False, True])
@pytest.mark.parametrize(
    "turned",
    [
        turned_by_stacking,
        lambda x: tf.concat([-x[..., 4:], x[..., :4]], -1),
        lambda x: tf.concat([x[:, :, :, -4:], -x[..., 0:-4]], 3),
    ],
)
def test_a_rotary_embedding(turned, has_heads_first):
    layer = rotary(turned, has_heads_first)
    assert "1  rotary embedding: fused" in rewritten(layer, [X], unknown=(0, 1, 2))
    fast, x = bs.optimize(layer, report=None), tf.constant(X)
    assert work_of(fast, x) == ["Elementwise"]
    with tf.GradientTape(persistent=True) as tape, runs_natively("Elementwise"):
        tape.watch(x)
        y, expected = fast(x), layer(to_float64(x))
    assert_close(tape.gradient(y, x), tape.gradient(expected, x))
    assert_close(tf.function(fast, jit_compile=True)(x), expected)


@pytest.mark.parametrize(
    "turned",
    [
        lambda x: tf.concat([-x[..., :4], x[..., 4:]], -1),
        lambda x: tf.concat([-x[..., 3:], x[..., :3]], -1),
        lambda x: tf.concat([-x[..., 4:], x[..., 3::-1]], -1),
        lambda x: tf.concat([-x[..., 4:], x[::-1, ..., :4]], -1),
        lambda x: tf.concat([-x[..., 4:], tf.sin(x)[..., :4]], -1),
        lambda x: tf.concat([-x[:, 3:], x[:, :3]], 1),
        lambda x: tf.reshape(tf.stack([-x[..., 4:], x[..., :4]], -1), tf.shape(x)),
        lambda x: tf.reshape(tf.stack([-x[..., 1::2], x[..., ::2]], -1), tf.shape(x)),
        lambda x: tf.reshape(tf.stack(tf.split(x, 2, -1)[::-1], 2), tf.shape(x)),
        lambda x: tf.concat(tf.split(x, 4, -1)[::-1], -1),
    ],
)
def test_other_rearrangements_are_not_taken_for_one(turned):
    assert "rotary" not in rewritten(rotary(turned), [X])


@pytest.mark.parametrize(("width", "is_fused"), [(256, True), (64, False)])
def test_the_gate_of_a_feed_forward_network(width, is_fused):
    def gated(x, gate, up):
        return tf.nn.silu(x @ gate) * (x @ up)

    weights = [weight(32, width, seed=seed) for seed in (1, 2)]
    assert ("gate: fused" in rewritten(gated, [normal(5, 32)], weights)) == is_fused


# All are continuous, so that rounding cannot make a result jump.
UNARY = (tf.abs, tf.negative, tf.nn.elu, tf.nn.relu, tf.nn.relu6, tf.nn.selu, tf.nn.softplus)
UNARY += (tf.nn.softsign, tf.sigmoid, tf.sin, tf.square, tf.tanh)
BINARY = (
    *(tf.add, tf.maximum, tf.minimum, tf.multiply, tf.subtract),
    lambda a, b: a / (tf.abs(b) + 1),
    lambda a, b: tf.nn.leaky_relu(a, -0.5) + b,
    lambda a, b: tf.where(a < b, a, b),
    lambda a, b: tf.where(a >= b, a - b, (b - a) * 2),
    lambda a, b: tf.cast(a <= b, a.dtype) * (a - b),
)
SHAPES = (), (8,), (1, 1, 1, 8), (5, 8), (6, 5, 8), (5, 1), (6, 1, 8)


@pytest.mark.parametrize("seed", range(40))
def test_random_chains(seed):
    def network(x):
        rng, values = np.random.default_rng(seed), [x, conv(x)]

        def pick(options):
            return options[rng.integers(len(options))]

        def operand():
            constant = tf.cast(np.float32(rng.normal(size=pick(SHAPES))), x.dtype)
            image = pick(values)
            means = [tf.reduce_mean(image, axes, True) for axes in ([1, 2], [3])]
            return pick([image, image, conv(image), constant, constant, *means])

        for _ in range(12):
            operands = [pick(values[-2:]), operand()][:: pick([1, -1])]
            values.append(pick(UNARY)(pick(BINARY)(*operands)) / 2)
        return [values[-1] * values[1], pick(values) + x]

    assert FUSED in rewritten(network, [X])
