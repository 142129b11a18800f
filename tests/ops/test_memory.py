"""save="output" lets the input of a norm go."""

import weakref

import numpy as np
import pytest
import tensorflow as tf

import tf_blocksparse as bs


@pytest.mark.parametrize(("save", "is_kept"), [("input", True), ("output", False)])
def test_an_eager_tape_keeps_the_input_only_if_it_needs_it(save, is_kept):
    gamma = tf.Variable(tf.ones(8))
    x = tf.random.stateless_normal((4, 8), (1, 2))
    expected = tf.reduce_sum(bs.rms_norm(x), 0)
    with tf.GradientTape() as tape:
        y = bs.fused_norm(x, gamma, kind="rms", save=save).y
    alive = weakref.ref(x)
    del x
    assert (alive() is not None) == is_kept
    np.testing.assert_allclose(tape.gradient(y, gamma), expected, atol=1e-5)
