"""A SavedModel with sparse weights loads without warnings, and still names their layouts."""

import copy
import gc

import keras
import numpy as np
import pytest
import tensorflow as tf

import tf_blocksparse as bs

from .checks import assert_close, f64, normal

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


def sparse_layer(layout, blocks):
    layer = bs.layers.BlockSparseDense(32, layout=layout, use_bias=False)
    layer.build(X.shape)
    layer.blocks.assign(blocks)
    return layer


class Packed(keras.Layer):
    def __init__(self, layout, blocks):
        super().__init__()
        self.packed = bs.prepack(blocks, layout)

    def call(self, x):
        return bs.matmul(x, self.packed)


def copied_packed(layout, blocks):
    layer = Packed(layout, blocks)
    layer.packed = copy.deepcopy(layer.packed)
    return layer


def export(model, folder):
    model.export(folder, verbose=False)


def export_a_copy(model, folder):
    export(bs.accelerate(model, report=None), folder)


def export_and_save_again(model, folder):
    export(model, folder / "first")
    tf.saved_model.save(tf.saved_model.load(folder / "first"), folder)


def save_with_its_layers(model, folder):
    serve = tf.function(lambda x: model(x), [tf.TensorSpec(X.shape)])
    tf.saved_model.save(holding(model=model, serve=serve), folder)


@pytest.mark.parametrize(
    "save", [export, export_a_copy, export_and_save_again, save_with_its_layers]
)
@pytest.mark.parametrize("make", [sparse_layer, Packed, copied_packed])
def test_a_loaded_saved_model_takes_weights_of_its_own_layout_only(make, save, tmp_path):
    def saved(name, mask, seed):
        layout, blocks = bs.BlockLayout(mask, 16), normal(2, 16, 16, seed=seed)
        save(keras.Sequential([keras.Input([32]), make(layout, blocks)]), tmp_path / name)
        loaded = tf.saved_model.load(tmp_path / name)
        variables = str(tmp_path / name / "variables/variables")
        checkpoint = tf.train.Checkpoint(loaded).write(str(tmp_path / name / "checkpoint"))
        return loaded, (variables, checkpoint), f64(X) @ f64(layout.unpack(blocks))

    diagonal = np.eye(2, dtype=bool)
    loaded, own_files, own_result = saved("own", diagonal, 1)
    _, same_files, same_result = saved("same", diagonal, 2)
    _, other_files, _ = saved("other", ~diagonal, 3)
    for own, same, other in zip(own_files, same_files, other_files, strict=True):
        with pytest.raises(ValueError, match="different layout"):
            tf.train.Checkpoint(loaded).read(other).expect_partial()
        assert_close(loaded.serve(X), own_result)
        tf.train.Checkpoint(loaded).read(same).assert_consumed()
        assert_close(loaded.serve(X), same_result)
        tf.train.Checkpoint(loaded).read(own)


@pytest.mark.parametrize("save", [whole_model, packed_weights])
def test_it_checks_the_checkpoint_of_a_live_model_too(save, tmp_path):
    same, other = (
        tf.train.Checkpoint(save(seed, tmp_path / str(seed))).write(str(tmp_path / f"at{seed}"))
        for seed in (1, 2)
    )
    checkpoint = tf.train.Checkpoint(tf.saved_model.load(tmp_path / "1"))
    checkpoint.read(same).expect_partial().assert_nontrivial_match()
    with pytest.raises(ValueError, match="different layout"):
        checkpoint.read(other).expect_partial()


def test_the_export_of_a_copy_holds_its_weights_once(tmp_path):
    model = sparse_model(0)
    export_a_copy(model, tmp_path)
    saved = tf.train.list_variables(str(tmp_path / "variables/variables"))
    export(model, tmp_path)
    assert saved == tf.train.list_variables(str(tmp_path / "variables/variables"))
