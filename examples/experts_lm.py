"""Trains the demo's model with experts, and with attention that picks its own blocks."""

from __future__ import annotations

import argparse
from typing import Any

import keras
import tensorflow as tf
from char_lm import HEAD_SIZE, HEADS, LENGTH, WIDTH, build_model, parse, read_text, split, train

import tf_blocksparse as bs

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


def main() -> None:
    options = parse(argparse.ArgumentParser(description=__doc__))
    training, held_out = split(read_text(options.text), options.steps)

    def experts(x: Any) -> Any:
        return bs.layers.MixtureOfExperts(EXPERTS, UNITS)(x)

    model = build_model(True, attention=lambda x: TopBlockAttention()(x), feed_forward=experts)
    seconds = train(model, training)
    loss = model.evaluate(*held_out, verbose=0)
    print(
        f"{model.count_params():,} weights, {seconds * 1e3:.1f} ms a step, held-out loss {loss:.3f}"
    )


if __name__ == "__main__":
    main()
