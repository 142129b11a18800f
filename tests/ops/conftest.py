import numpy as np
import pytest
import tensorflow as tf

from . import harness


@pytest.fixture(params=harness.MODES)
def mode(request):
    """Runs a function and its gradient in each of the ways that TensorFlow can."""
    return harness.MODES[request.param]


@pytest.fixture
def rng():
    return np.random.default_rng(0)


@pytest.fixture(autouse=True)
def exact_float32():
    before = tf.config.experimental.tensor_float_32_execution_enabled()
    tf.config.experimental.enable_tensor_float_32_execution(False)
    yield
    tf.config.experimental.enable_tensor_float_32_execution(before)
