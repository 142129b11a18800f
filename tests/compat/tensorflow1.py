"""A pytest plug-in that runs these tests as an old program runs: `-p compat.tensorflow1`."""

import pytest
import tensorflow as tf

from ops import harness

v1 = tf.compat.v1
v1.disable_v2_behavior()


def evaluate(tensor, dtype=None, copy=None):
    with v1.Session(graph=tensor.graph) as session:
        return session.run(tensor)[...].astype(dtype or tensor.dtype.as_numpy_dtype)


@pytest.fixture(autouse=True)
def in_a_graph(monkeypatch):
    """Where a test reads a tensor or would run eagerly, a session gives the value."""
    from .conftest import in_a_session

    monkeypatch.setitem(harness.MODES, "eager", in_a_session)
    for name in "numpy", "__array__":
        monkeypatch.setattr(tf.Tensor, name, evaluate, raising=False)
    v1.reset_default_graph()
