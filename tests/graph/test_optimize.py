"""What `optimize` takes, and where its result runs."""

import concurrent.futures
import functools
import gc
import weakref

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers

import tf_blocksparse as bs
from layers.checks import assert_close, normal, randomize, runs_natively
from package.processes import output_of, run
from tf_blocksparse.graph.saved_model.command import optimize_folder

from .checks import weight

X = tf.constant(normal(3, 5, 32))


@pytest.fixture
def model():
    x = keras.Input([None, 32], name="x")
    y = layers.LayerNormalization()(x + layers.MultiHeadAttention(2, 16)(x, x) / 100)
    return randomize(keras.Model(x, layers.Dense(48, "gelu")(layers.Dropout(0.5)(y))))


def test_every_kind_of_source(model, tmp_path):
    model.export(tmp_path, verbose=False)
    loaded, function = tf.saved_model.load(tmp_path), tf.function(model)
    sources = model, lambda x: model(x), function, function.get_concrete_function(X), loaded.serve
    for source in *sources, loaded.signatures["serve"]:
        with runs_natively("PackedMatmul", "Norm", "Attention"):
            (y,) = tf.nest.flatten(bs.optimize(source, report=None)(X))
        assert_close(y, model(X))


def test_keywords_structures_and_python_values():
    w = weight(32, 16)

    def function(inputs, *, twice=False):
        y = inputs["x"] @ w if tf.size(inputs["x"]) > 0 else inputs["x"][..., :16]
        return {"y": [y * (1 + twice), None]}

    result = bs.optimize(function, report=None)({"x": X.numpy()}, twice=True)
    assert result["y"][1] is None
    assert_close(result["y"][0], 2 * X @ w)


def test_weights_are_those_of_the_first_call_and_written_variables_stay_live(tmp_path):
    w, calls = weight(32, 16), tf.Variable(0.0)
    fast = bs.optimize(lambda x: x @ w * calls.assign_add(1), report=None)
    expected = X @ w
    assert_close(fast(X), expected)
    w.assign(w * 7)
    assert_close(fast(X[:1]), 2 * expected[:1])
    fast.export(tmp_path)
    assert calls.numpy() == 2
    loaded = tf.saved_model.load(tmp_path)
    assert_close(loaded.serve(X), 3 * expected)


def test_a_later_trace_may_read_other_weights():
    table, w = weight(400, 32), weight(32, 16)
    fast = bs.optimize(lambda x: (x + table[: x.shape[0]]) @ w[:, : x.shape[0] // 25], report=None)
    for x in normal(200, 32), normal(300, 32):
        assert_close(fast(x), (x + table[: len(x)]) @ w[:, : len(x) // 25])


def test_under_xla_and_from_many_threads(model):
    fast = bs.optimize(model, report=None)
    with runs_natively("PackedMatmul"):
        assert_close(tf.function(fast, jit_compile=True)(X), model(X))
    inputs = [X[:, : 1 + index % 4] for index in range(16)]
    with concurrent.futures.ThreadPoolExecutor(8) as pool:
        for x, y in zip(inputs, pool.map(fast, inputs), strict=True):
            assert_close(y, model(x))


class TwoWays(layers.Dense):
    def call(self, x, halved=False):
        return x @ self.kernel[:, :128] if halved else super().call(x)


@pytest.mark.parametrize("part", [lambda layer: layer, lambda layer: layer.__call__])
def test_it_holds_the_original_and_a_concrete_function_does_not(part):
    layer = TwoWays(256)
    expected, halved, alive = layer(X), layer(X, halved=True), weakref.ref(layer.kernel.value)
    fast = bs.optimize(part(layer), report=None)
    concrete = fast.get_concrete_function(tf.TensorSpec([None, None, 32]))
    del layer
    gc.collect()
    assert_close(fast(X, halved=True), halved)
    del fast
    gc.collect()
    assert alive() is None
    assert not [x for x in gc.get_objects() if type(x) is type(X) and x.shape == (32, 256)]
    assert_close(concrete(X[:1, :2]), expected[:1, :2])


def test_a_model_that_declares_its_inputs_is_traced_once():
    shapes = []
    watch = layers.Lambda(lambda x: shapes.append(x.shape) or x, output_shape=lambda shape: shape)
    model = keras.Sequential([keras.Input([None, 32]), watch, layers.Dense(48)])
    inputs = [X[: 1 + length % 3, :length] for length in range(5)]
    expected, fast = [model(x) for x in inputs], bs.optimize(model, report=None)
    shapes.clear()
    for x, y in zip(inputs, expected, strict=True):
        assert_close(fast(x), y)
    assert [shape for shape in shapes if shape[0] is None] == [(None, None, 32)]
    # The first call also runs the model itself, on its own input and on a made-up one.
    assert [shape for shape in shapes if shape[0]] == [(1, 0, 32), (2, 2, 32)]


@pytest.mark.parametrize(
    "layer",
    [
        lambda: layers.TimeDistributed(layers.Dense(32)),
        lambda: layers.Lambda(lambda x: x / (x.shape[1] or 1), output_shape=lambda shape: shape),
    ],
)
def test_a_model_that_needs_to_know_its_sizes_is_traced_for_each(layer):
    model = keras.Sequential([keras.Input([None, 32]), layer(), layers.Dense(48)])
    fast = bs.optimize(model, report=None)
    for x in X[:, :1], X[:, :3], X, X[:2, :4], X[:, :1]:
        assert_close(fast(x), model(x))


def test_layers_that_train_by_default_do_not(tmp_path):
    """Called plainly, `Resizing` hands its `training=True` on to the batch norm."""
    x = keras.Input([8, 8, 3])
    y = layers.Resizing(16, 16)(layers.RandomFlip()(layers.Conv2D(16, 3)(x)))
    model = keras.Model(x, keras.Sequential([layers.Conv2D(16, 1), layers.BatchNormalization()])(y))
    images, lines = normal(4, 8, 8, 3), []
    expected, weights = model.predict(images, verbose=0), model.get_weights()
    fast = bs.optimize(model, examples=images, report=lines.append)
    assert_close(fast(images), expected)
    assert_close(bs.optimize(model.__call__, report=None)(images, training=None), expected)
    fast.export(tmp_path)
    assert_close(tf.saved_model.load(tmp_path).serve(images), expected)
    np.testing.assert_equal(model.get_weights(), weights)
    fast(images, training=True)
    assert "training=False" in lines[-1] and "training=False" not in lines[0]


def test_the_report_says_that_a_preprocessor_is_left_out(model):
    model.preprocessor, lines = np.negative, []
    assert_close(bs.optimize(model, report=lines.append)(X), model(X))
    assert "through the model's preprocessor first" in lines[0]


def test_a_model_whose_own_call_takes_no_training():
    class Plain(keras.Sequential):
        def __call__(self, x):
            return super().__call__(x)

    model, images = Plain([layers.Resizing(4, 4), layers.Dense(48)]), normal(2, 8, 8, 3)
    assert_close(model(images), bs.optimize(model, report=None)(images))


def test_a_dropout_that_is_meant_to_stay_on_does():
    x = keras.Input([32])
    model = keras.Model(x, layers.Dropout(0.5)(layers.Dense(48)(x), training=True))
    assert (bs.optimize(model, report=None)(X[0]).numpy() == 0).any()


class MeanAtInference(layers.Layer):
    def call(self, x, training=False):
        return tf.reduce_sum(x, 1) / (1 if training else x.shape[1] or 1)


@pytest.mark.parametrize(
    "use",
    [
        lambda fast: [fast(X[:1, :1]), fast(X)][1],
        lambda fast: [fast(0 * X), fast(X)][1],
        lambda fast: [fast(X, training=True), fast(X)][1],
        lambda fast: tf.function(fast)(X),
        lambda fast: fast.get_concrete_function(tf.TensorSpec(X.shape))(X),
    ],
    ids=["sizes of 1", "zeros", "other arguments", "in a function", "from a spec"],
)
def test_declared_shapes_are_not_trusted_on_a_call_that_tells_little(use):
    model = keras.Sequential([keras.Input([None, 32]), MeanAtInference(), layers.Dense(48)])
    assert_close(use(bs.optimize(model, report=None)), model(X))


def test_a_concrete_function_needs_a_spec_once_the_declared_shapes_have_failed():
    model = keras.Sequential([keras.Input([None, 32]), MeanAtInference(), layers.Dense(48)])
    fast = bs.optimize(model, report=None)
    fast(X)
    with pytest.raises(ValueError, match="give a spec with known sizes"):
        fast.get_concrete_function()
    assert_close(fast.get_concrete_function(tf.TensorSpec(X.shape))(tf.constant(X)), model(X))


def test_a_model_may_change_after_a_first_call_on_one_example():
    model = keras.Sequential([keras.Input([None, 32]), layers.Dense(48)])
    expected, fast = model(X), bs.optimize(model, report=None)
    fast(X[:1])
    model.layers[0].activation = tf.negative
    assert_close(fast(X), expected)


def test_a_first_call_that_raises_does_not_vouch_for_the_declared_shapes():
    by_length = layers.Lambda(lambda x: x / (x.shape[1] or 1), output_shape=lambda shape: shape)
    ids = keras.Input([None], dtype="int32")
    model = keras.Sequential([ids, layers.Embedding(9, 32), by_length, layers.Dense(48)])
    fast, good = bs.optimize(model, report=None), np.int32([[1, 2, 3]])
    with tf.device("CPU"), pytest.raises(tf.errors.InvalidArgumentError):
        fast(good + 100)
    assert_close(fast(good), model(good))


def test_a_living_original_serves_every_kind_of_call():
    layer = TwoWays(256)
    expected, fast = layer(X, halved=True), bs.optimize(layer, report=None)
    fast(X)
    layer.kernel.assign(layer.kernel * 2)
    assert_close(fast(X, halved=True), expected)


@pytest.mark.parametrize("poison", [0, np.inf])
def test_a_large_embedding_is_kept_as_int8_if_it_is_finite(poison):
    table = normal(1 << 15, 64) * np.float32(np.logspace(-6, 6, 1 << 15))[:, None]
    table[1], table[2, 0] = 0, poison
    variable, ids = tf.Variable(table), tf.constant([[0, 1, 3], [20000, 32767, 3]])
    for look_up in tf.gather, lambda w, ids: tf.gather(tf.identity(w), ids):
        fast = bs.optimize(functools.partial(look_up, variable), quantize="int8", report=None)
        half_step = abs(table[ids]).max(-1, keepdims=True) / 253
        assert (abs(fast(ids) - table[ids]) <= half_step * (not poison)).numpy().all()
        held = {v.dtype for v in fast.get_concrete_function(ids).variables if v.shape[1] == 64}
        assert (tf.int8 in held) == (not poison)
    columns = bs.optimize(lambda i: tf.gather(variable, i, axis=1), quantize="int8", report=None)
    np.testing.assert_array_equal(columns(ids[0]), table[:, ids[0]])


@pytest.mark.parametrize("quantize", [None, "int8"])
def test_an_export_needs_only_the_op_library(model, tmp_path, quantize):
    fast = bs.optimize(model, quantize=quantize, report=None)
    fast.export(tmp_path / "served")
    np.savez(tmp_path / "case.npz", x=X, y=fast(X))
    code = """
        import sys, numpy as np, tensorflow as tf
        tf.load_op_library(sys.argv[1])
        case = np.load(sys.argv[2] + "/case.npz")
        loaded = tf.saved_model.load(sys.argv[2] + "/served")
        print(np.allclose(loaded.serve(case["x"]), case["y"], atol=1e-4))
        print("tf_blocksparse" in sys.modules)
    """
    assert output_of(code, bs.info()["library"], tmp_path).split() == ["True", "False"]


def test_an_export_keeps_nested_outputs_and_a_closures_tables(tmp_path):
    words = tf.lookup.StaticHashTable(tf.lookup.KeyValueTensorInitializer([1], ["one"]), "?")
    numbers = tf.lookup.experimental.DenseHashTable(tf.int32, tf.float32, 0.0, -1, -2)
    numbers.insert([1], [2.5])
    fast = bs.optimize(lambda ids: {"a": [words[ids], numbers[ids]]}, report=None)
    fast.export(tmp_path, tf.TensorSpec([None], tf.int32))
    loaded, ids = tf.saved_model.load(tmp_path), tf.constant([1, 2])
    assert [y.numpy().tolist() for y in loaded.serve(ids)["a"]] == [[b"one", b"?"], [2.5, 0]]
    assert set(loaded.signatures["serve"](ids)) == {"a_0", "a_1"}


def test_a_signature_converts_its_keywords_too():
    function = tf.function(lambda x, y: x * y, [tf.TensorSpec([None]), tf.TensorSpec([])])
    result = bs.optimize(function, report=None)(y=np.float64(2), x=np.ones(3))
    np.testing.assert_array_equal(result, np.float32([2, 2, 2]), strict=True)


def test_an_int8_export_holds_no_float_kernel(tmp_path):
    model = keras.Sequential([keras.Input([512]), layers.Dense(512)])
    bs.optimize(model, quantize="int8", report=None).export(tmp_path)
    assert sum(file.stat().st_size for file in tmp_path.glob("variables/*")) < 1.1 * 512 * 512


@pytest.mark.slow
def test_weights_past_two_gigabytes(tmp_path):
    weights = [tf.Variable(tf.fill([8192, 16384], 1.0 + index)) for index in range(5)]
    fast = bs.optimize(lambda x: [(x + i) @ w for i, w in enumerate(weights)], report=None)
    fast.export(tmp_path, [tf.TensorSpec([None, 8192])])
    loaded = tf.saved_model.load(tmp_path)
    results = loaded.serve(tf.ones([1, 8192]))
    assert [y[0, -1] for y in results] == [8192 * n * n for n in range(1, 6)]


def test_refusals(model):
    with pytest.raises(ValueError, match="quantize"):
        bs.optimize(model, quantize="int4")
    with pytest.raises(TypeError, match="give a signature"):
        bs.optimize("folder")
    with pytest.raises(ValueError, match="call it once"):
        bs.optimize(tf.sin).export("never")


def command(*arguments):
    return run("-m", "tf_blocksparse", "optimize", *arguments, TF_CPP_MIN_LOG_LEVEL="3")


def test_the_command_keeps_signatures_and_assets(tmp_path):
    (tmp_path / "words").write_text("a\nb\nc\n")
    module, w = tf.Module(), weight(32, 48)
    module.weights = weight(3, 32), w
    lines = tf.lookup.TextFileIndex
    words = tf.lookup.TextFileInitializer(
        str(tmp_path / "words"), tf.string, lines.WHOLE_LINE, tf.int64, lines.LINE_NUMBER
    )
    module.table = tf.lookup.StaticHashTable(words, 0)

    @tf.function(input_signature=[tf.TensorSpec([None], tf.string, "text")])
    def classify(text):
        return {"scores": tf.gather(module.weights[0], module.table.lookup(text)) @ w}

    embed = tf.function(lambda x: {"y": x @ w}, [tf.TensorSpec([None, 32], name="x")])
    tf.saved_model.save(module, tmp_path / "old", {"classify": classify, "embed": embed})
    result = command(tmp_path / "old", tmp_path / "new")
    assert result.returncode == 0, result.stderr
    (tmp_path / "words").unlink()
    (tmp_path / "old").rename(tmp_path / "moved")
    old, new = (tf.saved_model.load(tmp_path / name) for name in ("moved", "new"))
    for name, inputs in ("classify", {"text": tf.constant(["c", "b"])}), ("embed", {"x": X[0]}):
        with runs_natively("PackedMatmul"):
            results = [each.signatures[name](**inputs) for each in (new, old)]
        tf.nest.map_structure(assert_close, *results)


@pytest.mark.parametrize(
    ("source", "target", "words"),
    [
        ("absent", "new", "not a SavedModel"),
        ("model", "model", "exists already"),
        ("model", "model/new", "inside the source"),
        ("model", "new", "cannot load"),
    ],
)
def test_the_command_refuses_in_one_line(tmp_path, source, target, words):
    (tmp_path / "model").mkdir()
    (tmp_path / "model" / "saved_model.pb").write_text("damaged")
    with pytest.raises(SystemExit, match=words) as caught:
        optimize_folder(tmp_path / source, tmp_path / target, None)
    assert "\n" not in str(caught.value) and len(list(tmp_path.rglob("*"))) == 2


def test_a_loaded_export_is_traced_once_for_all_shapes(tmp_path):
    model = keras.Sequential([keras.Input([None, 8]), keras.layers.Dense(16)])
    bs.optimize(model, report=None).export(tmp_path)
    loaded = tf.saved_model.load(tmp_path)
    for length in 1, 2, 3:
        assert_close(loaded.serve(x := normal(2, length, 8)), model(x))
    assert loaded.serve.experimental_get_tracing_count() == 1
