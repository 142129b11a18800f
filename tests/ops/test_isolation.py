"""Callers on other threads, and values in other rows, leave a result alone."""

import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import tensorflow as tf

from .cases import CASES
from .harness import MODES, assert_all_close, calls, tensors, with_gradients

THREADS = 16
SPOILERS = pytest.mark.parametrize("spoiler", [np.nan, np.inf])


@pytest.mark.parametrize("how", ["eager", "xla"])
def test_sixteen_python_threads_on_every_op(how, rng):
    def everything(inputs, seeds):
        return {
            name: with_gradients(case)(inputs[name], seeds[name]) for name, case in CASES.items()
        }

    def arguments():
        made = {name: case.make(rng, batch=24) for name, case in CASES.items()}
        return [{name: tensors(pair[n]) for name, pair in made.items()} for n in range(2)]

    step = (
        tf.function(everything, autograph=False, jit_compile=True) if how == "xla" else everything
    )
    work, start = [arguments() for _ in range(THREADS)], threading.Barrier(THREADS)

    def caller(own):
        start.wait()
        return [step(*own) for _ in range(2)]

    with calls() as ran, ThreadPoolExecutor(THREADS) as pool:
        results = list(pool.map(caller, work))
    assert set(ran) == set().union(*(case.ops for case in CASES.values()))
    for own, repeats in zip(work, results, strict=True):
        alone = step(*own)
        tf.nest.map_structure(np.testing.assert_array_equal, repeats, [alone] * 2)
    for name, case in CASES.items():
        inputs, seeds = tf.nest.map_structure(np.asarray, [each[name] for each in work[0]])
        outputs, gradients = results[0][0][name]
        assert_all_close(outputs, case.exact(**inputs))
        assert_all_close(gradients, case.exact_gradients(inputs, seeds))


def changed(case, rng, dtype, name, place, spoiler):
    """Where each result of the batch differs after one input, or "y"'s gradient, is spoilt."""
    inputs, seeds = case.make(rng, dtype)
    before = MODES["eager"](case, inputs, seeds)
    (inputs | seeds)[name][place] = spoiler
    after = MODES["eager"](case, inputs, seeds)
    before, after = (outputs | gradients for outputs, gradients in (before, after))
    return {n: before[n].numpy() != after[n].numpy() for n in before if n in case.rows}


@SPOILERS
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("name", [name for name, case in CASES.items() if case.rows])
def test_a_spoilt_example_leaves_the_others_alone(name, dtype, spoiler, rng):
    case = CASES[name]
    inputs, seeds = case.make(rng)
    for spoilt in sorted(set(inputs | seeds) & set(case.rows)):
        differences = changed(case, rng, dtype, spoilt, 2, spoiler).values()
        assert {int(n) for each in differences for n in each.nonzero()[0]} == {2}, spoilt


@SPOILERS
@pytest.mark.parametrize("name", ["matmul-gelu", "layer_norm", "fused_norm", "attention"])
def test_a_spoilt_position_leaves_the_others_alone(name, spoiler, rng):
    data = "query" if name == "attention" else "x"
    differences = changed(CASES[name], rng, "float32", data, (2, 1), spoiler)
    for result in ("y", data):
        assert {tuple(place[:2]) for place in np.argwhere(differences[result])} == {(2, 1)}
