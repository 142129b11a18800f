"""The activations that follow a product, and their gradients."""

import math

import tensorflow as tf

from tf_blocksparse.reference._common import Tensors, pull_back, widen


def activate(z: tf.Tensor, activation: str) -> tf.Tensor:
    if activation == "relu":
        return tf.nn.relu(z)
    if activation == "gelu":
        return 0.5 * z * tf.math.erfc(z * -math.sqrt(0.5))
    return z * tf.sigmoid(z) if activation == "silu" else z


def epilogue_grad(
    dy: tf.Tensor, saved: tf.Tensor | None = None, *, activation: str, axis: int, **_: object
) -> Tensors:
    dz = widen(dy)
    if saved is not None:
        dz = pull_back(lambda z: {"y": activate(z, activation)}, {"z": widen(saved)}, {"y": dz})[
            "z"
        ]
    rank = tf.rank(dz)
    others = tf.concat([tf.range(axis % rank), tf.range(axis % rank + 1, rank)], 0)
    return {"dz": dz, "dbias": tf.reduce_sum(dz, others)}
