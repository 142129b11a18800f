"""Which position each tap of a convolution reads, for sizes that may be unknown when tracing."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import tensorflow as tf

from tf_blocksparse.reference._common import Size as Size


def sizes_of(tensor: tf.Tensor, first: int, count: int) -> list[Size]:
    """The sizes of `count` axes, as ints where they are known."""
    axes = range(first, first + count)
    known = [tf.compat.dimension_value(tensor.shape[axis]) for axis in axes]
    if None not in known:
        return known
    shape = tf.shape(tensor, tf.int64)
    return [shape[axis] if size is None else size for axis, size in zip(axes, known, strict=True)]


def spatial_sizes(images: tf.Tensor, rank: int, data_format: str) -> list[Size]:
    return sizes_of(images, 2 if data_format == "channels_first" else 1, rank)


def larger(a: Size, b: Size) -> Size:
    return tf.maximum(a, b) if tf.is_tensor(a) or tf.is_tensor(b) else max(a, b)


def _require(condition: Any, message: str) -> None:
    """Asserts a condition at run time. core/ has checked the sizes that are known when tracing."""
    if tf.is_tensor(condition):
        tf.debugging.Assert(condition, [message])


class Axis(NamedTuple):
    """Output q reads input `q * stride - pad + tap * dilation`."""

    inputs: Size
    outputs: Size
    taps: Size
    stride: int
    dilation: int
    pad: Size

    @property
    def extent(self) -> Size:
        return (self.taps - 1) * self.dilation + 1

    def mirrored(self) -> "Axis":
        """At stride 1, the axis that gives the adjoint when the taps are reversed."""
        pad = self.extent - 1 - self.pad
        return self._replace(inputs=self.outputs, outputs=self.inputs, pad=pad)

    def reads(self, transpose: bool) -> tuple[tf.Tensor, tf.Tensor]:
        """`[taps, positions]`: the position read, and whether there is one."""
        shifts = tf.range(self.taps, dtype=tf.int64)[:, None] * self.dilation - self.pad
        if not transpose:
            read = tf.range(self.outputs, dtype=tf.int64) * self.stride + shifts
            return read, (read >= 0) & (read < self.inputs)
        scaled = tf.range(self.inputs, dtype=tf.int64) - shifts
        read = scaled // self.stride
        return read, tf.equal(read * self.stride, scaled) & (read >= 0) & (read < self.outputs)


def axes_of(
    sizes: Sequence[Size],
    taps: Sequence[Size],
    strides: Sequence[int],
    dilations: Sequence[int],
    padding: str,
    pads: Sequence[int],
) -> list[Axis]:
    """The `Axis` of each spatial size, with its padding and its number of outputs worked out."""
    axes = []
    for d, (size, stride) in enumerate(zip(sizes, strides, strict=True)):
        extent = (taps[d] - 1) * dilations[d] + 1
        if padding == "same":
            outputs = -(-size // stride)
            before = larger((outputs - 1) * stride + extent - size, 0) // 2
        else:
            before, after = pads[2 * d : 2 * d + 2] or (0, 0)
            outputs = (size + before + after - extent) // stride + 1
            _require(outputs > 0, "conv: the filter is larger than the padded image")
        axes.append(Axis(size, outputs, taps[d], stride, dilations[d], before))
    return axes


def check_outputs(axes: Sequence[Axis], sizes: Sequence[Size]) -> None:
    for axis, size in zip(axes, sizes, strict=True):
        _require(axis.outputs == size, "conv: output_shape is impossible for the sizes of x")


def table(axes: Sequence[Axis], transpose: bool) -> tf.Tensor:
    """The flat position that each tap of each result position reads, as `[taps, positions]`.

    A tap that reads nothing gets the position one past the last.
    """
    index, exists = tf.zeros([1, 1], tf.int64), tf.ones([1, 1], tf.bool)
    sources = [axis.outputs if transpose else axis.inputs for axis in axes]
    taps = positions = 1
    for axis, source in zip(axes, sources, strict=True):
        read, inside = axis.reads(transpose)
        taps, positions = taps * axis.taps, positions * (axis.inputs if transpose else axis.outputs)
        shape = [taps, positions]
        index = tf.reshape(index[:, None, :, None] * source + read[None, :, None, :], shape)
        exists = tf.reshape(exists[:, None, :, None] & inside[None, :, None, :], shape)
    return tf.where(exists, index, tf.cast(math.prod(sources), tf.int64))
