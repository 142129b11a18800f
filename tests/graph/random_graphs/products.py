"""Blocks of products with fixed weights."""

import numpy as np
import tensorflow as tf

from .activations import activation


def _flattened(x, w):
    rows = tf.reshape(x, [-1, x.shape[-1]]) @ w
    return tf.reshape(rows, [tf.shape(x)[0], tf.shape(x)[1], w.shape[1]])


def _unflattened_in_another_order(x, w):
    rows = tf.reshape(x, [-1, x.shape[-1]]) @ w
    return tf.transpose(tf.reshape(rows, [tf.shape(x)[1], tf.shape(x)[0], w.shape[1]]), [1, 0, 2])


def _weight_on_the_left(x, w):
    columns = tf.matmul(w, tf.transpose(x, [0, -1, -2]), transpose_a=True)
    return tf.transpose(columns, [-3, -1, 1])


def _two_summed_axes(x, w):
    halves = tf.reshape(x, [tf.shape(x)[0], tf.shape(x)[1], 2, x.shape[-1] // 2])
    return tf.einsum("bthd,hde->bte", halves, tf.reshape(w, [2, -1, w.shape[1]]))


_SPELLINGS = {
    "matmul": tf.matmul,
    "transpose_b": lambda x, w: tf.matmul(x, tf.transpose(w), transpose_b=True),
    "negative transpose": lambda x, w: tf.matmul(x, tf.transpose(w, [-1, 0]), transpose_b=True),
    "a batch of one matrix": lambda x, w: x @ w[None],
    "einsum": lambda x, w: tf.einsum("btd,de->bte", x, w),
    "einsum with dots": lambda x, w: tf.einsum("ed,...d->...e", tf.transpose(w), x),
    "einsum, time first": lambda x, w: tf.transpose(tf.einsum("btd,de->tbe", x, w), [1, 0, 2]),
    "einsum over two axes": _two_summed_axes,
    "tensordot": lambda x, w: tf.tensordot(x, w, 1),
    "tensordot, negative axes": lambda x, w: tf.tensordot(x, w, [[-1], [-2]]),
    "flattened": _flattened,
    "unflattened in another order": _unflattened_in_another_order,
    "weight on the left, by negative transposes": _weight_on_the_left,
}


def _truncated(w):
    return tf.cast(tf.cast(w, tf.int32), tf.float32)


# What is stored for a matrix, and how the graph reads it.
_STORAGE = {
    "variable": (tf.Variable, lambda w: w),
    "constant": (np.array, tf.constant),
    "captured tensor": (tf.constant, lambda w: w),
    "float16": (lambda w: tf.Variable(w.astype(np.float16)), lambda w: w),
    "truncated": (lambda w: tf.Variable(w * 16), lambda w: _truncated(w) / 16),
    "transposed": (lambda w: tf.Variable(w.T), tf.transpose),
    "negative transpose": (lambda w: tf.Variable(w.T), lambda w: tf.transpose(w, [-1, -2])),
    "sliced": (lambda w: tf.Variable(np.pad(w, 3, constant_values=1)), lambda w: w[3:-3, 3:-3]),
    "reversed": (lambda w: tf.Variable(w[::-1]), lambda w: w[::-1]),
    "reshaped": (lambda w: tf.Variable(w[None]), lambda w: tf.reshape(w, w.shape[1:])),
    "scaled": (lambda w: tf.Variable(w * 4), lambda w: w * 0.25),
}
# Matrices that come from one variable, and must not be taken for one another.
_VIEWS = {
    "itself": lambda w: w,
    "transposed": tf.transpose,
    "negative transpose [-1, 0]": lambda w: tf.transpose(w, [-1, 0]),
    "negative transpose [-2, -1]": lambda w: tf.transpose(w, [-2, -1]),
    "truncated": _truncated,
    "through bfloat16": lambda w: tf.cast(tf.cast(w, tf.bfloat16), tf.float32),
    "rows reversed": lambda w: w[::-1],
    "columns reversed": lambda w: w[:, ::-1],
    "negated": lambda w: -w,
}
_BIASES = {
    "none": lambda y, b: y,
    "y + b": lambda y, b: y + b,
    "b + y": lambda y, b: b[None, None] + y,
    "bias_add": tf.nn.bias_add,
    "y - b": lambda y, b: y - b,
    "b - y": lambda y, b: b - y,
    "one number": lambda y, b: y + b[:1],
    "a gain too": lambda y, b: (y + b) * b[::-1],
    "by position": lambda y, b: y + b * tf.cast(tf.range(tf.shape(y)[1]), y.dtype)[:, None],
}


def linear(draw, matrix):
    """A product with this matrix, and perhaps a bias."""
    multiply = draw.pick("product", _SPELLINGS)
    store, read = draw.pick("weight", _STORAGE)
    add = draw.pick("bias", _BIASES)
    weight, bias = store(matrix), tf.Variable(draw.normal(matrix.shape[1]) / 2)

    def apply(x, run):
        y = run.rounded(multiply(x, run.cast(read(weight))))
        return run.rounded(add(y, run.cast(bias)))

    return apply


def _with_zeros(draw, inputs, outputs):
    matrix = draw.matrix(inputs, outputs)
    zeros = draw.pick("zeros", ["none", "rows", "last rows", "nearly rows", "columns", "blocks"])
    rows = draw.rng.random(inputs) < 0.5
    if zeros == "rows":
        matrix[rows] = 0
    elif zeros == "last rows":
        matrix[inputs // 2 :] = 0
    elif zeros == "nearly rows":
        matrix[rows, 1:] = 0
    elif zeros == "columns":
        matrix[:, draw.rng.random(outputs) < 0.5] = 0
    elif zeros == "blocks":
        kept = draw.rng.random((inputs // 8, outputs // 8)) < 0.4
        matrix *= np.kron(kept, np.ones((16, 16), np.float32))[:inputs, :outputs]
    return matrix


def dense(draw):
    product, activate = linear(draw, _with_zeros(draw, draw.width, draw.width)), activation(draw)
    returns_product = draw.chance("the product is returned too", 0.15)

    def block(x, run):
        y = product(x, run)
        if returns_product:
            run.outputs.append(y)
        return activate(y, run)

    return block


# What may stand between two products. All but the first few mix the hidden units.
_BETWEEN = {
    "nothing": lambda h: h,
    "identity": tf.identity,
    "h + 1": lambda h: h + 1,
    "times a range": lambda h: h * tf.cast(tf.range(h.shape[-1]), h.dtype) / h.shape[-1],
    "over its width": lambda h: h / tf.cast(tf.shape(h)[-1], h.dtype),
    "rolled": lambda h: tf.roll(h, 3, -1),
    "reversed": lambda h: h[..., ::-1],
    "halves swapped": lambda h: tf.concat(tf.split(h, 2, -1)[::-1], -1),
    "less its mean": lambda h: h - tf.reduce_mean(h, -1, keepdims=True),
    "softmax": tf.nn.softmax,
}


def feed_forward(draw):
    hidden = draw.pick("hidden", [16, 40, 64, 128])
    up, activate = linear(draw, _with_zeros(draw, draw.width, hidden)), activation(draw)
    gate = linear(draw, draw.matrix(draw.width, hidden)) if draw.chance("gated", 0.3) else None
    between = draw.pick("between", _BETWEEN) if draw.chance("with a step", 0.4) else lambda h: h
    down = linear(draw, _with_zeros(draw, hidden, draw.width))
    returns_hidden = draw.chance("the hidden units are returned too", 0.15)

    def block(x, run):
        h = activate(up(x, run), run)
        if gate:
            h = run.rounded(h * gate(x, run))
        if returns_hidden:
            run.outputs.append(h)
        return down(run.rounded(between(h)), run)

    return block


def reader_is_producer(draw):
    """Hidden units that a product both reads and adds to."""
    hidden = draw.pick("hidden", [32, 64])
    first = linear(draw, draw.matrix(draw.width, hidden))
    square = linear(draw, _with_zeros(draw, hidden, hidden))
    last = linear(draw, _with_zeros(draw, hidden, draw.width))
    joins = {
        "h @ B + h": lambda h, y: y + h,
        "h * sigmoid(h @ B)": lambda h, y: h * tf.sigmoid(y),
        "h * (h @ B) + h": lambda h, y: h * y + h,
    }
    join = draw.pick("join", joins)

    def block(x, run):
        h = first(x, run)
        return last(run.rounded(join(h, square(h, run))), run)

    return block


def tied_weights(draw):
    weight = tf.Variable(draw.matrix(draw.width, draw.width) * 4)
    first, second = draw.pick("first", _VIEWS), draw.pick("second", _VIEWS)
    multiply = draw.pick("product", _SPELLINGS)
    in_series = draw.chance("in series", 0.4)

    def block(x, run):
        y = run.rounded(multiply(x, run.cast(first(weight)))) / 4
        z = run.rounded(multiply(y if in_series else x, run.cast(second(weight)))) / 4
        return y + z / 2

    return block


def experts(draw):
    """All are computed, and then weighted by a routing."""
    count, top = draw.pick("experts", [4, 6]), draw.pick("top", [1, 2])
    router = tf.Variable(draw.matrix(draw.width, count))
    up = tf.Variable(draw.matrix(count, draw.width, 16))
    down = tf.Variable(draw.matrix(count, 16, draw.width))
    activate = activation(draw)
    score = draw.pick("router", {"softmax": tf.nn.softmax, "logits": lambda logits: logits})
    off_value = draw.pick("share of the others", [0.0, 0.0, 0.0, 0.01])
    routes_once = draw.chance("one routing for all tokens", 0.2)

    def block(x, run):
        tokens = tf.reshape(x, [-1, draw.width])
        logits = run.rounded((tokens[:1] if routes_once else tokens) @ run.cast(router))
        values, chosen = tf.math.top_k(run.rounded(score(logits)), top)
        one_hot = tf.one_hot(chosen, count, 1.0, off_value)
        shares = tf.reduce_sum(run.cast(one_hot) * values[..., None], 1)
        hidden = activate(run.rounded(tf.einsum("td,edh->eth", tokens, run.cast(up))), run)
        results = tf.einsum("eth,ehd->etd", hidden, run.cast(down))
        return tf.reshape(tf.reduce_sum(results * tf.transpose(shares)[..., None], 0), tf.shape(x))

    return block


def logarithm(draw):
    """Shows the smallest change in an activation. It may give -inf or NaN, so it comes last."""
    product = linear(draw, draw.matrix(draw.width, draw.width))
    floors = {
        "relu + 1e-6": lambda y: tf.nn.relu(y) + 1e-6,
        "relu + 1e-20": lambda y: tf.nn.relu(y) + 1e-20,
        "maximum(y, 1e-7)": lambda y: tf.maximum(y, 1e-7),
        "maximum(relu, 1e-12)": lambda y: tf.maximum(tf.nn.relu(y), 1e-12),
        "relu": tf.nn.relu,
        "y": lambda y: y,
    }
    floor = draw.pick("of", floors)
    return lambda x, run: tf.math.log(run.rounded(floor(product(x, run))))
