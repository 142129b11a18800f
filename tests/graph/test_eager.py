"""Repeated eager calls, which take a shorter way into TensorFlow than a `tf.function`."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import tensorflow as tf

import tf_blocksparse as bs
from package.processes import run
from tf_blocksparse._library import RAW_OPS
from tf_blocksparse.graph._eager import may_run_in_order, may_run_inline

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


@pytest.mark.parametrize(
    ("function", "expected"),
    [
        (lambda x: tf.nn.softmax(bs.layer_norm(x)[:, ::2]), True),
        (lambda x: tf.nn.softmax(x), False),
        (lambda x: bs.layer_norm(x @ W), False),
        (lambda x: bs.layer_norm(tf.concat([x * i for i in range(70)], 0)), False),
    ],
    ids=["ours", "none of ours", "a stock product", "many stock ops"],
)
def test_what_runs_inline(function, expected):
    concrete = tf.function(function).get_concrete_function(tf.TensorSpec([None, 96]))
    assert may_run_inline(concrete.graph) == expected


def is_inline(fast):
    return all(t.call_eagerly._flat._inline is not None for _, t in fast._traces.shortcuts.values())


def test_inline_calls_keep_their_bits_and_their_inputs():
    fast = bs.optimize(lambda x: (tf.nn.softmax(chain(x) / 3), x + chain(x), x), report=None)
    x = tf.constant(X)
    first, later = fast(x), fast(x)
    assert is_inline(fast) == (len(tf.config.list_logical_devices()) == 1)
    np.testing.assert_array_equal(first, later)
    np.testing.assert_array_equal([x, later[2]], [X, X])
    np.testing.assert_allclose(later[1], X + exact_chain(X), atol=1e-5)
    with tf.GradientTape() as tape:
        tape.watch(x)
        y = fast(x)[1]
    assert np.isfinite(tape.gradient(y, x)).all()


def test_an_inline_function_is_freed_with_its_model():
    """The weights that it captured would otherwise stay too."""
    program = """
import gc, numpy as np, tensorflow as tf, tf_blocksparse as bs
weights, x, used = np.ones((96, 20000), np.float32), np.ones((1, 96), np.float32), []
for _ in range(4):
    bs.optimize(lambda x: x @ weights, target="cpu", report=None)(x)
    gc.collect()
    used.append(tf.config.experimental.get_memory_info("CPU:0")["peak"])
assert weights.nbytes < used[-1] < used[1] + weights.nbytes, used
"""
    # Only the BFC allocator counts its bytes, and oneDNN would replace it with its own.
    result = run("-c", program, TF_ENABLE_ONEDNN_OPTS="0", TF_CPU_ALLOCATOR_USE_BFC="true")
    assert result.returncode == 0, result.stderr


def test_the_inline_ops_refuse_what_does_not_fit():
    make = RAW_OPS.tf_blocksparse_make_inline_function
    call = RAW_OPS.tf_blocksparse_call_inline
    concrete = tf.function(tf.sin).get_concrete_function(tf.TensorSpec([]))
    with tf.device("CPU"):
        function = make(concrete.function_def.SerializeToString(), [])
        assert call(function, [0.0], [tf.float32]) == [0]
        for wrong in (
            lambda: make(b"\xff", []),
            lambda: call(function, [], [tf.float32]),
            lambda: call(function, [1], [tf.float32]),
            lambda: call(function, [0.0], [tf.int32]),
            lambda: call(COUNT.handle, [0.0], [tf.float32]),
        ):
            with pytest.raises(tf.errors.InvalidArgumentError):
                wrong()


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
