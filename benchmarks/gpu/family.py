"""Times those cases of one family that have no result yet. A fault ends only this process."""

from __future__ import annotations

import importlib
import sys
from pathlib import Path

from . import results


def main() -> None:
    family, path = sys.argv[1], Path(sys.argv[2])
    for case in importlib.import_module(f"{__package__}.{family}").CASES:
        arguments = [*map(str, case.args), *(f"{k}={v}" for k, v in case.keywords.items())]
        name = f"time {family} {case.func.__name__}({', '.join(arguments)})"
        if name not in results.read(path):
            # This stands if the process dies, so that the next one goes on with the next case.
            results.write(path, results.read(path) | {name: {"passed": False}})
            results.record(path, name, {"passed": True, **case()})


if __name__ == "__main__":
    main()
