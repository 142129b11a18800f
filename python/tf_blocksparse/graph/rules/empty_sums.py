"""A product that sums over no inputs gets one input of zero, which changes no result.

With oneDNN, TensorFlow fuses such a `MatMul` with its bias, and then aborts the process.
"""

from __future__ import annotations

from tf_blocksparse.graph._context import Context
from tf_blocksparse.graph.ir import build
from tf_blocksparse.graph.ir.graph import Node
from tf_blocksparse.graph.rules.rule import Rule


def _summed_axes(node: Node) -> tuple[int, int]:
    """The axis that is summed over, in the left operand and in the right one."""
    left = 0 if node.attribute("transpose_a") else 1
    right = 1 if node.attribute("transpose_b") else 0
    return left, right


def _match(node: Node, context: Context) -> Node | None:
    if any(x.rank != 2 for x in node.inputs):
        return None
    sizes = [x.axes[axis] for x, axis in zip(node.inputs, _summed_axes(node), strict=True)]
    return node if 0 in sizes else None


def _build(node: Node, context: Context) -> None:
    for index, axis in enumerate(_summed_axes(node)):
        x = node.inputs[index]
        padding, shape = [[0, 0], [0, 0]], list(x.axes)
        padding[axis], shape[axis] = [0, 1], 1
        node.inputs[index] = build.stock(node.graph, "Pad", [x, build.constant(padding)], shape)


RULE = Rule(("MatMul",), _match, _build)
