"""Trains sparse and dense byte-level language models for the same time, and compares them."""

from __future__ import annotations

import argparse
import multiprocessing
import os
import statistics
from pathlib import Path
from typing import TYPE_CHECKING

import byte_text

if TYPE_CHECKING:
    from byte_models import Run

WINDOW = 13  # twelve bytes of context, and the one to predict
FIRST_MODELS = 3  # are trained without --all


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--text", type=Path, metavar="FILE", help="read as bytes (default: Python's library)")
    add("--seconds", type=float, default=40, help="for each model (default: %(default)s)")
    add("--seeds", type=int, default=1, help="runs of each model (default: %(default)s)")
    add("--all", action="store_true", help="also regrown and pruned layouts, and experts")
    add("--plot", type=Path, default=Path("build/training.png"), metavar="FILE")
    options = parser.parse_args()
    if not 0 < options.seconds <= 3600 or options.seeds < 1:
        parser.error("--seconds must be above 0 and at most 3600, and --seeds at least 1")
    return options


def print_table(runs: dict[str, list[Run]]) -> None:
    print(
        f"\n{'model':<28}{'weights':>9}{'steps':>8}{'last steps':>12}  held-out loss (nats a byte)"
    )
    for name, own in runs.items():
        steps = statistics.mean(run.steps for run in own)
        milliseconds = 1e3 * statistics.mean(run.step_seconds for run in own)
        losses = [run.losses[-1] for run in own]
        spread = f" ({min(losses):.3f} to {max(losses):.3f})" if len(own) > 1 else ""
        print(
            f"{name:<28}{own[0].weights:>9,}{steps:>8,.0f}{milliseconds:>9.1f} ms"
            f"  {statistics.mean(losses):.3f}{spread}"
        )


def plot(runs: dict[str, list[Run]], path: Path) -> None:
    """Each curve is the mean over the seeds."""
    from matplotlib.figure import Figure

    figure = Figure(figsize=(7.5, 4), layout="constrained")
    axes = figure.subplots()
    for name, own in runs.items():
        seconds = [*map(statistics.mean, zip(*(run.seconds for run in own), strict=False))]
        losses = [*map(statistics.mean, zip(*(run.losses for run in own), strict=False))]
        axes.plot(seconds, losses, "-" if name.startswith("sparse") else "--", label=name)
    axes.set(xlabel="seconds of training", ylabel="held-out loss, nats a byte")
    axes.legend()
    path.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(path, dpi=90)


def main() -> None:
    options = parse_arguments()
    text = byte_text.read(options.text, WINDOW)
    # Importing TensorFlow takes seconds, so a bad argument is refused first.
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
    from byte_models import RECIPES, train

    # Each run gets a new process, since what earlier ones leave in memory slows tracing down.
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["tensorflow", "keras"])
    names = list(RECIPES) if options.all else list(RECIPES)[:FIRST_MODELS]
    runs: dict[str, list[Run]] = {name: [] for name in names}
    for seed in range(options.seeds):
        fixed_steps = 0  # of the first model, which the others' schedules are set by
        for name in names:
            print(f"{name}: {options.seconds:g} s on {text[0].size:,} bytes", flush=True)
            with context.Pool(1) as pool:
                run = pool.apply(train, (name, text, options.seconds, seed, fixed_steps))
            runs[name].append(run)
            fixed_steps = runs[names[0]][-1].steps
    print_table(runs)
    plot(runs, options.plot)
    print(f"\nThe curves are in {options.plot}.")


if __name__ == "__main__":
    main()
