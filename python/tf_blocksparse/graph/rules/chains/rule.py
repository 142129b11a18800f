"""Finds the chains that are worth an op of ours.

Pattern: an elementwise op, and the elementwise ops before it that nothing else reads. They work on
images, or are a rotary embedding or the gate of a feed-forward network. Check: `program.py` can
translate them. Build: an `Elementwise` with the same arithmetic.

TensorFlow's own ops would each make a pass, and must first take their threads from ours.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable

import numpy as np

from tf_blocksparse.graph._context import Context
from tf_blocksparse.graph.ir import build, stock_ops
from tf_blocksparse.graph.ir.constants import Constant
from tf_blocksparse.graph.ir.graph import FLOATS, Graph, Node, Value
from tf_blocksparse.graph.ir.operations import Elementwise, Linear
from tf_blocksparse.graph.rules.chains.program import Program
from tf_blocksparse.graph.rules.images.windows import images_in
from tf_blocksparse.graph.rules.rule import NoMatch
from tf_blocksparse.ops._portable import is_portable
from tf_blocksparse.reference._elementwise import Kind

_FEWEST_GATED = 256  # features; a narrower product is as fast in TensorFlow's op


def fuse_chains(graph: Graph, context: Context) -> None:
    if context.target != "cpu" or is_portable():
        return
    images, nodes = images_in(graph), list(graph.walk())
    order = {node: index for index, node in enumerate(nodes)}
    fused: set[Node] = set()
    for node in reversed(nodes):
        if node in fused or node.graph.is_gradient or not _may_end_chain(node):
            continue
        program = _longest_program(node, order.__getitem__)
        if program and (kind := _kind_of(program, images)):
            fused |= program.chain
            _build(program)
            context.notes.gained(f"{kind}: fused")


def _may_end_chain(node: Node) -> bool:
    if not stock_ops.is_elementwise(node):
        return False
    y = node.outputs[0]
    return y.dtype in FLOATS and 2 <= y.rank <= 5 and isinstance(y.axes[-1], int)


def _longest_program(last: Node, order: Callable[[Node], int]) -> Program | None:
    """Takes in the ops before `last` one by one, the later ones first, while they fit."""
    program, tried = None, set()
    chain: set[Node] = set()
    node: Node | None = last
    while node:
        tried.add(node)
        # The op takes no booleans, so it makes each comparison itself.
        longer = {*chain, node, *(x.node for x in node.inputs if x.node and x.dtype.is_bool)}
        with contextlib.suppress(NoMatch):
            program, chain = Program(last.outputs[0], longer), longer
        before = {x.node for each in chain for x in each.inputs if x.node} - tried - chain
        private = [each for each in before if chain.issuperset(each.outputs[0].readers)]
        node = max(private, key=order, default=None)
    return program


def _kind_of(program: Program, images: set[Value]) -> str | None:
    """What the report calls the chain, if it is worth fusing.

    An image of one position, as in squeeze-and-excitation, is too small.
    """
    y = program.y
    if any(each.kind == Kind.SWAPPED_INPUT for each in program.instructions):
        return "rotary embedding"
    if y in images:
        return None if set(y.axes[1:-1]) == {1} else "elementwise ops on images"
    products = [x for x in program.operands if x.node and isinstance(x.node.operation, Linear)]
    is_gate = len(products) > 1 and any(node.op == "Mul" for node in program.chain)
    return "gate" if is_gate and program.channels >= _FEWEST_GATED else None


def _build(program: Program) -> None:
    y = program.y
    assert y.node
    graph = y.node.graph
    rows = [np.broadcast_to(each, program.channels) for each in program.constants]
    operation = Elementwise(tuple(program.instructions), Constant.of(rows) if rows else None)
    operands = [
        build.reshape(graph, x, (*[1] * (y.rank - x.rank), *x.axes)) for x in program.operands
    ]
    node = build.typed(graph, operation, operands, y.node.name)
    y.replace(node.add_output(y.dtype, operands[0].shape))
