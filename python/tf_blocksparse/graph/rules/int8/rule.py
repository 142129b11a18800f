"""Sets the precision of each product, convolution and embedding."""

from __future__ import annotations

import collections
import dataclasses

from tf_blocksparse.graph._context import Context
from tf_blocksparse.graph.ir.constants import Constant
from tf_blocksparse.graph.ir.graph import Graph, Node, Value
from tf_blocksparse.graph.ir.operations import Linear, Lookup, Recurrence
from tf_blocksparse.graph.rules.int8.equalising import equalise
from tf_blocksparse.graph.rules.int8.inputs import Inputs
from tf_blocksparse.graph.rules.int8.readers import Readers
from tf_blocksparse.graph.rules.int8.tables import why_table_stays
from tf_blocksparse.layouts._tiling import TILE
from tf_blocksparse.reference._elementwise import Kind

_FEWEST_INPUTS = 32  # under that, a product's time goes on quantising
# A convolution gains only with this many weights for each of its input and output channels. It was
# measured on AVX2, where int8 gains least.
_FEWEST_WEIGHTS_A_CHANNEL = 50
_FEWEST_RECURRENT_WEIGHTS = 1 << 15
_TOO_SMALL = "it is too small to gain"


def choose_precisions(graph: Graph, context: Context) -> None:
    if context.int8 is None:
        return
    nodes = list(graph.walk())
    products = {
        node: node.operation
        for node in nodes
        if isinstance(node.operation, Linear) and _has_int8_form(node.operation, context.target)
    }
    distinct_sizes = {each.weight.key: each.weight.size for each in products.values()}
    inputs = Inputs(graph, nodes, sum(distinct_sizes.values()), context)
    readers = Readers(nodes, inputs.raw)
    products_of: dict[tuple[Graph, Value], list[Node]] = collections.defaultdict(list)
    for node in nodes:
        if isinstance(node.operation, Lookup):
            table = node.operation.table
            reason = why_table_stays(table, context) or readers.why_lookup_needs_float(node)
            _choose(node, table, "embedding", reason, context)
        elif isinstance(node.operation, Recurrence):
            reason = _why_recurrence_stays(node.operation)
            _choose(node, node.operation.weight, "recurrent layer", reason, context)
        elif linear := products.get(node):
            reason = (
                _why_no_gain(linear)
                or readers.why_product_needs_float(node, linear)
                or inputs.why_product_needs_float(node, linear)
            )
            kind = "convolution" if linear.window else "product"
            is_int8 = _choose(node, linear.weight, kind, reason, context)
            if is_int8 and linear.kind == "product":
                products_of[node.graph, node.inputs[0]].append(node)
    for (own, x), group in products_of.items():
        equalise(own, x, group, context)


def _has_int8_form(linear: Linear, target: str) -> bool:
    return not linear.is_depthwise and not (linear.window and target == "gpu")


def _choose(node: Node, weight: Constant, kind: str, reason: str | None, context: Context) -> bool:
    """Sets the node's precision: float if there is a `reason`. Returns whether it may be int8."""
    assert context.int8 and isinstance(node.operation, Linear | Lookup | Recurrence)
    precision = "float" if reason else context.int8.precision(weight, node.name)
    node.operation = dataclasses.replace(node.operation, precision=precision)
    if precision == "float":
        reason = reason or "the tolerance demands it"
        context.notes.left(f"{kind}: stays float, as {reason}", node.name)
    return precision != "float"


def _why_recurrence_stays(layer: Recurrence) -> str | None:
    if layer.weight.size < _FEWEST_RECURRENT_WEIGHTS:
        return _TOO_SMALL
    has_tanh = any(instruction.kind == Kind.TANH for instruction in layer.cell)
    return None if has_tanh else "no tanh keeps the units of its state to one scale"


def _why_no_gain(linear: Linear) -> str | None:
    *_, inputs, outputs = linear.weight.shape
    has_few_inputs = _is_thin(linear) if linear.window else inputs < _FEWEST_INPUTS
    return _TOO_SMALL if outputs < TILE or has_few_inputs else None


def _is_thin(convolution: Linear) -> bool:
    """Whether quantising each position and scaling its results would take more than int8 saves."""
    *_, inputs, outputs = convolution.weight.shape
    moved = inputs * convolution.groups + outputs
    return convolution.weight.size < _FEWEST_WEIGHTS_A_CHANNEL * moved
