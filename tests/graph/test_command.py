"""`tf-blocksparse optimize` keeps all that a SavedModel does, and needs nothing of its source."""

import contextlib
import functools
import io
import re
import shutil
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pytest
import tensorflow as tf

from layers.checks import runs_natively
from tf_blocksparse.__main__ import main

from .saved_models import MODELS, X
from .serving import assert_same, custom_ops, from_python, from_session, interface, size_of

INT8, STOCK = ("--quantize", "int8"), ("--target", "stock")
INT8_TOLERANCE = 0.08
# `tf.saved_model.load` cannot run these sources.
SESSION_ONLY = {
    "old optimizer",
    "a variable as an output",
    "counter, reader first",
    "counter, writer first",
}
FOR_PYTHON = [name for name in MODELS if name not in SESSION_ONLY]


class Source(NamedTuple):
    folder: Path
    requests: list
    outputs: list


class Result(NamedTuple):
    folder: Path
    report: str


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    """Builds a model once. The files that it was built from are gone."""

    @functools.cache
    def build(name):
        root = tmp_path_factory.mktemp("source")
        (root / "workshop").mkdir()
        requests = MODELS[name](root / "workshop" / "model")
        folder = (root / "workshop" / "model").rename(root / "model")
        shutil.rmtree(root / "workshop")
        return Source(folder, requests, from_session(folder, requests))

    return build


@pytest.fixture(scope="module")
def optimized(source, tmp_path_factory):
    """Runs the command once on a copy of a model, deletes that copy and moves the new folder."""

    @functools.cache
    def run(name, *options):
        root = tmp_path_factory.mktemp("optimized")
        copy = shutil.copytree(source(name).folder, root / "copy")
        with contextlib.redirect_stdout(io.StringIO()) as report:
            assert main(["optimize", str(copy), str(root / "new"), *options]) == 0
        assert contents(copy) == contents(source(name).folder)
        shutil.rmtree(copy)
        assert [each.name for each in root.iterdir()] == ["new"]
        return Result((root / "new").rename(root / "moved"), report.getvalue())

    return run


def contents(folder):
    files = (file for file in folder.rglob("*") if file.is_file())
    return {file.relative_to(folder): file.read_bytes() for file in files}


# ---- Outputs


@pytest.mark.parametrize("name", MODELS)
def test_a_session_gives_the_same_outputs_from_packed_products(name, source, optimized):
    folder = optimized(name).folder
    with runs_natively("PackedMatmul"):
        assert_same(from_session(folder, source(name).requests), source(name).outputs)


@pytest.mark.parametrize("name", FOR_PYTHON)
def test_so_does_the_python_loader(name, source, optimized):
    old, requests, _ = source(name)
    assert_same(from_python(optimized(name).folder, requests), from_python(old, requests))


@pytest.mark.parametrize("name", MODELS)
def test_int8_gives_nearly_the_same_outputs(name, source, optimized):
    folder = optimized(name, *INT8).folder
    with runs_natively("PackedMatmul"):
        outputs = from_session(folder, source(name).requests)
    assert_same(outputs, source(name).outputs, INT8_TOLERANCE)
    assert interface(folder) == interface(source(name).folder)


@pytest.mark.parametrize("name", MODELS)
def test_the_stock_target_gives_the_same_outputs_without_our_ops(name, source, optimized):
    folder = optimized(name, *STOCK).folder
    assert not custom_ops(folder)
    assert_same(from_session(folder, source(name).requests), source(name).outputs)
    assert interface(folder) == interface(source(name).folder)


def test_the_stock_target_refuses_int8(source, tmp_path):
    folder = source("large products").folder
    with pytest.raises(SystemExit, match="stock") as caught:
        main(["optimize", str(folder), str(tmp_path / "new"), *STOCK, *INT8])
    assert "quantize" in caught.value.code and "\n" not in caught.value.code
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("name", ["gpt2", "keras 2", "keras 3"])
def test_attention_is_fused_under_unknown_shapes(name, source, optimized):
    folder = optimized(name).folder
    with runs_natively("Attention"):
        assert_same(from_session(folder, source(name).requests), source(name).outputs)


def test_a_tensorflow_1_model_that_was_saved_again_inside_a_module(tmp_path):
    x = np.linspace(-1, 1, 128, dtype=np.float32).reshape(2, 64)
    with tf.Graph().as_default(), tf.compat.v1.Session() as session:
        rows = tf.compat.v1.placeholder(tf.float32, [None, 64])
        y = rows @ tf.compat.v1.get_variable("w", [64, 256])
        session.run(tf.compat.v1.global_variables_initializer())
        tf.compat.v1.saved_model.simple_save(session, str(tmp_path / "v1"), {"x": rows}, {"y": y})
    module = tf.Module()
    module.inner = tf.saved_model.load(tmp_path / "v1")
    signature = module.inner.signatures["serving_default"]
    module.serve = tf.function(lambda x: signature(x=x), [tf.TensorSpec([None, 64])])
    tf.saved_model.save(module, tmp_path / "old", module.serve)
    main(["optimize", str(tmp_path / "old"), str(tmp_path / "new")])
    loaded = tf.saved_model.load(tmp_path / "new")
    with runs_natively("PackedMatmul"):
        np.testing.assert_allclose(loaded.serve(x)["y"], module.serve(x)["y"], atol=1e-5)
    assert sum(file.stat().st_size for file in tmp_path.glob("new/variables/*")) < 1.1 * 64 * 1024


@pytest.mark.parametrize("options", [[], ["--quantize", "int8"]])
def test_outputs_that_rounding_changes_in_other_ways_are_not_refused(tmp_path, capsys, options):
    module = tf.Module()
    module.w = tf.Variable(np.random.default_rng(0).normal(size=(256, 512)), dtype=tf.float32)

    @tf.function(input_signature=[tf.TensorSpec([None, 256])])
    def serve(x):
        y = x @ module.w
        nothing = tf.reduce_sum(tf.nn.softmax(y), 1) - 1
        return {"text": tf.strings.as_string(y), "some": y[y > 0], "nothing": nothing}

    tf.saved_model.save(module, tmp_path / "old", serve)
    main(["optimize", str(tmp_path / "old"), str(tmp_path / "new"), *options])
    assert "text: " in capsys.readouterr().out and (tmp_path / "new").exists()


def test_a_made_up_waveform_is_long_enough_for_its_convolutions(tmp_path, capsys):
    module = tf.Module()
    module.filters = tf.Variable(tf.random.stateless_normal([400, 1, 32], (1, 2)))

    @tf.function(input_signature=[tf.TensorSpec([None, None])])
    def frames(samples):
        tf.debugging.assert_greater_equal(tf.shape(samples)[1], 400)
        return tf.nn.conv1d(samples[..., None], module.filters, 320, "VALID")

    tf.saved_model.save(module, tmp_path / "source", frames)
    assert main(["optimize", str(tmp_path / "source"), str(tmp_path / "new")]) == 0
    assert "on made-up inputs, against the source" in capsys.readouterr().out


def test_the_lstm_of_keras_2_is_fused(source, optimized):
    _, requests, expected = source("keras 2 lstm")
    folder = optimized("keras 2 lstm").folder
    with runs_natively("Recurrence"):
        assert_same(from_session(folder, requests), expected)


# ---- The interface


@pytest.mark.parametrize("name", MODELS)
def test_tags_signatures_methods_and_keys_are_those_of_the_source(name, source, optimized):
    assert interface(optimized(name).folder) == interface(source(name).folder)


def test_each_meta_graph_for_serving_is_rewritten(source, optimized):
    folder, (_, requests, expected) = optimized("serve and gpu").folder, source("serve and gpu")
    for request, outputs in zip(requests, expected, strict=True):
        with runs_natively("PackedMatmul"):
            assert_same(from_session(folder, [request]), [outputs])


@pytest.mark.parametrize(
    ("name", "call"),
    [
        ("module", lambda loaded: loaded(X)),
        ("module", lambda loaded: loaded.embed(X)),
        ("module", lambda loaded: loaded.in_no_signature(X)),
        ("keras 2", lambda loaded: loaded(tf.constant([["fig apple"]]))),
        ("keras 3", lambda loaded: loaded.serve(np.int32([[4, 5]]))),
    ],
)
def test_the_functions_of_the_root_are_kept_and_rewritten(name, call, source, optimized):
    old, new = (tf.saved_model.load(each.folder) for each in (source(name), optimized(name)))
    with runs_natively("PackedMatmul"):
        assert_same(call(new), call(old))


@pytest.mark.parametrize(
    ("name", "assets"), [("module", "assets"), ("module", "assets.extra"), ("estimator", "assets")]
)
def test_assets_are_copied(name, assets, source, optimized):
    expected = contents(source(name).folder / assets)
    assert expected and contents(optimized(name).folder / assets) == expected


def test_its_own_result_can_be_optimized_again(source, optimized, tmp_path):
    assert main(["optimize", str(optimized("module").folder), str(tmp_path / "again")]) == 0
    _, requests, expected = source("module")
    assert_same(from_session(tmp_path / "again", requests), expected)


# ---- Size


# Training needs the float weights beside the packed ones.
@pytest.mark.parametrize("name", [name for name in MODELS if name != "serve and train"])
def test_the_variables_are_no_larger(name, source, optimized):
    old, new = (size_of(each.folder / "variables") for each in (source(name), optimized(name)))
    assert new <= old + 2048  # for the index of the checkpoint


@pytest.mark.parametrize("name", ["large products", "many tables"])
def test_int8_takes_about_a_quarter(name, source, optimized):
    """The whole folder counts, so that weights cannot move into the graph unseen."""
    assert size_of(optimized(name, *INT8).folder) < 0.3 * size_of(source(name).folder)


# ---- The report


@pytest.mark.parametrize("name", MODELS)
def test_the_report_names_signatures_and_not_functions(name, source, optimized):
    report = optimized(name).report
    assert any(request.signature in report for request in source(name).requests)
    assert not re.search(r"__inference|(?<!')\bb'\w", report)


def test_the_report_names_each_signature_that_has_a_product(optimized):
    assert all(name in optimized("module").report for name in ("embed_rows", "tag_words"))


def test_the_softmax_of_a_classifier_is_not_reported_as_attention(optimized):
    assert "attention" not in optimized("estimator").report.lower()


def test_a_division_by_a_variable_stays_exact(tmp_path):
    module = tf.Module()
    module.divisor, module.w = tf.Variable(41.0), tf.Variable(tf.ones((64, 64)))

    @tf.function(input_signature=[tf.TensorSpec([None, 64], name="x")])
    def serve(x):
        return {"y": x @ module.w, "whole": tf.floor(x / module.divisor)}

    tf.saved_model.save(module, tmp_path / "source", serve)
    assert main(["optimize", str(tmp_path / "source"), str(tmp_path / "new")]) == 0
    loaded = tf.saved_model.load(tmp_path / "new")
    assert (
        loaded.signatures["serving_default"](x=tf.fill((2, 64), 41.0))["whole"].numpy() == 1
    ).all()
