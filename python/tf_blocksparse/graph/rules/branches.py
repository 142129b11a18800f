"""Removes a residual branch that ends in a layer of zeros, as `prune` may leave one.

Pattern: a `Linear` whose only reader is a residual sum. Check: its weights are all zeros, and it
has no activation. Build: the sum gets only that layer's bias, and so nothing reads the branch any
more.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from tf_blocksparse.graph._context import Context
from tf_blocksparse.graph.ir import build, sizes
from tf_blocksparse.graph.ir.graph import Node, Value
from tf_blocksparse.graph.ir.operations import Linear, Norm
from tf_blocksparse.graph.rules.epilogues import through_reshapes
from tf_blocksparse.graph.rules.images.windows import have_one_shape
from tf_blocksparse.graph.rules.rule import Rule
from tf_blocksparse.graph.rules.units import linear_of, live_features


class _Found(NamedTuple):
    linear: Linear
    branch: Value
    total: Node  # an addition, or a norm of two inputs


def sum_after(y: Value) -> tuple[Value, Node] | None:
    """Finds the residual sum that is the only reader of `y`, if there is one.

    Returns the value that the sum reads, which is `y` after any reshapes and a broadcast, and the
    sum's node. That node is an addition, or a norm of two inputs.
    """
    branch = through_reshapes(y)
    if (reader := branch.sole_reader) and reader.op == "BroadcastTo":  # as a norm's inputs may be
        branch = reader.outputs[0]
    total = branch.sole_reader
    is_sum = total and total.op in ("Add", "AddV2", "Norm") and len(total.inputs) == 2
    return (branch, total) if total and is_sum else None


def _match(node: Node, context: Context) -> _Found | None:
    linear, found = linear_of(node), sum_after(node.outputs[0])
    if not (linear and found):
        return None
    branch, total = found
    if linear.activation or branch.rank < 1 or branch.axes[-1] != linear.weight.shape[-1]:
        return None
    if total.other_input(branch).rank < 0 or live_features(linear.weight, -2, context).any():
        return None
    return _Found(linear, branch, total)


def _build(found: _Found, context: Context) -> None:
    linear, branch, total = found
    graph, x = total.graph, total.other_input(branch)
    bias = linear.bias.array() if linear.bias else np.zeros(linear.weight.shape[-1])
    y = build.elementwise(graph, "AddV2", x, build.constant(bias, x.dtype))
    if not have_one_shape(x, branch):
        y = build.broadcast_to(graph, y, sizes.broadcast_shapes([y.axes, branch.axes]))
    if isinstance(total.operation, Norm):
        norm = build.typed(graph, total.operation, [y], total.name)
        total.outputs[0].replace(norm.add_output(y.dtype, y.shape))
    total.outputs[-1].replace(y)
    context.notes.gained("a branch whose last layer is all zeros: removed")


RULE = Rule(["Linear"], _match, _build)
