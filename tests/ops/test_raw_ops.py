"""A graph can reach an op without its wrapper. Whatever it passes, the op raises or is right.

Each example is a call that a public op or its gradient made, with a few things changed.
"""

import dataclasses
import functools
import math
from unittest import mock

import numpy as np
import pytest
import tensorflow as tf
from hypothesis import HealthCheck, assume, event, given, settings
from hypothesis import strategies as st

from kernels import checks
from tf_blocksparse import _native, _self_check, masks
from tf_blocksparse.ops._op import Op
from tf_blocksparse.reference._attention import attention
from tf_blocksparse.reference._norms import norm

from .cases import CASES, VARIANTS, Attention, Norm
from .harness import MODES, calls
from .test_errors import ERRORS

OPS = sorted(_native.call_counts()["cpu"])
MOST_ELEMENTS = 1 << 18  # a changed size may rightly ask for gigabytes
FLOATS = list(checks.TOLERANCES)
DTYPES = [*FLOATS, "float64", "int8", "int32", "int64", "bool", "complex64", "string"]
CHOICES = (
    "none relu gelu silu layer rms input output same explicit float32 int8 float8_e4m3fn "
    "channels_first channels_last"
)
SMALL = st.integers(-2, 9)
SIZES = st.sampled_from([0, 1, 2, 3, 17, 33, 257])
WORDS = SMALL | st.integers(0, 80) | st.sampled_from([2**24, 2**30, 2**31 - 1, -(2**31)])
INTEGERS = SMALL | st.sampled_from([2**31 - 1, 2**32, 2**63 - 1, -(2**63)])
ATTRIBUTES = {
    bool: st.booleans(),
    int: INTEGERS,
    float: st.sampled_from([0.25, 0.5, 1.0, -1.0, math.inf, math.nan]),
    str: st.sampled_from(["", "\0", *CHOICES.split()]),
    list: st.lists(INTEGERS, max_size=7),
}


@dataclasses.dataclass
class Call:
    op: Op
    inputs: dict  # of (dtype, shape)
    outputs: dict  # of dtypes
    attributes: dict


def more_cases():
    """The slots and the kinds of mask that no other case has."""
    table = masks.Blocks(np.tri(5, 35, 9), 2) & masks.Chunked(8, neighbours=1)
    mask = masks.PerHead([table, masks.Causal(), masks.Global(2) | table, masks.Window(3)])
    keys = {"key_mask": np.ones((5, 70), bool), "segment_ids": np.ones((5, 70), int)}
    return [Attention((mask, None), **keys)]


@functools.cache
def valid_calls():
    found, call = {name: [] for name in OPS}, Op.__call__

    def record(op, inputs, dtypes, attributes):
        specs = {name: (t.dtype.name, t.shape.as_list()) for name, t in inputs.items()}
        outputs = {name: dtype.name for name, dtype in dtypes.items()}
        found[op._name].append(Call(op, specs, outputs, op._signature.defaults | dict(attributes)))
        return call(op, inputs, dtypes, attributes)

    rng = np.random.default_rng(0)
    quantized = Norm("rms", "gamma", "smooth_scale", quantize="int8")
    with mock.patch.object(Op, "__call__", record):
        quantized(**quantized.inputs(rng, "float32", 5))
        self_check = _self_check._CHECKS["recurrence"]
        self_check.function(*map(tf.zeros, self_check.shapes))
        for case in [*CASES.values(), *VARIANTS.values(), *more_cases()]:
            MODES["eager"](case, *case.make(rng))
    return found


def change_an_input(draw, call):
    name = draw(st.sampled_from(list(call.inputs)))
    dtype, shape = call.inputs[name]
    at = draw(st.integers(0, len(shape)))
    other_shapes = st.builds(
        lambda sizes, removed: [*shape[:at], *sizes, *shape[at + removed :]],
        st.lists(SIZES, max_size=2),
        st.integers(0, 1),
    )
    call.inputs[name] = draw(
        st.tuples(st.sampled_from(DTYPES), st.just(shape)) | st.tuples(st.just(dtype), other_shapes)
    )


def change_inputs_alike(draw, call):
    """One size, or the data's dtype, wherever it occurs. This often leaves the call valid."""
    old = draw(st.sampled_from(sorted({n for _, s in call.inputs.values() for n in s} | {1})))
    new, data = draw(SIZES), draw(st.sampled_from(FLOATS))
    for name, (dtype, shape) in call.inputs.items():
        follows = dtype in FLOATS and name not in ("mean", "rstd", "logsumexp")
        call.inputs[name] = data if follows else dtype, [new if n == old else n for n in shape]


def add_or_remove_an_input(draw, call):
    signature = call.op._signature
    names = [name for name in signature.inputs if name in signature._optional]
    if names and not call.inputs.pop(name := draw(st.sampled_from(names)), None):
        call.inputs[name] = draw(st.sampled_from(list(call.inputs.values())))


def damaged(draw, encoded):
    words = np.frombuffer(encoded[: len(encoded) // 4 * 4], "<i4").copy()
    if len(words) and draw(st.integers(0, 4)):
        at = draw(st.sampled_from(range(len(words))))
        value = draw(WORDS | SMALL.map(lambda step: int(words[at]) + step))
        words[at] = np.int64(value).astype(np.int32)  # wraps round
        return words.tobytes()
    at = draw(st.integers(0, len(encoded)))
    return encoded[:at] + draw(st.binary(max_size=8)) + encoded[at:] * draw(st.integers(0, 1))


def change_an_attribute(draw, call):
    if not call.attributes:
        return
    name = draw(st.sampled_from(sorted(call.attributes)))
    kind = type(call.op._signature.defaults[name])
    value = call.attributes[name]
    call.attributes[name] = damaged(draw, value) if kind is bytes else draw(ATTRIBUTES[kind])


def damage_the_plan(draw, call):
    for name in {"layout", "mask"} & set(call.attributes):
        call.attributes[name] = damaged(draw, call.attributes[name])


CHANGES = [
    change_inputs_alike,
    damage_the_plan,
    change_an_input,
    change_an_attribute,
    add_or_remove_an_input,
]


@st.composite
def changed_calls(draw, name):
    valid = draw(st.sampled_from(valid_calls()[name]))
    call = Call(valid.op, dict(valid.inputs), dict(valid.outputs), dict(valid.attributes))
    for change in draw(st.lists(st.sampled_from(CHANGES), min_size=1, max_size=2)):
        change(draw, call)
    try:
        outputs = _native.Call(name, call.attributes, call.inputs).outputs
    except ValueError:
        outputs = {}
    specs = [*call.inputs.values(), *outputs.values()]
    assume(all(math.prod(max(n, 1) for n in shape) <= MOST_ELEMENTS for _, shape in specs))
    # Mostly ask for the outputs that the op would give, or few calls would reach a kernel.
    if outputs and draw(st.integers(0, 9)) < 9:
        call.outputs = {slot: dtype for slot, (dtype, _) in outputs.items()}
    return call


def random_tensor(rng, dtype, shape):
    if dtype == "string":
        return tf.fill(shape, "")
    values = rng.standard_normal(shape) if dtype in FLOATS else rng.integers(-1, 3, shape)
    return tf.constant(np.asarray(values).astype(dtype))


def widened(inputs):
    return {n: tf.cast(t, tf.float64) if t.dtype.is_floating else t for n, t in inputs.items()}


def with_saved_results(call, inputs):
    """Attention's gradient has a meaning only for the results of its own forward pass."""
    saved = ("output", "logsumexp")
    forward = {name: t for name, t in inputs.items() if name not in ("doutput", *saved)}
    options = {name: value for name, value in call.attributes.items() if name != "bias_grad"}
    results = attention(**widened(forward), **options)
    return inputs | {name: tf.cast(results[name], inputs[name].dtype) for name in saved}


def with_saved_statistics(call, inputs):
    """So has a norm's."""
    options = call.attributes | {"epsilon": 1e-5, "dropout": 0.0, "quantize": "none"}
    del options["residual"]
    results = norm(tf.cast(inputs["saved"], tf.float64), **options)
    return inputs | {n: tf.cast(results[n], tf.float32) for n in ("mean", "rstd") if n in inputs}


def run(call, inputs, how):
    dtypes = {name: tf.as_dtype(dtype) for name, dtype in call.outputs.items()}
    function = functools.partial(call.op._signature.run, dtypes=dtypes, attributes=call.attributes)
    if how == "eager":
        return function(inputs)
    specs = {name: tf.TensorSpec([None] * t.shape.rank, t.dtype) for name, t in inputs.items()}
    traced = tf.function(lambda x: function(x), [specs], autograph=False, jit_compile=how == "xla")
    return traced(inputs)


def check(call, how):
    rng = np.random.default_rng(0)
    inputs = {name: random_tensor(rng, *spec) for name, spec in call.inputs.items()}
    try:
        with calls() as ran:
            results = run(call, inputs, how)
    except ERRORS:
        return "raised"
    assert ran or not any(t.shape.num_elements() for t in results.values())
    completions = {"AttentionGrad": with_saved_results, "NormGrad": with_saved_statistics}
    if complete := completions.get(call.op._name):
        inputs = complete(call, inputs)
        results = run(call, inputs, "eager")
    exact = call.op._reference(**widened(inputs), **call.attributes)
    tolerance = max(checks.TOLERANCES.get(t.dtype.name, 0) for t in inputs.values())
    for name, result in results.items():
        actual, expected = tf.cast(result, tf.float64).numpy(), exact[name].numpy()
        if name == "logsumexp":  # kept as two terms
            actual, expected = actual.sum(-1), expected.sum(-1)
        if name == "quantized":  # which a rounding error can move by one step
            np.testing.assert_allclose(actual, expected, rtol=1 / 8, atol=1)
        elif call.attributes.get("kind") == "image_mean" and 0 in inputs["x"].shape:
            np.testing.assert_array_equal(actual, expected)  # The mean of no positions is NaN.
        else:
            checks.assert_close(actual, expected, name, tolerance, floor=1.0)
    return "right"


@pytest.mark.parametrize("examples", [60, pytest.param(1500, marks=pytest.mark.slow)])
@pytest.mark.parametrize("name", OPS)
def test_a_changed_call_raises_or_is_right(name, examples):
    assert valid_calls()[name], "every op needs an entry in cases.py"
    outcomes = set()

    @settings(
        max_examples=examples,
        derandomize=True,
        database=None,
        deadline=None,
        suppress_health_check=list(HealthCheck),
    )
    @given(changed_calls(name), st.sampled_from([*["eager"] * 12, "graph", "graph", "xla"]))
    def each(call, how):
        outcomes.add(outcome := check(call, how))
        event(outcome)

    each()
    assert outcomes == {"raised", "right"}
