"""What earlier versions saved still opens, and gives the outputs that it gave."""

import json
import pickle
from pathlib import Path

import keras
import numpy as np
import pytest
import tensorflow as tf

import tf_blocksparse as bs
from layers.checks import assert_close
from ops.conftest import exact_float32  # noqa: F401
from ops.harness import call_counts, calls

from . import write_fixtures

FOLDERS = sorted(Path(__file__).parent.glob("format*"))
each_folder = pytest.mark.parametrize("folder", FOLDERS, ids=lambda folder: folder.name)


@each_folder
def test_the_keras_file_and_the_weights(folder):
    values, model = np.load(folder / "values.npz"), keras.saving.load_model(folder / "model.keras")
    assert_close(model(values["x"]), values["model"])
    model.set_weights([0 * weight for weight in model.get_weights()])
    model.load_weights(folder / "model.weights.h5")
    assert_close(model(values["x"]), values["model"])


@each_folder
@pytest.mark.parametrize("jit_compile", [False, True])
def test_the_saved_models(folder, jit_compile):
    values = np.load(folder / "values.npz")
    loaded = [tf.saved_model.load(folder / name) for name in ("exported", "ops")]
    serve = tf.function(lambda x: [each.serve(x) for each in loaded], jit_compile=jit_compile)
    y, results = serve(values["x"])
    assert set(values) == {"x", "model", *results}
    for name, result in (results | {"model": y}).items():
        assert_close(result, values[name])


@pytest.mark.parametrize("folder", FOLDERS[1:], ids=lambda folder: folder.name)
def test_the_optimised_export(folder):
    x, loaded = np.load(folder / "values.npz")["x"], tf.saved_model.load(folder / "optimized")
    assert_close(loaded.serve(x), write_fixtures.decode(tf.cast(x, tf.float64)))


@pytest.mark.parametrize("folder", FOLDERS[2:], ids=lambda folder: folder.name)
def test_the_merged_product(folder):
    x, loaded = np.load(folder / "values.npz")["x"], tf.saved_model.load(folder / "merged")
    assert_close(loaded.serve(x), write_fixtures.gated(tf.cast(x, tf.float64)))


@pytest.mark.parametrize("folder", FOLDERS[3:], ids=lambda folder: folder.name)
def test_the_fused_convolutions(folder):
    x, loaded = np.load(folder / "values.npz")["x"], tf.saved_model.load(folder / "excited")
    assert_close(loaded.serve(x), write_fixtures.excited(tf.cast(x, tf.float64)))


@pytest.mark.parametrize("folder", FOLDERS[1:], ids=lambda folder: folder.name)
def test_the_masks(folder):
    model = keras.saving.load_model(folder / "masked.keras")
    for kernel in model.layers[0].kernel, model.layers[1].parts[1].kernel, model.layers[2].kernel:
        kept = kernel.constraint(tf.ones(kernel.shape)).numpy()
        np.testing.assert_array_equal(kept != 0, kernel.numpy() != 0)
        assert not kept[0].any()


@pytest.mark.parametrize("folder", FOLDERS[4:], ids=lambda folder: folder.name)
def test_the_learned_layouts(folder):
    x, saved = np.load(folder / "values.npz")["x"], folder / "learned"
    models = [write_fixtures.trainable() for _ in range(3)]
    models[0].load_weights(saved / "model.weights.h5")
    tf.train.Checkpoint(models[1]).read(str(saved / "checkpoint")).expect_partial()
    models[2].set_weights(pickle.loads((saved / "weights.pickle").read_bytes()))
    for model in *models, keras.saving.load_model(saved / "model.keras"):
        assert_close(model(x), np.load(saved / "y.npy"))


@pytest.mark.parametrize("folder", FOLDERS[6:], ids=lambda folder: folder.name)
def test_the_history_of_a_learned_layout(folder):
    x, saved = np.load(folder / "values.npz")["x"], folder / "learned"
    model = keras.saving.load_model(saved / "model.keras")
    assert [layer.blocks.saved_layout.moved_at for layer in model.layers] == [1, 1]
    # A layer takes weights of another layout only if its config says that its own was learned.
    clone, untrained = keras.models.clone_model(model), write_fixtures.trainable()
    clone.set_weights(untrained.get_weights())
    assert_close(clone(x), untrained(x))


@each_folder
def test_the_configs(folder):
    configs = json.loads((folder / "configs.json").read_text())
    assert bs.BlockLayout.from_config(configs["layout"]) == write_fixtures.LAYOUT
    assert bs.ChannelGroups.from_config(configs["groups"]) == write_fixtures.GROUPS
    assert bs.masks.Mask.from_config(configs["mask"]) == write_fixtures.MASK


def test_the_newest_fixtures_hold_every_op_and_layer():
    model = keras.saving.load_model(FOLDERS[-1] / "model.keras")
    kinds = {type(layer).__name__ for layer in model._flatten_layers()}
    assert kinds >= {*bs.layers.__all__, "BlockSparseEinsumDense"}
    ops = tf.saved_model.load(FOLDERS[-1] / "ops")
    with calls() as ran:
        ops.serve(tf.ones((1, 6, 8)))
    assert set(ran) == set(call_counts())
