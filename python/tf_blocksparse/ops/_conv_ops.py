"""Convolution, its adjoint and its filter gradient. Each one's gradient is made of the others."""

import functools
from collections.abc import Sequence

import tensorflow as tf

from tf_blocksparse.ops._autodiff import Backward, Call
from tf_blocksparse.ops._epilogue import epilogue_backward, keeps_preactivation
from tf_blocksparse.ops._op import Op
from tf_blocksparse.ops._signature import Attributes
from tf_blocksparse.reference import _conv as reference
from tf_blocksparse.reference._common import Tensors, present
from tf_blocksparse.reference._conv_geometry import Size, spatial_sizes

# The attributes that a convolution shares with its gradients.
_SHARED = ("layout", "strides", "dilations", "padding", "pads", "data_format")


def image_of(sizes: Sequence[Size], dtype: tf.DType) -> tf.Tensor:
    """An empty tensor whose shape tells the op the spatial sizes of the adjoint's result."""
    return tf.zeros([*sizes, 0], dtype)


def convolve(inputs: Tensors, shared: Attributes, activation: str = "none") -> tf.Tensor:
    keep = keeps_preactivation(activation)
    dtypes = dict.fromkeys(("y", "preactivation") if keep else ("y",), inputs["x"].dtype)
    attributes = {**shared, "activation": activation, "keep_preactivation": keep}
    return _CONV(inputs, dtypes, attributes)["y"]


def adjoint(dy: tf.Tensor, filters: tf.Tensor, x: tf.Tensor, shared: Attributes) -> tf.Tensor:
    """The gradient of a convolution's input. `x` gives only its sizes and dtype."""
    image = image_of(spatial_sizes(x, len(shared["strides"]), shared["data_format"]), x.dtype)
    return convolve({"x": dy, "filters": filters, "image": image}, shared)


def filter_grad(x: tf.Tensor, dy: tf.Tensor, filters: tf.Tensor, shared: Attributes) -> tf.Tensor:
    inputs = {"x": x, "dy": dy, "filters": filters}
    return _CONV_FILTER_GRAD(inputs, {"dfilters": x.dtype}, shared)["dfilters"]


def _conv_gradient(call: Call) -> Backward:
    inputs, wanted = call.inputs, call.wanted
    x, filters, transpose = inputs["x"], inputs["filters"], "image" in inputs
    shared = {name: call.attributes[name] for name in _SHARED}
    axis = 1 if shared["data_format"] == "channels_first" else -1
    epilogue = epilogue_backward(call, axis, functools.partial(convolve, inputs, shared))

    def backward(gradients: Tensors) -> Tensors:
        dz, dbias = epilogue(gradients)
        results = present(bias=dbias)
        if "x" in wanted and transpose:
            results["x"] = convolve({"x": dz, "filters": filters}, shared)
        elif "x" in wanted:
            results["x"] = adjoint(dz, filters, x, shared)
        if "filters" in wanted:
            source, result = (dz, x) if transpose else (x, dz)
            results["filters"] = filter_grad(source, result, filters, shared)
        return results

    return backward


def _filter_grad_gradient(call: Call) -> Backward:
    x, dy, shared, wanted = call.inputs["x"], call.inputs["dy"], call.attributes, call.wanted

    def backward(gradients: Tensors) -> Tensors:
        filters = gradients["dfilters"]
        return present(
            x=adjoint(dy, filters, x, shared) if "x" in wanted else None,
            dy=convolve({"x": x, "filters": filters}, shared) if "dy" in wanted else None,
        )

    return backward


_CONV = Op("Conv", reference.conv, _conv_gradient, lambda *_: ("x",), fixed_rank=True)
_CONV_FILTER_GRAD = Op("ConvFilterGrad", reference.conv_filter_grad, _filter_grad_gradient)
