"""`l2_normalize` and its gradient, on the weights of a block layout or of channel groups."""

import functools

import tensorflow as tf

from tf_blocksparse.layouts._groups import cells, describes_groups, from_attribute
from tf_blocksparse.reference._blocks import clear_overhang, sides
from tf_blocksparse.reference._common import Tensors, ensure_shape, present, pull_back, widen


def l2_normalize(
    weights: tf.Tensor, gain: tf.Tensor | None = None, *, layout: bytes, epsilon: float
) -> Tensors:
    if describes_groups(layout):
        return {"y": _normalize_groups(widen(weights), gain, layout, epsilon)}
    inputs, outputs = sides(layout)
    weights = clear_overhang(widen(weights), inputs, outputs)
    squares = tf.reduce_sum(tf.square(weights), tf.range(tf.rank(weights) - 3))
    squares.set_shape([len(outputs.lines), inputs.block, outputs.block])
    sums = outputs.collect(tf.reduce_sum(squares, 1, keepdims=True))
    return {"y": weights * outputs.spread(_factors(sums, gain, epsilon))}


def _normalize_groups(
    weights: tf.Tensor, gain: tf.Tensor | None, layout: bytes, epsilon: float
) -> tf.Tensor:
    groups, (_, outputs) = from_attribute(layout)
    owners = cells(groups, 1)
    squares = tf.reduce_sum(tf.square(weights), tf.range(tf.rank(weights) - 1))
    sums = tf.math.unsorted_segment_sum(ensure_shape(squares, owners.shape), owners, outputs)
    return weights * tf.gather(_factors(sums, gain, epsilon), owners)


def _factors(sums: tf.Tensor, gain: tf.Tensor | None, epsilon: float) -> tf.Tensor:
    factors = tf.math.rsqrt(tf.maximum(sums, epsilon))
    return factors if gain is None else factors * widen(gain)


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
