"""Repeated eager calls, which take a shorter way into TensorFlow than the first."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import tensorflow as tf

import tf_blocksparse as bs
from package.processes import run
from tf_blocksparse.graph._eager import may_run_in_order

RNG = np.random.default_rng(0)
W = RNG.normal(size=(96, 96)).astype(np.float32) / 10
X = RNG.normal(size=(5, 96)).astype(np.float32)
COUNT = tf.Variable(0.0)


def chain(x):
    return tf.tanh(tf.nn.relu(x @ W) @ W)


def exact_chain(x):
    return np.tanh(np.maximum(np.float64(x) @ W, 0) @ W)


@pytest.mark.parametrize(
    ("function", "expected"),
    [
        (chain, True),
        (lambda x: chain(x)[: tf.shape(x)[0] // 2 + tf.size(x) % 2], True),
        (lambda x: tf.add_n([tf.sin(x * i) for i in range(2, 9)]), False),
        (lambda x: tf.add_n([bs.layer_norm(x, epsilon=i) for i in range(2, 9)]), True),
        (lambda x: tf.cond(x[0, 0] > 0, lambda: chain(x), lambda: x), False),
        (lambda x: chain(x) + COUNT.assign_add(1.0), False),
        (lambda x: tf.numpy_function(np.sin, [chain(x)], tf.float32), False),
    ],
    ids=[
        "layers",
        "sizes",
        "branches side by side",
        "branches of our ops",
        "a conditional",
        "a write",
        "Python",
    ],
)
def test_what_runs_in_order(function, expected):
    concrete = tf.function(function).get_concrete_function(tf.TensorSpec([None, 96]))
    assert may_run_in_order(concrete.graph) == expected


@pytest.mark.parametrize("pack", [lambda y: {"a": [y], "b": None}, lambda y: (y, y), lambda y: [y]])
def test_later_calls_give_the_same_structure(pack):
    fast = bs.optimize(lambda x: pack(chain(x)), report=None)
    first, later = fast(X), fast(X)
    tf.nest.assert_same_structure(first, later)
    np.testing.assert_allclose(tf.nest.flatten(later)[0], exact_chain(X), atol=1e-5)


def test_a_function_without_results_still_has_its_effect():
    total = tf.Variable(0.0)

    def count(x):
        total.assign_add(x[0, 0])

    fast = bs.optimize(count, report=None)
    assert [fast(np.ones((1, 1), np.float32)) for _ in range(3)] == [None] * 3
    assert total == 3


def test_more_callers_than_threads():
    fast = bs.optimize(chain, report=None)
    inputs = [X + i for i in range(64)]
    with ThreadPoolExecutor(16) as pool:
        results = list(pool.map(fast, inputs))
    np.testing.assert_allclose(results, [exact_chain(x) for x in inputs], atol=2e-4)


def test_an_error_leaves_it_usable():
    fast = bs.optimize(lambda ids: chain(tf.gather(W, ids)), target="cpu", report=None)
    good = np.int32([1, 2])
    with tf.device("CPU"):  # A GPU gives zeros for an index that is out of range.
        fast(good)
        with pytest.raises(tf.errors.InvalidArgumentError, match="500"):
            fast(np.int32([1, 500]))
        np.testing.assert_allclose(fast(good), exact_chain(W[good]), atol=1e-5)


def test_under_auto_clustering():
    program = """
import numpy as np, tensorflow as tf, tf_blocksparse as bs
w = np.eye(64, dtype=np.float32)[::-1]
fast = bs.optimize(lambda x: tf.sin(tf.cos(tf.exp(tf.sin(tf.cos(x @ w))))), report=None)
x = np.float32([np.linspace(0, 1, 64)])
for _ in range(4):
    exact = np.sin(np.cos(np.exp(np.sin(np.cos(np.float64(x[:, ::-1]))))))
    np.testing.assert_allclose(fast(x), exact, atol=1e-5)
"""
    result = run("-c", program, TF_XLA_FLAGS="--tf_xla_auto_jit=2 --tf_xla_cpu_global_jit")
    assert result.returncode == 0, result.stderr
