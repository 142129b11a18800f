"""Prunes the demo's transformer gradually, converts it, and compares it with smaller dense ones."""

from __future__ import annotations

import argparse
import functools
import timeit
from pathlib import Path
from typing import Any, NamedTuple

import char_lm
import keras
import numpy as np
from matplotlib.figure import Figure

import tf_blocksparse as bs

BLOCK, TIMED_SEQUENCES, ROUNDS = 32, 8, 21


class Result(NamedTuple):
    parameters: int
    loss: float
    milliseconds: float


def is_feed_forward(layer: Any) -> bool:
    return char_lm.HIDDEN in layer.kernel.shape


def pruned(density: float, training: char_lm.Pairs) -> Any:
    """Trains densely for a quarter of the steps, prunes for half, and recovers for the rest."""
    model, quarter = char_lm.build_model(sparse=False), len(training[0]) // char_lm.BATCH // 4
    pruning = bs.BlockPruning(density, BLOCK, quarter, 3 * quarter, layer_filter=is_feed_forward)
    char_lm.train(model, training, pruning)
    return bs.sparsify(model, BLOCK, layer_filter=is_feed_forward)


def narrowed(density: float, training: char_lm.Pairs) -> Any:
    model = char_lm.build_model(sparse=False, hidden=round(density * char_lm.HIDDEN))
    char_lm.train(model, training)
    return model


def measure(models: list[Any], held_out: char_lm.Pairs) -> list[Result]:
    """The models take turns, so that a busy machine slows all of them alike."""
    models = [bs.accelerate(model, report=None) for model in models]
    batch = np.resize(held_out[0], (TIMED_SEQUENCES, char_lm.LENGTH))
    for model in models:
        model.compile(loss=keras.losses.SparseCategoricalCrossentropy(from_logits=True))
    runs = [functools.partial(model.predict_on_batch, batch) for model in models]
    seconds = np.median([[timeit.timeit(run, number=1) for run in runs] for _ in range(ROUNDS)], 0)
    return [
        Result(model.count_params(), model.evaluate(*held_out, verbose=0), 1000 * time)
        for model, time in zip(models, seconds, strict=True)
    ]


def plot(results: dict[str, dict[float, Result]], path: Path) -> None:
    figure = Figure(figsize=(8, 3.2), layout="constrained")
    labels = {"loss": "held-out loss, nats a byte", "milliseconds": "inference, ms"}
    for axes, (field, label) in zip(figure.subplots(1, 2), labels.items(), strict=True):
        for name, points in results.items():
            axes.plot(list(points), [getattr(r, field) for r in points.values()], "o-", label=name)
        axes.set(xlabel="density of the feed-forward layers", ylabel=label)
        axes.legend()
    figure.savefig(path, dpi=90)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--densities", type=float, nargs="+", default=[0.5, 0.25, 0.125])
    parser.add_argument("--plot", type=Path, default=Path("pruning.png"), metavar="FILE")
    options = char_lm.parse(parser)
    if not all(1 / char_lm.HIDDEN <= density < 1 for density in options.densities):
        parser.error(f"--densities must lie between 0 and 1, got {options.densities}")
    if not options.plot.parent.is_dir():
        parser.error(f"--plot: there is no folder {options.plot.parent}")
    training, held_out = char_lm.split(char_lm.read_text(options.text), options.steps)
    kinds = {"pruned": pruned, "smaller dense": narrowed}
    models = [make(density, training) for make in kinds.values() for density in options.densities]
    whole, *rest = measure([narrowed(1, training), *models], held_out)
    results = {name: {1.0: whole} | {d: rest.pop(0) for d in options.densities} for name in kinds}
    print(f"\n{'model':<14}{'density':>8}{'parameters':>12}{'held-out loss':>15}{'inference':>12}")
    for name, points in results.items():
        for density, (parameters, loss, ms) in points.items():
            print(f"{name:<14}{density:>8g}{parameters:>12,}{loss:>15.3f}{ms:>9.1f} ms")
    plot(results, options.plot)


if __name__ == "__main__":
    main()
