"""In a mixture of experts that computes every expert for every token, each gets only its own rows.

Pattern: `sum(results * shares, axis=0)`, where the results are `[experts, tokens, features]`.

Check: the shares come from one-hot rows, which proves that at most `top` of them are not zero for
each token. The experts are made only of products and of ops that treat each row by itself, and
nothing else reads their values.

Build: a `Route` makes `top` rows for each token and sorts them by expert. The experts' ops run on
those rows, with grouped products. Then each token sums its own rows, times their shares.
"""

from __future__ import annotations

from typing import NamedTuple

import tensorflow as tf

from tf_blocksparse.graph._context import Context
from tf_blocksparse.graph.ir import build, sizes, stock_ops
from tf_blocksparse.graph.ir.constants import Constant
from tf_blocksparse.graph.ir.graph import FLOATS, Graph, Node, Value
from tf_blocksparse.graph.ir.operations import Linear, Route
from tf_blocksparse.graph.ir.sizes import Size
from tf_blocksparse.graph.ir.stock_ops import Contraction
from tf_blocksparse.graph.rules.rule import NoMatch, Rule


class _Found(NamedTuple):
    total: Node
    results: Value
    shares: Value
    top: int
    nodes: dict[Node, Constant | None]  # the experts' nodes in order, with each product's weights


def _most_chosen(shares: Value, axis: int) -> int | None:
    """The most entries along `axis` that can differ from zero, if one-hot rows prove a limit."""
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
            axis_before = axis + 1 if axis >= summed else axis
            of_each_term = _most_chosen(inputs[0], axis_before)
            return count * of_each_term if count and of_each_term else None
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
    """Adds to `nodes` those that compute `value`, which is `[experts, tokens, features]`.

    Raises `NoMatch` unless each of them treats each row by itself.
    """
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
    """The weights of one of the experts' products, as `[experts, inputs, outputs]`."""
    expert, token, output = list(letters.result)
    summed = letters.left[-1:]
    wanted, weights = expert + summed + output, node.inputs[1].constant
    has_rows = letters.left in (token + summed, expert + token + summed)
    fits = has_rows and summed not in letters.result
    if not (weights and fits and sorted(letters.right) == sorted(wanted)):
        raise NoMatch("its experts are not made of products and elementwise ops")
    weights = weights.transposed([letters.right.index(a) for a in wanted])
    if weights.shape[0] != count or not weights.size:
        raise NoMatch("its experts share a matrix")
    return weights


class _Routing(NamedTuple):
    """The outputs of a `Route`."""

    row_tokens: Value
    row_experts: Value
    group_sizes: Value
    token_rows: Value
    token_shares: Value


def _build(found: _Found, context: Context) -> None:
    total, results, shares, top, nodes = found
    graph, count, tokens = total.graph, shares.axes[0], total.inputs[0].axes[1]
    routing = _route(graph, shares, tokens, top)
    routed = _experts_on_rows(graph, nodes, routing)
    y = build.reshape(graph, routed[results], (sizes.product([tokens, top]), results.axes[2]))
    y = build.gather(graph, y, routing.token_rows, 0)
    token_shares = build.reshape(graph, routing.token_shares, (tokens, top, 1))
    y = build.elementwise(graph, "Mul", y, token_shares)
    result = total.outputs[0]
    result.replace(build.stock(graph, "Sum", [y, build.constant(1)], result.shape))
    context.notes.gained(f"{count} experts: grouped, with each token's top {top}")


def _route(graph: Graph, shares: Value, tokens: Size, top: int) -> _Routing:
    count, rows = shares.axes[0], sizes.product([tokens, top])
    by_token = build.transpose(graph, build.reshape(graph, shares, shares.axes[:2]), [1, 0])
    route = build.typed(graph, Route(top), [build.broadcast_to(graph, by_token, (tokens, count))])
    return _Routing(
        row_tokens=route.add_output(tf.int32, [rows]),
        row_experts=route.add_output(tf.int32, [rows]),
        group_sizes=route.add_output(tf.int64, [count]),
        token_rows=route.add_output(tf.int32, [tokens, top]),
        token_shares=route.add_output(shares.dtype, [tokens, top]),
    )


def _experts_on_rows(
    graph: Graph, nodes: dict[Node, Constant | None], routing: _Routing
) -> dict[Value, Value]:
    """Copies the experts' nodes onto the routed rows, and returns each old value's copy.

    A copy is `[1, rows, features]`, so that the experts' own ops still fit it.
    """
    tokens, rows = routing.token_rows.axes[0], routing.row_tokens.axes[0]
    routed: dict[Value, Value] = {}

    def on_rows(x: Value) -> Value:
        if x not in routed and not x.constant:  # the tokens, which all experts get
            spread = build.broadcast_to(graph, x, (tokens, x.axes[1]))
            routed[x] = build.gather(graph, spread, routing.row_tokens, 0)
        elif x not in routed and x.rank == 3 and x.axes[0] != 1:  # such as each expert's bias
            by_expert = build.reshape(graph, x, (x.axes[0], x.axes[2]))
            taken = build.gather(graph, by_expert, routing.row_experts, 0)
            routed[x] = build.reshape(graph, taken, (1, *taken.axes))
        return routed.get(x, x)

    for node, weights in nodes.items():
        if weights:
            x = build.reshape(graph, on_rows(node.inputs[0]), (rows, weights.shape[1]))
            product = build.typed(graph, Linear(weights), [x, routing.group_sizes], weights.name)
            y = product.add_output(x.dtype, (rows, weights.shape[2]))
            routed[node.outputs[0]] = build.reshape(graph, y, (1, *y.axes))
        else:
            shapes = [(1, rows, y.axes[2]) for y in node.outputs]
            copy = node.copy([*map(on_rows, node.inputs)], shapes, graph=graph)
            routed.update(zip(node.outputs, copy.outputs, strict=True))
    return routed


RULE = Rule(["Sum"], _match, _build)
