"""What a report says of a layer that does the work of a convertible one, in code of its own.

Each function gives the reason and the way out, or None for a layer that is of no concern.
"""

from __future__ import annotations

import re
from typing import Any

import keras

from tf_blocksparse import _internals

_OWN_CODE = "its own code computes it"
# A class's name is all that tells what its code does. A wrong guess costs a line of the report.
_FUSABLE = {
    r"(Layer|RMS|Rms|Group)Norm(alization)?$": "bs.layer_norm, bs.rms_norm or bs.fused_norm",
    r"Attention$": "bs.attention",
}


def why_not_fused(layer: Any) -> str | None:
    names = [kind.__name__ for kind in type(layer).__mro__]
    for pattern, call in _FUSABLE.items():
        if any(re.search(pattern, name) for name in names):
            return f"{_OWN_CODE}; a subclass that calls {call} would be fused"
    return None


def why_not_sparse(layer: Any) -> str | None:
    shapes = [weight.shape for weight in _internals.own_weights(layer)]
    if not any(sum(size > 1 for size in shape) > 1 for shape in shapes):
        return None
    if isinstance(layer, keras.layers.Embedding) or "Embedding" in type(layer).__name__:
        return "it looks rows up, which blocks do not speed up"
    if isinstance(layer, keras.layers.SeparableConv1D | keras.layers.SeparableConv2D):
        return "it has two kernels; of a DepthwiseConv and a pointwise Conv, the second converts"
    if isinstance(layer, keras.layers.DepthwiseConv1D | keras.layers.DepthwiseConv2D):
        return "it mixes no channels, so it has no blocks to drop"
    return f"{_OWN_CODE}; one made of Dense layers converts, or it can call bs.matmul or bs.conv"
