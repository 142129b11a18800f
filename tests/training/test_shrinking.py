"""`BlockPruning` on sparse layers, and its budgets."""

import itertools
import signal

import keras
import numpy as np
import pytest
from keras import optimizers

import tf_blocksparse as bs
from layers.checks import assert_close, normal, runs_natively
from tf_blocksparse import _internals
from tf_blocksparse.training._cover import smallest_cover

from .runs import BLOCK, CALLBACKS, X, fit, in_float64, layouts, reaches_every_feature, sparse_model

pruning = CALLBACKS["pruning"][1]


def size(variables):
    return sum(np.size(variable.numpy()) for variable in variables)


@pytest.mark.parametrize(
    ("optimizer", "options"),
    [
        (lambda: optimizers.AdamW(0.01, amsgrad=True, use_ema=True), {}),
        (lambda: optimizers.SGD(0.1, 0.9), {"jit_compile": True}),
        (lambda: optimizers.RMSprop(0.01, gradient_accumulation_steps=2), {}),
    ],
    ids=["averages", "xla", "accumulation"],
)
def test_it_trains_as_stock_layers_do_under_masks(optimizer, options):
    model = sparse_model(1.0, optimizer(), **options)
    stock = bs.densify(model, report=None)
    stock.compile(optimizer(), "mse")
    before = model.predict(X, verbose=0)
    with runs_natively("Matmul", "Conv"):
        fit(model, pruning(), epochs=3)
    fit(stock, bs.BlockPruning(0.25, BLOCK, 2, 14, frequency=4), epochs=3)
    assert [layout.density for layout in layouts(model)] == [0.25, 0.25]
    assert all(map(reaches_every_feature, layouts(model)))
    for ours, theirs in zip(model.layers, stock.layers, strict=True):
        np.testing.assert_allclose(ours.kernel, theirs.kernel, atol=1e-4)
    assert size(model.optimizer.variables) < 0.3 * size(stock.optimizer.variables)
    after = model.predict(X, verbose=0)
    assert_close(after, in_float64(model))
    assert not np.allclose(after, before)


@pytest.mark.parametrize(
    "name",
    [
        "Adadelta",
        "Adafactor",
        "Adagrad",
        "Adamax",
        "Ftrl",
        "Lamb",
        "Lion",
        "Muon",
        "Nadam",
        "ScheduleFreeAdamW",
    ],
)
def test_the_state_of_each_optimizer_follows_its_blocks(name):
    layer = bs.layers.BlockSparseDense(32, density=1.0, block_size=BLOCK, use_bias=False)
    layer.build((None, 32))
    optimizer, smaller = getattr(optimizers, name)(), bs.BlockLayout.random((32, 32), BLOCK, 0.5)
    optimizer.apply([normal(16, BLOCK, BLOCK)], [layer.blocks])
    before = [variable.numpy() for variable in optimizer.variables]
    bs.layers._blocks.change_layouts([(layer.blocks, smaller)])
    for old, new in zip(before, optimizer.variables, strict=True):
        np.testing.assert_array_equal(new, old[smaller.mask.ravel()] if old.ndim else old)
    optimizer.apply([normal(8, BLOCK, BLOCK)], [layer.blocks])
    assert np.isfinite(layer.blocks.numpy()).all()


def test_the_layout_changes_a_bounded_number_of_times():
    layer = bs.layers.BlockSparseDense(128, density=1.0, block_size=BLOCK)
    model, x, counts = keras.Sequential([layer]), normal(100, 128), []
    model.compile("sgd", "mse")
    watch = keras.callbacks.LambdaCallback(
        on_train_batch_end=lambda batch, logs: counts.append(layer.layout.num_blocks)
    )
    model.fit(x, x, 1, verbose=0, callbacks=[bs.BlockPruning(0.1, end_step=100), watch])
    assert counts == sorted(counts, reverse=True) and counts[-1] == 26
    assert 5 <= len(set(counts)) <= 8


def test_blocks_of_another_size_go_when_they_are_empty():
    model = sparse_model(1.0)
    fit(model, bs.BlockPruning(0.25, 4, end_step=0), epochs=1)
    for layer in model.layers:
        assert bs.BlockLayout.from_dense(layer.kernel.numpy(), 4).density == 0.25
        assert layer.layout == bs.BlockLayout.from_dense(layer.kernel.numpy(), BLOCK)


def test_a_density_for_each_layer():
    model = sparse_model(1.0)
    fit(model, bs.BlockPruning(lambda x: 0.5 if x is model.layers[0] else 0.25, end_step=0))
    assert [layout.density for layout in layouts(model)] == [0.5, 0.25]


def test_one_budget_counts_weights_and_takes_them_from_the_weakest_layer():
    model = sparse_model(1.0, optimizers.SGD(0.0))
    conv, dense = model.layers
    dense.blocks.assign(dense.blocks * 1e-3)
    fit(model, bs.BlockPruning(0.5, end_step=0, budget="model"), epochs=1)
    # A block of the convolution has two taps.
    assert 2 * conv.layout.num_blocks + dense.layout.num_blocks in (35, 36)
    assert dense.layout.num_blocks <= 8
    assert all(map(reaches_every_feature, layouts(model)))


def test_a_density_that_would_cut_off_features_is_not_reached():
    model = sparse_model(1.0)
    with pytest.warns(UserWarning, match="needs smaller blocks.*0.25"):
        fit(model, bs.BlockPruning(0.05, end_step=0), epochs=1)
    assert [layout.num_blocks for layout in layouts(model)] == [6, 6]
    assert all(map(reaches_every_feature, layouts(model)))


def test_inputs_that_have_not_been_seen_yet_keep_a_block():
    layer = bs.layers.BlockSparseDense(
        32, density=1.0, block_size=BLOCK, kernel_initializer="zeros"
    )
    model, x = keras.Sequential([layer]), normal(8, 32) * (np.arange(32) >= BLOCK)
    model.compile("sgd", "mse")
    model.fit(x, normal(8, 32), 2, 1, 0, [bs.BlockPruning(0.5, end_step=2)])
    assert layer.layout.density == 0.5 and reaches_every_feature(layer.layout)


def test_ctrl_c_waits_until_the_layouts_have_changed(monkeypatch, request):
    # A shell's background job starts with this signal ignored.
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    request.addfinalizer(lambda: signal.signal(signal.SIGINT, previous))

    def interrupted(*arguments, replace=_internals.replace_value):
        signal.raise_signal(signal.SIGINT)
        replace(*arguments)

    model = sparse_model(1.0)
    monkeypatch.setattr(_internals, "replace_value", interrupted)
    with pytest.raises(KeyboardInterrupt):
        fit(model, bs.BlockPruning(0.25, end_step=0))
    fit(model, epochs=1)
    assert [layout.density for layout in layouts(model)] == [0.25, 0.25]


@pytest.mark.parametrize("seed", range(20))
def test_no_cover_is_smaller(seed):
    mask = np.random.default_rng(seed).random((4, 4)) < 0.5
    blocks = [tuple(block) for block in np.random.default_rng(0).permutation(np.argwhere(mask))]

    def covers(chosen):
        return all({b[axis] for b in chosen} == {b[axis] for b in blocks} for axis in (0, 1))

    cover = smallest_cover(blocks)
    assert covers(cover) and cover <= set(blocks)
    assert not any(map(covers, itertools.combinations(blocks, len(cover) - 1)))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"budget": "global"}, "budget must be one of 'layer', 'model'"),
        ({"density": lambda layer: 25}, "the density of 'block_sparse_conv.*from 0 to 1"),
    ],
)
def test_bad_arguments(options, message):
    with pytest.raises(ValueError, match=message):
        fit(sparse_model(1.0), bs.BlockPruning(**options))
