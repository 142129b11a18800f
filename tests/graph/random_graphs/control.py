"""Blocks of control flow, state and gradients, which hold other blocks."""

import dataclasses

import tensorflow as tf

from . import attention, norms, products

ASSERTION = "the input is too large"

# A maker that is listed twice is drawn twice as often.
PLAIN = [
    products.dense,
    products.dense,
    products.feed_forward,
    products.feed_forward,
    products.reader_is_producer,
    products.tied_weights,
    products.experts,
    norms.norm,
    norms.norm,
    norms.norm_of_a_sum,
    norms.norm_as_keras_writes_it,
    attention.attention,
    attention.attention,
    attention.attention,
]
_SMALL = [products.dense, products.tied_weights, norms.norm]


def residual(draw):
    inner = draw.block(PLAIN)
    return lambda x, run: x + inner(x, run)


def applied_twice(draw):
    inner = draw.block(PLAIN)
    return lambda x, run: inner(inner(x, run), run)


def in_float16(draw):
    draw.precision = tf.float16
    inner = draw.block([attention.attention, attention.attention, products.dense, norms.norm])
    draw.precision = tf.float32

    def block(x, run):
        half = dataclasses.replace(run, precision=tf.float16)
        bounded = tf.clip_by_value(x, -4, 4)  # so that nothing overflows
        return tf.cast(half.rounded(inner(half.cast(bounded), half)), run.dtype)

    return block


def _branch(block, x, run):
    return lambda: tf.ensure_shape(block(x, run.nested()), x.shape)


def cond(draw):
    predicates = {
        "the data": lambda x: tf.reduce_sum(x[:1, :1, :1]) > 0,
        "the batch size": lambda x: tf.shape(x)[0] > 1,
        "a constant": lambda x: tf.constant(False),
    }
    predicate = draw.pick("on", predicates)
    first, second = draw.block(PLAIN), draw.block([*_SMALL, written_variable])
    return lambda x, run: tf.cond(predicate(x), _branch(first, x, run), _branch(second, x, run))


def switch_case(draw):
    branches = [draw.block(_SMALL) for _ in range(3)]

    def block(x, run):
        index = tf.reduce_sum(tf.cast(run.keep, tf.int32)) % 4  # 3 takes the last branch too
        return tf.switch_case(index, [_branch(each, x, run) for each in branches])

    return block


def while_loop(draw):
    turns = draw.pick("turns", [0, 1, 2])
    inner = draw.block([*PLAIN, written_variable])

    def block(x, run):
        def body(turn, y):
            return turn + 1, _branch(inner, y, run)()

        return tf.while_loop(lambda turn, y: turn < turns, body, (0, x))[1]

    return block


def loop_that_changes_its_weight(draw):
    weight = tf.Variable(draw.matrix(draw.width, draw.width))

    def block(x, run):
        def body(turn, y, w):
            return turn + 1, run.rounded(y @ w), tf.transpose(w)

        return tf.while_loop(lambda turn, y, w: turn < 2, body, (0, x, run.cast(weight)))[1]

    return block


def called_function(draw):
    inner = draw.block([*PLAIN, written_variable])

    def block(x, run):
        if tf.executing_eagerly():
            return inner(x, run.nested())
        return tf.function(lambda y: inner(y, run.nested()), autograph=False)(x)

    return block


def written_variable(draw):
    """Products with one variable, before and after it is written."""
    weight = tf.Variable(draw.matrix(draw.width, draw.width))
    writes = {
        "assign": lambda: weight.assign(tf.transpose(weight)),
        "assign_add": lambda: weight.assign_add(tf.eye(draw.width)),
        "scatter": lambda: weight.scatter_nd_update([[0, 1], [2, 3]], [1.0, -1.0]),
    }
    write = draw.pick("by", writes)
    draw.written.append(weight)

    def block(x, run):
        before = x @ run.cast(weight)
        write()
        return before - 0.5 * (x @ run.cast(weight))

    return block


def asserted(draw):
    inner = draw.block(PLAIN)

    def block(x, run):
        check = tf.debugging.Assert(tf.reduce_all(tf.abs(x) < 3000), [ASSERTION])
        with tf.control_dependencies([check]):
            return inner(x, run)

    return block


def stop_gradient(draw):
    inner = draw.block(PLAIN)
    return lambda x, run: x * tf.stop_gradient(inner(x, run.nested()))


def custom_gradient(draw):
    """The identity, with another gradient, where it could be fused away."""
    product = products.linear(draw, draw.matrix(draw.width, draw.width))

    @tf.custom_gradient
    def reversed_gradient(y):
        return tf.identity(y), lambda gradient: -2 * gradient

    return lambda x, run: tf.nn.relu(reversed_gradient(product(x, run)))


WRAPPERS = [residual, residual, applied_twice]
CONTROL = [
    cond,
    switch_case,
    while_loop,
    loop_that_changes_its_weight,
    called_function,
    written_variable,
    asserted,
    in_float16,
    in_float16,
]
GRADIENTS = [stop_gradient, custom_gradient]
