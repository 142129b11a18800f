"""`optimize` on convolutional networks."""

import functools

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers

import tf_blocksparse as bs
from kernels.dense_conv import Geometry
from layers.checks import assert_close, normal
from ops.harness import calls
from tf_blocksparse.__main__ import main

from .checks import copy_in_float64, ops_of, rewritten, weight
from .serving import Request, from_session

OURS = {f"TfBlocksparse{name}" for name in ("PackedConv", "DepthwiseConv", "Pool", "PackedMatmul")}
IDLE = {"Const", "Identity", "NoOp", "Placeholder", "ReadVariableOp", "Reshape", "VarHandleOp"}


def kernel(*shape, seed=1):
    return tf.Variable(normal(*shape, seed=seed) / np.float32(np.sqrt(np.prod(shape[:-1]))))


def work_of(fast, *inputs):
    """The ops that pass over data."""
    return [op.removeprefix("TfBlocksparse") for op in ops_of(fast, *inputs) if op not in IDLE]


def trained(model):
    """With batch norms that do something."""
    for index, each in enumerate(model.weights):
        values = normal(*each.shape, seed=index)
        if len(each.shape) == 1:
            each.assign(np.exp(values / 3) if "variance" in each.name else 0.5 + values / 3)
    return model


def in_float64(build, model, x):
    """The model's result, from a copy of it that is in float64 and has its channels last."""
    copy = copy_in_float64(build, model)
    return np.asarray(tf.function(copy, jit_compile=True)(np.float64(x)))


def normed(x, activation=None, axis=-1):
    x = layers.BatchNormalization(axis)(x)
    return layers.Activation(activation)(x) if activation else x


def resnet(size=None, data_format="channels_last"):
    """With a stem, a block of each kind of shortcut, and strides as the first ResNets have them."""
    is_first = data_format == "channels_first"
    conv = functools.partial(layers.Conv2D, data_format=data_format)
    norm = functools.partial(normed, axis=1 if is_first else -1)
    x = inputs = keras.Input([3, size, size] if is_first else [size, size, 3])
    x = norm(conv(16, 5, 2)(layers.ZeroPadding2D(2, data_format)(x)), "relu")
    x = layers.MaxPooling2D(3, 2, data_format=data_format)(layers.ZeroPadding2D(1, data_format)(x))
    for stride, has_projection in (1, True), (1, False), (2, True):
        y = norm(conv(16, 1, stride)(x), "relu")
        y = norm(conv(32, 1)(norm(conv(16, 3, padding="same")(y), "relu")))
        x = layers.ReLU()((norm(conv(32, 1, stride)(x)) if has_projection else x) + y)
    return keras.Model(inputs, layers.Dense(5)(layers.GlobalAveragePooling2D(data_format)(x)))


def mobilenet():
    x = inputs = keras.Input([12, 12, 3])
    x = layers.Rescaling(0.5, -1)(x)
    x = normed(layers.Conv2D(24, 3, padding="same", use_bias=False)(x), "hard_swish")
    y = layers.ReLU(6)(normed(layers.Conv2D(48, 1)(x)))
    y = normed(layers.DepthwiseConv2D(5, padding="same")(y), "silu")
    gains = layers.GlobalAveragePooling2D(keepdims=True)(y)
    gains = layers.Conv2D(48, 1, activation="sigmoid")(
        layers.Conv2D(4, 1, activation="relu")(gains)
    )
    x += normed(layers.Conv2D(24, 1)(y * gains))
    x = layers.DepthwiseConv2D(3, 2)(layers.ZeroPadding2D(((0, 1), (0, 1)))(x))
    return keras.Model(inputs, layers.AveragePooling2D(3, 2, "same")(x))


@pytest.mark.parametrize("size", [21, None])
def test_a_resnet_is_nothing_but_our_ops(size):
    model, lines = trained(resnet(size)), []
    fast = bs.optimize(model, report=lines.append)
    for shape in [(2, 21, 21, 3), *[(1, 32, 18, 3), (0, 9, 9, 3)] * (size is None)]:
        with calls() as ran:
            y = fast(x := normal(*shape))
        assert ran["PackedConv"] == 12
        assert_close(y, in_float64(lambda: resnet(size), model, x))
    work = work_of(fast)
    assert {"PackedConv", "Pool", "PackedMatmul"} == set(work)
    assert "12  batch norm or other fixed scale: folded" in lines[0]
    assert "3  convolution with its bias, a residual and relu: packed" in lines[0]
    assert "1  positions that a stride passes over: left out" in lines[0]


def test_channels_first_takes_one_transpose():
    model, x = trained(resnet(21, "channels_first")), normal(2, 21, 21, 3)
    fast = bs.optimize(model, report=None)
    assert_close(fast(x.transpose(0, 3, 1, 2)), in_float64(lambda: resnet(21), model, x))
    work = work_of(fast)
    assert work.count("Transpose") == 1
    assert set(work) == {"PackedConv", "Pool", "PackedMatmul", "Transpose"}


@pytest.mark.parametrize(
    ("axis", "count", "op"),
    [(-1, 2, "Concat"), (3, 6, "Concat"), (3, 7, "ConcatV2"), (1, 2, "ConcatV2")],
)
def test_channels_are_joined_by_our_op(axis, count, op):
    kernels = [kernel(3, 3, 4, 8, seed=seed) for seed in range(count)]

    def function(x):
        return tf.concat([tf.nn.conv2d(x, tf.cast(w, x.dtype), 1, "SAME") for w in kernels], axis)

    x, fast = normal(2, 5, 6, 4), bs.optimize(function, report=None)
    assert_close(fast(x), function(np.float64(x)))
    assert set(work_of(fast, x)) == {"PackedConv", op}


@pytest.mark.parametrize("reason", [None, "second reader", "stride", "few channels", "infinite"])
def test_when_a_depthwise_convolution_takes_its_expansion(reason):
    channels = 12 if reason == "few channels" else 16
    first, second = kernel(1, 1, 8, channels), kernel(3, 3, channels, 1)
    if reason == "infinite":
        first[0, 0, 0, 0].assign(np.inf)

    def function(x):
        y = tf.nn.conv2d(x, tf.cast(first, x.dtype), 2 if reason == "stride" else 1, "SAME")
        y = tf.nn.relu6(y + 0.5)
        z = tf.nn.depthwise_conv2d(y, tf.cast(second, x.dtype), [1] * 4, "SAME")
        return z * y if reason == "second reader" else z

    x, fast = normal(2, 5, 6, 8), bs.optimize(function, report=None)
    assert_close(fast(x), function(np.float64(x)))
    assert ("ExpandedDepthwiseConv" in work_of(fast, x)) == (reason is None)


def test_a_mobilenet_with_squeeze_and_excitation():
    model, x, lines = trained(mobilenet()), normal(3, 12, 12, 3), []
    fast = bs.optimize(model, report=lines.append)
    exact = in_float64(mobilenet, model, x)
    assert_close(fast(x), exact)
    assert_close(tf.function(fast, jit_compile=True)(x), exact)
    with bs.portable():
        assert_close(fast(x), exact)
    convolutions = {"PackedConv", "DepthwiseConv", "ExpandedDepthwiseConv"}
    assert set(work_of(fast)) == {*convolutions, "Pool", "Sigmoid"}
    for words in "and hard_swish", "and relu6", "with gains, its bias and a residual":
        assert words in lines[0]


@pytest.mark.parametrize("build", [functools.partial(resnet, 21), mobilenet])
def test_the_gradient_of_the_image(build):
    model = trained(build())
    x = tf.constant(normal(2, *model.input_shape[1:]))
    with tf.GradientTape(persistent=True) as tape:
        tape.watch(x)
        losses = [tf.reduce_sum(tf.sin(f(x))) for f in (bs.optimize(model, report=None), model)]
    assert_close(*(tape.gradient(loss, x) for loss in losses))


@pytest.mark.parametrize("target", ["stock", "gpu"])
@pytest.mark.parametrize("build", [functools.partial(resnet, 21), mobilenet])
def test_other_targets_fold_and_keep_stock_convolutions(build, target):
    model = trained(build())
    fast, x = bs.optimize(model, target=target, report=None), normal(2, *model.input_shape[1:])
    assert_close(fast(x), in_float64(build, model, x))
    ops = set(ops_of(fast))
    assert "Conv2D" in ops
    assert not ops & (OURS | {"Rsqrt", "Sub"})


@pytest.mark.parametrize("policy", ["mixed_float16", "mixed_bfloat16"])
def test_mixed_precision(policy):
    keras.config.set_dtype_policy(policy)
    try:
        model = trained(resnet(21))
    finally:
        keras.config.set_dtype_policy("float32")
    fast, x = bs.optimize(model, report=None), normal(2, 21, 21, 3)
    exact = in_float64(lambda: resnet(21), model, x)
    assert np.linalg.norm(np.float64(fast(x)) - exact) < 0.02 * np.linalg.norm(exact)
    assert set(work_of(fast)) <= {"Cast", "PartitionedCall", "PackedConv", "Pool", "PackedMatmul"}


LAYERS = {
    "causal": (lambda: layers.Conv1D(20, 3, padding="causal", dilation_rate=4), 1),
    "strided 1-D": (lambda: layers.Conv1D(20, 10, 5), 1),
    "depthwise 1-D": (lambda: layers.DepthwiseConv1D(7, 2, "same"), 1),
    "grouped 1-D": (lambda: layers.Conv1D(24, 3, groups=2), 1),
    "dilated": (lambda: layers.Conv2D(20, 3, padding="same", dilation_rate=(2, 3)), 2),
    "dilated depthwise": (lambda: layers.DepthwiseConv2D(3, padding="same", dilation_rate=2), 2),
    "grouped": (lambda: layers.Conv2D(36, (1, 3), (2, 1), "same", groups=6), 2),
    "a group a channel": (lambda: layers.Conv2D(24, 3, (1, 2), groups=24), 2),
    "separable": (lambda: layers.SeparableConv2D(20, 3, 2), 2),
    "3-D": (lambda: layers.Conv3D(20, (2, 3, 1), (1, 2, 3), "same"), 3),
    "grouped 3-D": (lambda: layers.Conv3D(24, 2, groups=2), 3),
    "depthwise 3-D": (lambda: layers.Conv3D(24, 3, padding="same", groups=24), 3),
}


@pytest.mark.parametrize("name", LAYERS)
def test_kinds_of_convolution_on_any_size(name):
    make, rank = LAYERS[name]

    def build():
        inputs = keras.Input([*[None] * rank, 24])
        return keras.Model(inputs, normed(make()(inputs), "relu"))

    model, x = trained(build()), normal(2, *[23, 6, 5][:rank], 24)
    exact = in_float64(build, model, x)
    fast = bs.optimize(model, report=None)
    assert_close(fast(x), exact)
    assert set(work_of(fast)) <= {"PackedConv", "DepthwiseConv"}
    assert_close(bs.optimize(model, target="stock", report=None)(x), exact)


def with_its_sizes(y):
    return y, tf.shape(y)


@pytest.mark.parametrize("data_format", ["NWC", "NCW"])
def test_a_line_whose_length_is_read_is_convolved_once(data_format):
    filters, x = kernel(3, 24, 20), normal(2, 23, 24)
    exact = tf.nn.conv1d(np.float64(x), np.float64(filters), 2, "VALID").numpy()
    spec = tf.TensorSpec([None, None, 24])
    if data_format == "NCW":
        x, exact, spec = x.swapaxes(1, 2), exact.swapaxes(1, 2), tf.TensorSpec([None, 24, None])
    function = bs.optimize(
        lambda x: with_its_sizes(tf.nn.conv1d(x, filters, 2, "VALID", data_format)), report=None
    ).get_concrete_function(spec)
    y, sizes = function(tf.constant(x))
    assert_close(y, exact)
    assert tuple(sizes) == exact.shape
    assert [op.type for op in function.graph.get_operations() if "Conv" in op.type] == [
        "TfBlocksparsePackedConv"
    ]


BETWEEN = {
    "nothing": lambda x: x,
    "pooling": lambda x: tf.nn.max_pool2d(x, 2, 2, "SAME"),
    "resizing": lambda x: tf.image.resize(x, 2 * tf.shape(x)[1:3]),
    "repeating": lambda x: tf.tile(x, [1, 2, 3, 1]),
    "cropping": lambda x: x[:, 1:, :-2],
    "dilating": lambda x: tf.batch_to_space(
        tf.nn.max_pool2d(tf.space_to_batch(x, [2, 1], [[0, 1], [0, 0]]), 2, 1, "VALID"),
        [2, 1],
        [[0, 0], [0, 0]],
    ),
    "mirroring": lambda x: tf.pad(x, [[0, 0], [1, 2], [2, 1], [0, 0]], "REFLECT"),
}


@pytest.mark.parametrize("between", BETWEEN.values(), ids=BETWEEN)
def test_no_wide_layer_stays_beside_a_narrowed_one_to_give_its_sizes(between):
    first, second = kernel(3, 3, 16, 64), kernel(1, 1, 64, 20)
    second[:, :, ::2].assign(tf.zeros([1, 1, 32, 20]))

    def network(x):
        hidden = tf.nn.relu(tf.nn.conv2d(x, tf.cast(first, x.dtype), 1, "VALID"))
        y = tf.nn.conv2d(tf.cast(between(hidden), x.dtype), tf.cast(second, x.dtype), 1, "VALID")
        return with_its_sizes(y)

    spec, x = tf.TensorSpec([None, None, None, 16]), normal(2, 7, 9, 16)
    function = bs.optimize(network, report=None).get_concrete_function(spec)
    (y, sizes), (exact, _) = function(tf.constant(x)), network(tf.constant(x, tf.float64))
    assert_close(y, exact)
    assert tuple(sizes) == exact.shape
    convolutions = [op for op in function.graph.get_operations() if "Conv" in op.type]
    assert [op.outputs[0].shape[-1] for op in convolutions] == [32, 20]


def test_a_depth_multiplier_is_folded_and_left():
    def function(x, filters, scale):
        return tf.nn.depthwise_conv2d(x, filters, [1] * 4, "SAME") * scale

    report = rewritten(function, [normal(2, 5, 5, 6)], [kernel(3, 3, 6, 2), weight(12)])
    assert "left, as it has a depth multiplier" in report
    assert "folded" in report


def test_a_fused_batch_norm_after_a_convolution_and_alone():
    x, filters = normal(2, 5, 6, 16), kernel(3, 3, 16, 16)
    gain, offset, mean, spread = (normal(16, seed=seed) for seed in range(4))

    def function(x):
        def norm(y):
            given = gain, offset, mean, spread**2
            return tf.compat.v1.nn.fused_batch_norm(y, *given, 0.01, is_training=False)[0]

        return norm(tf.nn.conv2d(tf.nn.relu(norm(x)), filters, 1, "SAME"))

    def exact_norm(y):
        return (y - mean) / np.sqrt(np.float64(spread) ** 2 + 0.01) * gain + offset

    fast, geometry = (
        bs.optimize(function, report=None),
        Geometry((5, 6), (3, 3), (1, 1), (1, 1), "same"),
    )
    exact = exact_norm(geometry.conv(np.maximum(exact_norm(x), 0), np.float64(filters)))
    assert_close(fast(x), exact)
    assert work_of(fast, x) == ["DepthwiseConv", "PackedConv"]


def test_a_dense_layer_takes_in_its_batch_norm():
    def build():
        return keras.Sequential(
            [keras.Input([8]), layers.Dense(20), layers.BatchNormalization(), layers.ReLU(6)]
        )

    model, x = trained(build()), 4 * normal(5, 8)
    fast = bs.optimize(model, report=None)
    assert_close(fast(x), in_float64(build, model, x))
    assert work_of(fast, x) == ["PackedMatmul"]


def conv(x, filters, strides=1, padding="SAME"):
    return tf.nn.conv2d(x, filters, strides, padding)


def padded(x, value=0.0, mode="CONSTANT"):
    return tf.pad(x, [(0, 0), (1, 2), (2, 1), (0, 0)], mode, tf.cast(value, x.dtype))


NEAR_MISSES = {
    "padding of ones": lambda x, k: conv(padded(x, 1.0), k, 1, "VALID"),
    "reflected padding": lambda x, k: conv(padded(x, mode="REFLECT"), k, 1, "VALID"),
    "padding before a strided same": lambda x, k: conv(padded(x), k, 2),
    "padded channels": lambda x, k: conv(tf.pad(x[..., 1:], [(0, 0), (1, 1), (0, 0), (1, 0)]), k),
    "padded maximum of negatives": lambda x, k: tf.nn.max_pool(padded(-abs(x)), 3, 2, "VALID"),
    "padding before a same mean": lambda x, k: tf.nn.avg_pool(padded(conv(x, k)), 3, 2, "SAME"),
    "a scale for each position": lambda x, k: conv(x, k) * k[0, 0, :6, :1],
    "a constant less the result": lambda x, k: k[0, 0, 0] - conv(x, k),
    "a constant over the result": lambda x, k: k[0, 0, 0] / (conv(x, k) ** 2 + 1),
    "a scale after the activation": lambda x, k: tf.nn.relu(conv(x, k)) * k[0, 0, 0] + 1,
    "a result that is read twice": lambda x, k: [y := conv(x, k), y * k[0, 0, 0], y + x],
    "a residual that broadcasts": lambda x, k: conv(x, k) + x[:, :1],
    "a result that broadcasts": lambda x, k: conv(x[:1], k) + x,
    "a residual of other sizes": lambda x, k: conv(x, k, 8) + conv(x, k, 2),
    "a residual after the activation": lambda x, k: tf.nn.relu(conv(x, k)) + x,
    "gains for each position": lambda x, k: conv(x * x[..., :1], k),
    "gains of one image": lambda x, k: conv(x * x[:1, :1, :1], k),
    "a clip at 5": lambda x, k: tf.clip_by_value(8 * conv(x, k), 0, 5),
    "a clip at 6": lambda x, k: tf.clip_by_value(8 * conv(x, k), 0, 6),
    "a clip from -1": lambda x, k: tf.clip_by_value(8 * conv(x, k), -1, 6),
    "hard swish about 2": lambda x, k: (y := conv(x, k)) * tf.nn.relu6(y + 2) / 6,
    "a mean of the rows": lambda x, k: tf.reduce_mean(conv(x, k), 1),
    "two strides": lambda x, k: [conv(y := conv(x, k), k[:1, :1], 2), conv(y, k[:1, :1], 3)],
    "a stride and a result": lambda x, k: [y := conv(x, k), conv(y, k[:1, :1], 2)],
    "a stride over a pattern": lambda x, k: conv(conv(x, k) * k[0, 0, :6], k[:1, :1], 2),
    "a stride of even taps": lambda x, k: conv(conv(x, k[:2, :2]) + x, k[:1, :1], [2, 3]),
    "a large mean": lambda x, k: conv((tf.round(x) + 2.0**23 - 2.0**23) * k[0, 0, 0] + 1, k),
}


@pytest.mark.parametrize("name", NEAR_MISSES)
def test_near_misses(name):
    rewritten(NEAR_MISSES[name], [normal(2, 7, 6, 16)], [kernel(3, 3, 16, 16)], unknown=(0, 1))


def test_int8_keeps_the_images_of_a_batch_apart_in_a_quarter_of_the_size():
    def build():
        x = inputs = keras.Input([8, 8, 3])
        for taps in 3, 3, 1:
            x = normed(layers.Conv2D(128, taps, padding="same")(x), "relu")
        return keras.Model(inputs, x)

    model, lines = trained(build()), []
    fast, x = bs.optimize(model, quantize="int8", report=lines.append), normal(3, 8, 8, 3)
    x[0] *= 1000
    y, exact = fast(x).numpy(), in_float64(build, model, x)
    np.testing.assert_array_equal(y[1:2], fast(x[1:2]))
    assert 1e-4 < np.linalg.norm(y[1] - exact[1]) / np.linalg.norm(exact[1]) < 0.02
    assert "2  convolution with its bias and relu: packed as int8" in lines[0]
    assert "1  convolution: stays float" in lines[0]
    held = sum(each.numpy().nbytes for each in fast.get_concrete_function().variables)
    assert held < 0.28 * 4 * model.count_params()


def test_a_sparse_kernel_loses_its_zero_blocks():
    filters = kernel(3, 3, 32, 32) * np.kron([[1, 0], [1, 1]], np.ones((16, 16), np.float32))
    assert "without its zero blocks" in rewritten(conv, [normal(2, 5, 5, 32)], [filters])


def test_a_signature_that_feeds_features_needs_no_image(tmp_path):
    v1, filters = tf.compat.v1, normal(3, 3, 16, 16) / 12
    with tf.Graph().as_default(), v1.Session() as session:
        image = v1.placeholder(tf.float32, [None, 5, 5, 16])
        features = tf.tanh(conv(image, filters))
        y = conv(features, 2 * filters)
        signatures = {
            name: v1.saved_model.predict_signature_def({"x": x}, {"y": y})
            for name, x in (("whole", image), ("head", features))
        }
        builder = v1.saved_model.Builder(str(tmp_path / "source"))
        builder.add_meta_graph_and_variables(session, ["serve"], signatures)
        builder.save()
    assert main(["optimize", str(tmp_path / "source"), str(tmp_path / "new")]) == 0
    x, geometry = normal(2, 5, 5, 16), Geometry((5, 5), (3, 3), (1, 1), (1, 1), "same")
    (result,) = from_session(tmp_path / "new", [Request("head", {"x": x})])
    assert_close(result["y"], geometry.conv(np.float64(x), 2 * np.float64(filters)))


@pytest.mark.parametrize("pool", [tf.nn.avg_pool1d, tf.nn.max_pool1d])
def test_sizes_after_a_pooling_along_one_axis(pool):
    def pooled(x):
        y = pool(x, 2, 2, "VALID")
        return tf.cast(tf.shape(y), y.dtype), tf.concat([y, tf.zeros_like(y)], -1)

    assert "pooling: threaded" in rewritten(pooled, [normal(2, 6, 3)], unknown=(0, 1, 2))
