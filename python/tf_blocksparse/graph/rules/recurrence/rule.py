"""Finds the loop of an RNN, and replaces it.

Pattern: a `While` that counts through a sequence in a tensor list, carries states, and writes one
output for each step to another list. Check: it takes every step once and has no effects, and
`cell.py` can translate its step. Build: a `Linear` for the inputs of all steps, and a `Recurrence`.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
import tensorflow as tf

from tf_blocksparse.graph._context import Context
from tf_blocksparse.graph.ir import build, loops, shapes, sizes
from tf_blocksparse.graph.ir.constants import Constant
from tf_blocksparse.graph.ir.graph import Graph, Node, Value
from tf_blocksparse.graph.ir.loops import Carried
from tf_blocksparse.graph.ir.operations import Linear, Recurrence
from tf_blocksparse.graph.ir.sizes import Size
from tf_blocksparse.graph.rules import simplify
from tf_blocksparse.graph.rules.recurrence.cell import Cell
from tf_blocksparse.graph.rules.rule import NoMatch, Rule
from tf_blocksparse.reference._elementwise import Kind


class _Found(NamedTuple):
    loop: Node
    recurrence: Recurrence
    input_weight: Constant
    x: Value  # [steps, batch, features]
    mask: Value | None  # [steps, batch, 1]
    initial: list[Value]
    batch: Size  # that they all broadcast to
    states: list[Carried]  # in the order of the first of `initial`
    outputs: Carried  # the list


def _number(value: Value) -> Size | None:
    elements = shapes.elements_of(value) if value.rank == 0 else None
    return None if elements is None else elements.item()


def _sequence_of(item: Value | None, counters: list[Carried], steps: Size | None) -> Value:
    """The tensor `[steps, batch, features]` of which each step takes its own part as `item`."""
    if item and item.op == "TensorListGetItem" and item.inputs[0].op == "TensorListFromTensor":
        sequence = item.inputs[0].inputs[0]
        is_own = any(item.inputs[1] is each.old for each in counters)
        is_whole = sequence.rank == 3 and sequence.axes[0] == steps
        if is_own and is_whole and sequence.graph is not item.graph:
            return sequence
    raise NoMatch("its step multiplies or selects by something other than its input and its state")


def _keeps_all_steps(outputs: Carried, counters: list[Carried], steps: Size | None) -> bool:
    """Whether each step writes its own place in the list, and not the only one."""
    is_written = outputs.new.op == "TensorListSetItem" and outputs.new.inputs[0] is outputs.old
    is_stacked = all(node.op == "TensorListStack" for node in outputs.last.readers)
    if outputs.start.op == "TensorListReserve" and is_written and is_stacked:
        size, place = _number(outputs.start.inputs[1]), outputs.new.inputs[1]
        if size == steps and any(place is each.old for each in counters):
            return True
        if size == 1 and place.integers() == [0]:
            return False
    raise NoMatch("it does not write one output for each step")


def _match(loop: Node, context: Context) -> _Found | None:
    carried = loops.carried_by(loop)
    counters = [each for each in carried if each.is_counter]
    lists = [each for each in carried if each.old.dtype == tf.variant]
    states = [each for each in carried if each.old.dtype.is_floating and each.old.rank == 2]
    if context.target != "cpu" or len(lists) != 1 or not states:
        return None
    limits = {_number(limit) if limit else None for limit in loops.limits(loop)}
    is_plain = len(counters) + len(states) + 1 == len(carried) and len(limits) == 1
    has_effects = any(each.results.controls for each in loop.bodies)
    if not is_plain or None in limits or has_effects or any(x.last.readers for x in counters):
        raise NoMatch("it does more than step through a sequence")
    # The op multiplies its first state, which is the one that a product reads.
    states.sort(key=lambda each: not any(map(_is_product, each.old.readers)))
    return _with_cell(loop, counters, states, lists[0], limits.pop())


def _is_product(node: Node) -> bool:
    return node.type in ("Linear", "MatMul")


def _with_cell(
    loop: Node,
    counters: list[Carried],
    states: list[Carried],
    outputs: Carried,
    steps: Size | None,
) -> _Found:
    units = states[0].old.axes[1]
    if not (isinstance(units, int) and units):
        raise NoMatch("its number of units is not known")
    keeps_all_steps = _keeps_all_steps(outputs, counters, steps)
    written = [*(each.new for each in states), outputs.new.inputs[2]]
    if any(value.axes[1:] != (units,) for value in written):
        raise NoMatch("its states differ in size")
    cell = Cell(loop.bodies[1], [each.old for each in states], units)
    *results, output = map(cell.translate, written)
    fixed = cell.states[len(states) :]
    results += [cell.add(Kind.STATE, cell.states.index(each)) for each in fixed]
    x = _sequence_of(cell.of_input.x, counters, steps)
    mask = cell.mask and _sequence_of(cell.mask, counters, steps)
    state_weight = cell.of_state.weight() if cell.of_state.x is states[0].old else None
    if not (state_weight and np.isfinite(state_weight.array()).all()):
        raise NoMatch("its step does not multiply its state by finite weights")
    recurrence = Recurrence(
        state_weight,
        tuple(cell.instructions),
        (*results, output),
        Constant.of(np.reshape(cell.constants, (-1, units)), tf.float32),
        has_mask=mask is not None,
        keeps_all_steps=keeps_all_steps,
    )
    initial = [*(each.start for each in states), *fixed]
    used = [output, *(result for result, x in zip(results, states, strict=False) if x.last.readers)]
    batch = _batch_of(cell, used, x, mask, initial)
    weight = cell.of_input.weight()
    return _Found(loop, recurrence, weight, x, mask, initial, batch, states, outputs)


def _batch_of(
    cell: Cell, results: list[int], x: Value, mask: Value | None, initial: list[Value]
) -> Size:
    """The step's ops would broadcast a batch of one. The op gives all results the largest batch."""
    of_mask, of_states = mask.axes[1] if mask else 1, [each.axes[0] for each in initial]
    batch = sizes.broadcast([x.axes[1], of_mask, *of_states, *(each.axes[0] for each in cell.ones)])
    own = cell.batches(x.axes[1], of_mask, of_states)
    if any(own[result] != batch for result in results):
        raise NoMatch("its results may differ in their batch sizes")
    return batch


def _build(found: _Found, context: Context) -> None:
    graph, recurrence, weight = found.loop.graph, found.recurrence, found.input_weight
    masks = [found.mask] if found.mask else []
    steps, batch, units = found.x.axes[0], found.batch, recurrence.weight.shape[0]
    x = build.broadcast_to(graph, found.x, (steps, batch, weight.shape[0]))
    x = build.typed(graph, Linear(weight), [x], weight.name).add_output(
        x.dtype, (steps, batch, weight.shape[1])
    )
    masks = [build.broadcast_to(graph, mask, (steps, batch, 1)) for mask in masks]
    initial = [build.broadcast_to(graph, each, (batch, units)) for each in found.initial]
    node = build.typed(graph, recurrence, [x, *masks, *initial], recurrence.weight.name)
    y = node.add_output(x.dtype, (steps if recurrence.keeps_all_steps else 1, batch, units))
    for stack in list(found.outputs.last.readers):
        stack.outputs[0].replace(y)
    last = [node.add_output(x.dtype, (batch, units)) for _ in initial]
    for state, value in zip(found.states, last, strict=False):
        state.last.replace(value)


def fuse_loops(graph: Graph, context: Context) -> None:
    """A loop's result has unknown sizes until it is fused, so stacked layers take turns."""

    def unfused() -> list[Node]:
        return [node for node in graph.walk() if node.type == "While"]

    while before := unfused():
        for loop in before:
            context.reasons.pop(loop, None)
        Rule(["While"], _match, _build)(graph, context)
        graph.refresh()
        if unfused() == before:
            return
        simplify.tidy(graph, context)
        graph.refresh()
