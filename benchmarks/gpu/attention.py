"""Attention against PyTorch's compiled FlexAttention."""

from __future__ import annotations

from functools import partial
from typing import Any

import numpy as np
import torch
from torch.nn.attention.flex_attention import create_block_mask, flex_attention

from .harness import IS_REHEARSAL, Line, Op, check, compiled, microseconds, normal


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


def _baseline(length: int, window: int) -> Any:
    if IS_REHEARSAL:  # FlexAttention has no backward pass on a CPU
        keep = torch.ones(length, length, dtype=torch.bool).tril().triu(1 - window)
        return partial(torch.nn.functional.scaled_dot_product_attention, attn_mask=keep)
    blocks = create_block_mask(
        lambda b, h, i, j: (j <= i) & (i - j < window), None, None, length, length
    )
    return partial(compiled(flex_attention), block_mask=blocks)


def measure(shape: tuple[int, int, int, int], window: int) -> Line:
    shape, window = ((1, 128, 1, shape[3]), 32) if IS_REHEARSAL else (shape, window)
    batch, length, heads, size = shape
    forward, backward = both_passes(shape, window)
    flex = _baseline(length, window)
    # It gets its own order of axes, laid out beforehand.
    leaves = [t.transpose(1, 2).contiguous().requires_grad_() for t in forward.inputs.values()]
    doutput = backward.inputs["doutput"].transpose(1, 2).contiguous()
    output = flex(*leaves)

    def gradients() -> Any:
        return torch.autograd.grad(output, leaves, doutput, retain_graph=True)

    check(forward.out["output"], output.detach().transpose(1, 2))
    for name, theirs in zip(forward.inputs, gradients(), strict=True):
        check(backward.out[f"d{name}"], theirs.transpose(1, 2))
    times = microseconds(forward, backward, lambda: flex(*leaves), gradients, rounds=5)
    flops = 4 * batch * heads * size * (length * window - window * (window - 1) // 2)
    line: Line = {}
    for i, (name, work) in enumerate([("forward", flops), ("backward", 2.5 * flops)]):
        line[f"{name} µs"] = round(times[i])
        line[f"{name} TFLOP/s"] = round(work / times[i] / 1e6)
        line[f"{name}, over Flex"] = f"{times[2 + i] / times[i]:.2f}"
    return line


CASES = [
    partial(measure, (4, 16384, 16, 128), 1024),
    partial(measure, (4, 16384, 16, 64), 1024),
    partial(measure, (4, 4096, 16, 128), 4096),
]
