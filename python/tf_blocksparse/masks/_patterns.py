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
    """Keeps `j <= i`."""

    def _lower(self, pool: Pool) -> Postfix:
        return Postfix([Node(Kind.BAND, -UNBOUNDED - 1, 0)])


@dataclasses.dataclass(frozen=True)
class Window(Mask):
    """Keeps `i - left <= j <= i + right`, so `Window(255)` is a causal window of 256 keys."""

    left: int
    right: int = 0

    def __post_init__(self) -> None:
        self._settle("left", 0, UNBOUNDED)
        self._settle("right", 0, UNBOUNDED)

    def _lower(self, pool: Pool) -> Postfix:
        return Postfix([Node(Kind.BAND, -self.left, self.right)])


@dataclasses.dataclass(frozen=True)
class Chunked(Mask):
    """Keeps `i // size == j // size`, and `neighbours` more chunks on each side."""

    size: int
    neighbours: int = dataclasses.field(default=0, kw_only=True)

    def __post_init__(self) -> None:
        self._settle("size", 1)
        self._settle("neighbours", 0)

    def _lower(self, pool: Pool) -> Postfix:
        return Postfix([Node(Kind.CHUNKED, self.size, self.neighbours)])


@dataclasses.dataclass(frozen=True)
class Strided(Mask):
    """Keeps `j % stride >= stride - width`: the last `width` keys of every stride."""

    stride: int
    width: int = 1

    def __post_init__(self) -> None:
        self._settle("stride", 1)
        self._settle("width", 0)

    def _lower(self, pool: Pool) -> Postfix:
        return Postfix([Node(Kind.STRIDED, self.stride, self.width)])


@dataclasses.dataclass(frozen=True)
class Global(Mask):
    """Keeps `i < count or j < count`: the first positions see all, and all see them."""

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
        return cls(**{"all_keys": True, **fields})  # the draw of the configs that lack this field

    def _lower(self, pool: Pool) -> Postfix:
        kind = Kind.RANDOM if self.all_keys else Kind.RANDOM_UNPADDED
        return Postfix([Node(kind, self.block_size, self.per_row, self.seed % 2**32)])


def longformer(window: int = 512, global_tokens: int = 1) -> Mask:
    """Longformer's pattern: `window // 2` keys on each side, and the first tokens global."""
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
    """BigBird's pattern: a centred window of blocks, the first blocks global, and random ones."""
    size = integer("block_size", block_size, 1, MAX_SIZE, "bigbird")
    window = integer("window_blocks", window_blocks, 1, MAX_SIZE, "bigbird")
    if window % 2 == 0:
        raise ValueError(f"bigbird: window_blocks must be odd, got {window}")
    count = integer("global_blocks", global_blocks, 0, MAX_SIZE // size, "bigbird") * size
    per_row = integer("random_blocks", random_blocks, 0, MAX_SIZE, "bigbird")
    return Chunked(size, neighbours=window // 2) | Global(count) | RandomBlocks(per_row, size, seed)
