import keras
import numpy as np
import pytest
import tensorflow as tf

from layers.checks import assert_close, f64, normal, randomize, runs_natively
from tf_blocksparse.layers import ResidualNormalization

X, RESIDUAL = normal(3, 5, 12), normal(3, 5, 12, seed=1)


def expected(layer, total):
    gamma, beta = (0 if w is None else f64(w) for w in (layer.gamma, layer.beta))
    rows = total.reshape(3, 5, layer.groups, -1)
    if layer.kind == "layer":
        rows = rows - rows.mean(-1, keepdims=True)
    epsilon = layer.epsilon or {"layer": 1e-5, "rms": 1e-6}[layer.kind]
    y = (rows / np.sqrt(np.mean(rows**2, -1, keepdims=True) + epsilon)).reshape(total.shape)
    y = y * (gamma + layer.gamma_offset if layer.scale else 1) + beta
    return np.maximum(y, 0) if layer.activation else y


@pytest.mark.parametrize(
    ("kind", "options", "weights"),
    [
        ("layer", {}, "gamma beta"),
        ("rms", {}, "gamma"),
        ("layer", {"center": False, "scale": False, "epsilon": 0.5}, ""),
        ("rms", {"center": True, "use_bias": True, "save": "output"}, "gamma beta bias"),
        ("layer", {"groups": 3, "gamma_offset": 1.0, "activation": "relu"}, "gamma beta"),
    ],
)
def test_values(kind, options, weights):
    layer = ResidualNormalization.from_config(ResidualNormalization(kind, **options).get_config())
    layer.build(X.shape)
    assert [weight.name for weight in randomize(layer).weights] == weights.split()
    assert all(getattr(layer, name) == value for name, value in options.items())
    biased = f64(X) + (f64(layer.bias) if layer.use_bias else 0)
    for inputs, total in [
        ((X, RESIDUAL), biased + RESIDUAL),
        (([X, RESIDUAL],), biased + RESIDUAL),
        ((X,), biased),
    ]:
        with runs_natively("Norm"):
            results = layer(*inputs)
        assert_close(results[0], expected(layer, total))
        assert_close(results[1], total)


def test_the_gain_starts_at_one_on_any_axes():
    layer = ResidualNormalization("rms", axis=[-1, 0], gamma_offset=1.0)
    y, _ = layer((X, RESIDUAL))
    assert layer.gamma.shape == (3, 12)
    total = f64(X) + RESIDUAL
    assert_close(y, total / np.sqrt(np.mean(total**2, (0, 2), keepdims=True) + 1e-6))


@pytest.mark.parametrize(
    ("policy", "residual", "total"),
    [
        ("mixed_bfloat16", "float32", "float32"),
        ("mixed_float16", "float16", "float16"),
        ("bfloat16", "float32", "float32"),
        ("float32", "bfloat16", "float32"),
        ("float64", "float32", "float64"),
    ],
)
def test_policies(policy, residual, total):
    layer = ResidualNormalization("layer", dtype=policy)
    symbolic = layer(keras.Input((5, 12)), keras.Input((5, 12), dtype=residual))
    inputs = tf.cast(X, layer.compute_dtype), tf.cast(RESIDUAL, residual)
    results = layer(*inputs)
    for outputs in (symbolic, results):
        assert [output.dtype for output in outputs] == [layer.compute_dtype, total]
    assert [output.shape for output in symbolic] == [(None, 5, 12)] * 2
    exact = f64(inputs[0]) + f64(inputs[1])
    assert_close(results[0], expected(layer, exact), layer.compute_dtype)
    assert_close(results[1], exact, total)


@pytest.mark.parametrize("jit_compile", [False, True])
def test_dropout_is_seeded_fresh_at_each_step_and_for_training_only(jit_compile):
    ones = tf.ones((100, 64))

    def totals():
        layer = ResidualNormalization("rms", dropout=0.25, seed=1)
        np.testing.assert_array_equal(layer(ones, ones)[1], 2 * ones)
        step = tf.function(lambda x: layer(x, x, training=True)[1], jit_compile=jit_compile)
        return f64(step(ones)), f64(step(ones))

    first, second = totals()
    np.testing.assert_allclose(np.unique(first), [1, 1 + 4 / 3], rtol=1e-4)
    assert np.mean(first == 1) == pytest.approx(0.25, abs=0.03)
    assert (first != second).any()
    np.testing.assert_array_equal(totals(), (first, second))


@pytest.mark.parametrize("paired", [False, True])
def test_both_outputs_carry_the_mask(paired):
    ids = keras.Input([3], dtype="int32")
    x, layer = keras.layers.Embedding(5, 4, mask_zero=True)(ids), ResidualNormalization("rms")
    model = keras.Model(ids, layer([x, x]) if paired else layer(x, x))
    for output in model(np.array([[3, 1, 0]])):
        np.testing.assert_array_equal(output._keras_mask, [[True, True, False]])


@pytest.mark.parametrize(
    ("options", "inputs", "message"),
    [
        ({"kind": "batch"}, (X,), "kind must be .* got 'batch'"),
        ({"dropout": 1.0}, (X,), "dropout .* got 1.0"),
        ({"axis": 3}, (X,), r"axis .* got 3 for shape \(3, 5, 12\)"),
        ({"groups": 5}, (keras.Input([12]),), "groups"),
        ({}, ([X, X, X],), "got 3 inputs"),
        ({}, (X, X[0]), "residual"),
    ],
)
def test_bad_arguments(options, inputs, message):
    with pytest.raises((ValueError, tf.errors.InvalidArgumentError), match=message):
        ResidualNormalization(**{"kind": "rms", **options})(*inputs)


def test_a_scaled_input_of_a_functional_model():
    layer, inputs = ResidualNormalization("layer"), [keras.Input([5, 12]) for _ in range(2)]
    model = keras.Model(inputs, layer(inputs[0] * 3.0, residual=inputs[1] * 2.0))
    assert_close(model([X, RESIDUAL])[0], expected(layer, 3 * f64(X) + 2 * f64(RESIDUAL)))


def test_relu_under_rematerialisation():
    with keras.RematScope("activations"):
        layer = ResidualNormalization("rms", activation="relu")
    assert_close(layer(X)[0], expected(layer, f64(X)))
