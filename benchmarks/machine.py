"""The hardware, and its measured arithmetic peak."""

from __future__ import annotations

import ctypes
import functools
import os
import platform
import re
import subprocess
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import keras

import tf_blocksparse as bs

THREADS = len(os.sched_getaffinity(0))  # as many as TensorFlow starts


@functools.cache
def _peak_library() -> ctypes.CDLL:
    with tempfile.TemporaryDirectory() as folder:
        library, source = Path(folder, "peak.so"), Path(__file__).with_name("peak.cc")
        flags = ["-std=c++17", "-O3", "-march=native", "-ffp-contract=fast", "-shared", "-fPIC"]
        subprocess.run([os.environ.get("CXX", "c++"), *flags, source, "-o", library], check=True)
        return ctypes.CDLL(str(library))


@functools.cache
def peak_flops(dtype: str) -> float:
    """FLOP/s of all cores on float32 FMAs, or on bfloat16 dot products where the CPU has them."""
    loop = getattr(_peak_library(), dtype)
    loop.argtypes, loop.restype = [ctypes.c_int64], ctypes.c_double
    rates = []
    with ThreadPoolExecutor(THREADS) as pool:
        for _ in range(5):
            start = time.perf_counter()
            flops = sum(pool.map(loop, [4_000_000] * THREADS))
            rates.append(flops / (time.perf_counter() - start))
    return float(max(rates))


def describe() -> str:
    model = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    info = bs.info()
    return (
        f"{model[1] if model else platform.machine()}, {THREADS} threads, {info['cpu_isa']} "
        f"kernels, TensorFlow {info['tensorflow']}, Keras {keras.__version__}. Measured peak: "
        f"{peak_flops('float32') / 1e9:.0f} GFLOP/s in float32, "
        f"{peak_flops('bfloat16') / 1e9:.0f} in bfloat16."
    )
