"""Each rewrite fires on many spellings, and leaves near misses alone."""

import keras
import numpy as np
import pytest
import tensorflow as tf

import tf_blocksparse as bs
from layers.checks import assert_close, f64, normal, runs_natively

from .checks import ops_of, rewritten, weight

X = normal(3, 5, 32)


def mean(x, axis=-1):
    return tf.reduce_mean(x, axis, keepdims=True)


@pytest.mark.parametrize(
    ("function", "shape"),
    [
        (tf.matmul, (32, 48)),
        (lambda x, w: tf.tensordot(x, w, 1), (32, 40)),
        (lambda x, w: tf.matmul(x, w, transpose_b=True), (50, 32)),
        (lambda x, w: tf.matmul(w, x, transpose_b=True), (50, 32)),
        (lambda x, w: tf.einsum("btd,hde->bhte", x, w), (2, 32, 8)),
        (lambda x, w: tf.einsum("btd,tde->be", x, w), (5, 32, 8)),
        (lambda x, w: tf.einsum("...d,ed->...e", x, 2 * w), (7, 32)),
    ],
)
def test_products(function, shape):
    with runs_natively("PackedMatmul"):
        assert "product: packed" in rewritten(function, [X], [weight(*shape)])


def test_a_stack_of_matrices_and_a_product_of_inputs_are_left():
    assert "left" in rewritten(
        lambda x, w: tf.einsum("btd,tde->bte", x, w), [X], [weight(5, 32, 8)]
    )
    assert "nothing" in rewritten(lambda x: tf.matmul(x, x, transpose_b=True), [X])


@pytest.mark.parametrize(
    ("activation", "words"),
    [
        (tf.nn.relu, " and relu"),
        (tf.nn.gelu, " and gelu"),
        (lambda y: y * (1 + tf.math.erf(y / 2**0.5)) / 2, " and gelu"),
        (lambda y: tf.nn.gelu(y, approximate=True), " and gelu_tanh"),
        (tf.nn.silu, " and silu"),
        (lambda y: y * tf.sigmoid(1.702 * y), ""),
        (lambda y: tf.minimum(tf.nn.relu(y), 0.5) * 2, " and relu"),  # a third of them are clipped
        (lambda y: y / (1 + tf.exp(-y)), " and silu"),
        (lambda y: tf.nn.relu(y + y) + 1e-6, ""),
        (lambda y: tf.maximum(y, 0.01 * y), ""),
        (lambda y: (tf.nn.relu(y), y), ""),
    ],
)
def test_epilogues(activation, words):
    report = rewritten(lambda x, w, b: activation(x @ w + b), [X], [weight(32, 48), weight(48)])
    assert f"product with its bias{words}: packed" in report


def test_a_term_that_varies_by_row_is_no_bias():
    assert "bias" not in rewritten(lambda x, w, b: x @ w + b, [X], [weight(32, 48), weight(5, 48)])


def test_products_of_one_input_merge():
    weights = [weight(32, size, seed=size) for size in (16, 48, 32)]
    assert "3 products of one" in rewritten(lambda x, *ws: [x @ w for w in ws], [X], weights)


@pytest.mark.parametrize(("side", "words"), [(32, "without its zero blocks"), (8, "blocks of 8")])
def test_zero_blocks(side, words):
    layout = bs.BlockLayout.random((256, 256), side, 0.15)
    matrix = tf.Variable(layout.unpack(normal(*layout.weight_shape)))
    assert words in rewritten(tf.matmul, [normal(9, 256)], [matrix])


@pytest.mark.parametrize(
    ("side", "density", "words"),
    [(64, 0.3, "blocks of 64"), (32, 0.15, "blocks of 32"), (16, 0.3, "cuBLAS"), (64, 1, "cuBLAS")],
)
def test_a_gpu_needs_fewer_blocks(monkeypatch, side, density, words):
    monkeypatch.setattr(tf.config, "get_visible_devices", lambda kind: ["a GPU"])
    layout = bs.BlockLayout.random((512, 512), side, density)
    model = keras.Sequential([keras.Input([512]), keras.layers.Dense(512, "relu")])
    model.set_weights([layout.unpack(normal(*layout.weight_shape)), normal(512)])
    weights = [tf.Variable(w) for w in model.get_weights()]
    assert words in rewritten(lambda x, w, b: tf.nn.relu(x @ w + b), [normal(9, 512)], weights)
    converted = bs.sparsify(model, side, report=None).layers[0]
    assert isinstance(converted, bs.layers.BlockSparseDense) == (words != "cuBLAS")


def test_our_own_sparse_layers():
    model = keras.Sequential([bs.layers.BlockSparseDense(64, "relu", density=0.5, block_size=16)])
    with runs_natively("PackedMatmul"):
        assert_close(bs.optimize(model, report=None)(tf.constant(X)), model(X))


def with_dead_rows(variable, rows):
    values = variable.numpy()
    values[rows] = 0
    return tf.Variable(values)


def gated(x, gate, up, down):
    hidden = tf.nn.silu(tf.tensordot(x, gate, 1)) * tf.tensordot(x, up, 1)
    return tf.tensordot(hidden, down, 1), hidden


@pytest.mark.parametrize("results", [1, 2])
def test_dead_hidden_units_go_unless_they_are_read(results):
    weights = weight(32, 64), weight(32, 64, seed=2), with_dead_rows(weight(64, 32), range(3, 40))
    report = rewritten(lambda *x: gated(*x)[:results], [X], weights, unknown=(0, 1))
    assert report.count("37  hidden units whose weights are all zeros") == (results == 1)


def test_dead_channels_go():
    def function(x, first, gain, second):
        hidden = tf.nn.relu(tf.nn.conv2d(x, first, 1, "SAME") * gain + gain)
        return tf.nn.conv2d(tf.pad(hidden, [[0, 0], [1, 1], [1, 1], [0, 0]]), second, 2, "VALID")

    second = with_dead_rows(weight(3, 3, 24, 8), np.s_[:, :, ::2])
    weights = weight(3, 3, 4, 24), weight(24), second
    assert "12  hidden units" in rewritten(function, [normal(2, 6, 6, 4)], weights)


@pytest.mark.parametrize(
    ("layer", "dead", "removed"),
    [
        (lambda: keras.layers.MultiHeadAttention(4, 8), [0, 2], 2),
        (lambda: keras.layers.GroupQueryAttention(8, 4, 2), [2, 3], 1),
        (lambda: keras.layers.GroupQueryAttention(8, 4, 2), [0, 3], 0),
    ],
)
def test_dead_heads_go_with_their_whole_group(layer, dead, removed):
    layer, lines, mask = layer(), [], normal(3, 5, 5) > -1
    layer(X, X)
    kernel = next(w for w in reversed(layer.weights) if len(w.shape) == 3)
    kernel.assign(with_dead_rows(kernel, dead))
    fast = bs.optimize(lambda x, mask: layer(x, x, attention_mask=mask), report=lines.append)
    specs = tf.TensorSpec([None, None, 32]), tf.TensorSpec([None, None, None], tf.bool)
    for each in fast, fast.get_concrete_function(*specs):
        assert_close(each(tf.constant(X), tf.constant(mask)), layer(X, X, attention_mask=mask))
    if removed and isinstance(layer, keras.layers.MultiHeadAttention):
        assert "GatherV2" not in ops_of(fast, *specs)  # The projections themselves are narrower.
    assert all((f"{removed}  heads whose" in line) == bool(removed) for line in lines)


def by_hand(x, query, key, value, output, bias, between=tf.identity):
    """Heads first, with shapes that are read from the tensors."""

    def split(y):
        return tf.transpose(tf.reshape(y, [tf.shape(y)[0], -1, 4, 8]), [0, 2, 1, 3])

    values = x @ value + bias
    q, k, v = between(split(x @ query) / 3), split(x @ key + bias), split(values)
    y = tf.transpose(tf.nn.softmax(tf.matmul(q, k, transpose_b=True)) @ v, [0, 2, 1, 3])
    return tf.reshape(y, [-1, tf.shape(x)[1], 32]) @ output * tf.cast(tf.shape(values)[2], x.dtype)


@pytest.mark.parametrize(
    ("between", "dead_heads", "removed"),
    [
        (tf.identity, [], 4 * 3 + 4 * 2),
        (tf.identity, [1], 3 * 3 + 3 * 2),
        (lambda q: q + 1, [], 4 * 2),
        (lambda q: tf.roll(q, 1, -1), [], 4 * 2),
        (lambda q: q * tf.reduce_max(q), [], 4 * 2),
    ],
)
def test_features_that_no_head_uses_go(between, dead_heads, removed):
    query, key, value, output = (normal(32, 4, 8, seed=seed) / 6 for seed in range(4))
    query[..., [1, 4, 7]] = key[..., 2] = output[..., [0, 5]] = output[:, dead_heads] = 0
    query[:, 0, 3] = 0  # of one head alone
    weights = [each.reshape(32, 32) for each in (query, key, value)]
    weights += [output.reshape(32, 32).T, normal(32)]
    report = rewritten(
        lambda x, *each: by_hand(x, *each, between), [X], list(map(tf.Variable, weights))
    )
    assert f"{removed}  features that no head uses" in report


@pytest.mark.parametrize(
    ("function", "words"),
    [
        (
            lambda x, g: (x - mean(x)) / tf.sqrt(mean((x - mean(x)) ** 2) + 1e-3) * g + g,
            "LayerNorm",
        ),
        (
            lambda x, g: tf.nn.batch_normalization(
                x, *tf.nn.moments(x, -1, keepdims=True), g, g, 1e-5
            ),
            "LayerNorm",
        ),
        (
            lambda x, g: (x - mean(x)) * tf.math.rsqrt(mean(x * x) - mean(x) ** 2 + 1e-6),
            "LayerNorm",
        ),
        (lambda x, g: x * (mean(tf.square(x)) + 1e-6) ** -0.5 * (1 + g), "RMSNorm"),
        (
            lambda x, g: (y := x + tf.sin(x), y * tf.math.rsqrt(mean(y * y) + 0.1)),
            "with the sum before it",
        ),
        (lambda x, g: x / (tf.sqrt(mean(x * x)) + 0.1), "left"),
        (lambda x, g: x * tf.math.rsqrt(mean(x * x, 1) + 1e-6), "left"),
        (lambda x, g: x * tf.math.rsqrt(mean(x * x * g * g) + 1e-6), "left"),
    ],
)
def test_norms(function, words):
    report = rewritten(function, [X], [weight(32)])
    assert words in report and ("fused" in report) == (words != "left")


def test_a_sum_that_broadcasts_at_run_time():
    def function(x, y):
        return (x + y) * tf.math.rsqrt(mean(tf.square(x + y)) + 1e-6)

    assert "with the sum" in rewritten(function, [X, X[:1]])


def low(x):
    return tf.cast(-1e9, x.dtype)


@pytest.mark.parametrize(
    ("weights_of", "fused"),
    [
        (lambda s, mask, bias: tf.nn.softmax(s / 3), True),
        (lambda s, mask, bias: tf.nn.softmax(tf.where(mask, s, low(s))), True),
        (lambda s, mask, bias: tf.nn.softmax(tf.where(~mask, low(s), s + bias)), True),
        (lambda s, mask, bias: tf.where(mask, tf.nn.softmax(tf.where(mask, s, low(s))), 0), True),
        (lambda s, mask, bias: tf.nn.softmax(2 * tf.tanh(s / 2) - bias), True),
        (lambda s, mask, bias: tf.nn.softmax(s + tf.ones(tf.shape(s), s.dtype) * bias), True),
        (lambda s, mask, bias: tf.nn.softmax(tf.where(mask, s, tf.cast(-2, s.dtype))), False),
        (lambda s, mask, bias: tf.nn.softmax(tf.tanh(s + bias)), False),
        (lambda s, mask, bias: tf.nn.softmax(s) * bias, False),
        (lambda s, mask, bias: tf.nn.softmax(s + s), False),
        (lambda s, mask, bias: tf.nn.softmax(s, axis=1), False),
    ],
)
def test_attention(weights_of, fused):
    def function(q, k, v, mask, bias):
        return weights_of(tf.matmul(q, k, transpose_b=True), mask, bias) @ v

    mask = normal(2, 1, 5, 7) > 0
    mask[0, 0, 1] = False
    tensors = [normal(2, 3, length, 8, seed=seed) for seed, length in enumerate([5, 7, 7])]
    report = rewritten(function, [*tensors, mask, normal(1, 3, 5, 7)], unknown=(0, 2))
    assert ("attention: fused" in report) == fused and not (fused and "left" in report)


def test_attention_whose_weights_are_returned_is_left():
    def function(x):
        weights = tf.nn.softmax(tf.matmul(x, x, transpose_b=True) / 9)
        return weights @ x, weights

    assert "another reader" in rewritten(function, [X])


@pytest.mark.parametrize("top", [2, None])
def test_experts_are_grouped_only_under_a_top_k_routing(top):
    def function(x, router, up, down):
        shares = tf.nn.softmax(x @ router)
        if top:
            values, chosen = tf.math.top_k(shares, top)
            shares = tf.reduce_sum(tf.one_hot(chosen, 6, dtype=x.dtype) * values[..., None], 1)
        hidden = tf.nn.gelu(tf.einsum("td,edh->eth", x, up))
        return tf.reduce_sum(
            tf.einsum("eth,ehd->etd", hidden, down) * tf.transpose(shares)[..., None], 0
        )

    report = rewritten(function, [X[0]], [weight(32, 6), weight(6, 32, 16), weight(6, 16, 32)])
    assert ("6 experts: grouped" in report) == bool(top)


@pytest.mark.parametrize(
    ("density", "words"), [(0.25, "without its zero blocks"), (1.0, "convolution: packed")]
)
def test_convolutions(density, words):
    layout = bs.BlockLayout.random((64, 64), 16, density)
    kernel = tf.Variable(layout.unpack(normal(3, 3, *layout.weight_shape)))
    assert words in rewritten(
        lambda x, k: tf.nn.conv2d(x, k, 2, "SAME"), [normal(2, 7, 7, 64)], [kernel]
    )


def test_loops_branches_and_called_functions():
    def function(x, w):
        inner = tf.function(lambda x: tf.tanh(x @ w))
        x = tf.while_loop(lambda i, x: i < 3, lambda i, x: (i + 1, inner(x)), (0, x))[1]
        return tf.cond(x[0, 0, 0] > 0, lambda: x @ w, lambda: -(x @ w))

    w = weight(32, 32)
    assert "3  product: packed" in rewritten(function, [X], [w])
    assert not any(
        "MatMul" in op for op in ops_of(bs.optimize(lambda x: function(x, w), report=None), X)
    )


@pytest.mark.parametrize("seed", range(12))
def test_slices_are_updated_as_xla_does_and_the_operand_survives(seed):
    rng = np.random.default_rng(seed)
    shape = rng.integers(1, 4, 1 + seed % 4)
    part, start = rng.integers(seed > 0, shape + 1), rng.integers(-1, shape + 1)
    x, update = (
        normal(*sizes).astype(["float32", "int8", "float16"][seed % 3]) for sizes in (shape, part)
    )
    expected, first = x.copy(), np.clip(start, 0, shape - part)
    expected[tuple(map(slice, first, first + part))] = update
    fast, inputs = (
        bs.optimize(keras.ops.slice_update, report=None),
        [*map(tf.constant, (x, start, update))],
    )
    is_whole = (part == shape).all()  # Then the update is the result.
    assert ("TfBlocksparseUpdateSlice" in ops_of(fast, *inputs)) != is_whole
    for each in fast, tf.function(fast, jit_compile=True):
        np.testing.assert_array_equal(each(*inputs), expected)
    np.testing.assert_array_equal(inputs[0], x)


def test_an_update_that_does_not_fit_is_refused():
    specs = tf.TensorSpec([None]), tf.TensorSpec([1], tf.int32), tf.TensorSpec([None])
    fast = bs.optimize(keras.ops.slice_update, report=None).get_concrete_function(*specs)
    with pytest.raises(tf.errors.InvalidArgumentError, match="does not fit"):
        fast(tf.ones(2), tf.constant([0]), tf.ones(3))


def test_huge_gains_cost_int8_little():
    gains, w, x = np.ones(256, np.float32), normal(256, 64, seed=1), normal(9, 256)
    gains[::50], w[::50] = 64, w[::50] / 64

    def norm(x):
        return x * tf.math.rsqrt(mean(x * x)) * gains

    smoothed = bs.optimize(lambda x: norm(x) @ w, quantize="int8", report=None)(x)
    plain, exact = bs.matmul(norm(x), bs.prepack(w, quantize="int8")), norm(f64(x)) @ w
    assert np.linalg.norm(f64(smoothed) - exact) < np.linalg.norm(f64(plain) - exact) / 2


def test_int8_is_near_and_float64_is_left():
    w, x = weight(256, 64), normal(9, 256)
    y, exact = bs.optimize(lambda x: x @ w, quantize="int8", report=None)(x), f64(x) @ f64(w)
    assert 1e-4 < np.linalg.norm(y - exact) / np.linalg.norm(exact) < 0.02
    wide = tf.Variable(f64(w))
    assert_close(bs.optimize(lambda x: x @ wide, report=None)(f64(x)), exact, "float64")


@pytest.mark.parametrize("target", ["cpu", "stock"])
def test_a_gate_and_its_partner_become_one_product(target):
    def gated(x, a, b, c):
        return (x @ a) * tf.nn.silu(x @ b) + tf.nn.silu(x @ c)[..., :1]

    def with_gradient(function, x):
        with tf.GradientTape() as tape:
            tape.watch(x)
            y = function(x)
        return y, tape.gradient(y, x)

    weights = weight(32, 48), weight(32, 48, seed=2), weight(32, 16, seed=3)
    fast = bs.optimize(lambda x: gated(x, *weights), target=target, report=None)
    exact = with_gradient(lambda x: gated(x, *map(f64, weights)), tf.constant(f64(X)))
    tf.nest.map_structure(assert_close, with_gradient(fast, tf.constant(X)), exact)
    ops = ops_of(fast, X)
    if target == "cpu":
        assert ops.count("TfBlocksparsePackedMatmul") == 1 and "SplitV" not in ops


def test_products_that_cannot_merge_take_turns():
    a, b = weight(32, 48), weight(32, 48, seed=2)
    rewritten(lambda x, a, b: tf.nn.silu(x @ a) * tf.nn.relu(x @ b), [X], [a, b])
    fast = bs.optimize(lambda x: tf.nn.silu(x @ a) * tf.nn.relu(x @ b), report=None)
    ops = fast.get_concrete_function(X).graph.get_operations()
    first, second = (op for op in ops if op.type == "TfBlocksparsePackedMatmul")
    before = {second}
    for op in reversed(ops):
        before |= {*op.control_inputs, *(x.op for x in op.inputs)} if op in before else set()
    assert first in before
