"""What `prune` tells its user: how long it will take, and what it did to the outputs."""

from __future__ import annotations

import time
from collections.abc import Callable
from typing import Any

import numpy as np

from tf_blocksparse.pruning._examples import Arrays, Examples
from tf_blocksparse.pruning._plan import Plan

_PAUSE = 10.0  # seconds between lines of progress


class Progress:
    def __init__(self, report: Callable[[str], Any]) -> None:
        self._report, self._start = report, time.monotonic()
        self._last, self._done = self._start, 0.0

    def phase(self, name: str, share: float) -> Callable[[float], None]:
        """A function that takes how much of the phase is done. `share` is of the whole time."""
        before, self._done = self._done, self._done + share

        def tell(fraction: float) -> None:
            now, done = time.monotonic(), before + share * fraction
            if fraction == 1 or now - self._last >= _PAUSE:
                self._last, left = now, round((now - self._start) * (1 - done) / done)
                self._report(f"prune: {done:4.0%}, {name}; about {left // 60}:{left % 60:02} left")

        return tell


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


def table(name: str, plans: list[Plan], left: dict[str, str]) -> list[str]:
    rows, kept, total = [], 0, sum(plan.matrix.size for plan in plans)
    for plan in plans:
        matrix, (inputs, outputs) = plan.matrix, (int(live.sum()) for live in plan.live)
        count = int(np.count_nonzero(matrix.weights()))
        text = f"{count / matrix.size:6.1%} of {'x'.join(map(str, matrix.shape))}"
        is_narrower = (inputs, outputs) != matrix.shape[-2:]
        rows.append((matrix.name, text + f", narrowed to {inputs}x{outputs}" * is_narrower))
        kept += count
    rows += [(path, f"left: {reason}") for path, reason in left.items()]
    width = max(len(path) for path, _ in rows)
    title = (
        f"prune: kept {kept / total:.1%} of {total:,} weights in {len(plans)} layers of '{name}'"
    )
    return [title, *(f"  {path:{width}}  {text}" for path, text in rows)]
