"""`BlockPruning` beside Keras's other callbacks, optimisers and ways of training."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import callbacks, optimizers

import tf_blocksparse as bs
from layers.checks import assert_close, normal

from .test_pruning import DATA, fit, mlp, schedule
from .zoo import BLOCK, block_norms, ours


def density(model, index=0):
    return (block_norms(model.layers[index]) > 0).mean()


def pruning(target=0.25, begin=2, end=14, **options):
    return bs.BlockPruning(target, BLOCK, begin, end, **options)


class Worsening(callbacks.Callback):
    """So that the best epoch is the first."""

    def on_epoch_end(self, epoch, logs):
        logs["val_loss"] = float(epoch)


@pytest.mark.parametrize("first", [False, True])
def test_the_best_weights_have_the_final_density(first, tmp_path):
    model, path = mlp(), tmp_path / "best.keras"
    others = [
        Worsening(),
        callbacks.EarlyStopping(patience=1, restore_best_weights=True),
        callbacks.ModelCheckpoint(path, save_best_only=True),
    ]
    listed = [pruning(end=35), *others] if first else [*others, pruning(end=35)]
    history = model.fit(DATA, DATA[:, 0], 4, 9, 0, listed)
    assert len(history.epoch) == 5
    assert density(model) == density(keras.saving.load_model(path)) == 0.25


def test_the_epoch_whose_last_step_ends_the_schedule_may_be_the_best():
    model, stopping = mlp(), callbacks.EarlyStopping(patience=5, restore_best_weights=True)
    model.fit(DATA, DATA[:, 0], 4, 3, 0, [pruning(end=len(DATA) // 4), Worsening(), stopping])
    assert (stopping.best_epoch, density(model)) == (0, 0.25)


def test_swapped_averages_are_pruned(tmp_path):
    model, path = mlp(optimizers.Adam(use_ema=True)), tmp_path / "last.keras"
    others = [callbacks.SwapEMAWeights(swap_on_epoch=True), callbacks.ModelCheckpoint(path)]
    fit(model, pruning(), callbacks=others)
    assert density(model) == density(keras.saving.load_model(path)) == 0.25


def test_averages_inside_other_optimizers_are_pruned():
    by_name = optimizers.OptimizerMap(optimizers.SGD(), {".*kernel": optimizers.Adam(use_ema=True)})
    for optimizer in (
        optimizers.MultiOptimizer(by_name),
        optimizers.LossScaleOptimizer(optimizers.Adam(use_ema=True)),
    ):
        model = mlp(optimizer)
        fit(model, pruning())
        assert density(model) == 0.25


def test_a_trained_model_gets_the_whole_schedule():
    model = mlp()
    fit(model, callbacks.Callback(), 3)
    assert [kept.sum() for kept in fit(model, pruning())][2:] == schedule(range(5, 23))


def test_the_hooks_round_an_own_loop():
    model, optimizer, callback = mlp(), optimizers.Adam(), pruning()
    model.build((None, 64))
    callback.set_model(model)
    callback.on_train_begin()
    for step in range(16):
        callback.on_train_batch_begin(step)
        with tf.GradientTape() as tape:
            loss = tf.reduce_mean(model(DATA) ** 2)
        optimizer.apply(tape.gradient(loss, model.trainable_weights), model.trainable_weights)
        callback.on_train_batch_end(step)
        assert round(80 * density(model)) == schedule([step + 1])[0]
    callback.on_train_end()


def test_after_an_interruption_it_converts_and_goes_on():
    def interrupt(batch, logs):
        if batch == 7:
            raise KeyboardInterrupt

    model, callback = mlp(), pruning()
    with pytest.raises(KeyboardInterrupt):
        fit(model, callback, callbacks=[callbacks.LambdaCallback(on_train_batch_end=interrupt)])
    small = bs.sparsify(model, BLOCK, report=None)
    assert len(ours(small)) == 1
    assert_close(small(DATA), model(DATA))
    assert [kept.sum() for kept in fit(model, callback, 1)] == schedule(range(9, 19))


def test_it_converts_during_training():
    model, copies = mlp(), []
    convert = callbacks.LambdaCallback(
        on_epoch_end=lambda epoch, logs: copies.append(bs.sparsify(model, BLOCK, report=None))
    )
    fit(model, pruning(), callbacks=[convert])
    assert ours(copies[-1])[0].layout.density == 0.25
    assert_close(copies[-1](DATA), model(DATA))


def test_two_callbacks_with_different_filters():
    model = keras.Sequential([keras.layers.Dense(64, name=name) for name in "abc"])
    model.compile("adam", "mse")
    both = [
        pruning(0.25, layer_filter=lambda layer: layer.name == "a"),
        pruning(0.5, layer_filter=lambda layer: layer.name == "b"),
    ]
    model.fit(DATA, DATA, 4, 2, 0, both)
    assert [density(model, index) for index in range(3)] == [0.25, 0.5, 1]


def test_a_converted_model_is_pruned_further():
    model = mlp()
    model.build((None, 64))
    small = bs.sparsify(model, BLOCK, 0.25, report=None)
    small.compile("adam", "mse")
    counts = [kept.sum() for kept in fit(small, pruning(0.15))]
    assert counts[0] > 16 and counts[-1] == 12
    smaller = bs.sparsify(small, BLOCK, report=None)
    assert ours(smaller)[0].layout.density == 0.15
    assert_close(smaller(DATA), small(DATA))


def test_the_last_classes_are_learnt():
    keras.utils.set_random_seed(0)
    labels = np.arange(800) % 40
    x = normal(40, 512)[labels] + normal(800, 512, seed=1)
    model = keras.Sequential([keras.layers.Dense(40)])
    model.compile("adam", keras.losses.SparseCategoricalCrossentropy(from_logits=True))
    model.fit(x, labels, 32, 6, 0, [bs.BlockPruning(0.5, 32, 0, 50)])
    assert (np.argmax(model(x), 1) == labels)[labels >= 32].mean() > 0.9
