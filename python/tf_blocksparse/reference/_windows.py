"""Packed and depthwise convolution and pooling, on images with their channels last."""

from __future__ import annotations

import dataclasses
import itertools
import math
from collections.abc import Sequence
from typing import Any

import tensorflow as tf

from tf_blocksparse.layouts._tiling import tiling_of
from tf_blocksparse.reference import _conv_geometry as geometry
from tf_blocksparse.reference._common import Tensors, ensure_shape, widen
from tf_blocksparse.reference._conv import dense_conv
from tf_blocksparse.reference._conv_geometry import larger, sizes_of
from tf_blocksparse.reference._epilogue import activate

Pads = tuple[tuple[int, int], ...]  # before and after each spatial axis
CONCAT_INPUTS = "x", "second", "third", "fourth", "fifth", "sixth"


@dataclasses.dataclass(frozen=True)
class Window:
    """How a convolution or a pooling moves over the axes between the batch and the channels."""

    taps: tuple[int, ...]
    strides: tuple[int, ...]
    dilations: tuple[int, ...]
    pads: Pads | None  # None for "same", which depends on the image's size

    @classmethod
    def of_one_tap(cls, strides: Sequence[int]) -> Window:
        ones = (1,) * len(strides)
        return cls(ones, tuple(strides), ones, ((0, 0),) * len(strides))

    @classmethod
    def of_attributes(
        cls,
        taps: Sequence[int],
        strides: Sequence[int],
        dilations: Sequence[int],
        padding: str,
        pads: Sequence[int],
    ) -> Window:
        pairs = tuple(zip(pads[::2], pads[1::2], strict=True)) or ((0, 0),) * len(taps)
        same = padding == "same"
        return cls(tuple(taps), tuple(strides), tuple(dilations), None if same else pairs)

    def attributes(self) -> dict[str, Any]:
        """The attributes that describe this window to the native ops, except for the taps."""
        return {
            "strides": list(self.strides),
            "dilations": list(self.dilations),
            "padding": "same" if self.pads is None else "explicit",
            "pads": [pad for pair in self.pads or () for pad in pair],
        }

    @property
    def rank(self) -> int:
        return len(self.taps)

    @property
    def extents(self) -> list[int]:
        return [(n - 1) * step + 1 for n, step in zip(self.taps, self.dilations, strict=True)]

    @property
    def has_pads(self) -> bool:
        """Whether it has any explicit padding."""
        return any(map(any, self.pads or ()))

    def size_terms(self) -> list[tuple[int, int]]:
        """For each axis, `offset` and `stride` of its output size, `(size + offset) // stride`."""
        if self.pads is None:
            return [(stride - 1, stride) for stride in self.strides]
        axes = zip(self.pads, self.extents, self.strides, strict=True)
        return [(sum(pads) - extent + stride, stride) for pads, extent, stride in axes]

    def padded(self, x: tf.Tensor) -> tuple[tf.Tensor, str]:
        """`x` with the explicit pads, and the padding that a stock op then takes."""
        if self.pads is None:
            return x, "SAME"
        return tf.pad(x, [(0, 0), *self.pads, (0, 0)]) if self.has_pads else x, "VALID"


def packed_conv(
    x: tf.Tensor,
    tiles: tf.Tensor,
    scales: tf.Tensor | None = None,
    bias: tf.Tensor | None = None,
    residual: tf.Tensor | None = None,
    gains: tf.Tensor | None = None,
    slopes: tf.Tensor | None = None,
    *,
    layout: bytes,
    taps: Sequence[int],
    activation: str,
    **options: Any,
) -> Tensors:
    """As in the plain form of a packed product, `x` is not quantised."""
    tiling, x, rank = tiling_of(layout), widen(x), len(taps)
    tiles = tf.stop_gradient(tiles if scales is None else tiling.dequantize(tiles, scales))
    inputs, outputs = tiling.grid.shape
    channels = inputs // math.prod(taps)
    kernel = tf.reshape(
        tiling.unpack(tf.cast(tiles, x.dtype)), [math.prod(taps), channels, outputs]
    )
    x = ensure_shape(x, [None] * (rank + 1) + [channels])
    if gains is not None:
        x *= tf.reshape(widen(gains), [-1, *[1] * rank, channels])
    axes = geometry.axes_of(sizes_of(x, 1, rank), taps, **options)
    z = dense_conv(x, kernel, axes, options["padding"], transpose=False)
    shape = [*sizes_of(x, 0, 1), *(axis.outputs for axis in axes), outputs]
    z = tf.reshape(z, [tf.cast(size, tf.int32) for size in shape])
    for term in bias, residual:
        z = z if term is None else z + tf.cast(term, z.dtype)
    return {"y": activate(z, activation, slopes)}


def depthwise_conv(
    x: tf.Tensor,
    filters: tf.Tensor,
    bias: tf.Tensor | None = None,
    slopes: tf.Tensor | None = None,
    *,
    activation: str,
    **options: Any,
) -> Tensors:
    window = Window.of_attributes(filters.shape[:-1], **options)
    if _has_depthwise_op(window):
        z = stock_conv(widen(x), widen(filters)[..., None, :], window, filters.shape[-1])
    else:  # A convolution in groups would have no gradient on the CPU.
        z = _depthwise_by_taps(widen(x), widen(filters)[..., None], window)
    z = z if bias is None else z + widen(bias)
    return {"y": activate(z, activation, slopes)}


def pool(x: tf.Tensor, *, kind: str, **options: Any) -> Tensors:
    window = Window.of_attributes(**options)
    if kind == "image_mean":
        return {"y": tf.reduce_mean(widen(x), list(range(1, window.rank + 1)), keepdims=True)}
    x, padding = window.padded(x)
    reduce = tf.nn.max_pool if kind == "max" else tf.nn.avg_pool
    return {"y": reduce(widen(x), list(window.taps), list(window.strides), padding)}


def group_norm(
    x: tf.Tensor,
    gain: tf.Tensor,
    offset: tf.Tensor,
    *,
    groups: int,
    epsilon: float,
    activation: str,
) -> Tensors:
    shape, channels = tf.shape(x), tf.size(gain)
    positions, width = tf.reduce_prod(shape[1:-1]), channels // groups
    z = tf.reshape(widen(x), [shape[0], positions, groups, width])
    # Grappler would multiply by the reciprocal anyway, and so give other bits than a division.
    share = 1 / (tf.cast(positions, z.dtype) * tf.cast(width, z.dtype))
    z -= tf.reduce_sum(z, (1, 3), keepdims=True) * share
    z *= tf.math.rsqrt(tf.reduce_sum(tf.square(z), (1, 3), keepdims=True) * share + epsilon)
    z = tf.reshape(z, shape) * tf.cast(gain, z.dtype) + tf.cast(offset, z.dtype)
    return {"y": activate(z, activation)}


def concat(**parts: tf.Tensor) -> Tensors:
    return {"y": tf.concat([parts[name] for name in CONCAT_INPUTS if name in parts], -1)}


def stock_conv(
    x: tf.Tensor, kernel: tf.Tensor, window: Window, groups: int, pads_inside: bool = False
) -> tf.Tensor:
    """A convolution in stock ops that run on every device, and that LiteRT and tf2onnx convert.

    `kernel` is `[*taps, inputs of a group, outputs]`. With `pads_inside`, explicit padding is an
    attribute where TensorFlow has one, which saves cuDNN a copy.
    """
    strides, dilations = list(window.strides), list(window.dilations)
    is_depthwise = groups > 1 and kernel.shape[-2] == 1
    if window.rank == 1:
        # TensorFlow's depthwise op needs equal strides, and on one line any stride will do.
        pads = window.pads and ((0, 0), *window.pads)
        steps = (strides[0] if is_depthwise else 1, *strides)
        line = Window((1, *window.taps), steps, (1, *dilations), pads)
        y = stock_conv(tf.expand_dims(x, 1), tf.expand_dims(kernel, 0), line, groups, pads_inside)
        return tf.squeeze(y, 1)
    is_dilated, is_strided = max(dilations) > 1, max(strides) > 1
    if is_depthwise and (window.rank == 3 or _has_depthwise_op(window)):
        filters = tf.reshape(kernel, [*window.taps, groups, kernel.shape[-1] // groups])
        if window.rank == 3:
            return _depthwise_by_taps(x, filters, window)
        x, padding = window.padded(x)
        return tf.nn.depthwise_conv2d(x, filters, [1, *strides, 1], padding, dilations=dilations)
    if window.rank == 3 and groups > 1:  # which the CPU has no op for
        pairs = zip(tf.split(x, groups, -1), tf.split(kernel, groups, -1), strict=True)
        return tf.concat([stock_conv(part, own, window, 1) for part, own in pairs], -1)
    # With pads inside, TensorFlow divides by zero on an empty image, and ends the process.
    is_never_empty = x.shape.rank == 4 and all(x.shape[1:3])
    if pads_inside and is_never_empty and window.has_pads and window.pads:
        return tf.nn.conv2d(x, kernel, strides, [(0, 0), *window.pads, (0, 0)], dilations=dilations)
    x, padding = window.padded(x)
    if window.rank == 2:
        return tf.nn.conv2d(x, kernel, strides, padding, dilations=dilations)
    if is_dilated and not is_strided:
        return tf.nn.convolution(x, kernel, 1, padding, "NDHWC", dilations)
    return tf.nn.conv3d(x, kernel, [1, *strides, 1], padding, dilations=[1, *dilations, 1])


def _has_depthwise_op(window: Window) -> bool:
    """Whether TensorFlow's depthwise op takes this window."""
    has_equal_strides = len(set(window.strides)) == 1
    is_strided_and_dilated = max(window.strides) > 1 and max(window.dilations) > 1
    return window.rank < 3 and has_equal_strides and not is_strided_and_dilated


def _depthwise_by_taps(x: tf.Tensor, filters: tf.Tensor, window: Window) -> tf.Tensor:
    """A depthwise convolution as a sum over taps. `filters` is `[*taps, channels, multiplier]`."""
    axes = geometry.axes_of(sizes_of(x, 1, window.rank), window.taps, **window.attributes())
    spans = [(axis.outputs - 1) * axis.stride + 1 for axis in axes]
    pads = [
        (axis.pad, larger(span + axis.extent - 1 - axis.pad - axis.inputs, 0))
        for axis, span in zip(axes, spans, strict=True)
    ]
    x = tf.pad(x, [(0, 0), *pads, (0, 0)])
    total = 0
    for tap in itertools.product(*map(range, window.taps)):
        part = x
        for d, (place, axis, span) in enumerate(zip(tap, axes, spans, strict=True)):
            places = place * axis.dilation + tf.range(0, span, axis.stride, tf.int64)
            part = tf.gather(part, places, axis=d + 1)
        total += part[..., None] * filters[tap]
    outputs = filters.shape[-2] * filters.shape[-1]
    return tf.reshape(total, [*sizes_of(x, 0, 1), *(axis.outputs for axis in axes), outputs])
