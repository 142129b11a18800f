"""Tries many seeds, in processes that are replaced often, as TensorFlow keeps what it traces."""

import multiprocessing
import os
import time
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool

_SEEDS_PER_PROCESS = 100


def _describe(seed):
    from .program import Program  # only the workers import TensorFlow

    return Program(seed).description


def _report(seed):
    """Empty if the seed passes."""
    from .comparison import faults
    from .program import Program

    program = Program(seed)
    found = faults(program)
    return "\n".join([program.description, *found]) if found else ""


def search(first, minutes):
    """How many seeds were tried, and those that failed."""
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["tensorflow"])
    deadline = time.monotonic() + 60 * minutes
    seed, failed, worker = first, [], ProcessPoolExecutor(1, context)
    while seed == first or time.monotonic() < deadline:
        try:
            report = worker.submit(_report, seed).result()
        except BrokenProcessPool:
            worker = ProcessPoolExecutor(1, context)
            report = worker.submit(_describe, seed).result() + "\nthe process crashed"
        if report:
            failed.append(seed)
            print(report, end="\n\n", flush=True)
        seed += 1
        if (seed - first) % _SEEDS_PER_PROCESS == 0:
            worker.shutdown()
            worker = ProcessPoolExecutor(1, context)
    worker.shutdown()
    return seed - first, failed
