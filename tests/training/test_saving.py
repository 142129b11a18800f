"""Weights with a learned layout load into the model that the same program builds."""

import functools
import gc
import pickle

import keras
import numpy as np
import pytest
import tensorflow as tf

import tf_blocksparse as bs
from layers.checks import assert_close

from .runs import CALLBACKS, X, assert_same_run, fit, in_float64, layouts, sparse_model


def weights_file(model, folder):
    model.save_weights(folder / "model.weights.h5")
    return lambda target: target.load_weights(folder / "model.weights.h5")


def keras_file(model, folder):
    model.save(folder / "model.keras")
    return lambda target: target.load_weights(folder / "model.keras")


def checkpoint(model, folder):
    path = tf.train.Checkpoint(model=model).save(str(folder / "checkpoint"))
    return lambda target: tf.train.Checkpoint(model=target).restore(path).expect_partial()


def arrays(model, folder):
    saved = pickle.dumps(model.get_weights())
    return lambda target: target.set_weights(pickle.loads(saved))


def with_state(name):
    model = sparse_model(CALLBACKS[name][0], keras.optimizers.Adam(0.01))
    model.optimizer.build(model.trainable_variables)
    return model


@functools.cache
def trained(name, epochs):
    model = with_state(name)
    fit(model, CALLBACKS[name][1](), epochs=epochs)
    return model


@pytest.mark.parametrize("save", [weights_file, keras_file, checkpoint, arrays])
@pytest.mark.parametrize("name", ["pruning", "random"])
def test_weights_of_any_step_load_in_any_order(name, save, tmp_path):
    first, last, model = with_state(name), trained(name, 2), with_state(name)
    assert layouts(first) != layouts(last)
    model.predict(X, verbose=0)
    for source in last, first, last:
        save(source, tmp_path)(model)
        assert_same_run(model, source, 0)
        assert_close(model.predict(X, verbose=0), in_float64(source))
        for ours, theirs in zip(model.optimizer.variables, source.optimizer.variables, strict=True):
            assert ours.shape == theirs.shape
            assert save is arrays or np.array_equal(ours, theirs)


@pytest.mark.parametrize(
    ("name", "how"),
    [("pruning", "backup"), ("pruning", "model"), ("random", "backup"), ("gradient", "model")],
)
def test_a_resumed_run_ends_as_a_whole_one(name, how, tmp_path):
    model, callback = with_state(name), CALLBACKS[name][1]
    if how == "model":
        fit(model, callback(), epochs=1)
        model.save(tmp_path / "half.keras")
        model = keras.saving.load_model(tmp_path / "half.keras")
        fit(model, callback(), epochs=1)
    else:
        backup = functools.partial(keras.callbacks.BackupAndRestore, str(tmp_path))
        crash = keras.callbacks.LambdaCallback(on_epoch_begin=lambda epoch, _: 1 / (1 - epoch))
        with pytest.raises(ZeroDivisionError):
            fit(model, callback(), backup(), crash)
        model = with_state(name)
        fit(model, callback(), backup())
    assert_same_run(model, trained(name, 2))


def test_early_stopping_restores_the_best_layout_with_its_weights():
    def worsen(epoch, logs):
        logs["val_loss"] = epoch

    model = with_state("random")
    stopping = keras.callbacks.EarlyStopping(patience=1, restore_best_weights=True)
    worsening = keras.callbacks.LambdaCallback(on_epoch_end=worsen)
    fit(model, CALLBACKS["random"][1](), worsening, stopping, epochs=5)
    assert layouts(model) != layouts(trained("random", 2))
    assert_same_run(model, trained("random", 1))
    assert_close(model.predict(X, verbose=0), in_float64(model))


@pytest.mark.parametrize("value_format", ["backend_tensor", "numpy_array"])
def test_a_state_tree_brings_the_layout(value_format):
    def named_alike():
        keras.backend.clear_session()
        return with_state("random")

    source, model = named_alike(), named_alike()
    fit(source, CALLBACKS["random"][1](), epochs=1)
    model.set_state_tree(source.get_state_tree(value_format))
    assert_same_run(model, source, 0)
    for ours, theirs in zip(model.optimizer.variables, source.optimizer.variables, strict=True):
        np.testing.assert_array_equal(ours.numpy(), theirs.numpy())


def test_the_weights_of_a_clone_load_into_the_same_program(tmp_path):
    clone, model = keras.models.clone_model(trained("random", 2)), sparse_model(0.5, None)
    weights_file(clone, tmp_path)(model)
    assert_same_run(model, clone, 0)


@pytest.mark.parametrize(
    ("frequency", "execution", "accumulation"), [(4, 4, None), (1, 1, 4)], ids=["short", "summed"]
)
def test_no_update_is_made_twice_when_a_run_resumes(frequency, execution, accumulation, tmp_path):
    """An epoch ends with a short execution, or in the middle of summing gradients."""

    def start():
        optimizer = keras.optimizers.Adam(0.01, gradient_accumulation_steps=accumulation)
        model = sparse_model(0.5, optimizer, steps_per_execution=execution)
        optimizer.build(model.trainable_variables)
        return model

    def regrowth():
        return bs.BlockRegrowth(0.6, 4 * frequency, frequency=frequency)

    whole, first, resumed = start(), start(), start()
    fit(whole, regrowth(), epochs=2)
    fit(first, regrowth(), epochs=1)
    weights_file(first, tmp_path)(resumed)
    fit(resumed, regrowth(), epochs=1)
    assert_same_run(resumed, whole)


def test_an_own_loop_that_accumulates_gradients_resumes_its_schedule(tmp_path):
    def start():
        model = sparse_model(0.5, keras.optimizers.SGD(0.1, gradient_accumulation_steps=2))
        model.optimizer.build(model.trainable_variables)
        return model

    def train(model, batches):
        callback = bs.BlockRegrowth(0.6, 8, frequency=2)
        callback.set_model(model)
        callback.on_train_begin()
        for batch in range(batches):
            with tf.GradientTape() as tape:
                loss = tf.reduce_mean(model(X) ** 2)
            model.optimizer.apply(tape.gradient(loss, model.trainable_variables))
            callback.on_train_batch_end(batch)

    whole, first, resumed = start(), start(), start()
    train(whole, 16)
    train(first, 8)
    weights_file(first, tmp_path)(resumed)
    train(resumed, 8)
    assert layouts(whole) != layouts(first)
    assert_same_run(resumed, whole)


def test_a_checkpoint_restored_before_the_build(tmp_path):
    source = trained("pruning", 2).layers[1]
    layer = bs.layers.BlockSparseDense(32, density=1.0, block_size=8)
    checkpoint(source, tmp_path)(layer)
    x = np.ones((2, 48), np.float32)
    np.testing.assert_array_equal(layer(x), source(x))


def test_quantised_weights_bring_their_layout_too(tmp_path):
    source, model = sparse_model(1.0, None), sparse_model(1.0, None)
    source.set_weights(trained("pruning", 2).get_weights())
    for each in source, model:
        each.layers[1].quantize("int8")
    weights_file(source, tmp_path)(model)
    np.testing.assert_array_equal(model(X), source(X))


def test_the_result_exports_converts_and_optimises(tmp_path):
    model = trained("pruning", 2)
    model.export(tmp_path, verbose=False)
    loaded = tf.saved_model.load(tmp_path)
    for run in loaded.serve, bs.densify(model, report=None), bs.optimize(model, report=None):
        assert_close(run(X), in_float64(model))


def test_weights_in_other_blocks_are_refused_and_change_nothing():
    layer = bs.layers.BlockSparseDense(32, density=1.0, block_size=16)
    layer.build((None, 48))
    before = layer.kernel.numpy()
    with pytest.raises(ValueError, match="different layout"):
        layer.blocks.assign(trained("pruning", 2).layers[1].blocks)
    np.testing.assert_array_equal(layer.kernel, before)


@pytest.mark.parametrize("name", ["early_optimizer", "other_optimizer", None])
def test_state_matches_its_blocks_whether_it_loads_first_last_or_not_at_all(name, tmp_path):
    def holder(model, name):
        parent = keras.Model()
        parent.inner, parent.built = keras.Sequential(model.layers), True
        if name:
            setattr(parent, name, model.optimizer)
        return parent

    source, model = trained("random", 2), with_state("random")
    momentum, before = model.optimizer.variables[-4], model.layers[1].layout
    momentum.assign(-tf.ones(momentum.shape))
    weights_file(holder(source, name), tmp_path)(holder(model, name))
    after = source.layers[1].layout
    if name:
        np.testing.assert_array_equal(momentum, source.optimizer.variables[-4])
    else:
        np.testing.assert_array_equal(momentum[:, 0, 0] == -1, before.mask[after.mask])


@pytest.mark.parametrize("name", ["pruning", "random"])
def test_numpy_does_not_write_blocks_without_their_learned_layout(name, tmp_path):
    learned, path = trained(name, 2).get_weights(), tmp_path / "weights.npz"
    path.write_bytes(b"earlier")
    for write in (
        lambda: np.savez(path, *with_state(name).get_weights(), *learned),
        lambda: np.savez_compressed(path, kernel=learned[0]),
        lambda: np.save(tmp_path / "kernel.npy", learned[0]),
    ):
        with pytest.raises(ValueError, match="would lose the layout"):
            write()
    assert list(tmp_path.iterdir()) == [path] and path.read_bytes() == b"earlier"
    np.savez(path, *map(np.asarray, learned))
    np.testing.assert_array_equal(np.load(path)["arr_0"], learned[0])


def test_plain_arrays_load_only_until_blocks_have_moved(tmp_path):
    source, model = with_state("random"), with_state("random")
    source.set_weights([2 * weight for weight in source.get_weights()])
    np.savez(tmp_path / "weights.npz", *source.get_weights())
    early = list(np.load(tmp_path / "weights.npz").values())
    model.set_weights(early)
    assert_close(model(X), in_float64(source))
    moved = trained("random", 2)
    model.set_weights(moved.get_weights())
    with pytest.raises(ValueError, match="has moved the blocks"):
        model.set_weights(early)
    assert_close(model(X), in_float64(moved))
    model.layers[1].blocks.assign(np.zeros(model.layers[1].blocks.shape))
    model.set_weights([tf.constant(weight) for weight in moved.get_weights()])
    assert_close(model(X), in_float64(moved))


def test_weights_of_two_layouts_are_not_averaged():
    first, last = with_state("random").get_weights(), trained("random", 2).get_weights()
    with pytest.raises(ValueError, match="different layouts"):
        _ = (first[0] + last[0]) / 2


def test_an_export_that_was_begun_under_the_old_layout_is_refused_or_right(tmp_path):
    model, archive = sparse_model(0.5, None), keras.export.ExportArchive()
    archive.track(model)
    archive.add_endpoint("serve", model.call, [tf.TensorSpec(X.shape)])
    model.set_weights(trained("random", 2).get_weights())
    if keras.__version__.startswith("3.15"):
        # Its archive holds the Keras variables, and so follows the change.
        archive.write_out(str(tmp_path), verbose=False)
        loaded = tf.saved_model.load(str(tmp_path))
        np.testing.assert_allclose(loaded.serve(X), model(X), rtol=1e-5, atol=1e-6)
    else:
        with pytest.raises(ValueError, match="has changed since"):
            archive.write_out(str(tmp_path), verbose=False)


def test_the_optimizer_and_the_traces_of_a_model_that_gc_has_frozen_follow_its_layout():
    model, source = with_state("pruning"), trained("pruning", 2)
    predict = tf.function(model)
    predict(X)
    gc.freeze()
    model.set_weights(source.get_weights())
    assert model.optimizer.variables[-4].shape == model.layers[1].blocks.shape
    assert_close(predict(X), in_float64(source))


def test_a_concrete_function_of_the_old_layout_fails():
    model = with_state("random")
    concrete = tf.function(model).get_concrete_function(X)
    model.set_weights(trained("random", 2).get_weights())
    with pytest.raises(tf.errors.InvalidArgumentError):
        concrete(X)
