"""Code that was written for Keras's layers stays right on the sparse ones."""

import pickle

import keras
import numpy as np
import pytest
import tensorflow as tf
from hypothesis import given, settings
from hypothesis import strategies as st

import tf_blocksparse as bs
from tf_blocksparse.layers import BlockSparseDense
from tf_blocksparse.layers._einsum import BlockSparseEinsumDense

from .checks import assert_close, f64, normal, randomize

SPARSITY = {"density": 0.5, "block_size": 8}
KINDS = {
    "Dense": (BlockSparseDense, (24,), (3, 20)),
    "EinsumDense": (BlockSparseEinsumDense, ("abc,cde->abde", (None, 3, 8)), (2, 3, 20)),
    "Conv1D": (bs.layers.BlockSparseConv1D, (24, 3), (2, 5, 20)),
    "Conv2D": (bs.layers.BlockSparseConv2D, (24, 2, 2), (2, 5, 4, 20)),
    "Conv2DTranspose": (bs.layers.BlockSparseConv2DTranspose, (24, 2, 2), (2, 3, 4, 20)),
}
each_kind = pytest.mark.parametrize("name", KINDS)
with_lora = pytest.mark.parametrize("name", list(KINDS)[:-1])


def pair(name, **options):
    """Our layer, Keras's in float64 with the same kernel, and an input."""
    kind, arguments, shape = KINDS[name]
    ours = kind(*arguments, **SPARSITY, **options)
    stock = getattr(keras.layers, name)(*arguments, dtype="float64", **options)
    for layer in (ours, stock):
        layer.build(shape)
    stock.kernel.assign(f64(randomize(ours).kernel))
    if ours.bias is not None:
        stock.bias.assign(f64(ours.bias))
    return ours, stock, normal(*shape)


@each_kind
def test_it_is_keras_layer_with_a_dense_kernel(name):
    ours, stock, x = pair(name)
    assert isinstance(ours, type(stock)) and ours.kernel.shape == stock.kernel.shape
    assert ours.trainable_weights[0] is ours.blocks
    assert_close(ours(x), stock(x))
    with tf.GradientTape() as tape:
        loss = keras.ops.sum(ours.kernel**2) / 2
    assert_close(ours.blocks.packing.unpack(tape.gradient(loss, ours.blocks)), stock.kernel)


@each_kind
def test_assigning_to_the_kernel_keeps_the_blocks(name):
    ours, stock, _ = pair(name)
    new = normal(*stock.kernel.shape, seed=5)
    ours.kernel.assign(new)
    np.testing.assert_array_equal(ours.kernel, np.where(f64(stock.kernel), new, 0))
    with pytest.raises(ValueError, match=r"Assign blocks to the layer's \.blocks"):
        ours.kernel.assign(ours.blocks)


@each_kind
@pytest.mark.parametrize("lora", [False, True])
def test_a_training_step_never_builds_the_dense_kernel(name, lora, monkeypatch):
    ours, _, x = pair(name, kernel_regularizer="l2")
    if lora and hasattr(ours, "enable_lora"):
        ours.enable_lora(2)
    monkeypatch.delattr(bs.BlockLayout, "unpack")
    model = keras.Sequential([ours])
    model.compile("adam", "mse")
    assert model.train_on_batch(x, 0 * model(x)) > 0


@with_lora
def test_lora_is_that_of_keras_and_is_saved(name, tmp_path):
    ours, stock, x = pair(name, activation="relu")
    for layer in (ours, stock):
        layer.enable_lora(2, 6)
    randomize(ours)
    for theirs, weight in zip(stock.trainable_weights, ours.trainable_weights, strict=True):
        theirs.assign(f64(weight))
    assert_close(ours(x), stock(x))
    assert_close(ours.kernel, stock.kernel)
    model = keras.Sequential([keras.Input(x.shape[1:]), ours])
    model.save(tmp_path / "model.keras")
    model.save_weights(tmp_path / "model.weights.h5")
    plain = keras.Sequential([keras.Input(x.shape[1:]), pair(name, activation="relu")[0]])
    plain.load_weights(tmp_path / "model.weights.h5")
    for loaded in keras.saving.load_model(tmp_path / "model.keras"), plain, bs.densify(model):
        assert_close(loaded(x), stock(x))


def test_the_arguments_that_dense_takes():
    matrix, x = normal(20, 24), normal(3, 20)
    start = keras.initializers.Constant(matrix)
    layer = BlockSparseDense(24, "relu", kernel_initializer=start, lora_rank=None, **SPARSITY)
    layer.activation = None
    y = layer(x)
    assert_close(y, f64(x) @ (matrix * np.kron(layer.layout.mask, np.ones((8, 8)))[:20]))
    assert f64(BlockSparseDense(24, kernel_initializer=None, **SPARSITY)(x)).all()
    adapted = BlockSparseDense(24, lora_rank=2, **SPARSITY)
    adapted(x)
    assert [w.name for w in adapted.trainable_weights] == ["bias", "lora_kernel_a", "lora_kernel_b"]


@settings(derandomize=True, deadline=None, max_examples=40)
@given(st.integers(20, 200), st.integers(20, 200), st.floats(0.05, 1))
def test_by_default_every_input_and_output_has_a_weight(inputs, units, density):
    layer = BlockSparseDense(units, density=density)
    layer.build((None, inputs))
    kernel = layer.kernel.numpy()
    assert kernel.any(0).all() and kernel.any(1).all()


def test_blocks_that_would_cut_features_off_are_refused():
    with pytest.raises(ValueError, match="Give block_size=16"):
        BlockSparseDense(64, density=0.25, block_size=32)(normal(1, 64))
    with pytest.raises(ValueError, match="Give block_size=8"):
        bs.layers.BlockSparseConv1D(100, 1, density=0.1, block_size=32)(normal(1, 1, 128))
    with pytest.raises(ValueError, match="a density of at least 1/4"):
        BlockSparseDense(4, density=0.1)(normal(1, 64))


def by_arrays(model, folder):
    weights = pickle.loads(pickle.dumps([weight.copy() for weight in model.get_weights()]))
    return lambda target: target.set_weights(weights)


def by_variables(model, folder):
    return lambda target: target.weights[0].assign(model.weights[0])


def by_legacy_file(model, folder):
    model.save(folder / "model.h5")
    return lambda target: target.load_weights(folder / "model.h5")


def by_saved_model(model, folder):
    tf.saved_model.save(model, folder)
    path = str(folder / "variables" / "variables")
    return lambda target: tf.train.Checkpoint(target).restore(path).expect_partial()


@pytest.mark.parametrize("save", [by_arrays, by_variables, by_legacy_file, by_saved_model])
def test_weights_of_another_layout_are_refused(save, tmp_path):
    model, same, other = (
        keras.Sequential([keras.Input([32]), BlockSparseDense(32, seed=seed, **SPARSITY)])
        for seed in (1, 1, 2)
    )
    load, x = save(model, tmp_path), normal(2, 32)
    load(same)
    np.testing.assert_array_equal(same(x), model(x))
    with pytest.raises(ValueError, match="different layout"):
        load(other)


@each_kind
def test_an_eager_recompute_grad_reaches_the_weights(name):
    ours, _, x = pair(name)
    x = tf.constant(x)
    gradients = []
    for call in ours, tf.recompute_grad(ours):
        with tf.GradientTape() as tape:
            y = call(x)
        gradients.append(tape.gradient(y, ours.blocks))
    assert_close(*gradients)
