"""Times and scores pretrained models after `optimize` and `prune`. It downloads them."""

from __future__ import annotations

import argparse
from pathlib import Path
from typing import Any

from benchmarks import machine
from benchmarks.pretrained import images, optimized, other_networks, pruned

PARTS: dict[str, Any] = optimized.PARTS | images.PARTS | other_networks.PARTS | pruned.PARTS


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.pretrained", description=__doc__)
    parser.add_argument("parts", nargs="*", help=f"of: {', '.join(PARTS)} (default: all)")
    parser.add_argument(
        "--sst2", type=Path, help="a folder with train.tsv and dev.tsv: a sentence, a tab, 0 or 1"
    )
    parser.add_argument("--rounds", type=int, default=9, help="timed rounds (default: 9)")
    options = parser.parse_args()
    if unknown := set(options.parts) - set(PARTS):
        parser.error(f"no part is named {unknown.pop()}")
    if options.sst2 and not all((options.sst2 / f"{x}.tsv").is_file() for x in ("train", "dev")):
        parser.error(f"{options.sst2} does not have train.tsv and dev.tsv")
    print(machine.describe())
    for name in options.parts or PARTS:
        print(f"\n### {name}\n", flush=True)
        for line in PARTS[name](options.sst2, max(1, options.rounds)):
            print(f"- {line}", flush=True)


if __name__ == "__main__":
    main()
