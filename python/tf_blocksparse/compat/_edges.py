"""`ConvEdgeBias`. Pickles name this module, so it keeps its path."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
import tensorflow as tf
from numpy.typing import NDArray

from tf_blocksparse.compat._tensors import shaped, wide_dtype
from tf_blocksparse.layouts._geometry import integer
from tf_blocksparse.ops._arguments import Arguments

_OP = "ConvEdgeBias"
_FORMATS = ("NWC", "NHWC", "NDHWC", "NCW", "NCHW", "NCDHW")


def _padded_taps(axis: Sequence[int], same: bool, deconv: bool) -> NDArray[np.bool_]:
    """`[positions, taps]`: whether a tap of one axis falls into padding.

    `axis` is the axis's outputs, inputs, taps, stride and dilation.
    """
    outputs, inputs, taps, stride, dilation = axis
    offsets = np.arange(taps) * dilation
    if same:
        offsets -= max((outputs - 1) * stride + offsets[-1] + 1 - inputs, 0) // 2
    if deconv:
        source, between = np.divmod(np.arange(inputs)[:, None] - offsets, stride)
        return np.asarray((between == 0) & ((source < 0) | (source >= outputs)))
    source = np.arange(outputs)[:, None] * stride + offsets
    return np.asarray((source < 0) | (source >= inputs))


def _number_edges(axes: Sequence[NDArray[np.bool_]]) -> NDArray[np.intp]:
    """Groups the positions by which of their taps fall into padding.

    Returns, for each flat position, 0 if no tap is padded, and otherwise its group. Groups are
    numbered from 1 in the order of their first positions.
    """
    padded = np.zeros((1, 1), bool)
    for axis in axes:
        padded = (padded[:, None, :, None] | axis[None, :, None, :]).reshape(
            len(padded) * len(axis), -1
        )
    inside = np.zeros_like(padded[:1])  # goes first, so that "no tap is padded" is group 0
    patterns = np.packbits(np.concatenate([inside, padded]), axis=1)
    _, firsts, groups = np.unique(patterns, return_index=True, return_inverse=True, axis=0)
    numbers = np.argsort(np.argsort(firsts))
    return np.asarray(numbers[groups.ravel()[1:]])  # without the row that was put in front


class ConvEdgeBias:
    """Applies a gain and a bias where the filter of a dense convolution meets the padding.

    The positions at the edges are grouped by which of their taps fall into the padding, and each
    group has its own gain and bias for each channel. Groups are numbered in the order of their
    first positions. The arguments describe `y = tf.nn.convolution(x, w, ...)`.

    Args:
        y_shape: the shape of the convolution's result. The batch size is ignored.
        x_shape: the shape of its input. The batch size is ignored.
        w_shape: the shape of its filter, `[*taps, inputs, outputs]`.
        strides: one stride for each axis of `x`, including the batch and the channels; by default
            1.
        padding: "SAME" or "VALID", by TensorFlow's rule, which counts the filter's dilated span.
        data_format: "NWC", "NHWC", "NDHWC", "NCW", "NCHW" or "NCDHW".
        dilations: one dilation for each axis, as for `strides`.
        deconv: if False, the object applies to `y`. If True, it applies to the result of the
            transposed convolution, which is shaped as `x`.

    Attributes:
        shape: the shape of the gain and of the bias. It is `(groups, channels)` if the channels are
            last, and otherwise `(channels, groups)`.

    Raises:
        TypeError: if a size is not an integer.
        ValueError: if `padding` or `data_format` is unknown, a size is below 1, or the shapes,
            strides and dilations do not all have the same length, from 3 to 5.

    Examples:
        >>> edges = bs.compat.ConvEdgeBias([1, 4, 1], [1, 4, 1], [3, 1, 1], data_format="NWC")
        >>> edges.shape
        (2, 1)
        >>> y = edges(tf.ones([1, 4, 1]), g=[[2.0], [3.0]], b=tf.zeros(edges.shape))
        >>> y[0, :, 0].numpy().tolist()
        [2.0, 1.0, 1.0, 3.0]
    """

    def __init__(
        self,
        y_shape: Sequence[Any],
        x_shape: Sequence[Any],
        w_shape: Sequence[Any],
        strides: Sequence[int] | None = None,
        padding: str = "SAME",
        data_format: str = "NHWC",
        dilations: Sequence[int] | None = None,
        deconv: bool = False,
    ) -> None:
        arguments = Arguments(_OP)
        self._first = arguments.choice("data_format", data_format, _FORMATS)[1] == "C"
        same = arguments.choice("padding", str(padding).upper(), ("SAME", "VALID")) == "SAME"
        rank = integer("the rank of y_shape", len(y_shape), 3, 5, _OP)
        spatial = slice(2, None) if self._first else slice(1, -1)

        def sizes(name: str, values: Sequence[Any] | None, part: slice = spatial) -> list[int]:
            values = [1] * rank if values is None else list(values)
            if len(values) != rank:
                raise ValueError(arguments.message(name, f"{rank} integers", values))
            return [integer(name, size, 1, owner=_OP) for size in values[part]]

        axes = zip(
            sizes("y_shape", y_shape),
            sizes("x_shape", x_shape),
            sizes("w_shape", w_shape, slice(-2)),
            sizes("strides", strides),
            sizes("dilations", dilations),
            strict=True,
        )
        self._groups = _number_edges([_padded_taps(axis, same, deconv) for axis in axes])
        self._example = tf.TensorShape(list(x_shape if deconv else y_shape)[1:]).as_list()
        channels = integer("the channels", self._example[0 if self._first else -1], 1, owner=_OP)
        count = int(self._groups.max())
        self.shape = (channels, count) if self._first else (count, channels)

    def __call__(
        self,
        x: Any,
        g: Any,
        b: Any,
        inference: bool = False,
        bench: int = 0,
        name: str | None = None,
    ) -> tf.Tensor:
        """Computes `x * g + b` at the edges, and leaves the other positions as they are.

        Args:
            x: the result of the convolution, with any batch size.
            g: the gain, whose shape is the attribute `shape`.
            b: the bias, shaped as `g`.
            inference: is accepted and ignored.
            bench: is accepted and ignored.
            name: the name scope of this call.

        Returns:
            A tensor with the shape and the dtype of `x`.

        Raises:
            TypeError: if `x`, `g` or `b` is not floating-point.
            ValueError: if `x`, `g` or `b` has the wrong shape.
        """
        x = shaped(_OP, "x", x, [None, *self._example])
        dtype = wide_dtype(x)

        def spread(name: str, values: Any, inside: float) -> tf.Tensor:
            table = tf.cast(shaped(_OP, name, values, self.shape), dtype)
            table = table if self._first else tf.transpose(table)
            table = tf.pad(table, [(0, 0), (1, 0)], constant_values=inside)
            image = tf.gather(table, self._groups, axis=1)
            return tf.reshape(image if self._first else tf.transpose(image), self._example)

        with tf.name_scope(name or _OP):
            return tf.cast(tf.cast(x, dtype) * spread("g", g, 1) + spread("b", b, 0), x.dtype)


def conv_edge_bias_init(y: Any, x: Any, w: Any, *args: Any, **kwargs: Any) -> ConvEdgeBias:
    """Makes a `ConvEdgeBias` from the tensors of a convolution, in place of their shapes.

    Args:
        y: the result of the convolution.
        x: its input.
        w: its filter.
        *args: the further arguments of `ConvEdgeBias`, from `strides` on.
        **kwargs: the same arguments, by name.

    Returns:
        A `ConvEdgeBias` that applies to `y`.

    Raises:
        TypeError: if a size that is needed is unknown, or is not an integer.
        ValueError: if `ConvEdgeBias` refuses the shapes or the options.

    Examples:
        >>> x, w = tf.zeros([1, 4, 4, 2]), tf.zeros([3, 3, 2, 5])
        >>> y = tf.nn.conv2d(x, w, 1, "SAME")
        >>> bs.compat.conv_edge_bias_init(y, x, w).shape  # four sides and four corners
        (8, 5)
    """
    return ConvEdgeBias(y.shape, x.shape, w.shape, *args, **kwargs)


def deconv_edge_bias_init(y: Any, x: Any, w: Any, *args: Any, **kwargs: Any) -> ConvEdgeBias:
    """Makes a `ConvEdgeBias` from the tensors of a transposed convolution from `x` to `y`.

    Args:
        y: the result of the transposed convolution.
        x: its input.
        w: its filter.
        *args: the further arguments of `ConvEdgeBias`, from `strides` to `dilations`.
        **kwargs: the same arguments, by name.

    Returns:
        A `ConvEdgeBias` that applies to `y`.

    Raises:
        TypeError: if a size that is needed is unknown, or is not an integer.
        ValueError: if `ConvEdgeBias` refuses the shapes or the options.

    Examples:
        >>> y, x, w = tf.zeros([1, 8, 3]), tf.zeros([1, 4, 5]), tf.zeros([3, 3, 5])
        >>> bs.compat.deconv_edge_bias_init(y, x, w, [1, 2, 1], data_format="NWC").shape
        (1, 3)
    """
    return conv_edge_bias_init(x, y, w, *args, **kwargs, deconv=True)
