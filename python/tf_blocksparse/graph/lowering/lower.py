"""Gives each typed operation the function that writes it for the target."""

from __future__ import annotations

import collections
import functools
import itertools
from typing import Any

import tensorflow as tf

from tf_blocksparse._library import RAW_OPS
from tf_blocksparse.graph._context import Context
from tf_blocksparse.graph.ir.graph import Graph, Node, Value
from tf_blocksparse.graph.ir.operations import (
    Attention,
    Elementwise,
    GroupNorm,
    Linear,
    Lookup,
    Norm,
    Pool,
    Recurrence,
    Route,
)
from tf_blocksparse.graph.ir.stock_ops import is_reshape, slice_index
from tf_blocksparse.graph.ir.write import ReadConstant
from tf_blocksparse.graph.lowering import (
    attention,
    convolution,
    linear,
    lookup,
    packing,
    recurrence,
)
from tf_blocksparse.graph.rules.images.windows import window_of
from tf_blocksparse.ops._elementwise import elementwise
from tf_blocksparse.ops._norms import fused_norm
from tf_blocksparse.ops._portable import is_portable
from tf_blocksparse.ops._routing import Routing
from tf_blocksparse.ops._windows import group_norm


def lower(graph: Graph, context: Context) -> None:
    nodes = list(graph.walk())
    products = {node: node.operation for node in nodes if isinstance(node.operation, Linear)}
    steps = {node.bodies[1] for node in nodes if _is_unfused_rnn(node, context)}
    packing.pack_int8_convolutions(graph, context)
    # Packing needs a few copies of a weight for a moment. The largest go first, while the others
    # take no memory yet, which keeps the peak low.
    for node in sorted(products, key=lambda node: -products[node].weight.size):
        lower_one = linear.lower_step if node.graph in steps else linear.lower_linear
        node.emit = lower_one(products[node], node.name, context)
    for node in nodes:
        operation = node.operation
        if isinstance(operation, Lookup):
            node.emit = lookup.lower_lookup(operation, list(products.values()), context)
        elif isinstance(operation, Attention):
            emit = attention.emit_plain if context.target == "stock" else attention.emit_fused
            node.emit = functools.partial(emit, operation)
        elif isinstance(operation, Norm):
            emit_norm = _emit_plain_norm if context.target == "stock" else _emit_norm
            node.emit = functools.partial(emit_norm, operation)
        elif isinstance(operation, GroupNorm):
            node.emit = functools.partial(_emit_group_norm, operation)
        elif isinstance(operation, Elementwise):
            node.emit = functools.partial(_emit_elementwise, operation)
        elif isinstance(operation, Recurrence):
            node.emit = recurrence.lower_recurrence(operation, context)
        elif isinstance(operation, Pool):
            node.emit = convolution.lower_pool(operation, context)
        elif isinstance(operation, Route):
            node.emit = functools.partial(_emit_route, operation)
        elif node.op == "XlaDynamicUpdateSlice" and context.target == "cpu" and not is_portable():
            node.emit = _emit_update_in_place
        elif node.op == "StridedSlice" and context.target == "stock" and is_reshape(node):
            node.emit = functools.partial(_emit_new_axes, slice_index(node))
    if context.target == "cpu":
        convolution.lower_concats(graph, context)
        # Each of our ops uses all the cores, so two that ran at once would fight over them.
        _order_products([node for node, each in products.items() if each.kind == "product"])
        _order_windows(graph)


def _is_unfused_rnn(node: Node, context: Context) -> bool:
    """A transformer's decoding loop may look like one, but its steps are mostly our ops."""
    if node.type != "While" or node not in context.reasons:
        return False
    types = {each.type for each in node.bodies[1].walk()}
    return "Attention" not in types and not types.isdisjoint(("Sigmoid", "Tanh"))


def _order_products(products: list[Node]) -> None:
    """Makes the products of one input that were not merged run one after another."""
    latest: dict[tuple[Graph, Value], Node] = {}
    for node in products:
        key = node.graph, node.inputs[0]
        if key in latest:
            node.controls = [*node.controls, latest[key]]
        latest[key] = node


def _order_windows(graph: Graph) -> None:
    """Makes the convolutions and poolings on a network's branches run one after another.

    A node waits only for one that is needed whenever it is, so that no result gets slower.
    """
    needed_by = _results_that_need(graph)
    windows = [node for node in graph.nodes if window_of(node)]
    for before, node in itertools.pairwise(windows):
        waits_already = any(x.node is before for x in node.inputs)
        if needed_by[node] and needed_by[node] <= needed_by[before] and not waits_already:
            node.controls = [*node.controls, before]


def _results_that_need(graph: Graph) -> dict[Node, set[int]]:
    """For each node, the indices of the graph's results that need it."""
    needed_by: dict[Node, set[int]] = collections.defaultdict(set)
    for index, value in enumerate(graph.results.inputs):
        if value.node:
            needed_by[value.node].add(index)
    for node in reversed(graph.nodes):
        if node.obstacle:  # A signature may feed it, and then needs nothing before it.
            continue
        for x in node.values_read():
            if x.node:
                needed_by[x.node] |= needed_by[node]
    return needed_by


def _emit_norm(norm: Norm, read: ReadConstant, x: tf.Tensor, residual: Any = None) -> Any:
    gain, offset = read(norm.gain), norm.offset and read(norm.offset)
    result = fused_norm(x, gain, offset, kind=norm.kind, epsilon=norm.epsilon, residual=residual)
    return result.y if residual is None else (result.y, result.total)


def _emit_plain_norm(norm: Norm, read: ReadConstant, x: tf.Tensor, residual: Any = None) -> Any:
    total = x if residual is None else x + residual
    y = tf.cast(total, tf.float32)
    if norm.kind == "layer":
        y -= tf.reduce_mean(y, -1, keepdims=True)
    y *= tf.math.rsqrt(tf.reduce_mean(tf.square(y), -1, keepdims=True) + norm.epsilon)
    y *= tf.cast(read(norm.gain), tf.float32)
    y = tf.cast(y + tf.cast(read(norm.offset), tf.float32) if norm.offset else y, x.dtype)
    return y if residual is None else (y, total)


def _emit_group_norm(norm: GroupNorm, read: ReadConstant, x: tf.Tensor) -> tf.Tensor:
    gain, offset = read(norm.gain), read(norm.offset)
    return group_norm(x, gain, offset, norm.groups, norm.epsilon, norm.activation or "none")


def _emit_elementwise(operation: Elementwise, read: ReadConstant, *inputs: tf.Tensor) -> tf.Tensor:
    return elementwise(inputs, operation.program, operation.constants and read(operation.constants))


def _emit_route(route: Route, read: ReadConstant, shares: tf.Tensor) -> Any:
    experts = tf.math.top_k(tf.abs(tf.cast(shares, tf.float32)), route.top).indices
    routing = Routing(experts, shares.shape[1])
    row_experts = tf.gather(tf.reshape(experts, [-1]), routing.order)
    chosen = tf.gather(shares, experts, batch_dims=1)
    return routing.order // route.top, row_experts, routing.sizes, routing.places, chosen


def _emit_new_axes(index: Any, read: ReadConstant, x: tf.Tensor, *bounds: tf.Tensor) -> tf.Tensor:
    """Writes a slice that only adds axes. LiteRT has none for a mask of unknown shape."""
    for axis in (axis for axis, each in enumerate(index) if each is None):
        x = tf.expand_dims(x, axis)
    return x


def _emit_update_in_place(read: ReadConstant, x: tf.Tensor, update: tf.Tensor, start: Any) -> Any:
    """Updates a cache in place. Outside XLA, the stock op is compiled alone and copies it."""
    return RAW_OPS.tf_blocksparse_update_slice(x, update, tf.cast(start, tf.int32))
