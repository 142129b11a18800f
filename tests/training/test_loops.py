"""The callbacks in a user's own loop, in mixed precision, and on several devices."""

import contextlib
import json
import socket
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import keras
import numpy as np
import pytest
import tensorflow as tf

import tf_blocksparse as bs
from package.processes import run

from .runs import CALLBACKS, X, Y, assert_same_run, fit, layouts, sparse_model
from .test_saving import trained

each_callback = pytest.mark.parametrize("name", CALLBACKS)


def own_loop(model, callback, calls_begin=True, optimizer=None):
    optimizer, variables = optimizer or keras.optimizers.Adam(0.01), model.trainable_variables

    @tf.function
    def step(x, y):
        with tf.GradientTape() as tape:
            loss = tf.reduce_mean((model(x) - y) ** 2)
        optimizer.apply(tape.gradient(loss, variables), variables)

    callback.set_model(model)
    callback.on_train_begin()
    for index in range(20):
        rows = slice(4 * (index % 10), 4 * (index % 10) + 4)
        if calls_begin:
            callback.on_train_batch_begin(index)
        step(X[rows], Y[rows])
        callback.on_train_batch_end(index)
    callback.on_train_end()


@each_callback
def test_an_own_compiled_step_trains_as_fit_does(name):
    density, callback = CALLBACKS[name]
    model = sparse_model(density, None)
    own_loop(model, callback(), calls_begin=name == "gradient")
    assert_same_run(model, trained(name, 2), 1e-4)


def test_the_averages_of_an_optimizer_that_the_model_does_not_know_are_pruned():
    model = bs.densify(sparse_model(1.0, None), report=None)
    optimizer = keras.optimizers.Adam(use_ema=True)
    own_loop(model, bs.BlockPruning(0.25, 8, end_step=5), optimizer=optimizer)
    optimizer.finalize_variable_values(model.trainable_variables)
    assert [np.mean(layer.kernel.numpy() != 0) for layer in model.layers] == [0.25, 0.25]


def test_an_own_train_step_with_its_optimizers_in_a_list():
    class Own(keras.Sequential):
        def train_step(self, data):
            with tf.GradientTape() as tape:
                loss = tf.reduce_mean((self(data[0]) - data[1]) ** 2)
            self.steppers[0].apply(tape.gradient(loss, self.weights), self.weights)
            return {"loss": loss}

    model = Own([keras.Input(X.shape[1:]), *sparse_model(0.5, None).layers])
    model.steppers = [keras.optimizers.Adam(0.01)]
    model.compile()
    for _ in range(2):
        fit(model, CALLBACKS["random"][1](), epochs=1)
    assert_same_run(model, trained("random", 2), 1e-4)


def test_growth_by_gradient_needs_both_hooks():
    with pytest.raises(ValueError, match="must also call on_train_batch_begin"):
        own_loop(sparse_model(0.5, None), CALLBACKS["gradient"][1](), calls_begin=False)


@pytest.mark.parametrize(
    ("name", "dtype", "options"),
    [
        ("pruning", "mixed_bfloat16", {"steps_per_execution": 5}),
        ("gradient", "mixed_float16", {}),
    ],
)
def test_mixed_precision(name, dtype, options):
    density, callback = CALLBACKS[name]
    losses = []
    for policy in "float32", dtype:
        optimizer = keras.optimizers.LossScaleOptimizer(keras.optimizers.Adam(0.01, use_ema=True))
        model = sparse_model(density, optimizer, policy, **options)
        before = layouts(model)
        losses.append(fit(model, callback()).history["loss"])
    np.testing.assert_allclose(*losses, rtol=0.02)
    assert layouts(model) != before
    assert [x.density for x in layouts(model)] == [0.25 if name == "pruning" else 0.5] * 2
    assert {layer.blocks.dtype for layer in model.layers} == {"float32"}


def results_of(strategy, **environment):
    result = run(Path(__file__).with_name("replicated.py"), strategy, **environment)
    assert result.returncode == 0, result.stderr
    return json.loads(result.stdout.splitlines()[-1])


def assert_as_on_one_device(results):
    assert results.keys() == {"pruning", "gradient"}
    for name, (masks, outputs) in results.items():
        assert masks == [layout.mask.tolist() for layout in layouts(trained(name, 2))]
        np.testing.assert_allclose(outputs, trained(name, 2)(X[:1]), atol=1e-3)


def test_fit_on_two_devices():
    assert_as_on_one_device(results_of("mirrored"))


def test_two_workers_reach_the_same_layouts():
    with contextlib.ExitStack() as stack:
        free = [stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(2)]
        cluster = {"worker": [f"127.0.0.1:{each.getsockname()[1]}" for each in free]}

    def worker(index):
        config = json.dumps({"cluster": cluster, "task": {"type": "worker", "index": index}})
        return results_of("workers", TF_CONFIG=config, no_grpc_proxy="127.0.0.1")

    with ThreadPoolExecutor(2) as pool:
        for results in pool.map(worker, range(2)):
            assert_as_on_one_device(results)


@pytest.mark.parametrize("jit_compile", [False, True])
def test_adafactor_trains_blocks_that_have_rows_and_columns_without_a_gradient(jit_compile):
    model = keras.Sequential([keras.Input([20]), bs.layers.BlockSparseDense(20, density=1.0)])
    model.compile(keras.optimizers.Adafactor(0.1), "mse", jit_compile=jit_compile)
    x = X[:, 0, :20]
    losses = model.fit(x, x, epochs=5, verbose=0).history["loss"]
    assert losses[-1] < 0.7 * losses[0]


def test_an_own_loop_with_another_optimiser_than_the_models_counts_its_calls():
    model = sparse_model(1.0, keras.optimizers.SGD(gradient_accumulation_steps=2))
    model.optimizer.build(model.trainable_variables)
    callback = bs.BlockPruning(0.5, end_step=2, frequency=1)
    callback.set_model(model)
    callback.on_train_begin()
    for batch in range(3):
        callback.on_train_batch_end(batch)
    callback.on_train_end()
    assert [layout.density for layout in layouts(model)] == [0.5, 0.5]
