"""A window takes in the zeros that pad its input."""

from __future__ import annotations

import dataclasses
from typing import NamedTuple

from tf_blocksparse.graph._context import Context
from tf_blocksparse.graph.ir.graph import Node, Value
from tf_blocksparse.graph.ir.operations import Linear, Pool, Window
from tf_blocksparse.graph.rules.images import windows
from tf_blocksparse.graph.rules.rule import Rule


class _Found(NamedTuple):
    node: Node  # the convolution or the pooling
    x: Value
    window: Window
    result: Value


def _build(found: _Found, context: Context) -> None:
    node, x, window, result = found
    assert isinstance(node.operation, Linear | Pool)
    operation = dataclasses.replace(node.operation, window=window)
    result.replace(windows.apply(node.graph, operation, [x], node.name))


def explicit_pads(node: Node) -> tuple[tuple[int, int], ...] | None:
    """At a stride of 1, a convolution's "same" pads alike for every size."""
    window = windows.window_of(node)
    if window is None or window.pads is not None:
        return window.pads if window else None
    if isinstance(node.operation, Pool) or (max(window.strides) > 1 and max(window.extents) > 1):
        return None
    return tuple(((extent - 1) // 2, extent // 2) for extent in window.extents)


def _zeros_round(x: Value) -> list[list[int]] | None:
    """On each spatial axis, if `x` is an image that is padded with them and nowhere else."""
    is_zeros = x.op == "Pad" or (x.op == "PadV2" and x.inputs[2].scalar() == 0)
    flat = x.inputs[1].integers() if is_zeros and x.inputs[0].rank == x.rank else None
    if not flat or min(flat) < 0 or any(flat[:2] + flat[-2:]):
        return None
    return [flat[i : i + 2] for i in range(2, len(flat) - 2, 2)]


def _match_pads(node: Node, context: Context) -> _Found | None:
    window, pads, x = windows.window_of(node), explicit_pads(node), node.inputs[0]
    if window is None or pads is None or not _zeros_round(x):
        return None
    while more := _zeros_round(x):
        pads = tuple((a + c, b + d) for (a, b), (c, d) in zip(pads, more, strict=True))
        x = x.inputs[0]
    return _Found(node, x, dataclasses.replace(window, pads=pads), node.outputs[0])


RULE = Rule(["Linear", "Pool"], _match_pads, _build)
