"""Sparsity that is known only at run time: tensor masks, groups of rows and experts."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import tensorflow as tf

import tf_blocksparse as bs
from benchmarks import harness, peers
from benchmarks.harness import Baseline, Line, Row, normal, traced
from benchmarks.machine import peak_flops

TITLE = "Tensor masks and experts"
WIDTH, HIDDEN, EXPERTS, TOP_K = 512, 256, 64, 4
GROUPS = 48  # of `grouped_matmul`


def _exact_attention(q: tf.Tensor, k: tf.Tensor, v: tf.Tensor, kept: Any) -> tf.Tensor:
    """`kept` is `[heads or 1, queries, keys]`."""
    heads = []
    for head in range(q.shape[2]):
        own = [tf.cast(x[0, :, head], tf.float64) for x in (q, k, v)]
        scores = tf.matmul(own[0], own[1], transpose_b=True) / q.shape[3] ** 0.5
        heads.append(tf.nn.softmax(tf.where(kept[head % len(kept)], scores, -np.inf)) @ own[2])
    return tf.stack(heads, 1)[None]


def _chosen_blocks(rounds: int) -> list[Line]:
    length, heads, size, block = 4096, 8, 64, 64
    q, k, v = (normal([1, length, heads, size]) for _ in range(3))
    scores = normal([1, heads, length // block, length // block])
    keep = scores >= tf.math.top_k(scores, length // block // 8).values[..., -1:]

    def flex(torch: Any, *tensors: Any) -> harness.Run:
        from torch.nn.attention.flex_attention import BlockMask, flex_attention

        compiled = torch.compile(flex_attention)
        inputs, chosen = (
            [x.transpose(1, 2).contiguous() for x in tensors],
            torch.tensor(keep.numpy()),
        )

        def run() -> Any:
            counts = chosen.sum(-1, dtype=torch.int32)
            order = chosen.int().argsort(dim=-1, descending=True, stable=True).int()
            mask = BlockMask.from_kv_blocks(counts, order, BLOCK_SIZE=block)
            return compiled(*inputs, block_mask=mask)

        return run

    baselines = [
        Baseline("no mask", traced(bs.attention, q, k, v), 6, same_result=False),
        *peers.pytorch("FlexAttention, compiled", flex, [q, k, v], 1, lambda y: y.transpose(1, 2)),
    ]
    return harness.compare(
        traced(lambda: bs.attention(q, k, v, bs.masks.Dynamic(keep, block))),
        baselines,
        rounds,
        exact=[_exact_attention(q, k, v, keep[0].numpy().repeat(block, 1).repeat(block, 2))],
        tolerance=1e-5,
        traffic=harness.moving(4 * length * heads * size, 3),
        arithmetic=4 * length**2 * heads * size / 8 / peak_flops("float32"),
    )


def _causal_tensor(rounds: int) -> list[Line]:
    length, heads, size = 2048, 8, 64
    q, k, v = (normal([1, length, heads, size]) for _ in range(3))
    keep = tf.constant(np.tri(length, dtype=bool)[None, None])
    return harness.compare(
        traced(bs.attention, q, k, v, keep),
        [Baseline("`Causal()`", traced(lambda: bs.attention(q, k, v, bs.masks.Causal())), 0.85)],
        rounds,
        exact=[_exact_attention(q, k, v, keep[0])],
        tolerance=1e-5,
        traffic=harness.moving(4 * length * heads * size, 3),
        arithmetic=2 * length**2 * heads * size / peak_flops("float32"),
    )


def _grouped(gradients: bool, rounds: int) -> list[Line]:
    rng, rows = np.random.default_rng(0), 4096
    sizes = rng.multinomial(rows, rng.dirichlet([2] * GROUPS))
    x, weights = normal([rows, WIDTH]), normal([GROUPS, WIDTH, HIDDEN], stddev=WIDTH**-0.5)
    upstream = [normal([rows, HIDDEN])] * gradients
    wrap: Callable[..., Any] = harness.with_gradients if gradients else lambda function: function

    def loop(x: tf.Tensor, weights: tf.Tensor) -> tf.Tensor:
        pairs = zip(tf.split(x, sizes), tf.unstack(weights), strict=True)
        return tf.concat([part @ matrix for part, matrix in pairs], 0)

    packed, products = bs.prepack(weights[0]), 3 if gradients else 1
    dense = traced(lambda: bs.matmul(x, packed))
    target = 0.7 if gradients else 0.9
    return harness.compare(
        traced(
            wrap(lambda x, weights: bs.grouped_matmul(x, weights, sizes)), x, weights, *upstream
        ),
        [
            Baseline(
                "a packed dense product's rate", dense, target, same_result=False, work=products
            )
        ],
        rounds,
        exact=harness.in_float64(wrap(loop), x, weights, *upstream),
        tolerance=1e-5,
        traffic=harness.moving(2 * int(tf.size(weights)) * products, 1),
        arithmetic=2 * rows * WIDTH * HIDDEN * products / peak_flops("float32"),
    )


def _loop(x: tf.Tensor, router: Any, *matrices: Any) -> tf.Tensor:
    """With a variable for each expert's gate, up and down, so that nothing is sliced."""
    shares, experts = tf.math.top_k(tf.nn.softmax(x @ router), TOP_K)
    shares /= tf.reduce_sum(shares, -1, keepdims=True)
    experts = tf.reshape(experts, [-1])
    slots = tf.dynamic_partition(tf.range(tf.size(experts)), experts, EXPERTS)
    results = []
    for expert, own in enumerate(slots):
        gate, up, down = matrices[expert::EXPERTS]
        rows = tf.gather(x, own // TOP_K)
        results.append((tf.nn.silu(rows @ gate) * (rows @ up)) @ down)
    rows = tf.reshape(tf.dynamic_stitch(slots, results), [-1, TOP_K, WIDTH])
    return tf.reduce_sum(rows * shares[..., None], 1)


def _experts(tokens: int, training: bool, target: float, rounds: int) -> list[Line]:
    layer, x = bs.layers.MixtureOfExperts(EXPERTS, HIDDEN, TOP_K), normal([tokens, WIDTH])
    layer.build(x.shape)
    parts = [part for each in (layer.gate, layer.up, layer.down) for part in tf.unstack(each)]
    variables = [tf.Variable(value) for value in (layer.router, *parts)]

    def step(function: Callable[[], tf.Tensor], sources: list[Any]) -> harness.Run:
        def both() -> Any:
            with tf.GradientTape() as tape:
                tape.watch(x)
                y = function()
            return y, [tf.convert_to_tensor(g) for g in tape.gradient(y, [x, *sources], x)]

        run = traced(both if training else lambda: (function(), []))
        return lambda: run()[0]

    read = min(EXPERTS, tokens * TOP_K) * 3 * WIDTH * HIDDEN
    return harness.compare(
        step(lambda: layer(x), layer.trainable_weights),
        [
            Baseline(
                "a loop over `tf.dynamic_partition`",
                step(lambda: _loop(x, *variables), variables),
                target,
            )
        ],
        rounds,
        exact=harness.in_float64(_loop, x, *variables),
        tolerance=1e-5,
        traffic=harness.moving(2 * read, 1),
        arithmetic=6 * tokens * TOP_K * WIDTH * HIDDEN * (1 + 2 * training) / peak_flops("float32"),
    )


def rows() -> Iterator[Row]:
    yield Row("dynamic attention 1x4096x8x64 an eighth of its blocks", _chosen_blocks)
    yield Row("dynamic attention 1x2048x8x64 causal as a tensor", _causal_tensor)
    for gradients in False, True:
        name = f"grouped_matmul 4096 rows 48x512x256 {'gradients' if gradients else 'forward'}"
        yield Row(name, functools.partial(_grouped, gradients))
    for tokens, training, target in (1024, False, 1.4), (1024, True, 1.4), (1, False, 4):
        name = f"experts 64x256 top 4 tokens={tokens} {'training' if training else 'forward'}"
        yield Row(name, functools.partial(_experts, tokens, training, target))
