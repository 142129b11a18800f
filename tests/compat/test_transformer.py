import pickle

import numpy as np
import pytest
import tensorflow as tf

import tf_blocksparse as bs
from kernels.checks import normal
from ops.harness import MODES, assert_close
from tf_blocksparse.compat.transformer import BlocksparseTransformer

from .checks import check

SIZE, HEADS = 8, 2
SHARED = np.array([[1, 0, 0, 1], [0, 0, 0, 0], [1, 1, 1, 0]])
PER_HEAD = np.array([SHARED, [[1, 0, 0, 0], [1, 1, 0, 0], [0, 1, 0, 1]]])
each_layout = pytest.mark.parametrize("layout", [SHARED, PER_HEAD], ids=["shared", "per_head"])


def callback(shape, head, query_block, key_block, index):
    i, j = np.indices(shape)
    return ((i + 2 * j + head + index + query_block * key_block) % 3 > 0) & (i != 5)


def tiles(dense):
    return dense.reshape(len(dense), HEADS, 3, SIZE, 4, SIZE).swapaxes(3, 4)


def sample(dense, layout):
    present = np.broadcast_to(layout > 0, (HEADS, 3, 4))
    return tiles(dense)[:, present].reshape(len(dense), HEADS, -1, SIZE, SIZE)


def spread(blocks, layout):
    dense = np.zeros((len(blocks), HEADS, 3 * SIZE, 4 * SIZE), blocks.dtype)
    present = np.broadcast_to(layout > 0, (HEADS, 3, 4))
    tiles(dense)[:, present] = blocks.reshape(len(blocks), -1, SIZE, SIZE)
    return dense


def split(x):
    return x.reshape(*x.shape[:2], HEADS, -1)


def join(x):
    return x.reshape(*x.shape[:2], -1)


def visible(layout):
    masks = [
        [callback((SIZE, SIZE), head, *at, index) for index, at in enumerate(np.argwhere(table))]
        for head, table in enumerate(layout.reshape(-1, 3, 4))
    ]
    return spread(np.broadcast_to(masks, (1, HEADS, 5, SIZE, SIZE)), layout)


def softmax(z, kept):
    weights = np.exp(z - z.max(-1, keepdims=True)) * kept
    return weights / np.maximum(weights.sum(-1, keepdims=True), 1e-300)


def attend(q, k, v, kept):
    weights = softmax(0.3 * np.einsum("bqhd,bkhd->bhqk", split(q), split(k)), kept)
    return join(np.einsum("bhqk,bkhd->bqhd", weights, split(v)))


def sequences(rng, dtype="float32"):
    shapes = {"q": (3, 24, 10), "k": (3, 32, 10), "v": (3, 32, 12)}
    return {name: normal(rng, shape, dtype) for name, shape in shapes.items()}


@pytest.mark.parametrize(("layout", "vary"), [(SHARED, "qkv"), (PER_HEAD, "")], ids=["any", "3"])
def test_the_three_steps(mode, rng, layout, vary):
    op = BlocksparseTransformer(layout, SIZE, HEADS, callback)

    def steps(q, k, v):
        return op.weight_value_op(op.masked_softmax(op.query_key_op(q, k), 0.3), v)

    def definition(**inputs):
        return attend(**inputs, kept=visible(layout))

    check(mode, rng, steps, definition, sequences(rng), ["Matmul", "SampledMatmul"], list(vary))


@each_layout
@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16"])
def test_each_product(rng, layout, dtype):
    op, eager = BlocksparseTransformer(layout, SIZE, HEADS), MODES["eager"]
    q, k, v = sequences(rng, dtype).values()
    w = normal(rng, (3, HEADS, 5, SIZE, SIZE), dtype)

    def nt(a, b):
        return sample(np.einsum("bqhd,bkhd->bhqk", split(a), split(b)), layout)

    def weigh(equation):
        return lambda a, b: join(np.einsum(equation, spread(a, layout), split(b)))

    check(eager, rng, op.nt_op, nt, {"a": q, "b": k}, ["SampledMatmul"])
    check(eager, rng, op.nn_op, weigh("bhqk,bkhd->bqhd"), {"a": w, "b": v}, ["Matmul"])
    check(eager, rng, op.tn_op, weigh("bhqk,bqhd->bkhd"), {"a": w, "b": q}, ["Matmul"])


@each_layout
def test_the_softmaxes(rng, layout):
    op = pickle.loads(pickle.dumps(BlocksparseTransformer(layout, SIZE, HEADS, callback)))
    x = normal(rng, (2, HEADS, 5, SIZE, SIZE), "float32", mean=-300)
    present = spread(np.ones(x.shape, bool), layout)
    z = np.where(present, spread(x.astype(float), layout) * 2, -700)
    assert_close(op.softmax(x, 2), sample(softmax(z, present), layout))
    assert op.softmax(x, dtype=tf.bfloat16).dtype == tf.bfloat16
    query, key = np.indices((24, 32))
    exact = sample(softmax(z, visible(layout) & ((key < 11) | (key <= query))), layout)
    x[np.broadcast_to(sample(~visible(layout), layout), x.shape)] = np.nan
    for start in 11, tf.constant(11):
        assert_close(op.masked_softmax(x, 2.0, autoregress_at_key=start), exact)


def test_the_callback_runs_once_for_each_block_of_a_shared_layout():
    seen = []
    op = BlocksparseTransformer(SHARED, SIZE, 4, lambda *x: seen.append(x) or np.ones(x[0]))
    at = [(0, 0), (0, 3), (2, 0), (2, 1), (2, 2)]
    assert seen == [((8, 8), 0, *block, index) for index, block in enumerate(at)]
    assert (op.blocks, op.block_coord(1, head=3)) == (5, (0, 3))
    assert BlocksparseTransformer(PER_HEAD, SIZE).block_coord(1, head=1) == (1, 0)


@each_layout
@pytest.mark.parametrize("masked", [False, True])
def test_to_native(rng, layout, masked):
    mask = BlocksparseTransformer(layout, SIZE, HEADS, callback if masked else None).to_native()
    kept = visible(layout) if masked else spread(np.ones((1, HEADS, 5, SIZE, SIZE)), layout)
    q, k = (sequences(rng)[name] for name in "qk")
    y = bs.attention(split(q), split(k), split(k), mask, scale=0.3)
    assert_close(join(y.numpy()), attend(q.astype(float), k, k, kept))


def test_nothing_has_the_dense_size():
    """Dense scores of this length would take 64 GiB."""
    op = BlocksparseTransformer(np.eye(4096, dtype=bool), 32, heads=1)
    x = tf.ones((1, 2**17, 4))
    assert_close(op.weight_value_op(op.softmax(op.query_key_op(x, x)), x), np.ones(x.shape))


def test_an_empty_batch():
    op = BlocksparseTransformer(SHARED, SIZE, HEADS)
    scores = op.query_key_op(tf.ones((0, 24, 4)), tf.ones((0, 32, 4)))
    assert op.weight_value_op(op.softmax(scores), tf.ones((0, 32, 6))).shape == (0, 24, 6)


OP = BlocksparseTransformer(SHARED, SIZE, HEADS)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: BlocksparseTransformer(SHARED), "needs heads"),
        (lambda: BlocksparseTransformer(PER_HEAD, heads=3), "leading axis of 1 or heads"),
        (lambda: BlocksparseTransformer([SHARED, 1 - SHARED]), r"as many blocks, got \[5, 7\]"),
        (lambda: BlocksparseTransformer(PER_HEAD, mask_callback=lambda *_: True), "give shape"),
        (lambda: OP.nt_op(tf.ones((1, 32, 4)), tf.ones((1, 32, 4))), "queries must be of shape"),
        (lambda: OP.nt_op(tf.ones((1, 24, 3)), tf.ones((1, 32, 3))), "multiple of the 2 heads"),
        (lambda: OP.nt_op(tf.ones((1, 24, 4)), tf.ones((2, 32, 4))), "batch sizes must agree"),
        (lambda: OP.softmax(tf.ones((1, 2, 4, 8, 8))), "x must be of shape"),
    ],
)
def test_bad_arguments(call, message):
    with pytest.raises(ValueError, match=message):
        call()
