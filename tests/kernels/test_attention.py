"""Attention and its gradients."""

import ml_dtypes
import numpy as np
import pytest

from . import dense_attention as dense
from .backends import Cpu, launches
from .checks import (
    DTYPES,
    TOLERANCE_TF32,
    TOLERANCES,
    assert_close,
    case_id,
    normal,
    pairwise,
    present,
)
from .dense_attention import band, bitmap, chunked, global_, random_blocks, strided

each_dtype = pytest.mark.parametrize("dtype", DTYPES)
_cells = np.random.default_rng(0).random((260, 260)) < 0.3
_cells[:64, 64:160], _cells[96:200, :70] = False, True
MASKS = {
    "none": None,
    "causal": band(),
    "window": band(-37, 5),
    "disjoint": band(-9, -3) & band(2, 8),
    "chunked": chunked(70),
    "neighbouring chunks": chunked(48, 1),
    "strided": strided(150, 70) | strided(7, 2) & band(-20, 20),
    "longformer": band(-10, 10) | global_(3),
    "random": random_blocks(2, 24, 5),
    "random among all": random_blocks(2, 24, 5, "all"),
    "random among earlier": random_blocks(2, 24, 5, "earlier") & band(),
    "blocks": bitmap(_cells[60:67, 60:67] | np.eye(7, dtype=bool), 48),
    "elements": bitmap(_cells, 1, nested=True) & band(),
    "per head": [band(), chunked(32) | global_(70)],
}


def check_attention(
    backend,
    rng,
    dtype,
    mask=None,
    lengths=(70, 70),
    batch=1,
    heads=(2, 2),
    sizes=(32, 32),
    scale=None,
    dropout=0.0,
    offset=False,
    soft_cap=0.0,
    kept=None,
    dlogsumexp=None,
    **optional,
):
    """Checks both passes, and gives their results. `optional` holds the op's optional inputs."""
    shapes = [(lengths[n > 0], heads[n > 0], sizes[n > 1]) for n in range(3)]
    q, k, v = (normal(rng, (batch, *shape), dtype) for shape in shapes)
    doutput = normal(rng, (*q.shape[:3], sizes[1]), dtype)
    inputs = present(
        query=q, key=k, value=v, seed=np.int64([3, -4]) if dropout else None, **optional
    )
    hiding = {
        name: inputs[name] for name in ("key_mask", "segment_ids", "query_offset") if name in inputs
    }
    shape = (batch, heads[0], *lengths)
    kept = (
        dense.visible(mask, shape, **hiding)
        if kept is None
        else kept & dense.visible(None, shape, **hiding)
    )
    exact = dense.attention(
        q,
        k,
        v,
        kept,
        doutput,
        scale,
        inputs.get("bias"),
        dropout,
        inputs.get("seed"),
        soft_cap,
        dlogsumexp,
    )
    attributes = {
        "mask": dense.mask_words(mask).tobytes() if mask else b"",
        "dropout": dropout,
        "soft_cap": soft_cap,
    }
    attributes |= {} if scale is None else {"scale": scale, "scale_by_size": False}
    for tf32 in [True, False] if dtype == "float32" and backend.has_tf32 else [False]:
        results = backend.run("Attention", inputs, attributes, offset=offset, tf32=tf32)
        given = {**inputs, **results, **present(doutput=doutput, dlogsumexp=dlogsumexp)}
        results |= backend.run("AttentionGrad", given, attributes, offset=offset, tf32=tf32)
        tolerance = TOLERANCE_TF32 if tf32 else TOLERANCES[dtype]
        logsumexp = dense.wide(results.pop("logsumexp")).sum(axis=-1)
        np.testing.assert_allclose(logsumexp, exact["logsumexp"], rtol=tolerance, atol=tolerance)
        for name, actual in results.items():
            # A softmax over one key, or a bias that all keys share, has a gradient that cancels.
            cancels = kept.any() and abs(exact[name]).max(initial=0) < 1e-9
            assert_close(actual, exact[name], f"{name} ({tf32=})", tolerance, floor=float(cancels))
    return results


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("mask", MASKS)
def test_masks(backend, rng, mask, dtype):
    check_attention(backend, rng, dtype, MASKS[mask], (200, 259), heads=(2, 1), sizes=(16, 16))


@pytest.mark.every_chip
@each_dtype
@pytest.mark.parametrize("sizes", [(64, 64), (128, 128), (3, 70), (256, 136)], ids=str)
def test_head_sizes(backend, rng, sizes, dtype):
    bias = normal(rng, (70, 131), dtype) if sizes[0] == 3 else None
    check_attention(
        backend, rng, dtype, band(high=70), (70, 131), heads=(1, 1), sizes=sizes, bias=bias
    )


@pytest.mark.parametrize(
    "case",
    pairwise(
        dtype=DTYPES,
        mask=["none", "window", "random", "elements"],
        lengths=[(1, 150), (130, 130), (67, 33)],
        heads=[(1, 1), (4, 2)],
        sizes=[(32, 32), (72, 24), (5, 5)],
        scale=[None, -0.1],
        dropout=[0.0, 0.25],
        padding=[False, True],
        segments=[False, True],
        query_offset=[None, 61, -9],
        bias=[None, "same", "float32"],
        offset=[False, False, True],
    ),
    ids=case_id,
)
def test_options(backend, rng, case):
    case = dict(case)
    keys, dtype = case["lengths"][1], case["dtype"]
    if case.pop("padding"):
        case["key_mask"] = np.stack([rng.random(keys) < 0.8, np.arange(keys) < keys // 3])
    if case.pop("segments"):
        case["segment_ids"] = np.stack([np.arange(keys) // 70 + 2**40, rng.integers(-1, 2, keys)])
    if case["query_offset"]:
        if case["mask"] == "elements":  # a table has no negative positions
            case["query_offset"] = abs(case["query_offset"])
        case["query_offset"] = np.array(case["query_offset"], np.int64)
    if case["bias"]:
        shape = (case["heads"][0], *case["lengths"])
        case["bias"] = normal(rng, shape, dtype if case["bias"] == "same" else "float32")
    check_attention(backend, rng, **case | {"mask": MASKS[case["mask"]]}, batch=2)


@pytest.mark.parametrize(
    "shape", [(2, 2, 70, 66), (2, 1, 1, 66), (2, 1, 66), (66,), (70, 1), ()], ids=str
)
def test_bias_shapes(backend, rng, shape):
    bias = normal(rng, shape, "float32")
    check_attention(backend, rng, "float32", band(), (70, 66), 2, sizes=(8, 8), bias=bias)


def test_a_bias_of_minus_infinity_masks(backend, rng):
    bias = np.where(_cells[:70, :140], 0, -np.inf).astype("float32")
    bias[5] = -np.inf
    results = check_attention(backend, rng, "float16", lengths=(70, 140), bias=bias)
    assert not results["output"][:, 5].any()


@pytest.mark.parametrize(
    ("dtype", "huge"),
    [("float32", -1e9), *((t, ml_dtypes.finfo(t).min) for t in ("float32", "bfloat16"))],
)
def test_a_huge_bias_on_a_whole_row_weighs_its_keys_alike(backend, rng, dtype, huge):
    inputs = {name: normal(rng, (1, 40, 1, 8), dtype) for name in ("query", "key", "value")}
    inputs["bias"] = np.full((40, 40), huge, dtype)
    results = backend.run("Attention", inputs)
    mean = dense.wide(inputs["value"]).mean(axis=1, keepdims=True)
    assert_close(results["output"], mean.repeat(40, axis=1))
    grads = backend.run("AttentionGrad", {**inputs, **results, "doutput": inputs["value"]})
    assert_close(grads["dvalue"], mean.repeat(40, axis=1))
    assert all(np.isfinite(dense.wide(array)).all() for array in (results | grads).values())


@each_dtype
def test_a_huge_bias_on_some_keys_hides_them(backend, rng, dtype):
    bias = np.where(_cells[:70, :140], 0, ml_dtypes.finfo(dtype).min).astype(dtype)
    bias[:, :66], bias[:, -8:] = ml_dtypes.finfo(dtype).min, 0  # so a row's peak starts out huge
    check_attention(backend, rng, dtype, lengths=(70, 140), heads=(1, 1), bias=bias)


def test_a_bias_that_float32_can_add_to_leaves_the_softmax_alone(backend, rng):
    bias = np.full((40, 40), -3e4, "float16")
    check_attention(backend, rng, "float16", lengths=(40, 40), bias=bias)


_keys = np.arange(150)
# What hides the keys from 101 on, and from how many queries.
HIDING = {
    "padding": (None, {"key_mask": _keys[None] < 101}, 150, 150),
    "cache": (band(), {"query_offset": np.array(100)}, 1, 1),
    "future": (band(), {}, 150, 101),
    "segment": (None, {"segment_ids": _keys[None] // 101}, 150, 101),
}


@pytest.mark.every_chip
@each_dtype
@pytest.mark.parametrize("spoiled", ["key", "value"])
@pytest.mark.parametrize("how", HIDING)
def test_a_hidden_nan_reaches_only_the_queries_that_see_it(backend, rng, how, spoiled, dtype):
    mask, hiding, queries, spared = HIDING[how]
    size = 72 if how == "future" else 16
    lengths = {"query": queries, "key": 150, "value": 150, "doutput": queries}
    arrays = {name: normal(rng, (1, length, 1, size), dtype) for name, length in lengths.items()}
    kept = dense.visible(mask, (1, 1, queries, 150), **hiding)
    exact = dense.attention(**arrays, kept=kept, bias=np.zeros((queries, 150)))
    doutput = arrays.pop("doutput")
    arrays[spoiled][0, 101:, 0, 9] = [np.nan, *np.resize([np.inf, -np.inf, np.nan], 48)]
    inputs = {**arrays, **hiding, "bias": np.zeros((queries, 150), "float32")}
    attributes = {"mask": dense.mask_words(mask).tobytes() if mask else b""}
    results = backend.run("Attention", inputs, attributes)
    results |= backend.run("AttentionGrad", {**inputs, **results, "doutput": doutput}, attributes)
    assert np.isnan(dense.wide(results["output"][0, spared:, 0, 9])).all()
    assert np.isnan(dense.wide(results["dquery"][0, spared:])).all()
    # The keys of a query that sees a NaN get one too.
    keys = {"future": 0, "segment": 101}.get(how, 150)
    for name, count in {"output": spared, "dquery": spared, "dkey": keys, "dvalue": keys}.items():
        assert_close(results[name][:, :count], exact[name][:, :count], name)
    assert_close(results["dbias"][:spared], exact["dbias"][:spared], "dbias", TOLERANCES[dtype])


@pytest.mark.parametrize("offset", [-1, 25, 2**40])
def test_queries_past_a_table_are_refused_or_nan(backend, rng, offset):
    inputs = {name: normal(rng, (1, 8, 1, 8), "float16") for name in ("query", "key", "value")}
    inputs["query_offset"] = np.array(offset)
    attributes = {"mask": dense.mask_words(bitmap(_cells[:4, :4], 8) | band()).tobytes()}
    if isinstance(backend, Cpu):
        with pytest.raises(ValueError, match=f"positions 0 to 31, got 8 .* query_offset {offset};"):
            backend.run("Attention", inputs, attributes)
    else:
        output, at = backend.run("Attention", inputs, attributes)["output"], np.arange(8) + offset
        assert (((at < 0) | (at > 31)) == np.isnan(output[0, :, 0]).T).all()


def test_a_table_of_empty_full_and_partial_regions(backend, rng):
    cells = np.zeros((1100, 3100), bool)
    cells[:1024, 1024:2048], cells[1024:, 2040:2100], cells[::3, 3080] = True, True, True
    mask, at = bitmap(cells, 1, nested=True), np.array(990)
    check_attention(backend, rng, "float16", mask, (70, 3100), 1, (1, 1), (8, 8), query_offset=at)


@each_dtype
def test_empty_block_rows(backend, rng, dtype):
    results = check_attention(
        backend, rng, dtype, bitmap(np.array([[1, 0], [0, 0]], bool), 64), (128, 128)
    )
    assert not any(array[:, 64:].any() for array in results.values())


def test_partial_last_block(backend, rng):
    bias = normal(rng, 1025, "bfloat16")
    check_attention(
        backend, rng, "bfloat16", band(), (1025, 1025), heads=(1, 1), sizes=(8, 8), bias=bias
    )


@pytest.mark.parametrize("lengths", [(40, 4500), (4500, 40)], ids=str)
def test_walks_of_many_tiles(backend, rng, lengths):
    mask = (
        strided(1500, 30) | random_blocks(1, 8, 0) & band(-3000, 3000) | global_(2) & band(-99, 99)
    )
    check_attention(backend, rng, "float16", mask, lengths, heads=(2, 1), sizes=(8, 8))


@pytest.mark.parametrize(("batch", "lengths"), [(0, (5, 5)), (2, (0, 5)), (2, (5, 0))], ids=str)
def test_empty_inputs(backend, rng, batch, lengths):
    bias = normal(rng, lengths[1], "float32")
    check_attention(backend, rng, "float16", band(), lengths, batch, bias=bias)


@pytest.mark.slow
def test_a_batch_past_the_grid_limit(backend, rng):
    check_attention(backend, rng, "bfloat16", band(), (3, 3), 65536, (1, 1), (8, 8))


@pytest.mark.every_chip
@pytest.mark.parametrize("size", [64, 72, 128])
def test_the_fast_kernel_runs_wherever_it_fits(backend, rng, size):
    """From compute capability 8.0 on, no chip has less shared memory than 8.6."""
    with launches(backend) as names:
        check_attention(backend, rng, "float16", sizes=(size, size))
    assert sum("resident" in name for name in names) == (3 if backend.capability >= 80 else 0)


@pytest.mark.parametrize("splits", [2, 7])
def test_any_split_of_the_keys(backend, rng, splits):
    with backend.tuned(splits=splits):
        check_attention(backend, rng, "bfloat16", lengths=(2, 200))


def damaged(index, value, nested=False):
    words = dense.mask_words(bitmap(_cells[:9, :9], 4, nested) & chunked(4))
    words[index] = value
    return words.tobytes()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"query": (2, 9, 8)}, r"query must be \[batch, length, heads, size\]"),
        ({"key": (2, 9, 2, 7)}, r"key must have shape \[2, 9, 2, 8\]"),
        ({"query": (2, 9, 3, 8)}, "must divide the 3 heads"),
        ({"value": (2, 9, 2, 257)}, "from 0 to 256, got 257"),
        ({"bias": (3, 9)}, "bias must broadcast"),
        ({"dropout": 0.5}, "needs a seed"),
        ({"mask": dense.mask_words([band()] * 3).tobytes()}, "for 3 heads"),
        ({"mask": dense.mask_words(bitmap(_cells[:2, :2], 4)).tobytes()}, "covers up to 8"),
        ({"mask": damaged(1, 3)}, "format version 3"),
        ({"mask": damaged(3, 2**30)}, "do not match its header"),
        ({"mask": damaged(7, 0)}, "lacks an operand"),
        ({"mask": damaged(9, 999)}, "bitmap lies outside"),
        ({"mask": damaged(12, 0)}, "size must be from 1"),
        ({"mask": damaged(15, 12)}, "node of kind 12"),
        ({"mask": damaged(-1, 4)}, "tiles lie outside"),
        ({"mask": damaged(-1, 36, nested=True)}, "tiles lie outside"),
        ({"mask": damaged(-9, 1028, nested=True)}, "tiles lie outside"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_arguments(native, change, message):
    given = dict.fromkeys(("query", "key", "value"), (2, 9, 2, 8)) | change
    inputs = {n: ("float32", given.pop(n)) for n in ("query", "key", "value", "bias") if n in given}
    with pytest.raises(ValueError, match=message):
        native.Call("Attention", given, inputs)
