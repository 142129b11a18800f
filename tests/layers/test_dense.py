import keras
import numpy as np
import pytest
import scipy.special
import tensorflow as tf

import tf_blocksparse as bs
from layers.checks import assert_close, f64, normal, randomize, runs_natively
from tf_blocksparse.layers import BlockSparseDense

LAYOUT = bs.BlockLayout.random((37, 50), (8, 16), 0.4)
ACTIVATIONS = {
    None: lambda z: z,
    "relu": lambda z: np.maximum(z, 0),
    "gelu": lambda z: z * scipy.special.ndtr(z),
    "swish": lambda z: z * scipy.special.expit(z),
    "tanh": np.tanh,
}


def built(layout=LAYOUT, **options):
    layer = BlockSparseDense(layout.shape[1], layout=layout, **options)
    layer.build((None, layout.shape[0]))
    return layer


def dense_kernel(layer):
    return layer.layout.unpack(f64(layer.blocks)).numpy()


@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_values(activation):
    layer, x = randomize(built(activation=activation)), normal(3, 5, 37)
    with runs_natively("Matmul"):
        y = layer(x)
    assert_close(y, ACTIVATIONS[activation](x @ dense_kernel(layer) + f64(layer.bias)))
    assert layer.compute_output_shape(x.shape) == y.shape


@pytest.mark.parametrize(
    "policy", ["float32", "mixed_float16", "mixed_bfloat16", "bfloat16", "float64"]
)
def test_policies_and_gradients(policy):
    layer = randomize(built(dtype=policy))
    dtype = layer.compute_dtype
    x, dy = tf.cast(normal(6, 37), dtype), tf.cast(normal(6, 50, seed=1), dtype)
    with tf.GradientTape() as tape:
        y = layer(x)
    dkernel, dbias = tape.gradient(y, layer.trainable_weights, dy)
    assert (y.dtype, dkernel.dtype, dbias.dtype) == (dtype, *[layer.variable_dtype] * 2)
    assert_close(y, f64(x) @ dense_kernel(layer) + f64(layer.bias), dtype)
    assert_close(dkernel, LAYOUT.pack(f64(x).T @ f64(dy)), dtype)
    assert_close(dbias, f64(dy).sum(axis=0), dtype)


def test_takes_the_inputs_that_dense_takes():
    layer, x = built(use_bias=False), np.eye(37, dtype=np.int32)
    assert [weight.name for weight in layer.weights] == ["kernel"]
    for inputs in (x, x.astype(np.float64), tf.sparse.from_dense(x.astype(np.float32))):
        assert_close(layer(inputs), dense_kernel(layer))
    assert layer(np.zeros((0, 37))).shape == (0, 50)


def test_passes_masks_on():
    embedded = keras.layers.Embedding(5, 37, mask_zero=True)(np.array([[3, 1, 0]]))
    np.testing.assert_array_equal(built()(embedded)._keras_mask, [[True, True, False]])


@pytest.mark.parametrize("seed", [None, 7])
def test_the_drawn_layout_ignores_global_seeds_and_names(seed):
    for worker in range(2):
        keras.utils.set_random_seed(worker)
        layer = BlockSparseDense(256, density=0.25, seed=seed)
        assert layer.layout is None
        layer.build((None, 500))
        assert layer.layout == bs.BlockLayout.random((500, 256), 32, 0.25, seed or 0)
        assert layer.blocks.shape == (32, 32, 32)


@pytest.mark.parametrize(
    ("initializer", "axis", "total"),
    [
        ("lecun_normal", 0, 1),
        ("he_uniform", 0, 2),
        ("orthogonal", 0, 1),
        (keras.initializers.VarianceScaling(3, "fan_out", "untruncated_normal"), 1, 3),
    ],
)
def test_every_feature_starts_with_the_variance_of_a_dense_layer(initializer, axis, total):
    keras.utils.set_random_seed(0)
    layout = bs.BlockLayout.scale_free((1000, 1000), 40, 2)  # fans from 120 to about 500
    squares = np.sum(dense_kernel(built(layout, kernel_initializer=initializer)) ** 2, axis)
    np.testing.assert_allclose(squares.reshape(-1, 40).mean(axis=1), total, rtol=0.1)


def test_glorot_counts_both_real_fans_and_no_overhang():
    layer = built(bs.BlockLayout([[1, 0], [0, 1]], 64, shape=(74, 94)))
    first, last = np.abs(f64(layer.blocks))
    assert 0.95 < first.max() / np.sqrt(6 / (64 + 64)) <= 1.0001
    assert 0.95 < last.max() / np.sqrt(6 / (10 + 30)) <= 1.0001
    assert not last[10:].any() and not last[:, 30:].any()


def test_other_initializers():
    diagonal = bs.BlockLayout.banded((20, 20), 8, 1)
    np.testing.assert_array_equal(
        dense_kernel(built(diagonal, kernel_initializer="identity")), np.eye(20)
    )
    blocks = LAYOUT.pack(normal(37, 50)).numpy()
    layer = built(kernel_initializer=lambda shape, dtype: blocks, bias_initializer="ones")
    np.testing.assert_array_equal(layer.blocks, blocks)
    np.testing.assert_array_equal(layer.bias, np.ones(50))


def test_a_layout_with_no_blocks_gives_the_bias():
    layer = BlockSparseDense(3, density=0, bias_initializer="ones")
    np.testing.assert_array_equal(layer(normal(2, 5)), np.ones((2, 3)))


@pytest.mark.parametrize("jit_compile", [False, True])
def test_trains_as_a_dense_layer_with_masked_weights_does(jit_compile):
    keep = f64(LAYOUT.unpack(np.ones(LAYOUT.weight_shape))).astype(np.float32)

    class MaskedMaxNorm(keras.constraints.MaxNorm):
        def __call__(self, w):
            return super().__call__(w * keep)

    options = {"activation": "gelu", "kernel_regularizer": "l2", "activity_regularizer": "l2"}
    ours = built(kernel_constraint=keras.constraints.MaxNorm(0.5), **options)
    stock = keras.layers.Dense(50, kernel_constraint=MaskedMaxNorm(0.5), **options)
    stock.build((None, 37))
    stock.set_weights([dense_kernel(ours), np.zeros(50)])
    with runs_natively("Matmul", "SampledMatmul"):
        for layer in (ours, stock):
            model = keras.Sequential([keras.Input([37]), layer])
            model.compile(keras.optimizers.SGD(0.1), "mse", jit_compile=jit_compile)
            model.fit(normal(20, 37), normal(20, 50), batch_size=8, shuffle=False, verbose=0)
    assert_close(dense_kernel(ours), stock.kernel)
    assert_close(ours.bias, stock.bias)


@pytest.mark.parametrize(
    ("build", "error", "message"),
    [
        (lambda: BlockSparseDense(8), ValueError, "either layout or density, got neither"),
        (lambda: BlockSparseDense(50, layout=LAYOUT, density=1), ValueError, "got both"),
        (lambda: BlockSparseDense(8, layout=[[1]]), TypeError, "BlockLayout, got list"),
        (lambda: BlockSparseDense(8, layout=LAYOUT), ValueError, "8 outputs.* got 50"),
        (lambda: BlockSparseDense(0, density=1), ValueError, "units .* got 0"),
        (lambda: BlockSparseDense(8, density=25), ValueError, "density .* got 25"),
        (lambda: BlockSparseDense(8, density=1, block_size=0), ValueError, "block_size .* got 0"),
        (lambda: BlockSparseDense(8, density=1, seed=0.5), TypeError, "seed .* got 0.5"),
        (lambda: BlockSparseDense(8, density=1).build((2, None)), ValueError, "input features"),
        (lambda: BlockSparseDense(50, layout=LAYOUT)(normal(37, 4)), ValueError, r"\(4, 50\).*37"),
        (lambda: built()(normal(37, 4)), ValueError, "value 37"),
    ],
)
def test_bad_arguments(build, error, message):
    with pytest.raises(error, match=message):
        build()
