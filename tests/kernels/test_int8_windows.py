"""What is particular to packed convolutions in int8."""

import math

import numpy as np
import pytest

from . import dense
from .backends import Cpu
from .checks import assert_close, normal
from .dense_conv import Geometry
from .layouts import Layout
from .test_packed import QUANTIZED, tiles_of
from .test_windows import GEOMETRIES, activated, attributes_of, check_packed, packed_kernel

pytestmark = pytest.mark.packed


@pytest.mark.every_dot
@pytest.mark.parametrize("name", ["3x3", "1x1"])
@pytest.mark.parametrize("channels", [16, 80, 96])
@pytest.mark.parametrize(("block", "density"), [(16, 1.0), (16, 0.3), (32, 0.4), (16, 0.0)])
def test_int8_sums_are_exact_for_any_layout(backend, rng, name, channels, block, density):
    """Signs are quantised without error, so one misplaced weight would show."""
    geometry, outputs = GEOMETRIES[name], 107
    rows = math.prod(geometry.taps) * channels
    grid = rng.random((-(-rows // block), -(-outputs // block))) < density
    layout = Layout.of(grid, block, (-rows % block, -outputs % block))
    tiles, matrix = tiles_of(layout, rng.integers(-128, 128, layout.shape, np.int8))
    x = np.sign(normal(rng, (3, *geometry.sizes, channels), "float32"))
    inputs = {"x": x, "tiles": tiles, "scales": np.ones(outputs, np.float32)}
    attributes = attributes_of(geometry, layout=layout.encode(), taps=list(geometry.taps))
    kernel = dense.wide(matrix).reshape(*geometry.taps, channels, outputs)
    y = backend.run("PackedConv", inputs, attributes)["y"]
    assert_close(y, geometry.conv(dense.wide(x), kernel))


@pytest.mark.every_dot
@pytest.mark.parametrize("dtype", ["float32", "float16"])
@pytest.mark.parametrize(
    "geometry",
    [
        *(Geometry((3, width), (3, 3), (1, 1), (1, 1), "same") for width in (4, 7, 9, 30)),
        Geometry((200,), (3,), (1,), (1,), ((12, 1),)),
        Geometry((6, 9), (2, 3), (2, 1), (2, 1), ((5, 0), (0, 0))),
        Geometry((2, 3, 6), (3, 1, 3), (1, 1, 1), (1, 1, 1), "same"),
    ],
    ids=["4", "7", "9", "30", "one axis", "strided lines", "three axes"],
)
def test_int8_with_the_same_lone_panels_at_each_tap(backend, rng, geometry, dtype):
    """AVX-512 takes three taps of a line together. The second panel has no tile."""
    channels, outputs = 80, 75
    grid = rng.random((5, 5)) < 0.5
    grid[:, 1] = False
    layout = Layout.of(np.tile(grid, (math.prod(geometry.taps), 1)), 16, (0, 5))
    tiles, matrix = tiles_of(layout, rng.integers(-128, 128, layout.shape, np.int8))
    x = np.sign(normal(rng, (3, *geometry.sizes, channels), dtype))
    inputs = {"x": x, "tiles": tiles, "scales": np.full(outputs, 2**-9, np.float32)}
    kernel = dense.wide(matrix).reshape(*geometry.taps, channels, outputs) * 2**-9
    z = geometry.conv(dense.wide(x), kernel)
    inputs["residual"] = normal(rng, z.shape, dtype)
    exact = activated(rng, z + dense.wide(inputs["residual"]), "prelu", inputs)
    attributes = attributes_of(
        geometry, layout=layout.encode(), taps=list(geometry.taps), activation="prelu"
    )
    assert_close(backend.run("PackedConv", inputs, attributes)["y"], exact)


@pytest.mark.every_dot
@pytest.mark.parametrize("channels", [48, 64])
@pytest.mark.parametrize("size", [3e-33, 1e36])
def test_int8_on_tiny_and_huge_images(backend, rng, channels, size):
    geometry = GEOMETRIES["3x3"]
    inputs, attributes, kernel = packed_kernel(rng, geometry, channels, 40, "float32", int8=True)
    x = normal(rng, (1, *geometry.sizes, channels), "float32") * np.float32(size)
    y = backend.run("PackedConv", inputs | {"x": x}, attributes)["y"]
    exact = geometry.conv(dense.wide(x), kernel)
    assert_close(y / np.float32(size), exact / size, tolerance=QUANTIZED)


@pytest.mark.parametrize(("positions", "channels", "outputs"), [(500, 1040, 40), (130, 2048, 150)])
def test_int8_rows_that_do_not_fit_the_cache(backend, rng, positions, channels, outputs):
    geometry = Geometry((positions,), (1,), (1,), (1,), "same")
    x = normal(rng, (1, positions, channels), "float32")
    check_packed(backend, rng, geometry, x, outputs, True, "silu", bias="same", residual=True)


@pytest.mark.every_dot
@pytest.mark.parametrize("channels", [24, 32, 48])
@pytest.mark.parametrize("name", ["3x3", "1x1", "stem"])
def test_int8_keeps_the_images_of_a_batch_apart(backend, rng, name, channels):
    geometry = GEOMETRIES[name]
    inputs, attributes, _ = packed_kernel(rng, geometry, channels, 16, "float32", int8=True)
    x = normal(rng, (4, *geometry.sizes, channels), "float32")
    x[0] *= 1e6
    x[2, 1, 1, 1], x[3] = np.nan, 0
    alone, together = (
        backend.run("PackedConv", inputs | {"x": images}, attributes)["y"] for images in (x[1:2], x)
    )
    np.testing.assert_array_equal(together[1:2], alone)
    assert np.isfinite(together[0]).all()
    assert np.isnan(together[2]).any()
    assert not together[3].any()


@pytest.mark.every_dot
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("padding", [-9999, 1e30, np.inf, np.nan])
def test_int8_keeps_loud_positions_from_drowning_other_windows(backend, rng, padding, dtype):
    geometry = GEOMETRIES["3x3"]
    inputs, attributes, kernel = packed_kernel(rng, geometry, 32, 16, dtype, int8=True)
    x = normal(rng, (3, *geometry.sizes, 32), dtype)
    z = geometry.conv(dense.wide(x), kernel)
    residual = normal(rng, z.shape, dtype)
    x[1, -1] = padding
    aliases = {"aliases": {"y": "residual"}} if isinstance(backend, Cpu) else {}
    y = backend.run("PackedConv", inputs | {"x": x, "residual": residual}, attributes, **aliases)
    assert_close(y["y"][:, :-2], (z + dense.wide(residual))[:, :-2], tolerance=QUANTIZED)
