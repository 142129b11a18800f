"""`tf-blocksparse check` prints what is installed, and checks each op on every device."""

import sys
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import tensorflow as tf

import tf_blocksparse as bs
from tf_blocksparse.layouts._tiling import tile_matrix
from tf_blocksparse.ops import _windows
from tf_blocksparse.ops._elementwise import elementwise
from tf_blocksparse.ops._recurrence import recurrence
from tf_blocksparse.reference._elementwise import Instruction, Kind
from tf_blocksparse.reference._windows import Window

_TOLERANCES = {tf.float32: 1e-5, tf.float16: 2e-3, tf.bfloat16: 1e-2}
_LAYOUT = bs.BlockLayout.random((96, 150), 32, density=0.5)
_GROUPS = bs.ChannelGroups([(range(20), range(40)), (range(30, 9, -1), range(25, 60, 2))])


class _Check(NamedTuple):
    function: Callable[..., tf.Tensor]
    shapes: Sequence[Sequence[int]]


def _packed(dtype: tf.DType) -> bs.PackedWeights:
    """Packed weights of small integers, which every dtype holds exactly."""
    blocks = np.random.default_rng(0).integers(-4, 5, _LAYOUT.weight_shape)
    return bs.prepack(tf.cast(blocks, dtype), _LAYOUT)


def _image_network(x: tf.Tensor) -> tf.Tensor:
    """The ops that `optimize` makes of a convolutional network."""
    rng, dtype = np.random.default_rng(2), tf.float32 if x.dtype == tf.float64 else x.dtype
    kernel, filters = (rng.integers(-8, 9, shape) / 64 for shape in ((3, 3, 32, 40), (3, 3, 40)))
    window = Window((3, 3), (2, 2), (1, 1), None)
    y = bs.conv(x, bs.prepack(tf.cast(kernel, dtype)), padding="same")
    y = _windows.depthwise_conv({"x": y, "filters": tf.cast(filters, x.dtype)}, window, "silu")
    tiling, tiles = tile_matrix(rng.integers(-8, 9, (40, 40)) / 64)
    weights = {"tiles": tf.cast(tiles, x.dtype), "filters": tf.cast(filters, x.dtype)}
    y = _windows.expanded_depthwise_conv({"x": y, **weights}, tiling, window, "silu", "none")
    gain = tf.cast(rng.integers(1, 9, 40) / 4, tf.float32)
    y = _windows.group_norm(y, gain, gain - 1, 10, 1e-3, "silu")
    program = [(Kind.INPUT, 0, 0), (Kind.CONSTANT, 0, 0), (Kind.ELU, 0, 0), (Kind.MULTIPLY, 1, 2)]
    y = elementwise([y], [Instruction(*each) for each in program], constants=gain[None])
    return _windows.pool(_windows.concat([y, y[..., :3]]), "mean", window)


def _recurrent_layer(x: tf.Tensor, initial: tf.Tensor) -> tf.Tensor:
    """The op that `optimize` makes of an RNN, which takes no 16-bit floats."""
    wide = tf.float64 if x.dtype == tf.float64 else tf.float32
    tiling, tiles = tile_matrix(np.random.default_rng(3).integers(-8, 9, (20, 20)) / 64)
    inputs = {"x": x, "initial": initial, "tiles": tiles, "constants": np.zeros((0, 20))}
    inputs = {name: tf.cast(value, wide) for name, value in inputs.items()}
    cell = [(Kind.INPUT, 0, 0), (Kind.PRODUCT, 0, 0), (Kind.ADD, 0, 1), (Kind.TANH, 2, 0)]
    y = recurrence(inputs, tiling, [Instruction(*each) for each in cell], [3, 3])["y"]
    return tf.cast(y, x.dtype)


_CHECKS = {
    "matmul": _Check(
        lambda x, blocks, bias: bs.matmul(x, blocks, _LAYOUT, bias=bias, activation="gelu"),
        [(37, 96), _LAYOUT.weight_shape, (150,)],
    ),
    "sampled_matmul": _Check(lambda a, b: bs.sampled_matmul(a, b, _LAYOUT), [(37, 96), (37, 150)]),
    "prepack": _Check(
        lambda x, bias: bs.matmul(x, _packed(x.dtype), bias=bias), [(37, 96), (150,)]
    ),
    "grouped_matmul": _Check(
        lambda x, weights: bs.grouped_matmul(x, weights, [20, 0, 15]), [(37, 96), (3, 96, 40)]
    ),
    "conv": _Check(
        lambda x, filters, bias: bs.conv(
            x, filters, _LAYOUT, strides=(1, 2), padding="same", bias=bias, activation="silu"
        ),
        [(2, 7, 9, 96), (3, 2, *_LAYOUT.weight_shape), (150,)],
    ),
    "packed conv": _Check(_image_network, [(2, 7, 9, 32)]),
    "recurrence": _Check(_recurrent_layer, [(4, 3, 20), (1, 3, 20)]),
    "conv_transpose": _Check(
        lambda x, filters: bs.conv_transpose(
            x, filters, _GROUPS, strides=2, dilations=3, data_format="channels_first"
        ),
        [(2, _GROUPS.shape[1], 19), (3, *_GROUPS.weight_shape)],
    ),
    "l2_normalize": _Check(
        lambda weights, gain: bs.l2_normalize(weights, _LAYOUT, gain),
        [_LAYOUT.weight_shape, (150,)],
    ),
    "layer_norm": _Check(bs.layer_norm, [(37, 150), (150,), (150,)]),
    "rms_norm": _Check(bs.rms_norm, [(37, 150), (150,)]),
    "fused_norm": _Check(
        lambda x, bias, residual: (
            bs.fused_norm(x, kind="layer", bias=bias, residual=residual, dropout=0.1, seed=[1, 2]).y
        ),
        [(37, 150), (150,), (37, 150)],
    ),
    "attention": _Check(
        lambda query, key, value, bias: bs.attention(
            query, key, value, bs.masks.longformer(80, 3), bias=bias, dropout=0.1, seed=[1, 2]
        ),
        [(2, 150, 4, 32), (2, 150, 2, 32), (2, 150, 2, 32), (4, 1, 150)],
    ),
}


def _results(check: _Check, inputs: Sequence[tf.Tensor], dtype: tf.DType) -> list[tf.Tensor]:
    """The op's result and gradients, computed in `dtype`."""
    inputs = [tf.cast(value, dtype) for value in inputs]
    with tf.GradientTape() as tape:
        tape.watch(inputs)
        y = check.function(*inputs)
    dy = np.random.default_rng(1).integers(-4, 5, y.shape)
    return [tf.cast(r, tf.float64) for r in [y, *tape.gradient(y, inputs, tf.cast(dy, dtype))]]


def _error(check: _Check, device: str, dtype: tf.DType) -> float:
    """The largest relative error against float64, which runs on the plain-TensorFlow reference."""
    rng = np.random.default_rng(0)
    with tf.device("/CPU:0"):
        inputs = [tf.cast(rng.standard_normal(shape), dtype) for shape in check.shapes]
        expected = _results(check, inputs, tf.float64)
    with tf.device(device):
        actual = _results(check, inputs, dtype)
    pairs = zip(actual, expected, strict=True)
    return float(np.max([np.linalg.norm(a - b) / np.linalg.norm(b) for a, b in pairs]))


def _report(name: str, device: str) -> bool:
    """Checks one op in each dtype, prints a line about it, and returns whether it passed."""
    try:
        errors = {dtype: _error(_CHECKS[name], device, dtype) for dtype in _TOLERANCES}
    except tf.errors.OpError as error:
        passed, details = False, error.message
    else:
        passed = all(error <= _TOLERANCES[dtype] for dtype, error in errors.items())
        details = "  ".join(f"{dtype.name} {error:.1e}" for dtype, error in errors.items())
    print(f"{device:<15}{name:<16}{'ok' if passed else 'FAILED':<8}{details}")
    return passed


def check() -> int:
    """Prints the report, and returns the exit status: 0 if every op passed."""
    try:
        info = bs.info()
    except ValueError as error:
        sys.exit(str(error))
    for key, value in info.items():
        print(f"{key}: {value}")
    print("\nRelative error of results and gradients against float64:")
    tf.config.experimental.enable_tensor_float_32_execution(False)
    kinds = ("CPU", "GPU") if info["cuda_archs"] else ("CPU",)
    devices = [device.name for kind in kinds for device in tf.config.list_logical_devices(kind)]
    passed = [_report(name, device) for device in devices for name in _CHECKS]
    return 0 if all(passed) else 1
