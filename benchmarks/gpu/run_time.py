"""Grouped and int8 products against cuBLAS, and tensor masks against no mask."""

from __future__ import annotations

from functools import partial

import torch

from .harness import DEVICE, Layout, Line, Op, check, microseconds, normal, one_block, scaled


def grouped(experts: int, rows: int, inputs: int, outputs: int) -> Line:
    rows, inputs, outputs = scaled(rows, experts), scaled(inputs, 32), scaled(outputs, 32)
    x, weights = normal(rows, inputs), normal(experts, inputs, outputs)
    sizes = torch.randint(experts, (rows,), device=DEVICE).bincount(minlength=experts)
    layout = one_block(inputs, outputs)
    op = Op("GroupedMatmul", {"layout": layout}, x=x, weights=weights, group_sizes=sizes)
    parts = zip(x.split(sizes.tolist()), weights, strict=True)
    check(op.out["y"], torch.cat([part @ matrix for part, matrix in parts]))
    ours, dense = microseconds(op, lambda: x @ weights[0])
    return {"µs": round(ours, 1), "of cuBLAS's rate": f"{dense / ours:.0%}"}


def int8(rows: int, density: float) -> Line:
    layout = Layout(scaled(4096, 64), 16, density)
    x, codes = normal(scaled(rows, 1), layout.features), (normal(*layout.weight_shape) * 30).char()
    dense = layout.unpack(codes.to(x.dtype))
    # As Packing::kTiles has them: by panel, and each [4, output, 4] with 128 added.
    order = torch.as_tensor(layout.mask.nonzero()[1].argsort(kind="stable"), device=DEVICE)
    tiles = (codes[order].view(-1, 4, 4, 16).permute(0, 2, 3, 1) ^ -128).reshape(-1, 16, 16)
    scales = torch.ones(layout.features, device=DEVICE)
    attributes = {"layout": layout.encoded, "result": "bfloat16"}
    op = Op("PackedMatmul", attributes, x=x, tiles=tiles.contiguous(), scales=scales)
    check(op.out["y"], x @ dense, 0.025)
    ours, theirs = microseconds(op, lambda: x @ dense)
    return {"µs": round(ours, 1), "over dense bfloat16": f"{theirs / ours:.2f}"}


def tensor_mask(length: int, window: int) -> Line:
    length, window = scaled(length, 128), scaled(window, 16)
    inputs = {name: normal(1, length, scaled(16, 1), 64) for name in ("query", "key", "value")}
    keep = torch.ones(1, 1, length, length, dtype=torch.bool, device=DEVICE).tril().triu(1 - window)
    words = [int.from_bytes(b"BSMK", "little"), 2, 0, 1, 0, 0, 1, 11, 1, 0, 0]
    mask = torch.tensor(words, dtype=torch.int32).numpy().tobytes()
    masked, full = (
        Op("Attention", {"mask": mask}, **inputs, keep=keep[None]),
        Op("Attention", {}, **inputs),
    )
    heads = (tensor.transpose(1, 2) for tensor in inputs.values())
    expected = torch.nn.functional.scaled_dot_product_attention(*heads, keep)
    check(masked.out["output"], expected.transpose(1, 2))
    ours, unmasked = microseconds(masked, full)
    return {"µs": round(ours, 1), "over no mask": f"{unmasked / ours:.2f}"}


CASES = [
    partial(grouped, 64, 32768, 2048, 1024),
    partial(grouped, 8, 8192, 4096, 4096),
    *(partial(int8, rows, density) for rows in (1, 4096) for density in (1.0, 0.1)),
    partial(tensor_mask, 8192, 1024),
]
