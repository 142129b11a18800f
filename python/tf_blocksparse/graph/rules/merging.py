"""Products of one input become one product, which reads and quantises that input once."""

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
from tf_blocksparse.graph.rules.products import add_linear
from tf_blocksparse.layouts._tiling import TILE


def merge_products(graph: Graph, context: Context) -> None:
    alike: dict[Any, dict[Node, Linear]] = collections.defaultdict(dict)
    for node in graph.walk():
        linear = node.operation
        if not isinstance(linear, Linear) or linear.kind != "product":
            continue
        # Whole tiles keep each part's zero blocks aligned.
        if linear.weight.shape[1] % TILE == 0 and linear.precision != "either":
            key = node.graph, node.inputs[0], linear.activation, linear.precision
            alike[key][node] = linear
    for parts in alike.values():
        if len(parts) > 1:
            _merge(list(parts), list(parts.values()))
            context.notes.gained(f"{len(parts)} products of one input: merged")


def _merge(nodes: list[Node], parts: list[Linear]) -> None:
    graph, widths = nodes[0].graph, [part.weight.shape[1] for part in parts]
    merged = dataclasses.replace(parts[0], weight=side_by_side([part.weight for part in parts]))
    if any(part.bias for part in parts):
        pairs = zip(parts, widths, strict=True)
        biases = [part.bias or Constant.of(np.zeros(width, np.float32)) for part, width in pairs]
        merged = dataclasses.replace(merged, bias=side_by_side(biases))
    y = add_linear(graph, merged, nodes[0].inputs[0], nodes[0].name)
    inputs = [y, build.constant(widths), build.constant(y.rank - 1)]
    split = build.stock_node(graph, "SplitV", inputs, num_split=len(nodes))
    for node in nodes:
        node.outputs[0].replace(split.add_output(y.dtype, node.outputs[0].shape))
