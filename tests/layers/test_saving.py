import json
import pickle

import keras
import numpy as np
import pytest
import tensorflow as tf

import tf_blocksparse as bs
from layers.checks import assert_close, normal, randomize, runs_natively
from package.processes import output_of
from tf_blocksparse.layers import BlockSparseDense

X = normal(6, 40)


def model_of_every_layer(seed=1, policy=None):
    inputs = keras.Input([40])
    x = bs.layers.LayerNormalization(dtype=policy)(inputs)
    x = BlockSparseDense(
        48, "gelu", density=0.5, block_size=8, seed=seed, kernel_constraint="max_norm", dtype=policy
    )(x)
    x = BlockSparseDense(40, layout=bs.BlockLayout.banded((48, 40), 16, 0), dtype=policy)(x)
    add = bs.layers.ResidualNormalization("layer", dropout=0.1, use_bias=True, dtype=policy)
    y, total = add(x, inputs)
    outputs = keras.layers.Add()([bs.layers.RMSNormalization(dtype=policy)(y), total])
    return keras.Model(inputs, outputs)


@pytest.mark.parametrize(
    ("policy", "jit_compile"), [(None, False), ("mixed_bfloat16", True), ("mixed_float16", False)]
)
def test_trains_and_resumes_from_a_keras_file(tmp_path, policy, jit_compile):
    model = model_of_every_layer(policy=policy)
    model.compile(keras.optimizers.Adam(0.02), "mse", jit_compile=jit_compile)
    with runs_natively("Matmul", "SampledMatmul", "Norm", "NormGrad"):
        losses = model.fit(X, X, epochs=20, verbose=0).history["loss"]
    assert losses[-1] < losses[0] / 2
    model.save(tmp_path / "model.keras")
    loaded = keras.saving.load_model(tmp_path / "model.keras")
    np.testing.assert_array_equal(loaded(X), model(X))
    assert loaded.evaluate(X, X, verbose=0) == model.evaluate(X, X, verbose=0)


@keras.saving.register_keras_serializable("tests")
class Block(keras.Model):
    def __init__(self, layout, **kwargs):
        super().__init__(**kwargs)
        self.dense = BlockSparseDense(40, layout=layout)
        self.norm = bs.layers.ResidualNormalization("rms", axis=[-1])

    def call(self, x):
        return self.norm(self.dense(x), residual=x)[0]

    def get_config(self):
        return {"layout": keras.saving.serialize_keras_object(self.dense.layout)}

    @classmethod
    def from_config(cls, config):
        return cls(keras.saving.deserialize_keras_object(config["layout"]))


def test_a_subclassed_model_that_is_given_a_layout(tmp_path):
    model = Block(bs.BlockLayout.random((40, 40), 8, 0.3))
    model(X)
    randomize(model).save(tmp_path / "model.keras")
    np.testing.assert_array_equal(keras.saving.load_model(tmp_path / "model.keras")(X), model(X))


def test_pickles_and_clones():
    model = randomize(model_of_every_layer())
    clone = keras.models.clone_model(model)
    clone.set_weights(model.get_weights())
    for copy in (clone, pickle.loads(pickle.dumps(model))):
        np.testing.assert_array_equal(copy(X), model(X))


def test_a_new_process_with_another_seed_loads_both_formats(tmp_path, monkeypatch):
    model = randomize(model_of_every_layer(seed=None))
    model.save(tmp_path / "model.keras")
    model.export(str(tmp_path / "served"), verbose=False)
    np.save(tmp_path / "x.npy", X)
    script = """
import keras, numpy as np, tensorflow as tf, tf_blocksparse as bs
keras.utils.set_random_seed(99)
x, served = np.load("x.npy"), tf.saved_model.load("served")
np.save("y.npy", [keras.saving.load_model("model.keras")(x), served.serve(x)])
drawn = bs.layers.BlockSparseDense(48, density=0.5, block_size=8)
drawn(x)
np.save("mask.npy", drawn.layout.mask)
"""
    monkeypatch.chdir(tmp_path)
    output_of(script)
    for y in np.load(tmp_path / "y.npy"):
        assert_close(y, model(X))
    np.testing.assert_array_equal(np.load(tmp_path / "mask.npy"), model.layers[2].layout.mask)


def test_the_config_holds_the_drawn_layout_itself():
    layer = model_of_every_layer().layers[2]
    config = json.loads(json.dumps(layer.get_config()))
    assert BlockSparseDense.from_config(config).get_config() == layer.get_config()
    for inputs, layout in [(40, layer.layout), (64, bs.BlockLayout.random((64, 48), 8, 0.5, 2))]:
        copy = BlockSparseDense.from_config({**config, "seed": 2})
        copy.build((None, inputs))
        assert copy.layout == layout


def weights_file(model, folder):
    model.save_weights(folder / "model.weights.h5")
    return lambda target: target.load_weights(folder / "model.weights.h5")


def keras_file(model, folder):
    model.save(folder / "model.keras")
    return lambda target: target.load_weights(folder / "model.keras")


def sharded_files(model, folder):
    model.save_weights(folder / "model.weights.json", max_shard_size=5e-6)
    return lambda target: target.load_weights(folder / "model.weights.json")


def checkpoint(model, folder):
    path = tf.train.Checkpoint(model).save(str(folder / "checkpoint"))
    return lambda target: tf.train.Checkpoint(target).restore(path).expect_partial()


@pytest.mark.parametrize("save", [weights_file, keras_file, sharded_files, checkpoint])
def test_weights_load_under_their_own_layout_only(tmp_path, save):
    model, same, other = (model_of_every_layer(seed) for seed in (1, 1, 2))
    load = save(randomize(model), tmp_path)
    load(same)
    np.testing.assert_array_equal(same(X), model(X))
    assert [w.shape for w in other.weights] == [w.shape for w in model.weights]
    with pytest.raises(ValueError, match="saved with a different layout"):
        load(other)


def test_a_checkpoint_restored_before_the_build_is_checked_too(tmp_path):
    saved, same, other = (
        BlockSparseDense(48, density=0.5, block_size=8, seed=s) for s in (1, 1, 2)
    )
    y = saved(X)
    load = checkpoint(saved, tmp_path)
    load(other)
    with pytest.raises(ValueError, match="saved with a different layout"):
        other(X)
    load(same)
    np.testing.assert_array_equal(same(X), y)


def test_skip_mismatch_leaves_the_layer_as_it_was(tmp_path):
    weights_file(randomize(model_of_every_layer(1)), tmp_path)
    other = model_of_every_layer(2)
    before = other.layers[2].kernel.numpy()
    with pytest.warns(UserWarning, match="different layout"):
        other.load_weights(tmp_path / "model.weights.h5", skip_mismatch=True)
    np.testing.assert_array_equal(other.layers[2].kernel, before)


def test_trains_under_a_distribution_strategy():
    with tf.distribute.MirroredStrategy(["CPU:0"]).scope():
        model = model_of_every_layer()
        model.compile(keras.optimizers.Adam(0.02), "mse")
    losses = model.fit(X, X, epochs=10, verbose=0).history["loss"]
    assert losses[-1] < losses[0]
