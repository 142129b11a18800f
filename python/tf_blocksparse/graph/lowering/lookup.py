"""Writes an embedding: as it is, as int8, or from the packed weights of the head tied to it."""

from __future__ import annotations

import dataclasses
import functools

import numpy as np
import tensorflow as tf

from tf_blocksparse.graph._context import Context
from tf_blocksparse.graph.ir.constants import Constant
from tf_blocksparse.graph.ir.operations import Linear, Lookup
from tf_blocksparse.graph.ir.write import ReadConstant
from tf_blocksparse.graph.lowering import switches
from tf_blocksparse.graph.lowering.packing import Tiles, as_tensor_constant, pack
from tf_blocksparse.layouts._tiling import INT8_LIMIT, TILE

_ROWS = 1024  # quantised at a time, so that the whole table is never copied in float32


def lower_lookup(lookup: Lookup, products: list[Linear], context: Context) -> switches.Emit:
    table = lookup.table
    if lookup.precision == "either":
        as_int8, as_float = (
            lower_lookup(dataclasses.replace(lookup, precision=each), products, context)
            for each in ("int8", "float")
        )
        return switches.either(table, as_int8, as_float, context)
    if lookup.precision == "int8":
        context.notes.gained("embedding: kept as int8")
        parts = context.store.once(("int8 rows", table.key), lambda: _quantized(table))
        return functools.partial(_emit_int8, *parts, table.dtype)
    if context.target == "cpu" and (tiles := _tied_tiles(table, products, context)):
        context.notes.gained("embedding: read from the packed weights that are tied to it")
        return functools.partial(_emit_tied, tiles, table.shape)
    return lambda read, ids: tf.gather(read(table), ids)


def _tied_tiles(table: Constant, products: list[Linear], context: Context) -> Constant | None:
    """The dense float tiles of a product whose weight is the table's transpose, if there is one."""
    tied = table.transposed([1, 0]).key
    for product in products:
        if product.weight.key == tied and product.precision == "float":
            packed = pack(product, context)
            if isinstance(packed, Tiles) and packed.is_dense:
                return packed.values
    return None


def _quantized(table: Constant) -> tuple[Constant, Constant]:
    """The table as int8 codes, and a scale for each row."""
    values = table.array()
    codes, scales = np.empty(values.shape, np.int8), np.empty((len(values), 1), np.float32)
    for first in range(0, len(values), _ROWS):
        rows = slice(first, first + _ROWS)
        part = values[rows].astype(np.float32)
        scales[rows] = abs(part).max(1, keepdims=True) / INT8_LIMIT
        divisors = np.where(scales[rows] > 0, scales[rows], 1)
        codes[rows] = np.rint(part / divisors).clip(-INT8_LIMIT, INT8_LIMIT)
    return (
        as_tensor_constant(("codes", table.key), codes),
        as_tensor_constant(("row scales", table.key), scales),
    )


def _emit_int8(
    codes: Constant, scales: Constant, dtype: tf.DType, read: ReadConstant, ids: tf.Tensor
) -> tf.Tensor:
    rows = tf.cast(tf.gather(read(codes), ids), tf.float32)
    return tf.cast(rows * tf.gather(read(scales), ids), dtype)


def _emit_tied(
    tiles: Constant, shape: tuple[int, ...], read: ReadConstant, ids: tf.Tensor
) -> tf.Tensor:
    """Looks rows up in the packed transpose, where each is one of the 16 columns of a panel."""
    rows, width = shape
    # The last panel is padded, so an id just out of range would pass. This gather refuses it.
    flat = tf.gather(tf.range(rows), tf.reshape(ids, [-1]))
    panels = tf.gather(tf.reshape(read(tiles), [-(-rows // TILE), -1, TILE]), flat // TILE)
    columns = tf.reduce_sum(panels * tf.one_hot(flat % TILE, TILE, dtype=tiles.dtype)[:, None], -1)
    return tf.reshape(columns[:, :width], tf.concat([tf.shape(ids), [width]], 0))
