"""Before int8, moves a norm's few huge gains from the activations into the weights.

This is SmoothQuant (Xiao et al., 2023) with the gains in place of calibration data.
"""

from __future__ import annotations

import functools

import numpy as np
import tensorflow as tf

from tf_blocksparse.graph._fixed import Fixed
from tf_blocksparse.graph._ir import Context, Graph, Value, constant
from tf_blocksparse.graph._products import product_of

_HUGE = 4  # times the median gain
_SHARE = 0.5  # of a gain's logarithm that moves


def _gains(x: Value) -> Value | None:
    while x.op in ("Reshape", "Cast", "StridedSlice"):
        x = x.inputs[0]
    return (
        x.node.attribute("gains") if x.node and x.op == "Norm" and x is x.node.outputs[0] else None
    )


def _scaled(matrix: Fixed, factors: Fixed) -> tf.Tensor:
    return matrix.tensor() * factors.tensor()[:, None]


def smooth(graph: Graph, context: Context) -> None:
    smoothed: dict[tuple[Graph, Value], Value] = {}  # once, so that its products still merge
    for node in [node for node in graph.walk() if node.op == "Product" and context.quantize]:
        (x,), product = node.inputs, product_of(node)
        if not (gains := _gains(x)) or not gains.fixed or gains.size != product.shape[0]:
            continue
        sizes = abs(gains.fixed.array())
        if not 0 < (median := np.median(sizes)) < sizes.max() / _HUGE:
            continue
        # Powers of two, which round nothing.
        powers = 2 ** np.round(_SHARE * np.log2(np.clip(sizes / median, 1, 64)))
        factors = constant(powers, x.dtype)
        assert factors.fixed
        if (place := (node.graph, x)) not in smoothed:
            smoothed[place] = node.graph.call("Smooth", tf.divide, [x, factors], x.dtype, x.shape)
        node.inputs[0] = smoothed[place]
        key = product.matrix.key, factors.fixed.key
        product.matrix = Fixed(key, functools.partial(_scaled, product.matrix, factors.fixed))
        context.note("a norm's huge gains: moved into the weights")
