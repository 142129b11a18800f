"""The activations that follow a product, and their gradients."""

import math

import tensorflow as tf

from tf_blocksparse.reference._common import Tensors, pull_back, widen


def activate(z: tf.Tensor, activation: str, slopes: tf.Tensor | None = None) -> tf.Tensor:
    """Only "leaky_relu" and "prelu" have `slopes`, one for each channel on the last axis."""
    if slopes is not None:
        slopes = tf.stop_gradient(tf.cast(slopes, z.dtype))
        if activation == "prelu":  # whose gradient at zero is zero
            return tf.nn.relu(z) - slopes * tf.nn.relu(-z)
        return tf.where(z > 0, z, slopes * z)
    if activation == "relu":
        return tf.nn.relu(z)
    if activation == "relu6":
        return tf.nn.relu6(z)
    if activation == "hard_swish":
        return z * (tf.nn.relu6(z + 3) * (1 / 6))
    if activation == "gelu":
        if z.dtype == tf.float64:
            return 0.5 * z * tf.math.erfc(z * -math.sqrt(0.5))
        # erfc keeps more of the negative tail, but only this form converts to LiteRT and ONNX.
        return 0.5 * z * (tf.math.erf(z * math.sqrt(0.5)) + 1)
    if activation == "gelu_tanh":
        return z * tf.sigmoid(math.sqrt(8 / math.pi) * (z + 0.044715 * z * z * z))
    return z * tf.sigmoid(z) if activation == "silu" else z


def epilogue_grad(
    dy: tf.Tensor, saved: tf.Tensor | None = None, *, activation: str, axis: int, **_: object
) -> Tensors:
    dz = widen(dy)
    if saved is not None:
        gradients = pull_back(
            lambda z: {"y": activate(z, activation)}, {"z": widen(saved)}, {"y": dz}
        )
        dz = gradients["z"]
    rank = tf.rank(dz)
    others = tf.concat([tf.range(axis % rank), tf.range(axis % rank + 1, rank)], 0)
    return {"dz": dz, "dbias": tf.reduce_sum(dz, others)}
