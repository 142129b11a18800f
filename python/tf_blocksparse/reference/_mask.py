"""The mask programs of core/mask.h: their encoding, and their evaluation on tiles of scores."""

from __future__ import annotations

import enum
import functools
import itertools
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple, TypeVar

import numpy as np
import tensorflow as tf
from numpy.typing import NDArray
from tensorflow.bitwise import bitwise_and, bitwise_or, bitwise_xor, left_shift, right_shift

from tf_blocksparse.reference._dropout import mix32

_MAGIC, _VERSION = 0x4B4D5342, 2
UNBOUNDED = 2**31 - 1
TILE = 32  # cells on each side of a bitmap's tile, and tiles on each side of a region
EMPTY_TILE, FULL_TILE = -1, -2

_Value = TypeVar("_Value")


class Kind(enum.IntEnum):
    AND, OR, BAND, CHUNKED, STRIDED, GLOBAL, RANDOM, BITMAP = range(8)
    NESTED_BITMAP, RANDOM_UNPADDED, RANDOM_EARLIER, DYNAMIC = range(8, 12)


_BITMAPS = (Kind.BITMAP, Kind.NESTED_BITMAP)
_DRAWS = (Kind.RANDOM, Kind.RANDOM_UNPADDED, Kind.RANDOM_EARLIER)


def check_offset(label: str, positions: int, offset: int, length: int) -> None:
    """Refuses queries outside the `positions` that a mask's tables cover, as core/ does."""
    if positions and length and not 0 <= offset <= positions - length:
        raise ValueError(
            f"{label}: the mask covers query positions 0 to {positions - 1}, got {length} queries "
            f"from query_offset {offset}; make its table cover every position"
        )


class Node(NamedTuple):
    kind: int
    size: int = 0  # of a band, its lowest `j - i`
    number: int = 0  # a count, a bitmap's offset, a tensor's term, or a band's highest `j - i`
    seed: int = 0


class Program(NamedTuple):
    """A decoded mask: a postfix list of nodes for each head, and the words of its bitmaps."""

    heads: int  # 0 if all heads share one list of nodes
    nodes: list[list[Node]]
    pool: NDArray[np.int32]

    def encode(self) -> bytes:
        """The attribute that core/mask_plan.h describes."""
        starts = np.cumsum([0, *map(len, self.nodes)])
        header = [_MAGIC, _VERSION, self.heads, starts[-1], len(self.pool)]
        parts = [header, starts, np.concatenate(self.nodes).ravel(), self.pool]
        return b"".join(np.asarray(part).astype("<i4").tobytes() for part in parts)

    @classmethod
    def decode(cls, attribute: bytes) -> Program:
        if not attribute:
            return cls(0, [[Node(Kind.BAND, -UNBOUNDED, UNBOUNDED)]], np.zeros(0, np.int32))
        words = np.frombuffer(attribute, "<i4")
        heads, count = words[2:4].tolist()
        num_starts = max(heads, 1) + 1
        starts, flat, pool = np.split(words[5:], [num_starts, num_starts + 4 * count])
        nodes = [Node(*node) for node in flat.reshape(-1, 4).tolist()]
        return cls(heads, [nodes[a:b] for a, b in itertools.pairwise(starts)], pool)

    def band(self) -> tuple[int, int]:
        """Nothing is kept unless `j - i` lies between these two."""

        def leaf(node: Node) -> NDArray[np.int64]:
            """How far back, and how far ahead."""
            if node.kind == Kind.BAND:
                return np.array([-node.size, node.number])
            reach = node.size * (node.number + 1) - 1 if node.kind == Kind.CHUNKED else UNBOUNDED
            return np.array([reach, reach])

        back, ahead = np.max(
            [_evaluate(nodes, leaf, np.minimum, np.maximum) for nodes in self.nodes], 0
        )
        return -int(back), int(ahead)

    def has_gaps(self) -> bool:
        """Whether a formula in it leaves much of the band empty."""
        scattered = (Kind.STRIDED, Kind.GLOBAL, *_DRAWS)
        return any(node.kind in scattered for node in itertools.chain(*self.nodes))

    def counts_padding(self) -> bool:
        """Whether it depends on where the padding at the end of the keys starts."""
        return any(node.kind == Kind.RANDOM_UNPADDED for node in itertools.chain(*self.nodes))

    def most_tiles(
        self, tile: tuple[int, int], rows: tf.Tensor, columns: tf.Tensor, offset: int, draws: Any
    ) -> tf.Tensor:
        """An upper bound on how many of `rows` by `columns` tiles hold a pair that some head keeps.

        It covers `draws` examples, each of which may draw other random blocks because of its
        padding.
        """
        height, width = tile

        def leaf(node: Node) -> tf.Tensor:
            kind, size, number, _ = node
            per_row, whole_rows = columns, 0
            if kind == Kind.BAND:
                per_row = _blocks_touched(max(number - size, 0) + height, width)
            elif kind == Kind.CHUNKED:
                per_row = _blocks_touched(
                    (_blocks_touched(height, size) + 2 * number) * size, width
                )
            elif kind == Kind.STRIDED:
                per_row = (columns * width // size + 1) * _blocks_touched(number, width)
            elif kind in _DRAWS:
                per_row = _blocks_touched(height, size) * number * _blocks_touched(size, width)
                per_row *= draws if kind == Kind.RANDOM_UNPADDED else 1
            elif kind == Kind.GLOBAL:
                per_row, whole_rows = -(-size // width), -(-max(size - offset, 0) // height)
            return rows * tf.minimum(columns, per_row) + columns * whole_rows

        distinct = dict.fromkeys(map(tuple, self.nodes))
        return tf.add_n([_evaluate(nodes, leaf, tf.minimum, tf.add) for nodes in distinct])

    def limits(self) -> tuple[int, int]:
        """The longest query and key lengths that all the bitmaps cover."""
        starts = [node.number for node in itertools.chain(*self.nodes) if node.kind in _BITMAPS]
        queries, keys = np.min(
            [np.full(2, UNBOUNDED), *(self.pool[at : at + 2] for at in starts)], 0
        )
        return int(queries), int(keys)

    def keeps(
        self,
        i: tf.Tensor,
        j: tf.Tensor,
        key_length: Any,
        unpadded: tf.Tensor | None = None,
        dynamic: Callable[[Node], tf.Tensor] | None = None,
    ) -> tf.Tensor:
        """Which pairs of some tiles are kept, as `[tiles, batch or 1, heads or 1, rows, columns]`.

        `i` has the queries' int64 positions, as `[tiles, rows]` or `[tiles, batch, rows]`, and `j`
        the keys', as `[tiles, columns]`. Both rise by at most one along their last axis, and each
        `j` is below `key_length`. `unpadded` is each example's length without the padding at its
        end.

        `dynamic` gives a tensor's term in the result's shape. Without it, such a term keeps
        everything.
        """
        length = tf.cast(key_length, tf.int64)
        leaves = _Leaves(
            i if i.shape.rank == 3 else i[:, None],
            j,
            length,
            length if unpadded is None else unpadded,
            self.pool,
        )
        # A leaf that several heads share is evaluated once.
        kept = {}
        for node in dict.fromkeys(itertools.chain(*self.nodes)):
            if dynamic and node.kind == Kind.DYNAMIC:
                kept[node] = dynamic(node)
            elif node.kind > Kind.OR:
                kept[node] = leaves(node)[:, :, None]
        heads = [_evaluate(n, kept.__getitem__, tf.logical_and, tf.logical_or) for n in self.nodes]
        if len(heads) == 1:
            return heads[0]
        own = [tf.gather(kept, head % tf.shape(kept)[2], axis=2) for head, kept in enumerate(heads)]
        if unpadded is not None or dynamic:
            everything = functools.reduce(
                tf.logical_and, (tf.ones_like(x[:, :, :1, :1]) for x in own)
            )
            own = [kept & everything for kept in own]  # to one shape
        return tf.stack(own, 2)


def _blocks_touched(length: int, size: int) -> int:
    """The most blocks of `size` that a run of positions can touch."""
    return (length + size - 2) // size + 1


def _evaluate(
    nodes: Iterable[Node],
    leaf: Callable[[Node], _Value],
    both: Callable[..., Any],
    either: Callable[..., Any],
) -> _Value:
    """Runs a postfix program, in which `both` stands for AND and `either` for OR."""
    stack: list[_Value] = []
    for node in nodes:
        if node.kind == Kind.AND:
            stack.append(both(stack.pop(), stack.pop()))
        elif node.kind == Kind.OR:
            stack.append(either(stack.pop(), stack.pop()))
        else:
            stack.append(leaf(node))
    return stack.pop()


class _Leaves(NamedTuple):
    """Evaluates a leaf for queries `i` and keys `j`, to `[tiles, batch or 1, rows, columns]`."""

    i: tf.Tensor
    j: tf.Tensor
    key_length: tf.Tensor
    unpadded: tf.Tensor
    pool: NDArray[np.int32]

    def __call__(self, node: Node) -> tf.Tensor:
        kind, size, number, _ = node
        i, j = self.i[:, :, :, None], self.j[:, None, None, :]
        if kind == Kind.BAND:
            return (j >= i + size) & (j <= i + number)
        if kind == Kind.DYNAMIC:
            return tf.ones_like(i + j, tf.bool)
        if kind == Kind.GLOBAL:
            return (i < size) | (j < size)
        if kind == Kind.STRIDED:
            return (j % size >= size - number) & tf.ones_like(i, tf.bool)
        if kind == Kind.CHUNKED:
            return (tf.abs(i // size - j // size) <= number) & (i >= 0)
        if kind in _DRAWS:
            return self._by_cells(node, self._drawn) & (i >= 0)
        return self._by_cells(node, self._set) & (i >= 0) & (i < int(self.pool[number]))

    def _by_cells(
        self, node: Node, cell: Callable[[Node, tf.Tensor, tf.Tensor], tf.Tensor]
    ) -> tf.Tensor:
        """Evaluates each block that a tile touches once, and repeats it for its positions."""

        def lines(positions: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
            blocks, count = positions // node.size, _blocks_touched(positions.shape[-1], node.size)
            touched = tf.minimum(
                blocks[..., :1] + tf.range(count, dtype=tf.int64), blocks[..., -1:]
            )
            return touched, blocks - blocks[..., :1]

        (rows, row_of), (columns, column_of) = lines(self.i), lines(self.j)
        kept = cell(node, tf.maximum(rows, 0)[..., None], columns[:, None, None, :])
        if row_of.shape[1] == 1:
            kept = tf.gather(kept, row_of[:, 0], axis=2, batch_dims=1)
        else:
            kept = tf.gather(kept, row_of, axis=2, batch_dims=2)
        return tf.gather(kept, column_of, axis=3, batch_dims=1)

    def _drawn(self, node: Node, rows: tf.Tensor, columns: tf.Tensor) -> tf.Tensor:
        """Whether these blocks are among the random ones that their rows drew."""
        if node.kind == Kind.RANDOM_EARLIER:
            last = rows
        else:
            length = self.key_length if node.kind == Kind.RANDOM else self.unpadded
            last = tf.reshape(tf.maximum(length - 1, 0) // node.size, [-1, 1, 1])
        places = _shuffle(tf.minimum(columns, last), last + 1, node.seed, rows)
        return (places < node.number) & (columns <= last)

    def _set(self, node: Node, rows: tf.Tensor, columns: tf.Tensor) -> tf.Tensor:
        """Whether these cells of a bitmap are set. core/mask.h describes its words."""
        height, width = ((self.pool[node.number : node.number + 2] - 1) // node.size + 1).tolist()
        rows, columns = tf.minimum(rows, height - 1), tf.minimum(columns, width - 1)
        pool = tf.constant(self.pool, tf.int64)

        def follow(code: tf.Tensor, index: tf.Tensor) -> tf.Tensor:
            # An empty or a full tile points nowhere. It reads word 0, which is then ignored.
            return tf.gather(pool, tf.where(code >= 0, code + index, tf.zeros([], tf.int64)))

        side = TILE if node.kind == Kind.BITMAP else TILE * TILE
        first_code, across = node.number + 2, -(-width // side)
        code = tf.gather(pool, first_code + (rows // side) * across + columns // side)
        if node.kind == Kind.NESTED_BITMAP:
            tile = rows // TILE % TILE * TILE + columns // TILE % TILE
            code = tf.where(code >= 0, follow(code, tile), code)
        word = follow(code, rows % TILE)
        is_set = tf.equal(right_shift(word, columns % TILE) % 2, 1)
        return tf.equal(code, FULL_TILE) | (is_set & (code >= 0))


def _shuffle(index: tf.Tensor, count: tf.Tensor, seed: int, row: tf.Tensor) -> tf.Tensor:
    """`Shuffle` of core/mask.h. No product here leaves int64."""

    def mix(x: tf.Tensor) -> tf.Tensor:
        return tf.cast(mix32(tf.cast(x, tf.uint64)), tf.int64)

    one = tf.constant(1, tf.int64)
    powers = 2 ** np.arange(1, 31, dtype=np.int64)
    bits = 1 + tf.reduce_sum(tf.cast(count[..., None] > powers, tf.int64), -1)
    key = mix(mix(tf.constant(seed % 2**32, tf.int64)) + row)
    salts = [mix(key + step * 0x9E3779B9) for step in range(4)]

    def permute(index: tf.Tensor) -> tf.Tensor:
        for salt in salts:
            index = index * bitwise_or(salt // 2**16, one) + salt
            index = bitwise_and(index, left_shift(one, bits) - 1)
            index = bitwise_xor(index, right_shift(index, (bits + 1) // 2))
        return index

    (place,) = tf.while_loop(
        lambda place: tf.reduce_any(place >= count),
        lambda place: [tf.where(place >= count, permute(place), place)],
        [permute(index)],
    )
    return place
