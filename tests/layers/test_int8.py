"""`model.quantize("int8")` on sparse layers."""

import keras
import numpy as np
import pytest
import tensorflow as tf

import tf_blocksparse as bs
from models import zoo

from .checks import assert_close, f64, normal, runs_natively

X = normal(4, 5, 32)


def sparse():
    keras.utils.set_random_seed(0)
    layers = [bs.layers.BlockSparseDense(n, "gelu", density=0.5, block_size=16) for n in (70, 32)]
    return keras.Sequential([keras.Input([5, 32]), *layers])


def converted():
    return bs.sparsify(zoo.built("subclassed"), 16, 0.5, force=True, report=None)


def assert_near(actual, expected):
    assert np.linalg.norm(f64(actual) - f64(expected)) < 0.03 * np.linalg.norm(f64(expected))


@pytest.mark.filterwarnings("ignore:.*quantiz")
@pytest.mark.parametrize("make", [sparse, converted])
def test_it_is_near_smaller_and_saved(make, tmp_path):
    model, fresh = make(), make()
    layer = zoo.ours(model)[0]
    expected, kernel = model(X), f64(layer.kernel)
    for each in model, fresh:
        each.quantize("int8")
    assert (layer.quantization_mode, layer.blocks.dtype) == ("int8", "int8")
    assert_near(layer.kernel, kernel)
    with runs_natively("PackedMatmul"):
        y = model.predict(X, verbose=0)
    assert_near(y, expected)
    model.save(tmp_path / "model.keras")
    model.save_weights(tmp_path / "model.weights.h5")
    model.export(tmp_path / "served", verbose=False)
    zoo.ours(fresh)[0].kernel_scale.assign(0 * layer.kernel_scale)
    fresh.load_weights(tmp_path / "model.weights.h5")
    loaded = keras.saving.load_model(tmp_path / "model.keras")
    assert [w.shape for w in zoo.ours(loaded)[0].weights] == [w.shape for w in layer.weights]
    served = tf.saved_model.load(tmp_path / "served")
    for same in loaded, fresh, served.serve, bs.accelerate(model):
        assert_near(same(X), y)
    assert_close(loaded(X), model(X))
    with pytest.raises(ValueError, match="differ in being quantised"):
        make().load_weights(tmp_path / "model.weights.h5")


def test_lora_trains_on_top():
    model = sparse()
    model.quantize("int8")
    for layer in model.layers:
        layer.enable_lora(4)
    model.compile(keras.optimizers.Adam(0.01), "mse")
    losses = model.fit(X, X, epochs=20, verbose=0).history["loss"]
    assert losses[-1] < 0.8 * losses[0]


def test_what_is_refused():
    layer = sparse().layers[0]
    with pytest.raises(NotImplementedError, match="plain int8 only"):
        layer.quantize("int4")
    layer.blocks.assign(np.full(layer.blocks.shape, np.inf))
    with pytest.raises(ValueError, match="finite weights"):
        layer.quantize("int8")
    assert layer.quantization_mode is None
