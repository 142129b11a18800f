"""A gather of rows from a large constant table becomes a `Lookup`.

Lowering can then keep the table as int8, or read it from the packed weights of a tied product.
"""

from __future__ import annotations

from tf_blocksparse.graph._context import Context
from tf_blocksparse.graph.ir import build, stock_ops
from tf_blocksparse.graph.ir.constants import SMALL
from tf_blocksparse.graph.ir.graph import FLOATS, Node
from tf_blocksparse.graph.ir.operations import Lookup
from tf_blocksparse.graph.rules.rule import Rule


def _match(node: Node, context: Context) -> Node | None:
    table = node.inputs[0]
    if not table.constant or table.rank != 2 or table.dtype not in FLOATS:
        return None
    if node.op == "GatherV2":
        along_rows = stock_ops.axes_of(node.inputs[2], 2) == [0]
        if not along_rows or node.attribute("batch_dims") != 0:
            return None
    return node if table.constant.size > SMALL else None


def _build(node: Node, context: Context) -> None:
    (table, ids, *_), (result,) = node.inputs, node.outputs
    assert table.constant
    lookup = build.typed(
        node.graph, Lookup(table.constant), [ids], table.constant.name or node.name
    )
    result.replace(lookup.add_output(result.dtype, result.shape))


RULE = Rule(("Gather", "GatherV2"), _match, _build)
