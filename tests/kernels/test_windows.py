"""Packed convolution, and what the tests of the other ops on images share with it."""

import math

import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from . import dense
from .backends import Cpu
from .checks import DTYPES, assert_close, case_id, normal, pairwise, parameter, present
from .dense_conv import Geometry, geometries
from .layouts import Layout
from .test_packed import QUANTIZED, tiles_of

pytestmark = pytest.mark.packed

seeded = settings(
    max_examples=25,
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
ACTIVATIONS = ["none", "relu", "relu6", "hard_swish", "silu", "gelu", "leaky_relu"]
GEOMETRIES = {
    "3x3": Geometry((5, 7), (3, 3), (1, 1), (1, 1), "same"),
    "stem": Geometry((11, 9), (5, 5), (2, 2), (1, 1), ((2, 2), (3, 1))),
    "1x1": Geometry((3, 5), (1, 1), (1, 1), (1, 1), "same"),
    "strided 1x1": Geometry((5, 6), (1, 1), (2, 2), (1, 1), "same"),
    "padded 1x1": Geometry((2, 3), (1, 1), (1, 1), (1, 1), ((1, 0), (0, 2))),
    "causal": Geometry((23,), (3,), (1,), (4,), ((8, 0),)),
    "3-D": Geometry((3, 4, 5), (2, 3, 2), (1, 2, 1), (2, 1, 2), "same"),
}


def attributes_of(geometry, **more):
    same = geometry.padding == "same"
    return {
        "strides": list(geometry.strides),
        "dilations": list(geometry.dilations),
        "padding": "same" if same else "explicit",
        "pads": [] if same else np.ravel(geometry.padding).tolist(),
        **more,
    }


def activated(rng, z, activation, inputs, slot="slopes"):
    """The exact activation of `z`. One that has slopes puts random ones into `inputs`."""
    if activation not in ("leaky_relu", "prelu"):
        return dense.activate(z, activation)[0]
    inputs[slot] = normal(rng, z.shape[-1:], "float32")
    return np.where(z > 0, z, z * dense.wide(inputs[slot]))


def packed_kernel(rng, geometry, channels, outputs, dtype, int8, density=1.0):
    """The op's inputs and attributes for random weights, and the kernel that they stand for."""
    rows = math.prod(geometry.taps) * channels
    grid = -(-rows // 16), -(-outputs // 16)
    layout = Layout.of(rng.random(grid) < density, 16, (-rows % 16, -outputs % 16))
    if int8:
        tiles, matrix = tiles_of(layout, rng.integers(-128, 128, layout.shape, np.int8))
        scales = (rng.random(outputs, np.float32) + 0.5) / np.float32(35 * rows**0.5)
        inputs, matrix = {"tiles": tiles, "scales": scales}, matrix * dense.wide(scales)
    else:
        tiles, matrix = tiles_of(layout, normal(rng, layout.shape, dtype, 0, 3 * rows**-0.5))
        inputs = {"tiles": tiles}
    attributes = attributes_of(geometry, layout=layout.encode(), taps=list(geometry.taps))
    return inputs, attributes, dense.wide(matrix).reshape(*geometry.taps, channels, outputs)


def check_packed(backend, rng, geometry, x, outputs, int8, activation="none", **options):
    dtype, (batch, *_, channels) = x.dtype.name, x.shape
    density = options.get("density", 1.0)
    inputs, attributes, kernel = packed_kernel(
        rng, geometry, channels, outputs, dtype, int8, density
    )
    inputs |= present(x=x, bias=parameter(rng, (outputs,), dtype, options.get("bias")))
    source = dense.wide(x)
    if options.get("gains"):
        inputs["gains"] = normal(rng, (batch, channels), dtype)
        source = source * dense.wide(inputs["gains"])[:, *[None] * len(geometry.taps)]
    z = geometry.conv(source, kernel) + dense.wide(inputs.get("bias", np.zeros(())))
    if options.get("residual"):
        inputs["residual"] = normal(rng, z.shape, dtype)
        z = z + dense.wide(inputs["residual"])
    attributes["activation"], exact = activation, activated(rng, z, activation, inputs)
    y = backend.run("PackedConv", inputs, attributes)["y"]
    if options.get("residual") and isinstance(backend, Cpu):
        in_place = backend.run("PackedConv", inputs, attributes, aliases={"y": "residual"})["y"]
        np.testing.assert_array_equal(in_place, y)
    assert_close(y, exact, tolerance=QUANTIZED if int8 else None)


@pytest.mark.every_dot
@pytest.mark.parametrize(
    "case",
    pairwise(
        geometry=list(GEOMETRIES),
        channels=[3, 24, 32, 48],
        outputs=[8, 21, 64],
        dtype=DTYPES,
        int8=[False, True],
        activation=ACTIVATIONS,
        bias=[None, "same", "float32"],
        residual=[False, True],
        gains=[False, False, True],
    ),
    ids=case_id,
)
def test_packed_options(backend, rng, case):
    case = dict(case)
    geometry = GEOMETRIES[case.pop("geometry")]
    x = normal(rng, (2, *geometry.sizes, case.pop("channels")), case.pop("dtype"))
    check_packed(backend, rng, geometry, x, **case)


@pytest.mark.every_dot
@pytest.mark.parametrize("int8", [False, True])
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("name", GEOMETRIES)
def test_sparse_kernels_on_whole_tiles(backend, rng, name, dtype, int8):
    x = normal(rng, (3, *GEOMETRIES[name].sizes, 64), dtype)
    check_packed(backend, rng, GEOMETRIES[name], x, 32, int8, "relu", density=0.5, residual=True)


@pytest.mark.parametrize("int8", [False, True])
@pytest.mark.parametrize("channels", [5, 32])
def test_many_row_blocks(backend, rng, channels, int8):
    geometry = Geometry((13, 15), (3, 3), (1, 1), (1, 1), "same")
    x = normal(rng, (3, *geometry.sizes, channels), "float32")
    check_packed(backend, rng, geometry, x, 16, int8, residual=True)


@pytest.mark.parametrize(
    ("channels", "taps", "outputs"), [(3, 3, 24), (3, 7, 40), (1, 9, 75), (20, 2, 81), (40, 3, 144)]
)
def test_few_channels_on_long_lines(backend, rng, channels, taps, outputs):
    """Most rows are read in place, a run of taps at a time, and the last panel is seldom whole."""
    geometry = Geometry((6, 45), (3, taps), (1, 2), (2, 1), "same")
    x = normal(rng, (2, *geometry.sizes, channels), "float32")
    check_packed(backend, rng, geometry, x, outputs, False, "silu", bias="same", residual=True)


@pytest.mark.parametrize(
    "geometry",
    [
        Geometry((700,), (10,), (5,), (1,), "same"),
        Geometry((300,), (3,), (1,), (1,), ((140, 9),)),
        Geometry((5, 13), (3, 3), (2, 2), (2, 1), "same"),
        Geometry((2, 7), (7, 7), (1, 1), (1, 1), ((8, 3), (3, 3))),
        Geometry((3, 4, 24), (2, 3, 4), (1, 2, 4), (1, 1, 1), "same"),
    ],
    ids=["long line", "pieces of padding", "dilated lines", "lines of padding", "three axes"],
)
@pytest.mark.parametrize(("channels", "outputs"), [(1, 8), (3, 32), (5, 75)])
@pytest.mark.parametrize("activation", ["relu6", "prelu"])
def test_first_layers(backend, rng, geometry, channels, outputs, activation):
    """Without a residual, the lines that they read are copied with their padding."""
    x = normal(rng, (2, *geometry.sizes, channels), "float32")
    check_packed(backend, rng, geometry, x, outputs, False, activation, bias="same")


@pytest.mark.parametrize(("channels", "outputs"), [(128, 136), (544, 20), (120, 88)])
def test_weights_that_do_not_fit_the_cache(backend, rng, channels, outputs):
    """They go in slices, or else through packed rows. Either way an image has its own bits."""
    geometry = Geometry((3, 3), (3, 3), (1, 1), (1, 1), "same")
    inputs, attributes, kernel = packed_kernel(rng, geometry, channels, outputs, "float32", False)
    x = normal(rng, (3, 3, 3, channels), "float32")
    y = backend.run("PackedConv", inputs | {"x": x}, attributes)["y"]
    assert_close(y, geometry.conv(dense.wide(x), kernel))
    if isinstance(backend, Cpu):
        alone = backend.run("PackedConv", inputs | {"x": x[2:]}, attributes)["y"]
        np.testing.assert_array_equal(alone, y[2:])


@pytest.mark.every_dot
@pytest.mark.parametrize("int8", [False, True])
def test_slopes_on_an_image_that_fills_the_microkernels(backend, rng, int8):
    """In float32 it goes by Winograd's method, and in int8 with gains its sums are transposed."""
    geometry = Geometry((14, 12), (3, 3), (1, 1), (1, 1), "same")
    x = normal(rng, (1, *geometry.sizes, 32), "float32")
    check_packed(backend, rng, geometry, x, 72, int8, "prelu", bias="same", residual=True)
    check_packed(backend, rng, geometry, x, 72, int8, "prelu", residual=True, gains=True)


@pytest.mark.parametrize("activation", ["relu", "prelu"])
@pytest.mark.parametrize(("taps", "channels"), [(1, 2600), (3, 272)])
def test_long_panels_take_their_epilogue_once(backend, rng, taps, channels, activation):
    geometry = Geometry((5, 6), (taps, taps), (taps // 2 + 1,) * 2, (1, 1), "same")
    x = normal(rng, (2, 5, 6, channels), "float32")
    check_packed(backend, rng, geometry, x, 72, False, activation, bias="same", residual=True)


def test_neighbours_with_the_same_tiles(backend, rng):
    """Runs of one to seven equal panels, which wide vectors join."""
    geometry = GEOMETRIES["3x3"]
    layout = Layout.of(np.repeat(rng.random((18, 4)) < 0.6, [5, 1, 7, 3], 1), 16, (0, 5))
    tiles, matrix = tiles_of(layout, normal(rng, layout.shape, "float32"))
    x = normal(rng, (1, *geometry.sizes, 32), "float32")
    attributes = attributes_of(geometry, layout=layout.encode(), taps=[3, 3])
    y = backend.run("PackedConv", {"x": x, "tiles": tiles}, attributes)["y"]
    assert_close(y, geometry.conv(dense.wide(x), dense.wide(matrix).reshape(3, 3, 32, -1)))


@pytest.mark.parametrize(("name", "channels"), [("3x3", 32), ("1x1", 75), ("stem", 3)])
@pytest.mark.parametrize(("outputs", "density"), [(11, 1.0), (75, 0.4)])
def test_lone_panels(backend, rng, name, channels, outputs, density):
    """AVX-512 sums these in pairs of inputs, except in a tile that the channels do not fill."""
    x = normal(rng, (2, *GEOMETRIES[name].sizes, channels), "float32")
    options = {"density": density, "bias": "same", "residual": True}
    check_packed(backend, rng, GEOMETRIES[name], x, outputs, False, "relu", **options)


@seeded
@given(geometries(), st.sampled_from([1, 7, 16, 32]), st.booleans(), st.integers(0, 2**31))
def test_packed_on_any_geometry(backend, geometry, channels, int8, seed):
    rng = np.random.default_rng(seed)
    x = np.sign(normal(rng, (2, *geometry.sizes, channels), "float32"))
    check_packed(backend, rng, geometry, x, 17, int8, bias="same")


@pytest.mark.parametrize("int8", [False, True])
@pytest.mark.parametrize(
    ("shape", "pads", "made"),
    [((0, 5), (0, 0), (0, 3)), ((2, 2), (0, 0), (2, 0)), ((2, 0), (2, 2), (2, 2))],
    ids=["no images", "no outputs", "only padding"],
)
def test_empty_axes(backend, rng, shape, pads, made, int8):
    geometry = Geometry(shape[1:], (3,), (1,), (1,), (pads,))
    inputs, attributes, _ = packed_kernel(rng, geometry, 32, 32, "float32", int8)
    x, bias = np.ones((*shape, 32), np.float32), normal(rng, (32,), "float32")
    exact = np.broadcast_to(bias, (*made, 32))
    y = backend.run("PackedConv", inputs | {"x": x, "bias": bias}, attributes)["y"]
    np.testing.assert_array_equal(y, exact)
    inputs = {"x": x, "filters": np.ones((3, 32), np.float32), "bias": bias}
    y = backend.run("DepthwiseConv", inputs, attributes_of(geometry))["y"]
    np.testing.assert_array_equal(y, exact)


@pytest.mark.parametrize(
    ("inputs", "attributes", "message"),
    [
        ({"x": (1, 5, 7, 9)}, {}, "x must have 16 channels"),
        ({"x": (1, 5, 16)}, {}, "x must have rank 4"),
        ({"residual": (1, 5, 6, 16)}, {}, "residual must"),
        ({"gains": (2, 16)}, {}, "gains must"),
        ({"slopes": (16,)}, {"activation": "relu"}, "only for those"),
        ({"slopes": (15,)}, {"activation": "prelu"}, "slopes must have shape"),
        ({}, {"activation": "leaky_relu"}, "slopes must be given"),
        ({"tiles": (8, 16, 16)}, {}, "the packed weights must"),
        ({}, {"taps": [5, 1]}, "144 inputs must be a multiple of the 5 taps"),
        ({}, {"taps": [9]}, "the number of axes of taps"),
        ({}, {"taps": [0, 3]}, "taps must be"),
        ({"x": (1, 0, 7, 16)}, {"padding": "explicit"}, "larger than the padded image"),
    ],
)
def test_bad_arguments(backend, rng, inputs, attributes, message):
    good, own, _ = packed_kernel(rng, GEOMETRIES["3x3"], 16, 16, "float32", int8=False)
    given = {name: np.zeros(s, np.float32) for name, s in ({"x": (1, 5, 7, 16)} | inputs).items()}
    with pytest.raises(ValueError, match=message):
        backend.call("PackedConv", good | given, own | attributes)


def test_tiny_images_are_not_padded_to_whole_vectors(native):
    specs = {"x": ("bfloat16", (1024, 2, 2, 512)), "tiles": ("bfloat16", (9 * 32 * 32, 16, 16))}
    layout = Layout.of([[1]], (9 * 512, 512)).encode()
    attributes = attributes_of(GEOMETRIES["3x3"], layout=layout, taps=[3, 3])
    assert native.Call("PackedConv", attributes, specs).cpu_workspace(1) < 16e6


def test_gathering_long_rows_keeps_the_workspace_small(native):
    inputs, outputs = 9 * 2048, 512
    specs = {
        "x": ("float32", (1, 16, 16, 2048)),
        "gains": ("float32", (1, 2048)),
        "tiles": ("int8", (inputs * outputs // 256, 16, 16)),
        "scales": ("float32", (outputs,)),
    }
    layout = Layout.of([[1]], (inputs, outputs)).encode()
    attributes = attributes_of(GEOMETRIES["3x3"], layout=layout, taps=[3, 3])
    assert native.Call("PackedConv", attributes, specs).cpu_workspace(1) < 6e6
