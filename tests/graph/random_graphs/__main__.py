"""Tries seeds until the time is up, and prints those that fail. Exits 1 if any does."""

import argparse
import sys

from .search import search

parser = argparse.ArgumentParser("python -m graph.random_graphs", description=__doc__)
parser.add_argument("--first", type=int, default=1000, help="the first seed")
parser.add_argument("--minutes", type=float, default=10, help="0 tries the first seed alone")

if __name__ == "__main__":
    arguments = parser.parse_args()
    tried, failed = search(arguments.first, arguments.minutes)
    print(f"{len(failed)} of {tried} seeds failed", *failed)
    sys.exit(bool(failed))
