"""Trains under the strategy that its argument names, and prints the layouts and an output."""

# ruff: noqa: E402
import json
import sys
import tempfile
from pathlib import Path

import keras
import pytest
import tensorflow as tf

sys.path[:0] = map(str, Path(__file__).parents[1:3])

from examples.data_parallel import make_strategy

strategy = make_strategy(sys.argv[1])  # before any op runs

import tf_blocksparse as bs
from training.runs import CALLBACKS, X, Y, fit, layouts, sparse_model


def own_loop(model, callback):
    """Keras's `fit` does not run on several workers."""

    def replica_step(x, y):
        with tf.GradientTape() as tape:
            loss = tf.reduce_sum((model(x) - y) ** 2) / Y[:4].size
        variables = model.trainable_variables
        model.optimizer.apply(tape.gradient(loss, variables), variables)

    step = tf.function(lambda batch: strategy.run(replica_step, batch))
    batches = tf.data.Dataset.from_tensor_slices((X, Y)).batch(4).repeat(2)
    callback.set_model(model)
    callback.on_train_begin()
    for index, batch in enumerate(strategy.experimental_distribute_dataset(batches)):
        callback.on_train_batch_begin(index)
        step(batch)
        callback.on_train_batch_end(index)
    callback.on_train_end()


def replicated(density):
    with strategy.scope():
        model = sparse_model(density, keras.optimizers.Adam(0.01))
        model.optimizer.build(model.trainable_variables)
    return model


results = {}
for name in "pruning", "gradient":
    density, callback = CALLBACKS[name]
    model, restored = replicated(density), replicated(density)
    (fit if sys.argv[1] == "mirrored" else own_loop)(model, callback())
    alone = replicated(density)
    with tempfile.TemporaryDirectory() as folder:
        path = tf.train.Checkpoint(model).write(f"{folder}/saved")
        tf.train.Checkpoint(restored).read(path)
        if not getattr(strategy.cluster_resolver, "task_id", 0):  # which the others do not wait for
            tf.train.Checkpoint(alone).read(path)
            assert layouts(alone) == layouts(model)
    masks = [layout.mask.tolist() for layout in layouts(restored)]
    results[name] = masks, restored(X[:1]).numpy().tolist()
if sys.argv[1] == "mirrored":
    with strategy.scope(), pytest.raises(ValueError, match="outside the scope"):
        bs.optimize(model, report=None)(X)
    central = tf.distribute.experimental.CentralStorageStrategy(strategy.extended.worker_devices)
    with central.scope():
        model = sparse_model(0.5)
    with pytest.raises(ValueError, match="not CentralStorageStrategy"):
        fit(model, callback())
print(json.dumps(results))
