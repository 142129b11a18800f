"""The masks that are formulas, and so hold for any length."""

from __future__ import annotations

import dataclasses
from typing import Any

from tf_blocksparse.layouts._geometry import integer
from tf_blocksparse.masks._bitmap import Pool
from tf_blocksparse.masks.mask import MAX_SIZE, Mask, Postfix
from tf_blocksparse.reference._mask import UNBOUNDED, Kind, Node


@dataclasses.dataclass(frozen=True)
class Causal(Mask):
    """Lets each query see itself and the earlier keys: `j <= i`.

    Examples:
        >>> bs.masks.Causal().to_dense(3, 3).astype(int).tolist()
        [[1, 0, 0], [1, 1, 0], [1, 1, 1]]
    """

    def _lower(self, pool: Pool) -> Postfix:
        return Postfix([Node(Kind.BAND, -UNBOUNDED - 1, 0)])


@dataclasses.dataclass(frozen=True)
class Window(Mask):
    """Keeps `i - left <= j <= i + right`, so `Window(255)` is a causal window of 256 keys.

    Args:
        left: how many earlier keys a query sees.
        right: how many later ones.

    Raises:
        ValueError: if either is negative.

    Examples:
        >>> bs.masks.Window(1).to_dense(3, 3).astype(int).tolist()
        [[1, 0, 0], [1, 1, 0], [0, 1, 1]]
    """

    left: int
    right: int = 0

    def __post_init__(self) -> None:
        self._settle("left", 0, UNBOUNDED)
        self._settle("right", 0, UNBOUNDED)

    def _lower(self, pool: Pool) -> Postfix:
        return Postfix([Node(Kind.BAND, -self.left, self.right)])


@dataclasses.dataclass(frozen=True)
class Chunked(Mask):
    """Keeps `i // size == j // size`, and `neighbours` more chunks on each side.

    Args:
        size: the positions in a chunk.
        neighbours: how many more chunks a query sees on each side.

    Raises:
        ValueError: if an argument is out of range.

    Examples:
        >>> bs.masks.Chunked(2).to_dense(3, 3).astype(int).tolist()
        [[1, 1, 0], [1, 1, 0], [0, 0, 1]]
    """

    size: int
    neighbours: int = dataclasses.field(default=0, kw_only=True)

    def __post_init__(self) -> None:
        self._settle("size", 1)
        self._settle("neighbours", 0)

    def _lower(self, pool: Pool) -> Postfix:
        return Postfix([Node(Kind.CHUNKED, self.size, self.neighbours)])


@dataclasses.dataclass(frozen=True)
class Strided(Mask):
    """Keeps `j % stride >= stride - width`: the last `width` keys of every stride.

    Args:
        stride: the period, in keys.
        width: how many keys of each period are kept.

    Raises:
        ValueError: if an argument is out of range.

    Examples:
        >>> bs.masks.Strided(2).to_dense(3, 3).astype(int).tolist()
        [[0, 1, 0], [0, 1, 0], [0, 1, 0]]
    """

    stride: int
    width: int = 1

    def __post_init__(self) -> None:
        self._settle("stride", 1)
        self._settle("width", 0)

    def _lower(self, pool: Pool) -> Postfix:
        return Postfix([Node(Kind.STRIDED, self.stride, self.width)])


@dataclasses.dataclass(frozen=True)
class Global(Mask):
    """Keeps `i < count or j < count`: the first positions see all, and all see them.

    Args:
        count: how many positions are global.

    Raises:
        ValueError: if it is negative.

    Examples:
        >>> bs.masks.Global(1).to_dense(3, 3).astype(int).tolist()
        [[1, 1, 1], [1, 0, 0], [1, 0, 0]]
    """

    count: int

    def __post_init__(self) -> None:
        self._settle("count", 0)

    def _lower(self, pool: Pool) -> Postfix:
        return Postfix([Node(Kind.GLOBAL, self.count)])


@dataclasses.dataclass(frozen=True)
class RandomBlocks(Mask):
    """Keeps `per_row` blocks of keys, or all if there are fewer, for each block of queries.

    It draws among the blocks up to an example's last key that `key_mask` keeps, and under `&` with
    a causal mask among those up to the query's own. So neither padding nor the length of a cache
    changes a result. With `all_keys` it draws among all blocks, hidden ones too.

    Args:
        per_row: how many blocks of keys a block of queries sees.
        block_size: the side of a block, in positions.
        seed: decides the draw.
        all_keys: whether hidden blocks may be drawn too.

    Raises:
        ValueError: if an argument is out of range.

    Examples:
        >>> bs.masks.RandomBlocks(2, block_size=4).to_dense(2, 32).sum(1).tolist()
        [8, 8]
    """

    per_row: int
    block_size: int
    seed: int = 0
    all_keys: bool = dataclasses.field(default=False, kw_only=True)

    def __post_init__(self) -> None:
        self._settle("per_row", 0)
        self._settle("block_size", 1)
        self._settle("seed", -(2**63), 2**64 - 1)
        if not isinstance(self.all_keys, bool):
            raise TypeError(f"RandomBlocks: all_keys must be True or False, got {self.all_keys!r}")

    @classmethod
    def _from_fields(cls, **fields: Any) -> Mask:
        # Configs without this field were saved when every draw was among all keys.
        return cls(**{"all_keys": True, **fields})

    def _lower(self, pool: Pool) -> Postfix:
        kind = Kind.RANDOM if self.all_keys else Kind.RANDOM_UNPADDED
        return Postfix([Node(kind, self.block_size, self.per_row, self.seed % 2**32)])


def longformer(window: int = 512, global_tokens: int = 1) -> Mask:
    """Longformer's pattern: `window // 2` keys on each side, and the first tokens global.

    Args:
        window: the keys round a query, on both sides together.
        global_tokens: how many first tokens see all, and are seen by all.

    Returns:
        The mask.

    Raises:
        ValueError: if an argument is out of range.

    Examples:
        >>> bs.masks.longformer(window=256)
        Window(left=128, right=128) | Global(count=1)
    """
    side = integer("window", window, 0, MAX_SIZE, "longformer") // 2
    count = integer("global_tokens", global_tokens, 0, MAX_SIZE, "longformer")
    return Window(side, side) | Global(count) if count else Window(side, side)


def bigbird(
    block_size: int = 64,
    window_blocks: int = 3,
    global_blocks: int = 2,
    random_blocks: int = 3,
    seed: int = 0,
) -> Mask:
    """BigBird's pattern: a centred window of blocks, the first blocks global, and random ones.

    Args:
        block_size: the side of a block, in positions.
        window_blocks: the width of the window; an odd number.
        global_blocks: how many first blocks see all, and are seen by all.
        random_blocks: how many are drawn for each block of queries.
        seed: decides the draw.

    Returns:
        The mask.

    Raises:
        ValueError: if `window_blocks` is even, or an argument is out of range.

    Examples:
        >>> bs.masks.bigbird(2, 1, 0, 0).to_dense(3, 3).astype(int).tolist()
        [[1, 1, 0], [1, 1, 0], [0, 0, 1]]
    """
    size = integer("block_size", block_size, 1, MAX_SIZE, "bigbird")
    window = integer("window_blocks", window_blocks, 1, MAX_SIZE, "bigbird")
    if window % 2 == 0:
        raise ValueError(f"bigbird: window_blocks must be odd, got {window}")
    count = integer("global_blocks", global_blocks, 0, MAX_SIZE // size, "bigbird") * size
    per_row = integer("random_blocks", random_blocks, 0, MAX_SIZE, "bigbird")
    return Chunked(size, neighbours=window // 2) | Global(count) | RandomBlocks(per_row, size, seed)
