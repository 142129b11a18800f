"""A gather of rows from a large constant table becomes a `Lookup`."""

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
    takes_rows = node.op == "Gather" or (
        stock_ops.axes_of(node.inputs[2], 2) == [0] and node.attribute("batch_dims") == 0
    )
    return node if takes_rows and table.constant.size > SMALL else None


def _build(node: Node, context: Context) -> None:
    (table, ids, *_), (result,) = node.inputs, node.outputs
    assert table.constant
    lookup = build.typed(
        node.graph, Lookup(table.constant), [ids], table.constant.name or node.name
    )
    result.replace(lookup.add_output(result.dtype, result.shape))


RULE = Rule(("Gather", "GatherV2"), _match, _build)
