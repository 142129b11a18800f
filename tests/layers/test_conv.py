import json

import keras
import numpy as np
import pytest
import tensorflow as tf

import tf_blocksparse as bs
from layers.checks import assert_close, f64, normal, randomize, runs_natively
from layers.test_saving import checkpoint, weights_file
from tf_blocksparse.layers import BlockSparseConv1D, BlockSparseConv2D, BlockSparseConv2DTranspose

GROUPS = bs.ChannelGroups([([4, 0, 2], [1, 5]), ([2, 9], [6, 5, 0])], (10, 12))
X = normal(4, 6, 6, 10)


def dense_kernel(layer):
    return layer.layout.unpack(f64(layer.blocks)).numpy()


@pytest.mark.parametrize("data_format", ["channels_last", "channels_first"])
@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("Conv1D", {"padding": "causal", "dilation_rate": 2, "activation": "tanh"}),
        ("Conv2D", {"padding": "same", "strides": (2, 1), "activation": "relu"}),
        ("Conv3D", {"strides": 2, "use_bias": False}),
        ("Conv1DTranspose", {"strides": 4}),
        ("Conv1DTranspose", {"strides": 3, "output_padding": 1}),
        ("Conv2DTranspose", {"padding": "same", "strides": 2, "activation": "gelu"}),
        ("Conv2DTranspose", {"padding": "same", "strides": 2, "output_padding": (0, 1)}),
        ("Conv3DTranspose", {"strides": (1, 2, 3)}),
    ],
)
def test_equals_the_keras_layer(name, options, data_format):
    rank, axis = int(name[4]), 1 if data_format == "channels_first" else -1
    taps, x = (3, 2, 1)[:rank], normal(2, *(7, 6, 4)[:rank], 20)
    ours = getattr(bs.layers, f"BlockSparse{name}")(
        30, taps, density=0.5, block_size=8, data_format=data_format, **options
    )
    stock = getattr(keras.layers, name)(30, taps, dtype="float64", **options)
    arranged = np.moveaxis(x, -1, axis)
    ours.build(arranged.shape)
    stock.build(x.shape)
    stock.set_weights([dense_kernel(randomize(ours)), *ours.get_weights()[1:]])
    with runs_natively("Conv"):
        y = ours(arranged)
    assert_close(np.moveaxis(y, axis, -1), stock(x))
    assert ours.compute_output_shape(arranged.shape) == y.shape
    config = json.loads(json.dumps(ours.get_config()))
    assert type(ours).from_config(config).get_config() == ours.get_config()


@pytest.mark.parametrize("kind", [BlockSparseConv2D, BlockSparseConv2DTranspose])
def test_explicit_padding_with_dilated_strides(kind):
    layer = kind(12, 3, 2, [(1, 0), (2, 1)], dilation_rate=(1, 2), density=1, block_size=4)
    sizes = (3, 3) if kind is BlockSparseConv2D else (12, 12)
    assert layer(X).shape == layer.compute_output_shape(X.shape) == (4, *sizes, 12)


@pytest.mark.parametrize("policy", ["mixed_float16", "mixed_bfloat16", "float64"])
def test_policies(policy):
    layer = BlockSparseConv2D(12, 3, layout=GROUPS, dtype=policy)
    layer.build(X.shape)
    y = randomize(layer)(X)
    assert y.dtype == layer.compute_dtype
    exact = tf.nn.conv2d(f64(X), dense_kernel(layer), 1, "VALID") + f64(layer.bias)
    assert_close(y, exact, layer.compute_dtype)


@pytest.mark.parametrize("kind", [BlockSparseConv2D, BlockSparseConv2DTranspose])
@pytest.mark.parametrize(
    "layout",
    [
        bs.BlockLayout([[1, 1, 1], [0, 1, 0], [0, 1, 0]], 32),
        bs.ChannelGroups([(range(96), range(40)), (range(20), range(30, 96))]),
    ],
    ids=["blocks", "groups"],
)
def test_initializers_scale_by_the_real_fan_in(kind, layout):
    layer = kind(96, 5, layout=layout, kernel_initializer=keras.initializers.HeNormal(0))
    layer.build((None, None, None, 96))
    squares = np.sum(dense_kernel(layer) ** 2, (0, 1, 2 if kind is BlockSparseConv2D else 3))
    np.testing.assert_allclose(squares.reshape(-1, 8).mean(axis=1), 2, rtol=0.1)


def test_a_norm_constraint_applies_to_the_dense_kernel():
    constraint = keras.constraints.UnitNorm([0, 1])
    layer = BlockSparseConv1D(12, 3, layout=GROUPS, kernel_constraint=constraint)
    layer.build((None, None, 10))
    exact = constraint(dense_kernel(layer).astype(np.float32))
    assert_close(GROUPS.unpack(layer.blocks.constraint(layer.blocks)), exact)


def autoencoder(groups=GROUPS, seed=0):
    return keras.Sequential(
        [
            keras.Input([None, None, 10]),
            BlockSparseConv2D(12, 3, padding="same", layout=groups, activation="silu"),
            BlockSparseConv2D(16, 2, 2, density=0.5, block_size=4, seed=seed),
            BlockSparseConv2DTranspose(10, 3, 2, "same", density=0.5, block_size=4),
        ]
    )


@pytest.mark.parametrize("jit_compile", [False, True])
def test_trains_saves_and_serves_at_any_image_size(tmp_path, jit_compile):
    keras.utils.set_random_seed(0)
    model = autoencoder()
    model.compile(keras.optimizers.Adam(0.03), "mse", jit_compile=jit_compile)
    with runs_natively("Conv", "ConvFilterGrad"):
        losses = model.fit(X, X, epochs=20, verbose=0).history["loss"]
    assert losses[-1] < 0.7 * losses[0]
    model.save(tmp_path / "model.keras")
    model.export(str(tmp_path / "served"), verbose=False)
    served, x = tf.saved_model.load(tmp_path / "served"), normal(1, 10, 4, 10)
    np.testing.assert_array_equal(keras.saving.load_model(tmp_path / "model.keras")(x), model(x))
    np.testing.assert_array_equal(served.serve(x), model(x))


@pytest.mark.parametrize("save", [weights_file, checkpoint])
def test_weights_load_under_their_own_layout_only(tmp_path, save):
    model, same = randomize(autoencoder()), autoencoder()
    load = save(model, tmp_path)
    load(same)
    np.testing.assert_array_equal(same(X), model(X))
    reordered = bs.ChannelGroups(GROUPS.get_config()["groups"][::-1], GROUPS.shape)
    for other in (autoencoder(reordered), autoencoder(seed=1)):
        with pytest.raises(ValueError, match="saved with a different layout"):
            load(other)


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: BlockSparseConv2D(0, 3, density=1), "filters must be at least 1, got 0"),
        (lambda: BlockSparseConv2D(8, (3, 3, 3), density=1), "kernel_size .* 2 spatial axes"),
        (lambda: BlockSparseConv2D(8, 3, padding="causal", density=1), "padding .* got 'causal'"),
        (lambda: BlockSparseConv2D(8, 3, groups=2, density=1), "groups"),
        (lambda: BlockSparseConv2D(10, 3, layout=GROUPS), r"\(channels, 10\).* got \(10, 12\)"),
        (lambda: BlockSparseConv2DTranspose(12, 3, layout=GROUPS), r"\(12, channels\)"),
        (lambda: BlockSparseConv2D(12, 3, layout=GROUPS)(X[..., :9]), r"\(9, 12\), got \(10, 12\)"),
        (lambda: BlockSparseConv2D(8, 7, density=1)(keras.Input(X.shape[1:])), "larger than"),
        (lambda: BlockSparseConv2DTranspose(8, 3, output_padding=1, density=1), "less than"),
    ],
)
def test_bad_arguments(build, message):
    with pytest.raises(ValueError, match=message):
        build()
