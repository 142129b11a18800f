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
    """A line for each float output."""
    sums: Any = 0
    for batch in batches:
        pairs = zip(examples.outputs(model, batch), examples.outputs(pruned, batch), strict=True)
        sums += np.array([_compare(old, new) for old, new in pairs], np.float64)
    return [
        f"  output {index}: relative error {np.sqrt(error / max(size, 1e-300)):.3f}, "
        f"top-1 agreement {same / max(rows, 1):.1%}"
        for index, (error, size, same, rows) in enumerate(sums)
    ]


def _compare(old: Any, new: Any) -> list[Any]:
    def decision(y: Any) -> Any:  # one column is a probability or a logit
        threshold = 0.5 if ((old >= 0) & (old <= 1)).all() else 0
        return y.argmax(1) if y.shape[1] > 1 else y[:, 0] > threshold

    agreeing = (decision(old) == decision(new)).sum()
    return [np.square(new - old).sum(), np.square(old).sum(), agreeing, len(old)]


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
