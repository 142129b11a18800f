"""Writes a product: packed, in blocks, or in stock ops."""

from __future__ import annotations

import dataclasses
import functools
from typing import Any

import numpy as np
import tensorflow as tf

from tf_blocksparse.graph._context import Context
from tf_blocksparse.graph.ir.operations import Linear
from tf_blocksparse.graph.ir.write import ReadConstant
from tf_blocksparse.graph.lowering import convolution, switches
from tf_blocksparse.graph.lowering.packing import Blocks, Tiles, pack
from tf_blocksparse.ops._arguments import Arguments
from tf_blocksparse.ops._matmul import grouped_matmul, matmul
from tf_blocksparse.ops._packed_matmul import packed_product, packed_products
from tf_blocksparse.reference._epilogue import activate
from tf_blocksparse.reference._packed import in_parts

_MOST_STOCK_IN_STEP = 1 << 20  # weights


def lower_linear(linear: Linear, name: str, context: Context) -> switches.Emit:
    if linear.precision == "either":
        as_int8, as_float = (
            lower_linear(dataclasses.replace(linear, precision=each), name, context)
            for each in ("int8", "float")
        )
        return switches.either(linear.weight, as_int8, as_float, context)
    if linear.window:
        return convolution.lower_convolution(linear, name, context)
    if context.target == "stock":
        return _split_afterwards(emit_stock, linear)
    kind = linear.description
    packed = pack(linear, context)
    if isinstance(packed, str):
        context.notes.left(f"{kind}: left, as {packed}", name)
        return _split_afterwards(emit_stock, linear)
    context.notes.gained(f"{kind}: {packed.description}")
    if isinstance(packed, Tiles):
        return functools.partial(_emit_tiles, linear, packed)
    return _split_afterwards(functools.partial(_emit_blocks, packed), linear)


def lower_step(linear: Linear, name: str, context: Context) -> switches.Emit:
    """The same in the loop of an RNN.

    After one of our ops its threads wait for the next, and hold up the stock ops of the gates. That
    costs more than packing gains, unless the product is large, sparse or in int8.
    """
    is_small = linear.kind == "product" and linear.weight.size <= _MOST_STOCK_IN_STEP
    is_float32 = linear.precision == "float" and linear.weight.dtype == tf.float32
    if not (is_small and is_float32) or np.mean(linear.weight.array() == 0) > 0.5:
        return lower_linear(linear, name, context)
    context.notes.left(f"{linear.description}: left, as it is faster so in an RNN's loop", name)
    return _split_afterwards(emit_stock, linear)


def _split_afterwards(emit: switches.Emit, linear: Linear) -> switches.Emit:
    """Lets `emit`, which writes an op with one result, serve a merged product too."""
    if not linear.parts:
        return functools.partial(emit, linear)
    # The op applies the activation only if all the parts have it.
    whole, after_split = linear, "none"
    if linear.plain_parts:
        whole = dataclasses.replace(linear, activation=None)
        after_split = linear.activation or "none"
    return lambda read, x: in_parts(
        emit(whole, read, x), after_split, linear.parts, linear.plain_parts
    )


def _emit_tiles(linear: Linear, tiles: Tiles, read: ReadConstant, x: Any, sizes: Any = None) -> Any:
    values, scales, bias = (
        each and read(each) for each in (tiles.values, tiles.scales, linear.bias)
    )
    activation = linear.activation or "none"
    if linear.parts:
        parts = linear.parts, linear.plain_parts
        return packed_products(x, tiles.tiling, values, scales, bias, activation, *parts)
    return packed_product(
        Arguments("matmul"), x, tiles.tiling, values, scales, bias, activation, sizes
    )


def _emit_blocks(blocks: Blocks, linear: Linear, read: ReadConstant, x: tf.Tensor) -> tf.Tensor:
    values, bias = read(blocks.values), linear.bias and read(linear.bias)
    return matmul(x, values, blocks.layout, bias=bias, activation=linear.activation)


def emit_stock(linear: Linear, read: ReadConstant, x: tf.Tensor, sizes: Any = None) -> tf.Tensor:
    weight = read(linear.weight)
    if sizes is not None:
        return grouped_matmul(x, weight, sizes, activation=linear.activation)
    return apply_weight(linear, x, weight, linear.bias and read(linear.bias))


def apply_weight(linear: Linear, x: tf.Tensor, weight: tf.Tensor, bias: Any = None) -> tf.Tensor:
    """The layer with this weight, in stock ops that Grappler, LiteRT and tf2onnx all know."""
    if linear.window:
        return convolution.apply_kernel(linear, x, weight, bias)
    inputs, outputs = weight.shape
    y = tf.matmul(x if x.shape.rank == 2 else tf.reshape(x, [-1, inputs]), weight)
    if bias is not None:
        y = tf.nn.bias_add(y, tf.cast(bias, y.dtype))
    y = activate(y, linear.activation or "none")
    return y if x.shape.rank == 2 else tf.reshape(y, tf.concat([tf.shape(x)[:-1], [outputs]], 0))
