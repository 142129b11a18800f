"""Convolution, as TensorFlow's own with the dense kernel, or as gathers and batched products."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import tensorflow as tf

from tf_blocksparse.reference import _conv_geometry as geometry
from tf_blocksparse.reference._blocks import clear_unused
from tf_blocksparse.reference._common import Tensors, ensure_shape, pull_back, widen
from tf_blocksparse.reference._conv_geometry import Axis, larger, sizes_of, spatial_sizes
from tf_blocksparse.reference._epilogue import activate
from tf_blocksparse.reference._tiles import Tiling, tiling

_FORMATS = {1: "NWC", 2: "NHWC", 3: "NDHWC"}  # an eager gradient fails on the default, None


def conv(
    x: tf.Tensor,
    filters: tf.Tensor,
    bias: tf.Tensor | None = None,
    image: tf.Tensor | None = None,
    *,
    layout: bytes,
    data_format: str,
    activation: str = "none",
    keep_preactivation: bool = False,
    **options: Any,
) -> Tensors:
    rank, transpose = len(options["strides"]), image is not None
    given = spatial_sizes(x, rank, data_format)
    sizes = sizes_of(image, 0, rank) if transpose else given
    axes = geometry.axes_of(sizes, sizes_of(filters, 0, rank), **options)
    if transpose:
        geometry.check_outputs(axes, given)
    else:
        sizes = [axis.outputs for axis in axes]
    taps = math.prod(axis.taps for axis in axes)
    plan = tiling(layout, widen(filters), taps)
    channels, made = (plan.outputs, plan.inputs) if transpose else (plan.inputs, plan.outputs)

    # On the CPU, TensorFlow's convolutions take only channels-last data.
    first = data_format == "channels_first"
    x = tf.transpose(widen(x), [0, *range(2, rank + 2), 1]) if first else widen(x)
    x = ensure_shape(x, [None] * (rank + 1) + [channels])
    rows = [*sizes_of(x, 0, 1), *sizes]

    def gathered() -> tf.Tensor:
        return tf.reshape(_gathered(_patches(x, axes, transpose), plan, transpose), [*rows, made])

    def dense() -> tf.Tensor:
        used_inputs, used_outputs = plan.used()
        read, written = (used_outputs, used_inputs) if transpose else (used_inputs, used_outputs)
        z = dense_conv(clear_unused(x, read), plan.dense(), axes, options["padding"], transpose)
        return clear_unused(tf.reshape(z, [*rows, made]), written)

    z = plan.cost(1 if tf.is_tensor(taps) else taps).cheaper(rows, gathered, dense)
    if bias is not None:
        z += tf.reshape(widen(bias), [made])
    z = tf.transpose(z, [0, rank + 1, *range(1, rank + 1)]) if first else z
    return {"y": activate(z, activation), "preactivation": z}


def conv_filter_grad(x: tf.Tensor, dy: tf.Tensor, filters: tf.Tensor, **options: Any) -> Tensors:
    """The convolution is linear in its filters, so their gradient can be taken at zero."""
    zeros = {"filters": tf.zeros_like(widen(filters))}
    gradients = pull_back(functools.partial(conv, x, **options), zeros, {"y": dy})
    return {"dfilters": gradients["filters"]}


def dense_conv(
    x: tf.Tensor, kernel: tf.Tensor, axes: Sequence[Axis], padding: str, transpose: bool
) -> tf.Tensor:
    """`kernel` is `[taps, inputs, outputs]`. The result may have its leading axes joined."""
    strides, dilations = [axis.stride for axis in axes], [axis.dilation for axis in axes]
    if max(strides) > 1 and max(dilations) > 1:  # which TensorFlow's convolutions refuse
        kernel = tf.transpose(kernel, [0, 2, 1]) if transpose else kernel
        matrix = tf.reshape(kernel, [-1, *sizes_of(kernel, 2, 1)])
        patches = _patches(x, axes, transpose)
        return tf.matmul(tf.reshape(patches, [-1, *sizes_of(matrix, 0, 1)]), matrix)

    shape = [*(axis.taps for axis in axes), *sizes_of(kernel, 1, 2)]
    if transpose and max(strides) > 1:
        return _strided_adjoint(x, tf.reshape(kernel, shape), axes, padding)
    if transpose:  # the CPU has no dilated adjoint, but at stride 1 it is a mirrored convolution
        kernel = tf.transpose(tf.reverse(kernel, [0]), [0, 2, 1])
        shape[-2], shape[-1] = shape[-1], shape[-2]
        axes = [axis.mirrored() for axis in axes]
    if transpose or padding != "same":
        padding = "valid"
        x = _window(x, [(-a.pad, (a.outputs - 1) * a.stride + a.extent) for a in axes])
    kernel = tf.reshape(kernel, shape)
    return tf.nn.convolution(x, kernel, strides, padding.upper(), _FORMATS[len(axes)], dilations)


def _strided_adjoint(
    x: tf.Tensor, kernel: tf.Tensor, axes: Sequence[Axis], padding: str
) -> tf.Tensor:
    same = padding == "same"
    sizes = [a.inputs if same else (a.outputs - 1) * a.stride + a.extent for a in axes]
    shape = [*sizes_of(x, 0, 1), *sizes, *sizes_of(kernel, len(axes), 1)]
    shape = tf.stack([tf.cast(size, tf.int32) for size in shape])
    strides = [axis.stride for axis in axes]
    z = tf.nn.conv_transpose(
        x, kernel, shape, strides, "SAME" if same else "VALID", _FORMATS[len(axes)]
    )
    return z if same else _window(z, [(axis.pad, axis.inputs) for axis in axes])


def _window(x: tf.Tensor, spans: Sequence[tuple[Any, Any]]) -> tf.Tensor:
    """The positions that `(start, size)` gives on each spatial axis, and zeros outside `x`."""
    pairs = list(zip(spans, sizes_of(x, 1, len(spans)), strict=True))
    pads = [[larger(-start, 0), larger(start + size - whole, 0)] for (start, size), whole in pairs]
    if any(tf.is_tensor(pad) or pad for pair in pads for pad in pair):
        x = tf.pad(x, [[0, 0], *pads, [0, 0]])
    starts, sizes = [larger(start, 0) for start, _ in spans], [size for _, size in spans]
    vectors = [0, *starts, 0], [-1, *sizes, -1]
    window = tf.slice(x, *(tf.stack([tf.cast(n, tf.int32) for n in each]) for each in vectors))
    known = [None if tf.is_tensor(size) else size for size in sizes]
    window.set_shape([x.shape[0], *known, x.shape[-1]])
    return window


def _patches(x: tf.Tensor, axes: Sequence[Axis], transpose: bool) -> tf.Tensor:
    """What each tap reads: `[batch * positions, taps, channels]`."""
    batch, *sizes, channels = sizes_of(x, 0, len(axes) + 2)
    flat = tf.pad(tf.reshape(x, [batch, math.prod(sizes), channels]), [[0, 0], [0, 1], [0, 0]])
    table = geometry.table(axes, transpose)
    taps, positions = sizes_of(table, 0, 2)
    patches = tf.gather(flat, tf.reshape(tf.transpose(table), [-1]), axis=1)
    return tf.reshape(patches, [batch * positions, taps, channels])


def _gathered(patches: tf.Tensor, plan: Tiling, transpose: bool) -> tf.Tensor:
    """The convolution as a batched product for each size of tile. It gives `[rows, channels]`.

    A channel id one past the last reads zeros, and what it writes is dropped.
    """
    rows, taps = sizes_of(patches, 0, 2)
    planes = tf.pad(tf.transpose(patches), [[0, 1], [0, 0], [0, 0]])
    pairs = [(t.outputs, t.inputs) if transpose else (t.inputs, t.outputs) for t in plan.batches]
    # All sizes of tile share one gather and one sum, because the gradient of each such op is as
    # large as the whole input.
    sources, targets = (tf.concat([pair[side].ravel() for pair in pairs], 0) for side in (0, 1))
    parts = tf.split(tf.gather(planes, sources), [source.size for source, _ in pairs])
    products = []
    for tiles, (source, target), part in zip(plan.batches, pairs, parts, strict=True):
        count, width = target.shape
        depth = source.shape[1] * taps
        matrices = tf.transpose(tiles.weights, [1, 2, 3, 0] if transpose else [1, 3, 2, 0])
        matrices = tf.reshape(matrices, [count, width, depth])
        product = matrices @ tf.reshape(part, [count, depth, rows])
        products.append(tf.reshape(product, [target.size, rows]))
    made = plan.inputs if transpose else plan.outputs
    sums = tf.math.unsorted_segment_sum(tf.concat(products, 0), targets, made + 1)
    return tf.transpose(sums[:made])
