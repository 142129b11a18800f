"""A pruned layer that `sparsify` leaves dense keeps its zeros."""

import pickle

import keras
import numpy as np
import pytest
from keras import layers

import tf_blocksparse as bs
from layers.checks import f64, normal
from saved.parent import OwnConfig

from . import zoo
from .test_convert import Doubling, Tied, one_layer, sparsify
from .zoo import X, all_layers, ours


def lightly_pruned(name):
    return zoo.prune_by_hand(zoo.built(name), 0.8)


def kernels(model):
    return [f64(layer.kernel) for layer in zoo.with_kernels(model)]


def regrown(model, optimizer="adam", x=X, **options):
    """How many zeros `fit` fills. It must move every kernel."""
    before = kernels(model)
    model.compile(optimizer, "mse", **options)
    model.fit(x, normal(*model(x).shape, seed=1), batch_size=2, verbose=0)
    pairs = list(zip(before, kernels(model), strict=True))
    assert all((old != new).any() and (old == 0).any() for old, new in pairs)
    return sum(np.count_nonzero(new[old == 0]) for old, new in pairs)


@pytest.mark.parametrize("name", zoo.MODELS)
def test_the_zeros_outlast_saving_and_training(name, tmp_path):
    model = lightly_pruned(name)
    masked, report = sparsify(model, None)
    assert not ours(masked) and report.count("its zeros are masked") == zoo.MODELS[name][2]
    np.testing.assert_array_equal(masked(X), model(X))
    masked.save(tmp_path / "masked.keras")
    assert not regrown(keras.saving.load_model(tmp_path / "masked.keras"))
    assert all(layer.kernel.constraint is None for layer in zoo.with_kernels(model))


@pytest.mark.parametrize(
    ("optimizer", "options"),
    [
        (lambda: keras.optimizers.AdamW(use_ema=True), {}),
        (lambda: keras.optimizers.SGD(use_ema=True), {"jit_compile": True}),
        (lambda: keras.optimizers.SGD(gradient_accumulation_steps=2), {"run_eagerly": True}),
        (lambda: keras.optimizers.LossScaleOptimizer(keras.optimizers.SGD(use_ema=True), 8.0), {}),
    ],
)
def test_with_each_kind_of_step(optimizer, options):
    assert not regrown(sparsify(lightly_pruned("sequential"), None)[0], optimizer(), **options)


@pytest.mark.parametrize(
    "make",
    [
        lambda: Doubling(32),
        Tied,
        lambda: layers.Dense(32, dtype="mixed_bfloat16"),
        lambda: layers.Conv1D(32, 2, groups=2),
        lambda: layers.Conv1DTranspose(20, 2),
        lambda: layers.Dense(32, kernel_regularizer="orthogonal_regularizer"),
    ],
)
def test_whatever_the_reason_that_it_is_left(make):
    masked, _ = sparsify(less_one_block(one_layer(make(), 5, 32)), None)
    assert not ours(masked) and not regrown(masked)


@keras.saving.register_keras_serializable("tests")
class OwnBuild(layers.Dense):
    def build(self, shape):
        self._kernel = self.add_weight((shape[-1], self.units), name="kernel")
        self.bias = self.add_weight((self.units,), name="bias")


@keras.saving.register_keras_serializable("tests")
class Maker(keras.Layer):
    def __init__(self, units, **options):
        super().__init__(**options)
        self.child = OwnConfig(units)

    def build(self, shape):
        self.child.build(shape)

    def call(self, x):
        return self.child(x)


@pytest.mark.parametrize("kind", [OwnConfig, OwnBuild, Maker])
def test_a_subclass_that_ignores_the_constraint_keeps_its_mask(kind, tmp_path):
    model, _ = sparsify(less_one_block(one_layer(kind(32), 5, 32)), None)
    for _ in range(2):
        model.save(tmp_path / "masked.keras")
        model = keras.saving.load_model(tmp_path / "masked.keras")
        assert isinstance(model.layers[0], kind) and not regrown(model)
    clone = keras.models.clone_model(model)
    clone.set_weights(model.get_weights())
    assert not regrown(clone) and not regrown(pickle.loads(pickle.dumps(model)))
    stock = bs.densify(model, report=None)
    assert type(stock.layers[0]) is kind
    assert "tf_blocksparse" not in stock.to_json() and regrown(stock)


def less_one_block(model):
    for layer in zoo.with_kernels(model):
        kernel = layer.kernel.numpy()
        kernel[..., :8, 8:16] = 0
        layer.kernel.assign(kernel)
    return model


def test_its_own_constraint_counts_the_kept_weights_and_comes_back():
    model = less_one_block(one_layer(layers.Dense(32, kernel_constraint="unit_norm"), 5, 32))
    masked = pickle.loads(pickle.dumps(sparsify(model, None)[0]))
    assert not regrown(masked, keras.optimizers.Adam(0.1))
    np.testing.assert_allclose(np.linalg.norm(kernels(masked)[0], axis=0), 1, atol=1e-5)
    for other in bs.densify(masked, report=None), sparsify(masked, 0.25)[0]:
        (layer,) = other.layers
        assert type(layer.kernel.constraint) is keras.constraints.UnitNorm
        assert type(layer.kernel_constraint) is keras.constraints.UnitNorm


def test_densify_removes_the_masks():
    model = lightly_pruned("functional")
    stock = bs.densify(sparsify(model, None)[0], report=None)
    assert list(map(type, all_layers(stock))) == list(map(type, all_layers(model)))
    assert "tf_blocksparse" not in stock.to_json() and regrown(stock)


def test_a_layer_that_is_filtered_out_or_was_never_pruned_gets_none():
    zeros = one_layer(Doubling(32), 5, 32)
    zeros.set_weights([0 * weight for weight in zeros.get_weights()])
    for model, layer_filter in (
        (lightly_pruned("sequential"), lambda layer: False),
        (zoo.built("sequential"), None),
        (zeros, None),
    ):
        assert "tf_blocksparse" not in sparsify(model, None, layer_filter=layer_filter)[0].to_json()


def test_adapters_train_beside_the_mask_and_are_not_cut_once_merged(tmp_path):
    masked, _ = sparsify(lightly_pruned("functional"), None)
    for layer in zoo.with_kernels(masked):
        layer.enable_lora(2)
    assert regrown(masked)
    masked.save(tmp_path / "masked.keras")
    loaded = keras.saving.load_model(tmp_path / "masked.keras")
    loaded.compile(keras.optimizers.SGD(0.0), "mse")
    loaded.fit(X, X, verbose=0)
    np.testing.assert_allclose(kernels(loaded)[-1], kernels(masked)[-1], atol=1e-6)


def test_a_mask_of_another_shape_is_refused_by_name():
    (layer,) = sparsify(less_one_block(one_layer(layers.Dense(32), 5, 32)), None)[0].layers
    wider = one_layer(layers.Dense.from_config(layer.get_config()), 5, 64)
    with pytest.raises(ValueError, match=r"\(32, 32\).*\(64, 32\).*densify"):
        regrown(wider, x=normal(4, 5, 64))


def test_it_can_be_pruned_further():
    masked, _ = sparsify(lightly_pruned("sequential"), None)
    masked.compile("adam", "mse")
    masked.fit(X, X, callbacks=[bs.BlockPruning(0.25, zoo.BLOCK, 0, 0)], verbose=0)
    assert [layer.layout.density for layer in ours(sparsify(masked, None)[0])] == [0.25] * 2


@pytest.mark.parametrize(("side", "expected"), [(16, 16), (32, 32), (64, 32)])
def test_the_default_blocks_hold_none_of_the_pruned_ones(side, expected):
    model = one_layer(layers.Dense(200), 128)
    layout = bs.BlockLayout.random((128, 200), side, 0.3, seed=0)
    model.layers[0].kernel.assign(layout.unpack(layout.pack(model.layers[0].kernel)))
    (layer,) = bs.sparsify(model, force=True, report=None).layers
    assert layer.block_size == (expected, expected)
