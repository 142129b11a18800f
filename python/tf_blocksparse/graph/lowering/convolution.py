"""Writes a convolution, a pooling or a concatenation: in our ops, or in stock ones."""

from __future__ import annotations

import dataclasses
import functools
from typing import Any

import tensorflow as tf

from tf_blocksparse.graph._context import Context
from tf_blocksparse.graph.ir.constants import Constant
from tf_blocksparse.graph.ir.graph import FLOATS, Graph
from tf_blocksparse.graph.ir.operations import Linear, Pool
from tf_blocksparse.graph.ir.write import ReadConstant
from tf_blocksparse.graph.lowering.packing import Blocks, Tiles, pack
from tf_blocksparse.graph.lowering.switches import Emit
from tf_blocksparse.graph.rules.images.windows import images_in
from tf_blocksparse.ops import _windows as ops
from tf_blocksparse.ops._conv import conv
from tf_blocksparse.reference import _windows as reference
from tf_blocksparse.reference._epilogue import activate


def lower_convolution(linear: Linear, name: str, context: Context) -> Emit:
    stock = functools.partial(_emit_stock, linear, context.target == "gpu")
    if context.target == "stock":
        return stock
    packed: Tiles | Blocks | str
    if linear.expansion:
        return _lower_expanded(linear, linear.expansion, name, context)
    if not linear.is_depthwise:
        packed = pack(linear, context)
    elif context.target == "gpu":
        packed = "it is on a GPU"
    elif linear.weight.shape[-1] != linear.groups:
        packed = "it has a depth multiplier"
    else:
        context.notes.gained(f"{linear.description}: fused")
        return functools.partial(_emit_depthwise, linear)
    if isinstance(packed, str):
        context.notes.left(f"{linear.description}: left, as {packed}", name)
        return stock
    context.notes.gained(f"{linear.description}: {packed.description}")
    return functools.partial(
        _emit_tiles if isinstance(packed, Tiles) else _emit_blocks, linear, packed
    )


def _lower_expanded(linear: Linear, expansion: Linear, name: str, context: Context) -> Emit:
    packed = pack(expansion, context)
    if not isinstance(packed, Tiles):
        first, second = (
            lower_convolution(each, name, context)
            for each in (expansion, dataclasses.replace(linear, expansion=None))
        )
        return lambda read, x: second(read, first(read, x))
    context.notes.gained(f"{expansion.description}: {packed.description}")
    context.notes.gained(f"{linear.description}: fused")
    return functools.partial(_emit_expanded, linear, packed)


def _operands(linear: Linear, others: tuple[tf.Tensor, ...]) -> dict[str, tf.Tensor]:
    """The convolution's inputs after the first, by name."""
    names = []
    if linear.has_gains:
        names.append("gains")
    if linear.has_residual:
        names.append("residual")
    return dict(zip(names, others, strict=True))


def _read_present(read: ReadConstant, **constants: Constant | None) -> dict[str, tf.Tensor]:
    return {name: read(constant) for name, constant in constants.items() if constant}


def _emit_tiles(linear: Linear, tiles: Any, read: ReadConstant, x: tf.Tensor, *others: Any) -> Any:
    assert linear.window
    inputs = {"x": x, **_operands(linear, others)}
    inputs |= _read_present(
        read, tiles=tiles.values, scales=tiles.scales, bias=linear.bias, slopes=linear.slopes
    )
    return ops.packed_conv(inputs, tiles.tiling, linear.window, linear.activation or "none")


def _filters(linear: Linear) -> Constant:
    """The weight of a depthwise convolution, as `[*taps, channels]`."""
    return linear.weight.reshaped([*linear.weight.shape[:-2], linear.groups])


def _emit_depthwise(linear: Linear, read: ReadConstant, x: tf.Tensor) -> tf.Tensor:
    assert linear.window
    weights = _read_present(read, filters=_filters(linear), bias=linear.bias, slopes=linear.slopes)
    return ops.depthwise_conv({"x": x, **weights}, linear.window, linear.activation or "none")


def _emit_expanded(linear: Linear, tiles: Tiles, read: ReadConstant, x: tf.Tensor) -> tf.Tensor:
    expansion = linear.expansion
    assert linear.window and expansion
    inputs = {"x": x} | _read_present(
        read,
        tiles=tiles.values,
        filters=_filters(linear),
        expansion_bias=expansion.bias,
        bias=linear.bias,
        expansion_slopes=expansion.slopes,
        slopes=linear.slopes,
    )
    activations = expansion.activation or "none", linear.activation or "none"
    return ops.expanded_depthwise_conv(inputs, tiles.tiling, linear.window, *activations)


def _emit_blocks(linear: Linear, blocks: Any, read: ReadConstant, x: tf.Tensor) -> tf.Tensor:
    window = linear.window
    assert window
    return conv(
        x,
        read(blocks.values),
        blocks.layout,
        strides=window.strides,
        padding=window.pads or "same",
        dilations=window.dilations,
        bias=linear.bias and read(linear.bias),
        activation=linear.activation,
    )


def _emit_stock(linear: Linear, on_gpu: bool, read: ReadConstant, x: Any, *others: Any) -> Any:
    bias = linear.bias and read(linear.bias)
    operands = _operands(linear, others) | _read_present(read, slopes=linear.slopes)
    return apply_kernel(linear, x, read(linear.weight), bias, on_gpu, **operands)


def apply_kernel(
    linear: Linear,
    x: tf.Tensor,
    kernel: tf.Tensor,
    bias: tf.Tensor | None,
    on_gpu: bool = False,
    gains: tf.Tensor | None = None,
    residual: tf.Tensor | None = None,
    slopes: tf.Tensor | None = None,
) -> tf.Tensor:
    """The convolution and its epilogue in stock ops, with this kernel and this bias."""
    assert linear.window
    if gains is not None:
        x *= gains[:, *[None] * linear.window.rank]
    y = reference.stock_conv(x, kernel, linear.window, linear.groups, pads_inside=on_gpu)
    if bias is not None:
        # Grappler would fuse `BiasAdd` into an op that takes no groups.
        add = tf.add if linear.groups > 1 else tf.nn.bias_add
        y = add(y, tf.cast(bias, y.dtype))
    return activate(y if residual is None else y + residual, linear.activation or "none", slopes)


def lower_concats(graph: Graph, context: Context) -> None:
    """Gives our op to each concatenation of images' channels."""
    images = images_in(graph)
    for node in graph.walk():
        if node.op != "ConcatV2" or node.outputs[0] not in images:
            continue
        (*parts, axis), y = node.inputs, node.outputs[0]
        joins_channels = axis.integers() in ([-1], [y.rank - 1]) and isinstance(y.axes[-1], int)
        if joins_channels and y.dtype in FLOATS and len(parts) <= len(reference.CONCAT_INPUTS):
            context.notes.gained("concatenation: threaded")
            node.emit = lambda read, *inputs: ops.concat(inputs[:-1])


def lower_pool(pool: Pool, context: Context) -> Emit:
    if context.target == "cpu":
        context.notes.gained("pooling: threaded")
        return lambda read, x: ops.pool(x, pool.kind, pool.window)
    # For other targets, only `strides.py` makes a `Pool`. That one has a single tap and only skips
    # positions, so a strided slice does its work.
    every = [slice(None, None, stride) for stride in pool.window.strides]
    return lambda read, x: x[:, *every]
