"""The blocks that each constructor of `BlockLayout` keeps.

What a seed draws here is part of the public interface: models are rebuilt from it.
"""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import NDArray

from tf_blocksparse.layouts._geometry import Cells, Grid, check_count, fraction, integer
from tf_blocksparse.layouts._stream import Stream

Indices = NDArray[np.int64]


def _range(count: int) -> Indices:
    return np.arange(count, dtype=np.int64)


def distinct(values: Indices) -> Cells:
    """As `np.unique`, whose hash table takes a second for a million integers."""
    ordered = np.sort(values)
    return np.compress(np.diff(ordered, prepend=-1) != 0, ordered)


def random(grid: Grid, density: float, seed: int) -> Cells:
    count, stream = grid.count_at(density), Stream(seed)
    if count == 0:
        return _range(0)
    # The first blocks go on a shuffled diagonal, which reaches every row and column soonest.
    steps = _range(min(count, max(grid.rows, grid.columns)))
    rows = stream.permutation(grid.rows)[steps % grid.rows]
    columns = stream.permutation(grid.columns)[steps % grid.columns]
    cells = np.sort(rows * grid.columns + columns)
    # A fairly dense layout takes the cells with the smallest random keys, the diagonal first. A
    # sparse one draws cells until it has enough, and so never needs memory for the whole grid.
    if 4 * count > grid.size:
        keys = stream.words(grid.size)
        keys[cells] = 0
        return np.flatnonzero(keys <= np.partition(keys, count - 1)[count - 1])
    while len(cells) < count:  # at least three draws in four are new
        cells = distinct(np.concatenate([cells, stream.below(grid.size, count - len(cells))]))
    return cells


def _runs(grid: Grid, begins: Indices, ends: Indices) -> Cells:
    """Keeps the columns from `begins[i]` up to `ends[i]` in row `i`."""
    lengths = ends - begins
    count = check_count(int(lengths.sum()))
    firsts = _range(grid.rows) * grid.columns + begins
    return np.asarray(np.repeat(firsts + lengths - np.cumsum(lengths), lengths) + _range(count))


def banded(grid: Grid, width: int) -> Cells:
    width = min(integer("width", width, 0), grid.columns)
    check_count(grid.rows * width)  # at least so many
    rows = _range(grid.rows)
    begins = rows * grid.columns // grid.rows - width
    ends = -(-(rows + 1) * grid.columns // grid.rows) + width
    return _runs(grid, np.maximum(begins, 0), np.minimum(ends, grid.columns))


def block_diagonal(grid: Grid, groups: int) -> Cells:
    name = f"groups, for {grid.rows} by {grid.columns} blocks,"
    groups = integer(name, groups, 1, max(1, min(grid.rows, grid.columns)))
    check_count(grid.rows * (grid.columns // groups))  # at least so many
    group = _range(grid.rows) * groups // grid.rows
    edges = -(-_range(groups + 1) * grid.columns // groups)
    return _runs(grid, edges[group], edges[group + 1])


def _nodes(grid: Grid) -> int:
    """The number of nodes in a mask's graph: one for each line of its longer side."""
    return max(grid.rows, grid.columns) if grid.size else 0


def _adjacency(grid: Grid, sources: Any, targets: Any) -> Cells:
    """An undirected graph with its diagonal. Nodes share the lines of the mask's shorter side."""
    nodes = _nodes(grid)
    ends = [np.asarray(sources, np.int64), np.asarray(targets, np.int64)]
    rows = np.concatenate([_range(nodes), *ends]) * grid.rows // nodes
    columns = np.concatenate([_range(nodes), *reversed(ends)]) * grid.columns // nodes
    return distinct(rows * grid.columns + columns)


def small_world(grid: Grid, neighbours: int, rewire: float, seed: int) -> Cells:
    nodes, stream = _nodes(grid), Stream(seed)
    name = f"neighbours, in a ring of {nodes} blocks,"
    reach = integer(name, neighbours, 0, max(0, nodes - 1)) // 2
    check_count(nodes * (2 * reach + 1))
    sources = np.tile(_range(nodes), reach)
    targets = (sources + 1 + np.repeat(_range(reach), nodes)) % nodes
    moving = np.flatnonzero(stream.chances(fraction("rewire", rewire), len(sources)))

    def links(a: Indices, b: Indices) -> Indices:
        return np.asarray(np.minimum(a, b) * nodes + np.maximum(a, b))

    # A link that finds no free target in these rounds stays, as in a nearly complete graph.
    for _ in range(16):
        if not len(moving):
            break
        offers = (sources[moving] + 1 + stream.below(nodes - 1, len(moving))) % nodes
        taken = np.sort(links(sources, targets))
        wanted, first = np.unique(links(sources[moving], offers), return_index=True)
        free = first[taken[np.searchsorted(taken, wanted) % len(taken)] != wanted]
        targets[moving[free]] = offers[free]
        moving = np.delete(moving, free)
    return _adjacency(grid, sources, targets)


def scale_free(grid: Grid, attachments: int, seed: int) -> Cells:
    nodes, words = _nodes(grid), iter(Stream(seed))
    name = f"attachments, in a graph of {nodes} blocks,"
    attachments = integer(name, attachments, 1, max(1, nodes - 1))
    check_count(nodes + 2 * attachments * max(0, nodes - attachments))
    # Both ends of every link, so that a uniform draw picks a node in proportion to its degree.
    ends: list[int] = []
    for node in range(attachments, nodes):
        chosen = set() if ends else set(range(attachments))
        while len(chosen) < attachments:
            chosen.add(ends[next(words) % len(ends)])
        for target in sorted(chosen):
            ends += (node, target)
    return _adjacency(grid, ends[::2], ends[1::2])


def _per_block(grid: Grid, values: NDArray[Any]) -> NDArray[Any]:
    """Sums `[..., inputs, outputs]` within each block, and over the leading axes."""
    values = values.sum(axis=tuple(range(values.ndim - 2)))
    for axis in (1, 0):
        values = np.add.reduceat(
            values, np.arange(0, grid.shape[axis], grid.block_size[axis]), axis
        )
    return values


def from_dense(
    grid: Grid, weights: NDArray[Any], density: float | None, spared_axis: int | None = None
) -> Cells:
    """The non-zero blocks or, with a density, those with the largest mean squares.

    With `spared_axis`, each block row (0) or block column (1) also keeps its best block, unless all
    of its blocks are zero.
    """
    if density is None:
        return np.flatnonzero(_per_block(grid, weights != 0))
    count = grid.count_at(density)
    squares = _per_block(grid, np.square(np.abs(weights), dtype=np.float64))
    if np.isnan(squares).any():
        raise ValueError("BlockLayout.from_dense: weights hold NaN, so blocks cannot be ranked")
    # By the mean, since a block at the edge has fewer weights.
    rows, columns = (
        np.minimum(side, size - np.arange(0, size, side))
        for size, side in zip(grid.shape, grid.block_size, strict=True)
    )
    means = squares / np.outer(rows, columns)
    if spared_axis is not None and count:
        best = np.expand_dims(means.argmax(1 - spared_axis), 1 - spared_axis)
        spared = np.take_along_axis(means, best, 1 - spared_axis) > 0
        np.put_along_axis(means, best, np.where(spared, np.inf, 0), 1 - spared_axis)
        count = max(count, int(spared.sum()))
    return np.sort(np.argsort(-means.ravel(), kind="stable")[:count])
