"""A batch norm's statistics guide the rounding of int8 kernels."""

import keras
import numpy as np
import pytest
import tensorflow as tf

import tf_blocksparse as bs
from layers.checks import f64, runs_natively
from tf_blocksparse.layouts._rounding import round_to_int8_grid

WIDTH = 128


def in_keras_arithmetic(x, *parameters):
    gain, offset, mean, variance = map(tf.constant, parameters)
    return keras.ops.batch_normalization(x, mean, variance, -1, offset, gain, 1e-5)


def in_one_op(x, *parameters):
    return tf.compat.v1.nn.fused_batch_norm(x, *parameters, epsilon=1e-5, is_training=False)[0]


def folded(x, *parameters):
    """As a converter leaves it, with no trace of the statistics."""
    gain, offset, mean, variance = parameters
    factor = gain / np.sqrt(variance + 1e-5)
    return x * factor + (offset - mean * factor)


def network(rng, x):
    """Three layers whose channels differ in mean, and whose statistics are those of `x`."""
    layers = []
    for _ in range(3):
        kernel = np.float32(rng.normal(size=(1, 1, WIDTH, WIDTH)))
        z = f64(x) @ kernel[0, 0]
        gain, offset = rng.uniform(0.2, 1, WIDTH), rng.normal(size=WIDTH) * 1.5
        parameters = np.float32([gain, offset, z.mean((0, 1, 2)), z.var((0, 1, 2))])
        layers.append((kernel, parameters))
        x = np.maximum(folded(z, *parameters), 0)
    return layers


def apply(layers, batch_norm, x):
    for kernel, parameters in layers:
        z = tf.nn.conv2d(x, tf.cast(kernel, x.dtype), 1, "SAME")
        x = tf.nn.relu(batch_norm(z, *parameters.astype(x.dtype.name)))
    return x


def error_of_means(layers, batch_norm, x):
    """A mean over positions, as before a classifier, leaves mostly the error of the weights."""
    fast = bs.optimize(
        lambda x: apply(layers, batch_norm, x), quantize="int8", target="cpu", report=None
    )
    with runs_natively("PackedConv"):
        y = f64(fast(x))
    exact = f64(apply(layers, folded, tf.constant(x, tf.float64)))
    assert np.linalg.norm(y - exact) < 0.05 * np.linalg.norm(exact)
    return np.linalg.norm((y - exact).mean((0, 1, 2)))


@pytest.mark.parametrize("batch_norm", [in_keras_arithmetic, in_one_op])
def test_statistics_reduce_the_error(batch_norm):
    rng = np.random.default_rng(0)
    x = np.float32(rng.normal(size=(4, 24, 24, WIDTH)))
    layers = network(rng, x)
    assert error_of_means(layers, batch_norm, x) < 0.6 * error_of_means(layers, folded, x)


@pytest.mark.parametrize(
    ("row", "value"),
    [(0, 0.0), (0, -1.0), (0, 1e-20), (1, -1e4), (2, 0.0), (3, 1e30)],
    ids=["no gain", "negative gain", "tiny gain", "never active", "wrong mean", "huge variance"],
)
def test_odd_statistics_do_no_harm(row, value):
    rng = np.random.default_rng(1)
    x = np.float32(rng.normal(size=(2, 16, 16, WIDTH)))
    layers = network(rng, x)
    for _, parameters in layers[:2]:
        parameters[row, ::3] = value
    assert error_of_means(layers, in_one_op, x) < 2 * error_of_means(layers, folded, x)


def test_equal_outputs_with_next_to_no_variance():
    """Fitting the inputs' means to those must not meet a singular system."""
    rng = np.random.default_rng(3)
    x = np.float32(rng.normal(size=(2, 16, 16, WIDTH)))
    layers = network(rng, x)
    kernel, parameters = layers[1]
    kernel[..., :8], parameters[:, :8] = kernel[..., :1], [[1e-3], [0.5], [0], [1e-30]]
    assert error_of_means(layers, in_one_op, x) < 2 * error_of_means(layers, folded, x)


def test_an_offset_that_only_looks_like_a_batch_norm():
    """Its first term has a number for each group of features, and not for each feature."""
    rng = np.random.default_rng(4)
    shapes = (3, 40), (40, 4, 8), (4, 1), (4, 8), (4, 8)
    x, weight, offset, mean, variance = (np.float32(rng.uniform(1, 2, each)) for each in shapes)

    def layer(x):
        factor = tf.math.rsqrt(tf.constant(variance))
        return tf.einsum("bi,igf->bgf", x, weight) * factor + (tf.constant(offset) - factor * mean)

    exact = (np.einsum("bi,igf->bgf", f64(x), weight) - mean) / np.sqrt(f64(variance)) + offset
    np.testing.assert_allclose(bs.optimize(layer, report=None)(x), exact, rtol=1e-5)


@pytest.mark.parametrize("taps", [(1, 1), (3, 3), (5,)])
def test_a_weight_moves_only_to_the_step_on_its_other_side(taps):
    rng = np.random.default_rng(2)
    kernel = np.float32(rng.normal(size=(*taps, 48, 70)) * (rng.random((48, 70)) < 0.7))
    inputs = np.maximum(rng.normal(size=(500, 6)) @ rng.normal(size=(6, 48)) + 1, 0)
    moments = np.float32(inputs.T @ inputs / len(inputs) + np.eye(48))
    scales = abs(kernel).reshape(-1, 70).max(0) / 127
    guided, plain = (
        (f64(round_to_int8_grid(kernel, each)) - kernel) / scales for each in (moments, None)
    )
    steps = kernel / scales + guided
    np.testing.assert_allclose(steps, np.rint(steps), atol=1e-3)
    np.testing.assert_allclose(abs(steps).reshape(-1, 70).max(0), 127, atol=1e-3)
    assert abs(guided).max() < 1 and not guided[kernel == 0].any()
    guided, plain = (inputs @ each.reshape(-1, 48, 70).sum(0) for each in (guided, plain))
    assert np.linalg.norm(guided) < 0.7 * np.linalg.norm(plain)
