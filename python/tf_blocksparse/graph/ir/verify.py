"""Checks that a graph is well formed. Tests run it after every pass."""

from __future__ import annotations

from tf_blocksparse.graph.ir import sizes
from tf_blocksparse.graph.ir.graph import Graph, Node, Value, is_back_edge
from tf_blocksparse.graph.ir.operations import Attention, Linear, Norm


class MalformedGraphError(AssertionError):
    pass


def verify(graph: Graph, visible: frozenset[Value] = frozenset()) -> None:
    """Raises `MalformedGraphError` at a fault. `visible` has the enclosing graphs' values."""
    defined = {*visible, *graph.arguments}
    done: set[Node] = set()
    for node in graph.nodes:
        for value in node.inputs:
            is_captured = value.node is None and value.graph is not None and not value.graph.parent
            is_ready = value in defined or value.constant or is_captured or is_back_edge(value)
            _require(is_ready, node, "reads a value that is not made before it")
            _require(node in value.readers, node, "is not among its input's readers")
        _require(done.issuperset(node.controls), node, "waits for a node that is not before it")
        _require(node.graph is graph, node, "belongs to another graph")
        _check_shapes(node)
        for body in node.bodies:
            verify(body, frozenset(defined))
        defined.update(node.outputs)
        done.add(node)


def _require(condition: object, node: Node, fault: str) -> None:
    if not condition:
        raise MalformedGraphError(f"{node.type} '{node.name}' {fault}")


def _may_equal(first: sizes.Size, second: sizes.Size) -> bool:
    return first == second or not (isinstance(first, int) and isinstance(second, int))


def _check_shapes(node: Node) -> None:
    operation = node.operation
    if isinstance(operation, Linear):
        first, outputs = operation.expansion or operation, operation.weight.shape[-1]
        fits = _may_equal(node.inputs[0].axes[-1], first.weight.shape[-2] * first.groups)
        _require(fits, node, "has the wrong input width")
        total = sizes.total(y.axes[-1] for y in node.outputs)
        _require(total == outputs, node, "has the wrong output width")
        _require(not operation.bias or operation.bias.shape == (outputs,), node, "has a wrong bias")
    elif isinstance(operation, Norm):
        widths = {value.axes[-1] for value in node.inputs + node.outputs}
        _require(widths == {operation.gain.size}, node, "has a gain of the wrong width")
    elif isinstance(operation, Attention):
        operands = operation.operands(node.inputs)
        tensors = [*operands[:3], *(term for of_step in operands.terms for term in of_step)]
        is_whole = operands.flat() == node.inputs and all(x.rank == 4 for x in tensors)
        _require(is_whole, node, "has wrong inputs")
        query, key, value = (x.axes for x in node.inputs[:3])
        _require(query[3] == key[3] and key[2] == value[2], node, "has heads that do not fit")
    elif node.op == "Reshape" and None not in (node.inputs[0].size, node.outputs[0].size):
        _require(node.inputs[0].size == node.outputs[0].size, node, "changes the size")
