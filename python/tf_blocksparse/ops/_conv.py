"""`conv` and `conv_transpose`: their arguments, and the choice of the plain or the packed op."""

from collections.abc import Sequence
from typing import Any

import tensorflow as tf

from tf_blocksparse.layouts import BlockLayout, ChannelGroups
from tf_blocksparse.ops import _conv_arguments as keywords
from tf_blocksparse.ops._arguments import Arguments, public_op
from tf_blocksparse.ops._conv_ops import convolve, image_of
from tf_blocksparse.ops._epilogue import ACTIVATIONS
from tf_blocksparse.ops._packed import PackedWeights
from tf_blocksparse.ops._signature import Attributes
from tf_blocksparse.ops._windows import packed_conv
from tf_blocksparse.reference._common import Tensors
from tf_blocksparse.reference._windows import Window

PerAxis = int | Sequence[int]
Padding = str | Sequence[Sequence[int]]


@public_op
def conv(
    x: Any,
    filters: Any,
    layout: BlockLayout | ChannelGroups | None = None,
    *,
    strides: PerAxis = 1,
    padding: Padding = "valid",
    dilations: PerAxis = 1,
    data_format: str = "channels_last",
    bias: Any = None,
    activation: str | None = None,
) -> tf.Tensor:
    """TensorFlow's convolution with `layout.unpack(filters)`, then the bias and the activation.

    Args:
        x: `[batch, *sizes, inputs]` or `[batch, inputs, *sizes]`, with one to three sizes.
        filters: `[*taps, *layout.weight_shape]`, in the dtype of `x`; or what `prepack` gave, which
            takes no `layout`.
        layout: which input channels feed which output channels.
        strides: an int, or one for each spatial axis.
        padding: "valid", "same", "causal" in 1-D, or `(before, after)` for each spatial axis.
        dilations: an int, or one for each spatial axis.
        data_format: "channels_last" or "channels_first".
        bias: one value for each channel of the result.
        activation: None, "relu", "gelu" (the erf form), "gelu_tanh", "silu", "relu6" or
            "hard_swish".

    Returns:
        `[batch, *sizes, outputs]`, or `[batch, outputs, *sizes]`, in the dtype of `x`.

    Raises:
        TypeError: if an argument has the wrong type or dtype.
        ValueError: if a shape does not fit the layout, or the filter is larger than the image.
            Where the op itself finds this, the error is `tf.errors.InvalidArgumentError`.

    Examples:
        >>> layout = bs.BlockLayout.random((32, 64), block_size=16, density=0.5)
        >>> filters = tf.ones((3, 3, *layout.weight_shape))
        >>> bs.conv(tf.ones((1, 8, 8, 32)), filters, layout, strides=2, padding="same").shape
        TensorShape([1, 4, 4, 64])
    """
    arguments = Arguments("conv")
    activation = arguments.choice("activation", activation, ACTIVATIONS)
    x = arguments.data("x", x)
    if isinstance(filters, PackedWeights):
        _check_packed(arguments, x, filters, layout)
        if filters._taps and filters._tiling:
            options = strides, padding, dilations, data_format
            return _convolve_packed(arguments, x, filters, *options, bias, activation)
        filters, layout = _as_filters(filters, x.dtype)
    inputs, attributes, _ = _prepare(
        arguments, x, filters, layout, strides, padding, dilations, data_format, bias
    )
    return convolve(inputs, attributes, activation)


@public_op
def conv_transpose(
    x: Any,
    filters: Any,
    layout: BlockLayout | ChannelGroups,
    output_shape: Any = None,
    *,
    strides: PerAxis = 1,
    padding: Padding = "valid",
    dilations: PerAxis = 1,
    data_format: str = "channels_last",
    bias: Any = None,
    activation: str | None = None,
) -> tf.Tensor:
    """The transposed convolution: the adjoint of `conv` with the same filters, layout and keywords.

    Args:
        x: an image whose channels are the layout's outputs.
        filters: `[*taps, *layout.weight_shape]`, in the dtype of `x`.
        layout: that of the `conv` that this is the adjoint of.
        output_shape: the result's spatial sizes, which `conv` must take to those of `x`. By default
            they are those of Keras's transposed convolutions, less any explicit padding.
        strides: as in `conv`.
        padding: as in `conv`.
        dilations: as in `conv`.
        data_format: as in `conv`.
        bias: one value for each of the layout's inputs.
        activation: as in `conv`.

    Returns:
        An image whose channels are the layout's inputs, in the dtype of `x`.

    Raises:
        TypeError: if an argument has the wrong type or dtype.
        ValueError: if a shape does not fit the layout, or `output_shape` does not fit `x`.
            Where the op itself finds this, the error is `tf.errors.InvalidArgumentError`.

    Examples:
        >>> layout = bs.BlockLayout.random((32, 64), block_size=16, density=0.5)
        >>> filters = tf.ones((3, 3, *layout.weight_shape))
        >>> x = tf.ones((1, 4, 4, 64))
        >>> bs.conv_transpose(x, filters, layout, strides=2, padding="same").shape
        TensorShape([1, 8, 8, 32])
    """
    arguments = Arguments("conv_transpose")
    if isinstance(filters, PackedWeights):
        raise TypeError("conv_transpose: it takes filters with their layout, and no packed weights")
    inputs, attributes, pads = _prepare(
        arguments, x, filters, layout, strides, padding, dilations, data_format, bias
    )
    if output_shape is None:
        sizes = keywords.default_sizes(inputs["x"], inputs["filters"], pads, attributes)
    else:
        sizes = keywords.given_sizes(arguments, output_shape, len(attributes["strides"]))
    keywords.check_sizes(arguments, sizes)
    inputs["image"] = image_of(sizes, inputs["x"].dtype)
    return convolve(inputs, attributes, arguments.choice("activation", activation, ACTIVATIONS))


def _check_packed(arguments: Arguments, x: tf.Tensor, packed: PackedWeights, layout: Any) -> None:
    if layout is not None:
        raise ValueError("conv: packed weights take no layout")
    if len(packed.shape) < 3:
        expected, got = "[*taps, inputs, outputs]", f"a matrix of shape {packed.shape}"
        raise ValueError(arguments.message("the packed weights", expected, got))
    is_float64_form = packed.dtype == tf.float32 and x.dtype == tf.float64
    if packed.dtype not in (tf.int8, x.dtype) and not is_float64_form:
        expected = f"{packed.dtype.name}, as the packed weights are"
        raise TypeError(arguments.message("x", expected, x.dtype.name))


def _as_filters(packed: PackedWeights, dtype: tf.DType) -> tuple[tf.Tensor, Any]:
    """Plain filters and their layout, from packed weights that the packed op cannot take.

    `prepack` either kept those as they were, or took their axis of taps for one of groups.
    """
    if packed._tiling is None:
        filters, layout = packed.values, packed.layout
    else:
        filters, layout = packed.unpack()[:, None], BlockLayout([[1]], packed.shape[1:])
    return tf.stop_gradient(tf.cast(filters, dtype)), layout


def _convolve_packed(
    arguments: Arguments,
    x: tf.Tensor,
    packed: PackedWeights,
    strides: PerAxis,
    padding: Padding,
    dilations: PerAxis,
    data_format: str,
    bias: Any,
    activation: str,
) -> tf.Tensor:
    assert packed._tiling
    taps, rank = tuple(packed._taps), len(packed._taps)
    spacings = keywords.each_axis(arguments, "dilations", dilations, rank)
    pads = keywords.padding_of(arguments, padding, rank)
    window = Window.of_attributes(
        taps,
        keywords.each_axis(arguments, "strides", strides, rank),
        spacings,
        **keywords.padding_attributes(arguments, pads, tf.TensorShape(taps), spacings[0]),
    )
    if x.shape.rank not in (None, rank + 2):
        expected = f"of rank {rank + 2}, as the packed weights have {rank} axes of taps"
        raise ValueError(arguments.message("x", expected, f"shape {x.shape.as_list()}"))
    data_format = arguments.choice("data_format", data_format, keywords.DATA_FORMATS)
    is_first = data_format == "channels_first"  # the packed op takes only channels-last images
    inputs = {
        "x": tf.transpose(x, [0, *range(2, rank + 2), 1]) if is_first else x,
        "tiles": arguments.tensor("filters", packed.values),
        **arguments.parameters(x, bias=bias),
    }
    if packed.scales is not None:
        inputs["scales"] = arguments.tensor("scales", packed.scales)
    y = packed_conv(inputs, packed._tiling, window, activation)
    return tf.transpose(y, [0, rank + 1, *range(1, rank + 1)]) if is_first else y


def _prepare(
    arguments: Arguments,
    x: Any,
    filters: Any,
    layout: BlockLayout | ChannelGroups | None,
    strides: PerAxis,
    padding: Padding,
    dilations: PerAxis,
    data_format: str,
    bias: Any,
) -> tuple[Tensors, Attributes, str | list[tuple[int, int]]]:
    """The inputs and attributes that `conv` and `conv_transpose` share, and the checked padding."""
    x = arguments.data("x", x)
    filters = arguments.like(x, "filters", filters)
    encoded = arguments.connections(layout)
    rank = keywords.spatial_rank(arguments, x, filters, layout, strides, dilations, padding)
    spacings = keywords.each_axis(arguments, "dilations", dilations, rank)
    pads = keywords.padding_of(arguments, padding, rank)
    attributes = {
        "layout": encoded,
        "strides": keywords.each_axis(arguments, "strides", strides, rank),
        "dilations": spacings,
        "data_format": arguments.choice("data_format", data_format, keywords.DATA_FORMATS),
        **keywords.padding_attributes(arguments, pads, filters.shape, spacings[0]),
    }
    return {"x": x, "filters": filters, **arguments.parameters(x, bias=bias)}, attributes, pads
