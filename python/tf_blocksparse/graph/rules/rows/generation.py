"""Proves that a decoding loop reads only the start of the cache that it is given.

Each step writes the next position of the cache, and attends to the positions up to that one. So
what the cache held from the first step's position on is overwritten before anything reads it.
"""

from __future__ import annotations

import contextlib

from tf_blocksparse.graph.ir.graph import Node, Value
from tf_blocksparse.graph.ir.operations import Attention
from tf_blocksparse.graph.ir.tokens import Tokens, tokens_in_inputs
from tf_blocksparse.graph.rules.masks.affine import Affine, of_element, of_scalar
from tf_blocksparse.graph.rules.rows.keys import Masking
from tf_blocksparse.graph.rules.rule import NoMatch


def filled_lengths(loop: Node) -> dict[int, Affine]:
    """How many of each cache's first rows the loop reads, by the cache's index in the state."""
    found = {index: _filled_length(loop, index) for index in range(len(loop.inputs))}
    return {index: length for index, length in found.items() if length}


def _filled_length(loop: Node, index: int) -> Affine | None:
    """The first step's position, if the state at `index` is such a cache."""
    test, step = loop.bodies
    cache, updated = step.arguments[index], step.results.inputs[index]
    update = cache.sole_reader
    if not update or update.op != "XlaDynamicUpdateSlice" or update.outputs[0] is not updated:
        return None
    if test.arguments[index].data_readers or loop.outputs[index].data_readers:
        return None
    if min(cache.rank, loop.inputs[index].rank) < 3 or step.results.inputs.count(updated) > 1:
        return None
    is_one_position = update.inputs[1].shape == (cache.axes[0], 1, *cache.axes[2:])
    position = of_element(update.inputs[2], 1)
    if not is_one_position or position is None or update.inputs[0] is not cache:
        return None
    readers = [node for node in updated.data_readers if node is not step.results]
    if not all(_reads_up_to(position, node, updated) for node in readers):
        return None
    return _in_first_step(loop, position)


def _reads_up_to(position: Affine, node: Node, cache: Value) -> bool:
    """Whether the node reads the cache only up to `position`, as a causal attention does."""
    attention = node.operation
    if not isinstance(attention, Attention):  # It may repeat the heads, or rotate the keys.
        if not node.outputs or any(y.rank < 2 for y in node.outputs):
            return False
        found = tokens_in_inputs(node, Tokens.of(node.outputs[0]))
        pairs = zip(node.inputs, found or (), strict=False)
        own = [tokens for x, tokens in pairs if x is cache]
        if not found or not all(tokens and tokens.axes == (0, 1) for tokens in own):
            return False
        return all(_reads_up_to(position, each, y) for y in node.outputs for each in y.data_readers)
    operands = attention.operands(node.inputs)
    is_keys = node.inputs.count(cache) == operands[1:3].count(cache)
    if not (is_keys and operands.offset and operands.query.axes[1] == 1):
        return False
    with contextlib.suppress(NoMatch):
        masking = Masking.of(node)
        sees_itself = masking.zeroes_blind_queries or not masking.flat_terms()
        return sees_itself and masking.is_causal and of_scalar(operands.offset) == position
    return False


def _in_first_step(loop: Node, position: Affine) -> Affine | None:
    """The position in the loop's first step, if each step adds one to it."""
    step = loop.bodies[1]
    inner = [x for x, _ in position.multiples if isinstance(x, Value) and x.graph is step]
    if len(inner) != 1 or inner[0] not in step.arguments or position.factor(inner[0]) != 1:
        return None
    (counter,) = inner
    index = step.arguments.index(counter)
    counts = of_scalar(step.results.inputs[index]) == Affine.of_atom(counter) + Affine(1)
    # The position may not depend on an unknown size, since that could be one of the step's own.
    is_outer = all(isinstance(x, Value) for x, _ in position.multiples)
    start = of_scalar(loop.inputs[index])
    return position.without(counter) + start if counts and is_outer and start else None
