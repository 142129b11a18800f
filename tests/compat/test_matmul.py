import pickle

import keras
import numpy as np
import pytest
import tensorflow as tf

import tf_blocksparse as bs
from kernels.checks import normal
from ops.harness import MODES, assert_close, calls
from tf_blocksparse.compat.matmul import BlocksparseMatMul, SparseProj, group_param_grads

from .checks import check

MASK = np.array([[1, 0, 1, 1, 0], [0, 1, 1, 0, 0], [1, 1, 0, 1, 0], [0, 0, 0, 0, 0]])


def stored_order(mask, z_order=True):
    def morton(block):
        return sum(
            (block[0] >> i & 1) << 2 * i | (block[1] >> i & 1) << 2 * i + 1 for i in range(9)
        )

    return sorted(map(tuple, np.argwhere(mask)), key=morton if z_order else lambda b: b[::-1])


def matrix(mask, W, z_order=True):
    size = W.shape[1]
    tiles = np.zeros((*mask.shape, size, size))
    tiles[tuple(np.transpose(stored_order(mask, z_order)))] = W
    return tiles.swapaxes(1, 2).reshape(len(mask) * size, -1)


def test_the_order_and_the_attributes():
    full = BlocksparseMatMul(np.ones((3, 3)), 8)
    morton = [(0, 0), (1, 0), (0, 1), (1, 1), (2, 0), (2, 1), (0, 2), (1, 2), (2, 2)]
    assert [full.block_coord(b) for b in range(9)] == morton
    op = BlocksparseMatMul(MASK.tolist(), 16, z_order=False)
    assert [op.block_coord(b) for b in range(3)] == [(0, 0), (2, 0), (1, 1)]
    assert (op.w_shape, op.g_shape, op.blocks, op.bsize, op.axis) == ((8, 16, 16), (8,), 8, 16, 0)
    assert (op.C, op.K, op.CB, op.KB, op.flops, op.sparsity) == (64, 80, 4, 5, 4096, 0.4)
    assert (op.i_shape(7), op.o_shape(7)) == ((64, 7), (80, 7))
    assert BlocksparseMatMul(MASK, 16, 1).o_shape(None) == (None, 80)
    assert group_param_grads(op) is op


@pytest.mark.parametrize(("axis", "z_order"), [(0, True), (0, False), (1, True)])
def test_the_product(mode, rng, axis, z_order):
    op = BlocksparseMatMul(MASK, 8, axis, z_order)
    shape, equation = ((5, 32), "nc,ck->nk") if axis else ((32, 3, 5), "cab,ck->kab")
    inputs = {"I": normal(rng, shape, "float32"), "W": normal(rng, op.w_shape, "float32")}

    def definition(I, W):
        return np.einsum(equation, I, matrix(MASK, W, z_order))

    check(mode, rng, op.matmul, definition, inputs, ["SampledMatmul"], vary=["I"])


def test_wide_columns(mode, rng):
    op = BlocksparseMatMul(MASK, 8)
    inputs = {"I": normal(rng, (32, 130), "float32"), "W": normal(rng, op.w_shape, "float32")}
    check(mode, rng, op, lambda I, W: matrix(MASK, W).T @ I, inputs, ["SampledMatmul"])


def test_no_columns():
    op = BlocksparseMatMul(MASK, 8)
    product = tf.function(lambda x: op(x, tf.ones(op.w_shape)), [tf.TensorSpec([32, None])])
    assert product(tf.ones((32, 0))).shape == (40, 0)


@pytest.mark.parametrize(("size", "dtype"), [(8, "float32"), (16, "bfloat16"), (32, "float16")])
@pytest.mark.parametrize("axis", [0, 1])
def test_a_scale_free_layout(rng, size, dtype, axis):
    mask = bs.BlockLayout.scale_free((160, 160), 1, 3).mask
    op = BlocksparseMatMul(mask, size, axis)
    x, W = normal(rng, op.i_shape(12), dtype), normal(rng, op.w_shape, dtype, deviation=0.1)
    dy = normal(rng, op.o_shape(12), dtype)
    with calls() as counted:
        y, d = MODES["eager"](lambda x, W: {"y": op(x, W)}, {"x": x, "W": W}, {"y": dy})
    assert sum(counted.values()) == 3
    rows, drows = ((a if axis else a.T).astype(float) for a in (x, dy))
    dense = matrix(mask, W)
    assert_close(y["y"], rows @ dense if axis else (rows @ dense).T)
    assert_close(d["x"], drows @ dense.T if axis else dense @ drows.T)
    rows, drows = rows.reshape(12, 160, size), drows.reshape(12, 160, size)
    assert_close(d["W"], [rows[:, c].T @ drows[:, k] for c, k in stored_order(mask)])


@pytest.mark.parametrize("axis", [0, 1])
@pytest.mark.parametrize("option", [None, "dw_gated", "gate_grad"])
def test_the_gate(mode, rng, axis, option):
    op = BlocksparseMatMul(MASK, 8, axis)
    x, dy = normal(rng, (6, 32), "float32"), normal(rng, (6, 40), "float32")
    W, gate = normal(rng, op.w_shape, "float32"), np.float32([0, 1, 0.5, 0, -2, 1, 1, 3])
    turn = (lambda a: a) if axis else np.transpose
    options = {option: True} if option else {}
    inputs = {"x": turn(x), "W": W, "gate": gate}
    y, d = mode(lambda x, W, gate: {"y": op(x, W, gate, **options)}, inputs, {"y": turn(dy)})
    dense = matrix(MASK, W * gate[:, None, None])
    assert_close(y["y"], turn(x @ dense))
    assert_close(d["x"], turn(dy @ dense.T))
    whole = (x.T.astype(float) @ dy).reshape(4, 8, 5, 8)
    ungated = np.array([whole[c, :, k] for c, k in stored_order(MASK)])
    assert_close(d["W"], ungated * gate[:, None, None] if option else ungated)
    if option == "gate_grad":
        assert_close(d["gate"], (ungated * W).sum((1, 2)))
    else:
        assert d["gate"] is None or not np.any(d["gate"])


def test_l2_normalize(mode, rng):
    op = BlocksparseMatMul(MASK, 8)
    columns = [k for _, k in stored_order(MASK)]

    def definition(W, gain):
        factors = gain / np.sqrt(np.maximum(np.square(matrix(MASK, W)).sum(0), 9))
        return W * factors.reshape(5, 1, 8)[columns]

    inputs = {"W": normal(rng, op.w_shape, "float32"), "gain": normal(rng, 40, "float32")}
    check(
        mode, rng, lambda **x: op.l2_normalize(**x, epsilon=9), definition, inputs, ["L2Normalize"]
    )
    assert op.l2_normalize(inputs["W"], dtype=tf.float16).dtype == tf.float16


def test_the_initialisers():
    op = BlocksparseMatMul(MASK, 8)
    scales = [2.0 * (c % 5 == k % 4) for c, k in stored_order(MASK)]
    assert np.array_equal(op.identity_init(2.0)(op.w_shape), np.multiply.outer(scales, np.eye(8)))
    parities = [c % 2 == k % 2 for c, k in stored_order(MASK)]
    assert np.array_equal(op.checker_init()(op.g_shape, tf.float32), parities)
    weight = keras.Layer().add_weight(shape=op.w_shape, initializer=op.ortho_init())
    for column in np.split(matrix(MASK, weight.numpy()), 5, axis=1)[:4]:
        assert np.allclose(column.T @ column, np.eye(8), atol=1e-6)
    for mask in np.ones((3, 2)), np.ones((2, 3)):
        dense = matrix(mask, BlocksparseMatMul(mask, 8).ortho_init()((6, 8, 8)))
        assert np.allclose(np.linalg.svd(dense, compute_uv=False), 1)


def test_training_and_pruning_as_an_old_program_does(rng):
    v1, op = tf.compat.v1, BlocksparseMatMul(MASK, 8)
    data = normal(rng, (32, 20), "float32")
    with tf.Graph().as_default(), v1.Session() as session:
        x = v1.placeholder(tf.float32, op.i_shape(None))
        W = v1.get_variable("W", op.w_shape, initializer=op.ortho_init())
        gate = v1.get_variable("g", op.g_shape, initializer=op.checker_init(), trainable=False)
        y = op(x, W, gate=gate)
        loss = tf.reduce_mean(tf.square(y))
        step = v1.train.GradientDescentOptimizer(1.0).minimize(loss)
        session.run(v1.global_variables_initializer())
        losses = [session.run([loss, step], {x: data})[0] for _ in range(20)]
        before, param, gate = session.run([y, W, gate], {x: data})
    assert losses[-1] < losses[0] / 2
    param, ones = op.prune(param, gate)
    assert len(param) == op.layout.sum() == ones.sum() == gate.sum() < 8 == MASK.sum()
    for pruned in BlocksparseMatMul(op.layout, 8), pickle.loads(pickle.dumps(op)):
        assert_close(pruned(data, param, ones), before)


@pytest.mark.parametrize("z_order", [True, False])
def test_to_native_and_the_portable_form(rng, z_order):
    op = BlocksparseMatMul(MASK, 8, 1, z_order)
    x, W, gate = (normal(rng, shape, "float32") for shape in ((3, 32), op.w_shape, op.g_shape))
    exact = x @ matrix(MASK, W * gate[:, None, None], z_order)
    layout, blocks = op.to_native(W)
    assert layout == bs.BlockLayout(MASK, 8)
    assert_close(bs.matmul(x, blocks, layout, gate=op.to_native(gate)[1]), exact)
    with bs.portable(), calls() as counted:
        assert_close(op(x, W, gate), exact)
    assert not counted


def test_sparse_projections(mode, rng):
    ids = [5, 0, 3]
    op = pickle.loads(pickle.dumps(SparseProj(7, gather_lut=ids)))
    wide, narrow = normal(rng, (7, 4), "float32"), normal(rng, (3, 4), "float32")

    def put(x, y):
        x = x.copy()
        x[ids] = y
        return x

    check(mode, rng, op.gather, lambda x: x[ids], {"x": wide})
    check(mode, rng, op.scatter, lambda x: put(np.zeros((7, 4)), x), {"x": narrow})
    check(mode, rng, op.scatter_add, lambda x, y: put(x, x[ids] + y), {"x": wide, "y": narrow})
    check(mode, rng, op.scatter_mul, lambda x, y: put(x, x[ids] * y), {"x": wide, "y": narrow})


def test_the_features_of_a_projection():
    assert SparseProj(70, proj_stride=3, block_size=8).gather_lut.tolist() == list(range(0, 48, 3))
    drawn = SparseProj(70, nproj=30).gather_lut.tolist()
    assert drawn == sorted(set(drawn)) and len(drawn) == 30


OP, ONES = BlocksparseMatMul(MASK, 8), np.ones((8, 8, 8), "float32")


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: OP(tf.ones((5, 32)), ONES), "has them last. Pass feature_axis=1 to"),
        (lambda: BlocksparseMatMul(MASK, 8, 1)(tf.ones((32, 5)), ONES), "Pass feature_axis=0 to"),
        (lambda: OP(tf.ones((5, 31)), ONES), r"I must be of shape \[32, 31\], got \(5, 31\)"),
        (lambda: OP(tf.ones((32, 5)), ONES[1:]), r"W must be of shape \[8, 8, 8\]"),
        (lambda: OP(tf.ones((32, 5)), ONES, tf.ones(3)), "gate must be 8 values"),
        (lambda: OP.prune(ONES, np.ones(3)), "must have shapes"),
        (lambda: OP.ortho_init()((8, 8)), "gives shape"),
        (lambda: BlocksparseMatMul(MASK, 8, 2), "feature_axis must be from 0 to 1"),
        (lambda: SparseProj(8), "needs one of"),
        (lambda: SparseProj(8, gather_lut=[1, 1]), "must be distinct"),
        (lambda: SparseProj(8, 9), "nproj must be from 0 to 8"),
    ],
)
def test_bad_arguments(call, message):
    with pytest.raises(ValueError, match=message):
        call()


def test_a_batch_that_depends_on_the_data_under_xla():
    product, rng = BlocksparseMatMul(np.ones((1, 1)), 8), np.random.default_rng(0)
    x, w = rng.normal(size=(8, 16)), rng.normal(size=product.w_shape)

    @tf.function(jit_compile=True)
    def total(x, w, kept):
        return tf.reduce_sum(product(tf.boolean_mask(x, kept, axis=1), w), 1)

    y = total(np.float32(x), np.float32(w), np.arange(16) < 11)
    np.testing.assert_allclose(y, (w[0].T @ x[:, :11]).sum(1), atol=1e-4)
