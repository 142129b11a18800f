"""`prepack`, and the products on packed weights and on groups of rows."""

import contextlib

import keras
import numpy as np
import pytest
import tensorflow as tf
from hypothesis import given, settings
from hypothesis import strategies as st

import tf_blocksparse as bs
from kernels import dense
from kernels.checks import DTYPES, assert_close, normal
from kernels.dense_conv import Geometry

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
    tf.saved_model.save(tf.saved_model.load(tmp_path / "model"), tmp_path / "again")
    for loaded in *(tf.saved_model.load(tmp_path / name) for name in ("model", "again")), same:
        np.testing.assert_array_equal(loaded.serve(x), saved.serve(x))
    before = other.serve(x)
    for file in path, str(tmp_path / "model/variables/variables"):
        with pytest.raises(ValueError, match="different layout"):
            tf.train.Checkpoint(other).read(file).expect_partial()
        np.testing.assert_array_equal(other.serve(x), before)


def test_a_checkpoint_of_other_taps_is_refused(tmp_path):
    row, column = (bs.prepack(tf.ones((*taps, 32, 16))) for taps in ((1, 3), (3, 1)))
    path = tf.train.Checkpoint(row).write(str(tmp_path / "checkpoint"))
    with pytest.raises(ValueError, match="different layout"):
        tf.train.Checkpoint(column).read(path)


@pytest.mark.parametrize(
    ("dtype", "quantize"), [("float32", None), ("bfloat16", None), ("float32", "int8")]
)
def test_it_is_saved_with_its_keras_layer(rng, dtype, quantize, tmp_path):
    class Holder(keras.Layer):
        def __init__(self, seed, quantize):
            super().__init__(dtype=dtype)
            layout = bs.BlockLayout.random((64, 64), 16, 0.5, seed)
            blocks = normal(rng, layout.weight_shape, dtype)
            self.packed = [bs.prepack(blocks, layout, quantize=quantize)]

        def call(self, x):
            return bs.matmul(x, self.packed[0])

    def model(seed, quantize=quantize):
        return keras.Sequential([keras.Input([64]), Holder(seed, quantize)])

    saved, same, path = model(0), model(0), tmp_path / "model.weights.h5"
    x = normal(rng, (3, 64), "float32")
    saved.save_weights(path)
    same.load_weights(path)
    np.testing.assert_array_equal(same(x), saved(x))
    with pytest.raises(ValueError, match="different layout"):
        model(1).load_weights(path)
    with pytest.raises(ValueError, match="cannot take tiles of"):
        model(0, None if quantize else "int8").load_weights(path)


CONTAINERS = {
    "attribute": lambda packed: packed,
    "tuple": lambda packed: (packed,),
    "list": lambda packed: [packed],
    "dict": lambda packed: {"packed": packed},
}


def model_holding(container, matrix):
    class Holder(keras.Layer):
        def build(self, shape):
            self.held = CONTAINERS[container](bs.prepack(matrix))

        def call(self, x):
            return bs.matmul(x, *tf.nest.flatten(self.held))

    return keras.Sequential([keras.Input([32]), Holder()])


@pytest.mark.parametrize("container", CONTAINERS)
def test_it_is_exported_with_its_keras_layer(rng, container, tmp_path):
    x, matrix = normal(rng, (2, 32, 32), "float32")
    model_holding(container, matrix).export(tmp_path, verbose=False)
    loaded = tf.saved_model.load(tmp_path)
    assert_close(loaded.serve(x).numpy(), np.float64(x) @ matrix)


@pytest.mark.parametrize("container", ["attribute", "tuple"])
def test_it_is_in_the_checkpoint_of_its_keras_layer(rng, container, tmp_path):
    x, matrix, other = normal(rng, (3, 32, 32), "float32")
    path = tf.train.Checkpoint(model_holding(container, matrix)).write(str(tmp_path / "saved"))
    model = model_holding(container, other)
    tf.train.Checkpoint(model).read(path).assert_consumed()
    assert_close(model(x).numpy(), np.float64(x) @ matrix)


def test_weights_that_stay_blocks_take_float64(rng):
    layout = bs.BlockLayout.random((64, 64), 8, 0.25)
    blocks, x = normal(rng, layout.weight_shape, "float32"), rng.normal(size=(3, 64))
    y = bs.matmul(x, bs.prepack(blocks, layout))
    np.testing.assert_allclose(y, x @ np.float64(layout.unpack(blocks)), atol=1e-12)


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


CONVOLUTIONS = {
    "1-D": (Geometry((11,), (3,), (2,), (1,), "same"), {"convolution": True}),
    "1-D as groups": (Geometry((11,), (3,), (1,), (2,), ((4, 0),)), {}),
    "2-D": (Geometry((6, 7), (3, 2), (1, 2), (2, 1), ((1, 0), (2, 2))), {}),
    "3-D": (Geometry((3, 4, 5), (2, 1, 3), (1, 2, 1), (1, 1, 1), "same"), {}),
}


def conv_options(geometry):
    return {name: getattr(geometry, name) for name in ("strides", "dilations", "padding")}


@pytest.mark.parametrize("quantize", [None, "int8"])
@pytest.mark.parametrize("name", CONVOLUTIONS)
def test_a_packed_kernel(rng, name, quantize):
    geometry, keywords = CONVOLUTIONS[name]
    kernel = normal(rng, (*geometry.taps, 24, 20), "float32")
    x, bias = normal(rng, (2, *geometry.sizes, 24), "float32"), normal(rng, 20, "float32")
    packed = bs.prepack(kernel, quantize=quantize, **keywords)
    assert packed.shape == kernel.shape
    assert_close(packed.unpack().numpy(), dense.wide(kernel), tolerance=quantize and 1e-2)
    options = conv_options(geometry) | {"bias": bias, "activation": "relu6"}
    exact = np.clip(geometry.conv(dense.wide(x), dense.wide(packed.unpack())) + bias, 0, 6)
    with calls() as ran:
        last = bs.conv(x, packed, **options)
        first = bs.conv(np.moveaxis(x, -1, 1), packed, data_format="channels_first", **options)
    assert ran == {"Conv" if "groups" in name else "PackedConv": 2}
    for y in last.numpy(), np.moveaxis(first, 1, -1):
        assert_close(y, exact, tolerance=quantize and 0.05)


@pytest.mark.parametrize(
    ("layout", "op"),
    [
        (bs.BlockLayout([[1, 0], [1, 1]], 16), "PackedConv"),
        (bs.BlockLayout(np.eye(8), 4), "Conv"),
        (bs.ChannelGroups([(range(16), range(16)), (range(16, 32), range(16, 32))]), "PackedConv"),
    ],
)
def test_packed_filters_restore_over_zeros(rng, layout, op, tmp_path):
    geometry = CONVOLUTIONS["2-D"][0]
    filters = normal(rng, (*geometry.taps, *layout.weight_shape), "float32")
    x = normal(rng, (2, *geometry.sizes, 32), "float32")
    path = tf.train.Checkpoint(w=bs.prepack(filters, layout)).write(str(tmp_path / "weights"))
    packed = bs.prepack(0 * filters, layout)
    tf.train.Checkpoint(w=packed).read(path).assert_consumed()
    with calls() as ran:
        y = bs.conv(x, packed, **conv_options(geometry))
    assert ran == {op: 1}
    assert_close(y.numpy(), geometry.conv(dense.wide(x), dense.wide(layout.unpack(filters))))


def test_the_rounding_errors_of_a_kernel_cancel(rng):
    kernel = normal(rng, (3, 3, 40, 20), "float32") * (rng.random((40, 20)) < 0.7)
    packed = bs.prepack(kernel, quantize="int8")
    errors = (packed.unpack() - kernel).numpy() / packed.scales.numpy()
    assert not errors[kernel == 0].any()
    assert abs(errors).max() < 1
    assert abs(errors.sum((0, 1))).max() < 1
    assert abs(errors.sum((0, 1, 2))).max() < 0.501


def test_packed_weights_of_the_wrong_kind_are_refused():
    x, kernel, matrix = (
        tf.ones((1, 4, 4, 8)),
        bs.prepack(tf.ones((2, 2, 8, 8))),
        bs.prepack(tf.ones((8, 8))),
    )
    for call, message in [
        (lambda: bs.matmul(x, kernel), "Give them to conv"),
        (lambda: bs.conv(x, matrix), "got a matrix of shape"),
        (lambda: bs.conv(x, kernel, kernel.layout), "take no layout"),
        (lambda: bs.conv(x[0], kernel), "of rank 4"),
        (lambda: bs.conv(tf.cast(x, tf.half), kernel), "float32, as the packed weights are"),
        (lambda: bs.conv(x, tf.ones((2, 2, 8, 8))), "layout must be"),
        (lambda: bs.conv_transpose(x, kernel, None), "no packed weights"),
        (lambda: bs.prepack(tf.ones((8, 8)), convolution=True), "one to three axes of taps"),
        (lambda: bs.prepack(tf.ones([2] * 6)), "one to three axes of taps"),
    ]:
        with pytest.raises((TypeError, ValueError), match=message):
            call()
