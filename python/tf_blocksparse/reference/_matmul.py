import tensorflow as tf

from tf_blocksparse.reference._blocks import clear_overhang, sides
from tf_blocksparse.reference._common import Tensors, widen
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
    source, target = sides(layout)
    blocks = clear_overhang(widen(blocks), source, target)
    if gate is not None:
        blocks = tf.math.multiply_no_nan(blocks, widen(gate)[:, None, None])
    if transpose:
        source, target = target, source
    z = target.collect(tf.matmul(source.spread(widen(x)), blocks, transpose_b=transpose))
    if bias is not None:
        z += widen(bias)
    z = tf.reshape(z, tf.concat([tf.shape(x, tf.int64)[:-1], [target.features]], 0))
    z.set_shape(x.shape[:-1].concatenate([target.features]))
    return {"y": activate(z, activation), "preactivation": z}


def sampled_matmul(a: tf.Tensor, b: tf.Tensor, *, layout: bytes) -> Tensors:
    inputs, outputs = sides(layout)
    blocks = tf.matmul(inputs.spread(widen(a)), outputs.spread(widen(b)), transpose_a=True)
    return {"blocks": clear_overhang(blocks, inputs, outputs)}
