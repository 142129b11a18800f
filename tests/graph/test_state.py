"""`optimize` keeps state, control flow and gradients."""

import functools
import gc

import keras
import numpy as np
import pytest
import tensorflow as tf
from tensorflow.compiler.tf2xla.ops import gen_xla_ops

import tf_blocksparse as bs
from layers.checks import assert_close, normal

from .checks import weight

X = tf.constant(normal(3, 32))
v1 = tf.compat.v1


def optimize(model):
    return bs.optimize(model, report=None)


def exported(fast, path, *signature):
    fast.export(path, *signature)
    return tf.saved_model.load(path)


@pytest.mark.parametrize("writer_is_traced_first", [False, True])
@pytest.mark.parametrize(
    ("shape", "read"),
    [([], tf.multiply), ([32, 32], tf.matmul)],
    ids=["a gain", "a matrix"],
)
def test_a_write_in_one_trace_is_seen_by_another(shape, read, writer_is_traced_first):
    variable = tf.Variable(tf.ones(shape))

    def function(x, new=None):
        if new is not None:
            variable.assign(tf.fill(shape, new))
        return read(x, variable)

    fast = optimize(function)
    if writer_is_traced_first:
        fast(X, tf.constant(1.0))
    assert_close(fast(X), read(X, tf.ones(shape)))
    for new in 5.0, 7.0:
        expected = read(X, tf.fill(shape, new))
        assert_close(fast(X, tf.constant(new)), expected)
        assert_close(fast(X), expected)
        assert_close(fast(X[:1]), expected[:1])


@pytest.mark.parametrize(
    "around",
    [
        lambda write, x: tf.cond(tf.size(x) > 0, write, lambda: 0),
        lambda write, x: tf.while_loop(lambda i: i < 1, lambda i: [i + write()], [0]),
        lambda write, x: tf.function(write)(),
    ],
    ids=["cond", "while", "call"],
)
def test_a_write_inside_another_function_is_seen(around):
    w = weight(32, 16)

    def write():
        w.assign(w * 2)
        return 1

    def function(x):
        before = x @ w
        around(write, x)
        return before, x @ w

    fast, product = optimize(function), X @ w
    for factor in 1, 2:
        tf.nest.map_structure(assert_close, fast(X), (factor * product, 2 * factor * product))


def test_a_later_trace_never_mixes_old_weights_with_new():
    first, second = weight(32, 32), weight(32, 16, seed=2)

    def function(x, deep=False):
        return x @ first @ second if deep else x @ first

    fast, old = optimize(function), function(X, deep=True)
    fast(X)
    first.assign(first * 2)
    second.assign(second * 3)
    result, new = fast(X, deep=True), function(X, deep=True)
    assert any(np.allclose(result, moment, atol=1e-4) for moment in (old, new))


@pytest.fixture
def old_control_flow():
    """`cond` and `while_loop` make Switch and Merge nodes, as they did in TensorFlow 1."""
    v1.disable_control_flow_v2()
    yield
    v1.enable_control_flow_v2()


def imported(build, spec):
    """A function made from a TensorFlow 1 graph."""
    with tf.Graph().as_default() as graph:
        tf.identity(build(v1.placeholder(spec.dtype, spec.shape, "x")), "y")
    definition = graph.as_graph_def()
    assert {"Switch", "Merge"} <= {node.op for node in definition.node}
    wrapped = v1.wrap_function(lambda: v1.import_graph_def(definition, name=""), [])
    return wrapped.prune("x:0", "y:0")


def test_switch_and_merge_choose_a_constant(old_control_flow):
    def build(x):
        return x * v1.cond(x > 0, lambda: tf.constant(2.0), lambda: tf.constant(-3.0))

    fast = optimize(imported(build, tf.TensorSpec([])))
    assert [fast(tf.constant(x)).numpy() for x in (1.0, -1.0)] == [2, 3]


def test_switch_and_merge_choose_a_weight(old_control_flow):
    a, b = normal(32, 16, seed=1), normal(32, 16, seed=2)

    def build(x):
        return x @ v1.cond(x[0, 0] > 0, lambda: tf.constant(a), lambda: tf.constant(b))

    fast = optimize(imported(build, tf.TensorSpec([None, 32])))
    assert_close(fast(abs(X)), abs(X) @ a)
    assert_close(fast(-abs(X)), -abs(X) @ b)


def test_a_loop_of_switch_and_merge(old_control_flow):
    w = normal(32, 32, seed=1) / 6

    def build(x):
        return v1.while_loop(lambda i, x: i < 3, lambda i, x: (i + 1, tf.tanh(x @ w)), (0, x))[1]

    fast = optimize(imported(build, tf.TensorSpec([None, 32])))
    assert_close(fast(X), tf.tanh(tf.tanh(tf.tanh(X @ w) @ w) @ w))


@pytest.mark.parametrize("through", ["the write", "an identity", "a constant", "a product"])
def test_a_write_waits_for_its_assertion(through):
    w, written = weight(32, 32), tf.Variable(tf.zeros([3, 32]))

    def function(x):
        # The condition takes long, so that a write that does not wait for it comes first.
        slow = tf.while_loop(lambda i, y: i < 300, lambda i, y: (i + 1, y + 0.0), (0, x))[1]
        with tf.control_dependencies([tf.debugging.Assert(slow[0, 0] > 0, ["negative"])]):
            if through == "the write":
                written.assign(x)
                return x @ w
            values = {
                "an identity": lambda: tf.identity(x),
                "a constant": lambda: tf.constant(X.numpy()),
                "a product": lambda: tf.nn.relu(x @ w),
            }
            value = values[through]()
        written.assign(value)
        return x @ w

    fast = optimize(function)
    with pytest.raises(tf.errors.InvalidArgumentError, match="negative"):
        fast(-abs(X))
    assert not written.numpy().any()
    assert_close(fast(abs(X)), abs(X) @ w)
    assert written.numpy().any()


def gradient(function, x):
    with tf.GradientTape() as tape:
        tape.watch(x)
        y = tf.sin(function(x))
    return tape.gradient(y, x)


@tf.custom_gradient
def reversed_gradient(y):
    return tf.identity(y), lambda upstream: -upstream


DIFFERENTIATED = {
    "a product": lambda x, w: tf.nn.gelu(x @ w),
    "a norm": lambda x, w: x * tf.math.rsqrt(tf.reduce_mean(x * x, -1, keepdims=True) + 1e-6) @ w,
    "attention": lambda x, w: tf.nn.softmax(tf.matmul(x @ w, x, transpose_b=True) / 6) @ x,
    "stop_gradient": lambda x, w: x * tf.stop_gradient(x @ w),
    "stop_gradient in an activation": lambda x, w: (y := x @ w) * tf.sigmoid(tf.stop_gradient(y)),
    "recompute_grad": lambda x, w: tf.recompute_grad(lambda x: tf.tanh(x @ w))(x),
    "custom_gradient": lambda x, w: tf.nn.relu(reversed_gradient(x @ w)),
}


@pytest.mark.parametrize("function", DIFFERENTIATED.values(), ids=DIFFERENTIATED)
def test_a_tape_around_the_result(function):
    w = weight(32, 32)
    expected = gradient(lambda x: function(x, w), X)
    assert_close(gradient(optimize(lambda x: function(x, w)), X), expected)


def test_an_export_keeps_a_custom_gradient_without_weights(tmp_path):
    w = weight(32, 32)
    function = functools.partial(DIFFERENTIATED["custom_gradient"], w=w)
    loaded = exported(optimize(function), tmp_path, [tf.TensorSpec([None, 32])])
    assert_close(gradient(loaded.serve, X), gradient(function, X))


@pytest.mark.parametrize(
    ("mode", "reason"), [("int8", "it is quantised already"), ("int4", "its weights pass through")]
)
def test_a_layer_that_keras_quantised_is_left_and_its_gradient_is_not_packed(mode, reason):
    model, lines = keras.Sequential([keras.Input([256]), keras.layers.Dense(256)]), []
    model.layers[0].quantize(mode)
    x = normal(3, 256)
    assert_close(bs.optimize(model, report=lines.append)(x), model(x))
    _, line = lines[0].splitlines()
    assert f"1  product: left, as {reason}" in line


def test_a_recomputed_layer_is_exported_without_its_float_weights(tmp_path):
    up, down = weight(32, 256), weight(256, 32)

    def layer(x):
        return tf.tanh(x @ tf.cast(up, x.dtype)) @ tf.cast(down, x.dtype)

    fast, x = optimize(tf.recompute_grad(layer)), tf.cast(X, tf.float64)
    assert_close(gradient(fast, X), gradient(layer, x))
    loaded = exported(fast, tmp_path)
    assert_close(loaded.serve(X), layer(x))
    assert [each.shape[1:] for each in loaded.held] == [(16, 16), (16, 16)]


def test_an_export_refuses_a_custom_gradient_with_weights(tmp_path):
    model = keras.Sequential([keras.Input([32]), keras.layers.Dense(256)])
    model.layers[0].quantize("int8")
    fast = optimize(model)
    loaded = exported(fast, tmp_path)
    assert_close(loaded.serve(X), model(X))
    with pytest.raises(tf.errors.InvalidArgumentError, match="does not export a custom gradient"):
        gradient(loaded.serve, X)
    assert_close(gradient(fast, X), gradient(model, X))


@pytest.mark.parametrize("function", DIFFERENTIATED.values(), ids=DIFFERENTIATED)
def test_a_tape_inside_the_function(function):
    w = weight(32, 32)

    def saliency(x):
        return gradient(lambda x: function(x, w), x)

    assert_close(optimize(saliency)(X), saliency(X))


@pytest.mark.parametrize("wrap", [lambda f: f, tf.function], ids=["plain", "tf.function"])
def test_a_tape_inside_watches_variables_and_the_original_still_does(wrap):
    w = weight(32, 16)

    def weight_gradient(x):
        with tf.GradientTape() as tape:
            loss = tf.reduce_sum(tf.square(x @ w))
        return tape.gradient(loss, w, unconnected_gradients="zero")

    expected, original = weight_gradient(X), wrap(weight_gradient)
    assert_close(optimize(original)(X), expected)
    assert_close(original(X), expected)


@pytest.mark.parametrize("call", [tf.numpy_function, tf.py_function])
def test_a_python_function_outlives_a_garbage_collection(call):
    w = weight(32, 16)
    fast = optimize(lambda x: call(lambda y: y * 2, [x @ w], tf.float32))
    concrete = fast.get_concrete_function(X)
    gc.collect()
    assert_close(fast(X), 2 * X @ w)
    del fast
    gc.collect()
    assert_close(concrete(X), 2 * X @ w)


@pytest.mark.parametrize(
    "step",
    [tf.tanh, gen_xla_ops.xla_sort, lambda y: tf.gather(y, [0, 99], axis=1) @ tf.ones([2, 32])],
    ids=["any op", "an op that only XLA runs", "an index that only XLA accepts"],
)
def test_an_inner_function_that_xla_compiles(step):
    w = weight(32, 32)
    inner = tf.function(lambda x: step(x @ w), jit_compile=True)
    assert_close(optimize(lambda x: inner(x) @ w)(X), inner(X) @ w)


def test_an_op_that_grappler_fused():
    kernel, bias, w = normal(3, 3, 4, 16) / 6, normal(16), normal(16, 16, seed=1)
    with tf.Graph().as_default() as graph:
        x = v1.placeholder(tf.float32, [2, 6, 6, 4], "x")
        y = tf.identity(tf.nn.relu(tf.nn.bias_add(tf.nn.conv2d(x, kernel, 1, "SAME"), bias)) @ w)
        tf.constant(bias, name="bias")
    definition = graph.as_graph_def()
    nodes = {node.op: node for node in definition.node}
    fused = nodes["Conv2D"]
    fused.op = "_FusedConv2D"  # as Grappler's remapper writes it, here with a bias of its own
    fused.input.append("bias")
    fused.attr["num_args"].i = 1
    fused.attr["TArgs"].list.type.append(tf.float32.as_datatype_enum)
    fused.attr["fused_ops"].list.s.append(b"BiasAdd")
    wrapped = v1.wrap_function(lambda: v1.import_graph_def(definition, name=""), [])
    function, image = wrapped.prune(x.name, y.name), tf.constant(normal(2, 6, 6, 4))
    assert_close(optimize(function)(image), function(image))


def test_a_check_before_a_loop_and_in_it_still_compiles():
    w = weight(32, 32)

    def step(x, w):
        tf.debugging.assert_less(tf.shape(x)[0], 100)
        return x @ w

    def function(x, w):
        return tf.while_loop(lambda i, _: i < 3, lambda i, x: (i + 1, step(x, w)), [0, step(x, w)])

    fast = optimize(tf.function(lambda x: function(x, w)[1], [tf.TensorSpec([None, 32])]))
    exact = function(tf.cast(X, tf.float64), tf.cast(w, tf.float64))[1]
    assert_close(tf.function(lambda x: fast(x), jit_compile=True)(X), exact)


@pytest.mark.parametrize("jit_compile", [False, True])
def test_a_function_that_has_been_trained(jit_compile):
    w = weight(32, 32)
    function = tf.function(lambda x: tf.nn.relu(x @ w) @ w, jit_compile=jit_compile)
    with tf.GradientTape() as tape:
        y = function(X)
    w.assign_sub(0.1 * tape.gradient(y, w))
    exact = np.maximum(np.float64(X) @ w.numpy(), 0) @ w.numpy()
    assert_close(optimize(function)(X), exact)


def test_a_batch_norm_behind_an_unfed_switch_is_folded():
    kernel, statistics = weight(3, 3, 16, 16), [abs(normal(16, seed=i)) + 1 for i in range(4)]

    def function(x):
        y = tf.nn.conv2d(x, tf.cast(kernel, x.dtype), 1, "SAME")
        if x.dtype == tf.float64:
            gain, offset, mean, variance = statistics
            return tf.nn.relu((y - mean) / np.sqrt(variance + 1e-3) * gain + offset)
        normalised = tf.cond(
            v1.placeholder_with_default(False, []),
            lambda: v1.nn.fused_batch_norm(y, *statistics[:2])[0],
            lambda: v1.nn.fused_batch_norm(y, *statistics, is_training=False)[0],
        )
        return tf.nn.relu(normalised)

    lines, x = [], normal(2, 5, 5, 16)
    assert_close(
        bs.optimize(function, report=lines.append)(x), function(tf.constant(x, tf.float64))
    )
    assert "convolution with its bias and relu: packed" in lines[0]


def test_examples_allow_a_step_of_fake_quantisation():
    w, gain = weight(32, 512), 1 + abs(normal(512))

    def function(x):
        return tf.quantization.fake_quant_with_min_max_args(x @ w * gain, -8, 8)

    x = normal(2000, 32)
    fast = bs.optimize(function, examples=x, report=None)
    assert np.abs(fast(x) - function(x)).max() < 1.01 * 16 / 255
