"""`optimize` on the leaky relus and PReLUs that follow convolutions."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers

import tf_blocksparse as bs
from layers.checks import assert_close, normal

from .checks import assert_matches_with_gradient_and_xla, copy_in_float64, rewritten
from .test_chains import X, conv
from .test_images import kernel, normed, trained, work_of

SLOPES = normal(8, seed=2)  # Some slopes are negative.
ACTIVATIONS = {
    "leaky_relu": lambda: layers.LeakyReLU(0.125),
    "prelu": lambda: layers.PReLU(keras.initializers.RandomUniform(-1, 1, 0), shared_axes=[1, 2]),
}


def network(activation):
    """With every op that takes slopes, and one convolution that also takes a residual."""

    def activated(x):
        return activation()(normed(x))

    inputs = keras.Input([None, None, 8])
    x = activated(layers.Conv2D(16, 3, padding="same")(inputs))
    x = activated(layers.DepthwiseConv2D(2, padding="same")(x))
    y = activated(layers.DepthwiseConv2D(3, padding="same")(activated(layers.Conv2D(40, 1)(x))))
    return keras.Model(inputs, activation()(x + layers.Conv2D(16, 1)(y)))


@pytest.mark.parametrize("name", ACTIVATIONS)
def test_convolutions_take_them_in(name, tmp_path):
    model, x = trained(network(ACTIVATIONS[name])), tf.constant(X)
    exact = copy_in_float64(lambda: network(ACTIVATIONS[name]), model)
    lines = []
    fast = bs.optimize(model, report=lines.append)
    expected = assert_matches_with_gradient_and_xla(fast, exact, x, "ExpandedDepthwiseConv")
    ops = ["PackedConv", "DepthwiseConv", "ExpandedDepthwiseConv", "PackedConv"]
    assert sorted(work_of(fast, x)) == sorted(ops)
    assert f"a residual and {name}" in "\n".join(lines)
    fast.export(tmp_path)
    assert_close(tf.saved_model.load(tmp_path).serve(x), expected)
    with bs.portable():
        assert_close(tf.function(bs.optimize(model, report=None))(x), expected)


@pytest.mark.parametrize("name", ACTIVATIONS)
def test_the_gradient_at_zero_is_that_of_the_stock_ops(name):
    inputs, x = keras.Input(X.shape[1:]), tf.zeros(X.shape)
    model = keras.Model(inputs, inputs + ACTIVATIONS[name]()(layers.Conv2D(8, 1)(inputs)))
    lines = []
    with tf.GradientTape(persistent=True) as tape:
        tape.watch(x)
        y, expected = bs.optimize(model, report=lines.append)(x), model(x)
    assert f"{name}: packed" in "\n".join(lines)
    assert_close(tape.gradient(y, x), tape.gradient(expected, x))


@pytest.mark.parametrize("policy", ["mixed_float16", "mixed_bfloat16"])
@pytest.mark.parametrize("name", ACTIVATIONS)
def test_mixed_precision(name, policy):
    def build():
        x = keras.Input(X.shape[1:])
        return keras.Model(x, ACTIVATIONS[name]()(layers.Conv2D(8, 3)(x)))

    keras.config.set_dtype_policy(policy)
    try:
        model = trained(build())
    finally:
        keras.config.set_dtype_policy("float32")
    fast = bs.optimize(model, report=None)
    assert_close(fast(X), copy_in_float64(build, model)(np.float64(X)), model.compute_dtype)
    assert set(work_of(fast, X)) == {"Cast", "PackedConv"}


def test_a_convolution_that_stays_a_stock_op_keeps_its_slopes():
    def multiplied(x, filters):
        return tf.nn.leaky_relu(tf.nn.depthwise_conv2d(x, filters, [1] * 4, "SAME"), 0.25)

    assert "leaky_relu: left" in rewritten(multiplied, [X], [kernel(3, 3, 8, 2)])


NEAR_MISSES = {
    "a scaled positive part": lambda y: 2 * tf.nn.relu(y) - SLOPES * tf.nn.relu(-y),
    "a shifted negative part": lambda y: tf.nn.relu(y) - SLOPES * tf.nn.relu(1e-3 - y),
    "maxima": lambda y: tf.maximum(y, 0) - SLOPES * tf.maximum(-y, 0),
    "an offset": lambda y: (tf.nn.relu(y) + 1e-3) - SLOPES * tf.nn.relu(-y),
    "slopes along the width": lambda y: tf.nn.relu(y) - SLOPES[:5, None] * tf.nn.relu(-y),
    "a part that is also a result": lambda y: (z := tf.nn.relu(y), z - SLOPES * tf.nn.relu(-y)),
    "an input that is also a result": lambda y: (y, tf.nn.leaky_relu(y, 0.25)),
}


@pytest.mark.parametrize("name", NEAR_MISSES)
def test_near_misses_stay_apart(name):
    report = rewritten(lambda x: NEAR_MISSES[name](conv(x)), [X])
    assert "prelu" not in report
    assert "leaky_relu" not in report
