import copy
import json
import pickle

import numpy as np
import pytest
import tensorflow as tf

import tf_blocksparse as bs
from kernels.dense_conv import Groups

LISTS = [([2, 0], [1]), ([0], [3, 1]), ([], [0])]
GROUPS = bs.ChannelGroups(LISTS)


def test_unpack_adds_where_groups_overlap():
    assert (GROUPS.shape, GROUPS.weight_shape) == ((3, 4), (4,))
    dense = [[0, 2 + 8, 0, 4], [0, 0, 0, 0], [0, 1, 0, 0]]
    np.testing.assert_array_equal(GROUPS.unpack([1.0, 2, 4, 8]), dense)


def test_unpack_keeps_leading_axes_and_has_a_dense_gradient():
    rng, exact = np.random.default_rng(0), Groups(LISTS, (3, 4))
    weights, seed = tf.Variable(rng.normal(size=(2, 5, 4))), rng.normal(size=(2, 5, 3, 4))
    unpack = tf.function(GROUPS.unpack, [tf.TensorSpec([None, 5, 4], tf.float64)])
    assert unpack.get_concrete_function().output_shapes.as_list() == [None, 5, 3, 4]
    with tf.GradientTape() as tape:
        dense = unpack(weights)
    np.testing.assert_allclose(dense, exact.unpack(weights.numpy()))
    np.testing.assert_array_equal(
        tape.gradient(dense, weights, tf.constant(seed)), exact.pack(seed)
    )


@pytest.mark.parametrize(
    "groups",
    [
        [(range(2), range(2, 4))],
        np.array([[[0, 1], [2, 3]]], np.uint8),
        zip([tf.constant([0, 1])], [(2, 3)], strict=True),
    ],
    ids=["ranges", "array", "iterator"],
)
def test_ids_in_any_container(groups):
    assert bs.ChannelGroups(groups) == bs.ChannelGroups([([0, 1], [2, 3])], (2, 4))


def test_is_a_value():
    config = json.loads(json.dumps(GROUPS.get_config()))
    copies = [GROUPS.from_config(config), pickle.loads(pickle.dumps(GROUPS)), copy.deepcopy(GROUPS)]
    assert {GROUPS, *copies} == {GROUPS}
    assert GROUPS not in (bs.ChannelGroups(LISTS[::-1]), bs.ChannelGroups(LISTS, (3, 5)), LISTS)
    assert repr(GROUPS) == "ChannelGroups(shape=(3, 4), groups=3, weight_shape=(4,))"
    with pytest.raises(AttributeError, match="immutable"):
        GROUPS.shape = (1, 1)


def test_keeps_its_own_ids():
    ids = np.arange(2, dtype=np.int32)
    groups = bs.ChannelGroups([(ids, ids)])
    ids[:] = 7
    assert groups.get_config()["groups"] == [[[0, 1], [0, 1]]]


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ((3,), TypeError, "list of pairs, got int"),
        (([([0], [1], [2])],), ValueError, "group 0 must be a pair"),
        ((([0, 1], [2, 3]),), ValueError, "input ids of group 0 must be a list of integers, got 0"),
        (([([0.5], [1])],), TypeError, "must be integers, got float64"),
        (([([True], [1])],), TypeError, "must be integers, got bool"),
        (([([0], [1]), ([-1], [1])],), ValueError, "input ids of group 1 must be from 0 .* got -1"),
        (([([0], [4])], (2, 4)), ValueError, "output ids of group 0 must be from 0 to 3, got 4"),
        (([([0], [1, 2, 1])],), ValueError, "must be distinct, got 1 more than once"),
        (([], 4), ValueError, "shape must be a pair of integers, got 4"),
        (([(range(10_000), range(10_000))],), ValueError, "number of weights .* got 100000000"),
    ],
)
def test_bad_arguments(arguments, error, message):
    with pytest.raises(error, match=f"ChannelGroups: .*{message}"):
        bs.ChannelGroups(*arguments)


def test_bad_weights_and_configs():
    with pytest.raises(ValueError, match=r"weights must have shape \[..., 4\], got \[5\]"):
        GROUPS.unpack(np.ones(5))
    with pytest.raises(ValueError, match="format version 2"):
        bs.ChannelGroups.from_config({**GROUPS.get_config(), "version": 2})
