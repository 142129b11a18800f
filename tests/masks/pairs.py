"""Masks of the package, each beside the same mask in the tests' own NumPy."""

import operator

import numpy as np

from kernels import dense_attention as dense
from tf_blocksparse import masks

LONGEST = 260  # of the sequences
COVERED = 400  # the lengths that the tables here reach, which leaves room for an offset


def leaf(rng):
    a, b = (int(n) for n in rng.choice([1, 2, 5, 16, 32, 33, 70], 2))
    few, seed = int(rng.integers(4)), int(rng.integers(2**31))
    cells = rng.random((-(-COVERED // a),) * 2) < rng.choice([0.1, 0.6])
    i, j = np.ogrid[:COVERED, :COVERED]

    def dilated(i, j):
        return (i - j) % (few + 2) == 0

    choices = [
        lambda: (masks.Causal(), dense.band()),
        lambda: (masks.Window(a, few * b), dense.band(-a, few * b)),
        lambda: (masks.Chunked(a, neighbours=few), dense.chunked(a, few)),
        lambda: (masks.Strided(a, b), dense.strided(a, b)),
        lambda: (masks.Global(a), dense.global_(a)),
        lambda: (
            masks.RandomBlocks(few, a, seed, all_keys=True),
            dense.random_blocks(few, a, seed, "all"),
        ),
        lambda: (
            masks.Causal() & masks.RandomBlocks(few, a, seed),
            dense.band() & dense.random_blocks(few, a, seed, "earlier"),
        ),
        lambda: (masks.Blocks(cells, a), dense.bitmap(cells, a)),
        lambda: (masks.FromFunction(dilated, COVERED), dense.bitmap(dilated(i, j), 1)),
    ]
    return choices[rng.integers(len(choices))]()


def least_offset(mask, wanted):
    """A table has no negative positions."""
    return 0 if "lengths=" in repr(mask) else wanted


def tree(rng, heads, depth=2):
    """A random mask, and a list with its counterpart for each head."""
    choice = rng.integers(5) if depth else 0
    if choice == 0:
        mask, exact = leaf(rng)
        return mask, [exact] * heads
    if choice == 1:
        parts = [tree(rng, heads, depth - 1) for _ in range(heads)]
        return masks.PerHead([p[0] for p in parts]), [p[1][n] for n, p in enumerate(parts)]
    combine = operator.and_ if choice == 2 else operator.or_
    (a, exact_a), (b, exact_b) = (tree(rng, heads, depth - 1) for _ in range(2))
    return combine(a, b), list(map(combine, exact_a, exact_b))
