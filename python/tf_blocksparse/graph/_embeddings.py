"""With `quantize`, a large embedding is kept as int8, with a scale for each row."""

from __future__ import annotations

import functools

import numpy as np
import tensorflow as tf

from tf_blocksparse.graph._fixed import Fixed
from tf_blocksparse.graph._ir import FLOATS, Context, Graph, Node

# Elements. Smaller tables would save little, and those of positions have a few huge channels.
_LARGE = 1 << 21
_ROWS = 1024  # at a time, so that no float copy is of the whole


def _takes_rows(node: Node) -> bool:
    on_rows = node.op == "Gather" or (node.op == "GatherV2" and node.inputs[2].integers() == [0])
    return on_rows and node.attribute("batch_dims") == 0


def _quantized(table: Fixed) -> tuple[tf.Variable, tf.Variable] | None:
    values = table.array()
    codes, scales = np.empty(values.shape, np.int8), np.empty((len(values), 1), np.float32)
    for first in range(0, len(values), _ROWS):
        rows = slice(first, first + _ROWS)
        part = values[rows].astype(np.float32)
        if not np.isfinite(part).all():
            return None
        scales[rows] = abs(part).max(1, keepdims=True) / 127
        codes[rows] = np.rint(part / np.where(scales[rows] > 0, scales[rows], 1)).clip(-127, 127)
    return tf.Variable(codes, trainable=False), tf.Variable(scales, trainable=False)


def _emit(parts: tuple[tf.Variable, tf.Variable], dtype: tf.DType, ids: tf.Tensor) -> tf.Tensor:
    codes, scales = (tf.gather(tf.convert_to_tensor(each), ids) for each in parts)
    return tf.cast(tf.cast(codes, tf.float32) * scales, dtype)


def quantize_embeddings(graph: Graph, context: Context) -> None:
    if not context.quantize or context.on_gpu:
        return
    for node in [node for node in graph.walk() if _takes_rows(node)]:
        (table, ids), (y,) = node.inputs[:2], node.outputs
        is_large = table.rank == 2 and (table.size or 0) >= _LARGE
        if not (table.fixed and is_large and table.dtype in FLOATS):
            continue
        make = functools.partial(_quantized, table.fixed)
        if parts := context.store.once((table.fixed.key, "rows"), make):
            emit = functools.partial(_emit, parts, y.dtype)
            y.replace(node.graph.call("Embedding", emit, [ids], y.dtype, y.shape))
            context.note("embedding: kept as int8")
        else:
            context.note("embedding: left, as its weights are not finite")
        context.store.note_packed(table.fixed)
