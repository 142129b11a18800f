"""The norms, pruning, and the names that are not offered."""

import importlib

import keras
import numpy as np
import pytest
import tensorflow as tf

import tf_blocksparse
from kernels.checks import normal
from ops.harness import MODES, assert_close
from tf_blocksparse import compat
from tf_blocksparse.compat._retired import EQUIVALENTS

from .checks import check


def standardize(x, axes):
    return (x - x.mean(axes, keepdims=True)) / np.sqrt(x.var(axes, keepdims=True) + 1e-6)


def draw(rng, **shapes):
    return {name: normal(rng, shape, "float32") for name, shape in shapes.items()}


@pytest.mark.parametrize(
    ("axis", "segments", "relu"), [(1, 1, False), (-1, 3, True), (0, 2, False)]
)
def test_layer_norm(mode, rng, axis, segments, relu):
    def definition(x, g, b):
        x = x if axis else x.T
        y = standardize(x.reshape(5, segments, -1), 2).reshape(5, 12) * g.ravel() + b.ravel()
        y = np.maximum(y, 0) if relu else y
        return y if axis else y.T

    inputs = draw(rng, x=(5, 12) if axis else (12, 5), g=(1, 12), b=(12, 1))
    check(
        mode,
        rng,
        lambda x, g, b: compat.layer_norm(x, g, b, axis, segments, relu=relu),
        definition,
        inputs,
        ["Norm", "NormGrad"],
        ["x"],
    )


def test_layer_norm_of_16_bit_data(rng):
    inputs = draw(rng, x=(5, 40), g=40, b=40)
    inputs["x"] = inputs["x"].astype("float16")
    check(MODES["eager"], rng, compat.layer_norm, lambda x, g, b: standardize(x, 1) * g + b, inputs)


def test_batch_norm(mode, rng):
    def definition(x, g, b):
        return standardize(x, (0, 2)) * g[:, None] + b[0]

    inputs = draw(rng, x=(4, 3, 3), g=3, b=(1, 3, 1))
    check(mode, rng, lambda **x: compat.batch_norm(**x)[0], definition, inputs, vary=["x"])
    _, mean, variance = compat.batch_norm(**inputs)
    assert_close(mean, inputs["x"].mean((0, 2), float))
    assert_close(variance, inputs["x"].var((0, 2), float))
    assert_close(compat.batch_norm_inference(**inputs, m=mean, v=variance), definition(**inputs))


# Their largest magnitudes are 3, 2, 1, 0 and 2.5, and their L2 norms 3, 4, 1, 0 and 2.5.
BLOCKS = np.float32([[-3, 0, 0, 0], [2, 2, 2, 2], [0, 1, 0, 0], [0] * 4, [0, 0, 0, 2.5]])
BLOCKS = BLOCKS.reshape(5, 2, 2)


def updated(way, values, update):
    """The value of a variable after `update(variable)`."""
    if way == "session":
        with tf.Graph().as_default(), tf.compat.v1.Session() as session:
            variable = tf.compat.v1.Variable(values)
            session.run(variable.initializer)
            session.run(update(variable))
            return session.run(variable)
    variable = keras.Variable(values) if way == "keras" else tf.Variable(values)
    run = lambda: update(variable)  # noqa: E731
    (tf.function(run, jit_compile=way == "xla") if way in ("function", "xla") else run)()
    return variable.numpy()


WAYS = ["eager", "keras", "function", "xla"] if tf.executing_eagerly() else []
each_way = pytest.mark.parametrize("way", [*WAYS, "session"])


def test_the_norms_of_blocks():
    assert compat.blocksparse_norm(BLOCKS).numpy().tolist() == [3, 2, 1, 0, 2.5]
    assert_close(compat.blocksparse_norm(BLOCKS, "L2"), [3, 4, 1, 0, 2.5])


@each_way
@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"sparsity": 0.5}, [1, 1, 0, 0, 1]),
        ({"sparsity": 0.8, "norm": "l2", "frequency": 3}, [0, 1, 0, 0, 0]),
        ({"threshold": 2.5}, [1, 0, 0, 0, 1]),
        ({"threshold": 2.5, "frequency": 4}, [7] * 5),
    ],
)
def test_pruning(way, options, expected):
    def update(gate):
        return compat.blocksparse_prune(BLOCKS, gate, tf.constant(6), **options)

    assert updated(way, np.full(5, 7, "float32"), update).tolist() == expected


@each_way
def test_l2_decay(way):
    def update(param):
        return compat.blocksparse_l2_decay(param, [1, 0.5, 1, 1, 0], rate=2)

    assert_close(
        updated(way, BLOCKS, update), BLOCKS * np.reshape([1 / 3, 0.5, 0, 0, 1], (5, 1, 1))
    )


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: compat.blocksparse_prune(BLOCKS, tf.Variable(tf.ones(5)), 0), "either sparsity"),
        (lambda: compat.blocksparse_prune(BLOCKS, tf.ones(5), 0, 0.5), "gate must be a variable"),
        (lambda: compat.blocksparse_prune(BLOCKS, tf.Variable([1.0]), 0, 0.5), "gate must be of"),
        (lambda: compat.blocksparse_prune(BLOCKS, tf.Variable(tf.ones(5)), 0, 50), "from 0 to 1"),
        (lambda: compat.blocksparse_norm(BLOCKS, "l1"), "norm must be one of"),
        (lambda: compat.layer_norm(tf.ones((2, 3)), tf.ones(2), tf.ones(3)), "g must be 3 values"),
        (lambda: compat.batch_norm(tf.ones(3), tf.ones(3), tf.ones(3)), "an axis 1"),
    ],
)
def test_bad_arguments(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call()


@pytest.mark.parametrize(
    ("module", "name", "equivalent"),
    [
        ("", "AdamOptimizer", "keras.optimizers.Adam"),
        ("", "lstm", "keras.layers.LSTM"),
        ("", "nccl", "all_reduce"),
        (".optimize", "Ema", "ExponentialMovingAverage"),
        (".grads", "recomputable", "tf.recompute_grad"),
        (".lstm", "grouped_lstm", "keras.layers.LSTM"),
    ],
)
def test_an_old_name_gives_its_equivalent(module, name, equivalent):
    module, message = f"tf_blocksparse.compat{module}", f"in TensorFlow 2 use .*{equivalent}"
    with pytest.raises(ImportError, match=message):
        exec(f"from {module} import {name}")
    with pytest.raises(AttributeError, match=message):
        getattr(importlib.import_module(module), name)
    assert not hasattr(importlib.import_module(module), name)


def test_the_equivalents_exist():
    roots = {"tf": tf, "keras": keras, "tf_blocksparse": tf_blocksparse}
    words = {
        word.split("(")[0].strip(",") for text in EQUIVALENTS.values() for word in text.split()
    }
    names = [word for word in words if "." in word and word.split(".")[0] in roots]
    assert len(names) > 20 and all(eval(name, roots) is not None for name in names)
    assert not any(hasattr(compat, name) for name in [*EQUIVALENTS, "never_there"])
