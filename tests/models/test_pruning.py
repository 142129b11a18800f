"""`BlockPruning`."""

import itertools

import keras
import numpy as np
import pytest

import tf_blocksparse as bs
from layers.checks import assert_close, normal

from . import zoo
from .zoo import BLOCK, X, block_norms, built, with_kernels

DATA = normal(40, 64)


def mlp(optimizer="adam", **options):
    keras.utils.set_random_seed(0)
    model = keras.Sequential([keras.layers.Dense(80, "tanh"), keras.layers.Dense(1)])
    model.compile(optimizer, "mse", **options)
    return model


def fit(model, pruning, epochs=2, **options):
    """Which blocks of the first layer are there after each step."""
    seen = []
    watch = keras.callbacks.LambdaCallback(
        on_train_batch_end=lambda batch, logs: seen.append(block_norms(model.layers[0]) > 0)
    )
    callbacks = [pruning, watch, *options.pop("callbacks", [])]
    model.fit(DATA, DATA[:, 0], 4, epochs, 0, callbacks, shuffle=False, **options)
    return seen


def schedule(steps, begin=2, end=14):
    done = np.clip((np.array(steps) - begin) / (end - begin), 0, 1)
    return np.round(80 * (0.25 + 0.75 * (1 - done) ** 3)).tolist()


@pytest.mark.parametrize(
    ("optimizer", "jit_compile"),
    [
        (lambda: keras.optimizers.SGD(0.01, momentum=0.99), False),
        (lambda: keras.optimizers.AdamW(0.01, use_ema=True), True),
    ],
    ids=["momentum", "averages under XLA"],
)
def test_the_schedule_is_cubic_and_pruned_blocks_stay_zero(optimizer, jit_compile):
    model = mlp(optimizer(), jit_compile=jit_compile)
    seen = fit(model, bs.BlockPruning(0.25, BLOCK, 2, 14))
    assert [kept.sum() for kept in seen] == schedule(range(1, 21))
    assert all((later <= earlier).all() for earlier, later in itertools.pairwise(seen))
    assert np.array_equal(block_norms(model.layers[0]) > 0, seen[-1])
    assert model.layers[1].kernel.numpy().all()


def test_the_blocks_of_least_norm_go_but_for_the_last_of_a_line():
    model = mlp(keras.optimizers.SGD(0.0))
    model.build((None, 64))
    norms = block_norms(model.layers[0])
    expected = np.ones(norms.shape, bool)
    for row, column in zip(*np.unravel_index(np.argsort(norms, None), norms.shape), strict=True):
        if expected.sum() > 20 and expected[row].sum() > 1 and expected[:, column].sum() > 1:
            expected[row, column] = False
    assert not np.array_equal(expected, norms >= np.sort(norms, None)[-20])
    assert np.array_equal(fit(model, bs.BlockPruning(0.25, BLOCK, 0, 5), 1)[-1], expected)


def test_several_steps_in_one_call():
    model = mlp(steps_per_execution=5)
    seen = fit(model, bs.BlockPruning(0.25, BLOCK, 2, 14))
    assert [kept.sum() for kept in seen] == schedule([5, 10, 15, 20])


def test_a_run_resumes_from_a_saved_model(tmp_path):
    whole = mlp()
    expected = fit(whole, bs.BlockPruning(0.25, BLOCK, 2, 14))
    model = mlp()
    with pytest.warns(UserWarning, match="stopped at step 10, before end_step 14"):
        seen = fit(model, bs.BlockPruning(0.25, BLOCK, 2, 14), 1)
    model.save(tmp_path / "half.keras")
    model = keras.saving.load_model(tmp_path / "half.keras")
    seen += fit(model, bs.BlockPruning(0.25, BLOCK, 2, 14), 1)
    assert np.array_equal(seen, expected)
    assert_close(model(DATA), whole(DATA))


def test_a_run_resumes_from_a_backup(tmp_path):
    def run(*more):
        model = mlp()
        model.build((None, 64))
        callbacks = [keras.callbacks.BackupAndRestore(str(tmp_path)), *more]
        return fit(model, bs.BlockPruning(0.25, BLOCK, 2, 14), callbacks=callbacks)

    with pytest.raises(ZeroDivisionError):
        run(keras.callbacks.LambdaCallback(on_epoch_begin=lambda epoch, logs: 1 / (1 - epoch)))
    assert [kept.sum() for kept in run()] == schedule(range(11, 21))


def test_training_without_the_callback_is_dense_again():
    model = mlp()
    fit(model, bs.BlockPruning(0.25, BLOCK, 0, 5), 1)
    assert fit(model, keras.callbacks.Callback(), 1)[-1].all()


@pytest.mark.parametrize("name", zoo.MODELS)
def test_sparsify_afterwards_changes_no_output(name):
    model = built(name)
    model.compile("adam", "mse")
    model.fit(X, X, 1, 2, 0, [bs.BlockPruning(0.25, BLOCK, 0, 4)])
    assert {(block_norms(layer) > 0).mean() for layer in with_kernels(model)} == {0.25}
    small = bs.sparsify(model, BLOCK, report=None)
    assert len(zoo.ours(small)) == zoo.MODELS[name][2]
    assert_close(small(X), model(X))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: bs.BlockPruning(density=80), "BlockPruning: density must be from 0 to 1"),
        (lambda: bs.BlockPruning(begin_step=9, end_step=3), "end_step must be at least 9"),
        (lambda: fit(mlp(), bs.BlockPruning(block_size=64)), "(?s)can be pruned.*one block wide"),
    ],
)
def test_bad_arguments(call, message):
    with pytest.raises(ValueError, match=message):
        call()
