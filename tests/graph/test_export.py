"""`export` keeps what was called, with its names, shapes and tables."""

import keras
import numpy as np
import pytest
import tensorflow as tf
import tf_keras

from layers.checks import assert_close, normal
from tf_blocksparse.__main__ import main

from .checks import weight
from .test_state import X, exported, optimize, v1


def test_export_takes_the_last_call_and_not_the_last_trace(tmp_path):
    w = weight(32, 16)
    fast = optimize(lambda x, training=False: tf.nn.dropout(x @ w, 0.5 * training))
    fast(X)
    assert (fast(X, training=True).numpy() == 0).any()
    fast(X)
    loaded = exported(fast, tmp_path)
    assert_close(loaded.serve(X), X @ w)


@pytest.mark.parametrize("is_called", [False, True])
def test_export_takes_the_shape_that_a_sequential_declares(is_called, tmp_path):
    model = keras.Sequential([keras.Input([None, 8]), keras.layers.Dense(16)])
    fast, longer = optimize(model), tf.constant(normal(3, 7, 8))
    if is_called:
        fast(longer[:2, :5])
    loaded = exported(fast, tmp_path)
    assert_close(loaded.serve(longer), model(longer))


def test_export_with_a_signature_keeps_the_keywords_of_the_last_call(tmp_path):
    successors = tf.Variable(np.roll(np.eye(16, dtype=np.float32), 1, axis=1))

    def generate(token, stop_token_ids=()):
        """Counts up to 15, or to a stop token."""

        def goes_on(token):
            return tf.reduce_all(tf.not_equal(token, [15, *stop_token_ids]))

        def step(token):
            return [tf.argmax(tf.one_hot(token, 16) @ successors, -1, tf.int32)]

        return tf.while_loop(goes_on, step, [token])[0]

    fast, start = optimize(generate), tf.constant([2])
    assert fast(start, stop_token_ids=(6,)) == 6
    loaded = exported(fast, tmp_path, [tf.TensorSpec([1], tf.int32)])
    assert loaded.serve(start) == 6


class Encoder(tf_keras.Model):
    """Declares and takes its inputs as transformers' models do."""

    def __init__(self):
        super().__init__()
        self.embedding = tf_keras.layers.Embedding(50, 32)
        self.dense = tf_keras.layers.Dense(48, "gelu")
        self.dropout = tf_keras.layers.Dropout(0.5)

    @property
    def input_signature(self):
        names = "input_ids", "attention_mask"
        return {name: tf.TensorSpec([None, None], tf.int32, name) for name in names}

    def call(self, input_ids, attention_mask=None, training=False):
        if isinstance(input_ids, dict):
            return self.call(**input_ids, training=training)
        y = self.dropout(self.dense(self.embedding(input_ids)), training=training)
        if attention_mask is not None:
            y *= tf.cast(attention_mask, y.dtype)[..., None]
        return {"hidden": y}


def test_a_model_whose_input_signature_is_a_dict(tmp_path):
    model, ids = Encoder(), tf.constant([[1, 2, 3], [4, 5, 0]])
    inputs = {"input_ids": ids, "attention_mask": tf.sign(ids)}
    expected, fast = model(inputs)["hidden"], optimize(model)
    assert_close(fast(ids)["hidden"], model(ids)["hidden"])
    assert_close(fast(**inputs)["hidden"], expected)
    assert_close(fast(inputs)["hidden"], expected)
    shorter = {name: x[:1, :2] for name, x in inputs.items()}
    loaded = exported(fast, tmp_path)
    served = loaded.signatures["serving_default"](**shorter)
    assert_close(served["hidden"], expected[:1, :2])


def served_by_a_session(path, text):
    with tf.Graph().as_default(), v1.Session() as session:
        signature = v1.saved_model.load(session, ["serve"], str(path)).signature_def["serve"]
        return session.run(signature.outputs["y"].name, {signature.inputs["text"].name: text})


@pytest.mark.parametrize("is_from_a_file", [False, True])
def test_the_export_of_a_signature_keeps_its_table(is_from_a_file, tmp_path):
    source, words, lines = tmp_path / "source", tmp_path / "words", tf.lookup.TextFileIndex
    words.write_text("a\nb\nc\n")
    if is_from_a_file:
        entries = tf.lookup.TextFileInitializer(
            str(words), tf.string, lines.WHOLE_LINE, tf.int64, lines.LINE_NUMBER
        )
    else:
        entries = tf.lookup.KeyValueTensorInitializer(["a", "b", "c"], np.arange(3))
    module = tf.Module()
    module.table, module.w = tf.lookup.StaticHashTable(entries, 0), weight(32, 48)

    @tf.function(input_signature=[tf.TensorSpec([None], tf.string, "text")])
    def classify(text):
        return {"y": tf.gather(X, module.table.lookup(text)) @ module.w}

    tf.saved_model.save(module, source, classify)
    loaded = tf.saved_model.load(source)
    optimize(loaded.signatures["serving_default"]).export(tmp_path / "served")
    words.unlink()
    source.rename(tmp_path / "moved")

    text, expected = ["c", "b"], tf.gather(X, [2, 1]) @ module.w
    served = tf.saved_model.load(tmp_path / "served")
    assert_close(served.signatures["serve"](text=tf.constant(text))["y"], expected)
    assert_close(served_by_a_session(tmp_path / "served", text), expected)


def test_the_export_of_a_signature_refuses_a_dense_table(tmp_path):
    module, spec = tf.Module(), tf.TensorSpec([None], tf.int64)
    module.table = tf.lookup.experimental.DenseHashTable(tf.int64, tf.int64, 0, -1, -2)
    tf.saved_model.save(module, tmp_path, tf.function(lambda x: module.table.lookup(x), [spec]))
    loaded = tf.saved_model.load(tmp_path)
    with pytest.raises(ValueError, match="DenseHashTable"):
        optimize(loaded.signatures["serving_default"]).export(tmp_path / "served")


def test_an_export_names_its_inputs_after_keys_and_parameters(tmp_path):
    def score(user, item, pair, *more, context):
        return (
            user["id"]
            + user["Home town"]
            + item["id"]
            + pair[0]
            + pair[1]
            + more[0]["class"]
            + context
        )

    values = [X * 2.0**power for power in range(7)]
    fast = optimize(score)
    user = {"id": values[0], "Home town": values[1]}
    fast(user, {"id": values[2]}, values[3:5], {"class": values[5]}, context=values[6])
    names = "user_id", "Home_town", "item_id", "pair_0", "pair_1", "input_class", "context"
    served = exported(fast, tmp_path)
    (y,) = served.signatures["serve"](**dict(zip(names, values, strict=True))).values()
    assert_close(y, 127 * X)


def test_an_export_names_the_inputs_of_a_subclassed_model(tmp_path):
    class Scorer(keras.Model):
        def call(self, query, document):
            return query - document

    fast = optimize(Scorer())
    fast(X, X)
    served = exported(fast, tmp_path)
    (y,) = served.signatures["serve"](document=X, query=3 * X).values()
    assert_close(y, 2 * X)


@pytest.mark.parametrize("kind", ["ragged", "sparse"])
def test_ragged_and_sparse_inputs_take_any_batch_size(kind, tmp_path):
    convert = tf.RaggedTensor.from_tensor if kind == "ragged" else tf.sparse.from_dense
    fast = optimize(lambda x: 2 * (x.to_tensor() if kind == "ragged" else tf.sparse.to_dense(x)))
    fast(convert(tf.ones((2, 4))))
    fast.export(tmp_path)
    y = tf.saved_model.load(tmp_path).serve(convert(tf.ones((3, 4))))
    np.testing.assert_array_equal(y, np.full((3, 4), 2))


def by_export(model, folder):
    optimize(model).export(folder)


def by_the_command(model, folder):
    model.export(folder / "source", verbose=False)
    assert main(["optimize", str(folder / "source"), str(folder / "new")]) == 0
    return folder / "new"


@pytest.mark.parametrize("write", [by_export, by_the_command])
@pytest.mark.parametrize("differs_in", ["kernel", "bias"])
def test_a_loaded_model_refuses_the_variables_of_another(write, differs_in, tmp_path):
    """The bias is in the graph, so restoring could never bring it along."""
    weights = {"kernel": normal(96, 96) / 10, "bias": normal(96)}
    x = normal(3, 96)
    expected = np.float64(x) @ weights["kernel"] + weights["bias"]

    def written(name, weights):
        model = keras.Sequential([keras.Input([96]), keras.layers.Dense(96)])
        model.set_weights(list(weights.values()))
        return write(model, tmp_path / name) or tmp_path / name

    own, same = written("own", weights), written("same", weights)
    other = written("other", weights | {differs_in: -weights[differs_in]})
    loaded = tf.saved_model.load(own)
    with pytest.raises(ValueError, match="different frozen weights"):
        tf.train.Checkpoint(loaded).read(str(other / "variables/variables")).expect_partial()
    assert_close(loaded.serve(x), expected)
    tf.train.Checkpoint(loaded).read(str(same / "variables/variables")).assert_consumed()
    assert_close(loaded.serve(x), expected)


def test_so_it_does_if_the_same_weights_are_in_another_order(tmp_path):
    first, second = weight(96, 96), weight(96, 96, seed=2)
    for name, (a, b) in {"own": (first, second), "other": (second, first)}.items():
        fast = optimize(lambda x, a=a, b=b: tf.tanh(x @ a) @ b)
        fast.export(tmp_path / name, [tf.TensorSpec([None, 96])])
    checkpoint = tf.train.Checkpoint(tf.saved_model.load(tmp_path / "own"))
    with pytest.raises(ValueError, match="different frozen weights"):
        checkpoint.read(str(tmp_path / "other/variables/variables")).expect_partial()


@pytest.mark.parametrize("is_called", [False, True])
def test_a_module_that_calls_the_result_is_saved_with_all_that_it_reads(is_called, tmp_path):
    embeddings, w, count = weight(3, 96), weight(96, 96), tf.Variable(0)
    table = tf.lookup.StaticHashTable(tf.lookup.KeyValueTensorInitializer(["a", "b"], [1, 2]), 0)

    def model(words):
        return tf.gather(embeddings, table[words]) @ w, count.assign_add(1)

    module, words = tf.Module(), tf.constant(["B", "?"])
    module.fast = fast = optimize(model)
    module.serve = tf.function(
        lambda x: fast(tf.strings.lower(x)), [tf.TensorSpec([None], "string")]
    )
    if is_called:
        fast(words), module.serve(words)
    tf.saved_model.save(module, tmp_path)
    loaded = tf.saved_model.load(tmp_path)
    y, counted = loaded.serve(words)
    assert_close(y, np.float64(embeddings)[[2, 0]] @ np.float64(w))
    assert counted == count + 1
    saved = tf.train.list_variables(str(tmp_path / "variables/variables"))
    assert [96, 96] not in [shape for _, shape in saved]
