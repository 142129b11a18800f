"""What has been done so far. It is written after every item, so a time-out loses at most one."""

from __future__ import annotations

import json
from pathlib import Path
from typing import Any


def read(path: Path) -> dict[str, Any]:
    return json.loads(path.read_text()) if path.exists() else {}


def write(path: Path, results: dict[str, Any]) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_suffix(".partial")
    partial.write_text(json.dumps(results, indent=1) + "\n")
    partial.replace(path)


def record(path: Path, name: str, outcome: Any) -> None:
    write(path, read(path) | {name: outcome})
    print(f"{name}: {json.dumps(outcome, ensure_ascii=False)}", flush=True)
