"""Packed and depthwise convolution and pooling. Their gradients are those of their plain forms."""

from typing import Any

import tensorflow as tf

from tf_blocksparse.layouts._tiling import Tiling
from tf_blocksparse.ops._op import Op
from tf_blocksparse.reference import _windows as reference
from tf_blocksparse.reference._common import Tensors, present
from tf_blocksparse.reference._windows import Window


def packed_conv(inputs: Tensors, tiling: Tiling, window: Window, activation: str) -> tf.Tensor:
    """`inputs` has `x` and `tiles`, and may have `scales`, `bias`, `residual` and `gains`."""
    own = {"layout": tiling.index._encoded, "taps": list(window.taps), "activation": activation}
    return _PACKED_CONV(inputs, {"y": inputs["x"].dtype}, window.attributes() | own)["y"]


def depthwise_conv(
    x: tf.Tensor, filters: tf.Tensor, bias: Any, window: Window, activation: str
) -> tf.Tensor:
    """`filters` is `[*taps, channels]`."""
    inputs = present(x=x, filters=filters, bias=bias)
    attributes = window.attributes() | {"activation": activation}
    return _DEPTHWISE_CONV(inputs, {"y": x.dtype}, attributes)["y"]


def pool(x: tf.Tensor, kind: str, window: Window) -> tf.Tensor:
    attributes = window.attributes() | {"kind": kind, "taps": list(window.taps)}
    return _POOL({"x": x}, {"y": x.dtype}, attributes)["y"]


def _by_image(*_: object) -> tuple[str, ...]:
    return "x", "residual", "gains"


_PACKED_CONV = Op("PackedConv", reference.packed_conv, row_inputs=_by_image, fixed_rank=True)
_DEPTHWISE_CONV = Op(
    "DepthwiseConv", reference.depthwise_conv, row_inputs=_by_image, fixed_rank=True
)
_POOL = Op("Pool", reference.pool, row_inputs=_by_image, fixed_rank=True)
