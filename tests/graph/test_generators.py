"""`optimize` on what U-Nets and generators have: transposed convolutions and group norms."""

import re

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers

import tf_blocksparse as bs
from kernels import dense
from kernels.checks import case_id, pairwise
from layers.checks import assert_close, f64, normal, runs_natively

from .checks import ops_of, rewritten
from .test_images import in_float64, kernel, trained, work_of


def scattered(x, weights, strides, shape, crops):
    """A transposed convolution in float64: each input adds the kernel to the result."""
    x, weights = f64(x), f64(weights)
    y = np.zeros((len(x), *(size + 20 for size in shape), weights.shape[-2]))
    for tap in np.ndindex(weights.shape[:-2]):
        places = zip(tap, x.shape[1:-1], strides, strict=True)
        y[:, *(slice(t, t + n * s, s) for t, n, s in places)] += x @ weights[tap].T
    return y[:, *(slice(crop, crop + size) for crop, size in zip(crops, shape, strict=True))]


@pytest.mark.parametrize("seed", range(40))
def test_random_transposed_convolutions(seed):
    rng = np.random.default_rng(seed)
    rank, padding = rng.integers(1, 4), rng.choice(["SAME", "VALID"])
    taps, strides, given = rng.integers(1, [[6], [5], [5]], (3, rank))
    spare = rng.integers(0, strides)  # A strided convolution would give several sizes the same one.
    shape = (given - 1) * strides + (1 if padding == "SAME" else taps) + spare
    crops = np.maximum((given - 1) * strides + taps - shape, 0) // 2
    inputs, outputs = rng.choice([3, 16, 32], 2)
    x, weights = normal(2, *given, inputs), kernel(*taps, outputs, inputs)

    def layer(x):
        whole = [2, *map(int, shape), int(outputs)]
        return tf.nn.conv_transpose(x, weights, whole, strides.tolist(), str(padding))

    with runs_natively("PackedConv"):
        y = bs.optimize(layer, report=None)(x)
    assert_close(y, scattered(x, weights, strides, shape, crops))


def test_a_transposed_convolution_with_explicit_padding():
    x, weights = normal(2, 4, 5, 16), kernel(4, 3, 16, 16)
    pads = [(0, 0), (1, 1), (2, 0), (0, 0)]
    fast = bs.optimize(lambda x: tf.nn.conv2d_transpose(x, weights, [2, 8, 9, 16], 2, pads))
    with runs_natively("PackedConv"):
        assert_close(fast(x), scattered(x, weights, (2, 2), (8, 9), (1, 2)))


def test_a_size_that_is_an_input_leaves_the_transposed_convolution():
    def layer(x, like, weights):
        return tf.nn.conv2d_transpose(x, weights, tf.shape(like), 2)

    inputs = [normal(2, 4, 4, 16), normal(2, 7, 8, 16)]
    report = rewritten(layer, inputs, [kernel(3, 3, 16, 16)], unknown=(0, 1, 2))
    assert "its size does not follow" in report


def decoder(rank, padding, taps):
    up = getattr(layers, f"Conv{rank}DTranspose")
    x = inputs = keras.Input([*[None] * rank, 16])
    for _ in range(2):
        x = layers.ReLU()(layers.BatchNormalization()(up(16, taps, 2, padding)(x)))
    return keras.Model(inputs, up(3, 3, 1, padding)(x))


@pytest.mark.parametrize(
    "case", pairwise(rank=[1, 2, 3], padding=["same", "valid"], taps=[2, 3, 4]), ids=case_id
)
def test_a_decoder_of_any_size(case):
    model = trained(decoder(**case))
    fast = bs.optimize(model, report=None)
    for shape in (2, 3, 2, 4), (1, 1, 4, 1):
        x = normal(*shape[: case["rank"] + 1], 16)
        assert_close(fast(x), in_float64(lambda: decoder(**case), model, x))
    work = work_of(fast)
    assert work.count("PackedConv") == 3 and not any(
        "Backprop" in op or op == "Relu" for op in work
    )


def test_the_gradient_of_a_decoder():
    model, x = trained(decoder(2, "same", 4)), tf.constant(normal(2, 3, 4, 16))
    gradients = []
    for function in bs.optimize(model, report=None), model:
        with tf.GradientTape() as tape:
            tape.watch(x)
            loss = tf.reduce_sum(tf.sin(function(x)))
        gradients.append(tape.gradient(loss, x))
    assert_close(*gradients)


@pytest.mark.parametrize(
    "case",
    pairwise(rank=[1, 2, 3], groups=[1, 4, 24], affine=[True, False], activation=[None, "silu"]),
    ids=case_id,
)
def test_keras_group_norm(case):
    norm = layers.GroupNormalization(case["groups"], center=case["affine"], scale=case["affine"])
    inputs = keras.Input([*[None] * case["rank"], 24])
    model = trained(keras.Model(inputs, layers.Activation(case["activation"])(norm(inputs))))
    x, fast = 3 + normal(2, *(5, 3, 2)[: case["rank"]], 24), bs.optimize(model, report=None)
    exact = dense.group_norm(x, *(model.get_weights() or (1, 0)), case["groups"], norm.epsilon)
    with runs_natively("GroupNorm"):
        assert_close(fast(x), dense.activate(exact, case["activation"] or "none")[0])
    assert not {"Mean", "Mul", "Sigmoid"} & set(ops_of(fast))


def by_moments(x, gain, axes=(1, 2), variance_axes=None):
    mean = tf.reduce_mean(x, axes, keepdims=True)
    variance = tf.nn.moments(x, variance_axes or axes, keepdims=True)[1]
    return tf.nn.batch_normalization(x, mean, variance, gain, gain, 2.0**-10)


def by_weighted_moments(x, gain, weights):
    mean, variance = tf.nn.weighted_moments(x, [1, 2], weights, keepdims=True)
    return tf.nn.batch_normalization(x, mean, variance, gain, gain, 2.0**-10)


def in_groups(x, shape):
    return tf.reshape(x, [-1, *shape])


SPELLINGS = {
    "moments": by_moments,
    "a quotient": lambda x, g: (
        (d := x - tf.reduce_mean(x, (1, 2), True))
        / (tf.reduce_mean(d * d, (1, 2), True) + 1) ** 0.5
    ),
    "a gain for each group": lambda x, g: by_moments(
        in_groups(x, (5, 3, 4, 4)), g[:4, None], (1, 2, 4)
    ),
    "a gain that groups share": lambda x, g: by_moments(in_groups(x, (15, 4, 4)), g[:4], (1, 3)),
    "interleaved groups": lambda x, g: by_moments(in_groups(x, (15, 2, 8)), g[:8], (1, 2)),
    "weights of one": lambda x, g: by_weighted_moments(x, g, tf.ones_like(x)),
    "a scale of one in a silu": lambda x, g: tf.nn.silu(by_moments(x, g)),
    "a result and its negative": lambda x, g: [y := by_moments(x, g), -y],
    "a second reader": lambda x, g: [y := by_moments(x, g), tf.nn.relu(y)],
}
NEAR_MISSES = {
    "one of two axes": lambda x, g: by_moments(x, g, (1,)),
    "the batch too": lambda x, g: by_moments(x, g, (0, 1, 2)),
    "two sets of axes": lambda x, g: by_moments(x, g, (1,), (1, 2)),
    "real weights": lambda x, g: by_weighted_moments(x, g, tf.ones_like(x) + x * x),
    "no centring": lambda x, g: x * tf.math.rsqrt(tf.reduce_mean(x * x, (1, 2), True) + 1),
    "a gain for each position": lambda x, g: by_moments(x, g[:3, None]),
    "an epsilon outside": lambda x, g: (
        (x - tf.reduce_mean(x, (1, 2), True)) / (tf.math.reduce_std(x, (1, 2), True) + 1)
    ),
}


@pytest.mark.parametrize("name", SPELLINGS | NEAR_MISSES)
def test_other_spellings_of_group_norm(name):
    function = (SPELLINGS | NEAR_MISSES)[name]
    report = rewritten(function, [1 + normal(2, 5, 3, 16)], [tf.Variable(normal(16, seed=3))])
    assert (bool(re.search("norm( with silu)?: fused", report))) == (name in SPELLINGS)
    assert name in NEAR_MISSES or "norm: left" not in report


@pytest.mark.parametrize("is_masked", [False, True])
@pytest.mark.parametrize("size", [4, None])
def test_attention_over_an_image(size, is_masked):
    def build():
        x, mask = keras.Input([size, size, 16]), None
        if is_masked:  # Some queries see no key.
            mask = x[:, :, :, None, None, 0] + x[:, None, None, :, :, 1] > 1
        return keras.Model(x, layers.MultiHeadAttention(2, 8)(x, x, attention_mask=mask))

    model, x = trained(build()), normal(2, 4, 4, 16)
    with runs_natively("Attention"):
        assert_close(bs.optimize(model, report=None)(x), in_float64(build, model, x))


def test_a_softmax_by_logsumexp_whose_hidden_rows_are_kept_is_left():
    """There the formula rounds each weight to 1, where a softmax gives their mean."""

    def weights(q, mask):
        scores = tf.where(mask, tf.matmul(q, q, transpose_b=True), -1e9)
        return tf.where(mask, 0.0, tf.exp(scores - tf.reduce_logsumexp(scores, -1, True)))

    q, mask = normal(4, 8), np.tri(4, k=-1, dtype=bool)
    assert_close(bs.optimize(weights, report=None)(q, mask), weights(q, mask))
