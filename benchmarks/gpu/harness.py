"""Runs our kernels on PyTorch's buffers, and times them with events.

The stand-in driver's memory is the host's, so a rehearsal runs on small tensors of the CPU.
"""

from __future__ import annotations

import importlib
import os
import statistics
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

Run = Callable[[], Any]
Line = dict[str, Any]

native = importlib.import_module("_native")
IS_REHEARSAL = os.environ.get("TFBS_BACKEND") == "emulator"
DEVICE = "cpu" if IS_REHEARSAL else "cuda"
STAND_IN = importlib.import_module("kernels.backends").Emulator(native, 0) if IS_REHEARSAL else None
STREAM = STAND_IN.stream.value if STAND_IN else torch.cuda.current_stream().cuda_stream
TOLERANCES = {torch.float32: 1e-5, torch.float16: 2e-3, torch.bfloat16: 1e-2}


def scaled(size: int, rehearsed: int) -> int:
    return rehearsed if IS_REHEARSAL else size


def compiled(function: Any) -> Any:
    """With a backward pass that can run more than once."""
    torch.compiler.reset()
    importlib.import_module("torch._functorch.config").donated_buffer = False  # type: ignore[attr-defined]
    return function if IS_REHEARSAL else torch.compile(function)


def normal(*shape: int, dtype: torch.dtype = torch.bfloat16) -> torch.Tensor:
    return torch.randn(shape, device=DEVICE, dtype=dtype)


class Op:
    """One op with its buffers. Calling it queues it again, and `out` holds the results."""

    def __init__(self, name: str, attributes: dict[str, Any], **inputs: torch.Tensor) -> None:
        specs = {n: (str(t.dtype).removeprefix("torch."), t.shape) for n, t in inputs.items()}
        self.call, self.inputs = native.Call(name, attributes, specs), inputs
        self.out = {
            n: torch.empty(shape, device=DEVICE, dtype=getattr(torch, dtype))
            for n, (dtype, shape) in self.call.outputs.items()
        }
        self.workspace = torch.empty(self.call.cuda_workspace(), device=DEVICE, dtype=torch.uint8)
        self()

    def __call__(self) -> None:
        if STAND_IN:  # its kernels may touch only the memory that it knows of
            for tensor in *self.inputs.values(), *self.out.values(), self.workspace:
                storage = tensor.untyped_storage()
                STAND_IN.do("StandInAdopt", storage.data_ptr(), storage.nbytes())
        self.call.run_cuda(
            {n: t.data_ptr() for n, t in self.inputs.items()},
            {n: t.data_ptr() for n, t in self.out.items()},
            self.workspace.data_ptr(),
            STREAM,
            torch.backends.cuda.matmul.allow_tf32,
        )


def check(actual: torch.Tensor, expected: torch.Tensor, tolerance: float | None = None) -> None:
    error = float((actual.float() - expected.float()).norm() / expected.float().norm())
    if not error <= (tolerance or TOLERANCES[actual.dtype]):
        raise AssertionError(f"a timed result is wrong: its relative error is {error:.3g}")


def microseconds(*runs: Run, rounds: int = 7, calls: int = 4) -> list[float]:
    """The median time of each run, in alternating rounds.

    Each call follows a read of five times an H100's L2, so it starts with a cold cache, and is
    queued while the GPU is still busy, so that no time on the host counts.
    """
    for run in runs:
        run()
    if IS_REHEARSAL:
        return [1.0] * len(runs)
    evictor = torch.zeros(2**26, device=DEVICE)
    times: list[list[float]] = [[] for _ in runs]
    for _ in range(rounds):
        for run, own in zip(runs, times, strict=True):
            events = [[torch.cuda.Event(enable_timing=True) for _ in "ab"] for _ in range(calls)]
            torch.cuda._sleep(3_000_000)
            for start, end in events:
                evictor.max()
                start.record()
                run()
                end.record()
            torch.cuda.synchronize()
            own += [1000 * start.elapsed_time(end) for start, end in events]
    return [statistics.median(own) for own in times]


class Layout:
    """A random square layout with exactly this share of its blocks."""

    def __init__(self, features: int, block: int, density: float) -> None:
        side = features // block
        mask = np.random.default_rng(0).permutation(side * side) < round(density * side * side)
        self.mask, self.block, self.features = mask.reshape(side, side), block, features
        self.weight_shape = (int(mask.sum()), block, block)
        header = [int.from_bytes(b"BSLY", "little"), 1, features, features, block, block]
        starts = np.cumsum([0, *self.mask.sum(axis=1)])
        words = np.concatenate([header, self.weight_shape[:1], starts, self.mask.nonzero()[1]])
        self.encoded = words.astype("<i4").tobytes()

    def pack(self, dense: torch.Tensor) -> torch.Tensor:
        return self._tiles(dense)[..., torch.as_tensor(self.mask), :, :]

    def unpack(self, blocks: torch.Tensor) -> torch.Tensor:
        dense = blocks.new_zeros(*blocks.shape[:-3], self.features, self.features)
        self._tiles(dense)[..., torch.as_tensor(self.mask), :, :] = blocks
        return dense

    def _tiles(self, dense: torch.Tensor) -> torch.Tensor:
        split = (-1, self.block)
        return dense.unflatten(-1, split).unflatten(-3, split).transpose(-3, -2)


def one_block(inputs: int, outputs: int) -> bytes:
    """The layout of a dense matrix."""
    words = [int.from_bytes(b"BSLY", "little"), 1, inputs, outputs, inputs, outputs, 1, 0, 1, 0]
    return np.array(words, "<i4").tobytes()
