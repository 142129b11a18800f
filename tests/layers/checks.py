"""What the tests of every layer use."""

import contextlib

import numpy as np
import tensorflow as tf

from tf_blocksparse import _native

TOLERANCES = {"float64": 1e-12, "float32": 1e-5, "float16": 2e-3, "bfloat16": 1e-2}


def normal(*shape, seed=0):
    return np.random.default_rng(seed).normal(size=shape).astype(np.float32)


def f64(value):
    return tf.cast(tf.convert_to_tensor(value), tf.float64).numpy()


def randomize(layer):
    for seed, weight in enumerate(layer.trainable_weights):
        weight.assign(tf.cast(normal(*weight.shape, seed=seed + 100), weight.dtype))
    return layer


def assert_close(actual, expected, dtype="float32"):
    actual, expected = f64(actual), f64(expected)
    assert actual.shape == expected.shape
    assert np.linalg.norm(actual - expected) <= TOLERANCES[dtype] * np.linalg.norm(expected)


@contextlib.contextmanager
def runs_natively(*ops):
    def calls():
        return [sum(counts[op] for counts in _native.call_counts().values()) for op in ops]

    before = calls()
    yield
    assert all(new > old for new, old in zip(calls(), before, strict=True)), ops
