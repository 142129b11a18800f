"""Experts that are all computed, and then weighted by a top-k routing, become `grouped_matmul`."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import tensorflow as tf

from tf_blocksparse import _internals
from tf_blocksparse.graph._ir import FLOATS, Context, Graph, Node, Value
from tf_blocksparse.graph._match import Contraction, is_pointwise
from tf_blocksparse.graph._products import activation_of
from tf_blocksparse.ops._matmul import grouped_matmul
from tf_blocksparse.ops._packed import prepack
from tf_blocksparse.ops._routing import Routing

Rows = Callable[[dict[Any, tf.Tensor], Routing], tf.Tensor]


def _chosen(shares: Value, axis: int) -> int | None:
    """At most how many entries along `axis` are not zero, if one-hot rows say so."""
    node, inputs = shares.node, shares.inputs
    if node is None or shares.rank < 1:
        return None
    if node.op == "OneHot":
        is_last = node.attribute("axis") in (-1, axis) and axis == shares.rank - 1
        return 1 if is_last and inputs[3].scalar() == 0 else None
    if node.op == "Cast":
        return _chosen(inputs[0], axis)
    if node.op == "Transpose" and (order := inputs[1].integers()):
        return _chosen(inputs[0], order[axis])
    if node.op == "Mul":
        alike = [
            x
            for x in inputs
            if x.shape
            and shares.shape
            and x.rank == shares.rank
            and x.shape[axis] == shares.shape[axis]
        ]
        return next(filter(None, (_chosen(x, axis) for x in alike)), None)
    if (
        node.op == "Sum"
        and not node.attribute("keep_dims")
        and len(axes := inputs[1].integers() or []) == 1
    ):
        summed = axes[0] % inputs[0].rank
        terms, each = (inputs[0].shape or ())[summed], _chosen(inputs[0], axis + (axis >= summed))
        return terms and each and terms * each
    if _adds_a_last_axis(node) and axis < inputs[0].rank:
        return _chosen(inputs[0], axis)
    return None


def _adds_a_last_axis(node: Node) -> bool:
    rank = node.inputs[0].rank
    if node.op == "ExpandDims":
        return node.inputs[1].integers() in ([-1], [rank])
    if node.op != "StridedSlice" or node.attribute("shrink_axis_mask"):
        return False
    masks = [node.attribute(f"{name}_mask") for name in ("new_axis", "ellipsis", "begin", "end")]
    whole = (1 << rank) - 1
    return masks in ([2, 1, 0, 0], [1 << rank, 0, whole, whole]) and set(
        node.inputs[3].integers() or [0]
    ) == {1}


class _Experts:
    """Restates `[experts, tokens, features]` values on the routed rows alone."""

    def __init__(self, context: Context) -> None:
        self._context = context
        self.tokens: dict[Value, None] = {}

    def rows(self, value: Value, activation: str | None = None) -> Rows | None:
        node = value.node
        if node is None or value.rank != 3 or value.dtype not in FLOATS:
            return None
        if axes := Contraction.of(node):
            return self._product(node, axes, activation)
        source = value
        for _ in range(12):  # back to the product whose activation this may be
            source = (
                next((x for x in source.inputs if not x.fixed), source)
                if source.node and is_pointwise(source.node)
                else source
            )
        if Contraction.of(source.node) and (found := activation_of(source)) and found[1] is value:
            return self.rows(source, found[0])
        if not is_pointwise(node) or node.source is None or node.op == "BiasAdd":
            return None
        parts = [self._operand(x) for x in node.inputs]
        if None in parts:
            return None
        op = node.source
        return lambda *given: _internals.copy_op(op, [part(*given) for part in parts if part])[0]

    def _operand(self, x: Value) -> Rows | None:
        number = x.scalar()
        return self.rows(x) if number is None else lambda *_: tf.constant(number, x.dtype)

    def _product(self, node: Node, axes: Contraction, activation: str | None) -> Rows | None:
        x, weights = node.inputs
        (expert, token, output), source = list(axes.result), weights.fixed
        inputs = axes.left[-1]
        if (
            not source
            or sorted(axes.right) != sorted(expert + inputs + output)
            or inputs in axes.result
        ):
            return None
        if axes.left == token + inputs:
            self.tokens[x] = None
            before: Rows | None = lambda tensors, _: tensors[x]  # noqa: E731
        else:
            before = self.rows(x) if axes.left == expert + token + inputs else None
        if before is None or not weights.shape or weights.shape[axes.right.index(expert)] == 1:
            return None
        order, quantize = (
            tuple(axes.right.index(a) for a in expert + inputs + output),
            self._context.quantize,
        )

        def rows(tensors: dict[Any, tf.Tensor], routing: Routing) -> tf.Tensor:
            def pack() -> Any:
                return prepack(tf.transpose(source.tensor(), order), quantize=quantize)

            self._context.store.note_packed(source)
            packed = self._context.store.once((source.key, order, quantize), pack)
            return grouped_matmul(
                before(tensors, routing), packed, routing.sizes, activation=activation
            )

        return rows


def _emit(
    rows: Rows, tokens: list[Value], count: int, shares: tf.Tensor, *xs: tf.Tensor
) -> tf.Tensor:
    shares = tf.transpose(shares[..., 0])
    experts = tf.math.top_k(tf.abs(tf.cast(shares, tf.float32)), count).indices
    routing = Routing(experts, shares.shape[1])
    tensors = {value: routing.dispatch(x) for value, x in zip(tokens, xs, strict=True)}
    return routing.combine(rows(tensors, routing), tf.gather(shares, experts, batch_dims=1))


def route_experts(graph: Graph, context: Context) -> None:
    for node in list(graph.walk()):
        if node.op != "Sum" or node.inputs[0].op != "Mul" or node.inputs[0].rank != 3:
            continue
        if node.inputs[1].integers() not in ([0], [-3]) or node.attribute("keep_dims"):
            continue
        for results, shares in node.inputs[0].inputs, node.inputs[0].inputs[::-1]:
            if shares.rank != 3 or not (shares.shape and results.shape) or shares.shape[2] != 1:
                continue
            count, total, experts = _chosen(shares, 0), shares.shape[0], _Experts(context)
            is_sparse = count and total and count < total and results.shape[:2] == shares.shape[:2]
            if (
                count
                and is_sparse
                and len(results.readers) == 1
                and (rows := experts.rows(results))
            ):
                tokens, y = list(experts.tokens), node.outputs[0]
                emit = functools.partial(_emit, rows, tokens, count)
                y.replace(node.graph.call("Experts", emit, [shares, *tokens], y.dtype, y.shape))
                context.note(f"{total} experts: grouped, with each token's top {count}")
