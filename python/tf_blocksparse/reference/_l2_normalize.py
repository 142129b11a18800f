import functools

import tensorflow as tf

from tf_blocksparse.reference._blocks import clear_overhang, sides
from tf_blocksparse.reference._common import Tensors, present, pull_back, widen


def l2_normalize(
    weights: tf.Tensor, gain: tf.Tensor | None = None, *, layout: bytes, epsilon: float
) -> Tensors:
    inputs, outputs = sides(layout)
    weights = clear_overhang(widen(weights), inputs, outputs)
    squares = tf.reduce_sum(tf.square(weights), tf.range(tf.rank(weights) - 3))
    squares.set_shape([len(outputs.lines), inputs.block, outputs.block])
    sums = outputs.collect(tf.reduce_sum(squares, 1, keepdims=True))
    factors = tf.math.rsqrt(tf.maximum(sums, epsilon))
    if gain is not None:
        factors *= widen(gain)
    return {"y": weights * outputs.spread(factors)}


def l2_normalize_grad(
    dy: tf.Tensor,
    weights: tf.Tensor,
    gain: tf.Tensor | None = None,
    *,
    layout: bytes,
    epsilon: float,
) -> Tensors:
    forward = functools.partial(l2_normalize, layout=layout, epsilon=epsilon)
    inputs = {name: widen(value) for name, value in present(weights=weights, gain=gain).items()}
    return {f"d{name}": value for name, value in pull_back(forward, inputs, {"y": dy}).items()}
