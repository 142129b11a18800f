"""A converted model is whole: its code may read its layers, and it owes the original nothing."""

import collections
import copy
import pickle

import keras
import numpy as np
import pytest
from keras import layers, ops

import tf_blocksparse as bs
from layers.checks import assert_close, normal, randomize

from . import zoo
from .zoo import BLOCK, X, built, ours


def sparsify(model, density=None, **options):
    return bs.sparsify(model, BLOCK, density, report=None, **options)


class Reader(keras.Model):
    def __init__(self, read):
        super().__init__()
        self.dense, self.read = layers.Dense(32), read

    def call(self, x):
        return self.read(self.dense, self.dense(x))


READERS = {
    "mean square": lambda layer, y: y * ops.mean(ops.square(layer.kernel)),
    "isinstance": lambda layer, y: y * isinstance(layer, layers.Dense),
    "tied": lambda layer, y: y @ ops.transpose(layer.kernel),
    "tied by weights": lambda layer, y: ops.matmul(y, ops.transpose(layer.weights[0])),
    "tied by variables": lambda layer, y: y @ ops.transpose(layer.trainable_variables[0]),
    "tied by trainable": lambda layer, y: y @ ops.transpose(layer.trainable_weights[0]),
    "a row": lambda layer, y: y + layer.kernel[3] / layer.kernel.shape[0],
    "value": lambda layer, y: ops.einsum("abc,dc->abd", y, layer.kernel.value),
}


@pytest.mark.parametrize("name", READERS)
def test_code_that_reads_a_layer_gets_the_same(name):
    model = Reader(READERS[name])
    model(X)
    small = sparsify(zoo.prune_by_hand(randomize(model), 0.25))
    assert len(ours(small)) == 1
    assert_close(small(X), model(X))
    small.compile("sgd", "mse")
    before = small.dense.blocks.numpy()
    small.fit(X, X, verbose=0)
    assert (small.dense.blocks.numpy() != before).any()


TABLE = layers.Embedding(9, 32)


def through_a_global():
    tokens = keras.Input([5], dtype="int32")
    tied = layers.Lambda(lambda y: y @ ops.transpose(TABLE.embeddings), output_shape=(5, 9))
    return keras.Model(tokens, tied(layers.Dense(32)(TABLE(tokens)))), np.ones((2, 5), np.int32)


class InADeque(keras.Model):
    def __init__(self):
        super().__init__()
        self.dense = layers.Dense(32)
        self.queue = collections.deque([self.dense])

    def call(self, x):
        return self.queue[0](x)


@pytest.mark.parametrize("make", [through_a_global, lambda: (InADeque(), X)])
def test_changing_the_original_leaves_the_copy(make):
    model, x = make()
    expected = model(x)
    small = sparsify(model, force=True)
    randomize(model)
    assert_close(small(x), expected)


def test_a_class_that_reaches_the_original_is_refused():
    dense = layers.Dense(32)

    class Closed(keras.Model):
        def call(self, x):
            return dense(x)

    model = Closed()
    model.dense = dense
    model(X)
    with pytest.raises(ValueError, match=r"Closed\.call reaches"):
        sparsify(model)


def cloned(model):
    clone = keras.models.clone_model(model)
    clone(X)
    clone.set_weights(model.get_weights())
    return clone


@pytest.mark.parametrize("name", zoo.MODELS)
@pytest.mark.parametrize("again", [lambda m: pickle.loads(pickle.dumps(m)), copy.deepcopy, cloned])
def test_pickles_and_clones(name, again):
    small = bs.accelerate(sparsify(built(name), 0.25), report=None)
    other = again(small)
    assert list(map(type, ours(other))) == list(map(type, ours(small)))
    assert_close(other(X), small(X))


@pytest.mark.parametrize("name", ["sequential", "functional"])
def test_slices_and_extends(name, tmp_path):
    model = built(name)
    small, head = sparsify(model, force=True), layers.Dense(2)
    for cut in (lambda m: head(m.outputs[0]), lambda m: m.layers[-2].output):
        expected, actual = (keras.Model(m.inputs[0], cut(m)) for m in (model, small))
        actual.save(tmp_path / "model.keras")
        assert_close(keras.saving.load_model(tmp_path / "model.keras")(X), expected(X))


def test_the_last_classes_keep_their_weights():
    model = keras.Sequential([keras.Input([512]), layers.Dense(1000)])
    for density in 0.75, 0.05:
        assert bs.sparsify(model, 32, density, report=None).layers[0].kernel.numpy().any(0).all()
    kept = bs.BlockLayout.from_dense(normal(512, 1000), 32, 0.8).mask
    assert 0.5 < kept[:, -1].mean() < 1


def test_the_report_counts_emptied_features():
    model = keras.Sequential([keras.Input([32]), layers.Dense(32), layers.Dense(32)])
    model.layers[0].kernel.assign(normal(32, 32) * np.where(np.arange(32) < 8, 1e-3, 1))
    lines = []
    bs.sparsify(model, BLOCK, 0.5, report=lines.append)
    assert "8 outputs emptied" in lines[0].splitlines()[1]


def test_a_converted_model_is_cut_further():
    small = sparsify(built("subclassed"), 0.5)
    smaller = sparsify(small, 0.25)
    assert {layer.layout.density for layer in ours(smaller)} == {0.25}
    assert {layer.layout.density for layer in ours(small)} == {0.5}


@pytest.mark.parametrize(
    ("layer", "shape", "words"),
    [
        (layers.LSTM(32), (5, 32), "it can call bs.matmul"),
        (layers.SeparableConv2D(32, 2), (4, 4, 32), "a pointwise Conv"),
        (layers.Conv2DTranspose(32, 2), (4, 4, 32), "now sparse: 25.0%"),
    ],
)
def test_no_layer_with_a_kernel_is_passed_over_in_silence(layer, shape, words):
    lines = []
    bs.sparsify(keras.Sequential([keras.Input(shape), layer]), BLOCK, 0.25, report=lines.append)
    assert words in lines[0]
