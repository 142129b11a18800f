"""Symbolic sizes, the verifier, the settings for finding a fault, and the report's leftovers."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from hypothesis import given, settings
from hypothesis import strategies as st

import tf_blocksparse as bs
from layers.checks import assert_close, normal, runs_natively
from tf_blocksparse.graph.ir import build, sizes
from tf_blocksparse.graph.ir.graph import Graph
from tf_blocksparse.graph.ir.verify import MalformedGraphError, verify

from .checks import ops_of, rewritten, weight

X = normal(3, 5, 32)
SYMBOLS = Graph().add_argument(tf.float32, [None] * 3).shape
PRODUCTS = st.lists(st.sampled_from([*SYMBOLS, 1, 2, 3, 6]), max_size=4).map(sizes.product)


@settings(derandomize=True, deadline=None)
@given(PRODUCTS, PRODUCTS, st.lists(st.integers(0, 5), min_size=3, max_size=3))
def test_arithmetic_on_symbols_is_that_on_their_values(first, second, values):
    value_of = sizes.Arithmetic(lambda origin: values[origin.axis]).evaluate
    a, b = value_of(first), value_of(second)
    assert value_of(sizes.product([first, second])) == a * b
    assert value_of(sizes.total([first, second])) == a + b
    assert sizes.divide(sizes.product([first, second]), second) == first
    if (quotient := sizes.divide(first, second)) is not None:
        assert value_of(quotient) * b == a
    if a == b or 1 in (a, b):
        assert (value_of(sizes.broadcast([first, second])),) == np.broadcast_shapes(a, b)


def test_the_verifier_sees_a_cycle():
    graph = Graph()
    x = graph.add_argument(tf.float32, [2])
    first = build.elementwise(graph, "Neg", x)
    graph.set_results([build.elementwise(graph, "Neg", first)])
    graph.refresh()
    verify(graph)
    x.replace(graph.results.inputs[0])
    graph.refresh()
    with pytest.raises(MalformedGraphError, match="not made before it"):
        verify(graph)


def test_a_pass_can_be_printed_and_switched_off(monkeypatch, capsys):
    monkeypatch.setenv("TF_BLOCKSPARSE_PASSES", "print,-epilogues")
    report = rewritten(lambda x, w: tf.nn.relu(x @ w), [X], [weight(32, 48)])
    assert "product: packed" in report and "relu" not in report
    assert "float32[3, 5, 48] = Linear(%0)" in capsys.readouterr().out


@pytest.mark.parametrize(("gain", "is_checked"), [(1, False), (1e6, True)])
def test_attention_is_checked_unless_its_scores_are_bounded(gain, is_checked):
    norm, attention = (
        keras.layers.LayerNormalization(),
        keras.layers.MultiHeadAttention(2, 16, dropout=0.1),
    )

    def function(x):
        return attention(norm(x), norm(x), use_causal_mask=True)

    function(X)
    norm.gamma.assign(norm.gamma * gain)
    fast = bs.optimize(function, report=None)
    with runs_natively("Attention"):
        assert_close(fast(X), function(X))
    assert ("Softmax" in ops_of(fast, X)) == is_checked


def test_heads_that_are_folded_into_the_batch_are_fused():
    def function(q, bias):
        batch, length = tf.shape(q)[0], tf.shape(q)[2]
        folded = tf.reshape(q, [batch * 2, -1, 8])
        scores = tf.reshape(tf.matmul(folded, folded, transpose_b=True), [batch, 2, length, length])
        return tf.nn.softmax(tf.reshape(scores + bias, [batch * 2, length, length])) @ folded

    report = rewritten(function, [normal(3, 2, 5, 8), normal(3, 1, 5, 5)], unknown=(0, 2))
    assert "attention: fused" in report and "left" not in report


def test_weights_that_are_summed_over_the_queries_are_no_attention():
    def function(q, k, v):
        return tf.matmul(tf.nn.softmax(tf.matmul(q, k, transpose_b=True)), v, transpose_a=True)

    report = rewritten(function, [X[:, :1], X, X[:, 1:2]])
    assert "does not sum over the keys" in report


def test_sizes_that_are_equal_only_when_a_loop_starts():
    @tf.function(input_signature=[tf.TensorSpec([None, 4])])
    def function(x):
        def step(same, growing, widths):
            folded = tf.reshape(growing, [tf.shape(same)[0], -1])
            return same * 2, tf.concat([growing, same], 0), widths + tf.shape(folded)[1]

        shapes = tf.TensorShape([None, 4]), tf.TensorShape([None, 4]), tf.TensorShape([])
        return tf.while_loop(lambda *state: state[2] < 20, step, (x, x, 0), shapes)

    assert bs.optimize(function, report=None)(normal(3, 4))[2] == 4 + 8 + 12


def after_a_check(x, w):
    with tf.control_dependencies([tf.debugging.assert_all_finite(x, "finite")]):
        return x @ w


@pytest.mark.parametrize(
    ("function", "words"),
    [
        (lambda x, w: tf.cast(x, tf.float64) @ tf.cast(w, tf.float64), "it is in float64"),
        (lambda x, w: x @ w + tf.reduce_sum(w.assign(w * 1)), "a variable that the model writes"),
        (after_a_check, "it has a control dependency"),
        (lambda x, w: tf.nn.l2_normalize(x, 1), "norm: left"),
        (lambda x, w: tf.nn.softmax(tf.sin(x[..., :5])) @ x, "attention: left"),
    ],
)
def test_the_report_tells_what_was_left(function, words):
    lines, w = [], weight(32, 48)
    bs.optimize(lambda x: function(x, w), report=lines.append)(X)
    assert words in lines[0]


def test_a_classifier_raises_no_alarm():
    assert "left" not in rewritten(lambda x, w: tf.nn.softmax(x @ w), [X], [weight(32, 48)])
