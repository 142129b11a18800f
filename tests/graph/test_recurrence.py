"""`optimize` on RNNs."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers

import tf_blocksparse as bs
from kernels.checks import case_id, pairwise
from layers.checks import assert_close, normal, runs_natively

from .checks import copy_in_float64, ops_of, rewritten, weight

pytestmark = pytest.mark.filterwarnings("ignore:Layer .* was passed an input with a mask")

LAYERS = {
    "lstm": layers.LSTM,
    "gru": layers.GRU,
    "simple": layers.SimpleRNN,
    "hard gates": lambda *a, **k: layers.LSTM(*a, "relu", "hard_sigmoid", **k),
    "gates one by one": lambda *a, **k: layers.RNN(layers.LSTMCell(*a, implementation=1), **k),
    "a cell": lambda *a, **k: layers.RNN(layers.GRUCell(*a, use_bias=False), **k),
}


def network(layer="lstm", units=20, steps=None, direction="forward", masks=False, all_steps=True):
    inputs = keras.Input([steps, 12])
    options = {"return_sequences": all_steps, "return_state": True}
    rnn = LAYERS[layer](units, go_backwards=direction == "backward", **options)
    rnn = layers.Bidirectional(rnn) if direction == "both" else rnn
    return keras.Model(inputs, rnn(layers.Masking()(inputs) if masks else inputs))


def sequences(batch, steps):
    x = normal(batch, steps, 12)
    x[0, -2:] = x[-1, :1] = 0
    return x


@pytest.mark.parametrize(
    "case",
    pairwise(
        layer=list(LAYERS),
        units=[20, 80],
        steps=[None, 5],
        direction=["forward", "backward", "both"],
        masks=[False, True],
        all_steps=[False, True],
    ),
    ids=case_id,
)
def test_keras_layers(case):
    model = network(**case)
    model.set_weights([w + normal(*w.shape) / 30 for w in model.get_weights()])
    fast, exact = bs.optimize(model, report=None), copy_in_float64(lambda: network(**case), model)
    for x in sequences(3, 5), sequences(1, case["steps"] or 1):
        with runs_natively("Recurrence"):
            y = fast(x)
        tf.nest.map_structure(assert_close, y, exact(np.float64(x)))
    assert not any("While" in op for op in ops_of(fast))


@pytest.mark.parametrize("masks", [False, True])
def test_stacked_layers_of_unknown_length(masks):
    rnns = [layers.Bidirectional(layers.GRU(8, return_sequences=True)) for _ in range(3)]
    model = keras.Sequential([keras.Input([None, 12]), *[layers.Masking()] * masks, *rnns])
    fast, x = bs.optimize(model, report=None), sequences(3, 5)
    assert_close(fast(x), model(x))
    assert ops_of(fast).count("TfBlocksparseRecurrence") == 6


def test_a_state_of_one_example_keeps_its_shape():
    def decaying(x, first, second):
        def step(states, item):
            state, decay = states
            return tf.tanh(item @ first + state @ second) * decay, decay * 0.5

        items = tf.TensorArray(x.dtype, 4).unstack(x)

        def body(index, states, outputs):
            states = step(states, items.read(index))
            return index + 1, states, outputs.write(index, states[0])

        start = 0, (x[0], x[0, :1]), tf.TensorArray(x.dtype, 4, element_shape=[3, 16])
        _, states, outputs = tf.while_loop(lambda index, *_: index < 4, body, start)
        return *states, outputs.stack()

    weights = [weight(16, 16, seed=seed) for seed in (1, 2)]
    report = rewritten(tf.function(decaying), [normal(4, 3, 16)], weights, unknown=())
    assert "differ in their batch sizes" in report


def test_relu_steps_stay_float():
    model, lines = keras.Sequential([keras.Input([5, 12]), layers.SimpleRNN(256, "relu")]), []
    assert_close(
        bs.optimize(model, quantize="int8", report=lines.append)(x := sequences(3, 5)), model(x)
    )
    assert "no tanh" in lines[0]


@pytest.mark.parametrize("is_fused", [True, False])
def test_every_way_of_running(is_fused, tmp_path):
    inputs, x = keras.Input([5, 12], 3), tf.constant(sequences(3, 5))
    unfused = keras.Model(inputs, layers.GRU(8, reset_after=False, return_state=True)(inputs))
    model = network(direction="both", masks=True) if is_fused else unfused
    fast = bs.optimize(model, report=None)
    fast.export(tmp_path)
    loaded = tf.saved_model.load(tmp_path)

    def with_gradient(function):
        with tf.GradientTape() as tape:
            tape.watch(x)
            y = function(x)
            loss = sum(tf.reduce_sum(tf.sin(each)) for each in y)
        return *y, tape.gradient(loss, x)

    expected = with_gradient(model)
    for function in fast, loaded.serve:
        tf.nest.map_structure(assert_close, with_gradient(function), expected)
    compiled = tf.function(lambda: with_gradient(fast), jit_compile=True)
    tf.nest.map_structure(assert_close, compiled(), expected)


def test_a_state_that_is_given_or_kept():
    x, state = keras.Input([None, 12]), keras.Input([20])
    given = keras.Model([x, state], layers.GRU(20, return_sequences=True)(x, initial_state=state))
    inputs = [sequences(3, 4), normal(3, 20)]
    with runs_natively("Recurrence"):
        assert_close(bs.optimize(given, report=None)(inputs), given(inputs))

    kept = keras.Sequential([keras.Input([4, 12], 3), layers.LSTM(20, stateful=True)])
    expected = [kept(inputs[0]) for _ in range(2)]
    kept.layers[0].reset_state()
    fast = bs.optimize(kept, report=None)
    with runs_natively("Recurrence"):
        for each in expected:
            assert_close(fast(inputs[0]), each)


@pytest.mark.parametrize("tolerance", [1.0, 1e-4])
def test_int8(tolerance):
    model, x, lines = network(units=128), normal(8, 6, 12), []
    fast = bs.optimize(model, quantize="int8", examples=x, tolerance=tolerance, report=lines.append)
    y, expected = fast(x)[0], model(x)[0]
    assert np.linalg.norm(y - expected) < min(tolerance, 0.02) * np.linalg.norm(expected)
    assert ("recurrent layer: fused, and packed as int8" in lines[0]) == (tolerance == 1)


def test_a_loop_that_stays_keeps_stock_products():
    model = keras.Sequential([keras.Input([None, 12]), layers.GRU(128, reset_after=False)])
    x, lines = sequences(3, 5), []
    fast = bs.optimize(model, report=lines.append)
    assert_close(fast(x), model(x))
    assert "loop over a sequence: left" in lines[0] and "TfBlocksparsePackedMatmul" not in ops_of(
        fast
    )


def loop(x, first, second, step=None, start=0, stride=1, limit=0, read=None, write=None):
    """A hand-written RNN on `[steps, batch, features]`, with ways to depart from the pattern."""
    steps = tf.shape(x)[0]
    inputs = tf.TensorArray(x.dtype, steps, clear_after_read=False).unstack(x)
    outputs = tf.TensorArray(x.dtype, steps, element_shape=x.shape[1:])
    step = step or (lambda u, h, x: tf.tanh(u + h @ second))

    def body(index, state, outputs):
        state = step(inputs.read(read(index) if read else index) @ first, state, x)
        return index + stride, state, outputs.write(write(index) if write else index, state)

    begin = start, tf.ones_like(x[0]), outputs
    _, state, outputs = tf.while_loop(
        lambda i, *_: i < (steps - limit if limit else steps), body, begin
    )
    return state, outputs.stack()


SPELLINGS = {
    "plain": lambda x, a, b: loop(x, a, b),
    "a dropout mask of ones": lambda x, a, b: (
        lambda ones: loop(x, a, b, lambda u, h, x: -tf.tanh(u + (h * ones) @ b))
    )(tf.ones_like(x[0])),
    "a tensor from outside": lambda x, a, b: (
        lambda first: loop(x, a, b, lambda u, h, x: tf.tanh(u + h @ b) * first)
    )(x[0]),
}
NEAR_MISSES = {
    "a late start": lambda x, a, b: loop(x, a, b, start=1),
    "every other step": lambda x, a, b: loop(x, a, b, stride=2),
    "an early end": lambda x, a, b: loop(x, a, b, limit=1),
    "the same input": lambda x, a, b: loop(x, a, b, read=lambda i: 0),
    "another order of outputs": lambda x, a, b: loop(x, a, b, write=lambda i: 3 - i),
    "a product of a product": lambda x, a, b: loop(x, a, b, lambda u, h, x: tf.tanh(u + h @ b) @ b),
    "a sum over the units": lambda x, a, b: loop(x, a, b, lambda u, h, x: tf.nn.softmax(u + h @ b)),
    "a select by value": lambda x, a, b: loop(x, a, b, lambda u, h, x: tf.where(u > 0, u, h @ b)),
}


@pytest.mark.parametrize("name", SPELLINGS | NEAR_MISSES)
def test_loops_by_hand(name):
    function, weights = (SPELLINGS | NEAR_MISSES)[name], [weight(16, 16, seed=i) for i in (1, 2)]
    report = rewritten(tf.function(function), [normal(4, 3, 16)], weights, unknown=(0,))
    assert ("recurrent layer: fused" in report) == (name in SPELLINGS)
