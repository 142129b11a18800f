"""`accelerate`, `sparsify` and `densify`."""

import keras
import numpy as np
import pytest
from keras import layers

import tf_blocksparse as bs
from layers.checks import assert_close, normal, randomize, runs_natively

from . import zoo
from .zoo import BLOCK, X, all_layers, built, ours

each_model = pytest.mark.parametrize("name", zoo.MODELS)


def sparsify(model, density=0.25, **options):
    lines = []
    return bs.sparsify(model, BLOCK, density, report=lines.append, **options), lines[0]


def one_layer(layer, *shape):
    return randomize(keras.Sequential([keras.Input(shape), layer]))


@each_model
def test_accelerate_reaches_every_norm_and_attention(name, capsys):
    model, count = built(name), zoo.MODELS[name][1]
    fast = bs.accelerate(model)
    assert f"converted {count} of {count} layers" in capsys.readouterr().out
    assert (len(ours(fast)), ours(model)) == (count, [])
    assert isinstance(fast, type(model))
    with runs_natively("Norm"):
        assert_close(fast(X), model(X))


@each_model
def test_sparsify_keeps_the_largest_blocks_and_densify_goes_back(name):
    model = built(name)
    before = model(X)
    small, _ = sparsify(model)
    assert_close(model(X), before)
    assert [layer.layout.density for layer in ours(small)] == [0.25] * zoo.MODELS[name][2]
    assert [x.name for x in all_layers(small)] == [x.name for x in all_layers(model)]
    last = {"sequential": model.layers[-1:], "functional": model.layers[1:2]}
    expected = zoo.prune_by_hand(model, 0.25, last.get(name, all_layers(model)))(X)
    with runs_natively("Matmul"):
        assert_close(small(X), expected)
    assert_close(sparsify(model, None)[0](X), expected)
    stock = bs.densify(bs.accelerate(small))
    assert list(map(type, all_layers(stock))) == list(map(type, all_layers(model)))
    np.testing.assert_equal(stock.get_weights(), model.get_weights())


@each_model
def test_the_copy_trains_and_the_original_stays(name):
    model = built(name)
    model.compile("adam", "mse")
    model.fit(X, X, verbose=0)
    before, small = model.get_weights(), bs.accelerate(sparsify(model)[0])
    start = small.get_weights()
    small.compile(keras.optimizers.Adam(0.01), "mse", jit_compile=name == "functional")
    losses = small.fit(X, -X, epochs=20, verbose=0).history["loss"]
    assert losses[-1] < 0.8 * losses[0]
    assert all((old != new).any() for old, new in zip(start, small.get_weights(), strict=True))
    np.testing.assert_equal(model.get_weights(), before)


def test_sharing_policies_and_frozen_flags_are_kept():
    x = keras.Input((32,))
    shared = layers.Dense(32, name="shared", dtype="mixed_bfloat16")
    frozen = layers.Dense(32, name="frozen", trainable=False, kernel_regularizer="l2")
    model = keras.Model(x, shared(keras.Sequential([shared, frozen], name="inner")(x)))
    small, _ = sparsify(model)
    shared, frozen = small.get_layer("inner").layers
    assert shared is small.get_layer("shared") and isinstance(shared, bs.layers.BlockSparseDense)
    assert (shared.dtype_policy.name, frozen.trainable) == ("mixed_bfloat16", False)
    assert (len(small.trainable_weights), len(small.weights)) == (2, 4)
    assert isinstance(frozen.kernel_regularizer, keras.regularizers.L2)


@pytest.mark.parametrize(
    ("layer", "shape"),
    [
        (layers.Dense(21, "softmax", use_bias=False), (19,)),
        (layers.Dense(16, dtype="float64"), (3, 16)),
        (layers.EinsumDense("...a,ab->...b", 16, "relu", "b"), (3, 16)),
        (layers.EinsumDense("abc,dc->adb", (16, 3), "gelu", "db"), (3, 16)),
        (layers.EinsumDense("abcd,dec->abe", (None, 16), bias_axes="e"), (3, 4, 6)),
        (layers.Conv1D(16, 3, dilation_rate=2), (9, 20)),
        (layers.Conv2D(16, (3, 2), 2, "same", activation="silu"), (6, 7, 16)),
        (layers.Conv3D(16, 2), (3, 3, 3, 16)),
    ],
)
def test_each_kind_of_layer(layer, shape):
    model, x = one_layer(layer, *shape), normal(2, *shape)
    small, _ = sparsify(model, None, force=True)
    assert len(ours(small)) == 1
    assert_close(small(x), model(x))
    np.testing.assert_equal(bs.densify(small).get_weights(), model.get_weights())


@pytest.mark.parametrize(
    ("options", "converted"),
    [
        ({"strides": 2}, True),
        ({"padding": [(1, 0)]}, False),
        ({"strides": 2, "dilation_rate": 2}, False),
    ],
)
@pytest.mark.parametrize(
    "kind", [bs.layers.BlockSparseConv1D, bs.layers.BlockSparseConv1DTranspose]
)
def test_densify_changes_the_convolutions_that_keras_has(kind, options, converted):
    model = one_layer(kind(16, 3, density=0.5, block_size=8, **options), 5, 32)
    stock = bs.densify(model)
    assert len(ours(stock)) == (not converted)
    assert_close(stock(X), model(X))


class Doubling(layers.Dense):
    def call(self, x):
        return 2 * super().call(x)


class Tied(layers.Layer):
    def __init__(self):
        super().__init__()
        self.encoder = layers.Dense(32)

    def build(self, shape):
        self.encoder.build(shape)
        self.tied = self.encoder.kernel

    def call(self, x):
        return keras.ops.matmul(self.encoder(x), keras.ops.transpose(self.tied))


@pytest.mark.parametrize(
    ("make", "reason"),
    [
        (lambda: Doubling(32), "subclass"),
        (Tied, "uses its weights directly"),
        (lambda: layers.Dense(32, lora_rank=2), "LoRA"),
        (lambda: layers.Dense(5), "one block wide"),
        (lambda: layers.Dense(32, name="spared"), "layer_filter"),
        (lambda: layers.Conv1D(32, 1, groups=2), "grouped"),
        (lambda: layers.EinsumDense("abc,bcd->abd", (5, 32)), "not a matrix product"),
        (lambda: layers.Dense(32, kernel_regularizer="orthogonal_regularizer"), "kernel's shape"),
    ],
)
def test_what_is_left_and_why(make, reason):
    model = one_layer(make(), 5, 32)
    small, report = sparsify(model, layer_filter=lambda layer: layer.name != "spared")
    assert "converted 0 of" in report and reason in report
    np.testing.assert_array_equal(small(X), model(X))


def test_a_layer_stays_dense_where_that_is_faster():
    model = built("sequential")
    for density in None, 0.9:
        small, report = sparsify(model, density)
        assert not ours(small) and report.count("dense is faster") == 2
    assert len(ours(sparsify(model, 0.9, force=True)[0])) == 2


def test_masks_pass_through_converted_layers():
    model = keras.Sequential(
        [
            layers.Embedding(9, 32, mask_zero=True),
            layers.Dense(32),
            layers.LayerNormalization(),
            layers.GlobalAveragePooling1D(),
        ]
    )
    model(np.array([[1, 2, 0]]))
    small = bs.accelerate(sparsify(randomize(model))[0])
    assert_close(small(np.array([[1, 2, 0, 0]])), small(np.array([[1, 2]])))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: bs.sparsify(zoo.sequential()), "is not built"),
        (lambda: bs.accelerate("model.keras"), "must be a Keras 3 model"),
        (lambda: bs.sparsify(built("sequential"), density=20), "sparsify: density must be from"),
        (lambda: bs.densify(zoo.sequential(), layer_filter=layers.Dense), "must be a function"),
        (lambda: bs.densify(zoo.sequential(), report=True), "report must be a function"),
    ],
)
def test_bad_arguments(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call()
