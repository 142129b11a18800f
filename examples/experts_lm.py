"""Trains a byte-level transformer with experts, and with attention that picks its own blocks."""

from __future__ import annotations

import argparse
from pathlib import Path
from typing import Any

import byte_text
import keras
import numpy as np
import tensorflow as tf

import tf_blocksparse as bs

WIDTH, HEADS, HEAD_SIZE = 256, 2, 32
LENGTH, BATCH = 256, 2  # bytes in a sequence, and sequences in a step
BLOCK, CHOSEN = 32, 2  # a block of queries sees itself, and so many earlier blocks
EXPERTS, UNITS = 8, 128


class TopBlockAttention(keras.layers.Layer):  # type: ignore[misc]
    def __init__(self) -> None:
        super().__init__()
        self.project = keras.layers.Dense(3 * HEADS * HEAD_SIZE)
        self.merge = keras.layers.Dense(WIDTH)

    def call(self, x: tf.Tensor) -> tf.Tensor:
        heads = tf.reshape(self.project(x), [-1, LENGTH, 3, HEADS, HEAD_SIZE])
        query, key, value = tf.unstack(heads, axis=2)
        # A block chooses by its first query, since a later one would tell of the future.
        blocks = LENGTH // BLOCK
        means = tf.reduce_mean(tf.reshape(key, [-1, blocks, BLOCK, HEADS, HEAD_SIZE]), 2)
        scores = tf.einsum("bqhd,bkhd->bhqk", query[:, ::BLOCK], means)
        scores = tf.where(tf.range(blocks) < tf.range(blocks)[:, None], scores, scores.dtype.min)
        keep = scores >= tf.math.top_k(scores, CHOSEN).values[..., -1:]
        mask = bs.masks.Causal() & (bs.masks.Dynamic(keep, BLOCK) | bs.masks.Window(BLOCK - 1))
        y = bs.attention(query, key, value, mask)
        return self.merge(tf.reshape(y, [-1, LENGTH, HEADS * HEAD_SIZE]))


def build_model() -> Any:
    """The first block attends within a fixed window, and the second to the blocks that it picks."""
    inputs = keras.Input([LENGTH], dtype="int32")
    # A causal convolution tells the model the order of the bytes.
    total = keras.layers.Conv1D(WIDTH, 8, padding="causal")(keras.layers.Embedding(256, 24)(inputs))
    y = bs.layers.LayerNormalization()(total)
    windowed = bs.layers.BlockSparseMultiHeadAttention(HEADS, HEAD_SIZE, bs.masks.Window(63))
    for attend in lambda x: windowed(x, x), TopBlockAttention():
        for branch in attend, bs.layers.MixtureOfExperts(EXPERTS, UNITS):
            y, total = bs.layers.ResidualNormalization("layer")(branch(y), total)
    return keras.Model(inputs, keras.layers.Dense(256)(y))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--text", type=Path, metavar="FILE", help="default: Python's library")
    parser.add_argument("--steps", type=int, default=800, help="default: %(default)s")
    options = parser.parse_args()
    if options.steps < 1:
        parser.error(f"--steps must be positive, got {options.steps}")
    training_text, held_out_text = byte_text.read(options.text, LENGTH + 1)
    rng = np.random.default_rng(0)
    training = byte_text.windows(training_text, options.steps * BATCH, LENGTH + 1, rng)
    held_out = byte_text.windows(held_out_text, 64, LENGTH + 1, rng)

    keras.utils.set_random_seed(0)
    model, warmup = build_model(), options.steps // 20
    rate = keras.optimizers.schedules.CosineDecay(
        0.0, options.steps - warmup, warmup_target=3e-3, warmup_steps=warmup
    )
    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    model.compile(keras.optimizers.Adam(rate), loss)
    model.fit(training[:, :-1], training[:, 1:], BATCH)
    held_out_loss = model.evaluate(held_out[:, :-1], held_out[:, 1:], verbose=0)
    print(f"{model.count_params():,} weights, held-out loss {held_out_loss:.3f}")


if __name__ == "__main__":
    main()
