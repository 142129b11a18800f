"""The two drop-in layers, against the Keras layers that define them."""

import keras
import numpy as np
import pytest
import tensorflow as tf

import tf_blocksparse as bs
from layers.checks import assert_close, f64, normal, randomize, runs_natively

NAMES = ["LayerNormalization", "RMSNormalization"]
SHAPE = (3, 4, 6, 6)


def ours_and_stock(name, **options):
    ours, stock = (
        getattr(layers, name)(name="n", **options) for layers in (bs.layers, keras.layers)
    )
    for layer in (ours, stock):
        layer.build(SHAPE)
        randomize(layer)
    assert isinstance(ours, type(stock))
    assert ours.get_config() == stock.get_config()
    assert [(w.name, w.shape) for w in ours.weights] == [(w.name, w.shape) for w in stock.weights]
    return ours, stock


def value_and_gradients(layer, x):
    with tf.GradientTape() as tape:
        tape.watch(x)
        y = layer(x)
    dy = tf.cast(tf.cast(normal(*SHAPE, seed=1), tf.bfloat16), y.dtype)
    return [y, *tape.gradient(y, [x, *layer.trainable_weights], dy)]


def assert_same(ours, stock, x, dtype="float32"):
    results = (value_and_gradients(layer, x) for layer in (ours, stock))
    for actual, expected in zip(*results, strict=True):
        assert actual.dtype == expected.dtype
        assert_close(actual, expected, dtype)


@pytest.mark.parametrize(
    ("name", "options"),
    [
        *((name, {}) for name in NAMES),
        *((name, {"epsilon": epsilon}) for name in NAMES for epsilon in (0.5, None)),
        *(("RMSNormalization", {"axis": axis}) for axis in (3, [2, 3], (-1, -3, -2))),
        *(("LayerNormalization", {"axis": axis}) for axis in (0, 1, [2, 3], (3, 1), [-1, 1])),
        ("LayerNormalization", {"center": False}),
        ("LayerNormalization", {"scale": False}),
        ("LayerNormalization", {"center": False, "scale": False}),
    ],
)
def test_matches_keras(name, options):
    with runs_natively("Norm", "NormGrad"):
        assert_same(*ours_and_stock(name, **options), tf.constant(normal(*SHAPE) + 1))


@pytest.mark.filterwarnings("ignore:You passed `rms_scaling")
@pytest.mark.parametrize(
    ("name", "options"),
    [("LayerNormalization", {"rms_scaling": True}), ("RMSNormalization", {"axis": 2})],
)
def test_keeps_the_quirks_of_keras(name, options):
    assert_same(*ours_and_stock(name, **options), tf.constant(normal(*SHAPE) + 1))


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize(
    ("policy", "data", "precision"),
    [
        ("mixed_float16", "float16", "float16"),
        ("mixed_bfloat16", "float32", "bfloat16"),
        ("bfloat16", "float32", "bfloat16"),
        ("float16", "bfloat16", "bfloat16"),
        ("float32", "float64", "float32"),
        ("float64", "float32", "float32"),
        ("float64", "float64", "float64"),
    ],
)
def test_policies(name, policy, data, precision):
    assert_same(*ours_and_stock(name, dtype=policy), tf.cast(normal(*SHAPE), data), precision)


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.filterwarnings("ignore:.*does not support masking")
def test_integers_and_masks_go_as_in_keras(name):
    ours, stock = ours_and_stock(name)
    integers = (10 * normal(*SHAPE)).astype(np.int32)
    np.testing.assert_array_equal(ours(integers), stock(integers), strict=True)
    x = keras.layers.Masking()(normal(*SHAPE) * (normal(3, 4, 6, 1) > 0))
    np.testing.assert_array_equal(*(getattr(f(x), "_keras_mask", None) for f in (ours, stock)))


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("kind", [np.array, tf.Variable, keras.Variable])
def test_arrays_and_variables_run_fused(name, kind):
    ours, stock = ours_and_stock(name)
    with runs_natively("Norm"):
        assert_close(ours(kind(normal(*SHAPE))), stock(normal(*SHAPE)))


def test_a_large_mean_does_not_cancel():
    y = bs.layers.LayerNormalization(epsilon=0)(np.array([[40000.0, 40001, 40002, 40003]]))
    np.testing.assert_allclose(f64(y)[0], [-1.3416, -0.4472, 0.4472, 1.3416], atol=1e-4)


@pytest.mark.parametrize("suffix", [".weights.h5", ".keras"])
@pytest.mark.parametrize("order", [1, -1])
def test_weight_files_pass_between_ours_and_keras(tmp_path, suffix, order):
    source, target = (
        keras.Sequential([keras.Input(SHAPE[1:]), *(getattr(layers, name)() for name in NAMES)])
        for layers in (bs.layers, keras.layers)[::order]
    )
    randomize(source)
    path = tmp_path / f"model{suffix}"
    (source.save if suffix == ".keras" else source.save_weights)(path)
    target.load_weights(path)
    assert_close(target(normal(*SHAPE)), source(normal(*SHAPE)))
