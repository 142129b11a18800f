"""Emits a `Graph` into the function that is being traced."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import tensorflow as tf

from tf_blocksparse import _internals
from tf_blocksparse.graph._fixed import Store
from tf_blocksparse.graph._ir import Graph, Node, Value


def write(
    graph: Graph, store: Store, outer: dict[Value, tf.Tensor], *arguments: tf.Tensor
) -> list[tf.Tensor]:
    """`tf.function` orders the effects as they are emitted."""
    tensors = outer | dict(zip(graph.arguments, arguments, strict=True))

    def tensor(value: Value) -> tf.Tensor:
        if value.fixed and value not in tensors:
            tensors[value] = store.tensor(value.fixed, value.size or 0)
        return tensors[value]

    for node in graph.nodes[:-1]:
        inputs = [tensor(value) for value in node.inputs]
        # A fixed value is emitted again in a body, since XLA wants some of them as constants.
        visible = {v: x for v, x in tensors.items() if not v.fixed} if node.bodies else {}
        bodies = [functools.partial(write, body, store, visible) for body in node.bodies]
        for value, result in zip(node.outputs, _emit(node, inputs, bodies), strict=True):
            result.set_shape(value.shape)
            tensors[value] = result
    return [tensor(value) for value in graph.results.inputs]


def _emit(node: Node, inputs: list[tf.Tensor], bodies: Sequence[Any]) -> list[tf.Tensor]:
    if node.emit:
        return list(tf.nest.flatten(node.emit(*inputs)))
    if node.source:
        return _internals.copy_op(node.source, inputs)
    if node.op == "While":
        shapes = [tf.TensorShape(value.shape) for value in node.outputs]
        test, step = bodies
        results = tf.while_loop(lambda *state: test(*state)[0], step, inputs, shapes)
    elif node.op == "If":
        results = tf.cond(inputs[0], *bodies)
    else:
        results = tf.switch_case(inputs[0], list(bodies))
    return list(tf.nest.flatten(results))
