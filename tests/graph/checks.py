import keras
import numpy as np
import tensorflow as tf

import tf_blocksparse as bs
from layers.checks import assert_close, normal, runs_natively


def weight(*shape, seed=1):
    return tf.Variable(normal(*shape, seed=seed) / np.float32(np.sqrt(shape[0])))


def to_float64(x):
    return tf.cast(x, tf.float64) if tf.as_dtype(x.dtype).is_floating else tf.constant(x)


def copy_in_float64(build, model):
    """What `build` gives in float64, with the model's weights."""
    keras.config.set_dtype_policy("float64")
    try:
        copy = build()
    finally:
        keras.config.set_dtype_policy("float32")
    copy.set_weights(model.get_weights())
    return copy


def rewritten(function, inputs, weights=(), unknown=(0,)):
    """The report, once the results match float64 with known sizes and with these axes unknown."""
    lines = []
    fast = bs.optimize(lambda *x: function(*x, *weights), report=lines.append)
    expected = function(*map(to_float64, (*inputs, *weights)))
    specs = [
        tf.TensorSpec([None if a in unknown else n for a, n in enumerate(x.shape)], x.dtype)
        for x in inputs
    ]
    for each in fast, fast.get_concrete_function(*specs):
        tf.nest.map_structure(assert_close, each(*map(tf.constant, inputs)), expected)
    return "\n".join(lines)


def assert_matches_with_gradient_and_xla(fast, exact, x, native_op):
    """`exact` takes float64. Returns its result."""
    with tf.GradientTape(persistent=True) as tape, runs_natively(native_op):
        tape.watch(x)
        y, expected = fast(x), exact(to_float64(x))
    assert_close(y, expected)
    assert_close(tape.gradient(y, x), tape.gradient(expected, x))
    assert_close(tf.function(fast, jit_compile=True)(x), expected)
    return expected


def ops_of(fast, *inputs):
    graph = fast.get_concrete_function(*inputs).graph.as_graph_def()
    bodies = [graph.node, *(function.node_def for function in graph.library.function)]
    return [node.op for body in bodies for node in body]
