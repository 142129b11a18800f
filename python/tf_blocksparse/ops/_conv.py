"""Convolution, its adjoint and its filter gradient. Each one's gradient is made of the others."""

import functools
from collections.abc import Sequence
from typing import Any

import tensorflow as tf

from tf_blocksparse.layouts import BlockLayout, ChannelGroups
from tf_blocksparse.ops import _conv_arguments as keywords
from tf_blocksparse.ops._arguments import Arguments, public_op
from tf_blocksparse.ops._autodiff import Backward, Call
from tf_blocksparse.ops._epilogue import ACTIVATIONS, epilogue_backward, keeps_preactivation
from tf_blocksparse.ops._op import Op
from tf_blocksparse.ops._signature import Attributes
from tf_blocksparse.reference import _conv as reference
from tf_blocksparse.reference._common import Tensors, present
from tf_blocksparse.reference._conv_geometry import Size, spatial_sizes

PerAxis = int | Sequence[int]
Padding = str | Sequence[Sequence[int]]

_SHARED = ("layout", "strides", "dilations", "padding", "pads", "data_format")


@public_op
def conv(
    x: Any,
    filters: Any,
    layout: BlockLayout | ChannelGroups,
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
        filters: `[*taps, *layout.weight_shape]`, in the dtype of `x`.
        layout: which input channels feed which output channels.
        strides: an int, or one for each spatial axis.
        padding: "valid", "same", "causal" in 1-D, or `(before, after)` for each spatial axis.
        dilations: an int, or one for each spatial axis.
        data_format: "channels_last" or "channels_first".
        bias: one value for each channel of the result.
        activation: None, "relu", "gelu" (the erf form), "gelu_tanh" or "silu".
    """
    arguments = Arguments("conv")
    inputs, attributes, _ = _prepare(
        arguments, x, filters, layout, strides, padding, dilations, data_format, bias
    )
    return _convolve(inputs, attributes, arguments.choice("activation", activation, ACTIVATIONS))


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
    """The adjoint of `conv` with the same filters, layout and keywords.

    So `x` has the layout's outputs as channels, and the result and the bias have its inputs.
    `output_shape` holds the result's spatial sizes, which `conv` must take to those of `x`. By
    default they are those of Keras's transposed convolutions, less any explicit padding.
    """
    arguments = Arguments("conv_transpose")
    inputs, attributes, pads = _prepare(
        arguments, x, filters, layout, strides, padding, dilations, data_format, bias
    )
    if output_shape is None:
        sizes = keywords.default_sizes(inputs["x"], inputs["filters"], pads, attributes)
    else:
        sizes = keywords.given_sizes(arguments, output_shape, len(attributes["strides"]))
    keywords.check_sizes(arguments, sizes)
    inputs["image"] = _image(sizes, inputs["x"].dtype)
    return _convolve(inputs, attributes, arguments.choice("activation", activation, ACTIVATIONS))


def _prepare(
    arguments: Arguments,
    x: Any,
    filters: Any,
    layout: BlockLayout | ChannelGroups,
    strides: PerAxis,
    padding: Padding,
    dilations: PerAxis,
    data_format: str,
    bias: Any,
) -> tuple[Tensors, Attributes, str | list[tuple[int, int]]]:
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
        **keywords.padding_attributes(arguments, pads, filters, spacings[0]),
    }
    return {"x": x, "filters": filters, **arguments.parameters(x, bias=bias)}, attributes, pads


def _image(sizes: Sequence[Size], dtype: tf.DType) -> tf.Tensor:
    """Tells the op the sizes of the adjoint's result, and holds no data."""
    return tf.zeros([*sizes, 0], dtype)


def _convolve(inputs: Tensors, shared: Attributes, activation: str = "none") -> tf.Tensor:
    keep = keeps_preactivation(activation)
    dtypes = dict.fromkeys(("y", "preactivation") if keep else ("y",), inputs["x"].dtype)
    attributes = {**shared, "activation": activation, "keep_preactivation": keep}
    return _CONV(inputs, dtypes, attributes)["y"]


def _adjoint(dy: tf.Tensor, filters: tf.Tensor, x: tf.Tensor, shared: Attributes) -> tf.Tensor:
    image = _image(spatial_sizes(x, len(shared["strides"]), shared["data_format"]), x.dtype)
    return _convolve({"x": dy, "filters": filters, "image": image}, shared)


def _filter_grad(x: tf.Tensor, dy: tf.Tensor, filters: tf.Tensor, shared: Attributes) -> tf.Tensor:
    inputs = {"x": x, "dy": dy, "filters": filters}
    return _CONV_FILTER_GRAD(inputs, {"dfilters": x.dtype}, shared)["dfilters"]


def _conv_gradient(call: Call) -> Backward:
    inputs, wanted = call.inputs, call.wanted
    x, filters, transpose = inputs["x"], inputs["filters"], "image" in inputs
    shared = {name: call.attributes[name] for name in _SHARED}
    axis = 1 if shared["data_format"] == "channels_first" else -1
    epilogue = epilogue_backward(call, axis, functools.partial(_convolve, inputs, shared))

    def backward(gradients: Tensors) -> Tensors:
        dz, dbias = epilogue(gradients)
        results = present(bias=dbias)
        if "x" in wanted and transpose:
            results["x"] = _convolve({"x": dz, "filters": filters}, shared)
        elif "x" in wanted:
            results["x"] = _adjoint(dz, filters, x, shared)
        if "filters" in wanted:
            source, result = (dz, x) if transpose else (x, dz)
            results["filters"] = _filter_grad(source, result, filters, shared)
        return results

    return backward


def _filter_grad_gradient(call: Call) -> Backward:
    x, dy, shared, wanted = call.inputs["x"], call.inputs["dy"], call.attributes, call.wanted

    def backward(gradients: Tensors) -> Tensors:
        filters = gradients["dfilters"]
        return present(
            x=_adjoint(dy, filters, x, shared) if "x" in wanted else None,
            dy=_convolve({"x": x, "filters": filters}, shared) if "dy" in wanted else None,
        )

    return backward


_CONV = Op("Conv", reference.conv, _conv_gradient, lambda *_: ("x",), fixed_rank=True)
_CONV_FILTER_GRAD = Op("ConvFilterGrad", reference.conv_filter_grad, _filter_grad_gradient)
