"""Norms against the bandwidth of a plain copy, and against PyTorch."""

from __future__ import annotations

from functools import partial
from typing import Any

import torch

from .harness import Line, Op, check, compiled, microseconds, normal, scaled

ROWS = scaled(32768, 8)


def torch_norm(x: torch.Tensor, gamma: torch.Tensor, beta: torch.Tensor | None = None) -> Any:
    if beta is None:
        return torch.nn.functional.rms_norm(x, gamma.shape, gamma, 1e-5)
    return torch.nn.functional.layer_norm(x, gamma.shape, gamma, beta, 1e-5)


def both_passes(attributes: dict[str, Any], dy: torch.Tensor, **inputs: torch.Tensor) -> list[Op]:
    forward = Op("Norm", attributes, **inputs)
    given: dict[str, torch.Tensor] = {
        name: inputs[name] for name in ("gamma", "beta", "bias") if name in inputs
    }
    given |= {name: forward.out[name] for name in ("mean", "rstd") if name in forward.out}
    if "residual" in inputs:
        attributes, given["dtotal"] = {**attributes, "residual": "same"}, torch.randn_like(dy)
    saved = forward.out.get("total", inputs["x"])
    return [forward, Op("NormGrad", attributes, dy=dy, saved=saved, **given)]


def shares(ops: list[Op], x: torch.Tensor) -> Line:
    """Each op's time, and its bandwidth as a share of a copy's."""
    target = torch.empty_like(x)
    # An element-wise kernel copies faster than the copy engine's driver call on some sizes.
    *times, copy, negate = microseconds(
        *ops, lambda: target.copy_(x), lambda: torch.neg(x, out=target)
    )
    line: Line = {}
    for name, op, time in zip(("forward", "backward"), ops, times, strict=True):
        moved = sum(t.nbytes for t in [*op.inputs.values(), *op.out.values()] if t.shape == x.shape)
        line[f"{name} µs"] = round(time, 1)
        line[f"{name}, of copy"] = f"{moved / time / (2 * x.nbytes / min(copy, negate)):.0%}"
    return line


def against_torch(kind: str, width: int) -> Line:
    x, dy = normal(ROWS, width), normal(ROWS, width)
    inputs = {"x": x, "gamma": normal(width)} | ({"beta": normal(width)} if kind == "layer" else {})
    forward, backward = ops = both_passes({"kind": kind}, dy, **inputs)
    line = shares(ops, x)
    leaves = [t.detach().requires_grad_() for t in inputs.values()]
    for name, function in ("eager", torch_norm), ("compiled", compiled(torch_norm)):
        y = function(*leaves)

        def gradients(y: torch.Tensor = y) -> Any:
            return torch.autograd.grad(y, leaves, dy, retain_graph=True)

        check(forward.out["y"], y.detach())
        for ours, theirs in zip(inputs, gradients(), strict=True):
            check(backward.out[f"d{ours}"], theirs)
        times = microseconds(forward, lambda f=function: f(*leaves), backward, gradients)  # type: ignore[misc]
        line[f"over {name}"] = f"{times[1] / times[0]:.2f}, {times[3] / times[2]:.2f}"
    return line


def other(name: str, shape: tuple[int, ...], dtype: torch.dtype, **attributes: Any) -> Line:
    shape = (scaled(shape[0], 2), *shape[1:])
    x, width = normal(*shape, dtype=dtype), shape[attributes.get("axis", -1)]
    inputs = {"x": x, "gamma": normal(width, dtype=dtype), "beta": normal(width, dtype=dtype)}
    total = x.float()
    if "residual" in name:
        inputs |= {"bias": normal(width, dtype=dtype), "residual": torch.randn_like(x)}
        total = total + inputs["bias"] + inputs["residual"]
    ops = both_passes(attributes, torch.randn_like(x), **inputs)
    expected = torch_norm(total.movedim(1, -1), inputs["gamma"].float(), inputs["beta"].float())
    check(ops[0].out["y"], expected.movedim(-1, 1))
    return shares(ops, x)


_WIDTHS, _HALF = (4096, 1024, 2048, 8192, 16384), torch.bfloat16
CASES = [
    *(partial(against_torch, kind, width) for width in _WIDTHS for kind in ("layer", "rms")),
    *(partial(other, "plain", (2**27 // n, n), _HALF) for n in (64, 768, 5120, 769, 65536)),
    *(partial(other, "plain", (ROWS, n), torch.float32) for n in (1024, 8192)),
    *(partial(other, "bias and residual", (ROWS, n), _HALF) for n in (1024, 8192)),
    partial(other, "plain", (64, 256, 4096), _HALF, axis=1),
]
