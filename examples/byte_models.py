"""The models of `char_lm.py`, and how each is trained for a given time."""

from __future__ import annotations

import itertools
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import byte_text
import keras
import numpy as np
import tensorflow as tf

import tf_blocksparse as bs

CONTEXT, EMBEDDING = 12, 16  # A model reads the last twelve bytes, and predicts the next.
DEPTH, BATCH, HELD_OUT = 4, 512, 32768
DENSITY, BLOCK = 0.25, 16
CURVE_POINTS = 8

FeedForward = Callable[[Any], Any]


def gated(width: int, hidden: int, density: float | None = None, seed: int = 0) -> FeedForward:
    """A SwiGLU block, of Keras's layers or of sparse ones. That is all the models differ in."""
    seeds = itertools.count(100 * seed)

    def layer(units: int, activation: str | None = None) -> Any:
        if density is None:
            return keras.layers.Dense(units, activation)
        return bs.layers.BlockSparseDense(
            units, activation, density=density, block_size=BLOCK, seed=next(seeds)
        )

    return lambda x: layer(width)(layer(hidden, "silu")(x) * layer(hidden)(x))


def experts(x: Any) -> Any:
    return bs.layers.MixtureOfExperts(num_experts=8, hidden_units=96, top_k=2)(x)


def build(width: int, feed_forward: FeedForward) -> Any:
    inputs = keras.Input([CONTEXT], dtype="int32")
    initializer = keras.initializers.RandomNormal(stddev=0.5)
    total = keras.layers.Flatten()(keras.layers.Embedding(256, EMBEDDING, initializer)(inputs))
    if width != CONTEXT * EMBEDDING:
        total = keras.layers.Dense(width)(total)
    y = bs.layers.RMSNormalization()(total)
    for _ in range(DEPTH):
        y, total = bs.layers.ResidualNormalization("rms")(feed_forward(y), total)
    return keras.Model(inputs, keras.layers.Dense(256)(y))


class Recipe(NamedTuple):
    model: Callable[[int], Any]  # from a seed
    learning_rate: float  # the best of those tried, a factor of 1.5 apart, on another seed
    callback: Callable[[int], Any] | None = None  # from the steps that the fixed layout takes


def sparse_model(seed: int, density: float = DENSITY) -> Any:
    return build(192, gated(192, 384, density, seed))


def regrowth(grow: Any) -> Callable[[int], Any]:
    """Few updates, since compiling the step again takes seconds of a short run."""
    return lambda steps: bs.BlockRegrowth(0.3, steps // 2 + 3, frequency=steps // 6 + 1, grow=grow)


RECIPES = {
    "sparse, fixed": Recipe(sparse_model, 9e-3),
    "dense, same weights": Recipe(lambda seed: build(96, gated(96, 192)), 4e-3),
    "dense, same step time": Recipe(lambda seed: build(104, gated(104, 208)), 6e-3),
    "dense, same shape": Recipe(lambda seed: build(192, gated(192, 384)), 4e-3),
    "sparse, regrown at random": Recipe(sparse_model, 9e-3, regrowth("random")),
    "sparse, regrown by gradient": Recipe(sparse_model, 9e-3, regrowth("gradient")),
    "sparse, pruned from dense": Recipe(
        lambda seed: sparse_model(seed, 1.0),
        9e-3,
        lambda steps: bs.BlockPruning(DENSITY, end_step=steps // 8, frequency=steps // 24 + 1),
    ),
    "mixture of experts": Recipe(lambda seed: build(96, experts), 6e-3),
}


class Run(NamedTuple):
    weights: int
    steps: int
    step_seconds: float  # the median of the last quarter of the steps
    seconds: list[float]  # of training, at each point of the curve
    losses: list[float]  # on the held-out text, at those points


class Clock(keras.callbacks.Callback):  # type: ignore[misc]
    """Ends training after a time, and lets the learning rate rise and fall within that time.

    It starts after the first step, which compiles the model. It runs while a callback changes
    layouts and the step is compiled again, and stands still while the held-out loss is measured.
    """

    def __init__(self, seconds: float, rate: float, held_out_loss: Callable[[], float]) -> None:
        super().__init__()
        self._limit, self._rate, self._held_out_loss = seconds, rate, held_out_loss
        self._last_reading: float | None = None
        self._elapsed = 0.0
        self._step_times: list[float] = []
        self._curve: list[tuple[float, float]] = []

    def on_train_batch_end(self, batch: int, logs: Any = None) -> None:
        if self._last_reading is not None:
            self._step_times.append(time.perf_counter() - self._last_reading)
            self._elapsed += self._step_times[-1]
        done = self._elapsed / self._limit
        if done * CURVE_POINTS >= len(self._curve) + 1:
            self._curve.append((self._elapsed, self._held_out_loss()))
        self.model.stop_training = done >= 1
        self.model.optimizer.learning_rate = self._rate * min(done / 0.05, 1, (1 - done) / 0.6)
        self._last_reading = time.perf_counter()

    def result(self) -> Run:
        steps = len(self._step_times)
        step_seconds = float(np.median(self._step_times[steps * 3 // 4 :]))
        seconds, losses = map(list, zip(*self._curve, strict=True))
        return Run(self.model.count_params(), steps, step_seconds, seconds, losses)


def train(name: str, text: tuple[Any, Any], seconds: float, seed: int, fixed_steps: int) -> Run:
    recipe = RECIPES[name]
    keras.utils.set_random_seed(seed)
    model = recipe.model(seed)
    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    model.compile(keras.optimizers.Adam(0.0, beta_2=0.99), loss, jit_compile=True)

    held_out_count = min(HELD_OUT, text[1].size)
    held_out = byte_text.windows(text[1], held_out_count, CONTEXT + 1, np.random.default_rng(0))
    predict = tf.function(model)

    def held_out_loss() -> float:
        parts = np.array_split(held_out, 16)
        return float(np.mean([loss(part[:, -1], predict(part[:, :-1])) for part in parts]))

    # Enough for 300 steps a second; a faster machine sees some of them twice.
    count = BATCH * int(300 * seconds + 1)
    data = byte_text.windows(text[0], count, CONTEXT + 1, np.random.default_rng(seed + 1))
    batches = data.reshape(-1, BATCH, CONTEXT + 1)
    dataset = tf.data.Dataset.from_tensor_slices((batches[..., :-1], batches[..., -1])).repeat()
    clock = Clock(seconds, recipe.learning_rate, held_out_loss)
    callbacks = [recipe.callback(fixed_steps)] if recipe.callback else []
    model.fit(dataset, verbose=0, shuffle=False, callbacks=[*callbacks, clock])
    return clock.result()
