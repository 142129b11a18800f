"""A SavedModel with sparse weights loads without warnings, and still names their layouts."""

import gc

import keras
import numpy as np
import pytest
import tensorflow as tf

import tf_blocksparse as bs

from .checks import normal

X = normal(3, 32)


def sparse_model(seed):
    layer = bs.layers.BlockSparseDense(32, density=0.5, block_size=8, seed=seed)
    return keras.Sequential([keras.Input([32]), layer])


def holding(**attributes):
    module = tf.Module()
    for name, value in attributes.items():
        setattr(module, name, value)
    return module


# Each writes a SavedModel, and gives an object that its variables can be restored into.


def keras_export(seed, folder):
    model = sparse_model(seed)
    model.export(folder, verbose=False)
    return holding(_all_variables=[weight.value for weight in model.weights])


def whole_model(seed, folder):
    model = sparse_model(seed)
    tf.saved_model.save(model, folder)
    return model


def weights_alone(seed, folder):
    module = holding(held=sparse_model(seed).weights)
    tf.saved_model.save(module, folder)
    return module


def packed_weights(seed, folder):
    layout = bs.BlockLayout.random((64, 64), 16, 0.5, seed)
    module = holding(packed=bs.prepack(normal(*layout.weight_shape), layout))
    tf.saved_model.save(module, folder)
    return module


each_way = pytest.mark.parametrize(
    "save", [keras_export, whole_model, weights_alone, packed_weights]
)


@each_way
def test_a_loaded_saved_model_can_be_saved_again(save, tmp_path):
    save(0, tmp_path / "first")
    tf.saved_model.save(tf.saved_model.load(tmp_path / "first"), tmp_path / "second")
    first, second = (
        {shape for _, dims in tf.train.list_variables(path) if (shape := tuple(dims))}
        for path in (str(tmp_path / name / "variables/variables") for name in ("first", "second"))
    )
    assert first and first == second


def warnings_of_loading(folder, caplog):
    gc.collect()  # TensorFlow warns when it frees the record of a restore
    caplog.clear()
    tf.saved_model.load(folder)
    gc.collect()
    return [message for message in caplog.messages if "checkpoint" in message]


@each_way
def test_loading_warns_of_nothing(save, tmp_path, caplog):
    save(1, tmp_path)
    assert warnings_of_loading(tmp_path, caplog) == []


def test_nor_does_loading_an_int8_layer_or_a_convolution(tmp_path, caplog):
    sparsity = {"density": 0.5, "block_size": 8}
    x = keras.Input([5, 32])
    dense = bs.layers.BlockSparseDense(32, **sparsity)
    model = keras.Model(x, dense(bs.layers.BlockSparseConv1D(32, 3, **sparsity)(x)))
    dense.quantize("int8")
    model.export(tmp_path, verbose=False)
    assert warnings_of_loading(tmp_path, caplog) == []


@each_way
def test_its_variables_restore_under_their_own_layout_only(save, tmp_path):
    save(1, tmp_path / "saved")
    path = str(tmp_path / "saved" / "variables" / "variables")
    same, other = save(1, tmp_path / "same"), save(2, tmp_path / "other")
    tf.train.Checkpoint(same).restore(path).expect_partial().assert_nontrivial_match()
    with pytest.raises(ValueError, match="different layout"):
        tf.train.Checkpoint(other).restore(path).expect_partial()


def test_its_variables_are_checked_when_restored_before_the_build(tmp_path):
    saved, same, other = (
        bs.layers.BlockSparseDense(32, density=0.5, block_size=8, seed=seed) for seed in (1, 1, 2)
    )
    expected = saved(X)
    tf.saved_model.save(saved, tmp_path)
    for layer in same, other:
        tf.train.Checkpoint(layer).restore(str(tmp_path / "variables/variables")).expect_partial()
    np.testing.assert_array_equal(same(X), expected)
    with pytest.raises(ValueError, match="different layout"):
        other(X)


def test_an_export_is_checked_against_the_variables_of_keras(tmp_path):
    keras_export(1, tmp_path)
    path = str(tmp_path / "variables" / "variables")
    same, other = (tf.train.Checkpoint(variables=sparse_model(seed).variables) for seed in (1, 2))
    same.read(path).expect_partial().assert_existing_objects_matched()
    with pytest.raises(ValueError, match="different layout"):
        other.read(path).expect_partial()


def test_so_is_a_checkpoint_of_the_inner_variables(tmp_path):
    saved, same, other = (
        tf.train.Checkpoint(kernel=sparse_model(seed).weights[0].value) for seed in (1, 1, 2)
    )
    path = saved.write(str(tmp_path / "checkpoint"))
    same.read(path).assert_consumed()
    with pytest.raises(ValueError, match="different layout"):
        other.read(path).expect_partial()
