"""Products of one input become one product, which reads and quantises that input once.

Attention's queries, keys and values are the usual case. The products must have the same precision
and a whole number of tiles of outputs. The merged one has their weights side by side, and a result
for each.
"""

from __future__ import annotations

import collections
import dataclasses
from typing import Any

import numpy as np

from tf_blocksparse.graph._context import Context
from tf_blocksparse.graph.ir import build
from tf_blocksparse.graph.ir.constants import Constant, side_by_side
from tf_blocksparse.graph.ir.graph import Graph, Node
from tf_blocksparse.graph.ir.operations import Linear
from tf_blocksparse.layouts._tiling import TILE
from tf_blocksparse.ops._packed_matmul import MOST_PARTS


def merge_products(graph: Graph, context: Context) -> None:
    alike: dict[Any, dict[Node, Linear]] = collections.defaultdict(dict)
    for node in graph.walk():
        linear = node.operation
        if not isinstance(linear, Linear) or linear.kind != "product":
            continue
        # Whole tiles keep each part's zero blocks aligned.
        if linear.weight.shape[1] % TILE == 0 and linear.precision != "either":
            # Grappler fuses an activation into a stock product only if it takes all outputs.
            activation = None if context.target == "cpu" else linear.activation
            alike[node.graph, node.inputs[0], linear.precision, activation][node] = linear
    for products in alike.values():
        for parts in _in_groups(products):
            if len(parts) > 1:
                _merge(parts, [products[node] for node in parts])
                context.notes.gained(f"{len(parts)} products of one input: merged")


def _in_groups(products: dict[Node, Linear]) -> list[list[Node]]:
    """Splits the products into groups that one op can compute.

    A group has at most `MOST_PARTS` products and one activation. Those without any come last.
    """
    groups: list[list[Node]] = []
    for node in sorted(products, key=lambda node: products[node].activation or "", reverse=True):
        last = groups[-1] if groups else None
        fits = last and products[node].activation in (products[last[0]].activation, None)
        if not fits or len(groups[-1]) == MOST_PARTS:
            groups.append([])
        groups[-1].append(node)
    return groups


def _merge(nodes: list[Node], parts: list[Linear]) -> None:
    graph, widths = nodes[0].graph, [part.weight.shape[1] for part in parts]
    merged = dataclasses.replace(parts[0], weight=side_by_side([part.weight for part in parts]))
    if any(part.bias for part in parts):
        pairs = zip(parts, widths, strict=True)
        biases = [part.bias or Constant.of(np.zeros(width, np.float32)) for part, width in pairs]
        merged = dataclasses.replace(merged, bias=side_by_side(biases))
    plain = sum(part.activation != merged.activation for part in parts)
    merged = dataclasses.replace(merged, parts=tuple(widths), plain_parts=plain)
    product = build.typed(graph, merged, nodes[0].inputs, nodes[0].name)
    for (y,) in (node.outputs for node in nodes):
        y.replace(product.add_output(y.dtype, y.shape))
