"""Each tile and split count beside the launcher's own choice, in µs."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from .harness import Layout, Line, Op, check, microseconds, native, normal, scaled


def _sweep(make: Callable[[], Op], name: str, values: Sequence[Any]) -> Line:
    chosen = make()
    line = {"chosen": round(microseconds(chosen, rounds=3)[0], 1)}
    for value in values:
        native.tune_cuda(**{name: value})
        op = make()
        check(*(next(iter(each.out.values())) for each in (op, chosen)))
        line[f"{name}={value}"] = round(microseconds(op, rounds=3)[0], 1)
        native.tune_cuda()
    return line


def product(op: str, block: int, rows: int, name: str) -> Line:
    layout = Layout(scaled(8192, 4 * block), block, 0.1)
    x = normal(scaled(rows, 16), layout.features)
    inputs = (
        {"x": x, "blocks": normal(*layout.weight_shape)} if op == "Matmul" else {"a": x, "b": x}
    )
    values = ("tall64", "tall32", "tall16", "short32") if name == "tile" else (1, 2, 4, 8, 16)
    return _sweep(lambda: Op(op, {"layout": layout.encoded}, **inputs), name, values)


def decoding(batch: int, keys: int) -> Line:
    heads, keys = scaled(32, 1), scaled(keys, 256)
    inputs = {name: normal(batch, keys, heads, 128) for name in ("key", "value")}
    inputs["query"] = normal(batch, 1, heads, 128)
    return _sweep(lambda: Op("Attention", {}, **inputs), "splits", (1, 2, 4, 8, 16, 32))


CASES = [
    *(partial(product, "Matmul", b, rows, "tile") for b in (128, 32) for rows in (8192, 512)),
    *(partial(product, "SampledMatmul", 64, 8192, name) for name in ("tile", "splits")),
    *(partial(decoding, batch, 16384) for batch in (1, 8)),
]
