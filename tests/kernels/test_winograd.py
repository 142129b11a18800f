"""Packed 3 x 3 convolutions in float32, which the CPU runs by Winograd's method."""

import numpy as np
import pytest

from . import dense
from .backends import Cpu
from .checks import assert_close, case_id, normal, pairwise, parameter, present
from .dense_conv import Geometry
from .layouts import Layout
from .test_packed import tiles_of
from .test_windows import ACTIVATIONS, activated, attributes_of

pytestmark = pytest.mark.packed

PADDINGS = {"same": "same", "none": ((0, 0), (0, 0)), "uneven": ((3, 0), (1, 4))}


@pytest.fixture
def cpu(backend):
    if not isinstance(backend, Cpu):
        pytest.skip("a GPU has no such kernel")
    return backend


def plain_3x3(sizes, padding="same"):
    return Geometry(sizes, (3, 3), (1, 1), (1, 1), padding)


def weights_on(rng, geometry, blocks, outputs):
    """Every tap has these blocks of 16. Gives the tiles, the attributes and the dense kernel."""
    layout = Layout.of(np.tile(blocks, (9, 1)), 16, (0, -outputs % 16))
    values = normal(rng, layout.shape, "float32", 0, 3 * layout.shape[0] ** -0.5)
    tiles, matrix = tiles_of(layout, values)
    attributes = attributes_of(geometry, layout=layout.encode(), taps=[3, 3])
    return tiles, attributes, dense.wide(matrix).reshape(3, 3, -1, outputs)


def test_it_is_the_method_that_runs(cpu, rng):
    """Only with it do an output's last bits depend on the output's place in its square."""
    geometry = plain_3x3((12, 12), PADDINGS["none"])
    tiles, attributes, _ = weights_on(rng, geometry, np.ones((2, 2)), 32)
    x = normal(rng, (1, 12, 14, 32), "float32")
    first, second, third = (
        cpu.run("PackedConv", {"x": x[:, :, i : i + 12], "tiles": tiles}, attributes)["y"]
        for i in range(3)
    )
    assert not np.array_equal(first[:, :, 1:], second[:, :, :-1])
    np.testing.assert_array_equal(first[:, :, 2:], third[:, :, :-2])


@pytest.mark.parametrize(
    "case",
    pairwise(
        sizes=[(10, 10), (9, 15), (4, 33)],
        padding=list(PADDINGS),
        channels=[32, 80, 144],
        outputs=[37, 64, 112],
        density=[1.0, 0.6],
        activation=ACTIVATIONS,
        bias=[None, "same"],
        residual=[False, True],
    ),
    ids=case_id,
)
def test_options(cpu, rng, case):
    geometry, outputs = plain_3x3(case["sizes"], PADDINGS[case["padding"]]), case["outputs"]
    blocks = rng.random((case["channels"] // 16, -(-outputs // 16))) < case["density"]
    tiles, attributes, kernel = weights_on(rng, geometry, blocks, outputs)
    attributes["activation"] = case["activation"]
    x = normal(rng, (2, *geometry.sizes, case["channels"]), "float32")
    z = geometry.conv(dense.wide(x), kernel)
    added = present(
        bias=parameter(rng, (outputs,), "float32", case["bias"]),
        residual=normal(rng, z.shape, "float32") if case["residual"] else None,
    )
    aliases = {"y": "residual"} if case["residual"] else {}
    inputs = {"x": x, "tiles": tiles, **added}
    exact = activated(rng, sum(map(dense.wide, added.values()), z), case["activation"], inputs)
    assert_close(cpu.run("PackedConv", inputs, attributes, aliases=aliases)["y"], exact)


@pytest.mark.parametrize("runs", [[5, 1, 7, 3], [1, 1, 1, 1]], ids=["joined", "lone"])
def test_an_image_has_its_own_bits_in_any_batch(cpu, rng, runs):
    """The batch fills several row blocks. One run of panels has no tile."""
    geometry = plain_3x3((13, 14))
    blocks = np.repeat(rng.random((10, 4)) < [0.9, 0.0, 0.5, 0.7], runs, 1)
    tiles, attributes, kernel = weights_on(rng, geometry, blocks, 16 * sum(runs) - 3)
    x = normal(rng, (5, *geometry.sizes, 160), "float32")
    y, alone = (
        cpu.run("PackedConv", {"x": images, "tiles": tiles}, attributes)["y"]
        for images in (x, x[3:4])
    )
    assert_close(y, geometry.conv(dense.wide(x), kernel))
    np.testing.assert_array_equal(alone, y[3:4])


@pytest.mark.parametrize("value", [np.inf, -np.inf, np.nan, 1e30])
def test_an_extreme_input_reaches_only_the_outputs_that_read_it(cpu, rng, value):
    geometry = plain_3x3((10, 11))
    tiles, attributes, kernel = weights_on(rng, geometry, np.ones((2, 3)), 40)
    x = normal(rng, (1, *geometry.sizes, 32), "float32")
    x[0, 3, 4, 5] = x[0, 9, 10, 17] = value
    y = cpu.run("PackedConv", {"x": x, "tiles": tiles}, attributes)["y"]
    with np.errstate(invalid="ignore"):
        exact = geometry.conv(dense.wide(x), kernel)
    reads_it = np.zeros(exact.shape, bool)
    reads_it[:, 2:5, 3:6] = reads_it[:, 8:, 9:] = True
    assert_close(y[~reads_it], exact[~reads_it])
    if np.isfinite(value):
        assert_close(y[reads_it], exact[reads_it])
    else:
        np.testing.assert_array_equal(y[reads_it], exact[reads_it])


@pytest.mark.parametrize("channels", [32, 160])
@pytest.mark.parametrize("first_masked", [0, 32])
def test_taps_of_zeros_hide_their_inputs_to_the_last_bit(cpu, rng, channels, first_masked):
    """As in a PixelCNN, the outputs from `first_masked` on read nothing after their own place."""
    geometry = plain_3x3((12, 12))
    tiles, attributes, kernel = weights_on(rng, geometry, np.ones((channels // 16, 4)), 64)
    tiles.reshape(4, 9, -1)[first_masked // 16 :, 5:] = 0
    kernel.reshape(9, channels, 64)[5:, :, first_masked:] = 0
    x = normal(rng, (1, *geometry.sizes, channels), "float32")
    changed = x.copy()
    changed[0, 5, 6:] = changed[0, 6:] = 1e4
    y, y_changed = (
        cpu.run("PackedConv", {"x": images, "tiles": tiles}, attributes)["y"]
        for images in (x, changed)
    )
    assert_close(y, geometry.conv(dense.wide(x), kernel))
    earlier = np.s_[: 5 * 12 + 6, first_masked:]
    np.testing.assert_array_equal(y.reshape(-1, 64)[earlier], y_changed.reshape(-1, 64)[earlier])


def test_inputs_whose_sum_would_overflow(cpu, rng):
    geometry = plain_3x3((10, 10))
    tiles, attributes, kernel = weights_on(rng, geometry, np.ones((2, 2)), 32)
    x = np.full((1, *geometry.sizes, 32), 3e38, np.float32)
    y = cpu.run("PackedConv", {"x": x, "tiles": tiles / 1024}, attributes)["y"]
    assert_close(y, geometry.conv(dense.wide(x), kernel / 1024))
