"""Whether the features that a product reads may differ too much in scale for int8.

A value is called raw if its features come from the model's inputs through no layer, so that nothing
has set their scales. It is partly raw if it is a sum or a product of such a value and another.
"""

from __future__ import annotations

import numpy as np

from tf_blocksparse.graph._context import Context
from tf_blocksparse.graph.ir.graph import Graph, Node, Value
from tf_blocksparse.graph.ir.operations import Linear
from tf_blocksparse.graph.rules.int8.equalising import row_sizes
from tf_blocksparse.graph.rules.int8.readers import BOUNDED, standardisation_after

# Fewer raw inputs than this are likely to be a table's columns, each in units of its own.
_FEWEST_RAW_INPUTS = 128
# Leaving a product in float costs little if it has at most this share of all products' weights.
_SMALL_SHARE = 0.1
# A ratio above this, among a weight's rows or of its bias to them, shows uneven scales.
_UNEVEN = 3
_CONVOLUTIONS = ("Conv2D", "Conv3D", "DepthwiseConv2dNative")
_SETTING_SCALES = (*BOUNDED, "Cos", "Linear", "Lookup", "OneHot", "Sin")


class Inputs:
    """`total` is the number of weights in all the model's products."""

    def __init__(self, graph: Graph, nodes: list[Node], total: int, context: Context) -> None:
        self.raw = _raw_values(graph, nodes)
        self._partly_raw = _partly_raw_values(nodes, self.raw)
        self._total, self._context = total, context

    def why_product_needs_float(self, node: Node, linear: Linear) -> str | None:
        x, weight = node.inputs[0], linear.weight
        if x in self.raw:
            is_tabular = weight.shape[-2] < _FEWEST_RAW_INPUTS and weight.size < self._total
            if is_tabular or weight.size <= _SMALL_SHARE * self._total:
                return "it is a small one on the model's own inputs, whose scales are not known"
        elif x not in self._partly_raw:
            return None
        if standardisation_after(node) is not None:
            return "a batch norm after it hides the scales of the model's own inputs"
        if _expects_uneven_inputs(linear, self._context):
            return "its weights show that the model's own inputs differ in scale"
        return None


def _sets_scales(node: Node) -> bool:
    """Whether the model, and not its inputs, decides the scales of the node's features."""
    is_table = node.type == "GatherV2" and node.inputs[0].constant
    has_kernel = node.type in _CONVOLUTIONS and node.inputs[1].constant
    return bool(is_table or has_kernel) or node.type in _SETTING_SCALES


def _in_list(value: Value) -> list[Value]:
    """The tensors that are known to be in a tensor list, as an RNN's steps are."""
    node = value.node
    if node is None:
        return []
    if node.type == "While":
        index = node.outputs.index(value)
        return _in_list(node.inputs[index]) + _in_list(node.bodies[-1].results.inputs[index])
    if node.type in ("Identity", "TensorListSetItem"):
        return _in_list(node.inputs[0]) + node.inputs[2:]
    return node.inputs[:1] if node.type == "TensorListFromTensor" else []


def _float_data(node: Node) -> list[Value]:
    """Of a conditional, these are what its branches give."""
    values = node.inputs
    if node.type in ("TensorListGetItem", "TensorListStack"):
        values = _in_list(node.inputs[0])
    if node.type in ("Case", "If"):
        values = [y for body in node.bodies for y in body.results.inputs]
    return [x for x in values if x.dtype.is_floating and not x.constant]


def _raw_values(graph: Graph, nodes: list[Node]) -> set[Value]:
    found = set(graph.arguments)
    for node in nodes:
        are_raw = [x in found for x in _float_data(node)]
        # Such as a class token that is spread over the batch.
        spreads_constant = not are_raw and any(x.dtype.is_floating for x in node.inputs)
        if _sets_scales(node) or spreads_constant:
            continue
        # A node with no float input, such as a parser or a cast, brings features from outside.
        is_raw = any(are_raw) if node.type in ("ConcatV2", "Pack") else all(are_raw)
        if is_raw or node.type in ("Log", "Log1p"):
            found.update(node.outputs)
    return found


def _partly_raw_values(nodes: list[Node], raw: set[Value]) -> set[Value]:
    """It takes one mixture to be partly raw. After another, as in a residual stream, little is."""
    found: set[Value] = set()
    for node in nodes:
        if _sets_scales(node) or node.type == "Norm":
            continue
        features = [x for x in _float_data(node) if not _is_same_for_all_features(x)]
        mixes = any(x in raw for x in features)
        passes_on = bool(features) and all(x in found for x in features)
        if mixes or passes_on:
            found.update(node.outputs)
    return found


def _is_same_for_all_features(x: Value) -> bool:
    """As a padding mask is, which therefore leaves the ratios of a row's features alone."""
    return x.shape is not None and x.shape[-1:] in ((), (1,))


def _expects_uneven_inputs(linear: Linear, context: Context) -> bool:
    rows = row_sizes(linear.weight, context)
    ratios = rows[rows > 0] / np.median(rows[rows > 0]) if rows.any() else np.ones(1)
    # `reach` is how large an output gets from inputs of size one. A bias far above that is there to
    # cancel inputs that are far from zero.
    reach = np.sqrt(np.sum(rows**2))
    is_offset = linear.bias and np.sqrt(np.mean(linear.bias.array() ** 2)) > _UNEVEN * reach
    return bool(max(ratios.max(), 1 / ratios.min()) > _UNEVEN or is_offset)
