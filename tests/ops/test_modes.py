"""Every op's results and gradients, in every dtype and way of running."""

import numpy as np
import pytest
import tensorflow as tf

from kernels import checks

from .cases import CASES, VARIANTS
from .harness import (
    MODES,
    TOLERANCES,
    assert_all_close,
    assert_close,
    calls,
    tensors,
    traced,
    with_gradients,
)

ALL = CASES | VARIANTS


def check(case, mode, rng, dtype, batch=5):
    inputs, seeds = case.make(rng, dtype, batch)
    with calls() as ran:
        outputs, gradients = mode(case, inputs, seeds, case.rows)
    exact = case.exact(**inputs)
    for name, output in outputs.items():
        assert output.dtype == (seeds[name].dtype if name in seeds else tf.float32), name
        tolerance = max(TOLERANCES[dtype], TOLERANCES[output.dtype.name])
        assert_close(output, exact[name], name, tolerance)
    assert {n: g.dtype for n, g in gradients.items()} == {n: a.dtype for n, a in inputs.items()}
    exact = case.exact_gradients(inputs, seeds)
    for name, gradient in gradients.items():
        # Where no query sees two keys, the terms of these cancel to zero, and are of unit size.
        cancels = name in ("query", "key", "bias") and "query" in exact and not exact[name].any()
        checks.assert_close(np.asarray(gradient), exact[name], name, TOLERANCES[dtype], cancels)
    return set(ran)


@pytest.mark.parametrize("name", CASES)
def test_modes(name, mode, rng):
    assert check(CASES[name], mode, rng, "float32") == CASES[name].ops


@pytest.mark.parametrize("dtype", TOLERANCES)
@pytest.mark.parametrize("name", ALL)
def test_dtypes(name, dtype, rng):
    ran = check(ALL[name], MODES["eager"], rng, dtype)
    assert ran == (set() if dtype == "float64" else ALL[name].ops)


@pytest.mark.parametrize("dtype", ["bfloat16", "float16", "float64"])
@pytest.mark.parametrize(
    "name", ["matmul-gelu", "conv", "l2_normalize", "fused_norm", "norm-apart", "attention-bias"]
)
def test_dtypes_under_xla(name, dtype, rng):
    ran = check(ALL[name], MODES["xla"], rng, dtype)
    assert ran == (set() if dtype == "float64" else ALL[name].ops)


@pytest.mark.parametrize(
    ("how", "dtype"), [("eager", "float32"), ("xla", "float32"), ("eager", "float64")]
)
@pytest.mark.parametrize("name", [name for name, case in CASES.items() if case.rows])
def test_empty_batch(name, how, dtype, rng):
    check(CASES[name], MODES[how], rng, dtype, batch=0)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("name", ALL)
def test_static_shapes(name, dtype, rng):
    case = ALL[name]
    inputs, _ = case.make(rng, dtype)
    function = traced(lambda inputs: case(**inputs), inputs, vary=case.rows)
    exact = case.exact(**inputs)
    for output, value in function.get_concrete_function().structured_outputs.items():
        expected = list(exact[output].shape)
        if case.rows and output != "blocks":
            expected[0] = None
        assert value.shape.as_list() == expected, output


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("name", CASES)
def test_unknown_rank(name, dtype, rng):
    case = CASES[name]
    inputs, seeds = case.make(rng, dtype)
    signature = tf.nest.map_structure(lambda a: tf.TensorSpec(None, a.dtype), [inputs, seeds])
    _, gradients = tf.function(with_gradients(case), signature, autograph=False)(inputs, seeds)
    assert_all_close(gradients, case.exact_gradients(inputs, seeds))


@pytest.mark.parametrize("name", CASES)
def test_every_mode_gives_the_same_bits(name, rng):
    inputs, seeds = CASES[name].make(rng)
    runs = [MODES[how](CASES[name], inputs, seeds) for how in ("eager", "eager", "function")]
    for run in runs[1:]:
        tf.nest.map_structure(np.testing.assert_array_equal, run, runs[0])


@pytest.mark.parametrize("name", ["matmul-gelu", "fused_norm-output"])
def test_inside_a_loop_and_a_branch(name, rng):
    case = CASES[name]
    inputs, seeds = case.make(rng)

    def looped(**inputs):
        def body(i, _):
            outputs = tf.cond(i >= 0, lambda: run(inputs), lambda: zeros)
            return i + 1, outputs

        return tf.while_loop(lambda i, _: i < 2, body, (0, zeros))[1]

    def run(inputs):
        return {name: value for name, value in case(**inputs).items() if name in seeds}

    zeros = tf.nest.map_structure(tf.zeros_like, tensors(seeds))
    _, gradients = MODES["function"](looped, inputs, seeds)
    assert_all_close(gradients, case.exact_gradients(inputs, seeds))


@pytest.mark.parametrize("name", [name for name, case in CASES.items() if case.rows])
def test_dynamic_sizes_under_xla(name, rng):
    """After tf.boolean_mask the batch has a bound, and the rows past its size hold anything."""
    case = CASES[name]
    inputs, seeds = case.make(rng, batch=6)
    keep = np.array([0, 1, 0, 1, 1, 0], bool)

    def select(arrays, take):
        return {name: take(a) if name in case.rows else a for name, a in arrays.items()}

    def spoil(array):
        return np.where(keep, array.T, np.nan).T.astype(array.dtype)

    @tf.function(jit_compile=True, autograph=False)
    def step(arguments, keep):
        masked = [select(each, lambda a: tf.boolean_mask(a, keep)) for each in arguments]
        outputs, gradients = with_gradients(case)(*masked)
        # x and residual may share a gradient, and TensorFlow itself aborts if a compiled function
        # returns one tensor of dynamic size twice.
        return outputs, {name: gradient * signs[name] for name, gradient in gradients.items()}

    signs = {name: -1 if name == "residual" else 1 for name in inputs}
    outputs, gradients = step([tensors(select(each, spoil)) for each in (inputs, seeds)], keep)
    gradients = {name: gradient * signs[name] for name, gradient in gradients.items()}
    inputs, seeds = (select(each, lambda a: a[keep]) for each in (inputs, seeds))
    assert_all_close(outputs, case.exact(**inputs))
    assert_all_close(gradients, case.exact_gradients(inputs, seeds))
