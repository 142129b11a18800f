"""The block-sparse products. `_cost.py` chooses between a gathered and a dense form of each."""

import math

import tensorflow as tf

from tf_blocksparse.reference._blocks import Side, clear_overhang, clear_unused, pack, sides, unpack
from tf_blocksparse.reference._common import Size, Tensors, ensure_shape, widen
from tf_blocksparse.reference._conv_geometry import sizes_of
from tf_blocksparse.reference._cost import Cost
from tf_blocksparse.reference._epilogue import activate


def matmul(
    x: tf.Tensor,
    blocks: tf.Tensor,
    bias: tf.Tensor | None = None,
    gate: tf.Tensor | None = None,
    *,
    layout: bytes,
    transpose: bool,
    activation: str,
    **_: object,
) -> Tensors:
    inputs, outputs = sides(layout)
    source, target = (outputs, inputs) if transpose else (inputs, outputs)
    blocks = ensure_shape(widen(blocks), [len(inputs.lines), inputs.block, outputs.block])
    blocks = clear_overhang(blocks, inputs, outputs)
    if gate is not None:
        blocks = tf.math.multiply_no_nan(blocks, widen(gate)[:, None, None])
    rows, sizes = _rows(x, source)

    def gathered() -> tf.Tensor:
        return target.collect(tf.matmul(source.spread(rows), blocks, transpose_b=transpose))

    def dense() -> tf.Tensor:
        matrix = tf.reshape(unpack(blocks, inputs, outputs), [inputs.features, outputs.features])
        z = tf.matmul(clear_unused(rows, source.used()), matrix, transpose_b=transpose)
        return clear_unused(z, target.used())

    z = _cost(inputs, outputs).cheaper(sizes, gathered, dense)
    if bias is not None:
        z += ensure_shape(widen(bias), [target.features])
    z = tf.reshape(z, tf.concat([tf.shape(x, tf.int64)[:-1], [target.features]], 0))
    z.set_shape(x.shape[:-1].concatenate([target.features]))
    return {"y": activate(z, activation), "preactivation": z}


def sampled_matmul(a: tf.Tensor, b: tf.Tensor, *, layout: bytes) -> Tensors:
    inputs, outputs = sides(layout)
    (a, sizes), (b, _) = _rows(a, inputs), _rows(b, outputs)

    def gathered() -> tf.Tensor:
        return tf.matmul(inputs.spread(a), outputs.spread(b), transpose_a=True)

    def dense() -> tf.Tensor:
        used = clear_unused(a, inputs.used()), clear_unused(b, outputs.used())
        return pack(tf.matmul(*used, transpose_a=True), inputs, outputs)

    blocks = _cost(inputs, outputs).cheaper(sizes, gathered, dense)
    return {"blocks": clear_overhang(blocks, inputs, outputs)}


def _rows(x: tf.Tensor, side: Side) -> tuple[tf.Tensor, list[Size]]:
    """`x` as `[rows, features]`, and sizes whose product is the number of rows."""
    if x.shape.rank is None:
        sizes = [tf.reduce_prod(tf.shape(x, tf.int64)[:-1])]
    else:
        sizes = sizes_of(x, 0, x.shape.rank - 1)
    return tf.reshape(widen(x), [math.prod(sizes), side.features]), sizes


def _cost(inputs: Side, outputs: Side) -> Cost:
    count = len(inputs.lines)
    return Cost(inputs.features, outputs.features, count, count * (inputs.block + outputs.block))
