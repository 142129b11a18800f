"""Which keys each query of `attention` sees. `i` is a query's position, and `j` a key's."""

from tf_blocksparse.masks._dynamic import Dynamic
from tf_blocksparse.masks._patterns import (
    Causal,
    Chunked,
    Global,
    RandomBlocks,
    Strided,
    Window,
    bigbird,
    longformer,
)
from tf_blocksparse.masks._tables import Blocks, FromFunction
from tf_blocksparse.masks.mask import Mask, PerHead

__all__ = [
    "Blocks",
    "Causal",
    "Chunked",
    "Dynamic",
    "FromFunction",
    "Global",
    "Mask",
    "PerHead",
    "RandomBlocks",
    "Strided",
    "Window",
    "bigbird",
    "longformer",
]
