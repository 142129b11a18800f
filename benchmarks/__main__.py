"""Times each op beside its baselines, prints Markdown tables, and writes JSON and plots."""

from __future__ import annotations

import argparse
import json
import sys
from pathlib import Path
from typing import Any

from benchmarks import (
    attention,
    compat,
    conv,
    curves,
    fused_norms,
    machine,
    matmul,
    models,
    norms,
    overheads,
    packed,
    peers,
    run_time,
    training,
)

# A family is a module with a TITLE and a rows() that yields harness.Row.
FAMILIES: tuple[Any, ...] = (
    matmul,
    packed,
    curves.DENSITY,
    conv,
    attention,
    curves.LENGTH,
    run_time,
    norms,
    curves.WIDTH,
    fused_norms,
    models,
    training,
    compat,
    overheads,
)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument(
        "words",
        nargs="*",
        help="run only the rows whose name has all these words, such as: rms 4096x768 forward",
    )
    parser.add_argument("--list", action="store_true", help="print the rows' names and stop")
    parser.add_argument("--rounds", type=int, default=9, help="timed rounds a row (default: 9)")
    parser.add_argument(
        "--output", type=Path, default=Path("build/bench"), help="default: %(default)s"
    )
    options = parser.parse_args()
    if options.rounds < 1:
        parser.error(f"--rounds must be positive, got {options.rounds}")
    wanted = set(" ".join(options.words).split())
    tables = [
        (family, rows)
        for family in FAMILIES
        if (rows := [row for row in family.rows() if wanted <= set(row.name.split())])
    ]
    if not tables:
        sys.exit(f"no row has the words {' '.join(options.words)}; --list names the rows")
    if options.list:
        print("\n".join(row.name for _, rows in tables for row in rows))
        return
    options.output.mkdir(parents=True, exist_ok=True)
    results: dict[str, Any] = {"machine": machine.describe(), "peers": peers.versions()}
    print(results["machine"], *(f"{n} {version}." for n, version in results["peers"].items()))
    for family, rows in tables:
        print(f"\n### {family.TITLE}\n")
        table = results[family.TITLE] = {}
        for index, row in enumerate(rows):
            lines = table[row.name] = row.measure(options.rounds)
            if index == 0:
                print("| Work |", " | ".join(lines[0]), "|")
                print("|---" * (1 + len(lines[0])) + "|")
            for name, line in zip([row.name, *[""] * len(lines)], lines, strict=False):
                print(f"| {name} |", " | ".join(line.values()), "|", flush=True)
        (options.output / "results.json").write_text(json.dumps(results, indent=1) + "\n")
        if isinstance(family, curves.Curves):
            family.plot(table, options.output)


if __name__ == "__main__":
    main()
