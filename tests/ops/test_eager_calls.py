"""Eager calls take short cuts past TensorFlow's own, which must not show."""

from unittest import mock

import keras
import numpy as np
import pytest
import tensorflow as tf

import tf_blocksparse as bs
from tf_blocksparse import _cache, _internals

from .cases import CASES
from .harness import MODES, assert_all_close, calls, tensors


@pytest.mark.parametrize("make", [tf.Variable, keras.Variable])
@pytest.mark.parametrize("name", ["matmul-gelu", "conv", "layer_norm", "attention-bias"])
def test_recompute_grad_sees_the_variables(name, make, rng):
    case = CASES[name]
    inputs, seeds = case.make(rng)
    first, *others = inputs
    variables = {name: make(inputs[name]) for name in others}
    function = tf.recompute_grad(lambda x: case(**{first: x}, **variables)["y"])
    with calls() as ran, tf.GradientTape() as tape:
        y = function(tf.constant(inputs[first]))
    gradients = tape.gradient(y, variables, tf.constant(seeds["y"]))
    assert ran
    assert_all_close(gradients, case.exact_gradients(inputs, seeds))


def test_custom_gradient_is_given_only_the_trainable_variables():
    gamma, beta, given = tf.Variable(tf.ones(4)), tf.Variable(tf.ones(4), trainable=False), []

    @tf.custom_gradient
    def function(x):
        def gradient(dy, variables=()):
            given.extend(variables)
            return dy, [dy for _ in variables]

        with tape.stop_recording():
            return bs.layer_norm(x, gamma, beta), gradient

    with tf.GradientTape() as tape:
        y = function(tf.range(4.0))
    np.testing.assert_array_equal(tape.gradient(y, gamma), 1)
    assert len(given) == 1 and given[0] is gamma


@pytest.mark.parametrize("name", CASES)
def test_only_dtypes_reach_tensorflow_as_attributes(name, rng):
    """It keeps a kernel for each value of an attribute, for good."""
    case, execute = CASES[name], _internals.execute_unrecorded
    inputs, seeds = case.make(rng)
    with mock.patch.object(_internals, "execute_unrecorded", side_effect=execute) as spy:
        MODES["eager"](case, tensors(inputs), seeds)
    ours = [call.args for call in spy.call_args_list if "TfBlocksparse" in str(call.args[0])]
    assert {op.removeprefix("TfBlocksparse").removesuffix("Eager") for op, *_ in ours} == case.ops
    assert all(name.startswith("T") for *_, attributes in ours for name in attributes[::2])


def test_a_cache_is_bounded_in_bytes_but_for_one_huge_entry():
    made = []
    cache = _cache.BoundedCache(made.append, lambda megabytes, _: megabytes << 20)
    for megabytes in [100, 10, 100, 10, 11, 100, 12, 11, 100, 10]:
        cache(megabytes)
    assert made == [100, 10, 11, 12, 10]
