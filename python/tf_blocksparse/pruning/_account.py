"""What `prune` tells its user: what it removed, and what that did to the outputs."""

from __future__ import annotations

import collections
import re
from typing import Any

import numpy as np

from tf_blocksparse.pruning._examples import Arrays, Examples
from tf_blocksparse.pruning._plan import Plan

# A block of the model is a numbered part of its layers' names, such as "transformer_layer_3".
_BLOCK = re.compile(r".*?(?:block|layers?|\bh)[_./]*\d+[a-z]?(?=[_./])", re.IGNORECASE)
_MOST_NAMES = 3  # for each reason to leave a layer


def fidelity(model: Any, pruned: Any, examples: Examples, batches: list[Arrays]) -> list[str]:
    """A line for each output."""
    if not batches:
        return [
            "Nothing was held out to check the outputs on, as `data` has too few distinct examples."
        ]
    totals: list[_Totals] = []
    for batch in batches:
        pairs = list(
            zip(examples.outputs(model, batch), examples.outputs(pruned, batch), strict=True)
        )
        totals = totals or [_Totals() for _ in pairs]
        for total, (old, new) in zip(totals, pairs, strict=True):
            total.add(old, new)
    title = f"On {len(examples.held_out)} held-out examples, against the original:"
    return [title, *(f"  output {index}: {total}" for index, total in enumerate(totals))]


class _Totals:
    """Of one output, a batch at a time, since a language model's would not fit in memory."""

    def __init__(self) -> None:
        self._rows = self._agreeing = 0
        self._error = 0.0
        # By width: the rows, and the sums of each column's offsets from its first value.
        self._columns: dict[int, list[Any]] = {}

    def add(self, old: Any, new: Any) -> None:
        self._rows += len(old)
        if old.dtype.kind != "f":
            self._agreeing += int((old == new).sum())
            return
        self._agreeing += int((_decisions(old, old) == _decisions(new, old)).sum())
        self._error += float(np.square(new - old).sum(dtype=np.float64))
        if len(old):
            sums = self._columns.setdefault(old.shape[1], [0, old[0].astype(np.float64), 0, 0])
            offsets = old - sums[1]
            sums[0] += len(old)
            sums[2] += offsets.sum(0)
            sums[3] += np.square(offsets).sum(0)

    def __str__(self) -> str:
        agreement = f"agreement {self._agreeing / max(self._rows, 1):.1%}"
        if not self._columns:
            return agreement
        spread = sum(
            (squares - total**2 / n).sum() for n, _, total, squares in self._columns.values()
        )
        error = np.sqrt(self._error / spread) if spread > 0 else np.inf if self._error else 0
        return f"relative error {error:.3f}, top-1 {agreement}"


def _decisions(y: Any, original: Any) -> Any:
    """One column is a probability, a logit or a measure. The last is split at its median."""
    if y.shape[1] > 1:
        return y.argmax(1)
    if ((original >= 0) & (original <= 1)).all():
        return y[:, 0] > 0.5
    has_one_sign = original.min() > 0 or original.max() < 0
    return y[:, 0] > (np.median(original) if has_one_sign else 0)


def summary(title: str, plans: list[Plan], left: dict[str, str]) -> list[str]:
    """A line for each block of the model, and one for each reason to leave a layer."""
    blocks: dict[str, list[Plan]] = collections.defaultdict(list)
    for plan in plans:
        found = _BLOCK.match(plan.matrix.name)
        blocks[found[0] if found else plan.matrix.name].append(plan)
    kept = {plan: int(np.count_nonzero(plan.matrix.weights())) for plan in plans}
    total, width = sum(plan.matrix.size for plan in plans), max(map(len, blocks))
    share = sum(kept.values()) / total
    lines = [f"prune: kept {share:.1%} of {total:,} weights in {len(plans)} layers of {title}"]
    for name, own in blocks.items():
        share = sum(kept[plan] for plan in own) / sum(plan.matrix.size for plan in own)
        lines.append(f"  {name:{width}}  {share:6.1%} of {_sizes(own)}")
    by_reason = collections.defaultdict(list)
    for name, reason in left.items():
        by_reason[reason].append(name)
    for reason, names in by_reason.items():
        more = f" and {len(names) - _MOST_NAMES} more" * (len(names) > _MOST_NAMES)
        lines.append(f"  left, as {reason}: {', '.join(names[:_MOST_NAMES])}{more}")
    return lines


def _sizes(plans: list[Plan]) -> str:
    """Of one layer its shape, and of several the outputs that each keeps."""
    if len(plans) == 1:
        shape, live = plans[0].matrix.shape, tuple(int(each.sum()) for each in plans[0].live)
        narrowed = f", narrowed to {live[0]}x{live[1]}" * (live != shape[-2:])
        return "x".join(map(str, shape)) + (", removed" if plans[0].is_gone else narrowed)
    widths = [
        "removed" if plan.is_gone else f"{plan.live[1].sum()}/{plan.matrix.shape[-1]}"
        for plan in plans
    ]
    return f"{len(plans)} layers; outputs {', '.join(widths)}"
