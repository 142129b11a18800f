"""Hides from Grappler, TensorFlow's graph optimiser, the constants that it would misuse.

Grappler rewrites arithmetic on constants in ways that change results:

- `x / c` becomes `x * (1 / c)`, so that `floor(49 / 49)` is 0;
- `(1 - x) + epsilon` becomes `(1 + epsilon) - x`, which loses the epsilon, and so for products;
- `x ** [2, 2, 2]` becomes `square(x)`, which loses the broadcast.

The original was safe from that wherever such an operand was a variable. So it is one again here.
Other constants stay as they are, because XLA may need them for a shape.
"""

from __future__ import annotations

import dataclasses

from tf_blocksparse.graph._context import Context
from tf_blocksparse.graph.ir import stock_ops
from tf_blocksparse.graph.ir.graph import Graph, Node, Value

_SUMS = (*stock_ops.ADDITIONS, "Sub")
_DIVISIONS = (*stock_ops.DIVISIONS, "Xdivy")
_PRODUCTS = ("Mul", *_DIVISIONS)


def hide_constants(graph: Graph, context: Context) -> None:
    for node in graph.walk():
        if node.obstacle or node.graph.is_gradient:
            continue
        for index, x in enumerate(node.inputs):
            if not (x.constant and x.dtype.is_floating and _would_be_misused(node, index)):
                continue
            if any(part.variable for part in x.constant.parts()):
                key = "hidden", x.constant.key
                hidden = dataclasses.replace(x.constant, key=key, is_hidden=True)
                node.inputs[index] = Value.of(hidden)
            elif _divides_sizes(node, index):
                node.type = "DivNoNan"  # the same division, which Grappler leaves alone


def _divides_sizes(node: Node, index: int) -> bool:
    """Whether it divides one number by a constant that may come from a size, as Swin does."""
    is_divisor = index == 1 and node.type in stock_ops.DIVISIONS and node.outputs[0].size == 1
    return is_divisor and abs(node.inputs[1].scalar() or 0) >= 1


def _would_be_misused(node: Node, index: int) -> bool:
    """Whether Grappler would rewrite the node for the sake of its constant input at `index`."""
    if index == 1 and node.type in _DIVISIONS:
        return True
    if index == 1 and node.type == "Pow":
        return node.inputs[1].size != 1
    for family in _SUMS, _PRODUCTS:
        if node.type in family:
            before = node.inputs[1 - index].node
            return before is not None and before.type in family
    return False
