"""Convolution, its adjoint and its filter gradient."""

import math

import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from .backends import launches
from .checks import DTYPES, normal, parameter, present
from .dense import activate, wide
from .dense_conv import Geometry, Groups, geometries
from .layouts import Layout
from .test_matmul import check_precisions, each_dtype

SQUARE = Geometry((9, 10), (3, 3), (1, 1), (1, 1), "same")
STRIDED = Geometry((9, 8), (3, 2), (2, 3), (1, 2), [(1, 2), (0, 1)])
each_format = pytest.mark.parametrize("channels_first", [False, True], ids=["last", "first"])


def attributes_of(layout, geometry, channels_first=False):
    same = geometry.padding == "same"
    return {
        "layout": layout.encode(),
        "strides": geometry.strides,
        "dilations": geometry.dilations,
        "padding": "same" if same else "explicit",
        "pads": [] if same else [pad for pair in geometry.padding for pad in pair],
        "data_format": "channels_first" if channels_first else "channels_last",
    }


def check_conv(
    backend,
    rng,
    layout,
    geometry,
    dtype,
    batch=2,
    channels_first=False,
    bias=None,
    activation="none",
    offset=False,
):
    """Checks all three passes."""

    def arrange(images):
        return np.moveaxis(images, -1, 1) if channels_first else images

    def check(op, inputs, more, exact):
        attributes = {**attributes_of(layout, geometry, channels_first), **more}
        assert dict(check_precisions(backend, op, inputs, attributes, exact, offset))

    x = normal(rng, (batch, *geometry.sizes, layout.shape[0]), dtype)
    dy = normal(rng, (batch, *geometry.outputs(), layout.shape[1]), dtype)
    filters = (
        wide(layout.weights(rng, dtype, geometry.taps)) / math.prod(geometry.taps) ** 0.5
    ).astype(dtype)
    kernel = layout.unpack(wide(filters))
    image = np.zeros((*geometry.sizes, 0), np.int8)
    for source, z, more in [
        (x, geometry.conv(wide(x), kernel), {}),
        (dy, geometry.adjoint(wide(dy), kernel), {"image": image}),
    ]:
        offsets = parameter(rng, z.shape[-1], dtype, bias)
        z = z + wide(offsets, 0)
        check(
            "Conv",
            present(x=arrange(source), filters=filters, bias=offsets, **more),
            {"activation": activation, "keep_preactivation": activation == "gelu"},
            {"y": arrange(activate(z, activation)[0]), "preactivation": arrange(z)},
        )
    exact = {"dfilters": layout.pack(geometry.kernel_grad(wide(x), wide(dy)))}
    check("ConvFilterGrad", {"x": arrange(x), "dy": arrange(dy), "filters": filters}, {}, exact)


def overlapping_groups(rng):
    """Ragged and unordered, with channels that no group reads or writes."""
    sizes = [(5, 37), (40, 3), (1, 1), (0, 4), (17, 12)]
    lists = [(rng.permutation(44)[:m].tolist(), rng.permutation(50)[:n].tolist()) for m, n in sizes]
    return Groups(lists, (47, 55))


@settings(
    max_examples=40,
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
@given(
    geometry=geometries(),
    block=st.sampled_from([8, 16, (8, 32), 3, "groups"]),
    dtype=st.sampled_from(DTYPES),
    channels_first=st.sampled_from([False, False, True]),
    bias=st.sampled_from([None, "same", "float32"]),
    activation=st.sampled_from(["none", "relu", "gelu", "gelu_tanh", "silu"]),
)
def test_geometries(backend, geometry, block, dtype, channels_first, bias, activation):
    rng = np.random.default_rng(geometry.sizes)
    layout = overlapping_groups(rng) if block == "groups" else Layout.random(rng, (3, 2), block)
    check_conv(backend, rng, layout, geometry, dtype, 3, channels_first, bias, activation)


@each_dtype
@pytest.mark.parametrize("block", [8, 16, 32, 64, (16, 64), 24], ids=str)
def test_block_sizes(backend, rng, block, dtype):
    check_conv(backend, rng, Layout.random(rng, (3, 2), block), STRIDED, dtype, bias="float32")


@each_dtype
@pytest.mark.parametrize("block", [16, 32, 64])
def test_images_that_fill_the_machine(backend, rng, block, dtype):
    layout = Layout.of([[1, 1, 0], [0, 1, 1], [1, 0, 1]], block)
    check_conv(backend, rng, layout, SQUARE, dtype, batch=3 * backend.processors + 1)


@pytest.mark.parametrize("tile", ["tall64", "tall32", "tall16", "short32"])
def test_any_tile_and_split(backend, rng, tile):
    with backend.tuned(tile=tile, splits=3):
        check_conv(backend, rng, Layout.of([[1, 0], [1, 1]], 64), SQUARE, "float16")


@each_dtype
def test_large_channels_first_images_are_not_gathered(backend, rng, dtype):
    layout = Layout.random(rng, (5, 2), 16, 0.6)
    batch = 256 // math.prod(STRIDED.outputs()) + 1
    with launches(backend) as names:
        check_conv(backend, rng, layout, STRIDED, dtype, batch, True, "same", "gelu")
    assert backend.capability < 80 or not any("gather" in name for name in names)


@each_dtype
@each_format
@pytest.mark.parametrize("overhang", [(8, 8), (3, 5)], ids=str)
def test_overhang(backend, rng, overhang, channels_first, dtype):
    layout = Layout.random(rng, (2, 2), 16, overhang=overhang)
    check_conv(backend, rng, layout, STRIDED, dtype, 2, channels_first, "same", "relu")


@each_dtype
@each_format
def test_channel_groups(backend, rng, channels_first, dtype):
    check_conv(backend, rng, overlapping_groups(rng), SQUARE, dtype, 6, channels_first, "same")


def test_unaligned_data(backend, rng):
    check_conv(backend, rng, Layout.random(rng, (2, 2), 16), SQUARE, "float16", offset=True)


@pytest.mark.parametrize(
    "layout",
    [Layout.of([[1, 0], [0, 0]], 16), Layout.of([[0]], 8), Groups([], (3, 4))],
    ids=["empty lines", "no blocks", "no groups"],
)
def test_what_nothing_reaches_is_zero(backend, rng, layout):
    geometry = Geometry((11,), (1,), (3,), (1,), [(0, 0)])
    check_conv(backend, rng, layout, geometry, "float32")


def test_empty_batch(backend, rng):
    check_conv(backend, rng, Layout.random(rng, (2, 2), 8), STRIDED, "float32", batch=0)


def test_a_batch_past_the_grid_limit(backend, rng):
    geometry = Geometry((2,), (2,), (1,), (1,), [(0, 0)])
    check_conv(backend, rng, Layout.of([[1]], 8), geometry, "bfloat16", batch=65536)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"x": (2, 9, 10, 7)}, r"x must have 8 channels .* got shape \[2, 9, 10, 7\]"),
        ({"x": (2, 9, 8)}, "x must have rank 4"),
        ({"filters": (3, 1, 8, 8)}, "filters must have shape"),
        ({"filters": (0, 3, 1, 8, 8)}, "a filter needs taps"),
        ({"padding": "explicit", "dilations": (5, 1)}, "filter is larger than the padded image"),
        ({"image": (9, 12, 0)}, r"output_shape is impossible: .* \[9, 12\]"),
        ({"strides": (0, 1)}, "strides must be from 1"),
        ({"pads": (1, 1)}, "number of pads"),
        ({"layout": Groups([([0, 8], [1])], (8, 8)).encode()}, "from 0 to 7, got 8"),
        ({"layout": Groups([([0], [1, 2, 1])], (8, 8)).encode()}, "distinct, got 1 twice"),
        ({"layout": Groups([([0], [1])], (8, 8)).encode()[:-4]}, "cut short"),
    ],
)
def test_bad_arguments(native, change, message):
    given = {"x": (2, 9, 10, 8), "filters": (3, 3, 1, 8, 8)}
    given |= attributes_of(Layout.of([[1]], 8), SQUARE) | change
    inputs = {n: ("float32", given.pop(n)) for n in ("x", "filters", "image") if n in given}
    with pytest.raises(ValueError, match=message):
        native.Call("Conv", given, inputs)


@each_dtype
@pytest.mark.parametrize(
    ("block", "sizes"), [(3, (1,)), (32, (7, 11)), ((8, 200), (530,))], ids=str
)
def test_one_tap_on_one_channels_first_image(backend, rng, dtype, block, sizes):
    ones = (1,) * len(sizes)
    layout = Layout.random(rng, (5, 3), block, overhang=(1, 2))
    check_conv(backend, rng, layout, Geometry(sizes, ones, ones, ones, "same"), dtype, 1, True)
