"""What is particular to the norms' wrappers."""

import keras
import numpy as np
import pytest
import tensorflow as tf

import tf_blocksparse as bs
from kernels import dense
from kernels.checks import assert_quantized, normal

from .harness import MODES, assert_close, calls

X = np.arange(24, dtype=np.float32).reshape(2, 3, 4) ** 1.5


@pytest.mark.parametrize(
    ("options", "fields"),
    [
        ({"kind": "rms"}, "y rstd"),
        ({"kind": "layer"}, "y mean rstd"),
        ({"kind": "rms", "bias": np.ones(4)}, "y total rstd"),
        ({"kind": "rms", "dropout": 0.5, "seed": [1, 2]}, "y total rstd"),
        ({"kind": "rms", "dropout": 0.0, "seed": [1, 2]}, "y rstd"),
        ({"kind": "rms", "quantize": "int8"}, "y rstd quantized scale"),
        ({"kind": "rms", "quantize": "int8", "keep_unquantized": False}, "rstd quantized scale"),
    ],
)
def test_fields_that_do_not_apply_are_none(options, fields):
    result = bs.fused_norm(X, **options)
    assert [name for name, value in result._asdict().items() if value is not None] == fields.split()


@pytest.mark.parametrize(
    ("how", "dtype"), [*((how, "float32") for how in MODES), ("eager", "float64")]
)
@pytest.mark.parametrize(("quantize", "keep"), [("int8", False), ("float8_e4m3fn", True)])
def test_quantising(quantize, keep, how, dtype, rng):
    inputs = {name: normal(rng, (4, 37), dtype) for name in ("x", "residual")}
    inputs["x"][2] = -inputs["residual"][2]
    options = {"kind": "rms", "quantize": quantize, "smooth_scale": normal(rng, 37, dtype)}

    def function(**inputs):
        result = bs.fused_norm(**inputs, **options, keep_unquantized=keep)
        # TensorFlow cannot differentiate a call to a function that returns float8.
        assert result.quantized.dtype.name == quantize
        quantized = tf.stop_gradient(tf.cast(result.quantized, tf.float32))
        return {"total": result.total, "quantized": quantized, "scale": result.scale}

    seed = normal(rng, (4, 37), dtype)
    outputs, gradients = MODES[how](function, inputs, {"total": seed})
    exact = dense.norm(**inputs, **options, epsilon=1e-6)
    assert_quantized(outputs["quantized"].numpy().astype(quantize), exact["quantized"])
    assert_close(outputs["scale"], exact["scale"])
    for gradient in gradients.values():
        np.testing.assert_array_equal(gradient, seed)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("wrap", [lambda function: function, tf.function])
def test_statistics_carry_no_gradient(wrap, dtype):
    def gradients(x):
        with tf.GradientTape(persistent=True) as tape:
            tape.watch(x)
            result = bs.fused_norm(x, kind="layer", quantize="int8")
        return [tape.gradient(value, x) for value in (result.mean, result.rstd, result.scale)]

    assert wrap(gradients)(tf.constant(X, dtype)) == [None] * 3


@pytest.mark.parametrize(
    ("axis", "axes"),
    [(0, (0,)), (np.int64(-2), (1,)), ([-1, 1], (1, 2)), ((2, 0), (0, 2)), (range(3), (0, 1, 2))],
)
def test_axes(axis, axes, rng):
    gamma = normal(rng, [X.shape[i] for i in axes], "float32")
    x = X.astype(np.float64)
    unit = (x - x.mean(axes, keepdims=True)) / np.sqrt(x.var(axes, keepdims=True) + 1e-5)
    spread = np.expand_dims(gamma, tuple(set(range(3)) - set(axes)))
    assert_close(bs.layer_norm(X, gamma, axis=axis), unit * spread)
    assert_close(bs.fused_norm(X, kind="layer", axis=axis).mean, x.mean(axes))


def test_adjacent_axes_are_not_transposed():
    function = tf.function(lambda x: bs.layer_norm(x, axis=[0, 1])).get_concrete_function(X)
    assert "Transpose" not in {op.type for op in function.graph.get_operations()}


@pytest.mark.parametrize(
    "convert",
    [np.ndarray.tolist, np.float64, tf.constant, tf.Variable, keras.Variable],
    ids=["list", "numpy64", "tensor", "variable", "keras"],
)
def test_inputs_are_anything_convertible(convert, rng):
    gamma = normal(rng, 4, "float32")
    x = X if convert is np.float64 else convert(X)
    with calls() as ran:
        y = bs.rms_norm(x, convert(gamma))
    assert ran == {"Norm": 1}
    assert_close(y, dense.norm(X, gamma, kind="rms", epsilon=1e-6)["y"])


@pytest.mark.parametrize("variable", [tf.Variable, keras.Variable])
def test_variables_get_gradients(variable):
    beta = variable(np.zeros(4, np.float32))
    with tf.GradientTape() as tape:
        y = bs.layer_norm(X, None, beta)
    np.testing.assert_array_equal(tape.gradient(y, [beta])[0], [6] * 4)


def test_numpy_residual_keeps_its_dtype():
    x = X.astype(np.float16)
    assert bs.fused_norm(x, kind="rms", residual=X).total.dtype == tf.float32
    assert bs.fused_norm(x, kind="rms", residual=x).total.dtype == tf.float16


def test_dropout_follows_the_seed_alone():
    def kept(seed, dtype="float32", wrap=lambda function: function):
        run = wrap(lambda x, seed: bs.fused_norm(x, kind="rms", dropout=0.25, seed=seed).total)
        return run(tf.ones((100, 101), dtype), seed).numpy() != 0

    mask = kept([3, -4])
    assert mask.mean() == pytest.approx(0.75, abs=0.02)
    assert (mask != kept([3, 4])).mean() > 0.3
    for other in (
        kept(tf.constant([3, -4], tf.int32), "bfloat16"),
        kept(tf.Variable([3, -4], dtype=tf.int64), "float64"),
        kept(tf.constant([3, -4]), wrap=tf.function(jit_compile=True)),
    ):
        np.testing.assert_array_equal(other, mask)


@pytest.mark.parametrize("wrap", [lambda function: function, tf.function])
def test_reusing_buffers_never_changes_a_live_tensor(wrap):
    def run(x):
        live = x + 1
        first = bs.fused_norm(live, kind="layer", residual=live)
        second = bs.fused_norm(x + 2, kind="layer", residual=x + 3)
        return live, first.total, second.total, second.y

    x = tf.Variable(X)
    live, first, second, y = wrap(run)(x)
    bs.layer_norm(x)
    np.testing.assert_array_equal(x, X)
    np.testing.assert_array_equal(live, X + 1)
    np.testing.assert_array_equal(first, 2 * (X + 1))
    np.testing.assert_array_equal(second, (X + 2) + (X + 3))
    assert_close(y, dense.norm(second.numpy())["y"])


def test_dynamic_sequence_length_under_xla():
    @tf.function(jit_compile=True)
    def run(x, keep):
        return bs.layer_norm(tf.boolean_mask(x, keep, axis=1))

    assert_close(run(X, tf.constant([True, False, True])), dense.norm(X[:, ::2])["y"])


def test_dynamic_normalised_axis_under_xla_is_refused():
    """Its padding would count towards the mean."""

    @tf.function(jit_compile=True)
    def run(x):
        return bs.layer_norm(tf.boolean_mask(x, x > 2))

    with pytest.raises(tf.errors.InvalidArgumentError, match="axis 0 of x must have a size"):
        run(X.ravel())
