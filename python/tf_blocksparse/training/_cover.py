"""The fewest blocks that give every row and every column one: a minimum edge cover."""

from __future__ import annotations

from collections import defaultdict, deque
from collections.abc import Sequence

Block = tuple[int, int]  # its row and its column


def smallest_cover(blocks: Sequence[Block]) -> set[Block]:
    """Chooses among `blocks`, and prefers the earlier ones.

    A largest set of blocks that share no row or column covers two lines with each block. Every line
    that is left then takes its own first block.
    """
    row_of: dict[int, int] = {}  # by column, for the blocks of that set
    column_of: dict[int, int] = {}
    columns_in: dict[int, list[int]] = defaultdict(list)
    for row, column in blocks:
        columns_in[row].append(column)
        if row not in column_of and column not in row_of:
            row_of[column], column_of[row] = row, column
    for row in columns_in:
        if row not in column_of:
            _match(row, columns_in, row_of, column_of)
    cover, rows, columns = set(column_of.items()), set(column_of), set(row_of)
    for row, column in blocks:
        if row not in rows or column not in columns:
            cover.add((row, column))
            rows.add(row)
            columns.add(column)
    return cover


def _match(
    start: int, columns_in: dict[int, list[int]], row_of: dict[int, int], column_of: dict[int, int]
) -> None:
    """Gives the row `start` a column of its own, if other rows can make way: an augmenting path."""
    reached_from: dict[int, int] = {}  # the row, by column
    rows = deque([start])
    while rows:
        row = rows.popleft()
        for column in columns_in[row]:
            if column in reached_from:
                continue
            reached_from[column] = row
            if column in row_of:
                rows.append(row_of[column])
                continue
            free: int | None = column
            while free is not None:  # Each row on the path takes the column that it reached.
                taker = reached_from[free]
                given_up = column_of.get(taker)
                row_of[free], column_of[taker] = taker, free
                free = given_up
            return
