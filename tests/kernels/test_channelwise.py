"""Depthwise convolution, with and without an expansion, pooling and concatenation."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from . import dense
from .checks import DTYPES, assert_close, case_id, normal, pairwise, parameter, present
from .dense_conv import Geometry, geometries
from .test_windows import ACTIVATIONS, GEOMETRIES, activated, attributes_of, packed_kernel, seeded

pytestmark = pytest.mark.packed


def check_depthwise(backend, rng, geometry, channels, dtype, activation="none", bias=None):
    x = normal(rng, (2, *geometry.sizes, channels), dtype)
    filters = normal(rng, (*geometry.taps, channels), dtype)
    inputs = present(x=x, filters=filters, bias=parameter(rng, (channels,), dtype, bias))
    z = geometry.conv(dense.wide(x), dense.wide(filters)[..., None] * np.eye(channels))
    z = z + dense.wide(inputs.get("bias", np.zeros(())))
    exact = activated(rng, z, activation, inputs)
    y = backend.run("DepthwiseConv", inputs, attributes_of(geometry, activation=activation))["y"]
    assert_close(y, exact)


@pytest.mark.parametrize(
    "case",
    pairwise(
        geometry=list(GEOMETRIES),
        channels=[3, 24, 32, 77],
        dtype=DTYPES,
        activation=ACTIVATIONS,
        bias=[None, "same", "float32"],
    ),
    ids=case_id,
)
def test_depthwise_options(backend, rng, case):
    check_depthwise(backend, rng, **case | {"geometry": GEOMETRIES[case["geometry"]]})


@pytest.mark.parametrize(("sizes", "channels"), [((8, 8), 3), ((5, 7), 1), ((21,), 15)])
@pytest.mark.parametrize(("bias", "activation"), [(None, "relu"), ("same", "prelu")])
def test_scales_of_few_channels(backend, rng, sizes, channels, bias, activation):
    """The CPU joins 16 positions, and takes those that are left one by one."""
    geometry = Geometry(sizes, *[(1,) * len(sizes)] * 3, "same")
    check_depthwise(backend, rng, geometry, channels, "float32", activation, bias)


@pytest.mark.parametrize("width", [1, 7, 8, 30])
@pytest.mark.parametrize("stride", [1, 2])
@pytest.mark.parametrize("taps", [3, 5, 7])
def test_depthwise_with_the_usual_filters(backend, rng, taps, stride, width):
    """They have a kernel that goes along the lines."""
    for padding, activation in ("same", "relu6"), (((1, 2), (40, 9)), "silu"):
        geometry = Geometry((4, width), (3, taps), (stride, stride), (2, 1), padding)
        check_depthwise(backend, rng, geometry, 19, "float32", activation, "same")


SLIDING = pairwise(
    sizes=[(1, 1), (2, 7), (5, 6), (9, 20)],
    stride=[1, 2],
    padding=["same", ((0, 3), (2, 0)), ((5, 1), (4, 6))],
    channels=[16, 23, 64],
    activation=["none", "relu6", "silu", "prelu"],
)


def geometry_3x3(case):
    return Geometry(case["sizes"], (3, 3), (case["stride"],) * 2, (1, 1), case["padding"])


@pytest.mark.parametrize("case", SLIDING, ids=case_id)
def test_depthwise_3x3(backend, rng, case):
    """AVX-512 slides along two lines at once."""
    geometry, activation = geometry_3x3(case), case["activation"]
    check_depthwise(backend, rng, geometry, case["channels"], "float32", activation, "same")


def test_depthwise_3x3_keeps_a_nan_within_its_windows(backend, rng):
    geometry = Geometry((6, 7), (3, 3), (1, 1), (1, 1), "same")
    inputs = {"x": normal(rng, (2, 6, 7, 16), "float32"), "filters": np.ones((3, 3, 16), "f")}
    inputs["x"][0, -1, -1] = np.nan
    y = backend.run("DepthwiseConv", inputs, attributes_of(geometry))["y"]
    assert np.isnan(y[0, -2:, -2:]).all()
    assert np.isnan(y).sum() == 4 * 16


@seeded
@given(geometries(), st.integers(1, 40), st.integers(0, 2**31))
def test_depthwise_on_any_geometry(backend, geometry, channels, seed):
    check_depthwise(
        backend, np.random.default_rng(seed), geometry, channels, "float32", bias="same"
    )


def check_expanded(backend, rng, geometry, inputs, channels, dtype="float32", **options):
    pointwise = Geometry(geometry.sizes, *[(1,) * len(geometry.taps)] * 3, "same")
    density, activations = options.get("density", 1.0), options.get("activations", ["none"] * 2)
    given, own, kernel = packed_kernel(rng, pointwise, inputs, channels, dtype, False, density)
    given |= present(
        x=normal(rng, (options.get("batch", 2), *geometry.sizes, inputs), dtype),
        filters=normal(rng, (*geometry.taps, channels), dtype),
        expansion_bias=parameter(rng, (channels,), dtype, options.get("bias", "same")),
        bias=parameter(rng, (channels,), dtype, options.get("bias", "same")),
    )
    wide = {"expansion_bias": 0, "bias": 0} | {name: dense.wide(x) for name, x in given.items()}
    z = pointwise.conv(wide["x"], kernel) + wide["expansion_bias"]
    z = activated(rng, z, activations[0], given, "expansion_slopes")
    z = geometry.conv(z, wide["filters"][..., None] * np.eye(channels)) + wide["bias"]
    attributes = attributes_of(geometry, layout=own["layout"])
    attributes["expansion_activation"], attributes["activation"] = activations
    exact = activated(rng, z, activations[1], given)
    assert_close(backend.run("ExpandedDepthwiseConv", given, attributes)["y"], exact)


@pytest.mark.parametrize(
    "case",
    pairwise(
        geometry=["3x3", "stem", "3-D"],
        inputs=[5, 32],
        channels=[24, 77, 144],
        dtype=DTYPES,
        density=[1.0, 0.5],
        activations=[("relu6", "none"), ("silu", "hard_swish"), ("prelu", "leaky_relu")],
        bias=[None, "float32"],
    ),
    ids=case_id,
)
def test_expanded_options(backend, rng, case):
    check_expanded(backend, rng, **case | {"geometry": GEOMETRIES[case["geometry"]]})


@pytest.mark.parametrize("case", SLIDING, ids=case_id)
def test_expanded_3x3(backend, rng, case):
    """With few inputs, AVX-512 has a kernel for the expansion too."""
    inputs, activations = case["channels"], [case["activation"]] * 2
    check_expanded(backend, rng, geometry_3x3(case), inputs, 3 * inputs, activations=activations)


@pytest.mark.parametrize("sizes", [(4, 0), (0, 4), (0, 0)], ids=str)
@pytest.mark.parametrize("taps", [3, 5])
def test_expanded_on_padding_alone(backend, rng, sizes, taps):
    geometry = Geometry(sizes, (taps, taps), (1, 1), (1, 1), ((3, 3), (3, 3)))
    check_expanded(backend, rng, geometry, 8, 32, activations=["relu6", "none"])


@pytest.mark.parametrize(("stride", "dilation"), [(1, 1), (2, 1), (3, 2)])
def test_expanded_in_several_bands(backend, rng, stride, dilation):
    """The padding is so tall that some bands read no line at all."""
    geometry = Geometry((30, 90), (3, 3), (stride, 2), (dilation, 1), ((25, 19), (0, 1)))
    check_expanded(backend, rng, geometry, 8, 70, batch=1, activations=["relu6", "silu"])


@seeded
@given(geometries(), st.integers(1, 40), st.integers(0, 2**31))
def test_expanded_on_any_geometry(backend, geometry, channels, seed):
    check_expanded(backend, np.random.default_rng(seed), geometry, 7, channels)


def pooled(geometry, x, kind):
    """Explicit padding is zeros, and that of "same" does not count."""
    fill = np.nan if geometry.padding == "same" else 0
    padded = np.pad(dense.wide(x), [(0, 0), *geometry.pads(), (0, 0)], constant_values=fill)
    taps = [padded[window] for _, window in geometry._windows()]
    return (np.nanmax if kind == "max" else np.nanmean)(taps, 0)


@pytest.mark.parametrize(
    "case",
    pairwise(
        geometry=["3x3", "stem", "strided 1x1", "padded 1x1"],
        channels=[3, 32, 77],
        dtype=DTYPES,
        kind=["max", "mean"],
    ),
    ids=case_id,
)
def test_pooling(backend, rng, case):
    geometry, kind = GEOMETRIES[case["geometry"]], case["kind"]
    x = normal(rng, (2, *geometry.sizes, case["channels"]), case["dtype"], -1)
    attributes = attributes_of(geometry, kind=kind, taps=list(geometry.taps))
    assert_close(backend.run("Pool", {"x": x}, attributes)["y"], pooled(geometry, x, kind))


def test_max_pooling_passes_nan_and_infinities(backend):
    x = np.float32([[[1], [np.nan], [np.nan], [2], [-np.inf], [-np.inf], [np.inf]]])
    attributes = attributes_of(Geometry((7,), (2,), (2,), (1,), "same"), taps=[2])
    y = backend.run("Pool", {"x": x}, attributes)["y"]
    np.testing.assert_array_equal(y.ravel(), [np.nan, np.nan, -np.inf, np.inf])


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("shape", [(2, 19, 31, 70), (3, 5, 3), (1, 2, 3, 2, 32)])
def test_image_mean(backend, rng, shape, dtype):
    x, ones = normal(rng, shape, dtype, 3), [1] * (len(shape) - 2)
    attributes = {"kind": "image_mean", "taps": ones, "strides": ones, "dilations": ones}
    exact = dense.wide(x).mean(tuple(range(1, x.ndim - 1)), keepdims=True)
    assert_close(backend.run("Pool", {"x": x}, attributes)["y"], exact)


def check_concat(backend, rng, leading, widths, dtype):
    parts = [normal(rng, (*leading, width), dtype) for width in widths]
    inputs = dict(zip(["x", "second", "third", "fourth", "fifth", "sixth"], parts, strict=False))
    np.testing.assert_array_equal(backend.run("Concat", inputs)["y"], np.concatenate(parts, -1))


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(
    ("leading", "widths"),
    [((2, 29, 31), (70, 32)), ((3,), (1, 0, 7, 16, 33, 2)), ((0, 4), (3, 5)), ((2, 4), (0, 0))],
)
def test_concat(backend, rng, leading, widths, dtype):
    check_concat(backend, rng, leading, widths, dtype)


def test_concat_refuses_other_positions(backend):
    inputs = {"x": np.zeros((2, 5, 3), np.float32), "second": np.zeros((2, 4, 3), np.float32)}
    with pytest.raises(ValueError, match="second must"):
        backend.call("Concat", inputs, {})
