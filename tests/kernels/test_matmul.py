"""The block-sparse products."""

import numpy as np
import pytest

from . import dense
from .checks import (
    DTYPES,
    TOLERANCE_TF32,
    assert_close,
    case_id,
    normal,
    pairwise,
    parameter,
    present,
)
from .layouts import Layout

BLOCKS = [1, 3, 8, 16, 24, 32, 64, 128, (16, 64), (64, 16)]
each_dtype = pytest.mark.parametrize("dtype", DTYPES)
each_block = pytest.mark.parametrize("block", BLOCKS, ids=str)
each_direction = pytest.mark.parametrize("transpose", [False, True], ids=["plain", "transposed"])


def check_precisions(backend, op, inputs, attributes, exact, offset):
    is_float32 = next(iter(inputs.values())).dtype == np.float32
    for tf32 in [False, True] if is_float32 and backend.has_tf32 else [False]:
        outputs = backend.run(op, inputs, attributes, offset=offset, tf32=tf32)
        for name, actual in outputs.items():
            assert_close(actual, exact[name], f"{name} ({tf32=})", tf32 and TOLERANCE_TF32)
            yield name, actual


def check_matmul(
    backend,
    rng,
    layout,
    dtype,
    batch,
    transpose=False,
    bias=None,
    gate=None,
    activation="none",
    keep_preactivation=False,
    offset=False,
):
    inputs, outputs = layout.shape[::-1] if transpose else layout.shape
    arrays = present(
        x=normal(rng, (batch, inputs), dtype),
        blocks=layout.weights(rng, dtype),
        bias=parameter(rng, outputs, dtype, bias),
        gate=parameter(rng, layout.weight_shape[0], dtype, gate),
    )
    if gate:
        arrays["gate"][1::3] = 0
        arrays["blocks"][1::3] = np.nan
    options = {"transpose": transpose, "activation": activation}
    exact = dense.matmul(**arrays, layout=layout, **options)
    attributes = {**options, "layout": layout.encode(), "keep_preactivation": keep_preactivation}
    results = dict(check_precisions(backend, "Matmul", arrays, attributes, exact, offset))
    assert ("preactivation" in results) == keep_preactivation
    return results["y"]


def check_sampled(backend, rng, layout, dtype, batch, offset=False):
    arrays = {
        n: normal(rng, (batch, size), dtype) for n, size in zip("ab", layout.shape, strict=True)
    }
    exact = dense.sampled_matmul(**arrays, layout=layout)
    attributes = {"layout": layout.encode()}
    for _, blocks in check_precisions(backend, "SampledMatmul", arrays, attributes, exact, offset):
        assert not blocks[~layout.inside()].any()


def small_layout(rng, block, overhang="none"):
    """An overhang of eight keeps rows aligned, and an odd one does not."""
    sides = (block, block) if isinstance(block, int) else block
    grid = [max(2, min(9, span // side)) for span, side in zip((200, 140), sides, strict=True)]
    cuts = {"none": (0, 0), "eight": (8, 8), "odd": (3, 5)}[overhang]
    cuts = [min(cut, side - 1) for cut, side in zip(cuts, sides, strict=True)]
    return Layout.random(rng, grid, block, 0.6, cuts)


@each_dtype
@each_block
@each_direction
@pytest.mark.parametrize("batch", [1, 7, 65])
def test_block_sizes(backend, rng, dtype, block, transpose, batch):
    check_matmul(backend, rng, small_layout(rng, block), dtype, batch, transpose)


@each_dtype
@each_direction
@pytest.mark.parametrize("block", [8, 16, 32, 64, 128])
@pytest.mark.every_chip
def test_several_row_tiles(backend, rng, dtype, transpose, block):
    check_matmul(backend, rng, Layout.of([[1, 0], [1, 1]], block), dtype, 300, transpose)


OPTIONS = pairwise(
    dtype=DTYPES,
    block=BLOCKS,
    overhang=["none", "eight", "odd"],
    batch=[0, 1, 7, 16, 65, 300],
    transpose=[False, True],
    bias=[None, "same", "float32"],
    gate=[None, "same", "float32"],
    activation=["none", "relu", "gelu", "gelu_tanh", "silu", "relu6", "hard_swish"],
    keep_preactivation=[False, True],
    offset=[False, True],
)


@pytest.mark.every_chip
@pytest.mark.parametrize("case", OPTIONS, ids=case_id)
def test_options(backend, rng, case):
    case = dict(case)
    check_matmul(backend, rng, small_layout(rng, case.pop("block"), case.pop("overhang")), **case)


@each_dtype
@pytest.mark.parametrize("block", [16, 32, 64])
@pytest.mark.parametrize("activation", ["relu", "gelu", "gelu_tanh", "silu"])
def test_whole_epilogue_on_tuned_blocks(backend, rng, dtype, block, activation):
    layout = small_layout(rng, block, "eight")
    transpose = activation == "gelu"
    check_matmul(backend, rng, layout, dtype, 40, transpose, "float32", "same", activation, True)


@each_dtype
@pytest.mark.parametrize("block", [3, 16, 32])
@pytest.mark.parametrize(
    "mask", [[[1, 0], [0, 0]], [[0, 0], [0, 0]], [[1]], [[1], [1], [1]]], ids=str
)
def test_empty_lines_and_odd_counts(backend, rng, dtype, block, mask):
    layout = Layout.of(mask, block)
    for transpose in False, True:
        y = check_matmul(backend, rng, layout, dtype, 9, transpose)
        assert not y[:, ~layout.mask.any(axis=int(transpose)).repeat(block)].any()
    check_matmul(backend, rng, layout, dtype, 9, bias="same", activation="silu")
    check_sampled(backend, rng, layout, dtype, 9)


@pytest.mark.parametrize("activation", ["gelu", "gelu_tanh", "silu"])
def test_each_element_of_a_smooth_activation(backend, activation):
    """A norm of the errors would not see the small results, or a fault in a narrow range."""
    huge = [1e-20, 86, 88, 90, 1e4, 1e30]
    z = np.float32([*np.linspace(-20, 20, 1012), *huge, *np.negative(huge)])
    layout = Layout.of(np.zeros((1, len(z) // 16)), 16)
    arrays = {"x": np.zeros((1, 16), np.float32), "blocks": np.zeros((0, 16, 16), np.float32)}
    attributes = {"layout": layout.encode(), "activation": activation}
    y = backend.run("Matmul", {**arrays, "bias": z}, attributes)["y"][0]
    exact = dense.activate(dense.wide(z), activation)[0]
    np.testing.assert_allclose(y, exact, rtol=2e-6, atol=1e-30 if activation == "silu" else 5e-7)


@pytest.mark.parametrize("grid", [(0, 2), (2, 0), (0, 0)], ids=str)
def test_no_features(backend, rng, grid):
    layout = Layout.of(np.zeros(grid), 16)
    check_matmul(backend, rng, layout, "float16", 5, bias="float32")
    check_sampled(backend, rng, layout, "float16", 5)


@each_dtype
@each_direction
@pytest.mark.parametrize(("block", "batch"), [(3, 20), (8, 1), (16, 33)])
def test_outlier_line(backend, rng, dtype, transpose, block, batch):
    mask = np.eye(200, dtype=bool)
    mask[:, 77] = True
    layout = Layout.of(mask.T if transpose else mask, block)
    check_matmul(backend, rng, layout, dtype, batch, transpose, "float32", "float32", "relu", True)


@each_dtype
def test_long_lines(backend, rng, dtype):
    check_matmul(backend, rng, Layout.random(rng, (150, 2), 32, 0.9), dtype, 20, gate="float32")


@each_dtype
@pytest.mark.parametrize("block", [16, 32, 64, 128])
@pytest.mark.every_chip
def test_more_tiles_than_processors(backend, rng, dtype, block):
    layout = Layout.random(rng, (256 // block, 256 // block), block, 0.3)
    batch = 140 * backend.processors + 3
    check_matmul(backend, rng, layout, dtype, batch, transpose=block == 32)
    check_sampled(backend, rng, layout, dtype, batch)


THIN_OPTIONS = pairwise(
    block=[16, 32, 48, (16, 64), (64, 16)],
    batch=[512, 523, 2051],
    transpose=[False, True],
    bias=[None, "same"],
    activation=["none", "relu", "gelu", "silu"],
    keep_preactivation=[False, True],
    offset=[False, True],
)


@pytest.mark.parametrize("case", THIN_OPTIONS, ids=case_id)
def test_thin_layers_on_many_rows(backend, rng, case):
    """AVX-512 has kernels for these. A row and a column of the blocks are empty."""
    case = dict(case)
    layout = Layout.of([[1, 0, 1, 0], [0, 0, 0, 0], [1, 0, 0, 1]], case.pop("block"))
    layout.places = rng.permutation(layout.weight_shape[0])
    check_matmul(backend, rng, layout, "float32", **case)
    check_sampled(backend, rng, layout, "float32", case["batch"], case["offset"])


@each_dtype
@pytest.mark.parametrize(("block", "batch"), [(3, 19), (8, 19), (32, 19), (16, 515)])
def test_nan_stays_in_the_blocks_that_read_it(backend, rng, dtype, block, batch):
    layout = Layout.of(np.eye(3), block)
    x = normal(rng, (batch, 3 * block), dtype)
    x[5, block] = np.nan
    inputs = {"x": x, "blocks": layout.weights(rng, dtype)}
    y = backend.run("Matmul", inputs, {"layout": layout.encode()})["y"]
    expected = np.zeros(y.shape, bool)
    expected[5, block : 2 * block] = True
    np.testing.assert_array_equal(np.isnan(y), expected)


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
@pytest.mark.parametrize("blocks", [1, 200])
def test_sums_are_exact_and_rounded_once(backend, rng, dtype, blocks):
    layout = Layout.of(np.ones((blocks, 1)), 32)
    x = rng.integers(0, 2, (32, 32 * blocks)).astype(dtype)
    inputs = {"x": x, "blocks": np.ones(layout.weight_shape, dtype)}
    y = backend.run("Matmul", inputs, {"layout": layout.encode()})["y"]
    assert y.tobytes() == dense.matmul(**inputs, layout=layout)["y"].astype(dtype).tobytes()


@each_dtype
@each_block
@pytest.mark.parametrize("batch", [7, 130])
def test_sampled_block_sizes(backend, rng, dtype, block, batch):
    check_sampled(backend, rng, small_layout(rng, block), dtype, batch)


SAMPLED_OPTIONS = pairwise(
    dtype=DTYPES,
    block=BLOCKS,
    overhang=["none", "eight", "odd"],
    batch=[0, 1, 65, 300],
    offset=[False, True],
)


@pytest.mark.every_chip
@pytest.mark.parametrize("case", SAMPLED_OPTIONS, ids=case_id)
def test_sampled_options(backend, rng, case):
    case = dict(case)
    check_sampled(backend, rng, small_layout(rng, case.pop("block"), case.pop("overhang")), **case)


@each_dtype
@pytest.mark.parametrize(("block", "batch"), [(3, 20001), (8, 9000), (32, 4097), (64, 2100)])
def test_sampled_long_sums(backend, rng, dtype, block, batch):
    check_sampled(backend, rng, Layout.of([[1, 1]], block), dtype, batch)


@each_dtype
def test_sampled_many_blocks(backend, rng, dtype):
    check_sampled(backend, rng, Layout.random(rng, (30, 40), 16, 0.3), dtype, 33)


@each_dtype
@pytest.mark.parametrize("block", [3, 8, 32], ids=str)
def test_blocks_stored_in_another_order(backend, rng, dtype, block):
    layout = small_layout(rng, block, "eight")
    layout.places = rng.permutation(layout.weight_shape[0])
    check_matmul(backend, rng, layout, dtype, 2, gate="float32")
    check_matmul(backend, rng, layout, dtype, 70, transpose=True)
    check_sampled(backend, rng, layout, dtype, 70)
