"""`prune` sees every reader of a unit, and its report does not flatter."""

import itertools

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers

import tf_blocksparse as bs
from layers.checks import assert_close, f64, normal

from .test_prune import UNSEEN, X, built, error, quiet, stack, stated


class Custom(keras.Model):
    def __init__(self, function, *widths):
        super().__init__()
        keras.utils.set_random_seed(0)
        self.function, self.parts = function, [layers.Dense(width) for width in widths]
        self(X)

    def call(self, x):
        return self.function(x, *self.parts)


def residual(x, first, second, third, last):
    hidden = first(x)
    return last(third(second(hidden) + hidden))


def gated_by_itself(x, first, second, third, last):
    hidden = first(x)
    return last(third(hidden * tf.sigmoid(second(hidden))))


def crossed(x, first, second, third, last):
    hidden = first(x)
    return last(third(hidden * second(hidden) + hidden))


def by_position(x, first, second, third, last):
    return last(third(second(tf.nn.relu(first(x)) * tf.cast(tf.range(128), tf.float32) / 99)))


@pytest.mark.parametrize("function", [residual, gated_by_itself, crossed, by_position])
def test_units_that_cannot_move_stay_in_place(function):
    model = Custom(function, 128, 128, 64, 8)
    pruned = quiet(model, X, 0.95)
    assert error(pruned, model, UNSEEN) < 0.03
    assert_close(bs.optimize(pruned, report=None)(UNSEEN), pruned(UNSEEN))


def test_a_head_that_gives_labels_is_kept_right_and_reported():
    def function(x, first, second, score, label):
        hidden = tf.nn.relu(first(x))
        return {"label": tf.argmax(label(hidden), 1), "score": score(second(hidden))}

    model, lines = Custom(function, 256, 64, 1, 10), []
    pruned = bs.prune(model, X, 0.99, report=lines.append)
    assert np.mean(pruned(UNSEEN)["label"] == model(UNSEEN)["label"]) > 0.97
    assert "label: agreement" in lines[-1] and "score: relative error" in lines[-1]


def test_a_head_that_only_another_method_calls_is_kept_right():
    model = Custom(lambda x, a, b, c, _: c(b(tf.nn.relu(a(x)))), 256, 64, 8, 10)

    def other_method(model):
        return lambda x: model.parts[3](tf.nn.relu(model.parts[0](x)))

    other_method(model)(X)
    assert error(other_method(quiet(model, X, 0.95)), other_method(model), UNSEEN) < 0.03


def true_error(pruned, model, x):
    old, new = f64(model(x)), f64(pruned(x))
    return np.linalg.norm(new - old) / np.linalg.norm(old - old.mean(0))


@pytest.mark.parametrize("repeats", [1, 8])
def test_neither_a_large_mean_nor_repeated_examples_flatter_the_report(repeats):
    model, lines = built(lambda x: stack(x) + 1000.0, 64), []
    pruned = bs.prune(model, np.repeat(normal(120, 64), repeats, 0), 0.3, report=lines.append)
    actual = true_error(pruned, model, normal(500, 64, seed=1))
    assert actual > 0.1 and stated(lines)[0, 0] == pytest.approx(actual, rel=0.2)


def test_every_kind_of_example_in_a_rotation_is_fitted():
    def in_rotation(seed):
        causes = normal(400, 8, seed=seed)
        return np.kron(np.tile(np.eye(8), (50, 1)), np.ones(8)) * np.tile(causes, 8)

    model, unseen = built(stack, 64), in_rotation(1)
    pruned = quiet(model, in_rotation(0), 0.6)
    errors = [true_error(pruned, model, unseen[kind::8]) for kind in range(8)]
    assert errors[7] < 1.2 * max(errors[:7])


def test_endless_data_is_sampled():
    model, dataset = built(stack, 64), tf.data.Dataset.from_tensor_slices(X)
    expected = quiet(model, X, 0.5).get_weights()
    for data in dataset.repeat().batch(64), ((x,) for x in itertools.cycle(np.split(X, 4))):
        np.testing.assert_equal(quiet(model, data, 0.5).get_weights(), expected)
