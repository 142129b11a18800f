"""Reports every sizeable product, norm and attention that no rule took, and why.

This pass changes nothing in the graph. As it visits each node, it also notes the least precise
float type, which tells a comparison how much rounding to expect.
"""

from __future__ import annotations

import tensorflow as tf

from tf_blocksparse.graph._context import Context
from tf_blocksparse.graph.ir import stock_ops, variables
from tf_blocksparse.graph.ir.graph import Graph, Node, Value
from tf_blocksparse.graph.rules import norms, products
from tf_blocksparse.graph.rules.images.convolutions import CONVOLUTIONS

_SIZEABLE = 256  # weights
_OTHER_CONVOLUTIONS = ("Conv", *stock_ops.TRANSPOSED_CONVOLUTIONS)
_FUSED_BY_GRAPPLER = {"_FusedConv2D": "convolution", "_FusedMatMul": "product"}
_FAKE_QUANTIZERS = ("FakeQuant", "QuantizeAndDequantize")
_MOVES = ("Cast", "Enter", "Identity", "RefEnter", "RefSwitch", "Reshape", "Switch", "Transpose")


def note_leftovers(graph: Graph, context: Context) -> None:
    for node in graph.walk():
        for y in node.outputs:
            if y.dtype in (tf.float16, tf.bfloat16) and context.least_precise != tf.bfloat16:
                context.least_precise = y.dtype
        if node.type.startswith(_FAKE_QUANTIZERS):
            context.least_precise = tf.bfloat16  # which has as many digits
        if not node.graph.is_gradient and (found := _leftover(node, context)):
            kind, usual_reason = found
            reason = node.obstacle or ("it has a control dependency" if node.controls else "")
            reason = reason or context.reasons.get(node) or usual_reason
            context.notes.left(f"{kind}: left, as {reason}", node.name)


def _leftover(node: Node, context: Context) -> tuple[str, str] | None:
    """If the node is worth reporting: what it is, and the reason to give if no rule gave one."""
    if node.type in (*stock_ops.CONTRACTIONS, *CONVOLUTIONS, products.SPARSE_PRODUCT):
        kind = "convolution" if node.type in CONVOLUTIONS else "product"
        sources = [_source(x) for x in node.inputs if (x.size or 0) >= _SIZEABLE]
        if any(map(_is_constant_that_waits, node.inputs)):
            return kind, "it has a control dependency"
        if any(map(_follows_from_constants, sources)):
            return kind, "its weights pass through an op that cannot be folded"
        if any(map(_is_variable, sources)):
            return kind, "its weights are a variable that the model writes or passes on"
        if kind == "convolution" and not node.inputs[1].constant:
            return kind, "its kernel is computed in each call"
    if node.type in _OTHER_CONVOLUTIONS:
        return "convolution", "it is transposed or of the general kind"
    if node.type in _FUSED_BY_GRAPPLER:
        return _FUSED_BY_GRAPPLER[node.type], "Grappler has fused it already"
    if node.type == "While" and node in context.reasons:
        return "loop over a sequence", ""
    if node.type == "Sum" and node in context.reasons:
        return "mixture of experts", ""
    if context.target == "stock":  # There norms and attention stay stock ops anyway.
        return None
    if node.type in norms.ROOTS and norms.reduction_before(node) and _divides(node.outputs[0]):
        return "norm", norms.NOT_FUSED
    if node.type == "Softmax" and _weighs_values(node.outputs[0]):
        return "attention", "its scores are not a product with scales, masks and biases"
    return None


def _is_constant_that_waits(x: Value) -> bool:
    """Whether it is a read of a frozen variable that a control edge has kept from being folded."""
    return bool(x.node and x.node.controls and x.inputs and x.inputs[0].constant)


def _follows_from_constants(value: Value, depth: int = 6) -> bool:
    """Whether it needs only constants, as a kernel does that is unpacked from four bits."""
    if value.constant or not (depth and value.inputs):
        return bool(value.constant)
    return all(_follows_from_constants(x, depth - 1) for x in value.inputs)


def _source(value: Value) -> Value:
    while value.node and value.node.type in _MOVES:
        value = value.inputs[0]
    return value


def _is_variable(value: Value) -> bool:
    return variables.is_reference(value) or bool(value.node and value.node.type == "ReadVariableOp")


def _divides(root: Value, depth: int = 2) -> bool:
    """Whether something is multiplied or divided by this root, within so many ops."""
    return any(
        node.type in ("Mul", *stock_ops.DIVISIONS)
        or (depth and node.outputs and _divides(node.outputs[0], depth - 1))
        for node in root.data_readers
    )


def _weighs_values(weights: Value, depth: int = 5) -> bool:
    """Whether a product of two tensors follows a softmax. None follows a classifier's."""
    for node in weights.data_readers:
        if node.type in stock_ops.CONTRACTIONS and not any(x.constant for x in node.inputs):
            return True
        passes_on = depth and node.outputs and not node.operation
        if passes_on and _weighs_values(node.outputs[0], depth - 1):
            return True
    return False
