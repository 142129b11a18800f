"""From a traced function to a `Graph`, with calls inlined and all that is fixed marked so."""

from __future__ import annotations

import functools
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from tf_blocksparse import _internals
from tf_blocksparse.graph._fixed import SMALL, Fixed, Store
from tf_blocksparse.graph._ir import Graph, Node, Value

_CALLS = ("PartitionedCall", "StatefulPartitionedCall")
_PASSED_ON = ("Identity", "IdentityN", "StopGradient", "PreventGradient", "Snapshot")
_READS = ("ReadVariableOp", "ResourceGather")
_OPAQUE = (tf.resource, tf.variant, tf.string)


def read(function: Any, store: Store) -> tuple[Graph, dict[Value, tf.Tensor]]:
    """Also gives the handles of the variables and tables that stay live."""
    graph, reader = Graph(), _Reader()
    inputs, captured = function.graph.inputs, function.captured_inputs
    graph.arguments = [_value(x) for x in inputs[: len(inputs) - len(captured)]]
    outer = {_value(tensor): tensor for tensor in captured}
    graph.results = Node(
        "Results", reader.inline(function.graph, [*graph.arguments, *outer], graph), graph
    )
    graph.refresh()
    for value, tensor in outer.items():
        if value.dtype not in (tf.resource, tf.variant):
            value.fixed = store.snapshot(tensor, tensor.dtype)
        elif any(node.op not in _READS for node in value.readers):
            store.written[id(tensor)] = tensor
        elif id(tensor) not in store.written:
            _freeze(value, tensor, store)
    for node in graph.walk():
        if node.bodies or node.op == "Results":
            for each in node.bodies or [node.graph]:
                each.effects = [effect for effect in each.effects if effect.op != "Frozen"]
    _fold(graph)
    graph.refresh()
    return graph, {value: tensor for value, tensor in outer.items() if not value.fixed}


def _value(tensor: tf.Tensor) -> Value:
    return Value(tensor.dtype, None if tensor.shape.rank is None else tuple(tensor.shape))


def _freeze(handle: Value, tensor: tf.Tensor, store: Store) -> None:
    for node in list(handle.readers):
        (result,) = node.outputs
        fixed = store.snapshot(tensor, result.dtype)
        weight = Value(result.dtype, fixed.shape, fixed=fixed)
        if node.op == "ResourceGather":
            batch_dims = node.attribute("batch_dims")
            gather = functools.partial(tf.gather, batch_dims=batch_dims)
            weight = node.graph.call(
                "Gather",
                gather,
                [weight, node.inputs[1]],
                result.dtype,
                result.shape,
                batch_dims=batch_dims,
            )
        result.replace(weight)
        node.op = "Frozen"


def _attributes_key(op: tf.Operation) -> Hashable:
    attributes = op.node_def.attr
    names = sorted(name for name in attributes if not name.startswith("_"))
    return op.type, *((name, attributes[name].SerializeToString()) for name in names)


def _fold(graph: Graph) -> None:
    """Also merges the nodes that compute the same."""
    graph.refresh()
    known: dict[Hashable, Any] = {}
    for node in list(graph.walk()):
        op = node.source
        if op is None or node.bodies or op.op_def.is_stateful or _internals.functions_of(op):
            continue
        if node.op == "Shape" and node.inputs[0].size is not None:
            sizes = tf.make_ndarray(
                tf.make_tensor_proto(node.inputs[0].shape, node.outputs[0].dtype)
            )
            _fix(node.outputs[0], Fixed.of(sizes), known)
            continue
        key = _attributes_key(op)
        sizes = [value.size for value in node.outputs]
        if all(value.fixed for value in node.inputs) and _is_worth_folding(node, sizes):
            operands = [value.fixed for value in node.inputs if value.fixed]
            for index, value in enumerate(node.outputs):
                compute = functools.partial(_evaluate, op, operands, index)
                keys = (each.key for each in operands)
                fixed = Fixed((key, index, *keys), compute, operands, _view(node), node.op)
                # Computed at once, a small one has a flat key, and finds its equals.
                is_small = value.size is None or value.size <= 16
                _fix(
                    value,
                    Fixed.of(fixed.tensor()) if is_small and _is_small(fixed) else fixed,
                    known,
                )
        elif (same := known.setdefault((key, node.graph, *node.inputs), node)) is not node:
            for old, new in zip(node.outputs, same.outputs, strict=True):
                old.replace(new)


def _view(node: Node) -> Callable[[Any], Any] | None:
    if node.op == "Transpose":
        return functools.partial(np.transpose, axes=node.inputs[1].integers())
    is_reshape = node.op in ("Reshape", "ExpandDims", "Squeeze", "Cast")
    shape = node.outputs[0].shape
    return (lambda array: array.reshape(shape)) if is_reshape and node.outputs[0].size else None


def _is_small(fixed: Fixed) -> bool:
    return bool(fixed.tensor().shape.num_elements() <= 16)


def _is_worth_folding(node: Node, sizes: Sequence[int | None]) -> bool:
    if any(value.dtype in _OPAQUE for value in node.outputs) or node.op.startswith("Placeholder"):
        return False
    # A broadcast would take more memory than what it is made of.
    most = max(SMALL, sum(value.size or 0 for value in node.inputs))
    return node.op in ("Const", "Reshape", "Transpose") or all(
        size is not None and size <= most for size in sizes
    )


def _fix(value: Value, fixed: Fixed, known: dict[Hashable, Any]) -> None:
    shape = value.shape if value.size is not None else tuple(fixed.tensor().shape)
    value.replace(known.setdefault(fixed.key, Value(value.dtype, shape, fixed=fixed)))


def _evaluate(op: tf.Operation, operands: Sequence[Fixed], index: int) -> Any:
    if op.type == "Const":
        return tf.make_ndarray(op.get_attr("value"))
    return _internals.execute_like(op, [operand.tensor() for operand in operands])[index]


class _Reader:
    def inline(self, function: Any, arguments: Sequence[Value], graph: Graph) -> list[Value]:
        values = {x.ref(): value for x, value in zip(function.inputs, arguments, strict=True)}
        for op in function.get_operations():
            if op.type == "NoOp" or (op.outputs and op.outputs[0].ref() in values):
                continue
            results = self._read(op, [values[x.ref()] for x in op.inputs], graph)
            values.update((y.ref(), value) for y, value in zip(op.outputs, results, strict=True))
        return [values[y.ref()] for y in function.outputs]

    def _read(self, op: tf.Operation, inputs: list[Value], graph: Graph) -> list[Value]:
        if op.type in _PASSED_ON:
            for value, y in zip(inputs, op.outputs, strict=True):
                value.shape = _value(y).shape if value.shape is None else value.shape
            return inputs
        if op.type in _CALLS:
            return self.inline(_internals.functions_of(op)["f"][0], inputs, graph)
        kind = op.type.removeprefix("Stateless")
        if kind == "While":
            return self._loop(op, inputs, graph)
        if kind in ("If", "Case"):
            return self._branches(op, inputs, graph)
        node = Node(op.type, inputs, graph, op.name, source=op)
        if op.op_def.is_stateful:
            graph.effects.append(node)
        return [node.give(y.dtype, _value(y).shape) for y in op.outputs]

    def _body(self, function: Any, arguments: Sequence[Value]) -> Graph:
        body = Graph()
        body.results = Node("Results", self.inline(function, arguments, body), body)
        return body

    def _branches(self, op: tf.Operation, inputs: list[Value], graph: Graph) -> list[Value]:
        functions = _internals.functions_of(op)
        branches = functions.get("branches") or functions["then_branch"] + functions["else_branch"]
        bodies = [self._body(function, inputs[1:]) for function in branches]
        node = Node(op.type.removeprefix("Stateless"), inputs[:1], graph, op.name, bodies=bodies)
        graph.effects += [node] * any(body.effects for body in bodies)
        return [node.give(y.dtype, _value(y).shape) for y in op.outputs]

    def _loop(self, op: tf.Operation, inputs: list[Value], graph: Graph) -> list[Value]:
        """What the loop only passes round, such as a weight, it reads from outside."""
        (test,), (step,) = (_internals.functions_of(op)[name] for name in ("cond", "body"))
        arguments = [[_value(y) for y in op.outputs] for _ in range(2)]
        bodies = [self._body(*pair) for pair in zip((test, step), arguments, strict=True)]
        results = list(bodies[1].results.inputs)
        carried = [i for i, result in enumerate(results) if result is not arguments[1][i]]
        bodies[1].results = Node("Results", [results[i] for i in carried], bodies[1])
        for body, own in zip(bodies, arguments, strict=True):
            body.arguments = [own[i] for i in carried]
            for i in set(range(len(inputs))) - set(carried):
                own[i].replace(inputs[i])
        node = Node("While", [inputs[i] for i in carried], graph, op.name, bodies=bodies)
        graph.effects += [node] * any(body.effects for body in bodies)
        outputs = list(inputs)
        for i in carried:
            outputs[i] = node.give(arguments[1][i].dtype, arguments[1][i].shape)
        return outputs
