"""Masks and offsets that are tensors, the soft cap, and the log-sum-exp."""

import contextlib

import numpy as np
import pytest
import tensorflow as tf

import tf_blocksparse as bs
from kernels import dense_attention as dense
from kernels.checks import assert_close, normal
from tf_blocksparse.masks import Causal, Dynamic, PerHead, RandomBlocks, Window

from .harness import calls

_draw = np.random.default_rng(0).random
PAIRS, BLOCKS, KEYS = _draw((2, 1, 20, 70)) < 0.5, _draw((2, 3, 9)) < 0.5, _draw(6) < 0.5
PAIRS[0, 0, 3] = False
i, j = np.ogrid[:20, :70]
BY_BLOCKS, BY_KEYS = BLOCKS[:, i // 8, j // 8], KEYS[j // 12]
OFFSETS = np.array([50, 7])
AT = i + OFFSETS[:, None, None, None]
DRAWN = RandomBlocks(2, 8)
# From the tensors to the keywords, and the pairs that those keep.
CASES = {
    "tensor": (lambda pairs, **_: {"mask": pairs}, PAIRS),
    "blocks": (
        lambda blocks, **_: {"mask": Dynamic(blocks, 8) & Window(70, 30)},
        BY_BLOCKS & (j <= i + 30),
    ),
    "two sizes": (
        lambda blocks, keys, **_: {"mask": Dynamic(blocks, 8) & Dynamic(keys, 12) | Window(0)},
        BY_BLOCKS & BY_KEYS | (i == j),
    ),
    "by head": (
        lambda pairs, **_: {"mask": PerHead([Dynamic(pairs), Causal()])},
        np.concatenate(np.broadcast_arrays(PAIRS, j <= i), 1),
    ),
    "offsets": (
        lambda offsets, **_: {"mask": Causal() & DRAWN, "query_offset": offsets},
        np.stack([(Causal() & DRAWN).to_dense(20, 70, query_offset=n)[None] for n in OFFSETS]),
    ),
    "segments": (
        lambda offsets, **_: {"segment_ids": np.repeat(j // 25, 2, 0), "query_offset": offsets},
        j // 25 == AT // 25,
    ),
}
TENSORS = {"pairs": PAIRS, "blocks": BLOCKS, "keys": KEYS, "offsets": OFFSETS}


def data(rng):
    return [normal(rng, (2, length, 2, 8), "float32") for length in (20, 70, 70, 20)]


@pytest.mark.parametrize("way", ["eager", "function", "xla", "portable"])
@pytest.mark.parametrize("name", CASES)
def test_results_and_gradients(name, way, rng):
    (keywords, kept), (*inputs, dy) = CASES[name], data(rng)
    dlse = normal(rng, (2, 20, 2), "float32")

    def run(inputs, tensors):
        with tf.GradientTape() as tape:
            tape.watch(inputs)
            results = bs.attention(*inputs, **keywords(**tensors), soft_cap=2.0, return_lse=True)
        return [*results, *tape.gradient(results, inputs, (tf.constant(dy), tf.constant(dlse)))]

    arguments = tf.nest.map_structure(tf.constant, [inputs, TENSORS])
    if way != "eager":
        run = tf.function(run, jit_compile=way == "xla", autograph=False)
    with calls() as ran, bs.portable() if way == "portable" else contextlib.nullcontext():
        y, lse, *gradients = (result.numpy() for result in run(*arguments))
    assert set(ran) == (set() if way == "portable" else {"Attention", "AttentionGrad"})
    exact = dense.attention(*inputs, kept, dy, soft_cap=2.0, dlogsumexp=dlse.swapaxes(1, 2))
    sighted = np.broadcast_to(kept.any(-1), (2, 2, 20))
    np.testing.assert_allclose(
        lse.swapaxes(1, 2), np.where(sighted, exact["logsumexp"], -np.inf), atol=1e-5
    )
    for actual, key in zip([y, *gradients], ("output", "dquery", "dkey", "dvalue"), strict=True):
        assert_close(actual, exact[key], key)
    if (mask := keywords(**TENSORS).get("mask")) is not None and getattr(mask, "_dynamics", ()):
        assert np.array_equal(*np.broadcast_arrays(mask.to_dense(20, 70), kept))


def test_results_over_separate_keys_merge(rng):
    q, k, v, _ = data(rng)
    whole = bs.attention(q, k, v, Causal())
    parts = [
        bs.attention(q, k[:, a:b], v[:, a:b], Causal(), query_offset=-a, return_lse=True)
        for a, b in ((0, 9), (9, 70))
    ]
    shares = tf.nn.softmax([lse for _, lse in parts], 0)[..., None]
    assert_close(tf.reduce_sum(shares * [y for y, _ in parts], 0).numpy(), whole.numpy())


def test_one_trace_serves_every_mask_and_length(rng):
    specs = [tf.TensorSpec([None, None, 2, 8])] * 3 + [tf.TensorSpec(None, tf.bool)]
    serve = tf.function(bs.attention).get_concrete_function(*specs)
    *inputs, dy = data(rng)
    for kept in PAIRS, PAIRS[1, 0], PAIRS[:, :, :1]:
        y = serve(*map(tf.constant, [*inputs, kept]))
        assert_close(y.numpy(), dense.attention(*inputs, kept, dy)["output"])


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        (lambda: {"mask": PAIRS * 1.0}, "must be boolean, got float64"),
        (lambda: {"mask": PAIRS[None]}, "must broadcast"),
        (lambda: {"mask": Dynamic(BLOCKS, 4)}, r"\[2, 2, 5, 18\] for blocks of 4"),
        (lambda: {"mask": Dynamic(BLOCKS, 8).get_config()}, "cannot be saved"),
        (lambda: {"soft_cap": 0}, "soft_cap must be positive"),
        (lambda: {"query_offset": [1, 2, 3]}, "query_offset must"),
    ],
)
def test_bad_arguments(keywords, message, rng):
    with pytest.raises((TypeError, ValueError, tf.errors.InvalidArgumentError), match=message):
        bs.attention(*data(rng)[:3], **keywords())
