"""Trains a byte-level transformer twice, from stock Keras layers and from block-sparse ones."""

from __future__ import annotations

import argparse
import os
import statistics
import sys
import time
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import numpy as np
from numpy.typing import NDArray

# Keras and TensorFlow are imported where they are used, so that a bad argument fails at once.
os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")

WIDTH, HIDDEN, DEPTH, DENSITY = 256, 1024, 2, 0.125
HEADS, HEAD_SIZE, WINDOW = 2, 32, 64
LENGTH, BATCH = 256, 2  # bytes in a sequence, and sequences in a step
STEPS = 800
HELD_OUT_SEQUENCES = 128  # at most, from the last tenth of the text
MIN_BYTES = 10 * (LENGTH + 1)

Bytes = NDArray[np.uint8]
Pairs = tuple[Bytes, Bytes]  # sequences, and the byte that follows each position


def build_model(
    sparse: bool, hidden: int = HIDDEN, attention: Any = None, feed_forward: Any = None
) -> Any:
    """A transformer with a sliding window. A causal convolution tells it the order of the bytes."""
    import keras

    import tf_blocksparse as bs

    keras.utils.set_random_seed(0)
    mask = bs.masks.Window(WINDOW - 1)

    def attend(x: Any) -> Any:
        if sparse:
            return bs.layers.BlockSparseMultiHeadAttention(HEADS, HEAD_SIZE, mask)(x, x)
        pairs = mask.to_dense(LENGTH, LENGTH)[None]
        return keras.layers.MultiHeadAttention(HEADS, HEAD_SIZE)(x, x, attention_mask=pairs)

    def dense(units: int, seed: int, activation: str | None = None) -> Any:
        if sparse:
            return bs.layers.BlockSparseDense(units, activation, density=DENSITY, seed=seed)
        return keras.layers.Dense(units, activation)

    def add_and_norm(x: Any, residual: Any) -> Any:
        if sparse:
            return bs.layers.ResidualNormalization("layer")(x, residual)
        total = x + residual
        return keras.layers.LayerNormalization(epsilon=1e-5)(total), total

    inputs = keras.Input([LENGTH], dtype="int32")
    total = keras.layers.Conv1D(WIDTH, 8, padding="causal")(keras.layers.Embedding(256, 24)(inputs))
    y = (bs.layers if sparse else keras.layers).LayerNormalization(epsilon=1e-5)(total)
    for block in range(DEPTH):
        y, total = add_and_norm((attention or attend)(y), total)
        if feed_forward:
            y = feed_forward(y)
        else:
            wide = dense(hidden, 2 * block, "gelu")(y)
            y = dense(WIDTH, 2 * block + 1)(wide)
        y, total = add_and_norm(y, total)
    return keras.Model(inputs, keras.layers.Dense(256)(y))


def read_text(path: Path | None) -> Bytes:
    try:
        text = path.read_bytes() if path else "\n".join(topics.values()).encode()
    except OSError as error:
        sys.exit(f"cannot read {path}: {error.strerror}")
    if len(text) < MIN_BYTES:
        sys.exit(f"{path} is too short: it has {len(text)} bytes, and training needs {MIN_BYTES}")
    return np.frombuffer(text, np.uint8)


def split(text: Bytes, steps: int) -> tuple[Pairs, Pairs]:
    """Random sequences from the first nine tenths, and evenly spaced ones from the rest."""

    def pairs(starts: NDArray[np.int64]) -> Pairs:
        windows = text[starts[:, None] + np.arange(LENGTH + 1)]
        return windows[:, :-1], windows[:, 1:]

    cut = len(text) - len(text) // 10
    training = np.random.default_rng(0).integers(cut - LENGTH, size=steps * BATCH)
    count = min(HELD_OUT_SEQUENCES, (len(text) - cut - 1) // LENGTH)
    held_out = np.linspace(cut, len(text) - LENGTH - 1, count).astype(np.int64)
    return pairs(training), pairs(held_out)


def train(model: Any, training: Pairs, *callbacks: Any) -> float:
    """Returns the median seconds of a step."""
    import keras

    steps = len(training[0]) // BATCH
    rate = keras.optimizers.schedules.CosineDecay(
        0.0, steps - steps // 20, warmup_target=3e-3, warmup_steps=steps // 20
    )
    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    model.compile(keras.optimizers.Adam(rate), loss)
    times: list[float] = []
    clock = keras.callbacks.LambdaCallback(
        on_train_batch_begin=lambda batch, logs: times.append(time.perf_counter()),
        on_epoch_end=lambda epoch, logs: times.append(time.perf_counter()),
    )
    model.fit(*training, batch_size=BATCH, shuffle=False, callbacks=[clock, *callbacks])
    return float(statistics.median(np.diff(times)))


def parse(parser: argparse.ArgumentParser) -> argparse.Namespace:
    parser.add_argument(
        "--text",
        type=Path,
        metavar="FILE",
        help="read as bytes (default: Python's own help topics)",
    )
    parser.add_argument("--steps", type=int, default=STEPS, help="a model (default: %(default)s)")
    options = parser.parse_args()
    if options.steps < 1:
        sys.exit(f"--steps must be positive, got {options.steps}")
    return options


def main() -> None:
    options = parse(argparse.ArgumentParser(description=__doc__))
    text = read_text(options.text)
    training, held_out = split(text, options.steps)
    results = {}
    for name, sparse in (("stock Keras", False), ("block-sparse", True)):
        print(f"\n{name}: {options.steps} steps on a text of {len(text):,} bytes", flush=True)
        model = build_model(sparse)
        seconds = train(model, training)
        results[name] = model.count_params(), seconds, model.evaluate(*held_out, verbose=0)
    print(f"\n{'model':<14}{'parameters':>12}{'step time':>12}{'held-out loss (nats/byte)':>28}")
    for name, (parameters, seconds, loss) in results.items():
        print(f"{name:<14}{parameters:>12,}{seconds * 1e3:>9.1f} ms{loss:>28.3f}")


if __name__ == "__main__":
    main()
