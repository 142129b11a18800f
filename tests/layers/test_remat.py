"""A layer that `keras.RematScope` recomputes has the gradient of the dropout that it applied."""

import keras
import pytest
import tensorflow as tf

import tf_blocksparse as bs

from .checks import assert_close, normal, randomize

X, SEEDS = tf.constant(normal(2, 6, 16)), normal(2, 6, 16, seed=1)


def norm():
    layer = bs.layers.ResidualNormalization("rms", dropout=0.5, seed=1, name="chosen")
    layer.build(X.shape)
    return layer, lambda x: layer(x, x, training=True)[0]


def attention():
    layer = bs.layers.BlockSparseMultiHeadAttention(2, 8, dropout=0.5, seed=1, name="chosen")
    layer.build(X.shape, X.shape)
    return layer, lambda x: layer(x, x, training=True)


def two_steps(layer, call):
    """Each calls the layer twice, so that its generator has moved on when a call is recomputed."""
    for weight in randomize(layer).trainable_weights:
        weight.assign(weight / 4)
    results = []
    for _ in range(2):
        with tf.GradientTape() as tape:
            tape.watch(X)
            y = call(call(X))
        gradients = tape.gradient(y, [X, *layer.trainable_weights], tf.constant(SEEDS))
        results += [y, tf.concat([tf.reshape(each, [-1]) for each in gradients], 0)]
    return results


@pytest.mark.parametrize("mode", ["full", "list_of_layers"])
@pytest.mark.parametrize("make", [norm, attention])
def test_recomputing_changes_neither_outputs_nor_gradients(make, mode):
    with keras.RematScope(mode, layer_names=["chosen"]):
        recomputed = make()
    for ours, expected in zip(two_steps(*recomputed), two_steps(*make()), strict=True):
        assert_close(ours, expected)
