"""The dropout mask of core/dropout.h, bit for bit.

Every value is a uint64 here, so the 32-bit hash masks off the high half after each product.
"""

import math

import numpy as np
import tensorflow as tf
from tensorflow.bitwise import bitwise_and, bitwise_xor, right_shift


def _word(value: int) -> tf.Tensor:
    return tf.constant(np.uint64(value))


def _low(x: tf.Tensor) -> tf.Tensor:
    return bitwise_and(x, _word(0xFFFFFFFF))


def _high(x: tf.Tensor) -> tf.Tensor:
    return right_shift(x, _word(32))


def _xorshift(x: tf.Tensor, shift: int) -> tf.Tensor:
    return bitwise_xor(x, right_shift(x, _word(shift)))


def _mix64(x: tf.Tensor) -> tf.Tensor:
    x = _xorshift(x, 30) * _word(0xBF58476D1CE4E5B9)
    return _xorshift(_xorshift(x, 27) * _word(0x94D049BB133111EB), 31)


def mix32(x: tf.Tensor) -> tf.Tensor:
    x = _low(_xorshift(_low(x), 16) * _word(0x7FEB352D))
    return _xorshift(_low(_xorshift(x, 15) * _word(0x846CA68B)), 16)


def drop(
    x: tf.Tensor, rate: float, seed: tf.Tensor | None, index: tf.Tensor | None = None
) -> tf.Tensor:
    """Applies dropout. `rate` must be exact in float32, as the op's attribute is.

    If `x` is part of a larger tensor, `index` gives each element's flat position there.
    """
    if not rate:
        return x
    words = tf.bitcast(seed, tf.uint64)
    key = _mix64(_mix64(words[0] + _word(0x9E3779B97F4A7C15)) + words[1])
    index = tf.cast(tf.range(tf.size(x, tf.int64)) if index is None else index, tf.uint64)
    first = mix32(bitwise_xor(index, key))
    bits = mix32(first + bitwise_xor(_high(index) * _word(0x9E3779B9), _high(key)))
    kept = tf.cast(bits, tf.int64) >= tf.constant(math.ceil(rate * 2**32), tf.int64)
    kept = tf.reshape(kept, tf.shape(x, tf.int64))
    return tf.where(kept, x * (1 / (1 - rate)), tf.zeros([], x.dtype))
