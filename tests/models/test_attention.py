"""`accelerate` fuses Keras's attention layers, and changes none of their results."""

import numpy as np
import pytest
import tensorflow as tf
from keras import layers

import tf_blocksparse as bs
from layers.checks import assert_close, f64, normal, randomize, runs_natively

QUERY, VALUE = normal(3, 5, 12), normal(3, 6, 12, seed=1)
PAIRS = normal(3, 5, 6, seed=2) > 0
PAIRS[1, 2] = PAIRS[2] = False
KEYS = np.arange(6) < np.array([[6], [3], [0]])
QUERIES = np.arange(5) < np.array([[5], [2], [1]])
KINDS = {
    "heads": lambda **options: layers.MultiHeadAttention(4, 8, **options),
    "groups": lambda **options: layers.GroupQueryAttention(8, 4, 2, **options),
}
MASKS = {
    "none": {},
    "causal": {"use_causal_mask": True},
    "pairs": {"attention_mask": PAIRS},
    "padding as pairs": {"attention_mask": KEYS[:, None].astype(np.int32)},
    "keys": {"value_mask": KEYS},
    "one row for all": {"value_mask": KEYS[1:2]},
    "left padding": {"value_mask": KEYS[:, ::-1], "use_causal_mask": True},
    "queries": {"query_mask": QUERIES, "key_mask": KEYS},
}


def fused(layer, *inputs):
    layer(*inputs)
    for weight in randomize(layer).weights:
        weight.assign(0.3 * weight)
    return bs.accelerate(layer, report=None)


def results(layer, *inputs, **options):
    with tf.GradientTape() as tape:
        y = layer(*inputs, **options)
        loss = tf.reduce_sum(tf.sin(y))
    gradients = tape.gradient(loss, layer.trainable_weights)
    return y, np.concatenate([f64(gradient).ravel() for gradient in gradients])


@pytest.mark.parametrize("masks", MASKS)
@pytest.mark.parametrize("dropout", [0.0, 0.1])
@pytest.mark.parametrize("kind", KINDS)
def test_every_position_has_the_result_of_keras(kind, dropout, masks):
    stock = KINDS[kind](dropout=dropout)
    fast = fused(stock, QUERY, VALUE)
    with runs_natively("Attention", "AttentionGrad"):
        actual = results(fast, QUERY, VALUE, **MASKS[masks])
    for pair in zip(actual, results(stock, QUERY, VALUE, **MASKS[masks]), strict=True):
        assert_close(*pair)
    assert type(bs.densify(fast, report=None)) is type(stock)


@pytest.mark.parametrize(
    ("axes", "query", "value", "mask"),
    [
        (None, (2, 3, 4, 6), (2, 2, 5, 6), None),
        ((2,), (2, 3, 4, 6), (2, 3, 5, 6), (2, 3, 4, 5)),
        ((1, 2), (2, 3, 4, 6), (2, 2, 5, 6), (2, 3, 4, 2, 5)),
        ((1,), (2, 3, 4, 6), (2, 5, 4, 6), None),
        (None, (4, 3, 6), (4, 5, 6), (1, 3, 5)),
    ],
)
def test_other_ranks_and_axes(axes, query, value, mask):
    inputs = normal(*query), normal(*value, seed=1)
    masks = {"attention_mask": mask and normal(*mask) > -1}
    stock = layers.MultiHeadAttention(2, 4, attention_axes=axes)
    fast, ours = (
        fused(stock, *inputs),
        bs.layers.BlockSparseMultiHeadAttention(2, 4, attention_axes=axes),
    )
    ours(*inputs)
    ours.set_weights(stock.get_weights())
    for layer in fast, ours:
        with runs_natively("Attention"):
            assert_close(layer(*inputs, **masks), stock(*inputs, **masks))


@pytest.mark.parametrize("kind", KINDS)
def test_code_that_asks_for_the_scores_gets_them(kind):
    stock = KINDS[kind]()
    fast, options = fused(stock, QUERY, VALUE), {"return_attention_scores": True, **MASKS["pairs"]}
    for pair in zip(fast(QUERY, VALUE, **options), stock(QUERY, VALUE, **options), strict=True):
        assert_close(*pair)
    with runs_natively("Attention"):
        fast(QUERY, VALUE)


def test_heads_that_the_kernel_lacks_and_windows():
    for stock in layers.MultiHeadAttention(1, 300), KINDS["heads"](sliding_window=2):
        assert_close(fused(stock, QUERY, QUERY)(QUERY, QUERY), stock(QUERY, QUERY))


@pytest.mark.parametrize("masks", ["pairs", "keys", "queries"])
def test_check_numerics_finds_nothing(masks):
    fast = fused(KINDS["heads"](), QUERY, VALUE)
    expected = results(fast, QUERY, VALUE, **MASKS[masks])
    tf.debugging.enable_check_numerics()
    try:
        np.testing.assert_equal(results(fast, QUERY, VALUE, **MASKS[masks])[1], expected[1])
    finally:
        tf.debugging.disable_check_numerics()
