"""The ops that `optimize` makes for images: convolutions, pooling, concatenation and group norm.

They have no gradient kernels of their own. Their gradients use those of `conv`, or plain ops.
"""

import functools
import math
from collections.abc import Sequence
from typing import Any

import tensorflow as tf

from tf_blocksparse.layouts import BlockLayout, ChannelGroups
from tf_blocksparse.layouts._tiling import Tiling, tiling_of
from tf_blocksparse.ops._autodiff import Backward, Call, through_reference
from tf_blocksparse.ops._conv_ops import adjoint, filter_grad
from tf_blocksparse.ops._epilogue import activation_backward
from tf_blocksparse.ops._op import Op
from tf_blocksparse.reference import _windows as reference
from tf_blocksparse.reference._common import Tensors, present, pull_back, widen
from tf_blocksparse.reference._epilogue import activate
from tf_blocksparse.reference._windows import Window


def packed_conv(inputs: Tensors, tiling: Tiling, window: Window, activation: str) -> tf.Tensor:
    """`inputs` has `x` and `tiles`, and may have `scales`, `bias`, `residual` and `gains`.

    The activations "leaky_relu" and "prelu" also take `slopes`, one for each output.
    """
    own = {"layout": tiling.index._encoded, "taps": list(window.taps), "activation": activation}
    return _PACKED_CONV(inputs, {"y": inputs["x"].dtype}, window.attributes() | own)["y"]


def depthwise_conv(inputs: Tensors, window: Window, activation: str) -> tf.Tensor:
    """`inputs` has `x` and `filters`, `[*taps, channels]`, and may have `bias` and `slopes`."""
    attributes = window.attributes() | {"activation": activation}
    return _DEPTHWISE_CONV(inputs, {"y": inputs["x"].dtype}, attributes)["y"]


def expanded_depthwise_conv(
    inputs: Tensors, tiling: Tiling, window: Window, expansion_activation: str, activation: str
) -> tf.Tensor:
    """A packed 1 x 1 convolution, and then a depthwise one with this window.

    `inputs` has `x`, `tiles` and `filters`. It may have `bias` and `slopes`, and the same for the
    first convolution as `expansion_bias` and `expansion_slopes`.
    """
    own = {"expansion_activation": expansion_activation, "activation": activation}
    attributes = window.attributes() | own | {"layout": tiling.index._encoded}
    return _EXPANDED_DEPTHWISE_CONV(inputs, {"y": inputs["x"].dtype}, attributes)["y"]


def pool(x: tf.Tensor, kind: str, window: Window) -> tf.Tensor:
    attributes = window.attributes() | {"kind": kind, "taps": list(window.taps)}
    return _POOL({"x": x}, {"y": x.dtype}, attributes)["y"]


def concat(parts: Sequence[tf.Tensor]) -> tf.Tensor:
    """Joins from two to six images on their last axis."""
    inputs = dict(zip(reference.CONCAT_INPUTS[: len(parts)], parts, strict=True))
    return _CONCAT(inputs, {"y": parts[0].dtype}, {})["y"]


def group_norm(
    x: tf.Tensor, gain: tf.Tensor, offset: tf.Tensor, groups: int, epsilon: float, activation: str
) -> tf.Tensor:
    """`gain` and `offset` are float32, with a number for each channel."""
    attributes = {"groups": groups, "epsilon": epsilon, "activation": activation}
    return _GROUP_NORM({"x": x, "gain": gain, "offset": offset}, {"y": x.dtype}, attributes)["y"]


def _before_activation(op: Op, call: Call, dy: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor | None]:
    """The gradients of the activation's input and of the bias."""
    activation, y = call.attributes["activation"], call.outputs["y"]
    saved = y if activation == "relu" else None
    if activation not in ("none", "relu"):
        inputs = {name: x for name, x in call.inputs.items() if name != "slopes"}
        saved = op(inputs, {"y": y.dtype}, {**call.attributes, "activation": "none"})["y"]
    if "slopes" in call.inputs:
        sloped = functools.partial(activate, activation=activation, slopes=call.inputs["slopes"])
        dz = pull_back(lambda z: {"y": sloped(z)}, {"z": widen(saved)}, {"y": widen(dy)})["z"]
        dy, saved, activation = tf.cast(dz, dy.dtype), None, "none"
    bias = call.inputs["bias"] if "bias" in call.wanted else None
    return activation_backward(dy, saved, bias, activation, -1)


def _as_conv(call: Call, layout: BlockLayout | ChannelGroups) -> dict[str, Any]:
    """The attributes of `conv` with the same window."""
    window = {name: call.attributes[name] for name in ("strides", "dilations", "padding", "pads")}
    return window | {"layout": layout._encoded, "data_format": "channels_last"}


def _packed_gradient(call: Call) -> Backward:
    """The gradient of a packed convolution, which goes through its weights as floats."""
    inputs, taps = call.inputs, call.attributes["taps"]
    tiling = tiling_of(call.attributes["layout"])

    def backward(gradients: Tensors) -> Tensors:
        dz, dbias = _before_activation(_PACKED_CONV, call, gradients["y"])
        results = present(bias=dbias, residual=dz if "residual" in inputs else None)
        if not call.wanted & {"x", "gains"}:
            return results
        x, tiles = inputs["x"], inputs["tiles"]
        rows, outputs = tiling.grid.shape
        tiles = tiling.dequantize(tiles, inputs["scales"]) if "scales" in inputs else tiles
        layout = BlockLayout([[1]], (rows // math.prod(taps), outputs))
        kernel = tiling.unpack(tf.stop_gradient(tf.cast(tiles, x.dtype)))
        filters = tf.reshape(kernel, [*taps, *layout.weight_shape])
        dx = adjoint(dz, filters, x, _as_conv(call, layout))
        if "gains" not in inputs:
            return results | {"x": dx}
        # A gain's gradient is the sum of dx * x over its image, which is the mean times the size.
        means = pool(widen(dx) * widen(x), "image_mean", Window.of_one_tap([1] * len(taps)))
        dgains = tf.reshape(tf.cast(means * _positions(x), x.dtype), tf.shape(inputs["gains"]))
        spatial_axes = [None] * len(taps)
        return results | {"x": dx * inputs["gains"][:, *spatial_axes], "gains": dgains}

    return backward


def _positions(images: tf.Tensor) -> tf.Tensor:
    return tf.cast(tf.reduce_prod(tf.shape(images)[1:-1]), tf.float32)


def _pool_gradient(call: Call) -> Backward:
    if call.attributes["kind"] != "image_mean":
        return through_reference(reference.pool)(call)
    x = call.inputs["x"]

    # XLA would multiply by the reciprocal anyway, and so give other bits than a division.
    def backward(gradients: Tensors) -> Tensors:
        shares = tf.cast(widen(gradients["y"]) * (1 / _positions(x)), x.dtype)
        return {"x": shares + tf.zeros_like(x)}

    return backward


@functools.lru_cache(64)
def _one_group_each(channels: int) -> ChannelGroups:
    """The channel groups with which `conv` is a depthwise convolution."""
    return ChannelGroups([([channel], [channel]) for channel in range(channels)])


def _depthwise_gradient(call: Call) -> Backward:
    x, filters = call.inputs["x"], call.inputs["filters"]

    def backward(gradients: Tensors) -> Tensors:
        dz, dbias = _before_activation(_DEPTHWISE_CONV, call, gradients["y"])
        shared = _as_conv(call, _one_group_each(filters.shape[-1]))
        return present(
            x=adjoint(dz, filters, x, shared) if "x" in call.wanted else None,
            filters=filter_grad(x, dz, filters, shared) if "filters" in call.wanted else None,
            bias=dbias,
        )

    return backward


def _one_by_one(
    x: tf.Tensor,
    tiles: tf.Tensor,
    filters: tf.Tensor,
    expansion_bias: tf.Tensor | None = None,
    bias: tf.Tensor | None = None,
    expansion_slopes: tf.Tensor | None = None,
    slopes: tf.Tensor | None = None,
    *,
    layout: bytes,
    expansion_activation: str,
    **options: Any,
) -> Tensors:
    """An expanded depthwise convolution as two ops, which give it its plain form and gradient."""
    window = Window.of_one_tap([1] * len(options["strides"]))
    inputs = present(x=x, tiles=tiles, bias=expansion_bias, slopes=expansion_slopes)
    expanded = packed_conv(inputs, tiling_of(layout), window, expansion_activation)
    inputs = present(x=expanded, filters=filters, bias=bias, slopes=slopes)
    return _DEPTHWISE_CONV(inputs, {"y": x.dtype}, options)


def _by_image(*_: object) -> tuple[str, ...]:
    return "x", "residual", "gains"


_PACKED_CONV: Op = Op(
    "PackedConv", reference.packed_conv, _packed_gradient, _by_image, fixed_rank=True
)
_DEPTHWISE_CONV: Op = Op(
    "DepthwiseConv", reference.depthwise_conv, _depthwise_gradient, _by_image, fixed_rank=True
)
_EXPANDED_DEPTHWISE_CONV: Op = Op(
    "ExpandedDepthwiseConv", _one_by_one, None, _by_image, fixed_rank=True
)
_CONCAT = Op("Concat", reference.concat, None, lambda *_: reference.CONCAT_INPUTS, fixed_rank=True)
_GROUP_NORM = Op("GroupNorm", reference.group_norm, None, _by_image, fixed_rank=True)
_POOL = Op("Pool", reference.pool, _pool_gradient, _by_image, fixed_rank=True)
