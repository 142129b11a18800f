"""Tells which products skip rows, and why a model with a padding mask computes its padding."""

from __future__ import annotations

import contextlib

from tf_blocksparse.graph._context import Notes
from tf_blocksparse.graph.ir import sizes
from tf_blocksparse.graph.ir.graph import Node
from tf_blocksparse.graph.rules.rows.analysis import Analysis
from tf_blocksparse.graph.rules.rows.keys import Masking
from tf_blocksparse.graph.rules.rows.origins import Origin
from tf_blocksparse.graph.rules.rule import NoMatch

_RETURNED = (
    "the model returns its padded positions; to skip them, optimize a function that pools the "
    "result under the mask, picks tokens from it, or multiplies it by the mask"
)


def note(analysis: Analysis, notes: Notes) -> None:
    for node, plan in analysis.plans.items():
        if plan.result and node.type in ("Attention", "Linear"):
            kind = "attention" if node.type == "Attention" else "product"
            rows = "one token of each example" if plan.result.need.position else "the tokens needed"
            notes.gained(f"rows: {kind} only for {rows}")
    padded = [
        node
        for node in analysis.graph.nodes
        if node.op == "Attention"
        and not analysis.has_rows(node.inputs[1])
        and _has_padding_mask(node, analysis)
    ]
    if padded:
        reason, name = _reason(padded[-1], analysis)
        notes.left(f"rows: padding is computed, as {reason}", name)
    else:
        for node, reason in analysis.reasons.items():
            if node.op != "Attention":
                notes.left(f"rows: padding is computed, as {reason}", node.name)


def _has_padding_mask(attention: Node, analysis: Analysis) -> bool:
    """Whether a mask comes from the model's inputs, and there are layers before it."""
    origins = analysis.uses.origins
    if attention.inputs[0].axes[1] == 1 or Origin.LAYERS not in origins[attention.inputs[1]]:
        return False
    with contextlib.suppress(NoMatch):
        if not Masking.of(attention).hides_keys:
            return False
    return any(origins[x] and x.rank == 4 for x in attention.inputs[3:])


def _reason(attention: Node, analysis: Analysis) -> tuple[str, str]:
    """Why the padding is computed, and the name of the node after the attention that needs it."""
    length = attention.inputs[0].axes[1]
    reached, blocker = {attention}, attention
    for node in analysis.graph.nodes:
        read = [x for x in node.inputs if x.node in reached]
        if node is not attention and (not read or node.type == "Sizes"):
            continue
        if node in analysis.reasons:
            return analysis.reasons[node], node.name
        if node.type == "While":
            return "a loop may read every position", node.name
        if node.type == "Results":
            return _RETURNED, ""
        if any(_has_axis(size, length) for y in node.outputs for size in y.shape or ()):
            reached.add(node)
        elif node not in analysis.plans and blocker is attention:
            blocker = node
    if blocker is attention:
        return "an op before its last use mixes the positions", ""
    return f"nothing proves that {blocker.type} ignores it", blocker.name


def _has_axis(size: sizes.Size, length: sizes.Size) -> bool:
    """Whether an axis of this size runs over the positions, alone or merged with the examples."""
    if isinstance(length, int):
        is_merged = not isinstance(size, int) and sizes.divide(size, length) is not None
        return size == length or is_merged
    return bool({*sizes.origins(size)} & {*sizes.origins(length)})
