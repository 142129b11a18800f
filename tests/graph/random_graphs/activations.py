"""Activations in several spellings, and functions that only resemble them."""

import tensorflow as tf


def _gelu_tanh(y, cubic=0.044715):
    return 0.5 * y * (1 + tf.tanh(0.7978845608028654 * (y + cubic * y**3)))


def _relu_with_a_dent(y):
    return tf.nn.relu(y) - 0.5 * tf.nn.relu(20 - tf.abs(y - 40))


def _relu_with_a_gap(y):
    return tf.where((y > 1.0) & (y < 1.1), tf.zeros_like(y), tf.nn.relu(y))


# These round relative to their result.
_PLAIN = {
    "none": lambda y: y,
    "relu": tf.nn.relu,
    "maximum(y, 0)": lambda y: tf.maximum(y, 0),
    "maximum(0, y)": lambda y: tf.maximum(tf.zeros([], y.dtype), y),
    "2 * relu": lambda y: 2 * tf.nn.relu(y),
    "relu(-y)": lambda y: tf.nn.relu(-y),
    "relu squared": lambda y: tf.square(tf.nn.relu(y)),
    "relu + 1e-6": lambda y: tf.nn.relu(y) + 1e-6,
    "maximum(y, 1e-7)": lambda y: tf.maximum(y, 1e-7),
    "relu6": tf.nn.relu6,
    "relu clamped at 500": lambda y: tf.minimum(tf.nn.relu(y), 500),
    "relu but from 20 to 60": _relu_with_a_dent,
    "relu but from 1 to 1.1": _relu_with_a_gap,
    "leaky by 1e-6": lambda y: tf.maximum(y, 1e-6 * y),
    "leaky_relu": tf.nn.leaky_relu,
    "tanh": tf.tanh,
    "sigmoid": tf.sigmoid,
}
# These multiply y by a gate such as `1 + erf`, which cancels. So they round relative to y.
_GATED = {
    "gelu": tf.nn.gelu,
    "gelu by erf": lambda y: y * (1 + tf.math.erf(y / 2**0.5)) / 2,
    "gelu by erfc": lambda y: 0.5 * y * tf.math.erfc(-y * 0.5**0.5),
    "gelu with 1.41 for the root of 2": lambda y: y * (1 + tf.math.erf(y / 1.41)) / 2,
    "gelu clamped at 10": lambda y: tf.clip_by_value(tf.nn.gelu(y), -10, 10),
    "gelu_tanh": lambda y: tf.nn.gelu(y, approximate=True),
    "gelu_tanh by hand": _gelu_tanh,
    "gelu_tanh with 0.047": lambda y: _gelu_tanh(y, 0.047),
    "silu": tf.nn.silu,
    "silu by hand": lambda y: tf.sigmoid(y) * y,
    "silu + 1e-6": lambda y: y * tf.sigmoid(y) + 1e-6,
    "y * sigmoid(1.702 * y)": lambda y: y * tf.sigmoid(1.702 * y),
    "y * sigmoid(1.001 * y)": lambda y: y * tf.sigmoid(1.001 * y),
}


def activation(draw):
    function = draw.pick("activation", _PLAIN | _GATED)
    if function in _GATED.values():
        return lambda y, run: run.rounded(function(y), size=y)
    return lambda y, run: run.rounded(function(y))
