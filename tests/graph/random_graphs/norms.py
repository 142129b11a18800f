"""Blocks of LayerNorm and RMSNorm, and of functions that only resemble them."""

import tensorflow as tf


def _mean(x, axis=-1):
    return tf.reduce_mean(x, axis, keepdims=True)


def _sum(x):
    return tf.reduce_sum(x, -1, keepdims=True)


def _centred(x):
    centred = x - _mean(x)
    return centred, _mean(tf.square(centred))


def _moments(x):
    mean, variance = tf.nn.moments(x, -1, keepdims=True)
    return x - mean, variance


def _unbiased(x):
    centred = x - _mean(x)
    return centred, _sum(centred**2) / (x.shape[-1] - 1)


# Each gives a numerator, and the mean square whose root divides it.
_STATISTICS = {
    "layer": lambda x, run: _centred(x),
    "layer by moments": lambda x, run: _moments(x),
    "layer by squares": lambda x, run: (
        x - _mean(x),
        tf.maximum(run.rounded(_mean(x * x)) - _mean(x) ** 2, 0),
    ),
    "rms": lambda x, run: (x, _mean(tf.square(x))),
    "rms by a sum": lambda x, run: (x, _sum(x * x) / x.shape[-1]),
    "rms without keepdims": lambda x, run: (x, tf.reduce_mean(x**2, 2)[..., None]),
    "length": lambda x, run: (x, _sum(x * x)),
}
_NEAR_STATISTICS = {
    "unbiased": lambda x, run: _unbiased(x),
    "centred above only": lambda x, run: (x - _mean(x), _mean(x * x)),
    "centred below only": lambda x, run: (x, _centred(x)[1]),
    "0.999 of the mean": lambda x, run: (x - 0.999 * _mean(x), _centred(x)[1]),
    "over the length": lambda x, run: (x, _mean(x * x, 1)),
    "over two axes": lambda x, run: (x, _mean(x * x, [-2, -1])),
    "of half the features": lambda x, run: (x, _mean(tf.square(x[..., ::2]))),
    "clamped at 1e4": lambda x, run: (x, tf.minimum(_mean(x * x), 1e4)),
}
_DIVISIONS = {
    "rsqrt": lambda x, square, epsilon: x * tf.math.rsqrt(square + epsilon),
    "sqrt": lambda x, square, epsilon: x / tf.sqrt(epsilon + square),
    "power": lambda x, square, epsilon: (square + epsilon) ** -0.5 * x,
    "reciprocal": lambda x, square, epsilon: x * (1 / tf.sqrt(square + epsilon)),
}
_NEAR_DIVISIONS = {
    "epsilon outside the root": lambda x, square, epsilon: x / (tf.sqrt(square) + epsilon),
    "epsilon on both sides": lambda x, square, epsilon: x / (tf.sqrt(square + epsilon) + epsilon),
    "epsilon as a floor": lambda x, square, epsilon: x * tf.math.rsqrt(tf.maximum(square, epsilon)),
    "epsilon above too": lambda x, square, epsilon: (x + epsilon) / tf.sqrt(square + epsilon),
    "power -0.499": lambda x, square, epsilon: x * (square + epsilon) ** -0.499,
}
_SCALINGS = {
    "none": lambda y, gain, offset: y,
    "gain": lambda y, gain, offset: gain * y,
    "gain and offset": lambda y, gain, offset: y * gain + offset,
    "1 + gain": lambda y, gain, offset: y * (1 + gain),
    "offset first": lambda y, gain, offset: (y - offset) * gain,
    "one gain for all": lambda y, gain, offset: y * gain[:1] + offset,
}


def _normalizer(draw, epsilons):
    statistics = draw.pick("kind", _NEAR_STATISTICS if draw.chance("near", 0.25) else _STATISTICS)
    divide = draw.pick("division", _NEAR_DIVISIONS if draw.chance("near", 0.25) else _DIVISIONS)
    epsilon, scale = draw.pick("epsilon", epsilons), draw.pick("scaling", _SCALINGS)
    gain, offset = tf.Variable(draw.normal(draw.width)), tf.Variable(draw.normal(draw.width))
    returns_square = draw.chance("the mean square is returned too", 0.1)

    def block(x, run):
        numerator, square = statistics(x, run)
        if returns_square:
            run.outputs.append(run.rounded(square))
        y = run.rounded(divide(numerator, square, epsilon))
        return scale(y, run.cast(gain), run.cast(offset))

    return block


def norm(draw):
    small = [1e-6, 1e-12, 2.2e-16] if draw.precision == tf.float32 else []
    return _normalizer(draw, [0.1, 1e-3, *small])


def norm_without_epsilon(draw):
    """It gives NaN for a row of zeros, so it comes last."""
    return _normalizer(draw, [0.0])


def norm_of_a_sum(draw):
    terms = {
        "sin(x)": tf.sin,
        "the first example": lambda x: x[:1],
        "the first position": lambda x: x[:, :1],
        "the first feature": lambda x: x[..., :1],
    }
    term, normalize = draw.pick("x plus", terms), norm(draw)
    returns_sum = draw.chance("the sum is returned too", 0.5)

    def block(x, run):
        total = run.rounded(x + run.rounded(term(x)))
        if returns_sum:
            run.outputs.append(total)
        return normalize(total, run)

    return block


def norm_as_keras_writes_it(draw):
    gain, offset = tf.Variable(draw.normal(draw.width)), tf.Variable(draw.normal(draw.width))

    def block(x, run):
        mean, variance = tf.nn.moments(x, [2], keepdims=True)
        return tf.nn.batch_normalization(x, mean, variance, run.cast(offset), run.cast(gain), 1e-3)

    return block
