"""What `prune` tells its user: what it removed, and what that did to the outputs."""

from __future__ import annotations

import collections
import re
from typing import Any

import numpy as np

from tf_blocksparse.graph._comparison import without_masked
from tf_blocksparse.pruning._examples import Examples
from tf_blocksparse.pruning._plan import Plan
from tf_blocksparse.pruning._subjects import Arrays

# A block of the model is a numbered part of its layers' names, such as "transformer_layer_3".
_BLOCK = re.compile(r".*?(?:block|layers?|\bh)[_./]*\d+[a-z]?(?=[_./])", re.IGNORECASE)
_MOST_NAMES = 3  # for each reason to leave a layer


def fidelity(model: Any, pruned: Any, examples: Examples, batches: list[Arrays]) -> list[str]:
    """The report's lines on how each output changed, on the held-out batches."""
    if not batches:
        return [
            "Nothing was held out to check the outputs on, as `data` has too few distinct examples."
        ]
    totals: dict[str, _Totals] = collections.defaultdict(_Totals)
    for batch in batches:
        new = examples.outputs(pruned, batch)
        for name, old in examples.outputs(model, batch).items():
            totals[name].add(old, new[name])
    title = f"On {len(examples.held_out)} held-out examples, against the original:"
    return [title, *(f"  {name}: {total}" for name, total in totals.items())]


class _ColumnSums:
    """Sums for the spread of each column. They are taken about the first row, for precision."""

    def __init__(self, first_row: Any) -> None:
        self._origin = first_row.astype(np.float64)
        self._rows = 0
        self._total: Any = 0
        self._squares: Any = 0

    def add(self, rows: Any) -> None:
        offsets = rows - self._origin
        self._rows += len(rows)
        self._total += offsets.sum(0)
        self._squares += np.square(offsets).sum(0)

    def spread(self) -> float:
        """The sum of all squared distances from the columns' means."""
        return float((self._squares - self._total**2 / self._rows).sum())


class _Totals:
    """Compares one output a batch at a time, since a language model's would not fit in memory."""

    def __init__(self) -> None:
        self._rows = self._agreeing = 0
        self._error = 0.0
        self._is_sorted = True  # as scores are after `top_k`, whose first is always the largest
        self._columns: dict[int, _ColumnSums] = {}  # by width, which may differ between batches

    def add(self, old: Any, new: Any) -> None:
        self._rows += len(old)
        if old.dtype.kind != "f":
            self._agreeing += int((old == new).sum())
            return
        self._agreeing += int((_decisions(old, old) == _decisions(new, old)).sum())
        self._is_sorted &= old.shape[1] > 2 and bool((old[:, 1:] <= old[:, :-1]).all())
        new, old = without_masked(new, old)
        self._error += float(np.square(new - old).sum(dtype=np.float64))
        if len(old):
            self._columns.setdefault(old.shape[1], _ColumnSums(old[0])).add(old)

    def __str__(self) -> str:
        agreement = f"agreement {self._agreeing / max(self._rows, 1):.1%}"
        if not self._columns:
            return agreement
        spread = sum(sums.spread() for sums in self._columns.values())
        if spread > 0:
            error = np.sqrt(self._error / spread)
        elif self._error:  # The original never varies.
            error = np.inf
        else:
            error = 0
        return f"relative error {error:.3f}" + ("" if self._is_sorted else f", top-1 {agreement}")


def _decisions(y: Any, original: Any) -> Any:
    """The class that each row of `y` chooses.

    With several columns, that is the largest. A single column is split in two, and the original's
    values show where: a probability at a half, a logit at zero, and a measurement, which has only
    one sign, at its median.
    """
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
    return lines + [f"  {line}" for line in reasons(left)]


def reasons(left: dict[str, str]) -> list[str]:
    """A line for each reason to leave a layer, with the first few names."""
    lines, by_reason = [], collections.defaultdict(list)
    for name, reason in left.items():
        by_reason[reason].append(name)
    for reason, names in by_reason.items():
        more = f" and {len(names) - _MOST_NAMES} more" if len(names) > _MOST_NAMES else ""
        lines.append(f"left, as {reason}: {', '.join(names[:_MOST_NAMES])}{more}")
    return lines


def _sizes(plans: list[Plan]) -> str:
    """For one layer its shape, and for several the number of outputs that each keeps."""
    if len(plans) == 1:
        (plan,) = plans
        shape = "x".join(map(str, plan.matrix.shape))
        inputs, outputs = (int(each.sum()) for each in plan.live)
        if plan.is_gone:
            return f"{shape}, removed"
        is_narrowed = (inputs, outputs) != plan.matrix.shape[-2:]
        return f"{shape}, narrowed to {inputs}x{outputs}" if is_narrowed else shape
    widths = [
        "removed" if plan.is_gone else f"{plan.live[1].sum()}/{plan.matrix.shape[-1]}"
        for plan in plans
    ]
    return f"{len(plans)} layers; outputs {', '.join(widths)}"
