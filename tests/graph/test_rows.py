"""`optimize` computes only the rows that the outputs need, and gives the same results."""

import functools

import keras
import numpy as np
import onnxruntime
import pytest
import tensorflow as tf

import tf_blocksparse as bs
from kernels.checks import pairwise
from layers.checks import normal, runs_natively
from package.processes import output_of
from tf_blocksparse.__main__ import main
from tf_blocksparse.graph.lowering import linear

from .encoders import ATTENTIONS, MASKS, SPECS, WIDTH, Encoder, batch, mean_under, norm


def last_real(mask):
    return tf.maximum(tf.reduce_sum(mask, 1) - 1, 0)


def pairs(mask):
    return tf.stack([tf.range(tf.shape(mask)[0]), last_real(mask)], 1)


def kept(mask):
    return tf.cast(mask, tf.bool)


HEADS = {
    "first": lambda y, mask: y[:, 0],
    "first, as a slice": lambda y, mask: y[:, :1],
    "last": lambda y, mask: y[:, -1],
    "some features of the last": lambda y, mask: y[..., -1, :3],
    "last by its length": lambda y, mask: y[:, tf.shape(mask)[1] - 1],
    "last real": lambda y, mask: tf.gather(y, last_real(mask), batch_dims=1),
    "last real, by pairs": lambda y, mask: tf.gather_nd(y, pairs(mask)),
    "last real, as Keras takes it": lambda y, mask: keras.ops.take_along_axis(
        y, last_real(mask)[:, None, None], 1
    ),
    "several": lambda y, mask: tf.gather(y, [2, 0], axis=1),
    "first two": lambda y, mask: y[:, :2],
    "first, by tf.slice": lambda y, mask: tf.slice(y, [0, 0, 0], [-1, 1, -1]),
    "spans": lambda y, mask: tf.where(kept(mask), y[..., 0], -100),
    "without NaN": lambda y, m: tf.math.multiply_no_nan(y, tf.cast(m, y.dtype)[..., None]),
    "mean": mean_under,
    "mean, as a product": lambda y, m: tf.einsum("bl,bld->bd", tf.cast(m, y.dtype), y),
    "maximum": lambda y, m: tf.reduce_max(tf.where(kept(m)[..., None], y, -100), 1),
    "times the mask": lambda y, m: y * tf.broadcast_to(tf.cast(m, y.dtype)[..., None], tf.shape(y)),
    "real tokens": lambda y, mask: tf.boolean_mask(y, kept(mask)),
    "first and mean": lambda y, mask: tf.concat([y[:, 0], mean_under(y, mask)], 1),
}


def in_pairs(**options):
    """Runs a test on cases in which each two values meet. The rest would only repeat them."""
    cases = [[case[name] for name in options] for case in pairwise(**options)]
    return pytest.mark.parametrize(list(options), cases)


def model_of(head, attention="zeroed", dtype=tf.float32):
    return lambda ids, mask: HEADS[head](Encoder(attention, dtype)(ids, mask), mask)


def assert_same(fast, exact, masks=MASKS, blind_error=0.0):
    for mask in masks:
        # Adding -10,000 to all of a query's scores rounds them in float32.
        error = 2e-5 + blind_error * (mask == "no real token")
        np.testing.assert_allclose(
            fast(*batch(mask)), exact(*batch(mask)), 1e-4, error, err_msg=mask
        )


def optimized(function, **options):
    lines = []
    fast = bs.optimize(function, report=lines.append, **options).get_concrete_function(*SPECS)
    return fast, lines[0]


@pytest.fixture
def rows(monkeypatch):
    """How many rows each packed product has been given."""
    counts = []

    def counting(product, place, *arguments):
        size = tf.size(arguments[place][..., 0])
        with tf.control_dependencies([tf.numpy_function(counts.append, [size], [])]):
            return product(*arguments)

    for name, place in ("packed_product", 1), ("packed_products", 0):
        monkeypatch.setattr(linear, name, functools.partial(counting, getattr(linear, name), place))
    return counts


@pytest.mark.parametrize("head", HEADS)
def test_each_head_needs_no_padding(head, rows):
    fast, _ = optimized(model_of(head))
    with runs_natively("PackedMatmul", "Norm", "Attention"):
        fast(*batch("right"))
    # 12 of the 21 tokens are real, and a head may pick a few that are not.
    assert len(rows) >= 8 and max(rows) <= 14
    masks = [mask for mask in MASKS if mask != "empty" or "Keras" not in head]  # which refuses it
    assert_same(fast, model_of(head, dtype=tf.float64), masks)


def test_the_last_layer_of_a_classifier_has_one_row_for_each_example(rows):
    bs.optimize(model_of("first"), report=None)(*batch("right"))
    # Only its keys and values, which are merged, need every real token.
    assert sorted(rows) == [3] * 4 + [12] * 5


@in_pairs(attention=list(ATTENTIONS), head=["last real", "mean"], target=["cpu", "stock"])
def test_each_kind_of_mask(attention, head, target):
    fast, report = optimized(model_of(head, attention), target=target)
    assert "8  rows: product only for the tokens" in report or "12  rows: product" in report
    error = 5e-3 * (attention in ("added", "slopes"))
    assert_same(fast, model_of(head, attention, tf.float64), blind_error=error)


@in_pairs(
    attention=["replaced", "window"],
    target=["cpu", "gpu", "stock"],
    head=["first and mean", "last real"],
)
def test_under_xla(attention, target, head):
    fast, _ = optimized(model_of(head, attention), target=target)
    exact = model_of(head, attention, tf.float64)
    compiled = tf.function(fast, jit_compile=True)
    assert_same(compiled, exact, ["right", "left", "no real token"])
    # XLA compiles from shapes alone only if it would not compile again for each mask.
    assert compiled.experimental_get_compiler_ir(*[tf.TensorSpec([3, 7], tf.int32)] * 2)("hlo")


def test_some_queries_on_all_keys_under_xla():
    def pooled(ids, mask, dtype=tf.float32):
        encoder = Encoder("replaced", dtype)
        x = norm(encoder.embed(ids))
        return mean_under(encoder.attend(x, x, tf.ones_like(mask), 10), mask)

    fast, report = optimized(pooled)
    assert "1  rows: attention only for the tokens needed" in report
    compiled = tf.function(fast, jit_compile=True)
    assert_same(compiled, lambda *x: pooled(*x, tf.float64), ["right", "holes"])


def test_a_mask_that_the_examples_share():
    fast, _ = optimized(model_of("first and mean"))
    ids, mask = batch("no padding")[0], batch("one example")[1]
    exact = model_of("first and mean", dtype=tf.float64)(ids, mask)
    np.testing.assert_allclose(fast(ids, mask), exact, atol=2e-5)


def test_a_mask_of_another_length_is_still_refused():
    fast, _ = optimized(model_of("first"))
    ids, mask = batch("right")
    with pytest.raises(tf.errors.InvalidArgumentError):
        fast(ids, mask[:, :5])


def test_an_encoder_is_needed_only_where_a_decoder_looks(rows):
    def translate(ids, mask, dtype=tf.float32):
        encoder = Encoder("replaced", dtype)
        return encoder.attend(norm(encoder.embed(ids[:, :2])), norm(encoder(ids, mask)), mask, 30)

    fast, _ = optimized(translate)
    fast(*batch("right"))
    assert max(rows) == 12
    assert_same(fast, lambda *x: translate(*x, tf.float64))


@in_pairs(
    attention=["zeroed", "added", "window"], target=["cpu", "stock"], jit_compile=[False, True]
)
def test_gradients_reach_the_inputs(attention, target, jit_compile):
    x, mask = normal(3, 7, WIDTH), batch("holes")[1]

    def gradient(function, x):
        with tf.GradientTape() as tape:
            tape.watch(x)
            loss = tf.reduce_sum(tf.sin(function(x, mask)))
        return tf.convert_to_tensor(tape.gradient(loss, x))

    def pooled(x, mask):
        states = Encoder(attention, x.dtype).layers(x, mask)
        return mean_under(states, mask) + tf.gather(states, last_real(mask) - 1, batch_dims=1)

    lines = []
    fast = bs.optimize(pooled, report=lines.append, target=target)
    step = tf.function(lambda x: gradient(fast, x), jit_compile=jit_compile)
    exact = gradient(pooled, tf.constant(x, tf.float64))
    np.testing.assert_allclose(step(tf.constant(x)), exact, atol=1e-4)
    assert "12  rows: product" in lines[0]


@pytest.mark.parametrize("target", ["cpu", "stock"])
@pytest.mark.parametrize("attention", ["added", "window"])
def test_a_nan_stays_in_its_example(target, attention):
    x, mask = normal(3, 7, WIDTH), batch("left")[1]
    x[0] = np.nan
    fast = bs.optimize(
        lambda x, mask: mean_under(Encoder(attention).layers(x, mask), mask),
        target=target,
        report=None,
    )
    assert np.isnan(fast(x, mask)).any(1).tolist() == [True, False, False]


WHOLE = {
    "the model returns its padded positions; to skip them": lambda y, mask: y,
    "nothing proves that Mean ignores it": lambda y, mask: tf.reduce_mean(y, 1),
    "an op before its last use mixes the positions": lambda y, mask: tf.cumsum(y, 1)[:, -1],
}


@pytest.mark.parametrize("words", WHOLE)
def test_the_report_says_why_padding_is_computed(words):
    fast, report = optimized(lambda ids, mask: WHOLE[words](Encoder()(ids, mask), mask))
    assert f"rows: padding is computed, as {words}" in report
    assert_same(fast, lambda ids, mask: WHOLE[words](Encoder(dtype=tf.float64)(ids, mask), mask))


def test_a_float_mask_keeps_its_gradient_at_padding():
    ids, mask = batch("right")
    lines, gradients = [], []

    def pooled(ids, mask, ones):
        return mean_under(Encoder(dtype=ones.dtype)(ids, mask), ones)

    fast = bs.optimize(pooled, report=lines.append)
    for function, dtype in (fast, tf.float32), (pooled, tf.float64):
        ones = tf.cast(mask, dtype)
        with tf.GradientTape() as tape:
            tape.watch(ones)
            y = function(ids, mask, ones)
        gradients.append(tape.gradient(y, ones))
    np.testing.assert_allclose(*gradients, atol=1e-4)
    assert "give the mask as integers or booleans" in lines[0]


def test_scores_that_can_outweigh_the_mask_keep_their_keys():
    def first(ids, mask, dtype=tf.float32):
        encoder = Encoder("added", dtype, gain=1e5)
        x = norm(encoder.embed(ids))
        return encoder.attend(x, x, mask, 10)[:, 0]

    fast, report = optimized(first)
    assert "do not prove that attention's mask outweighs every score" in report
    assert_same(fast, lambda *x: first(*x, tf.float64), ["right"])


def test_tokens_that_a_reshape_regroups_are_all_computed():
    def regrouped(ids, mask, dtype=tf.float32):
        y = Encoder(dtype=dtype)(ids, mask)
        return tf.reshape(y, [tf.shape(y)[1], tf.shape(y)[0], WIDTH])[:, 0]

    masks = ["right", "holes"]
    assert_same(optimized(regrouped)[0], lambda *x: regrouped(*x, tf.float64), masks)


@pytest.mark.parametrize("passages", [1, 3])
def test_keys_that_are_dealt_out_to_the_decoders_examples(passages, rows):
    """With several passages for a question, as in fusion-in-decoder, the batches differ."""

    def answer(ids, mask, questions, dtype=tf.float32):
        encoder, count = Encoder("replaced", dtype), tf.shape(questions)[0]
        memory, query = norm(encoder(ids, mask)), norm(encoder.embed(questions))
        key, value = (
            tf.reshape(memory @ encoder.weight(seed, WIDTH, WIDTH), [count, -1, 2, 16])
            for seed in (30, 31)
        )
        query = tf.reshape(query @ encoder.weight(32, WIDTH, WIDTH), [count, 2, 2, 16])
        scores = tf.einsum("bqhs,bkhs->bhqk", query, key)
        weights = ATTENTIONS["replaced"](scores, tf.reshape(mask, [count, -1]))
        return tf.einsum("bhqk,bkhs->bqhs", weights, value)

    inputs = *batch("holes"), tf.fill([3 // passages, 2], 5)
    specs = *SPECS, tf.TensorSpec([None, 2], tf.int32)
    fast = bs.optimize(answer, report=None).get_concrete_function(*specs)
    np.testing.assert_allclose(fast(*inputs), answer(*inputs, tf.float64), atol=2e-5)
    assert max(rows) == 9


class Block(keras.layers.Layer):
    def __init__(self, is_causal, dtype):
        super().__init__(dtype=dtype)
        self.supports_masking, self.is_causal = True, is_causal
        self.attention = keras.layers.MultiHeadAttention(2, 16, dtype=dtype)

    def call(self, x):
        return x + self.attention(x, x, use_causal_mask=self.is_causal)


@pytest.mark.parametrize("is_causal", [False, True])
def test_a_keras_model_with_mask_zero(is_causal, rows):
    def make(dtype):
        ids = keras.Input([None], dtype="int32")
        x = keras.layers.Embedding(200, WIDTH, mask_zero=True, dtype=dtype)(ids)
        x = Block(is_causal, dtype)(x)
        x = keras.layers.Dense(64, "relu", dtype=dtype)(x)
        return keras.Model(ids, keras.layers.GlobalAveragePooling1D(dtype=dtype)(x))

    model, exact = make("float32"), make("float64")
    exact.set_weights(model.get_weights())
    fast = bs.optimize(model, report=None)
    fast(batch("right")[0])
    assert set(rows) == {12}
    assert_same(lambda ids, mask: fast(ids), lambda ids, mask: exact(ids))


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    folder, root = tmp_path_factory.mktemp("rows") / "model", tf.Module()
    root.serve = tf.function(model_of("first and mean", "added"), input_signature=SPECS)
    tf.saved_model.save(root, folder, root.serve)
    return folder


def test_the_command_skips_rows(saved, tmp_path, capsys):
    main(["optimize", str(saved), str(tmp_path / "fast")])
    assert "12  rows: product only for the tokens needed" in capsys.readouterr().out
    exact = model_of("first and mean", "added", tf.float64)
    loaded = tf.saved_model.load(tmp_path / "fast")
    assert_same(loaded.serve, exact, blind_error=5e-3)


@pytest.mark.parametrize(("head", "attention"), [("first", "added"), ("mean", "window")])
def test_stock_ops_that_skip_rows_convert_to_onnx_and_litert(head, attention, tmp_path):
    bs.optimize(model_of(head, attention), target="stock", report=None).export(tmp_path, SPECS)
    command = "import runpy; runpy.run_module('tf2onnx.convert', run_name='__main__')"
    output_of(command, "--saved-model", tmp_path, "--output", tmp_path / "model.onnx")
    session = onnxruntime.InferenceSession(tmp_path / "model.onnx")
    converted = tf.lite.TFLiteConverter.from_saved_model(str(tmp_path)).convert()
    lite = tf.lite.Interpreter(model_content=converted).get_signature_runner()
    for function in (
        lambda ids, mask: session.run(None, {"ids": ids.numpy(), "mask": mask.numpy()})[0],
        lambda ids, mask: next(iter(lite(ids=ids, mask=mask).values())),
    ):
        assert_same(function, model_of(head, attention, tf.float64), ["right", "left", "holes"])


@pytest.mark.parametrize("attention", ["zeroed", "added", "window"])
def test_a_batch_of_only_padding_in_litert(attention, tmp_path):
    fast = bs.optimize(model_of("times the mask", attention), target="stock", report=None)
    fast.export(tmp_path, SPECS)
    converted = tf.lite.TFLiteConverter.from_saved_model(str(tmp_path)).convert()
    ids, mask = batch("right")
    (y,) = (
        tf.lite.Interpreter(model_content=converted)
        .get_signature_runner()(ids=ids, mask=0 * mask)
        .values()
    )
    assert y.shape[:2] == ids.shape and not y.any()
