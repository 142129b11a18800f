"""Times each op beside its baselines, and prints Markdown tables."""

from __future__ import annotations

import argparse
import sys

from benchmarks import fused_norms, machine, matmul, norms, overheads

# A family is a module with a TITLE and a rows() that yields harness.Row.
FAMILIES = (matmul, norms, fused_norms, overheads)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument(
        "words",
        nargs="*",
        help="run only the rows whose name has all these words, such as: rms 4096x768 forward",
    )
    parser.add_argument("--list", action="store_true", help="print the rows' names and stop")
    parser.add_argument("--rounds", type=int, default=9, help="timed rounds a row (default: 9)")
    options = parser.parse_args()
    if options.rounds < 1:
        parser.error(f"--rounds must be positive, got {options.rounds}")
    wanted = set(" ".join(options.words).split())
    tables = {
        family.TITLE: rows
        for family in FAMILIES
        if (rows := [row for row in family.rows() if wanted <= set(row.name.split())])
    }
    if not tables:
        sys.exit(f"no row has the words {' '.join(options.words)}; --list names the rows")
    if options.list:
        print("\n".join(row.name for rows in tables.values() for row in rows))
        return
    print(machine.describe())
    for title, rows in tables.items():
        print(f"\n### {title}\n")
        for index, row in enumerate(rows):
            lines = row.measure(options.rounds)
            if index == 0:
                print("| Work |", " | ".join(lines[0]), "|")
                print("|---" * (1 + len(lines[0])) + "|")
            for name, line in zip([row.name, *[""] * len(lines)], lines, strict=False):
                print(f"| {name} |", " | ".join(line.values()), "|", flush=True)


if __name__ == "__main__":
    main()
