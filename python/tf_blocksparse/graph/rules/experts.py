"""Experts that are all computed, and then weighted by a top-k routing, get only their own rows.

The pattern is `sum(results * shares, axis=0)`, with results of `[experts, tokens, features]`.
"""

from __future__ import annotations

from typing import NamedTuple

import tensorflow as tf

from tf_blocksparse.graph._context import Context
from tf_blocksparse.graph.ir import build, sizes, stock_ops
from tf_blocksparse.graph.ir.constants import Constant
from tf_blocksparse.graph.ir.graph import FLOATS, Node, Value
from tf_blocksparse.graph.ir.operations import Linear, Route
from tf_blocksparse.graph.ir.stock_ops import Contraction
from tf_blocksparse.graph.rules.rule import NoMatch, Rule


class _Found(NamedTuple):
    total: Node
    results: Value
    shares: Value
    top: int
    nodes: dict[Node, Constant | None]  # of the experts, in order, each product with its weights


def _most_chosen(shares: Value, axis: int) -> int | None:
    """At most how many entries along `axis` are not zero, if one-hot rows prove that."""
    node, inputs = shares.node, shares.inputs
    if node is None or shares.rank < 1 or any(x.rank < 0 for x in inputs):
        return None
    if node.op == "OneHot":
        is_last = node.attribute("axis") in (-1, axis) and axis == shares.rank - 1
        return 1 if is_last and inputs[3].scalar() == 0 else None
    if node.op == "Cast":
        return _most_chosen(inputs[0], axis)
    if order := build.permutation(node):
        return _most_chosen(inputs[0], order[axis])
    if node.op == "Mul":
        alike = [x for x in inputs if x.rank == shares.rank and x.axes[axis] == shares.axes[axis]]
        return next(filter(None, (_most_chosen(x, axis) for x in alike)), None)
    if node.op == "Sum" and not node.attribute("keep_dims") and inputs[0].rank == shares.rank + 1:
        summed, *_ = stock_ops.axes_of(inputs[1], inputs[0].rank) or [-1]
        if summed >= 0 and isinstance(count := inputs[0].axes[summed], int):
            return count * (_most_chosen(inputs[0], axis + (axis >= summed)) or 0) or None
    if stock_ops.is_reshape(node) and shares.shape == (*inputs[0].axes, 1):
        return _most_chosen(inputs[0], axis) if axis < inputs[0].rank else None
    return None


def _match(node: Node, context: Context) -> _Found | None:
    weighted = node.inputs[0]
    if context.target == "stock" or weighted.op != "Mul" or weighted.rank != 3:
        return None
    if stock_ops.axes_of(node.inputs[1], 3) != [0] or node.attribute("keep_dims"):
        return None
    for results, shares in weighted.inputs, weighted.inputs[::-1]:
        if results.rank != 3 or shares.rank != 3 or shares.axes[2] != 1:
            continue
        count, top = shares.axes[0], _most_chosen(shares, 0)
        if top and isinstance(count, int) and top < count and results.axes[0] == count:
            nodes: dict[Node, Constant | None] = {}
            _collect(results, count, nodes)
            readers = {x for each in nodes for y in each.outputs for x in y.data_readers}
            if readers - {*nodes, weighted.node} or weighted.sole_reader is not node:
                raise NoMatch("something else reads the results of all experts")
            return _Found(node, results, shares, top, nodes)
    return None


def _collect(value: Value, count: int, nodes: dict[Node, Constant | None]) -> None:
    """The nodes that compute a value of `[experts, tokens, features]`, each row by itself."""
    node = value.node
    if node in nodes:
        return
    if node is None or value.rank != 3 or value.axes[0] != count or value.dtype not in FLOATS:
        raise NoMatch("its experts are not made of products and elementwise ops")
    weights = None
    if letters := Contraction.of(node):
        weights = _weights(node, letters, count)
        before = [node.inputs[0]] if node.inputs[0].rank == 3 else []
    elif stock_ops.is_elementwise(node):
        before = [x for x in node.inputs if not x.constant]
        if any(x.constant and x.rank > 1 and x.axes[-2] != 1 for x in node.inputs):
            raise NoMatch("its experts have a constant for each token")
    elif _takes_features(node):
        before = [x for x in node.inputs if not x.constant]
    else:
        raise NoMatch("its experts are not made of products and elementwise ops")
    for x in before:
        _collect(x, count, nodes)
    nodes[node] = weights


def _takes_features(node: Node) -> bool:
    """Whether it only splits or slices the last axis."""
    if node.op in ("Split", "SplitV"):
        axis = node.inputs[0 if node.op == "Split" else 2]
        return stock_ops.axes_of(axis, 3) == [2] and sum(not x.constant for x in node.inputs) == 1
    index = stock_ops.slice_index(node) if node.op == "StridedSlice" else None
    is_static = all(x.constant for x in node.inputs[1:])
    return bool(index and is_static and len(index) == 3 and index[:2] == [slice(None)] * 2)


def _weights(node: Node, letters: Contraction, count: int) -> Constant:
    """As `[experts, inputs, outputs]`."""
    (expert, token, output), summed = list(letters.result), letters.left[-1:]
    wanted, weights = expert + summed + output, node.inputs[1].constant
    fits = (
        letters.left in (token + summed, expert + token + summed) and summed not in letters.result
    )
    if not (weights and fits and sorted(letters.right) == sorted(wanted)):
        raise NoMatch("its experts are not made of products and elementwise ops")
    weights = weights.transposed([letters.right.index(a) for a in wanted])
    if weights.shape[0] != count or not weights.size:
        raise NoMatch("its experts share a matrix")
    return weights


def _build(found: _Found, context: Context) -> None:
    total, results, shares, top, nodes = found
    graph, count, tokens = total.graph, shares.axes[0], total.inputs[0].axes[1]
    rows = sizes.product([tokens, top])
    by_token = build.transpose(graph, build.reshape(graph, shares, shares.axes[:2]), [1, 0])
    route = build.typed(graph, Route(top), [build.broadcast_to(graph, by_token, (tokens, count))])
    row_tokens, row_experts = (route.add_output(tf.int32, [rows]) for _ in range(2))
    group_sizes = route.add_output(tf.int64, [count])
    token_rows = route.add_output(tf.int32, [tokens, top])
    token_shares = route.add_output(shares.dtype, [tokens, top])
    # Each value becomes `[1, rows, features]`, so that the experts' own ops still fit it.
    routed: dict[Value, Value] = {}

    def on_rows(x: Value) -> Value:
        if x not in routed and not x.constant:  # the tokens, which all experts get
            spread = build.broadcast_to(graph, x, (tokens, x.axes[1]))
            routed[x] = build.gather(graph, spread, row_tokens, 0)
        elif x not in routed and x.rank == 3 and x.axes[0] != 1:  # such as each expert's bias
            taken = build.gather(graph, build.reshape(graph, x, x.axes[::2]), row_experts, 0)
            routed[x] = build.reshape(graph, taken, (1, *taken.axes))
        return routed.get(x, x)

    for node, weights in nodes.items():
        if weights:
            x = build.reshape(graph, on_rows(node.inputs[0]), (rows, weights.shape[1]))
            product = build.typed(graph, Linear(weights), [x, group_sizes], weights.name)
            y = product.add_output(x.dtype, (rows, weights.shape[2]))
            routed[node.outputs[0]] = build.reshape(graph, y, (1, *y.axes))
        else:
            shapes = [(1, rows, y.axes[2]) for y in node.outputs]
            copy = node.copy([*map(on_rows, node.inputs)], shapes, graph=graph)
            routed.update(zip(node.outputs, copy.outputs, strict=True))
    y = build.reshape(graph, routed[results], (rows, results.axes[2]))
    y = build.gather(graph, y, token_rows, 0)
    y = build.elementwise(graph, "Mul", y, build.reshape(graph, token_shares, (tokens, top, 1)))
    result = total.outputs[0]
    result.replace(build.stock(graph, "Sum", [y, build.constant(1)], result.shape))
    context.notes.gained(f"{count} experts: grouped, with each token's top {top}")


RULE = Rule(["Sum"], _match, _build)
