"""The helpers that are stock TensorFlow under their old names."""

import numpy as np
import pytest
import tensorflow as tf

from kernels.checks import normal
from ops.harness import MODES, assert_close
from tf_blocksparse import compat
from tf_blocksparse.compat import embed, ewops, grads, optimize, transformer, utils

from .checks import check

v1 = tf.compat.v1
IDS = np.uint8([[2, 0, 2], [1, 3, 1]])
MASK = np.float32([[[1, 0, 0.5, 1], [0, 0, 0, 1], [1, 1, 1, 0]]])


def sigmoid(x):
    return 1 / (1 + np.exp(-x))


def softmax(x):
    return np.exp(x) / np.exp(x).sum(-1, keepdims=True)


def chosen(x):
    return np.take_along_axis(x, IDS[..., None].astype(int), -1)[..., 0]


def gelu(x, alpha=0.044715):
    return x / 2 * (1 + np.tanh(np.sqrt(2 / np.pi) * (x + alpha * x**3)))


# Each takes an x of [2, 3, 4].
UNARY = {
    "negative": (ewops.negative, np.negative),
    "reciprocal": (lambda x: ewops.reciprocal(x + 9), lambda x: 1 / (x + 9)),
    "square": (ewops.square, np.square),
    "sqrt": (lambda x: ewops.sqrt(x + 9), lambda x: np.sqrt(x + 9)),
    "exp": (ewops.exp, np.exp),
    "log": (lambda x: ewops.log(x + 9), lambda x: np.log(x + 9)),
    "sigmoid": (ewops.sigmoid, sigmoid),
    "tanh": (ewops.tanh, np.tanh),
    "relu": (lambda x: ewops.relu(x=x, name="a"), lambda x: np.maximum(x, 0)),
    "elu": (lambda x: ewops.elu(x, 0.3), lambda x: np.where(x > 0, x, 0.3 * np.expm1(x))),
    "gelu": (ewops.gelu, gelu),
    "gelu-alpha": (lambda x: ewops.gelu(x, 0.2), lambda x: gelu(x, 0.2)),
    "swish": (lambda x: ewops.swish(x, 2.0), lambda x: x * sigmoid(2 * x)),
    "fast_gelu": (ewops.fast_gelu, lambda x: x * sigmoid(1.702 * x)),
    "scale_tensor": (lambda x: ewops.scale_tensor(x, tf.constant(3.0)), lambda x: 3 * x),
    "add_n": (lambda x: ewops.add_n([x, x, x * x]), lambda x: 2 * x + x * x),
    "reduce_max": (lambda x: ewops.reduce_max(x, 1, True), lambda x: x.max(1, keepdims=True)),
    "fancy_gather": (lambda x: ewops.fancy_gather(x, np.where(IDS, np.int32(IDS), -1)), chosen),
    "embedding_lookup": (lambda x: embed.embedding_lookup(x, IDS % 2), lambda x: x[IDS % 2]),
    "softmax": (lambda x: transformer.softmax(x, 0.5), lambda x: softmax(x / 2)),
    "masked_softmax": (
        lambda x: transformer.masked_softmax(x, MASK, 2.0),
        lambda x: softmax(np.where(MASK, 2 * x * MASK, -np.inf)),
    ),
    "top_k": (lambda x: transformer.top_k(x, 2)[0], lambda x: np.sort(x)[..., :1:-1]),
    "transpose_2d": (lambda x: transformer.transpose_2d(x[0]), lambda x: x[0].T),
    "transpose_0213": (
        lambda x: transformer.transpose_0213(x[None]),
        lambda x: x[None].swapaxes(1, 2),
    ),
}


@pytest.mark.parametrize("dtype", ["float32", "float16"])
@pytest.mark.parametrize("name", UNARY)
def test_functions_of_one_tensor(rng, name, dtype):
    function, definition = UNARY[name]
    inputs = {"x": normal(rng, (2, 3, 4), dtype)}
    check(MODES["eager"], rng, lambda x: function(x), lambda x: definition(x), inputs)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("name", ["add", "subtract", "multiply", "divide", "maximum", "minimum"])
def test_data_beside_a_float32_vector(rng, name, dtype):
    inputs = {"x": normal(rng, (3, 4), dtype), "y": normal(rng, 4, "float32")}
    check(MODES["eager"], rng, getattr(ewops, name), lambda x, y: getattr(np, name)(x, y), inputs)


@pytest.mark.parametrize(
    ("options", "definition"),
    [
        ({}, lambda x, b: x + b.ravel()),
        ({"axis": 0, "relu": True}, lambda x, b: np.maximum(x + b.T, 0)),
        ({"axis": 1, "fast_gelu": True}, lambda x, b: (x + b) * sigmoid(1.702 * (x + b))),
    ],
)
def test_bias_relu(rng, options, definition):
    inputs = {"x": normal(rng, (4, 4), "float16"), "b": normal(rng, (1, 4), "float32")}
    check(MODES["eager"], rng, lambda **x: ewops.bias_relu(**x, **options), definition, inputs)


def test_the_cross_entropy_of_16_bit_logits_is_float32(rng):
    x = normal(rng, (2, 3, 4), "float16")
    loss = transformer.softmax_cross_entropy(logits=x, labels=IDS.ravel())
    assert loss.dtype == tf.float32
    assert_close(loss, -np.log(chosen(softmax(x.astype(float)))))


def test_filter_tensor_filters_its_gradient_too(mode):
    x, dy = np.float16([1, np.inf, np.nan, -9]), np.float16([np.nan, 7, -2, -np.inf])
    y, d = mode(lambda x: {"y": ewops.filter_tensor(x, 2.0, 5.0, True, True)}, {"x": x}, {"y": dy})
    np.testing.assert_array_equal([y["y"], d["x"]], [[2, 0, 0, -5], [0, 5, -4, 0]])


def test_global_norm():
    tensors = [np.float16([3, np.nan]), np.float32([[-9], [np.inf]])]
    assert_close(optimize.global_norm(tensors, 2.0, 4.0, True, True), 10.0)


def test_dropout_takes_a_tensor_as_its_masks_shape():
    drop = tf.function(lambda x: ewops.dropout(x, 0.5, mask_shape=tf.shape(x[:1]))[0])
    y = drop(tf.ones((2, 400))).numpy()
    assert np.unique(y).tolist() == [0, 2] and np.array_equal(*y)


def test_dropout_takes_the_share_to_keep_and_gives_its_mask():
    with tf.Graph().as_default(), v1.Session() as session:
        v1.set_random_seed(0)
        utils.set_entropy()
        x, keep = v1.placeholder(tf.float16, [None, 4000]), v1.placeholder(tf.float32, [])
        y, mask = ewops.dropout(x, keep_prob=keep)
        again, _ = ewops.dropout(x, keep, mask=mask)
        shared, _ = ewops.dropout(x, 0.5, mask_shape=[1, x.shape[1]])
        results = [y, again, grads.gradients(y, x)[0], shared]
        y, again, dx, shared = session.run(results, {x: np.ones((2, 4000)), keep: 0.8})
    assert np.unique(y).tolist() == [0, 1.25] and 0.78 < np.mean(y > 0) < 0.82
    np.testing.assert_array_equal([again, dx], [y, y])
    assert np.unique(shared).tolist() == [0, 2] and np.array_equal(*shared)


def test_an_old_training_step(rng):
    table = normal(rng, (4, 5), "float32")
    with tf.Graph().as_default(), v1.Session() as session:
        w, unused = v1.get_variable("w", initializer=table), v1.get_variable("u", [])
        rows = compat.embedding_lookup(compat.float_cast(w, tf.float16, tf.float16), IDS)
        stopped = 3 * w
        ys = [tf.gather(w, [0]), compat.float_cast(rows, dtype=tf.float32), stopped * 2]
        dw, none = compat.gradients(ys, [w, unused], stop_grads=[stopped])
        session.run(v1.global_variables_initializer())
        result = session.run(compat.assign_add(w, dw))
    assert none is None and isinstance(dw, tf.Tensor) and rows.dtype == tf.float16
    assert_close(result, table + np.array([[2.0], [2], [2], [1]]))


def test_utils():
    assert (utils.ceil_div(7, 2), utils.ceil_div(8, 2), utils.reduce_mul([2, 3], 4)) == (4, 4, 24)
    half = utils.scalar_constant(0.5, tf.float16)
    assert (half.dtype, half.numpy()) == (tf.float16, 0.5) and utils.scalar_constant(half) is half


@pytest.mark.parametrize("module", [embed, ewops, grads, optimize, transformer, utils])
def test_each_name_is_at_the_top_level_too(module):
    assert all(getattr(compat, name) is getattr(module, name) for name in module.__all__)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: ewops.dropout(tf.ones(3), 0), "keep_prob must be above 0"),
        (lambda: ewops.dropout(tf.ones(3), 0.5, tf.ones(3)), "mask must be boolean"),
        (lambda: ewops.bias_relu(tf.ones(3), tf.ones(3), relu=True, fast_gelu=True), "either relu"),
        (lambda: ewops.bias_relu(tf.ones(3), tf.ones(2)), "b must be 3 values"),
        (lambda: ewops.assign_add(tf.ones(3), tf.ones(3)), "y must be a variable"),
        (lambda: embed.embedding_lookup(tf.ones((3, 2)), tf.ones(3)), "idx must be integers"),
    ],
)
def test_bad_arguments(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call()
