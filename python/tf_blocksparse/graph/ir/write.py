"""Writes a lowered `Graph` into TensorFlow's current graph."""

from __future__ import annotations

import contextlib
import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf

from tf_blocksparse import _internals
from tf_blocksparse.graph.ir import loops, old_control_flow, sizes
from tf_blocksparse.graph.ir.constants import Constant, is_held_in_variable
from tf_blocksparse.graph.ir.graph import Graph, Node, Value, is_back_edge
from tf_blocksparse.graph.ir.operations import Indexing, Sizes

ReadConstant = Callable[[Constant], tf.Tensor]
_NO_GRADIENT = "optimize could not carry over the custom gradient of this function"
_NOT_SAVED = "optimize does not export a custom gradient that reads weights"


def write(
    graph: Graph, read: ReadConstant, outer: dict[Value, tf.Tensor], *arguments: tf.Tensor
) -> list[tf.Tensor]:
    """Writes the graph on these arguments, and returns its results, which wait for its effects.

    `read` gives the tensor of a constant, and `outer` has the tensors that the graph captures.
    """
    writer = Writer(read, outer | dict(zip(graph.arguments, arguments, strict=True)))
    writer.write_nodes(graph.nodes[:-1])
    results = [writer.tensor(value) for value in graph.results.inputs]
    if not graph.results.controls:
        return results
    with tf.control_dependencies([writer.ops[node] for node in graph.results.controls]):
        return [tf.identity(result) for result in results]


def write_function(
    graph: Graph, read: ReadConstant, outer: dict[Value, tf.Tensor], *arguments: tf.Tensor
) -> list[tf.Tensor]:
    """As `write`, for the whole body of a `tf.function`."""
    if not old_control_flow.is_in(graph):
        return write(graph, read, outer, *arguments)
    # The control edges that `tf.function` adds would break an old loop.
    inner = tf.compat.v1.wrap_function(lambda: write(graph, read, outer, *arguments), [])
    return list(inner())


class Writer:
    """Writes nodes one by one, and keeps the tensor of each value."""

    def __init__(self, read: ReadConstant, tensors: dict[Value, tf.Tensor]) -> None:
        self._read, self._tensors = read, tensors
        self.ops: dict[Node, tf.Operation] = {}  # what a control edge from each node waits for

    def tensor(self, value: Value) -> tf.Tensor:
        if value.constant and value not in self._tensors:
            self._tensors[value] = self._read(value.constant)
        return self._tensors[value]

    def write_nodes(self, nodes: Sequence[Node]) -> None:
        for node in nodes:
            self._write(node)
        for node in nodes:  # Only now can the cycle of a TensorFlow 1 loop be closed.
            for index, value in enumerate(node.inputs):
                if is_back_edge(value):
                    _internals.set_input(self.ops[node], index, self._tensors[value])

    def _write(self, node: Node) -> None:
        # The first input of an old loop's `Merge` stands in for its back edge.
        inputs = [self.tensor(node.inputs[0] if is_back_edge(x) else x) for x in node.inputs]
        with contextlib.ExitStack() as scopes:
            if node.device:
                scopes.enter_context(tf.device(node.device))
            if node.controls:
                scopes.enter_context(tf.control_dependencies([self.ops[c] for c in node.controls]))
            if node.emit:
                results = tf.nest.flatten(node.emit(self._read, *inputs))
            elif isinstance(node.operation, Indexing):
                results = tf.nest.flatten(node.operation.function(*inputs))
            elif isinstance(node.operation, Sizes):
                results = [_sizes(node.operation, node.outputs[0], inputs)]
            elif node.type == "NoGradient":
                results = [
                    tf.raw_ops.PreventGradient(input=x, message=_NO_GRADIENT) for x in inputs
                ]
            elif node.bodies:
                results = self._with_bodies(node, inputs)
            else:
                self.ops[node] = _stock_op(node, inputs)
                results = self.ops[node].outputs
        if node not in self.ops:
            self.ops[node] = results[-1].op
        # A conditional without outputs still has a result, for control edges.
        for value, result in zip(node.outputs, results, strict=False):
            if value.rank >= 0:
                result.set_shape(sizes.static(value.shape))
            self._tensors[value] = result

    def _with_bodies(self, node: Node, inputs: list[tf.Tensor]) -> list[tf.Tensor]:
        # Each body writes its constants again. XLA needs some of them to be there, and a tensor
        # from outside would pass through the loop's state, which costs three more ops a step.
        bodies = [
            functools.partial(write, body, self._read, {x: self._tensors[x] for x in body.outer})
            for body in node.bodies
        ]
        if node.type == "While":
            test, step = bodies
            results = tf.while_loop(
                lambda *state: test(*state)[0],
                step,
                inputs,
                [tf.TensorShape(sizes.static(value.shape)) for value in node.outputs],
                parallel_iterations=node.attribute("parallel_iterations") or 10,
                maximum_iterations=self._most_steps(node),
            )
        elif node.type == "CustomGradient":
            results = _with_gradient(node, bodies[0], inputs)
        elif node.type == "Compiled":
            results = tf.function(lambda: bodies[0](), autograph=False, jit_compile=True)()
        elif node.type == "Call":
            not_inlined = {"_noinline": True}
            results = tf.function(
                lambda: bodies[0](), autograph=False, experimental_attributes=not_inlined
            )()
        elif (taken := node.taken_branch()) is not None:
            # Another branch may be invalid for the frozen values, as `top_k` is for a k of -1.
            results = bodies[taken]()
        elif node.type == "If":
            results = tf.cond(inputs[0], *bodies)
        else:
            results = tf.switch_case(inputs[0], bodies)
        return list(tf.nest.flatten(results))

    def _most_steps(self, loop: Node) -> tf.Tensor | None:
        """The limit in the test of a loop with tensor lists. XLA needs it for the gradient."""
        if not any(value.dtype == tf.variant for value in loop.outputs):
            return None
        limit = next((x for x in loops.limits(loop) if x and x.dtype == tf.int32), None)
        # A negative maximum would stand for none.
        return tf.maximum(self.tensor(limit), 0) if limit else None


def _stock_op(node: Node, inputs: list[tf.Tensor]) -> tf.Operation:
    graph = tf.compat.v1.get_default_graph()
    if node.source:
        _internals.add_functions_of(node.source, graph)
    # TensorFlow takes a name that ends in a slash as it is, and makes any other unique.
    name = f"{node.name}/" if node.keeps_name else (node.name or node.type).lstrip("_")
    return _internals.create_op(graph, node.type, inputs, name, node.attributes)


def _with_gradient(node: Node, gradient: Callable[..., Any], inputs: list[tf.Tensor]) -> Any:
    """The inputs themselves, with a custom gradient for those that the node lists as `given`."""
    given = node.attribute("given")
    constants = (each for inner in node.bodies[0].walk() for each in inner.constants())
    has_weights = any(map(is_held_in_variable, constants))

    def forward(*xs: tf.Tensor) -> Any:
        def backward(*seeds: Any) -> Any:
            # Serving never reads those weights, and they can be larger than the model's own.
            if has_weights and _internals.is_saving():
                return _refused_gradients(xs, given)
            pairs = zip(seeds, xs, strict=True)
            results = gradient(*(tf.zeros_like(x) if seed is None else seed for seed, x in pairs))
            by_input = dict(zip(given, results, strict=True))
            return [by_input.get(index) for index in range(len(xs))]

        return tf.identity_n(xs), backward

    return tf.custom_gradient(forward)(*inputs)


def _refused_gradients(xs: Sequence[tf.Tensor], given: list[int]) -> list[tf.Tensor | None]:
    """Gradients that raise an error if they are ever computed."""
    with tf.control_dependencies([tf.raw_ops.Assert(condition=False, data=[_NOT_SAVED])]):
        return [tf.identity(x) if index in given else None for index, x in enumerate(xs)]


def _sizes(operation: Sizes, result: Value, inputs: list[tf.Tensor]) -> tf.Tensor:
    """Computes symbolic sizes from the shapes of the inputs, when the graph runs."""
    pairs = zip(operation.origins, inputs, strict=True)
    axes = {origin: tf.shape(x, result.dtype)[origin.axis] for origin, x in pairs}
    arithmetic = sizes.Arithmetic(
        axes.__getitem__,
        functools.partial(functools.reduce, operator.mul),
        functools.partial(functools.reduce, operator.add),
        functools.partial(functools.reduce, lambda a, b: tf.where(tf.equal(a, 1), b, a)),
    )
    elements = [
        tf.convert_to_tensor(arithmetic.evaluate(size), result.dtype) for size in operation.elements
    ]
    return tf.stack(elements) if result.rank else elements[0]
