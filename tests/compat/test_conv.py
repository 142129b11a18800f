import math
import pickle

import numpy as np
import pytest
import tensorflow as tf

import tf_blocksparse as bs
from kernels.checks import normal
from ops.harness import MODES, assert_close
from tf_blocksparse.compat import conv as old

from .checks import check

DIAGONAL = [(range(32 * b, 32 * b + 32), range(48 * b, 48 * b + 48)) for b in range(4)]
OVERLAPPING = [(range(8 * b, 8 * b + 16), range(16 * b, 16 * b + 32)) for b in range(8)]
RAGGED = [([4, 0], [2, 1, 0]), ([1, 2], [5, 3, 4]), ([3, 0, 2], [6])]
GEOMETRIES = {
    "1d": {"TRS": (3,), "DHW": (9,)},
    "even": {"TRS": (2,), "DHW": (6,), "strides": (2,)},
    "valid": {"TRS": (2, 3), "DHW": (4, 5), "padding": "VALID"},
    "strided": {"TRS": (3, 3), "DHW": (6, 5), "strides": (1, 2, 2)},
    "dilated": {"TRS": (3, 3), "DHW": (5, 6), "dilates": (2, 1)},
    "3d": {"TRS": (3, 1, 2), "DHW": (3, 4, 4), "strides": (2, 1), "padding": (1, 0, 2)},
    "short": {"TRS": (3,), "DHW": (8,), "MPQ": (3,), "strides": (2,)},
    "long": {"TRS": (3,), "DHW": (4,), "MPQ": (13,), "strides": (2,)},
}
each_direction = pytest.mark.parametrize("deconv", [False, True], ids=["conv", "deconv"])


def make(deconv, BCK, **geometry):
    return (old.BlocksparseDeconv if deconv else old.BlocksparseConv)(BCK, **geometry)


def filters_of(BCK, TRS, F, deconv):
    """Each block's, as [outputs, inputs, *TRS]."""
    shapes = [(len(c), len(k), *TRS) if deconv else (len(k), len(c), *TRS) for c, k in BCK]
    parts = np.split(F.ravel(), np.cumsum(list(map(math.prod, shapes)))[:-1])
    return [f.reshape(s).swapaxes(0, int(deconv)) for f, s in zip(parts, shapes, strict=True)]


def convolve(F, I, deconv, BCK, TRS, DHW, MPQ=None, strides=(1,), dilates=(1,), padding="SAME"):
    rank = len(TRS)
    strides, dilates = (np.array([1, 1, *values][-rank:]) for values in (strides, dilates))
    S, W = np.array(TRS), np.array(DHW)
    span = (S - 1) * dilates + 1
    pad = np.array({"SAME": span // 2, "VALID": 0 * S}.get(padding, padding))
    if MPQ is None:
        MPQ = (
            W * strides + S - 2 * pad - S % 2 if deconv else -((span - W - 1 - 2 * pad) // strides)
        )
    whole = np.zeros((1 + max(max(k) for _, k in BCK), I.shape[1], *TRS))
    for (c, k), f in zip(BCK, filters_of(BCK, TRS, F, deconv), strict=True):
        whole[np.ix_(k, c)] += f
    y = np.zeros((len(I), len(whole), *MPQ))
    for q in np.ndindex(*(DHW if deconv else MPQ)):
        for s in np.ndindex(*TRS):
            p = q * strides - pad + s * dilates
            if (p >= 0).all() and (p < (MPQ if deconv else DHW)).all():
                source, target = (q, p) if deconv else (p, q)
                y[(..., *target)] += I[(..., *source)] @ whole[(..., *s)].T
    return y


def check_convolution(mode, rng, deconv, BCK, geometry, dtype="float32"):
    op = make(deconv, BCK, **geometry)
    I = normal(rng, (2, op.i_shape(2)[1], *geometry["DHW"]), dtype)
    inputs = {"F": normal(rng, op.f_shape(), dtype), "I": I}

    def definition(F, I):
        return convolve(F, I, deconv, BCK, **geometry)

    check(mode, rng, op, definition, inputs, ["Conv", "ConvFilterGrad"], vary=["I"])
    return op, inputs, definition(**inputs)


@each_direction
@pytest.mark.parametrize("name", GEOMETRIES)
@pytest.mark.parametrize("BCK", [DIAGONAL, OVERLAPPING], ids=["diagonal", "overlapping"])
def test_geometries(rng, deconv, name, BCK):
    op, inputs, exact = check_convolution(MODES["eager"], rng, deconv, BCK, GEOMETRIES[name])
    F, I = inputs.values()
    whole = pickle.loads(pickle.dumps(op))(F.ravel(), I.reshape(op.i_shape(2)))
    assert_close(whole, exact.reshape(op.o_shape(2)))
    if (name, deconv) in {("short", False), ("long", True), ("valid", True)}:
        with pytest.raises(ValueError, match="give an MPQ"):
            op.to_native(F)
    else:
        layout, filters, keywords = op.to_native(F)
        native = bs.conv_transpose if deconv else bs.conv
        assert_close(native(I, filters, layout, **keywords), exact)


@each_direction
def test_ragged_groups_in_each_mode(mode, rng, deconv):
    check_convolution(mode, rng, deconv, RAGGED, GEOMETRIES["strided"])


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_16_bits(rng, dtype):
    check_convolution(MODES["eager"], rng, False, OVERLAPPING, GEOMETRIES["dilated"], dtype)


def test_shapes():
    op = old.BlocksparseConv(DIAGONAL, (3, 2), (8, 8), strides=(2, 2))
    assert (op.i_shape(5), op.o_shape(5)) == ([5, 128, 1, 8, 8], [5, 192, 1, 4, 5])
    assert (op.f_shape(), op.f_shape(1)) == ([4, 48, 32, 3, 2], [48, 32, 3, 2])
    op = old.BlocksparseDeconv(RAGGED, (3,), (4,), strides=(2,))
    assert (op.i_shape(5), op.o_shape(5)) == ([5, 5, 1, 1, 4], [5, 7, 1, 1, 8])
    assert (op.f_shape(), op.f_shape(2)) == ([45], [3, 1, 3])
    flat = op.collapse_filter([np.full(op.f_shape(b), b) for b in range(3)], np.float16)
    assert flat.dtype == np.float16 and flat.tolist() == [0] * 18 + [1] * 18 + [2] * 9


@each_direction
def test_l2_normalize(mode, rng, deconv):
    op = make(deconv, RAGGED, TRS=(2,), DHW=(4,))

    def definition(F, gain):
        parts = []
        for f, g in zip(filters_of(RAGGED, (2,), F, deconv), np.split(gain, [3, 6]), strict=True):
            f = f * (g / np.sqrt(np.maximum(np.square(f).sum((1, 2)), 2)))[:, None, None]
            parts.append(f.swapaxes(0, int(deconv)).ravel())
        return np.concatenate(parts)

    inputs = {"F": normal(rng, op.f_shape(), "float32"), "gain": normal(rng, 7, "float32")}
    check(mode, rng, lambda **x: op.l2_normalize(**x, epsilon=2), definition, inputs)


def test_outputs_that_overlap_are_normalised_apart_and_take_no_gain(rng):
    op = old.BlocksparseConv(OVERLAPPING, (3,), (4,))
    F = normal(rng, op.f_shape(), "float32")
    assert_close(
        op.l2_normalize(F), F / np.linalg.norm(F.astype(float), axis=(2, 3), keepdims=True)
    )
    with pytest.raises(ValueError, match="outputs do not overlap"):
        op.l2_normalize(F, np.ones(256))


@pytest.mark.parametrize("bias_first", [False, True])
def test_cwise_linear(mode, rng, bias_first):
    def definition(x, gain, bias):
        gain, bias = gain[:, None], bias.reshape(3, 1)
        return np.maximum((x + bias) * gain if bias_first else x * gain + bias, 0)

    shapes = {"x": (4, 3, 3), "gain": 3, "bias": (1, 3, 1)}
    inputs = {name: normal(rng, shape, "float32") for name, shape in shapes.items()}
    check(
        mode,
        rng,
        lambda **x: old.cwise_linear(**x, relu=True, bias_first=bias_first),
        definition,
        inputs,
    )


def test_edge_bias_channels_last(mode, rng):
    x, w = tf.zeros((2, 4, 6, 1)), tf.zeros((3, 3, 1, 5))
    strides = [1, 1, 2, 1]
    op = old.conv_edge_bias_init(tf.nn.conv2d(x, w, strides, "SAME"), x, w, strides)
    # TensorFlow pads this width on the right alone.
    groups = np.array([[0, 0, 1], [-1, -1, 2], [-1, -1, 2], [3, 3, 4]])
    assert op.shape == (5, 5)

    def definition(x, g, b):
        return np.where(groups[..., None] < 0, x, x * g[groups] + b[groups])

    shapes = {"x": (2, 4, 3, 5), "g": op.shape, "b": op.shape}
    inputs = {name: normal(rng, shape, "float32") for name, shape in shapes.items()}
    check(mode, rng, op, definition, inputs, vary=["x"])


@pytest.mark.parametrize(
    ("options", "sizes", "groups"),
    [
        ({"dilations": [1, 1, 2]}, (6, 6), [1, 1, 0, 0, 2, 2]),
        ({"padding": "VALID"}, (4, 6), [0, 0, 0, 0]),
        ({"deconv": True}, (4, 4), [1, 0, 0, 2]),
        ({"deconv": True, "strides": [1, 1, 2]}, (3, 6), [1, 0, 0, 0, 0, 0]),
    ],
)
def test_edge_groups_channels_first(options, sizes, groups):
    shapes = [(None, 2, size) for size in sizes]
    op = old.ConvEdgeBias(*shapes, (3, 2, 2), data_format="NCW", **options)
    assert op.shape == (2, max(groups))
    numbers = np.broadcast_to(np.arange(1.0, max(groups) + 1), op.shape)
    assert op(tf.zeros((1, 2, len(groups))), numbers, numbers).numpy().tolist() == [[groups] * 2]


def test_the_edge_bias_of_a_transposed_convolution_has_the_channels_of_its_result():
    y, x, w = tf.zeros((1, 8, 3)), tf.zeros((1, 4, 5)), tf.zeros((3, 3, 5))
    assert old.deconv_edge_bias_init(y, x, w, [1, 2, 1], data_format="NWC").shape == (1, 3)


OP = old.BlocksparseConv(DIAGONAL, (3, 3), (4, 4))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: OP(tf.ones((1, 128, 4, 4)), tf.ones(OP.f_shape())), "I must be of shape"),
        (lambda: OP(tf.ones(OP.f_shape()), tf.ones((1, 128, 16))), "I must have shape"),
        (lambda: OP(tf.ones((4, 32, 48, 3, 3)), tf.ones((1, 128, 4, 4))), "F must be of shape"),
        (lambda: OP.collapse_filter([np.ones(3)]), "the filters must have sizes"),
        (lambda: old.BlocksparseConv(DIAGONAL, (5,), (4,), padding="VALID"), "leaves no output"),
        (lambda: old.BlocksparseConv(DIAGONAL, (3,), (4,), padding="FULL"), "padding must be"),
        (lambda: old.BlocksparseConv(DIAGONAL, 3, (4,)), "TRS must be one to three integers"),
        (lambda: old.ConvEdgeBias((1, 4, 2), (1, 4, 2), (3, 2, 2), [2]), "strides must be 3"),
    ],
)
def test_bad_arguments(call, message):
    with pytest.raises(ValueError, match=message):
        call()
