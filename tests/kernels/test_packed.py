"""The products on packed weights and on groups of rows."""

import numpy as np
import pytest

from . import dense
from .backends import Cpu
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

pytestmark = pytest.mark.packed

# Of a product with x quantised. A run of 32 with one value 50 times the rest has half of this.
QUANTIZED = 2.5e-2


def tiles_of(layout, matrix):
    """`[..., inputs, outputs]` as Packing::kTiles has it."""
    cells = np.kron(layout.mask, np.ones(layout.block, bool))[: layout.shape[0], : layout.shape[1]]
    padded = np.pad(matrix, [(0, 0)] * (matrix.ndim - 2) + [(0, -n % 16) for n in layout.shape])
    tiles = np.zeros((*matrix.shape[:-2], cells[::16, ::16].sum(), 16, 16), matrix.dtype)
    for index, (column, row) in enumerate(16 * np.argwhere(cells[::16, ::16].T)):
        tiles[..., index, :, :] = padded[..., row : row + 16, column : column + 16]
    if matrix.dtype == np.int8:
        quads = [np.stack([tiles[..., j + 4 * b, :] for b in range(4)], -1) for j in range(4)]
        tiles = np.stack(quads, -3).reshape(tiles.shape) ^ np.int8(-128)
    return tiles, matrix * cells


def check_packed(
    backend,
    rng,
    layout,
    x,
    int8,
    bias=None,
    activation="none",
    sizes=None,
    codes=None,
    exactly=False,
    **more,
):
    dtype = more.pop("result", x.dtype.name)
    groups = () if sizes is None else (len(sizes),)
    shape, outputs = (*groups, *layout.shape), (*groups, layout.shape[1])
    inputs = present(x=x, bias=parameter(rng, outputs, dtype, bias), group_sizes=sizes, **more)
    if int8:
        codes = rng.integers(-128, 128, shape, np.int8) if codes is None else codes
        inputs["tiles"], matrix = tiles_of(layout, codes)
        inputs["scales"] = (rng.random(outputs, np.float32) + 0.5) / np.float32(
            70 * (1 + shape[-2]) ** 0.5
        )
        matrix = matrix * dense.wide(inputs["scales"])[..., None, :]
        x = x * dense.wide(more["steps"])[:, None] if more else x
    else:
        inputs["tiles"], matrix = tiles_of(
            layout, normal(rng, shape, dtype, 0, (1 + shape[-2]) ** -0.5)
        )
    added = inputs.get("bias")
    if sizes is None:
        matrix, sizes, added = matrix[None], [len(x)], None if added is None else added[None]
    exact = dense.grouped_matmul(x, matrix, sizes, added, activation=activation)["y"]
    attributes = {"layout": layout.encode(), "activation": activation, "result": dtype}
    y = backend.run("PackedMatmul", inputs, attributes)["y"]
    assert_close(y, exact, tolerance=QUANTIZED if int8 and not (more or exactly) else None)
    return y


LAYOUTS = {
    "dense": lambda rng: Layout.of([[1]], (80, 48)),
    "ragged": lambda rng: Layout.of([[1]], (1104, 48), (7, 13)),
    "sparse": lambda rng: Layout.random(rng, (7, 19), 16, 0.3),
    "blocks": lambda rng: Layout.random(rng, (19, 3), (64, 32), 0.6, (35, 17)),
}


@pytest.mark.every_dot
@pytest.mark.parametrize(
    "case",
    pairwise(
        layout=list(LAYOUTS),
        rows=[1, 2, 3, 5, 8, 13, 37],
        dtype=DTYPES,
        int8=[False, True],
        bias=[None, "same", "float32"],
        activation=["none", "relu", "gelu", "gelu_tanh"],
    ),
    ids=case_id,
)
def test_options(backend, rng, case):
    layout = LAYOUTS[case["layout"]](rng)
    x = normal(rng, (case["rows"], layout.shape[0]), "float32")
    x[:, 5] *= 50
    check_packed(
        backend,
        rng,
        layout,
        x.astype(case["dtype"]),
        case["int8"],
        case["bias"],
        case["activation"],
    )


@pytest.mark.every_dot
@pytest.mark.parametrize(
    ("dtype", "int8"), [("float32", False), ("float16", False), ("float32", True)]
)
@pytest.mark.parametrize("rows", [2, 7, 13, 22])
def test_neighbours_with_the_same_tiles(backend, rng, rows, dtype, int8):
    """Runs of one to seven equal panels, some of several chunks, which AVX-512 joins."""
    mask = np.repeat(rng.random((40, 5)) < [0.9, 0.5, 1, 0.2, 1], [4, 1, 7, 2, 3], 1)
    layout = Layout.of(mask, 16, (3, 5))
    x = normal(rng, (rows, layout.shape[0]), dtype)
    check_packed(backend, rng, layout, x, int8, "same", "relu")


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("rows", [2, 7, 13, 100])
def test_lone_panels(backend, rng, rows, dtype):
    """AVX-512 sums these in pairs of inputs, and so must leave the two equal panels unjoined."""
    mask = np.repeat(rng.random((40, 6)) < [0.9, 0.5, 1, 0, 0.2, 0.6], [1, 2, 1, 1, 1, 1], 1)
    layout = Layout.of(mask, 16, (3, 5))
    x = normal(rng, (rows, layout.shape[0]), dtype)
    check_packed(backend, rng, layout, x, False, "same", "relu")


@pytest.mark.every_dot
@pytest.mark.parametrize("int8", [False, True])
@pytest.mark.parametrize("sizes", [None, [40, 0, 33]])
def test_long_panels_with_and_without_gaps(backend, rng, int8, sizes):
    """AMX takes several tiles at once, from where they lie or from a copy, and in chunks."""
    mask = np.repeat(rng.random((111, 4)) < [1, 0.9, 0.3, 0], [3, 2, 1, 1], 1)
    layout = Layout.of(mask, 16, (3, 5))
    x = normal(rng, (73, layout.shape[0]), "bfloat16")
    check_packed(backend, rng, layout, x, int8, "same", sizes=sizes and np.int64(sizes))


@pytest.mark.parametrize("rows", [1, 23])
@pytest.mark.parametrize("activation", ["relu6", "gelu"])
def test_long_float32_panels_are_activated_only_after_their_last_chunk(
    backend, rng, rows, activation
):
    mask = np.repeat(rng.random((200, 4)) < [1, 0.9, 0.005, 0], [6, 3, 2, 2], 1)
    layout = Layout.of(mask, 16, (3, 5))
    x = normal(rng, (rows, layout.shape[0]), "float32")
    check_packed(backend, rng, layout, x, False, "same", activation)


def test_a_long_sum_of_equal_terms_keeps_its_digits(backend):
    layout = Layout.of([[1]], (16384, 64))
    tiles, matrix = tiles_of(layout, np.full(layout.shape, 0.1, np.float32))
    x = np.full((2, 16384), 0.7, np.float32)
    y = backend.run("PackedMatmul", {"x": x, "tiles": tiles}, {"layout": layout.encode()})["y"]
    assert_close(y, dense.wide(x) @ dense.wide(matrix))


@pytest.mark.every_dot
@pytest.mark.parametrize(
    "case",
    pairwise(
        density=[0.7, 1.0],
        parts=[(48, 16, 32), (16, 80), (96,)],
        plain=[0, 1],
        rows=[1, 21],
        dtype=DTYPES,
        int8=[False, True],
    ),
    ids=case_id,
)
def test_parts(backend, rng, case):
    layout = Layout.random(rng, (3, 6), 16, case["density"])
    dtype, parts = case["dtype"], case["parts"]
    x = np.sign(normal(rng, (case["rows"], 48), dtype))  # which int8 takes exactly
    codes = rng.integers(-128, 128, layout.shape, np.int8)
    tiles, matrix = tiles_of(layout, codes if case["int8"] else (codes / 512).astype(dtype))
    inputs = {"x": x, "tiles": tiles, "bias": normal(rng, (96,), "float32")}
    if case["int8"]:
        inputs["scales"], matrix = np.full(96, 1 / 512, np.float32), matrix / 512
    attributes = {"layout": layout.encode(), "activation": "relu", "result": dtype}
    attributes |= {"parts": [*parts], "plain_parts": case["plain"]}
    results = backend.run("PackedMatmul", inputs, attributes)
    names = ["y", "second", "third"][: len(parts)]
    assert set(results) == set(names)
    exact = np.split(
        dense.wide(x) @ dense.wide(matrix) + inputs["bias"], np.cumsum(parts[:-1], dtype=int), 1
    )
    for index, (name, z) in enumerate(zip(names, exact, strict=True)):
        assert_close(results[name], z.clip(0) if index < len(parts) - case["plain"] else z)


@pytest.mark.parametrize(
    ("attributes", "message"),
    [
        ({"parts": [16, 16]}, "sum to the 48 outputs"),
        ({"parts": [8, 40]}, "multiples of 16"),
        ({"parts": [64, -16]}, "multiples of 16"),
        ({"parts": [16, 16, 16, 0]}, "number of parts"),
        ({"parts": [16, 32], "plain_parts": 3}, "plain_parts"),
    ],
)
def test_bad_parts_are_refused(native, attributes, message):
    specs = {"x": ("float32", (2, 16)), "tiles": ("float32", (3, 16, 16))}
    with pytest.raises(ValueError, match=message):
        native.Call(
            "PackedMatmul", {"layout": Layout.of([[1]], (16, 48)).encode(), **attributes}, specs
        )


@pytest.mark.every_chip
@pytest.mark.parametrize("int8", [False, True])
def test_many_rows_are_shared_out(backend, rng, int8):
    layout = Layout.random(rng, (6, 20), 16, 0.5)
    check_packed(backend, rng, layout, normal(rng, (411, 96), "float32"), int8)


@pytest.mark.every_dot
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_an_int8_row_does_not_depend_on_the_rows_beside_it(backend, rng, dtype):
    """The number of rows decides which microkernel a row meets, and VNNI has two kinds.

    The groups of inputs differ a thousandfold, so that all multipliers are met.
    """
    mask = rng.random((71, 4)) < [1, 0.9, 0.3, 0]
    layout = Layout.of(mask, 16, (3, 5))
    sizes = np.repeat(10 ** rng.uniform(-3, 0, (107, 36)), 32, 1)[:, : layout.shape[0]]
    x = (normal(rng, sizes.shape, "float32") * sizes).astype(dtype)
    x[50] = 0
    tiles, matrix = tiles_of(layout, rng.integers(-128, 128, layout.shape, np.int8))
    scales, bias = rng.uniform(1e-3, 2e-3, (2, layout.shape[1])).astype(np.float32)
    weights = {"tiles": tiles, "scales": scales, "bias": bias}
    attributes = {"layout": layout.encode(), "result": dtype}
    y = backend.run("PackedMatmul", {"x": x, **weights}, attributes)["y"]
    exact = dense.wide(x) @ dense.wide(matrix) * weights["scales"] + weights["bias"]
    assert_close(y, exact, tolerance=QUANTIZED)
    # AMX starts at 8 rows, and rounds its sums in other places than the kernel for fewer.
    few = [] if "amx" in getattr(backend, "isa", "") else [1, 3]
    for rows in *few, 8, 9, 20, 25, 41:
        part = backend.run("PackedMatmul", {"x": x[-rows:], **weights}, attributes)["y"]
        assert np.array_equal(part, y[-rows:]), rows


@pytest.mark.every_dot
@pytest.mark.parametrize("rows", [1, 7, 9])
@pytest.mark.parametrize(("value", "weight"), [(1, 127), (-1, -128), (1, -128)])
def test_nothing_saturates_or_overflows(backend, rng, rows, value, weight):
    layout = Layout.of([[1]], (16 * 600, 16))
    x, codes = np.full((rows, 9600), value, np.float32), np.full(layout.shape, weight, np.int8)
    check_packed(backend, rng, layout, x, True, codes=codes, exactly=True)
    given = np.full(x.shape, -128, np.int8)
    check_packed(
        backend,
        rng,
        layout,
        given,
        True,
        codes=codes,
        steps=np.ones(rows, np.float32),
        result="float32",
    )


@pytest.mark.every_dot
@pytest.mark.parametrize("rows", [1, 14])
def test_signs_alone_lose_nothing(backend, rng, rows):
    layout = LAYOUTS["blocks"](rng)
    x = rng.choice(np.float32([-3, 0, 3]), (rows, layout.shape[0]))
    check_packed(backend, rng, layout, x, True, exactly=True)


@pytest.mark.every_dot
@pytest.mark.parametrize("weight", [-128, 127])
def test_each_input_is_within_a_step_under_the_largest_weights(backend, rng, weight):
    """Rows of every spread, many of one sign. A saturated or wrapped sum would be far out."""
    x = normal(rng, (150, 48), "float32", rng.normal(size=(150, 1))) ** rng.integers(1, 6, (150, 1))
    x, layout = x.astype(np.float32), Layout.of([[1]], (48, 16))
    inputs = {"x": x, "tiles": tiles_of(layout, np.full((48, 16), weight, np.int8))[0]}
    y = backend.run(
        "PackedMatmul", inputs | {"scales": np.ones(16, np.float32)}, {"layout": layout.encode()}
    )["y"]
    assert (abs(y[:, 0] / weight - x.sum(1)) <= 48 * abs(x).max(1) / 60).all()


@pytest.mark.every_dot
@pytest.mark.parametrize("dtype", DTYPES)
def test_rows_that_are_int8_already(backend, rng, dtype):
    layout = LAYOUTS["blocks"](rng)
    x, steps = (
        rng.integers(-127, 128, (9, layout.shape[0]), np.int8),
        rng.random(9, np.float32) / 50,
    )
    check_packed(backend, rng, layout, x, True, "same", steps=steps, result=dtype)


@pytest.mark.every_dot
def test_rows_of_any_magnitude(backend, rng):
    layout = LAYOUTS["dense"](rng)
    for size in 0, 1e-28, 1e36:
        check_packed(backend, rng, layout, normal(rng, (2, 80), "float32", 0, size), True)


@pytest.mark.every_dot
@pytest.mark.parametrize("int8", [False, True])
def test_what_is_not_finite_stays_in_its_row(backend, rng, int8):
    layout, x = Layout.of([[1]], (80, 32), (3, 0)), normal(rng, (9, 77), "float32")
    inputs = {"tiles": tiles_of(layout, np.ones((77, 32), "int8" if int8 else "float32"))[0]}
    inputs |= {"scales": np.ones(32, np.float32)} if int8 else {}
    attributes = {"layout": layout.encode(), "activation": "relu"}
    clean = backend.run("PackedMatmul", {"x": x, **inputs}, attributes)["y"]
    x[1, 0], x[4, 76], x[8, 40] = np.nan, np.inf, -np.nan
    y = backend.run("PackedMatmul", {"x": x, **inputs}, attributes)["y"]
    bad = np.isin(range(9), [1, 4, 8])
    assert not np.isfinite(y[bad]).any() and np.array_equal(y[~bad], clean[~bad])


@pytest.mark.parametrize("int8", [False, True])
def test_nothing_to_multiply(backend, rng, int8):
    for layout, rows in (
        (Layout.of([[0, 0]], 16), 3),
        (Layout.of(np.zeros((0, 2)), 16), 3),
        (Layout.of([[1]], 16), 0),
    ):
        check_packed(
            backend, rng, layout, normal(rng, (rows, layout.shape[0]), "float32"), int8, "same"
        )


SIZES = {
    "uneven": ([3, 0, 70, 1, 0, 17], 91),
    "short": ([0, 5, 9], 20),
    "many": ([1, 0, 2] * 14, 42),
    "long": ([300, 20], 320),
    "empty": ([0, 0], 0),
    "none": ([], 4),
}


@pytest.mark.parametrize(
    "case",
    pairwise(
        sizes=list(SIZES),
        shape=[(64, 48), (37, 21), (280, 16), (1, 70), (270, 100)],
        dtype=DTYPES,
        transpose=[False, True],
        bias=[None, "same", "float32"],
        activation=["none", "silu"],
    ),
    ids=case_id,
)
def test_groups_and_their_gradient(backend, rng, case):
    (sizes, rows), shape, dtype = SIZES[case["sizes"]], case["shape"], case["dtype"]
    inputs, outputs = shape[::-1] if case["transpose"] else shape
    arrays = present(
        x=normal(rng, (rows, inputs), dtype),
        weights=normal(rng, (len(sizes), *shape), dtype, 0, inputs**-0.5),
        group_sizes=np.int64(sizes),
        bias=parameter(rng, (len(sizes), outputs), dtype, case["bias"]),
    )
    arrays["x"][sum(sizes) :] = arrays["weights"][np.int64(sizes) == 0] = np.nan
    pair = {"a": normal(rng, (rows, shape[0]), dtype), "b": normal(rng, (rows, shape[1]), dtype)}
    pair["a"][sum(sizes) :], pair["group_sizes"] = np.nan, np.int64(sizes)
    options = {name: case[name] for name in ("transpose", "activation")}
    layout = {"layout": Layout.of([[1]], shape).encode()}
    exact = dense.grouped_matmul(**arrays, **options) | dense.grouped_matmul_grad(**pair)
    for tf32 in [False, True] if dtype == "float32" and backend.has_tf32 else [False]:
        attributes = {**layout, **options, "keep_preactivation": True}
        results = backend.run("GroupedMatmul", arrays, attributes, tf32=tf32)
        results |= backend.run("GroupedMatmulGrad", pair, layout, tf32=tf32)
        for name, actual in results.items():
            assert_close(actual, exact[name], name, tf32 and TOLERANCE_TF32)


@pytest.mark.parametrize("transpose", [False, True])
@pytest.mark.parametrize("shape", [(256, 256), (263, 290), (520, 65)], ids=str)
def test_float32_groups_across_the_edges_of_slabs(backend, rng, shape, transpose):
    """A slab is 256 by 256, and is staged from 31 rows on. These results have no preactivation."""
    sizes = np.int64([1, 5, 0, 7, 30, 31])
    inputs, outputs = shape[::-1] if transpose else shape
    arrays = {
        "x": normal(rng, (sizes.sum(), inputs), "float32"),
        "weights": normal(rng, (len(sizes), *shape), "float32", 0, inputs**-0.5),
        "group_sizes": sizes,
        "bias": normal(rng, (len(sizes), outputs), "float32"),
    }
    options = {"transpose": transpose, "activation": "relu"}
    layout = {"layout": Layout.of([[1]], shape).encode()}
    results = backend.run("GroupedMatmul", arrays, layout | options)
    assert_close(results["y"], dense.grouped_matmul(**arrays, **options)["y"])


@pytest.mark.parametrize("int8", [False, True])
@pytest.mark.parametrize("name", SIZES)
def test_packed_groups(backend, rng, name, int8):
    (sizes, rows), layout = SIZES[name], Layout.random(rng, (3, 2), (16, 32), 0.6, (2, 5))
    x = normal(rng, (rows, layout.shape[0]), "float32")
    check_packed(backend, rng, layout, x, int8, "same", "relu", np.int64(sizes))


@pytest.mark.parametrize(
    ("sizes", "cut", "message"),
    [
        ([4, -2, 3], [4, 0, 3], "is negative"),
        ([4, 2**63 - 1, 2**63 - 1], [4, 5, 0], "at most the 9"),
    ],
)
def test_bad_sizes_are_refused_or_cut_to_the_rows(backend, rng, sizes, cut, message):
    x, weights = normal(rng, (9, 16), "float32"), normal(rng, (3, 16, 16), "float32")
    layout = {"layout": Layout.of([[1]], 16).encode()}
    for op, inputs, exact in (
        ("GroupedMatmul", {"x": x, "weights": weights}, dense.grouped_matmul(x, weights, cut)),
        (
            "PackedMatmul",
            {"x": x, "tiles": weights[:, None]},
            dense.grouped_matmul(x, weights, cut),
        ),
        ("GroupedMatmulGrad", {"a": x, "b": x}, dense.grouped_matmul_grad(x, x, cut)),
    ):
        inputs["group_sizes"] = np.int64(sizes)
        if isinstance(backend, Cpu):
            with pytest.raises(ValueError, match=message):
                backend.run(op, inputs, layout)
        else:
            ((name, actual),) = backend.run(op, inputs, layout).items()
            assert_close(actual, exact[name])
