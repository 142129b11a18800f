"""A pytest plug-in that runs these tests as an old program runs: `-p compat.tensorflow1`."""

import sys

import keras
import pytest
import tensorflow as tf

from ops import harness

v1 = tf.compat.v1
v1.disable_v2_behavior()


def evaluate(tensor, dtype=None, copy=None):
    frame = sys._getframe(1)
    while frame.f_globals["__name__"].startswith("numpy"):
        frame = frame.f_back
    if frame.f_globals["__name__"].startswith(("tensorflow.", "tf_blocksparse.")):
        raise NotImplementedError("only a test may read a tensor of a graph")
    with v1.Session(graph=tensor.graph) as session:
        session.run(v1.global_variables_initializer())
        return session.run(tensor)[...].astype(dtype or tensor.dtype.as_numpy_dtype)


@pytest.fixture(autouse=True)
def in_a_graph(monkeypatch):
    """Where a test reads a tensor or would run eagerly, a session gives the value."""
    from .conftest import in_a_session

    monkeypatch.setitem(harness.MODES, "eager", in_a_session)
    for name in "numpy", "__array__":
        monkeypatch.setattr(tf.Tensor, name, evaluate, raising=False)
    monkeypatch.setattr(keras.Variable, "numpy", lambda self: evaluate(self.value.value()))
    v1.reset_default_graph()
