"""Follows rows through a reshape that spreads the same tokens over another number of examples.

T5 and BART split an encoder's keys into heads by `[the decoder's batch, -1, heads, size]`. The two
batches are equal in practice, but nothing proves it. The tokens keep their order either way.
"""

from __future__ import annotations

import tensorflow as tf

from tf_blocksparse.graph.ir import build, sizes
from tf_blocksparse.graph.ir.graph import Graph, Node
from tf_blocksparse.graph.ir.tokens import Tokens
from tf_blocksparse.graph.rules.rows.needs import Demand, Need
from tf_blocksparse.graph.rules.rows.uses import Uses
from tf_blocksparse.graph.rules.simplify import is_own_size


def _regroups(node: Node) -> bool:
    """Whether it is a reshape that keeps the size of a row."""
    if node.op != "Reshape" or min(node.inputs[0].rank, node.outputs[0].rank) < 3:
        return False
    rows = [sizes.product(value.axes[2:]) for value in (node.inputs[0], node.outputs[0])]
    return isinstance(rows[0], int) and rows[0] == rows[1] != 0


def _infers_length(node: Node) -> bool:
    """Whether it regroups a product's rows, with -1 for a length that only its result can tell."""
    if not _regroups(node) or node.inputs[0].op != "Linear":
        return False
    shape, y = node.inputs[1].elements, node.outputs[0]
    if not shape or shape[1] != -1:
        return False
    return not is_own_size(y, y.axes[0]) and is_own_size(y, y.axes[1])


def free_lengths(graph: Graph) -> bool:
    """Makes the length of each such reshape known without computing all its rows.

    The length is taken from the same reshape of a tensor with one flag for each token. Returns
    whether the graph changed.
    """
    found = [node for node in graph.walk() if _infers_length(node)]
    for node in found:
        x, (y,) = node.inputs[0], node.outputs
        inputs = [build.of_sizes(x.axes[:2]), build.constant(False, tf.bool)]
        flags = build.stock_node(node.graph, "Fill", inputs).add_output(tf.bool, x.axes[:2])
        shape = build.of_sizes([y.axes[0], -1])
        flags = build.stock(node.graph, "Reshape", [flags, shape], [y.axes[0], None])
        y.replace(build.reshape(node.graph, x, (*flags.axes, *y.axes[2:])))
    return bool(found)


def demand_before(node: Node, result: Demand, uses: Uses) -> Demand | None:
    """The demand on the input of such a reshape: the same rows, as that input's tokens."""
    tokens, need = result
    if not _regroups(node) or tokens.axes != (0, 1) or need.positions or need.maskings:
        return None
    if need.length != tokens.length:  # Other tokens would share its rows.
        return None
    before = Tokens.of(node.inputs[0])
    shapes = [build.of_sizes([each.batch, each.length]) for each in (need, before)]
    marks = uses.computed(_regrouped, [*shapes, *need.marks], tf.bool, node.inputs[0].axes[:2])
    return Demand(before, Need(before.batch, before.length, marks=frozenset({marks})))


def _regrouped(shape: tf.Tensor, new_shape: tf.Tensor, *marks: tf.Tensor) -> tf.Tensor:
    return tf.reshape(tf.reduce_any([tf.broadcast_to(each, shape) for each in marks], 0), new_shape)
