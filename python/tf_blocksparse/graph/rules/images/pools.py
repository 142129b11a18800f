"""On the CPU, a pooling or a mean over a whole image becomes a `Pool`.

TensorFlow's own ops for these use only one thread for an image, or are slow.
"""

from __future__ import annotations

import math

from tf_blocksparse.graph._context import Context
from tf_blocksparse.graph.ir import build, stock_ops
from tf_blocksparse.graph.ir.graph import FLOATS, Graph, Node
from tf_blocksparse.graph.ir.operations import Pool, Window
from tf_blocksparse.graph.rules.images import convolutions, windows
from tf_blocksparse.graph.rules.rule import Rule

_MOST_TAPS = 1 << 16  # Our op visits each, also where most lie outside the image.


def _match(node: Node, context: Context) -> convolutions.Found | None:
    x = node.inputs[0]
    if context.target != "cpu" or x.dtype not in FLOATS or x.constant:
        return None
    ksize = node.attribute("ksize")
    # The op's own explicit padding does not count as zeros, as ours does.
    if x.rank != len(ksize) or node.attribute("padding") == "EXPLICIT":
        return None
    taps = windows.spatial(node, ksize)
    if taps and math.prod(taps) > _MOST_TAPS:
        return None
    window = taps and windows.stock_window(node, taps, [1] * len(taps))
    return convolutions.without_unit_axis(node, window) if window else None


def _build(found: convolutions.Found, context: Context) -> None:
    convolutions.replace(found, Pool(stock_ops.POOLS[found.node.op], found.window), found.node.name)


RULE = Rule(stock_ops.POOLS, _match, _build)


def take_image_means(graph: Graph, context: Context) -> None:
    """Finds the means over all positions, as in squeeze-and-excitation or before a classifier."""
    images = windows.images_in(graph) if context.target == "cpu" else ()
    for node in [node for node in graph.walk() if node.op == "Mean"]:
        x, (result,) = node.inputs[0], node.outputs
        if x not in images or x.dtype not in FLOATS:
            continue
        if sorted(stock_ops.axes_of(node.inputs[1], x.rank) or ()) == list(range(1, x.rank - 1)):
            pool = Pool("image_mean", Window.of_one_tap([1] * (x.rank - 2)))
            y = windows.apply(node.graph, pool, [x], node.name)
            result.replace(build.reshape(node.graph, y, result.axes))
