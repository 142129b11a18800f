"""This package's own `conv` becomes a `Linear` too, so that it is packed and takes its epilogue.

Check: it runs on the CPU, is neither transposed nor grouped, has constant weights, and its blocks
are whole tiles. Build: a `Linear` with the dense kernel, whose zero tiles packing drops again.
"""

from __future__ import annotations

import math
from typing import Any

import tensorflow as tf

from tf_blocksparse.graph._context import Context
from tf_blocksparse.graph.ir.graph import Node
from tf_blocksparse.graph.ir.operations import Linear, Window
from tf_blocksparse.graph.rules.images import convolutions
from tf_blocksparse.graph.rules.products import MOST_UNPACKED
from tf_blocksparse.graph.rules.rule import Rule
from tf_blocksparse.layouts._groups import describes_groups
from tf_blocksparse.layouts._tiling import TILE
from tf_blocksparse.reference._blocks import sides
from tf_blocksparse.reference._tiles import tiling


def _match(node: Node, context: Context) -> tuple[convolutions.Found, Linear] | None:
    x, filters, *bias = node.inputs
    is_transposed = bool(node.attributes["Timage"].list.type)
    is_fixed = filters.constant and all(each.constant for each in bias)
    layout = node.attributes["layout"].s
    if context.target != "cpu" or is_transposed or not is_fixed or describes_groups(layout):
        return None
    is_preactivation_read = any(y.readers for y in node.outputs[1:])
    if x.rank != filters.rank - 1 or is_preactivation_read:
        return None
    assert filters.constant
    (inputs, outputs), taps = sides(layout), filters.constant.shape[:-3]
    shape = (*taps, inputs.features, outputs.features)
    # Blocks that are not whole tiles are faster as they are.
    is_tiled = not any(size % TILE for size in (inputs.block, outputs.block, inputs.features))
    if not is_tiled or not 0 < math.prod(shape) <= MOST_UNPACKED:
        return None

    def dense(values: Any) -> tf.Tensor:
        kernel = tiling(layout, tf.cast(values, tf.float32), math.prod(taps)).dense()
        return tf.cast(tf.reshape(kernel, shape), dtype)

    dtype, activation = x.dtype, node.attribute("activation")
    linear = Linear(
        filters.constant.derive("Unpack", layout, shape, dense),
        bias[0].constant.as_float32() if bias and bias[0].constant else None,
        None if activation == "none" else activation,
    )
    options = (node.attribute(name) for name in ("strides", "dilations", "padding", "pads"))
    window = Window.of_attributes(taps, *options)
    return convolutions.Found(node, x, window, node.outputs[0]), linear


def _build(match: tuple[convolutions.Found, Linear], context: Context) -> None:
    found, linear = match
    convolutions.replace(found, linear, linear.weight.name or found.node.name)


RULE = Rule(["TfBlocksparseConv"], _match, _build)
