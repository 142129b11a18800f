"""The ways to run a function, and proof that native kernels ran."""

import contextlib
import tempfile

import numpy as np
import tensorflow as tf

import tf_blocksparse as bs
from kernels import checks
from tf_blocksparse import _native

ON_GPU = bool(tf.config.list_physical_devices("GPU") and bs.info()["cuda_archs"])
TOLERANCES = {**checks.TOLERANCES, "float64": 1e-12}


def call_counts():
    return _native.call_counts()["cuda" if ON_GPU else "cpu"]


@contextlib.contextmanager
def calls():
    """Gives a dict that afterwards holds how often each native op ran."""
    counted, before = {}, call_counts()
    yield counted
    counted.update({op: n - before[op] for op, n in call_counts().items() if n > before[op]})


def assert_close(actual, exact, name="result", tolerance=None):
    actual = np.asarray(actual)
    checks.assert_close(actual, np.asarray(exact), name, tolerance or TOLERANCES[actual.dtype.name])


def assert_all_close(actual, exact, tolerance=None):
    assert actual
    for name, value in actual.items():
        assert_close(value, exact[name], name, tolerance)


def tensors(arrays):
    return {name: tf.constant(array) for name, array in arrays.items()}


def with_gradients(function):
    """From a function of named inputs to one of (inputs, seeds) that gives (outputs, gradients)."""

    def run(inputs, seeds):
        with tf.GradientTape() as tape:
            tape.watch(inputs)
            outputs = function(**inputs)
        return outputs, tape.gradient({name: outputs[name] for name in seeds}, inputs, seeds)

    return run


def traced(function, *examples, vary=(), jit_compile=False):
    """A tf.function of dicts like these. Entries named in `vary` have unknown first sizes."""

    def spec(name, array):
        shape = [None, *array.shape[1:]] if name in vary else array.shape
        return tf.TensorSpec(shape, array.dtype)

    signature = [{name: spec(name, array) for name, array in each.items()} for each in examples]
    return tf.function(function, signature, autograph=False, jit_compile=jit_compile)


def reloaded(function):
    module = tf.Module()
    module.function = function
    with tempfile.TemporaryDirectory() as folder:
        tf.saved_model.save(module, folder)
        return tf.saved_model.load(folder).function


def _tape_inside(jit_compile):
    def run(function, inputs, seeds, vary=()):
        step = traced(with_gradients(function), inputs, seeds, vary=vary, jit_compile=jit_compile)
        return step(inputs, seeds)

    return run


def _tape_outside(wrap):
    def run(function, inputs, seeds, vary=()):
        forward = wrap(traced(lambda inputs: function(**inputs), inputs, vary=vary))
        return with_gradients(lambda **inputs: forward(inputs))(tensors(inputs), tensors(seeds))

    return run


def _eager(function, inputs, seeds, vary=()):
    return with_gradients(function)(tensors(inputs), tensors(seeds))


# Each takes (function, inputs, seeds) and gives (outputs, gradients).
MODES = {
    "eager": _eager,
    "function": _tape_inside(jit_compile=False),
    "xla": _tape_inside(jit_compile=True),
    "called": _tape_outside(lambda function: function),
    "saved_model": _tape_outside(reloaded),
}
