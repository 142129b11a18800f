"""What is particular to convolution; the rules for every op are tested on cases.py."""

import numpy as np
import pytest
import tensorflow as tf
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import tf_blocksparse as bs
from kernels import dense
from kernels.checks import normal
from kernels.dense_conv import Geometry, Groups, geometries
from kernels.layouts import Layout

from .cases import DENSE, DENSE_GROUPS, GROUPS, LAYOUT, Conv
from .harness import MODES, assert_all_close, assert_close, calls, with_gradients
from .test_errors import ERRORS, ones
from .test_modes import check


def both(exact):
    """The package's layout beside that of the tests."""
    if isinstance(exact, Groups):
        return bs.ChannelGroups(exact.lists, exact.shape), exact
    return bs.BlockLayout(exact.mask, exact.block, exact.shape), exact


@st.composite
def connections(draw):
    rng = np.random.default_rng(draw(st.integers(0, 1000)))
    if draw(st.booleans()):
        block = draw(st.sampled_from([1, 3, 8, 16, 24, 32, (16, 64)]))
        overhang = rng.integers(0, block, 2).tolist()
        return Layout.random(rng, rng.integers(1, 4, 2), block, overhang=overhang)
    shape = rng.integers(1, 50, 2).tolist()
    lists = [
        [rng.permutation(size)[: rng.integers(size + 1)].tolist() for size in shape]
        for _ in range(rng.integers(1, 5))
    ]
    return Groups(lists, tuple(shape))


@pytest.mark.parametrize(
    ("dtype", "examples"), [("float32", 150), ("float16", 30), ("bfloat16", 30), ("float64", 50)]
)
def test_geometries(dtype, examples):
    @settings(
        max_examples=examples,
        derandomize=True,
        deadline=None,
        database=None,
        suppress_health_check=list(HealthCheck),
    )
    @given(
        geometry=geometries(),
        exact=connections(),
        transpose=st.booleans(),
        bias=st.booleans(),
        data_format=st.sampled_from(["channels_last", "channels_first"]),
        activation=st.sampled_from([None, "relu", "gelu", "gelu_tanh", "silu"]),
    )
    def search(geometry, exact, **options):
        case = Conv(geometry, both(exact), **options)
        ran = check(case, MODES["eager"], np.random.default_rng(geometry.sizes), dtype, batch=3)
        assert not ran if dtype == "float64" else ran >= {"Conv", "ConvFilterGrad"}

    search()


@pytest.mark.parametrize("padding", ["SAME", "VALID"])
@pytest.mark.parametrize("rank", [1, 2, 3])
def test_equals_tensorflow(rank, padding, rng):
    sizes, taps, strides = (8, 7, 5)[:rank], (3, 2, 4)[:rank], (2, 3, 1)[:rank]
    x, kernel = normal(rng, (2, *sizes, 21), "float32"), normal(rng, (*taps, 21, 59), "float32")
    filters, options = LAYOUT.pack(kernel), {"strides": strides, "padding": padding}
    kernel = dense.wide(LAYOUT.unpack(filters).numpy())
    y = bs.conv(x, filters, LAYOUT, **options)
    assert_close(y, tf.nn.convolution(dense.wide(x), kernel, **options))
    exact = tf.nn.conv_transpose(dense.wide(y.numpy()), kernel, x.shape, **options)
    assert_close(bs.conv_transpose(y, filters, LAYOUT, sizes, **options), exact)


def test_causal_padding_reads_no_later_position(rng):
    x, filters = normal(rng, (2, 11, 21), "float32"), DENSE.weights(rng, "float32", (3,))
    exact = Geometry((11,), (3,), (2,), (3,), [(6, 0)]).conv(dense.wide(x), DENSE.unpack(filters))
    assert_close(bs.conv(x, filters, LAYOUT, strides=2, dilations=3, padding="Causal"), exact)


@pytest.mark.parametrize(
    ("taps", "options", "size"),
    [
        (3, {"padding": "same"}, 10),
        (3, {"padding": "causal"}, 10),
        (3, {}, 11),
        (1, {}, 10),
        (3, {"dilations": 2}, 13),
        (4, {"padding": [(1, 2)]}, 9),
    ],
)
def test_the_default_output_shape(taps, options, size, rng):
    x, filters = normal(rng, (2, 5, 8), "float32"), DENSE_GROUPS.weights(rng, "float32", (taps,))

    def run(x, output_shape=None):
        return bs.conv_transpose(x, filters, GROUPS, output_shape, strides=2, **options)

    for form in ([size], np.array([size]), tf.constant([size]), tf.TensorShape([size]), size):
        np.testing.assert_array_equal(run(x), run(x, form))
    np.testing.assert_array_equal(tf.function(run, [tf.TensorSpec([2, None, 8])])(x), run(x))


@pytest.mark.parametrize(
    ("dtype", "jit_compile"), [("float32", False), ("float32", True), ("float64", False)]
)
def test_image_sizes_unknown_when_tracing(dtype, jit_compile, rng):
    options = {"layout": LAYOUT, "strides": (2, 1), "dilations": (1, 2), "padding": "same"}

    def there_and_back(x, filters):
        y = bs.conv(x, filters, **options)
        result = bs.conv_transpose(y, filters, output_shape=tf.shape(x)[1:3], **options)
        assert result.shape.as_list() == x.shape.as_list()
        return {"y": result}

    images = tf.TensorSpec([None, None, None, 21], dtype)
    filters = DENSE.weights(rng, dtype, (3, 2))
    signature = [{"x": images, "filters": tf.TensorSpec(filters.shape, dtype)}, {"y": images}]
    step = tf.function(with_gradients(there_and_back), signature, False, jit_compile)
    for sizes in [(6, 5), (3, 8)]:
        geometry = Geometry(sizes, (3, 2), (2, 1), (1, 2), "same")
        x, seed = normal(rng, (2, 2, *sizes, 21), dtype)
        outputs, gradients = step({"x": x, "filters": filters}, {"y": seed})
        kernel = DENSE.unpack(dense.wide(filters))
        y, dy = geometry.conv(x, kernel), geometry.conv(seed, kernel)
        assert_close(outputs["y"], geometry.adjoint(y, kernel))
        dkernel = geometry.kernel_grad(x, dy) + geometry.kernel_grad(seed, y)
        exact = {"x": geometry.adjoint(dy, kernel), "filters": DENSE.pack(dkernel)}
        assert_all_close(gradients, exact)


def line(size, taps):
    return Geometry((size,), (taps,), (1,), (1,), [(0, 0)])


@pytest.mark.parametrize(
    ("geometry", "exact", "batch"),
    [
        pytest.param(line(3, 2), Layout.of([[1]], 8), 65536, id="batch"),
        pytest.param(line(70_000, 2), Layout.of([[1]], 4), 1, id="positions"),
        pytest.param(
            Geometry((132_000,), (66_000,), (66_000,), (1,), [(0, 0)]),
            Layout.of([[1]], 1),
            1,
            id="taps",
        ),
        pytest.param(
            Geometry((400,), (30,), (26,), (10,), [(3, 2)]), Layout.of([[1]], 4), 1, id="phases"
        ),
        pytest.param(line(3, 2), Groups([([69_999, 3], [1, 0])], (70_000, 2)), 2, id="inputs"),
        pytest.param(line(3, 2), Groups([([1, 0], [69_999, 3])], (2, 70_000)), 2, id="outputs"),
        pytest.param(line(9, 3), Layout.of([[1], [1], [1]], 16), 2, id="odd-tiles"),
        pytest.param(line(9, 3), Layout.of([[1, 1]], 128), 2, id="block-128"),
    ],
)
def test_sizes_that_other_libraries_refuse(geometry, exact, batch, rng):
    case = Conv(geometry, both(exact))
    assert check(case, MODES["eager"], rng, "float32", batch) == case.ops


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize(
    "exact", [Layout.of([[1, 0], [0, 0]], 4), Groups([(range(4), range(4))], (8, 8))]
)
def test_what_nothing_reaches_is_exactly_zero(exact, dtype):
    layout, _ = both(exact)
    x, seed = np.ones((2, 4, 8), dtype), np.ones((2, 2, 8), dtype)
    x[..., 4:] = x[:, 1::2] = seed[..., 4:] = np.nan
    outputs, gradients = MODES["eager"](
        lambda **inputs: {"y": bs.conv(layout=layout, strides=2, **inputs)},
        {"x": x, "filters": np.ones((1, *layout.weight_shape), dtype)},
        {"y": seed},
    )
    np.testing.assert_array_equal(outputs["y"], np.where(np.isnan(seed), 0, 4))
    np.testing.assert_array_equal(gradients["x"], np.where(np.isnan(x), 0, 4))
    np.testing.assert_array_equal(gradients["filters"], 4)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("exact", [Layout.of([[0]], 4), Groups([], (3, 4))])
def test_no_weights_leave_the_bias(exact, dtype, rng):
    check(Conv(line(5, 2), both(exact), bias=True), MODES["eager"], rng, dtype)


def test_16_bit_data_is_summed_in_float32():
    layout = bs.BlockLayout([[1]], 32)
    filters = tf.Variable(tf.ones((1, 1, 32, 32), "bfloat16"))
    with calls() as ran, tf.GradientTape() as tape:
        y = bs.conv(tf.ones((8, 1024, 32), "bfloat16"), filters, layout)
    assert ran == {"Conv": 1}
    np.testing.assert_array_equal(y, 32)
    np.testing.assert_array_equal(tape.gradient(y, filters), 8192)


def test_l2_normalize_gives_each_output_channel_a_filter_of_its_gain(rng):
    filters, gain = DENSE.weights(rng, "float32", (3, 2)), np.arange(59.0)
    kernel = DENSE.unpack(bs.l2_normalize(filters, LAYOUT, gain).numpy())
    written = DENSE.unpack(DENSE.inside()).any(axis=0)
    np.testing.assert_allclose(np.linalg.norm(kernel.reshape(-1, 59), axis=0), gain * written, 1e-5)


BAD = [
    ("conv", {"x": (2, 5, 5, 20)}, r"x must have 21 channels .* got shape \[2, 5, 5, 20\]"),
    ("conv", {"data_format": "channels_first"}, "x must have 21 channels .* on axis 1"),
    ("conv", {"data_format": "NHWC"}, "data_format must be one of .* got 'NHWC'"),
    ("conv", {"x": (5, 21)}, r"x must be of rank 3 to 5, .* got shape \[5, 21\]"),
    ("conv", {"x": (5, 5, 21)}, r"filters must have shape \[3, 5, 8, 16\], got \[3, 3, 5, 8, 16\]"),
    ("conv", {"filters": (3, 3, 21, 59)}, r"filters must have shape .* got \[3, 3, 21, 59\]"),
    ("conv", {"dilations": 3}, "the filter is larger than the padded image on spatial axis 0"),
    ("conv", {"strides": [1, 2, 2, 1]}, "strides must be an int, or one for each of the 2 spatial"),
    ("conv", {"strides": 0}, "strides must be from 1 to .* got 0"),
    ("conv", {"dilations": 1.5}, "dilations must be an int, got 1.5"),
    ("conv", {"padding": "causal"}, r"padding must be .* \(in 1-D\).* got 'causal'"),
    ("conv", {"padding": (1, 1)}, r"padding must be .* pair for each .* got \(1, 1\)"),
    ("conv", {"padding": [(0, 0), (-1, 0)]}, "padding must be at least 0"),
    ("conv", {"bias": ones(21)}, r"bias .*\[59\], got \[21\]"),
    ("conv", {"layout": [([0], [0])]}, "layout must be a BlockLayout or ChannelGroups, got list"),
    ("conv_transpose", {"x": (2, 5, 5, 21)}, r"x must have 59 channels \(the layout's outputs\)"),
    ("conv_transpose", {"filters": (3,)}, "filters must have shape"),
    ("conv_transpose", {"output_shape": (7, 8)}, r"output_shape is impossible: .*\[7, 8\] to"),
    ("conv_transpose", {"output_shape": (7, 2)}, "output_shape is impossible: the filter is"),
    ("conv_transpose", {"output_shape": (7, -1)}, "output_shape must be sizes of at least 0"),
    ("conv_transpose", {"output_shape": (2, 7, 7, 21)}, "output_shape must be the 2 spatial sizes"),
    ("conv_transpose", {"output_shape": (7.0, 7)}, "output_shape must be an int, got 7.0"),
]


@pytest.mark.parametrize("how", ["eager", "function", "float64"])
@pytest.mark.parametrize(("op", "change", "message"), BAD)
def test_bad_arguments(op, change, message, how):
    x = (2, 5, 5, 21 if op == "conv" else 59)
    arguments = {"x": x, "filters": (3, 3, *LAYOUT.weight_shape), "layout": LAYOUT} | change
    for name in ("x", "filters"):
        arguments[name] = tf.ones(arguments[name], "float64" if how == "float64" else "float32")

    def call():
        return getattr(bs, op)(**arguments)

    with pytest.raises(ERRORS, match=f"conv(_transpose)?: {message}"):
        (tf.function(call, autograph=False) if how == "function" else call)()


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_sizes_unknown_when_tracing_are_checked_when_running(dtype):
    filters = tf.ones((3, *GROUPS.weight_shape), dtype)
    for channels, function, message in [
        (7, lambda x: bs.conv(x, filters, GROUPS), "larger than the padded image"),
        (8, lambda x: bs.conv_transpose(x, filters, GROUPS, [9]), "output_shape is impossible"),
    ]:
        traced = tf.function(function, [tf.TensorSpec([1, None, channels], dtype)], False)
        with pytest.raises(tf.errors.InvalidArgumentError, match=message):
            traced(tf.ones((1, 2, channels), dtype))
