import numpy as np
import pytest
import tensorflow as tf

import tf_blocksparse as bs

from .cases import CASES, DENSE, LAYOUT, VARIANTS
from .harness import assert_all_close, assert_close, calls, tensors, with_gradients

ALL = CASES | VARIANTS


def stack(results):
    return {name: np.stack([result[name] for result in results]) for name in results[0]}


def vectorized(function, elements):
    return tf.vectorized_map(function, elements, fallback_to_while_loop=False)


@pytest.mark.parametrize("name", [*CASES, "norm-middle"])
def test_gradients_of_each_example(name, rng):
    case = ALL[name]
    shared, _ = case.make(rng)
    mapped = [name for name in shared if name in case.rows] or list(shared)
    drawn = [case.make(rng) for _ in range(3)]
    examples = [(shared | {n: inputs[n] for n in mapped}, seeds) for inputs, seeds in drawn]

    def one(example):
        return with_gradients(case)(tensors(shared) | example[0], example[1])

    elements = stack([{n: inputs[n] for n in mapped} for inputs, _ in drawn])
    outputs, gradients = vectorized(one, (elements, stack([seeds for _, seeds in drawn])))
    assert_all_close(outputs, stack([case.exact(**inputs) for inputs, _ in examples]))
    assert_all_close(gradients, stack([case.exact_gradients(*example) for example in examples]))


@pytest.mark.parametrize(
    ("name", "mapped", "count"),
    [
        ("matmul-gelu", "x", 1),
        ("matmul-gelu", "blocks", 3),
        ("conv", "x", 1),
        ("conv_transpose", "x", 1),
        ("conv", "filters", 3),
        ("norm-middle", "x", 1),
        ("fused_norm-output", "residual", 1),
        ("layer_norm", "gamma", 3),
        ("attention", "query", 1),
        ("attention-bias", "bias", 3),
    ],
)
def test_rows_fold_into_one_call(name, mapped, count, rng):
    case = ALL[name]
    shared, _ = case.make(rng)
    values = np.stack([case.make(rng)[0][mapped] for _ in range(3)])
    with calls() as ran:
        outputs = vectorized(lambda value: case(**shared | {mapped: value}), values)
    assert list(ran.values()) == [count]
    assert_all_close(outputs, stack([case.exact(**shared | {mapped: v}) for v in values]))


def test_jacobian(rng):
    blocks = DENSE.weights(rng, "float32")
    x = tf.ones(DENSE.shape[0])
    with tf.GradientTape() as tape:
        tape.watch(x)
        y = bs.matmul(x, blocks, LAYOUT)
    assert_close(tape.jacobian(y, x), DENSE.unpack(blocks).T.astype(np.float64))
