"""Trains one block-sparse model on one device or on several, with the same losses.

    python examples/data_parallel.py one
    python examples/data_parallel.py mirrored      # every GPU, or else two logical CPUs
    TF_CONFIG=... python examples/data_parallel.py workers      # once on each worker

docs/distributed.md has a TF_CONFIG for two processes on one machine.
"""

import argparse
from typing import Any

import keras
import numpy as np
import tensorflow as tf

import tf_blocksparse as bs

BATCH, LENGTH, WIDTH = 8, 48, 32  # the batch is that of all the replicas together
STEPS = 6


def make_strategy(name: str) -> Any:
    if name == "one":
        return tf.distribute.get_strategy()
    if name == "workers":
        return tf.distribute.MultiWorkerMirroredStrategy()
    if len(tf.config.list_physical_devices("GPU")) > 1:
        return tf.distribute.MirroredStrategy()
    (cpu,) = tf.config.list_physical_devices("CPU")
    tf.config.set_logical_device_configuration(cpu, [tf.config.LogicalDeviceConfiguration()] * 2)
    return tf.distribute.MirroredStrategy(["CPU:0", "CPU:1"])


def build_model() -> Any:
    """The layouts depend on their own seeds alone, so every worker draws the same ones."""
    sparse: dict[str, Any] = {"density": 0.5, "block_size": 8}
    inputs = keras.Input([LENGTH, WIDTH])
    x = bs.layers.BlockSparseConv1D(WIDTH, 3, padding="causal", seed=1, **sparse)(inputs)
    y = bs.layers.LayerNormalization()(x)
    y = bs.layers.BlockSparseMultiHeadAttention(2, 16, bs.masks.Window(7))(y, y)
    y, _ = bs.layers.ResidualNormalization("rms")(y, x)
    return keras.Model(inputs, bs.layers.BlockSparseDense(WIDTH, "gelu", seed=2, **sparse)(y))


def train(strategy: Any, seed: int) -> list[float]:
    """Learns to repeat the previous position, and returns the loss of each step."""
    keras.utils.set_random_seed(seed)
    with strategy.scope():
        model, optimizer = build_model(), keras.optimizers.SGD(0.5, momentum=0.5)
        optimizer.build(model.trainable_variables)

    def replica_step(x: tf.Tensor) -> tf.Tensor:
        with tf.GradientTape() as tape:
            errors = tf.square(model(x, training=True)[:, 1:] - x[:, :-1])
            # Gradients are summed over the replicas, so each divides by the whole batch.
            loss = tf.reduce_sum(tf.reduce_mean(errors, [1, 2])) / BATCH
        optimizer.apply(tape.gradient(loss, model.trainable_variables), model.trainable_variables)
        return loss

    def step(batch: Any) -> tf.Tensor:
        return strategy.reduce("sum", strategy.run(replica_step, (batch,)), None)

    data = np.random.default_rng(0).standard_normal((STEPS * BATCH, LENGTH, WIDTH), np.float32)
    options = tf.data.Options()
    options.experimental_distribute.auto_shard_policy = tf.data.experimental.AutoShardPolicy.DATA
    batches = tf.data.Dataset.from_tensor_slices(data).batch(BATCH).with_options(options)
    traced = tf.function(step)
    return [float(traced(batch)) for batch in strategy.experimental_distribute_dataset(batches)]


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("strategy", choices=["one", "mirrored", "workers"])
    parser.add_argument("--seed", type=int, default=0, help="of the first worker's weights")
    options = parser.parse_args()
    strategy = make_strategy(options.strategy)
    losses = train(strategy, options.seed)
    print(f"replicas: {strategy.num_replicas_in_sync}")
    print("losses:", *(f"{loss:.7f}" for loss in losses))


if __name__ == "__main__":
    main()
