"""Checks a result, then times it in rounds that alternate with its baselines and its floor."""

from __future__ import annotations

import itertools
import statistics
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

import numpy as np
import tensorflow as tf

from benchmarks.machine import THREADS

Run = Callable[[], Any]
Line = dict[str, str]  # one line of a table, by column

TOLERANCES = {"float32": 1e-5, "float16": 2e-3, "bfloat16": 1e-2}
_TURN_SECONDS = 0.03  # how long one contender runs before the next takes over
_FRESH_PAGES = 32 << 20  # from this size on, malloc maps new pages for each result
_pool = ThreadPoolExecutor(THREADS)
_seeds = itertools.count()


@dataclass(frozen=True)
class Row:
    """A name whose words select it, and a function from a number of rounds to table lines."""

    name: str
    measure: Callable[[int], list[Line]]


@dataclass(frozen=True)
class Baseline:
    """What to compare with. The target is a speed-up of `faster`, or a time ratio of `within`."""

    name: str
    run: Run
    faster: float | None = None
    within: float | None = None
    same_result: bool = True
    work: float = 1.0  # ours over its, where the two do different amounts and rates are compared
    convert: Callable[[Any], Any] = lambda result: result  # for the check, outside the timing


def normal(shape: Sequence[int], dtype: str = "float32", stddev: float = 1.0) -> tf.Tensor:
    return tf.cast(tf.random.stateless_normal(shape, (0, next(_seeds)), stddev=stddev), dtype)


def traced(function: Callable[..., Any], *inputs: tf.Tensor, xla: bool = False) -> Run:
    """`function(*inputs)` as one graph. Captured tensors cost less per call than arguments."""
    # XLA gets them as arguments, so that it cannot fold them as constants.
    body = tf.function(function, jit_compile=True, autograph=False) if xla else function
    run: Run = tf.function(lambda: body(*inputs), autograph=False).get_concrete_function()
    return run


def with_gradients(function: Callable[..., Any], outputs: int = 1) -> Callable[..., Any]:
    """Takes the outputs' gradients after the inputs; returns the outputs and input gradients."""

    def both(*tensors: tf.Tensor) -> list[tf.Tensor]:
        inputs, upstream = list(tensors[:-outputs]), list(tensors[-outputs:])
        with tf.GradientTape() as tape:
            tape.watch(inputs)
            results = tf.nest.flatten(function(*inputs))
        return [*results, *tape.gradient(results, inputs, upstream)]

    return both


def in_float64(function: Callable[..., Any], *inputs: tf.Tensor) -> list[tf.Tensor]:
    return list(tf.nest.flatten(function(*(tf.cast(x, tf.float64) for x in inputs))))


def moving(size: int, *reads: int) -> Run:
    """For each of `reads`, a plain op that reads so many tensors of `size` bytes and writes one."""
    passes = [[normal([size // 4]) for _ in range(count)] for count in reads]
    if size < _FRESH_PAGES:
        return traced(lambda: [-xs[0] if len(xs) == 1 else tf.add_n(xs) for xs in passes])
    # A stock op would spend most of its time faulting in its result, so these write in place.
    operands = [[np.array_split(x.numpy(), THREADS) for x in xs] for xs in passes]
    outputs = [np.array_split(xs[0].numpy(), THREADS) for xs in passes]

    def share(thread: int) -> None:
        for parts, output in zip(operands, outputs, strict=True):
            np.copyto(output[thread], parts[0][thread])
            for part in parts[1:]:
                part[thread].view(np.int32).max()

    return lambda: list(_pool.map(share, range(THREADS)))


def check(name: str, results: Any, exact: Sequence[Any], tolerance: float) -> None:
    for index, (result, value) in enumerate(zip(tf.nest.flatten(results), exact, strict=True)):
        error = np.linalg.norm(tf.cast(result, tf.float64) - value) / np.linalg.norm(value)
        if not error <= tolerance:
            raise AssertionError(f"{name}: result {index} is off by {error:.2g}, over {tolerance}")


def _wait_until_idle() -> None:
    """Some peers' threads spin for tens of milliseconds after a call, and would slow the next."""
    nap = 0.002
    for _ in range(100):
        before = time.process_time()
        time.sleep(nap)
        if time.process_time() - before < nap / 4:
            return


def _turn(run: Run) -> float:
    _wait_until_idle()
    run()  # untimed: it finds the caches and threads as the previous contender left them
    calls, start = 0, time.perf_counter()
    while (elapsed := time.perf_counter() - start) < _TURN_SECONDS or not calls:
        run()
        calls += 1
    return elapsed / calls


def alternate(runs: Sequence[Run], rounds: int) -> list[list[float]]:
    """Seconds a call, for each run and round, after a round of warm-up."""
    turns = [[_turn(run) for run in runs] for _ in range(1 + rounds)]
    return [list(times) for times in zip(*turns[1:], strict=True)]


def peak_memory(run: Run) -> int | None:
    """The rise in the allocator's peak, in bytes. Without oneDNN it keeps no statistics."""
    try:
        tf.config.experimental.reset_memory_stats("CPU:0")
    except ValueError:
        run()
        return None
    before = tf.config.experimental.get_memory_info("CPU:0")["current"]
    run()
    return int(tf.config.experimental.get_memory_info("CPU:0")["peak"] - before)


def duration(seconds: float) -> str:
    scale, unit = (1e6, "µs") if seconds < 1e-3 else (1e3, "ms") if seconds < 1 else (1, "s")
    return f"{float(f'{seconds * scale:.3g}'):g} {unit}"


def verdict(met: bool) -> str:
    return "yes" if met else "**no**"


def beside(
    like: Line, measured: str, other: str, its: str, ratio: str, target: str, met: bool
) -> Line:
    """A line under the columns of `compare`, for something other than time."""
    return dict(zip(like, (measured, "", other, its, ratio, target, verdict(met)), strict=True))


def _judge(baseline: Baseline, speedup: float) -> Line:
    speedup *= baseline.work
    if baseline.within is not None:
        ratio, target = f"{1 / speedup:.2f}x its time", f"at most {baseline.within:g}x"
        return {"Ratio": ratio, "Target": target, "Met": verdict(1 / speedup <= baseline.within)}
    ratio = f"{speedup:.2f}x its speed"
    if baseline.faster is None:
        return {"Ratio": ratio, "Target": "", "Met": ""}
    target = f"at least {baseline.faster:g}x"
    return {"Ratio": ratio, "Target": target, "Met": verdict(speedup >= baseline.faster)}


def compare(
    ours: Run,
    baselines: Sequence[Baseline],
    rounds: int,
    *,
    exact: Sequence[Any],
    tolerance: float,
    traffic: Run,
    arithmetic: float = 0.0,
    repeats: int = 1,
) -> list[Line]:
    """A line for each baseline.

    The floor is the longer of `traffic`, which moves the same bytes, and `arithmetic` seconds.
    `ours` does the work `repeats` times.
    """
    check("tf_blocksparse", ours(), exact, tolerance)
    for baseline in baselines:
        if baseline.same_result:  # their accuracy is not ours to promise: this finds wrong maths
            result = baseline.convert(baseline.run())
            check(baseline.name, result, exact, max(1e-3, 3 * tolerance))
    runs = list(dict.fromkeys([ours, traffic, *(baseline.run for baseline in baselines)]))
    times = dict(zip(runs, alternate(runs, rounds), strict=True))
    times[ours] = [seconds / repeats for seconds in times[ours]]
    floor = max(arithmetic, statistics.median(times[traffic]))
    own = {"Time": duration(statistics.median(times[ours])), "Floor": duration(floor)}
    return [
        {
            **(dict.fromkeys(own, "") if index else own),
            "Baseline": baseline.name,
            "Its time": duration(statistics.median(times[baseline.run])),
            **_judge(baseline, float(np.median(np.divide(times[baseline.run], times[ours])))),
        }
        for index, baseline in enumerate(baselines)
    ]
