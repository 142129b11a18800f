"""How far `prune` has come: a bar on a terminal, and elsewhere a line now and then."""

from __future__ import annotations

import sys
import time
from collections.abc import Callable
from typing import Any

_PAUSE = 10.0  # seconds between lines
_BAR = 30  # characters
_CLEAR_LINE = "\r\x1b[K"


class Progress:
    def __init__(self, report: Callable[[str], Any] | None) -> None:
        self._report, self._start = report, time.monotonic()
        self._last, self._done = self._start, 0.0
        self._has_bar = report is print and sys.stdout.isatty()

    def __enter__(self) -> Progress:
        return self

    def __exit__(self, *_: object) -> None:
        if self._has_bar:
            print(_CLEAR_LINE, end="", flush=True)

    def phase(self, name: str, share: float) -> Callable[[float], None]:
        """Starts a phase that takes this share of the whole time.

        Returns a function to call with the fraction of the phase that is done.
        """
        before, self._done = self._done, self._done + share

        def tell(fraction: float) -> None:
            now, done = time.monotonic(), before + share * fraction
            left = round((now - self._start) * (1 - done) / done)
            text = f"{done:4.0%}, {name}; about {left // 60}:{left % 60:02} left"
            if self._has_bar:
                bar = "#" * round(_BAR * done)
                print(f"{_CLEAR_LINE}prune: [{bar:{_BAR}}] {text}", end="", flush=True)
            elif self._report and (fraction == 1 or now - self._last >= _PAUSE):
                self._last = now
                self._report(f"prune: {text}")

        return tell
