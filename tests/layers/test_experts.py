import keras
import numpy as np
import pytest
import scipy.special
import tensorflow as tf

import tf_blocksparse as bs

from .checks import assert_close, f64, normal, runs_natively

Experts = bs.layers.MixtureOfExperts
X = normal(3, 7, 20)


def every_expert(layer, x, weights):
    """In float64, with all experts computed for all tokens."""
    router, *first, down = weights
    probabilities = tf.nn.softmax(x @ router)
    kept = probabilities >= tf.sort(probabilities)[..., -layer.top_k, None]
    shares = probabilities * tf.cast(kept, x.dtype)
    shares /= tf.reduce_sum(shares, -1, keepdims=True) if layer.top_k > 1 else 1
    hidden = [tf.einsum("btd,edh->bteh", x, each) for each in first]
    hidden = layer.activation(hidden[0]) * (hidden[1] if layer.gated else 1)
    return tf.einsum("bteh,ehd,bte->btd", hidden, down, shares)


@pytest.mark.parametrize("jit_compile", [False, True])
@pytest.mark.parametrize(
    "options", [{}, {"top_k": 1, "activation": "tanh"}, {"top_k": 5, "gated": False}], ids=str
)
def test_results_and_gradients(options, jit_compile):
    keras.utils.set_random_seed(0)
    layer = Experts(5, 24, **options)
    layer.build(X.shape)

    def results(function, x, weights):
        with tf.GradientTape() as tape:
            tape.watch([x, *weights])
            y = function(x)
            loss = tf.reduce_sum(tf.sin(y))
        return [y, *tape.gradient(loss, [x, *weights])]

    own = [weight.value for weight in layer.weights]
    step = tf.function(lambda x: results(layer, x, own), jit_compile=jit_compile)
    with runs_natively("GroupedMatmul", "GroupedMatmulGrad"):
        actual = step(X)
    np.testing.assert_equal(*([y.numpy() for y in each] for each in (actual, step(X))))
    wide = [tf.constant(f64(weight)) for weight in own]
    exact = results(lambda x: every_expert(layer, x, wide), tf.constant(f64(X)), wide)
    for pair in zip(actual, exact, strict=True):
        assert_close(*pair)


def test_masked_tokens_are_left_out_of_the_balance_loss():
    layer, mask = Experts(4, 8, balance_loss=0.5), np.arange(7) < np.array([[7], [3], [0]])
    layer(X, mask=mask, training=True)
    probabilities = scipy.special.softmax(f64(X)[mask] @ f64(layer.router), 1)
    loads = np.bincount(np.argsort(probabilities)[:, -2:].ravel(), minlength=4) / mask.sum()
    assert_close(layer.losses[0], 0.5 * 4 * loads @ probabilities.mean(0))
    layer(X)
    assert not layer.losses


def test_a_mask_covers_the_axes_that_it_lacks():
    layer, x = Experts(5, 24), normal(3, 7, 2, 20)
    mask = np.arange(7)[None] < 4
    layer(x, mask=tf.constant(mask), training=True)
    (loss,) = layer.losses
    layer(x[:, :4], training=True)
    assert_close(loss, layer.losses[0])


def test_the_balance_loss_has_a_gradient_as_a_result_of_a_recomputed_function():
    layer = Experts(5, 24)
    layer.build(X.shape)

    def block(x):
        return layer(x, training=True), layer.losses[-1]

    def gradient(function):
        with tf.GradientTape() as tape:
            loss = function(tf.constant(X))[1]
        return tape.gradient(loss, layer.router)

    assert_close(tf.function(gradient)(tf.recompute_grad(block)), gradient(block))
    assert np.any(gradient(block))


def test_forward_mode_in_a_graph():
    layer, direction = Experts(5, 24), normal(*X.shape, seed=1)
    layer.build(X.shape)

    def tangent(function, dtype):
        x = tf.constant(X, dtype)
        with tf.autodiff.ForwardAccumulator(x, tf.constant(direction, dtype)) as accumulator:
            y = function(x)
        return accumulator.jvp(y)

    weights = [tf.constant(f64(w)) for w in layer.weights]
    exact = tangent(lambda x: every_expert(layer, x, weights), tf.float64)
    assert_close(tf.function(lambda: tangent(layer, tf.float32))(), exact)


def test_a_fused_activation_under_rematerialisation():
    with keras.RematScope("activations"):
        layer = Experts(5, 24, activation="gelu_tanh")
    y, plain = layer(X), Experts(5, 24, activation=lambda z: tf.nn.gelu(z, approximate=True))
    assert_close(y, every_expert(plain, f64(X), [f64(w) for w in layer.weights]))


@pytest.mark.parametrize("seed", [None, 3])
@pytest.mark.parametrize("name", ["GlorotUniform", "RandomNormal", "TruncatedNormal", "Orthogonal"])
def test_all_matrices_start_different_and_at_a_dense_layers_scale(name, seed):
    initializer = getattr(keras.initializers, name)(seed=seed)
    layer = Experts(4, 64, kernel_initializer=initializer)
    layer.build((64,))
    matrices = np.concatenate([layer.gate, layer.up, layer.down]).reshape(12, -1)
    assert abs(np.corrcoef(matrices) - np.eye(12)).max() < 0.15
    np.testing.assert_allclose(matrices.std(1), np.std(initializer((64, 64))), rtol=0.1)


def test_experts_differ_under_an_initializer_with_a_generator_of_its_own():
    layer = Experts(4, 64, kernel_initializer=tf.random_normal_initializer(seed=1))
    layer.build((64,))
    assert abs(np.corrcoef(layer.up.numpy().reshape(4, -1)) - np.eye(4)).max() < 0.15


def test_each_expert_starts_as_a_dense_layer_does():
    layer = Experts(16, 64)
    layer.build((None, 128))
    assert np.std(layer.up.numpy()) == pytest.approx((2 / (128 + 64)) ** 0.5, rel=0.02)
    assert abs(np.corrcoef(np.ravel(layer.up), np.ravel(layer.gate))[0, 1]) < 0.02


@pytest.mark.parametrize(("policy", "jit_compile"), [("float32", False), ("mixed_bfloat16", True)])
def test_trains_saves_and_serves(policy, jit_compile, tmp_path):
    keras.utils.set_random_seed(0)
    tokens = np.random.default_rng(0).integers(0, 9, (8, 5))
    with tf.distribute.MirroredStrategy(["CPU:0"]).scope():
        experts = Experts(4, 16, activation="gelu_tanh", dtype=policy)
        embedding = keras.layers.Embedding(9, 16, mask_zero=True)
        model = keras.Sequential([keras.Input([None]), embedding, experts, keras.layers.Dense(9)])
        loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
        model.compile(keras.optimizers.Adam(0.03), loss, jit_compile=jit_compile)
    losses = model.fit(tokens, tokens, epochs=20, verbose=0).history["loss"]
    assert losses[-1] < losses[0] / 4
    model.save(tmp_path / "model.keras")
    model.export(tmp_path / "served", verbose=False)
    served = tf.saved_model.load(tmp_path / "served")
    for same in keras.saving.load_model(tmp_path / "model.keras"), served.serve:
        assert_close(same(tokens[:3, :2]), model(tokens[:3, :2]))
    assert model(tokens[:0]).shape == (0, 5, 9)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: Experts(4, 8, 5), "top_k"),
        (lambda: Experts(0, 8), "num_experts"),
        (lambda: Experts(4, 8, balance_loss=-1), "balance_loss"),
        (lambda: Experts(4, 8).build((2, None)), "known number of input features"),
    ],
)
def test_bad_arguments(make, message):
    with pytest.raises(ValueError, match=message):
        make()
