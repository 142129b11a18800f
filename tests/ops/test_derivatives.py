"""Second and forward derivatives, against differences of the NumPy results."""

import numpy as np
import pytest
import tensorflow as tf
from tensorflow.python.framework import op_callbacks

import tf_blocksparse as bs
from kernels.checks import normal
from kernels.dense import wide

from .cases import CASES, LAYOUT, VARIANTS
from .harness import MODES, assert_all_close, assert_close, calls, tensors, traced, with_gradients

ALL = CASES | VARIANTS
STEP = 1e-6


def directions(rng, arrays):
    return {name: normal(rng, array.shape, array.dtype) for name, array in arrays.items()}


def slope(function, point, direction):
    """The derivative of each of a function's results along a direction."""
    ahead, behind = (
        function({name: wide(point[name]) + step * wide(direction[name]) for name in point})
        for step in (STEP, -STEP)
    )
    return {name: (ahead[name] - behind[name]) / (2 * STEP) for name in ahead}


@pytest.mark.parametrize(
    ("name", "how"),
    [(name, "eager") for name in ALL]
    + [(name, "function") for name in ("matmul-gelu", "l2_normalize", "fused_norm-output")]
    + [("fused_norm", "xla"), ("layer_norm", "called"), ("conv", "function")]
    + [("attention", "xla"), ("attention-bias", "called")],
)
def test_nested_tapes(name, how, rng):
    case = ALL[name]
    inputs, seeds = case.make(rng)
    direction = directions(rng, inputs)

    def first_gradients(**both):
        own = {name: both[name] for name in inputs}
        return with_gradients(case)(own, {name: both[f"seed_{name}"] for name in seeds})[1]

    both = inputs | {f"seed_{name}": seed for name, seed in seeds.items()}
    _, second = MODES[how](first_gradients, both, direction)

    # The Hessian is symmetric, and the gradients are linear in the seeds.
    exact = slope(lambda point: case.exact_gradients(point, seeds), inputs, direction)
    forward = slope(lambda point: case.exact(**point), inputs, direction)
    exact |= {f"seed_{name}": forward[name] for name in seeds}
    for key, value in second.items():
        if value is None or not np.any(value):
            assert abs(exact[key]).max() < 1e-7, key
        else:
            assert_close(value, exact[key], key)


@pytest.mark.parametrize("traced_part", [None, "all", "op"])
@pytest.mark.parametrize(
    "name", ["matmul-gelu", "sampled_matmul", "conv", "l2_normalize", "fused_norm", "attention"]
)
def test_forward_mode(name, traced_part, rng):
    case = CASES[name]
    inputs, seeds = case.make(rng)
    direction = directions(rng, inputs)

    op = tf.function(case.__call__, autograph=False) if traced_part == "op" else case

    def tangents(inputs, direction):
        with tf.autodiff.ForwardAccumulator(inputs, direction) as accumulator:
            outputs = op(**inputs)
        return {name: accumulator.jvp(outputs[name]) for name in seeds}

    run = traced(tangents, inputs, direction) if traced_part == "all" else tangents
    exact = slope(lambda point: case.exact(**point), inputs, direction)
    assert_all_close(run(tensors(inputs), tensors(direction)), exact)


@pytest.mark.parametrize("name", ["matmul-gelu", "layer_norm"])
def test_forward_over_reverse(name, rng):
    case = CASES[name]
    inputs, seeds = case.make(rng)
    direction, primals = directions(rng, inputs), tensors(inputs)
    with tf.autodiff.ForwardAccumulator(primals, tensors(direction)) as accumulator:
        _, gradients = with_gradients(case)(primals, tensors(seeds))
    exact = slope(lambda point: case.exact_gradients(point, seeds), inputs, direction)
    assert_all_close(accumulator.jvp(gradients, tf.UnconnectedGradients.ZERO), exact)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_forward_over_reverse_of_groups_in_a_function(dtype, rng):
    x, direction, weights = (normal(rng, s, dtype) for s in [(4, 6), (4, 6), (2, 6, 7)])

    @tf.function(autograph=False)
    def curvature(x):
        with tf.autodiff.ForwardAccumulator(x, tf.constant(direction)) as accumulator:
            with tf.GradientTape() as tape:
                tape.watch(x)
                loss = tf.reduce_sum(bs.grouped_matmul(x, weights, [1, 3]) ** 2) / 2
            gradient = tape.gradient(loss, x)
        return accumulator.jvp(gradient)

    own = wide(weights)[[0, 1, 1, 1]]
    exact = np.einsum("ri,rio,rjo->rj", wide(direction), own, own)
    np.testing.assert_allclose(curvature(x), exact, atol=1e-4)


@pytest.mark.parametrize(("how", "products"), [("eager", 2), ("function", 2), ("called", 3)])
def test_preactivation_is_recomputed_only_if_no_tape_saw_the_op(how, products, rng):
    case = CASES["matmul-gelu"]
    inputs, seeds = case.make(rng)
    if how == "called":
        function = traced(lambda inputs: case(**inputs), inputs).get_concrete_function()
        how, case = "eager", lambda **inputs: function(inputs)
    with calls() as ran:
        MODES[how](case, inputs, seeds)
    assert ran == {"Matmul": products, "SampledMatmul": 1, "EpilogueGrad": 1}


@pytest.mark.parametrize("compiled", [False, True])
def test_unwatched_inputs_cost_no_product(compiled, rng):
    inputs, _ = CASES["matmul"].make(rng)

    def step(inputs):
        with tf.GradientTape() as tape:
            tape.watch(inputs["blocks"])
            y = bs.matmul(layout=LAYOUT, **inputs)
        return y, tape.gradient(y, inputs["blocks"])

    with calls() as ran:
        (traced(step, inputs) if compiled else step)(tensors(inputs))
    assert ran == {"Matmul": 1, "SampledMatmul": 1}


@pytest.mark.parametrize("vary", [(), ("x", "residual", "y")])
@pytest.mark.parametrize("use_tape", [False, True])
def test_unused_outputs_feed_no_zeros_to_the_gradient(use_tape, vary, rng):
    case = CASES["fused_norm"]
    inputs, seeds = case.make(rng, batch=50)

    def step(inputs, seeds):
        if use_tape:
            return with_gradients(case)(inputs, seeds)[1]
        return tf.gradients(case(**inputs)["y"], inputs["x"], seeds["y"])

    graph = traced(step, inputs, {"y": seeds["y"]}, vary=vary).get_concrete_function().graph
    (gradient,) = (op for op in graph.get_operations() if op.type == "TfBlocksparseNormGrad")
    assert gradient.get_attr("Tdtotal") == []


def test_an_eager_gradient_runs_one_op(rng):
    case = CASES["fused_norm"]
    inputs, seeds = map(tensors, case.make(rng))
    with tf.GradientTape() as tape:
        tape.watch(inputs)
        y = case(**inputs)["y"]
    ran = []

    def note(op_type, *_, **__):
        ran.append(tf.compat.as_str(op_type))

    op_callbacks.add_op_callback(note)
    try:
        tape.gradient(y, inputs, seeds["y"])
    finally:
        op_callbacks.remove_op_callback(note)
    assert ran == ["TfBlocksparseNormGradEager"]


def test_watched_zeros_are_not_taken_for_an_unused_output(rng):
    """The transposition trick gives zeros as the seed, and differentiates with respect to them."""
    x, residual, direction = (tf.constant(normal(rng, (3, 8), "float32")) for _ in range(3))

    @tf.function(autograph=False)
    def tangent_of_total(x):
        with tf.GradientTape() as outer:
            seed = tf.zeros_like(x)
            outer.watch(seed)
            with tf.GradientTape() as inner:
                inner.watch(x)
                total = bs.fused_norm(x, kind="rms", residual=residual).total
            dx = inner.gradient(total, x, seed)
        return outer.gradient(dx, seed, direction)

    np.testing.assert_array_equal(tangent_of_total(x), direction)


def test_a_gathered_result_has_a_gradient(mode, rng):
    """tf.gather hands back IndexedSlices."""
    case = CASES["layer_norm"]
    inputs, seeds = case.make(rng)
    seeds["y"][[0, 2, 4]] = 0
    _, gradients = mode(
        lambda **inputs: {"y": tf.gather(case(**inputs)["y"], [1, 3])},
        inputs,
        {"y": seeds["y"][[1, 3]]},
    )
    assert_all_close(gradients, case.exact_gradients(inputs, seeds))
