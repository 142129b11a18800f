"""The three block-sparse products against cuBLAS on the dense matrix, and PyTorch's BSR."""

from __future__ import annotations

from functools import partial

import torch

from .harness import Layout, Line, Op, check, microseconds, normal, scaled

FEATURES = 8192


def measure(
    block: int, density: float = 0.1, batch: int = 8192, arithmetic: str = "bfloat16"
) -> Line:
    tf32 = torch.backends.cuda.matmul.allow_tf32 = arithmetic == "tf32"
    dtype = torch.float32 if tf32 else getattr(torch, arithmetic)
    layout, batch = Layout(scaled(FEATURES, 4 * block), block, density), scaled(batch, 16)
    x, dy = (normal(batch, layout.features, dtype=dtype) for _ in "xy")
    blocks = normal(*layout.weight_shape, dtype=dtype)
    dense = layout.unpack(blocks)
    ops = [
        Op("Matmul", {"layout": layout.encoded}, x=x, blocks=blocks),
        Op("Matmul", {"layout": layout.encoded, "transpose": True}, x=dy, blocks=blocks),
        Op("SampledMatmul", {"layout": layout.encoded}, a=x, b=dy),
    ]
    baselines = [lambda: x @ dense, lambda: dy @ dense.T, lambda: x.T @ dy]
    tolerance = 2e-3 if tf32 else None
    check(ops[0].out["y"], x @ dense, tolerance)
    check(ops[1].out["y"], dy @ dense.T, tolerance)
    check(ops[2].out["blocks"], layout.pack(x.T @ dy), tolerance)
    times = microseconds(*ops, *baselines, rounds=5)
    line: Line = {}
    line["forward µs"] = round(times[0], 1)
    line["TFLOP/s"] = round(2 * batch * blocks.numel() / times[0] / 1e6, 1)
    for i, name in enumerate(("forward", "dx", "dW")):
        line[f"{name}, over dense"] = f"{times[3 + i] / times[i]:.2f}"
    line["over BSR"] = ""
    if (arithmetic, density, batch) == ("bfloat16", 0.1, 8192) and block >= 16:
        # PyTorch gets both of its forms, each with the operands laid out beforehand.
        sparse, columns = dense.T.contiguous().to_sparse_bsr(block), x.T.contiguous()
        check(ops[0].out["y"], torch.nn.functional.linear(x, sparse))
        ours, *theirs = microseconds(
            ops[0],
            lambda: torch.nn.functional.linear(x, sparse),
            lambda: sparse @ columns,
            rounds=3,
        )
        line["over BSR"] = f"{min(theirs) / ours:.2f}"
    return line


# The densities bracket each block's break-even point.
CASES = [
    *(partial(measure, block) for block in (128, 32, 64, 16, 8)),
    *(partial(measure, block, density) for block in (64, 32, 16) for density in (0.25, 0.5)),
    *(partial(measure, 32, batch=batch) for batch in (512, 16)),
    *(partial(measure, 32, arithmetic=name) for name in ("float16", "tf32", "float32")),
]
