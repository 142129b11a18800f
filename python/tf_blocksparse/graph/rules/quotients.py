"""A division stays exact where its result is rounded or compared.

TensorFlow's graph optimiser turns `x / c` into `x * (1 / c)` for a constant, and `49 * (1 / 49)` is
just under one. The original may be safe from that, since freezing a variable or folding a size is
what lets the divisor become a constant. `DivNoNan` is the same division by anything but zero, and
the optimiser leaves it alone.
"""

from __future__ import annotations

import tensorflow as tf

from tf_blocksparse.graph._context import Context
from tf_blocksparse.graph.ir import build, stock_ops
from tf_blocksparse.graph.ir.graph import Node, Value
from tf_blocksparse.graph.rules.rule import Rule

_STEPS = ("Ceil", "Floor", "FloorDiv", "FloorMod", "Rint", "Round", *stock_ops.COMPARISONS)


def _reaches_a_step(value: Value, depth: int = 6) -> bool:
    """Whether the last bit of the value can decide a whole number, within so many ops."""
    for node in value.data_readers:
        if node.type in _STEPS or (node.type == "Cast" and node.outputs[0].dtype.is_integer):
            return True
        moves = stock_ops.is_reshape(node) or node.type in ("ConcatV2", "Pack", "StridedSlice")
        passes_on = depth and (moves or stock_ops.is_elementwise(node))
        if passes_on and _reaches_a_step(node.outputs[0], depth - 1):
            return True
    return False


def _is_never_zero(divisor: Value) -> bool:
    return divisor.constant is not None and bool(divisor.constant.array().all())


def _match(node: Node, context: Context) -> Node | None:
    (y,), divisor = node.outputs, node.inputs[1]
    # Arithmetic on sizes, such as Swin's, has a divisor that only the optimiser finds constant.
    is_at_risk = y.dtype.is_floating and (y.size == 1 or _is_never_zero(divisor))
    return node if is_at_risk and _reaches_a_step(y) else None


def _build(node: Node, context: Context) -> None:
    graph, (y,), divisor = node.graph, node.outputs, node.inputs[1]
    exact = build.stock(graph, "DivNoNan", node.inputs, y.shape)
    if not _is_never_zero(divisor):
        zero = build.constant(0, y.dtype)
        is_zero = build.stock_node(graph, "Equal", [divisor, zero]).add_output(
            tf.bool, divisor.shape
        )
        (plain,) = node.copy(node.inputs, [y.shape]).outputs
        choice = build.stock_node(graph, "SelectV2", [is_zero, plain, exact])
        exact = choice.add_output(y.dtype, y.shape)
    y.replace(exact)


RULE = Rule(stock_ops.DIVISIONS, _match, _build)
