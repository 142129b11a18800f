"""Attention under masks and offsets that are tensors, with a cap, and with its keys split."""

import numpy as np
import pytest

from . import dense_attention as dense
from .checks import DTYPES, case_id, normal, pairwise, present
from .dense_attention import band, dynamic
from .test_attention import check_attention


def draw(rng, shape, size, lengths):
    """A tensor mask, with empty and full regions, and its pairs."""
    blocks = [
        -(-length // size) if whole else 1 for whole, length in zip(shape[2:], lengths, strict=True)
    ]
    keep = rng.random((*shape[:2], *blocks)) < 0.4
    keep[..., : blocks[0] // 2, : blocks[1] // 3] = False
    keep[..., (blocks[0] + 1) // 2 :, blocks[1] // 2 :] = True
    i, j = (
        np.minimum(np.arange(n) // size, count - 1)
        for n, count in zip(lengths, blocks, strict=True)
    )
    return keep, keep[..., i[:, None], j]


@pytest.mark.parametrize(
    "case",
    pairwise(
        dtype=["float32", "bfloat16"],
        size=[1, 5, 32, 48, 64],
        shape=[(2, 4, True, True), (1, 1, True, True), (2, 1, False, True), (1, 4, True, False)],
        lengths=[(1, 150), (130, 197), (3, 33)],
        padding=[False, True],
    ),
    ids=case_id,
)
def test_a_tensor_mask(backend, rng, case):
    lengths = case["lengths"]
    keep, kept = draw(rng, case["shape"], case["size"], lengths)
    key_mask = rng.random((2, lengths[1])) < 0.8 if case["padding"] else None
    options = {"kept": kept, "keep": keep[None], **present(key_mask=key_mask)}
    check_attention(
        backend, rng, case["dtype"], dynamic(case["size"]), lengths, 2, (4, 2), (16, 16), **options
    )


def test_tensor_masks_combine_with_formulas_and_ignore_the_offset(backend, rng):
    lengths, shape = (70, 100), (1, 1, 70, 100)
    (first, a), (second, b) = (draw(rng, (2, 1, True, True), 8, lengths) for _ in range(2))
    window, causal = (dense.visible(m, shape, query_offset=30) for m in (band(-5), band()))
    masks = [dynamic(8) & band() | band(-5), dynamic(8, 1) & dynamic(8)]
    kept = np.concatenate([a & causal | window, b & a], 1)
    options = {"kept": kept, "keep": np.stack([first, second]), "query_offset": np.int64(30)}
    check_attention(backend, rng, "float32", masks, lengths, 2, **options)


def test_a_tensor_mask_of_another_shape_is_refused(backend):
    inputs = dict.fromkeys(("query", "key", "value"), np.zeros((2, 70, 2, 8), np.float32))
    attributes = {"mask": dense.mask_words(dynamic(32)).tobytes()}
    with pytest.raises(
        ValueError, match=r"\[2, 2, 3, 3\] for blocks of 32, got shape \[1, 1, 2, 3\]"
    ):
        backend.call("Attention", inputs | {"keep": np.ones((1, 1, 1, 2, 3), bool)}, attributes)
    with pytest.raises(ValueError, match="exactly when"):
        backend.call("Attention", inputs, attributes)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(("cap", "queries"), [(1.5, 70), (3000.0, 70), (0.5, 1)])
def test_a_soft_cap_comes_before_the_bias(backend, rng, cap, queries, dtype):
    bias = normal(rng, (2, queries, 90), dtype)
    check_attention(backend, rng, dtype, band(high=40), (queries, 90), soft_cap=cap, bias=bias)


@pytest.mark.parametrize("dtype", ["float32", "float16"])
@pytest.mark.parametrize("dropout", [0.0, 0.25])
def test_the_gradient_of_the_logsumexp(backend, rng, dropout, dtype):
    seed = normal(rng, (2, 2, 70), "float32")
    check_attention(backend, rng, dtype, band(high=-3), batch=2, dropout=dropout, dlogsumexp=seed)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("queries", [1, 5])
def test_decoding_with_an_offset_for_each_example(backend, rng, queries, dtype):
    offsets = np.int64([1090, 300, -9])
    ids = np.arange(1100)[None] // np.int64([[1100], [200], [1100]])
    options = {"query_offset": offsets, "segment_ids": ids}
    check_attention(backend, rng, dtype, band(), (queries, 1100), 3, (2, 1), (64, 72), **options)
