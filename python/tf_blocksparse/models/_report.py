"""The table that a conversion gives to `report`."""

from __future__ import annotations

from typing import Any

import numpy as np

from tf_blocksparse.layouts import BlockLayout
from tf_blocksparse.models._forms import Form, form
from tf_blocksparse.models._objects import walk
from tf_blocksparse.models._selection import output_axis

Decision = Form | str  # a layer's new form, or why it keeps the one it has


def describe(label: str, model: Any, result: Any, decisions: dict[Any, Decision]) -> str:
    converted = sum(isinstance(decision, Form) for decision in decisions.values())
    title = f"{label}: converted {converted} of {len(decisions)} layers of '{model.name}'"
    if not model.built:
        title += "; it is not built, so any layers that building makes were not seen"
    elif (before := model.count_params()) != (after := result.count_params()):
        title += f"; parameters {before:,} -> {after:,}"
    paths = walk(model)
    copies = dict(zip(paths, walk(result), strict=True))
    rows = [(paths[x], type(x).__name__, _outcome(copies[x], decisions[x])) for x in decisions]
    widths = [max((len(row[column]) for row in rows), default=0) for column in (0, 1)]
    lines = [f"  {path:{widths[0]}}  {kind:{widths[1]}}  {text}" for path, kind, text in rows]
    return "\n".join([title, *lines])


def _outcome(layer: Any, decision: Decision) -> str:
    if isinstance(decision, str):
        note = "; its zeros are masked" if form(layer).name == "masked" else ""
        return f"left: {decision}{note}"
    if (layout := decision.layout) is None:
        return f"now {decision.name}"
    text = f"now sparse: {layout.density:.1%} of {layout.shape[0]}x{layout.shape[1]}"
    inputs = _emptied(layout, 1 - output_axis(layer))
    outputs = _emptied(layout, output_axis(layer))
    return f"{text}; {inputs} inputs and {outputs} outputs emptied" if inputs or outputs else text


def _emptied(layout: BlockLayout, axis: int) -> int:
    """How many features along an axis have no block."""
    used = np.repeat(layout.mask.any(1 - axis), min(layout.block_size[axis], layout.shape[axis]))
    return int(np.count_nonzero(~used[: layout.shape[axis]]))
