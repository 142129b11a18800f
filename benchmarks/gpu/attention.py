"""Attention against PyTorch's compiled FlexAttention."""

from __future__ import annotations

from typing import Any

import numpy as np
import torch
from torch.nn.attention.flex_attention import create_block_mask, flex_attention

from .harness import Line, Op, Tables, check, microseconds, normal


def both_passes(
    shape: tuple[int, ...], window: int, dtype: torch.dtype = torch.bfloat16
) -> list[Op]:
    """With a causal window of that many keys."""
    words = [int.from_bytes(b"BSMK", "little"), 1, 0, 1, 0, 0, 1, 2, 1 - window, 0, 0]
    attributes = {"mask": np.array(words, "<i4").tobytes()}
    inputs = {name: normal(*shape, dtype=dtype) for name in ("query", "key", "value")}
    forward = Op("Attention", attributes, **inputs)
    doutput = normal(*shape, dtype=dtype)
    return [forward, Op("AttentionGrad", attributes, **inputs, **forward.out, doutput=doutput)]


def measure(shape: tuple[int, int, int, int], window: int) -> Line:
    batch, length, heads, size = shape
    forward, backward = both_passes(shape, window)
    torch.compiler.reset()
    torch._functorch.config.donated_buffer = False  # or its backward pass could run only once
    blocks = create_block_mask(
        lambda b, h, i, j: (j <= i) & (i - j < window), None, None, length, length
    )
    flex = torch.compile(flex_attention)
    # It gets its own order of axes, laid out beforehand.
    leaves = [t.transpose(1, 2).contiguous().requires_grad_() for t in forward.inputs.values()]
    doutput = backward.inputs["doutput"].transpose(1, 2).contiguous()
    output = flex(*leaves, block_mask=blocks)

    def gradients() -> Any:
        return torch.autograd.grad(output, leaves, doutput, retain_graph=True)

    check(forward.out["output"], output.detach().transpose(1, 2))
    for name, theirs in zip(forward.inputs, gradients(), strict=True):
        check(backward.out[f"d{name}"], theirs.transpose(1, 2))
    times = microseconds(
        forward, backward, lambda: flex(*leaves, block_mask=blocks), gradients, rounds=5
    )
    flops = 4 * batch * heads * size * (length * window - window * (window - 1) // 2)
    line: Line = {"shape": list(shape), "window": window}
    for i, (name, work) in enumerate([("forward", flops), ("backward", 2.5 * flops)]):
        line[f"{name} µs"] = round(times[i])
        line[f"{name} TFLOP/s"] = round(work / times[i] / 1e6)
        line[f"{name}, over Flex"] = f"{times[2 + i] / times[i]:.2f}"
    return line


def tables() -> Tables:
    cases = [((4, 16384, 16, 128), 1024), ((4, 16384, 16, 64), 1024), ((4, 4096, 16, 128), 4096)]
    yield "Attention, bfloat16, causal window", [measure(*case) for case in cases]
