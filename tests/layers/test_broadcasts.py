"""Our attention layers take every broadcast that Keras's take."""

import numpy as np
import pytest
import tensorflow as tf
from keras import layers

import tf_blocksparse as bs

from .checks import assert_close, normal, randomize, runs_natively

# The shapes of the query, the key and the value without their features, and those of the masks.
ONE, THREE = [(1, 5), (1, 6), (1, 6)], [(3, 5), (3, 6), (3, 6)]
CASES = {
    "one query": ([(1, 5), (3, 6), (3, 6)], {}),
    "one key": ([(3, 5), (1, 6), (3, 6)], {}),
    "one value": ([(3, 5), (3, 6), (1, 6)], {}),
    "one key and value": ([(3, 5), (1, 6), (1, 6)], {"value_mask": (1, 6)}),
    "only the value has a batch": ([(1, 5), (1, 6), (3, 6)], {"attention_mask": (1, 5, 6)}),
    "one query and padded keys": ([(1, 5), (3, 6), (3, 6)], {"key_mask": (3, 6)}),
    "one padded query": ([(1, 5), (3, 6), (3, 6)], {"query_mask": (1, 5)}),
    "one query and no examples": ([(1, 5), (0, 6), (0, 6)], {}),
    "only the pairs have a batch": (ONE, {"attention_mask": (3, 5, 6)}),
    "only the padding has a batch": (ONE, {"value_mask": (3, 6), "query_mask": (1, 5)}),
    "only the query mask has a batch": (ONE, {"query_mask": (3, 5)}),
    "masks without a batch": (THREE, {"query_mask": (5,), "value_mask": (6,)}),
    "masks of one position": (THREE, {"query_mask": (3, 1), "key_mask": (3, 1)}),
    "pairs of one key": (THREE, {"attention_mask": (3, 5, 1)}),
    "pairs of one query": (THREE, {"attention_mask": (1, 4, 1, 6)}),
    "padding for each head": (THREE, {"value_mask": (3, 4, 6)}),
}
STRETCHED = {
    "a query for each row of pairs": ([(3, 1), (3, 6), (3, 6)], {"attention_mask": (3, 5, 6)}),
    "a query for each of its mask's": ([(3, 1), (3, 6), (3, 6)], {"query_mask": (3, 5)}),
    "a key for each value": ([(3, 5), (3, 1), (3, 6)], {"value_mask": (3, 6)}),
}
KINDS = ["sparse", "sparse groups", "accelerated", "accelerated groups"]

# Keras's grouped layer hands a query to its projection with the mask still on it.
pytestmark = pytest.mark.filterwarnings("ignore:Layer .query. .* mask attached")


def ours_and_stock(kind, dropout=0.0):
    if "groups" in kind:
        stock = layers.GroupQueryAttention(8, 4, 2, dropout=dropout)
    else:
        stock = layers.MultiHeadAttention(4, 8, dropout=dropout)
    x = normal(1, 2, 12)
    stock(x, x)
    for weight in randomize(stock).weights:
        weight.assign(0.3 * weight)
    if "accelerated" in kind:
        return bs.accelerate(stock, report=None), stock
    ours = bs.layers.BlockSparseMultiHeadAttention(
        4, 8, num_key_value_heads=2 if "groups" in kind else 4, dropout=dropout
    )
    ours(x, x)
    ours.set_weights(stock.get_weights())
    return ours, stock


def arguments(shapes, masks):
    """Every mask keeps its first position, because Keras's paths differ where nothing is seen."""
    named = enumerate(zip(("query", "key", "value"), shapes, strict=True))
    result = {name: normal(*shape, 12, seed=seed) for seed, (name, shape) in named}
    for name, shape in masks.items():
        result[name] = normal(*shape, seed=5) > -0.5
        result[name][..., 0] = True
    return result


def written_out(given, batch, queries):
    """The same arguments at their full sizes, with the masks merged."""
    pairs = np.ones((batch, 4, queries, 6), bool)
    for name, new_axis in ("query_mask", -1), ("key_mask", -2), ("value_mask", -2):
        if name in given:
            pairs &= with_heads(np.expand_dims(given[name], new_axis))
    if "attention_mask" in given:
        pairs &= with_heads(given["attention_mask"])
    lengths = {"query": queries, "key": 6, "value": 6}
    full = {name: tf.broadcast_to(given[name], [batch, n, 12]) for name, n in lengths.items()}
    return {**full, "attention_mask": pairs}


def with_heads(pairs):
    return pairs[:, None] if pairs.ndim == 3 else pairs


def call(layer, given, **options):
    """`MultiHeadAttention` takes a query's mask only from the query itself."""
    query = tf.identity(given["query"])
    if "query_mask" in given:
        query._keras_mask = tf.identity(given["query_mask"])
    return layer(**given | {"query": query}, **options)


def with_unknown_sizes(layer, given):
    specs = {name: tf.TensorSpec([None] * x.ndim, x.dtype) for name, x in given.items()}
    for name in "query", "key", "value":
        specs[name] = tf.TensorSpec([None, None, 12])
    return tf.function(lambda given: call(layer, given), [specs], autograph=False)(given)


@pytest.mark.parametrize("kind", KINDS)
def test_a_broadcast_gives_what_keras_gives_for_the_full_sizes(kind):
    ours, stock = ours_and_stock(kind, dropout=0.25)
    for name, case in (CASES | STRETCHED).items():
        given = arguments(*case)
        batch = 0 if "no examples" in name else 3
        expected = stock(**written_out(given, batch, 5))
        actual = call(ours, given)
        np.testing.assert_allclose(actual, expected, atol=1e-4, err_msg=name, strict=True)
        with tf.GradientTape() as tape:
            dropped = call(ours, given, training=True)
        assert dropped.shape == expected.shape, name
        assert batch == 0 or not np.allclose(dropped, expected), name
        gradients = tape.gradient(dropped, ours.trainable_weights)
        assert all(np.isfinite(gradient).all() for gradient in gradients), name


@pytest.mark.parametrize("name", CASES)
def test_sizes_that_are_known_only_when_it_runs(name):
    ours, _ = ours_and_stock("sparse", dropout=0.25)
    given = arguments(*CASES[name])
    assert_close(with_unknown_sizes(ours, given), call(ours, given))


@pytest.mark.parametrize("kind", KINDS)
def test_one_query_in_training_has_the_shape_and_gradients_of_keras(kind):
    ours, stock = ours_and_stock(kind, dropout=1e-9)  # takes dropout's path, and drops nothing
    given = tf.nest.map_structure(tf.constant, arguments(*CASES["one query"]))

    def results(layer):
        with tf.GradientTape() as tape:
            tape.watch(given)
            y = layer(**given, training=True, use_causal_mask=True)
        return y, tape.gradient(y, given)

    with runs_natively("Attention", "AttentionGrad"):
        tf.nest.map_structure(assert_close, results(ours), results(stock))


@pytest.mark.parametrize("name", STRETCHED)
def test_a_repeated_position_stays_where_it_was_for_a_causal_mask(name):
    ours, stock = ours_and_stock("accelerated")
    given = arguments(*STRETCHED[name])
    assert_close(call(ours, given, use_causal_mask=True), call(stock, given, use_causal_mask=True))


def test_segment_ids_of_one_example_serve_a_batch():
    ours, _ = ours_and_stock("sparse")
    query, value, ids = normal(3, 6, 12), normal(1, 6, 12, seed=1), np.array([[0, 0, 0, 1, 1, 2]])
    expected = ours(query, value.repeat(3, 0), segment_ids=ids.repeat(3, 0))
    assert_close(ours(query, value, segment_ids=ids), expected)


def test_several_batch_axes():
    ours = bs.layers.BlockSparseMultiHeadAttention(2, 4, attention_axes=(2,), dropout=0.25)
    query, value = normal(1, 3, 5, 12), normal(2, 1, 6, 12, seed=1)
    pairs = normal(2, 3, 5, 6) > -1
    expected = ours(query.repeat(2, 0), value.repeat(3, 1), attention_mask=pairs)
    assert_close(ours(query, value, attention_mask=pairs), expected)
    assert ours(query, value, training=True).shape == (2, 3, 5, 12)


def test_batches_that_do_not_broadcast_are_refused():
    ours, _ = ours_and_stock("sparse")
    with pytest.raises((ValueError, tf.errors.InvalidArgumentError), match=r"batch|shapes"):
        ours(normal(2, 5, 12), normal(3, 6, 12))
