import pytest
import tensorflow as tf

from ops import harness
from ops.conftest import exact_float32, rng  # noqa: F401

v1 = tf.compat.v1


def in_a_session(function, inputs, seeds, vary=()):
    with tf.Graph().as_default(), v1.Session() as session:
        places = {
            name: v1.placeholder(x.dtype, [None, *x.shape[1:]] if name in vary else x.shape)
            for name, x in inputs.items()
        }
        outputs = function(**places)
        ys, dys = [outputs[name] for name in seeds], list(map(tf.constant, seeds.values()))
        gradients = dict(zip(places, tf.gradients(ys, list(places.values()), dys), strict=True))
        found = {name: value for name, value in gradients.items() if value is not None}
        outputs, found = session.run((outputs, found), {places[n]: x for n, x in inputs.items()})
    return outputs, gradients | found


# With tensorflow1.py, nothing runs outside a session.
WAYS = ("eager", "function", "xla", "saved_model") if tf.executing_eagerly() else ()
MODES = {name: harness.MODES[name] for name in WAYS}
MODES["session"] = in_a_session


@pytest.fixture(params=MODES)
def mode(request):
    return MODES[request.param]
