"""`BlockRegrowth`."""

import gc
import weakref

import keras
import numpy as np
import pytest
import tensorflow as tf

import tf_blocksparse as bs
from layers.checks import assert_close, normal

from .runs import (
    BLOCK,
    CALLBACKS,
    X,
    Y,
    fit,
    in_float64,
    layouts,
    reaches_every_feature,
    sparse_model,
)


def block_sums(matrix):
    """Of the squares."""
    tiles = np.reshape(
        matrix, (-1, matrix.shape[-2] // BLOCK, BLOCK, matrix.shape[-1] // BLOCK, BLOCK)
    )
    return np.square(tiles, dtype=np.float64).sum((0, 2, 4))


def kernels_by_step(model, callback, **options):
    seen = [[(x.layout, x.kernel.numpy()) for x in model.layers]]
    watch = keras.callbacks.LambdaCallback(
        on_train_batch_end=lambda batch, logs: seen.append(
            [(x.layout, x.kernel.numpy()) for x in model.layers]
        )
    )
    fit(model, callback, watch, **options)
    return seen


def test_weak_blocks_move_on_a_falling_schedule_and_start_at_zero():
    model = sparse_model(0.5, keras.optimizers.SGD(0.0))
    seen = kernels_by_step(model, bs.BlockRegrowth(0.6, 20, frequency=5), epochs=3)
    moved = {}
    for step in range(1, len(seen)):
        for (old, before), (new, after) in zip(seen[step - 1], seen[step], strict=True):
            assert new.num_blocks == old.num_blocks and reaches_every_feature(new)
            stays = np.kron(old.mask & new.mask, np.ones((BLOCK, BLOCK)))
            np.testing.assert_array_equal(after, before * stays)
            if new != old:
                moved[step] = (new.mask & ~old.mask).sum()
                sums, dropped = block_sums(before), old.mask & ~new.mask
                assert sums[dropped].mean() < sums[old.mask].mean()
    assert moved == {6: 6, 11: 4, 16: 1}


@pytest.mark.parametrize("jit_compile", [False, True])
def test_growth_follows_the_gradient_of_stock_layers(jit_compile):
    model = sparse_model(0.5, keras.optimizers.SGD(0.1), jit_compile=jit_compile)
    stock, plain = bs.densify(model, report=None), sparse_model(0.5, keras.optimizers.SGD(0.1))
    old = layouts(model)
    model.fit(
        X[:8],
        Y[:8],
        4,
        1,
        0,
        [bs.BlockRegrowth(0.3, 99, frequency=1, grow="gradient")],
        shuffle=False,
    )
    plain.train_on_batch(X[:4], Y[:4])
    stock.set_weights([w for x in plain.layers for w in (x.kernel.numpy(), x.bias.numpy())])
    with tf.GradientTape() as tape:
        loss = tf.reduce_mean((stock(X[4:8]) - Y[4:8]) ** 2)
    gradients = tape.gradient(loss, [layer.kernel for layer in stock.layers])
    plain.train_on_batch(X[4:8], Y[4:8])
    for layer, other, before, gradient in zip(
        model.layers, plain.layers, old, gradients, strict=True
    ):
        sums = np.where(before.mask, 0, block_sums(gradient))
        assert np.array_equal(layer.layout.mask & ~before.mask, sums >= np.sort(sums, None)[-4])
        # The step that measured trained the layer's own blocks as any other does.
        stays = np.kron(before.mask & layer.layout.mask, np.ones((BLOCK, BLOCK)))
        np.testing.assert_allclose(layer.kernel, other.kernel * stays, atol=1e-6)
        assert layer.blocks.probe is None


def test_it_finds_the_blocks_that_the_data_needs():
    teacher = np.kron(np.eye(8)[::-1], np.ones((BLOCK, BLOCK))) * normal(64, 64)
    x = normal(256, 64, seed=1)
    layer = bs.layers.BlockSparseDense(64, density=0.25, block_size=BLOCK)
    model = keras.Sequential([keras.Input([64]), layer])
    model.compile(keras.optimizers.Adam(0.05), "mse")
    assert not layer.layout.mask[::-1].diagonal().all()
    regrowth = bs.BlockRegrowth(0.5, 160, frequency=40, grow="gradient")
    model.fit(np.tile(x, (50, 1)), np.tile(x @ teacher, (50, 1)), 64, 1, 0, [regrowth])
    assert layer.layout.mask[::-1].diagonal().all()


def test_a_very_sparse_layer_never_needs_its_dense_size():
    width = 1 << 17  # 69 GB as a dense kernel
    layer = bs.layers.BlockSparseDense(width, density=2 * 4 / width, block_size=4)
    model, x = keras.Sequential([keras.Input([width]), layer]), normal(2, width)
    model.compile("sgd", "mse")
    before = layer.layout
    model.fit(x, x, 1, 1, 0, [bs.BlockRegrowth(0.3, 9, frequency=1, grow="gradient")])
    assert layer.layout != before and layer.layout.num_blocks == before.num_blocks


class Cell(keras.Layer):
    state_size = 32

    def __init__(self):
        super().__init__()
        self.inner = bs.layers.BlockSparseDense(32, density=0.5, block_size=BLOCK)

    def build(self, shape):
        self.inner.build(shape)

    def call(self, x, states):
        y = keras.ops.tanh(self.inner(x + states[0]) + x @ self.inner.kernel)
        return y, [y]


def test_the_gradient_sums_over_a_loop_and_over_reads_of_the_kernel():
    cell = Cell()
    model = keras.Sequential([keras.Input(X.shape[1:]), keras.layers.RNN(cell)])
    model.compile(keras.optimizers.SGD(0.0), "mse")
    before, kernel, y = cell.inner.layout, tf.Variable(cell.inner.kernel.numpy()), 0
    with tf.GradientTape() as tape:
        for x in X.swapaxes(0, 1):
            y = tf.tanh(tf.matmul(2 * x + y, kernel))
        loss = tf.reduce_mean((y - Y[:, 0]) ** 2)
    sums = np.where(before.mask, 0, block_sums(tape.gradient(loss, kernel)))
    model.fit(X, Y[:, 0], 40, 2, 0, [bs.BlockRegrowth(0.25, 99, frequency=1, grow="gradient")])
    assert np.array_equal(cell.inner.layout.mask & ~before.mask, sums >= np.sort(sums, None)[-2])


@pytest.mark.parametrize("wrap", [lambda step: step, tf.function])
def test_growth_ignores_a_backward_pass_for_the_inputs(wrap):
    layer = bs.layers.BlockSparseDense(32, "tanh", False, density=0.5, block_size=BLOCK)
    model, x, y = keras.Sequential([keras.Input([32]), layer]), tf.constant(X[:, 0] + 1), Y[:, 0]

    def gradient(function, weight):
        with tf.GradientTape() as tape:
            with tf.GradientTape() as inner:
                inner.watch(x)
                result = function(x)
            penalty = tf.reduce_mean(inner.gradient(result, x) ** 2)
            loss = tf.reduce_mean((result - y) ** 2) + penalty
        return tape.gradient(loss, weight)

    before, kernel = layer.layout, tf.Variable(layer.kernel.numpy())
    sums = np.where(before.mask, 0, block_sums(gradient(lambda x: tf.tanh(x @ kernel), kernel)))
    step = wrap(lambda: gradient(model, layer.blocks))
    callback = bs.BlockRegrowth(0.4, 99, frequency=1, grow="gradient")
    callback.set_model(model)
    callback.on_train_begin()
    for batch in range(2):
        callback.on_train_batch_begin(batch)
        step()
        callback.on_train_batch_end(batch)
    assert np.array_equal(layer.layout.mask & ~before.mask, sums >= np.sort(sums, None)[-3])


@pytest.mark.parametrize("name", ["Adam", "Lion", "RMSprop", "SGD"])
def test_a_new_block_has_no_momentum_whatever_the_sign_of_the_others(name):
    layer = bs.layers.BlockSparseDense(32, density=0.5, block_size=BLOCK, use_bias=False)
    layer.build((None, 32))
    options = {"RMSprop": {"momentum": 0.9, "centered": True}, "SGD": {"momentum": 0.9}}
    optimizer = getattr(keras.optimizers, name)(use_ema=True, **options.get(name, {}))
    layer.blocks.assign(tf.ones(layer.blocks.shape))
    optimizer.apply([tf.fill(layer.blocks.shape, -1.0 if name == "SGD" else 1.0)], [layer.blocks])
    is_new = ~layer.layout.mask.ravel()
    bs.layers._blocks.change_layouts([(layer.blocks, bs.BlockLayout(np.ones((4, 4)), BLOCK))])
    for state in optimizer.variables[2:]:
        assert state.numpy()[is_new].any() == state.name.endswith("velocity"), state.name


@pytest.mark.parametrize("name", CALLBACKS)
def test_a_sparse_layer_that_cannot_change_is_named(name):
    class Own(bs.layers.BlockSparseDense):
        pass

    density, callback = CALLBACKS[name]
    model = sparse_model(density, None)
    model.add(Own(32, density=density, block_size=BLOCK, name="own"))
    model.compile("adam", "mse")
    with pytest.warns(UserWarning, match="alone:\n.*own: it is a subclass"):
        fit(model, callback())


def test_no_gradient_is_kept_after_an_update():
    model, totals = sparse_model(0.5), []

    def note(batch, logs):
        totals.extend(
            weakref.ref(x.blocks.probe._total.handle) for x in model.layers if x.blocks.probe
        )

    fit(
        model, CALLBACKS["gradient"][1](), keras.callbacks.LambdaCallback(on_train_batch_begin=note)
    )
    gc.collect()
    assert [total() for total in totals] == [None, None]


def test_the_seed_decides():
    models = [sparse_model(0.5) for _ in range(3)]
    for index, (model, seed) in enumerate(zip(models, (0, 0, 1), strict=True)):
        keras.utils.set_random_seed(index)
        fit(model, bs.BlockRegrowth(0.5, 10, frequency=5, seed=seed), epochs=1)
    assert layouts(models[0]) == layouts(models[1]) != layouts(models[2])


def test_an_interrupted_step_leaves_no_probe():
    class Interrupted(keras.Sequential):
        def train_step(self, data):
            if self.layers[0].blocks.probe:
                raise KeyboardInterrupt
            return super().train_step(data)

    model = Interrupted(sparse_model(0.5).layers)
    model.compile("adam", "mse")
    with pytest.raises(KeyboardInterrupt):
        fit(model, CALLBACKS["gradient"][1]())
    fit(model, epochs=1)
    assert model.optimizer.iterations == 20


@pytest.mark.parametrize("order", [1, -1])
def test_it_runs_beside_pruning(order):
    model = sparse_model(0.75)
    both = [bs.BlockPruning(0.5, end_step=12, frequency=6), CALLBACKS["gradient"][1]()]
    fit(model, *both[::order])
    assert [layout.density for layout in layouts(model)] == [0.5, 0.5]
    assert all(map(reaches_every_feature, layouts(model)))
    assert_close(model.predict(X, verbose=0), in_float64(model))


def test_a_schedule_that_is_already_over_is_reported():
    model = sparse_model(0.5)
    fit(model, epochs=1)
    with pytest.warns(UserWarning, match="no block has moved.*at step 20"):
        fit(model, bs.BlockRegrowth(end_step=5), epochs=1)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"fraction": 30}, "fraction must be from 0 to 1"),
        ({"grow": "rigl"}, "grow must be one of 'random', 'gradient'"),
        ({"frequency": 0}, "frequency must be at least 1"),
        ({"layer_filter": lambda layer: False}, "(?s)no sparse layer.*layer_filter leaves it out"),
    ],
)
def test_bad_arguments(options, message):
    with pytest.raises(ValueError, match=message):
        fit(sparse_model(0.5), bs.BlockRegrowth(**options))
