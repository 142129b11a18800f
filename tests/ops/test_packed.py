"""`prepack`, and the products on packed weights and on groups of rows."""

import contextlib

import numpy as np
import pytest
import tensorflow as tf
from hypothesis import given, settings
from hypothesis import strategies as st

import tf_blocksparse as bs
from kernels import dense
from kernels.checks import DTYPES, assert_close, normal

from .cases import DENSE, LAYOUT
from .harness import MODES, calls

QUANTIZED = 2e-2  # of a product whose x is quantised
each_form = pytest.mark.parametrize("quantize", [None, "int8"])


def scope(portable):
    return bs.portable() if portable else contextlib.nullcontext()


@settings(derandomize=True, deadline=None, max_examples=60)
@given(
    shape=st.tuples(st.integers(1, 100), st.integers(1, 100)),
    block=st.sampled_from([1, 3, 8, 16, 24, 32, 64, (16, 48), (4, 32)]),
    density=st.sampled_from([0, 0.1, 0.5, 1]),
    dtype=st.sampled_from(DTYPES),
    quantize=st.sampled_from([None, "int8"]),
    as_matrix=st.booleans(),
)
def test_any_layout_stands_for_its_matrix(shape, block, density, dtype, quantize, as_matrix):
    rng, layout = np.random.default_rng(shape), bs.BlockLayout.random(shape, block, density)
    blocks = normal(rng, layout.weight_shape, dtype)
    blocks[layout.pack(np.ones(shape)) == 0] = np.nan
    matrix = layout.unpack(blocks).numpy()
    weights = bs.prepack(*([matrix] if as_matrix else [blocks, layout]), quantize=quantize)
    assert weights.layout == (bs.BlockLayout.from_dense(matrix, 16) if as_matrix else layout)
    unpacked = dense.wide(weights.unpack())
    half_step = abs(dense.wide(matrix)).max(0) / 253.9 if quantize else 0
    assert (abs(unpacked - dense.wide(matrix)) <= half_step).all()
    x, bias = normal(rng, (2, 3, shape[0]), dtype), normal(rng, shape[1], dtype)
    with calls() as ran:
        y = bs.matmul(x, weights, bias=bias, activation="gelu_tanh")
    assert ran in ({"PackedMatmul": 1}, {"Matmul": 1})
    exact = dense.activate(dense.wide(x) @ unpacked + dense.wide(bias), "gelu_tanh")[0]
    assert_close(y.numpy(), exact, tolerance=quantize and QUANTIZED, floor=1)


@each_form
@pytest.mark.parametrize("portable", [False, True])
@pytest.mark.parametrize("way", ["eager", "xla", "called"])
def test_x_and_the_bias_have_gradients(way, rng, quantize, portable):
    weights = bs.prepack(LAYOUT.unpack(DENSE.weights(rng, "float32")), quantize=quantize)
    matrix = dense.wide(weights.unpack())
    inputs = {"x": normal(rng, (5, 21), "float32"), "bias": normal(rng, 59, "float32")}
    seeds = {"y": normal(rng, (5, 59), "float32")}

    def product(x, bias):
        with scope(portable):
            return {"y": bs.matmul(x, weights, bias=bias, activation="silu")}

    outputs, gradients = MODES[way](product, inputs, seeds, ["x", "y"])
    y, slope = dense.activate(inputs["x"] @ matrix + inputs["bias"], "silu")
    dz = seeds["y"] * slope
    for actual, exact in (
        (outputs["y"], y),
        (gradients["x"], dz @ matrix.T),
        (gradients["bias"], dz.sum(0)),
    ):
        assert_close(np.asarray(actual), exact, tolerance=quantize and QUANTIZED)


@pytest.mark.parametrize("portable", [False, True])
@pytest.mark.parametrize("dtype", DTYPES)
def test_a_norms_int8_is_used_as_it_is(rng, dtype, portable):
    weights = bs.prepack(normal(rng, (70, 40), "float32"), quantize="int8")
    norm = bs.fused_norm(normal(rng, (2, 3, 70), dtype), kind="rms", quantize="int8")
    with scope(portable):
        y = bs.matmul(norm, weights)
    assert y.dtype == dtype
    rows = dense.wide(norm.quantized) * dense.wide(norm.scale)[..., None]
    assert_close(y.numpy(), rows @ dense.wide(weights.unpack()))


def test_int8_is_small_and_bears_a_few_huge_channels(rng):
    matrix, x = normal(rng, (768, 256), "float32"), normal(rng, (32, 768), "float32")
    x[:, ::128] *= 50
    weights = bs.prepack(matrix, quantize="int8")
    assert weights.nbytes <= 0.26 * matrix.nbytes == 0.26 * bs.prepack(matrix).nbytes
    assert_close(bs.matmul(x, weights).numpy(), dense.wide(x) @ matrix, tolerance=QUANTIZED)


@each_form
def test_it_is_saved_with_its_module(rng, quantize, tmp_path):
    def module(seed):
        held, layout = tf.Module(), bs.BlockLayout.random((64, 64), 16, 0.5, seed)
        held.weights = bs.prepack(
            normal(rng, layout.weight_shape, "float32"), layout, quantize=quantize
        )
        held.serve = tf.function(lambda x: bs.matmul(x, held.weights), [tf.TensorSpec([None, 64])])
        return held

    saved, same, other = module(0), module(0), module(1)
    x = normal(rng, (3, 64), "float32")
    tf.saved_model.save(saved, tmp_path / "model")
    path = tf.train.Checkpoint(saved).write(str(tmp_path / "checkpoint"))
    tf.train.Checkpoint(same).read(path)
    for loaded in tf.saved_model.load(tmp_path / "model"), same:
        np.testing.assert_array_equal(loaded.serve(x), saved.serve(x))
    with pytest.raises(ValueError, match="different layout"):
        tf.train.Checkpoint(other).read(path)


@each_form
@pytest.mark.parametrize("portable", [False, True])
def test_packed_groups(rng, quantize, portable):
    weights = bs.prepack(normal(rng, (4, 37, 20), "float32"), quantize=quantize)
    x, sizes = tf.constant(normal(rng, (12, 37), "float32")), [3, 0, 7, 1]
    with tf.GradientTape() as tape, scope(portable):
        tape.watch(x)
        y = bs.grouped_matmul(x, weights, sizes)
    exact = dense.grouped_matmul(x.numpy(), weights.unpack(), sizes)["y"]
    assert_close(y.numpy(), exact, tolerance=quantize and QUANTIZED)
    dx = dense.grouped_matmul(np.ones(y.shape), weights.unpack(), sizes, transpose=True)["y"]
    assert_close(tape.gradient(y, x).numpy(), dx)


EYE, X = np.eye(16, dtype=np.float32), np.ones((4, 16), np.float32)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: bs.prepack(EYE * np.nan, quantize="int8"), "finite weights, got NaN .* output 0"),
        (lambda: bs.prepack(EYE, quantize="int4"), "quantize must be one of"),
        (lambda: bs.prepack(EYE[0]), r"\[inputs, outputs\]"),
        (lambda: bs.prepack(EYE.astype(int)), "must be float32"),
        (lambda: bs.prepack(EYE, LAYOUT), "the layout's weight_shape"),
        (lambda: tf.function(bs.prepack)(EYE), "outside tf.function"),
        (lambda: bs.matmul(X, bs.prepack(EYE), transpose=True), "no layout, gate or transpose"),
        (lambda: bs.matmul(X.astype("float16"), bs.prepack(EYE)), "float32, as the packed weights"),
        (lambda: bs.matmul(X[:, :5], bs.prepack(EYE)), "16"),
        (lambda: bs.matmul(X, bs.prepack(EYE[None])), "packed as groups"),
        (lambda: bs.matmul(bs.fused_norm(X, kind="rms"), bs.prepack(EYE, quantize="int8")), "both"),
        (lambda: bs.grouped_matmul(X, EYE, [4]), r"\[groups, inputs, outputs\]"),
        (lambda: bs.grouped_matmul(X, EYE[None], [5]), "at most the 4 rows"),
        (lambda: bs.grouped_matmul(X, EYE[None], [-1]), "is negative"),
        (lambda: bs.grouped_matmul(X, EYE[None], [2, 2]), "weights must"),
        (lambda: bs.grouped_matmul(X, EYE[None], np.float32([4])), "group_sizes must be integers"),
        (lambda: bs.portable()(bs.grouped_matmul)(X, EYE[None], [5]), "nor sum past the rows"),
    ],
)
def test_bad_arguments(call, message):
    with pytest.raises((TypeError, ValueError, tf.errors.InvalidArgumentError), match=message):
        call()
