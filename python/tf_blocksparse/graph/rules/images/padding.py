"""A convolution or a pooling takes in the zeros that pad its input.

Pattern: one or more `Pad`s before it. Check: they add zeros, on the spatial axes only, and the
window's own padding is the same for every size of image. Build: the same operation on the unpadded
image, with the sum of the pads.
"""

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
    """The padding of the node's window as numbers, if that does not depend on the image.

    A convolution's "same" padding does not, if the stride or the window's extent is 1.
    """
    window = windows.window_of(node)
    if window is None:
        return None
    if window.pads is not None:
        return window.pads
    if isinstance(node.operation, Pool) or (max(window.strides) > 1 and max(window.extents) > 1):
        return None
    return tuple(((extent - 1) // 2, extent // 2) for extent in window.extents)


def _zero_padding(x: Value) -> list[list[int]] | None:
    """The pads of each spatial axis, if `x` is an image padded with zeros only on those."""
    is_zeros = x.op == "Pad" or (x.op == "PadV2" and x.inputs[2].scalar() == 0)
    flat = x.inputs[1].integers() if is_zeros and x.inputs[0].rank == x.rank else None
    if not flat or min(flat) < 0 or any(flat[:2] + flat[-2:]):
        return None
    return [flat[i : i + 2] for i in range(2, len(flat) - 2, 2)]


def _match(node: Node, context: Context) -> _Found | None:
    window, pads, x = windows.window_of(node), explicit_pads(node), node.inputs[0]
    if window is None or pads is None or not _zero_padding(x):
        return None
    while more := _zero_padding(x):
        pads = tuple((a + c, b + d) for (a, b), (c, d) in zip(pads, more, strict=True))
        x = x.inputs[0]
    return _Found(node, x, dataclasses.replace(window, pads=pads), node.outputs[0])


RULE = Rule(["Linear", "Pool"], _match, _build)
