"""`examples=` and `tolerance=`."""

import re

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers

import tf_blocksparse as bs
from layers.checks import assert_close, f64, normal, runs_natively
from tf_blocksparse.__main__ import main
from tf_blocksparse.graph.lowering import linear

from .checks import weight

X = normal(96, 64)


def spread_error(actual, expected):
    actual, expected = f64(actual), f64(expected)
    return np.linalg.norm(actual - expected) / np.linalg.norm(expected - expected.mean(0))


@pytest.fixture
def model():
    keras.utils.set_random_seed(0)
    return keras.Sequential([keras.Input([64]), layers.Dense(128, "relu"), layers.Dense(32)])


@pytest.mark.parametrize(
    "form",
    [
        lambda: X,
        lambda: f64(X),
        lambda: tf.data.Dataset.from_tensor_slices((X, X[:, 0])).batch(20),
        lambda: ((x,) for x in np.split(X, 3)),
        lambda: iter(np.split(X, 3)),
        X.tolist,
    ],
)
def test_the_report_ends_with_the_error_and_the_speed(model, form):
    lines = []
    fast = bs.optimize(model, quantize="int8", examples=form(), report=lines.append)
    (report,) = lines
    stated = float(re.search(r"output: error (\S+) of its spread\n  speed-up: \d", report)[1])
    assert stated == pytest.approx(spread_error(fast(X), model(X)), rel=0.06)


def test_functions_and_signatures_take_theirs_as_they_are_called():
    w = weight(64, 32)

    def function(x, gain):
        return {"y": x @ w * gain, "label": tf.argmax(x @ w, 1)}

    specs = {"x": tf.TensorSpec([None, 64], name="x"), "gain": tf.TensorSpec([], name="gain")}
    signature = tf.function(function).get_concrete_function(**specs)
    gain = np.float32(2)
    for source in function, signature:
        for examples in (X, gain), {"x": X, "gain": gain}:
            lines = []
            bs.optimize(source, examples=examples, report=lines.append)
            assert re.search(r"y: error .*\n  label: 0.0% of its elements differ", lines[0])


def test_variables_are_left_as_they_were_and_random_outputs_are_named():
    w, calls, lines = weight(64, 32), tf.Variable(0.0), []

    def function(x):
        return x @ w * calls.assign_add(1), tf.random.normal([9])

    fast = bs.optimize(function, examples=X, report=lines.append)
    assert calls.numpy() == 0 and "output 1: random" in lines[0]
    assert_close(fast(X)[0], f64(X) @ f64(w))


def test_a_table_is_left_as_it_was():
    counts, lines = tf.lookup.experimental.MutableHashTable(tf.int64, tf.int64, 0), []

    def count(ids):
        counts.insert(ids, counts.lookup(ids) + 1)
        return counts.lookup(ids)

    bs.optimize(count, examples=np.int64([3, 4]), report=lines.append)
    assert counts.size() == 0 and "0.0% of its elements differ" in lines[0]


def test_masked_logits_do_not_hide_the_error_of_the_others():
    w, lines = weight(64, 64), []
    bs.optimize(
        lambda x: tf.where(x > 0, x @ w, -1e9), quantize="int8", examples=X, report=lines.append
    )
    assert 0.003 < float(re.search(r"error (\S+)", lines[0])[1]) < 0.03


@pytest.mark.parametrize("fault", [lambda y: y * 1.01, lambda y: tf.math.log(y)])
def test_a_float_result_that_differs_is_refused(model, monkeypatch, tmp_path, fault):
    right = linear.packed_product
    monkeypatch.setattr(linear, "packed_product", lambda *given: fault(right(*given)))
    with pytest.raises(ValueError, match="differs from the original: output has"):
        bs.optimize(model, examples=X, report=None)
    model.export(tmp_path / "source", verbose=False)
    with pytest.raises(SystemExit, match="does not match the source"):
        main(["optimize", str(tmp_path / "source"), str(tmp_path / "a" / "new")])
    assert [path.name for path in tmp_path.iterdir()] == ["source"]


class Fragile(tf.Module):
    """One product's outputs nearly cancel, which nothing but examples can show."""

    def __init__(self):
        shared = normal(64, 64, seed=1) / 8
        twins = np.concatenate([shared, shared + normal(64, 64, seed=2) / 400], 1)
        self.twins = tf.Variable(twins, name="twins")
        self.others = [weight(64, 64, seed=seed) for seed in (3, 4, 5)]

    @tf.function(input_signature=[tf.TensorSpec([None, 64], name="x")])
    def __call__(self, x):
        left, right = tf.split(tf.tanh(x @ self.others[0]) @ self.twins, 2, 1)
        return {"y": tf.tanh((left - right) * 50 @ self.others[1]) @ self.others[2]}


def test_the_products_that_harm_most_stay_float():
    model, lines, unseen = Fragile(), [], normal(96, 64, seed=9)
    blind = bs.optimize(model, quantize="int8", report=None)
    assert spread_error(blind(unseen)["y"], model(unseen)["y"]) > 0.1
    fast = bs.optimize(model, quantize="int8", examples=X, report=lines.append)
    assert 1e-3 < spread_error(fast(unseen)["y"], model(unseen)["y"]) < 0.05
    assert "1  product: stays float, as the tolerance demands it (twins)" in lines[0]
    strict = bs.optimize(model, quantize="int8", examples=X, tolerance=1e-4, report=None)
    assert spread_error(strict(unseen)["y"], model(unseen)["y"]) < 1e-4


def test_the_command_keeps_to_the_tolerance_too(tmp_path, capsys):
    model, source, new, examples = Fragile(), *(str(tmp_path / name) for name in "abc")
    tf.saved_model.save(model, source, model.__call__)
    np.savez(examples, x=X)
    main(["optimize", source, new, "--quantize", "int8", "--examples", f"{examples}.npz"])
    assert "1  product: stays float, as the tolerance demands it (twins)" in capsys.readouterr().out
    loaded = tf.saved_model.load(new)
    with runs_natively("PackedMatmul"):
        assert 1e-3 < spread_error(loaded(X)["y"], model(X)["y"]) < 0.05


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"examples": X[:0]}, "empty"),
        ({"tolerance": 0}, "tolerance"),
        ({"target": "tpu"}, "target"),
        ({"target": "stock", "quantize": "int8"}, "takes no quantize"),
    ],
)
def test_refusals(model, options, words):
    with pytest.raises(ValueError, match=words):
        bs.optimize(model, **options)


@pytest.mark.parametrize("is_sequential", [False, True])
def test_one_input_in_a_list_exports_as_a_plain_one(is_sequential, tmp_path):
    inputs, dense, x = keras.Input([32]), layers.Dense(32), normal(2, 32)
    model = (
        keras.Sequential([inputs, dense]) if is_sequential else keras.Model(inputs, dense(inputs))
    )
    bs.optimize(model, examples=[x], report=None).export(tmp_path)
    assert_close(tf.saved_model.load(tmp_path).serve(x), f64(x) @ f64(dense.kernel))
