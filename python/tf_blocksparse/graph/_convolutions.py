"""A convolution with enough zero blocks becomes `conv`."""

from __future__ import annotations

import functools
from typing import Any

import tensorflow as tf

from tf_blocksparse.graph._fixed import Fixed
from tf_blocksparse.graph._ir import FLOATS, Context, Graph, Node, Value
from tf_blocksparse.layouts import BlockLayout
from tf_blocksparse.models._payoff import why_dense_is_faster
from tf_blocksparse.ops._conv import conv

# By a block's side, the density up to which it beats the stock convolution, which fuses more.
_BREAK_EVEN = {32: 0.6, 16: 0.5}


def _sparse_layout(kernel: Fixed, on_gpu: bool) -> BlockLayout | None:
    values = kernel.array()
    for side, most in _BREAK_EVEN.items():
        layout = BlockLayout.from_dense(values, side)
        if layout.density <= most and why_dense_is_faster(layout, on_gpu) is None:
            return layout
    return None


def _options(node: Node) -> dict[str, Any] | None:
    if node.attribute("data_format")[-1] != "C" or node.attribute("padding") == "EXPLICIT":
        return None
    options = {name: node.attribute(name)[1:-1] for name in ("strides", "dilations")}
    return {**options, "padding": node.attribute("padding").lower()}


def _packed(layout: BlockLayout, kernel: Fixed) -> tf.Tensor:
    return layout.pack(kernel.tensor())


def sparsify_convolutions(graph: Graph, context: Context) -> None:
    for node in [node for node in graph.walk() if node.op in ("Conv2D", "Conv3D")]:
        (x, kernel), (y,) = node.inputs, node.outputs
        if not (kernel.fixed and kernel.shape and x.shape and x.dtype in FLOATS):
            continue
        options, key = _options(node), ("blocks", kernel.fixed.key)
        layout = context.store.once(
            key, functools.partial(_sparse_layout, kernel.fixed, context.on_gpu)
        )
        if layout is None:
            context.note("convolution: left, as it has too few zero blocks")
        elif options is None or x.shape[-1] != kernel.shape[-2] or x.rank != kernel.rank:
            context.note("convolution: left, as it has groups, explicit padding or channels first")
        else:
            fixed = Fixed((key, "packed"), functools.partial(_packed, layout, kernel.fixed))
            blocks = Value(x.dtype, (*kernel.shape[:-2], *layout.weight_shape), fixed=fixed)
            emit = functools.partial(conv, layout=layout, **options)
            y.replace(node.graph.call("Conv", emit, [x, blocks], y.dtype, y.shape))
            context.note("convolution: made sparse")
