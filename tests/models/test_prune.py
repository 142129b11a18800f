"""`prune`."""

import functools
import re

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers

import tf_blocksparse as bs
from layers.checks import assert_close, f64, normal
from tf_blocksparse.pruning import _least_squares

# Few causes behind many features, as real inputs have.
X = normal(400, 6) @ normal(6, 64, seed=1) / 3
UNSEEN = normal(200, 6, seed=2) @ normal(6, 64, seed=1) / 3


def quiet(model, data, density, **options):
    return bs.prune(model, data, density, report=None, **options)


def error(pruned, model, x):
    return np.linalg.norm(f64(pruned(x)) - f64(model(x))) / np.linalg.norm(f64(model(x)))


def built(function, *shape):
    keras.utils.set_random_seed(0)
    model = keras.Model(x := keras.Input(shape), function(x))
    for seed, weight in enumerate(model.weights):
        if len(weight.shape) == 1:
            weight.assign(weight + tf.cast(abs(normal(*weight.shape, seed=seed)) / 5, weight.dtype))
    return model


def stack(x, dtype=None):
    hidden = layers.Dense(256, "gelu", name="up", dtype=dtype)(x)
    return layers.Dense(32, name="head")(x + layers.Dense(64, name="down", dtype=dtype)(hidden))


def gated(x):
    hidden = layers.Dense(128, "silu", use_bias=False)(x) * layers.Dense(128, use_bias=False)(x)
    return layers.Dense(3)(layers.Dense(64, use_bias=False)(hidden))


def attending(x, layer):
    return layers.Dense(3)(x + layer()(x, x))


def convolving(x):
    for filters, strides in (48, 1), (64, 2):
        x = layers.Conv2D(filters, 3, strides, "same", use_bias=False)(x)
        x = layers.ReLU()(layers.BatchNormalization()(x))
    return layers.Dense(3)(layers.GlobalAveragePooling2D()(x))


def upsampling(x):
    for interpolation in "nearest", "bilinear":
        x = layers.UpSampling2D(interpolation=interpolation)(
            layers.Conv2D(48, 1, activation="relu")(x)
        )
    x = layers.Conv2D(32, 1, activation="relu")(x)
    return layers.Dense(3)(layers.GlobalAveragePooling2D()(x))


def sharing(x):
    shared = layers.Dense(64, "tanh")
    return layers.Dense(3)(shared(shared(x)))


STRUCTURES = {
    "stack": (stack, X, "hidden units"),
    "mixed": (functools.partial(stack, dtype="mixed_bfloat16"), X, "hidden units"),
    "gated": (gated, X, "hidden units"),
    "heads": (
        functools.partial(attending, layer=lambda: layers.MultiHeadAttention(8, 16)),
        X.reshape(-1, 4, 64),
        "heads",
    ),
    "wide heads": (
        functools.partial(attending, layer=lambda: layers.MultiHeadAttention(2, 64, 48)),
        X.reshape(-1, 4, 64),
        "features that no head uses",
    ),
    "groups": (
        functools.partial(attending, layer=lambda: layers.GroupQueryAttention(16, 8, 4)),
        X.reshape(-1, 4, 64),
        "without its zero blocks",
    ),
    "channels": (convolving, X.reshape(-1, 4, 4, 32), "hidden units"),
    "upsampled channels": (upsampling, X.reshape(-1, 2, 1, 32), "hidden units"),
    "shared": (sharing, X, "without its zero blocks"),
}


def kernels(model):
    return [f64(w) for w in model.weights if w.name == "kernel"]


@pytest.mark.parametrize("name", STRUCTURES)
def test_each_structure_beats_magnitude_pruning_and_is_made_narrower(name):
    function, x, words = STRUCTURES[name]
    model, lines = built(function, *x.shape[1:]), []
    before = model.get_weights()
    pruned = quiet(model, x, 0.4)
    np.testing.assert_equal(model.get_weights(), before)
    assert [type(a) for a in pruned.layers] == [type(a) for a in model.layers]
    *inner, last = kernels(pruned)
    np.testing.assert_array_equal(last, kernels(model)[-1])
    assert 0.36 < np.mean(np.concatenate([k.ravel() != 0 for k in inner])) <= 0.4
    cut = bs.sparsify(
        model,
        16,
        0.4,
        layer_filter=lambda a: a.name != model.layers[-1].name,
        force=True,
        report=None,
    )
    unseen = UNSEEN.reshape(-1, *x.shape[1:])
    assert error(pruned, model, unseen) < error(cut, model, unseen) / 2
    y = bs.optimize(pruned, report=lines.append)(x)
    assert_close(y, pruned(x), "bfloat16" if name == "mixed" else "float32")
    assert words in lines[0]


@pytest.mark.parametrize("side", [8, 16, 32])
def test_zeros_are_whole_blocks_and_stay_under_training(side, tmp_path):
    pruned = quiet(built(stack, 64), X, 0.3, block_size=side)
    for kernel in kernels(pruned)[:2]:
        layout = bs.BlockLayout.from_dense(kernel, side)
        assert np.count_nonzero(kernel) == layout.num_blocks * side**2
    pruned.save(tmp_path / "pruned.keras")
    sparse = bs.sparsify(keras.saving.load_model(tmp_path / "pruned.keras"), side, report=None)
    sparse.compile("adam", "mse")
    sparse.fit(X, X[:, :32], verbose=0)
    assert not f64(sparse.get_layer("up").kernel)[kernels(pruned)[0] == 0].any()


@pytest.mark.parametrize("density", [0.85, 0.3])
def test_no_zero_regrows_under_the_defaults_even_after_a_second_pruning(density):
    earlier = bs.sparsify(quiet(built(stack, 64), X, 0.95), report=None)
    pruned = quiet(earlier, X[::2], density)
    assert "tf_blocksparse" in earlier.to_json() and "tf_blocksparse" not in pruned.to_json()
    sparse = bs.sparsify(pruned, report=None)
    sparse.compile("adam", "mse")
    sparse.fit(X, X[:, :32], verbose=0)
    for old, new in zip(kernels(pruned), kernels(bs.densify(sparse, report=None)), strict=True):
        np.testing.assert_array_equal(new == 0, old == 0)
        assert (new != old).any()
    assert (kernels(pruned)[0] == 0).any()


class LowRank(keras.Model):
    """Its heads are 48 wide, but 16 features of another basis would serve."""

    def __init__(self, between=tf.identity, use_bias=True):
        super().__init__()
        self.between, self.head = between, layers.Dense(3)
        self.parts = [layers.Dense(units, use_bias=use_bias) for units in (96, 96, 96, 64)]
        self(normal(1, 6, 64))
        for seed, part in enumerate(self.parts[:3]):
            low = normal(2, 65, 16, seed=seed) @ normal(2, 16, 48, seed=seed + 3) / 40
            kernel = low.transpose(1, 0, 2).reshape(65, 96)
            part.set_weights([kernel[:64], kernel[64]][: 1 + use_bias])

    def call(self, x):
        q, k, v = (tf.reshape(part(x), [-1, 6, 2, 48]) for part in self.parts[:3])
        scores = tf.einsum("bihd,bjhd->bhij", self.between(q), k)
        y = tf.einsum("bhij,bjhd->bihd", tf.nn.softmax(scores / 4), v)
        return self.head(self.parts[3](tf.reshape(y, [-1, 6, 96])))


@pytest.mark.parametrize(
    ("options", "density", "sizes"),
    [
        ({}, 0.34, [16, 16, 16]),
        ({"use_bias": False}, 0.34, [16, 16, 16]),
        ({"between": lambda q: q * np.linspace(0, 2, 48, dtype=np.float32)}, 0.67, [48, 48, 16]),
    ],
)
def test_heads_shrink_to_the_features_that_they_need(options, density, sizes):
    model, x, unseen = LowRank(**options), normal(400, 6, 64), normal(50, 6, 64, seed=1)
    pruned = quiet(model, x, density)
    for kernel, size in zip(kernels(pruned)[1:4], sizes, strict=True):
        np.testing.assert_array_equal(kernel.any(0), np.tile(np.arange(48) < size, 2))
    assert error(pruned, model, unseen) < 0.02
    assert_close(bs.optimize(pruned, report=None)(unseen), pruned(unseen))
    again = quiet(pruned, x, 0.9)
    assert [*map(np.count_nonzero, kernels(again))] == [*map(np.count_nonzero, kernels(pruned))]


def test_a_query_that_is_only_a_bias_counts():
    model, x, unseen = LowRank(), normal(400, 6, 64), normal(50, 6, 64, seed=1)
    model.parts[0].kernel.assign(0 * model.parts[0].kernel)
    model.parts[1].kernel.assign(normal(64, 96) / 4)
    assert error(quiet(model, x, 0.9), model, unseen) < 0.02
    assert quiet(model, x, 0.99).parts[1].kernel.numpy()[:, 16:48].any()


def test_sizes_that_are_no_multiple_of_a_block():
    model = built(lambda x: layers.Dense(3)(layers.Dense(37)(layers.Dense(100, "relu")(x))), 50)
    assert error(quiet(model, X[:, :50], 0.6), model, UNSEEN[:, :50]) < 0.2


def test_a_grouped_convolution_keeps_its_weights_while_its_neighbours_are_pruned():
    def grouped(x):
        x = layers.Conv2D(64, 1, groups=2, name="grouped")(layers.Conv2D(64, 1)(x))
        return layers.Conv2D(3, 1)(layers.Conv2D(64, 1, activation="relu")(x))

    model = built(grouped, 2, 1, 32)
    pruned = quiet(model, X.reshape(-1, 2, 1, 32), 0.8)
    np.testing.assert_equal(*(each.get_layer("grouped").get_weights() for each in (model, pruned)))
    assert 0 < error(pruned, model, UNSEEN.reshape(-1, 2, 1, 32)) < 0.3


def test_inputs_that_never_vary():
    model, x = built(stack, 64), np.tile(X[:1], (100, 1))
    assert error(quiet(model, x, 0.3), model, x) < 1e-3


def test_every_form_of_data_gives_the_same_weights():
    class Batches(keras.utils.PyDataset):
        def __len__(self):
            return 4

        def __getitem__(self, index):
            return np.split(X, 4)[index], np.zeros(100)

    model, dataset = built(stack, 64), tf.data.Dataset.from_tensor_slices(X)
    expected = quiet(model, X, 0.5).get_weights()
    for data in f64(X), dataset.batch(7), Batches(), ((x,) for x in np.split(X, 8)):
        np.testing.assert_equal(quiet(model, data, 0.5).get_weights(), expected)


def test_a_pruned_model_is_pruned_further_to_the_density_asked():
    x = normal(256, 8) @ normal(8, 64, seed=1)
    model = keras.Sequential(
        [keras.Input([64]), *(keras.layers.Dense(n, "relu") for n in (256, 64, 10))]
    )
    for density in 0.75, 0.5, 0.25:
        model = bs.prune(model, x, density, report=None)
        kept = np.concatenate([layer.kernel.numpy().ravel() != 0 for layer in model.layers[:2]])
        assert density - 0.02 < kept.mean() <= density


def test_a_density_of_one_changes_nothing():
    model = built(stack, 64)
    np.testing.assert_equal(quiet(model, X, 1).get_weights(), model.get_weights())


def test_tied_filtered_and_recurrent_weights_are_left():
    class Tied(keras.Model):
        def __init__(self):
            super().__init__()
            self.embed, self.recur = layers.Embedding(40, 32), layers.GRU(32, return_sequences=True)
            self.first, self.second = layers.Dense(64, "relu"), layers.Dense(32)

        def call(self, tokens):
            hidden = self.second(self.first(self.recur(self.embed(tokens))))
            return tf.matmul(hidden, self.embed.embeddings, transpose_b=True)

    model, tokens, lines = Tied(), np.random.default_rng(0).integers(40, size=(64, 5)), []
    model(tokens)
    pruned = bs.prune(
        model, tokens, 0.5, layer_filter=lambda a: a is not model.first, report=lines.append
    )
    changed = [
        not np.array_equal(*pair)
        for pair in zip(model.get_weights(), pruned.get_weights(), strict=True)
    ]
    assert changed == [False] * 6 + [True] * 2
    assert all(words in lines[-1] for words in ("tied embedding", "inside a loop", "layer_filter"))


def stated(lines):
    """Each float output's error and agreement in the report."""
    return np.float64(re.findall(r"relative error (.*), top-1 agreement (.*)%", lines[-1]))


def test_the_report_is_of_examples_that_the_fit_never_saw():
    model, lines, other = built(stack, 64), [], X.copy()
    held_out = np.random.default_rng(0).permutation(400) < 50
    other[held_out] = normal(50, 64)
    pruned = bs.prune(model, other, 0.25, report=lines.append)
    np.testing.assert_equal(pruned.get_weights(), quiet(model, X, 0.25).get_weights())
    old, new = (f64(each(other[held_out])) for each in (model, pruned))
    agreement = 100 * np.mean(old.argmax(1) == new.argmax(1))
    about_the_mean = np.linalg.norm(new - old) / np.linalg.norm(old - old.mean(0))
    np.testing.assert_allclose(stated(lines), [[about_the_mean, agreement]], atol=1e-3)
    assert re.search(r"about \d:\d\d left", lines[0]) and re.search(
        r"up +\d+\.\d% of 64x256", lines[-1]
    )


def test_sorted_scores_get_no_agreement():
    model, lines = built(stack, 64), []
    bs.prune(lambda x: tf.math.top_k(model(x), 3).values, X, 0.5, report=lines.append)
    assert "relative error" in lines[-1] and "agreement" not in lines[-1]


def test_an_interruption_leaves_the_model_untouched():
    def report(line):
        if "refitting" in line:
            raise KeyboardInterrupt

    model = built(stack, 64)
    before = model.get_weights()
    with pytest.raises(KeyboardInterrupt):
        bs.prune(model, X, 0.5, report=report)
    np.testing.assert_equal(model.get_weights(), before)


@pytest.mark.parametrize(
    ("data", "density", "words"),
    [
        (X[:9], 0.5, "has 9 examples"),
        (X[:0], 0.5, "has 0 examples"),
        (np.where(np.arange(400)[:, None] == 77, np.nan, X), 0.5, "example 77 .* NaN"),
        (X * 1e37, 0.5, "meets NaN or infinity"),
        *((X, density, r"density.*\(0, 1\]") for density in (0, 1.5, np.nan)),
    ],
)
def test_refusals(data, density, words):
    with pytest.raises(ValueError, match=words):
        quiet(built(stack, 64), data, density)


def test_a_model_with_nothing_to_prune_says_why():
    with pytest.raises(ValueError, match="it is a last layer"):
        quiet(built(layers.Dense(64), 64), X, 0.5)


@pytest.mark.parametrize("seed", range(5))
def test_costs_and_fits_are_those_of_least_squares(seed):
    x, weights = f64(normal(90, 12, seed=seed) @ normal(12, 12)), f64(normal(12, 3, seed=seed))
    gram = x.T @ x
    design = np.concatenate([x, np.diag(np.sqrt(_least_squares.ridge(gram)))])
    regression = _least_squares.Regression(gram, gram @ weights, weights)
    in_turn = regression.in_turn(np.split(np.arange(12), [5]), np.arange(3)).sum(1)
    first = design[:, :5] @ np.linalg.lstsq(design[:, :5], design @ weights)[0]
    np.testing.assert_allclose(
        in_turn, [np.square(y).sum() for y in (first, design @ weights - first)]
    )
    kept, total, groups = np.ones(12, bool), 0, np.arange(12).reshape(6, 2)
    for group, cost in _least_squares.eliminate((gram, weights, groups)):
        kept[groups[group]], total = False, total + cost
        exact = np.zeros_like(weights)
        exact[kept] = np.linalg.lstsq(design[:, kept], design @ weights)[0]
        np.testing.assert_allclose(regression.solve(kept, np.arange(3)), exact, atol=1e-9)
        assert total == pytest.approx(np.square(design @ (exact - weights)).sum())
