"""Runs our kernels on PyTorch's buffers, and times them with events."""

from __future__ import annotations

import statistics
from collections.abc import Callable, Iterator
from typing import Any

import _native  # type: ignore[import-not-found]
import numpy as np
import torch

Run = Callable[[], Any]
Line = dict[str, Any]
Tables = Iterator[tuple[str, list[Line]]]

TOLERANCES = {torch.float32: 1e-5, torch.float16: 2e-3, torch.bfloat16: 1e-2}


def normal(*shape: int, dtype: torch.dtype = torch.bfloat16) -> torch.Tensor:
    return torch.randn(shape, device="cuda", dtype=dtype)


class Op:
    """One op with its buffers. Calling it queues it again, and `out` holds the results."""

    def __init__(self, name: str, attributes: dict[str, Any], **inputs: torch.Tensor) -> None:
        specs = {n: (str(t.dtype).removeprefix("torch."), t.shape) for n, t in inputs.items()}
        self.call, self.inputs = _native.Call(name, attributes, specs), inputs
        self.out = {
            n: torch.empty(shape, device="cuda", dtype=getattr(torch, dtype))
            for n, (dtype, shape) in self.call.outputs.items()
        }
        self.workspace = torch.empty(self.call.cuda_workspace(), device="cuda", dtype=torch.uint8)
        self()

    def __call__(self) -> None:
        self.call.run_cuda(
            {n: t.data_ptr() for n, t in self.inputs.items()},
            {n: t.data_ptr() for n, t in self.out.items()},
            self.workspace.data_ptr(),
            torch.cuda.current_stream().cuda_stream,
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
    evictor = torch.zeros(2**26, device="cuda")
    for run in runs:
        run()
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


def markdown(lines: list[Line]) -> str:
    rows = [list(lines[0]), ["---"] * len(lines[0]), *(line.values() for line in lines)]
    return "\n".join("| " + " | ".join(map(str, row)) + " |" for row in rows)
