"""Whether blocks pay for a layer. Each function gives a reason in words, or None."""

from __future__ import annotations

import math
from collections.abc import Sequence

from tf_blocksparse.layouts import BlockLayout

# By a block's shorter side, the density up to which it beats the dense product. Read off the curves
# in docs/performance.md, and not timed here, so that a model converts alike on every machine.
_BREAK_EVEN = {32: 0.8, 16: 0.7, 8: 0.55, 4: 0.35, 1: 0.03}


def why_dense_is_faster(layout: BlockLayout) -> str | None:
    side = min(*layout.block_size, *layout.shape)
    most = next(density for size, density in _BREAK_EVEN.items() if max(side, 1) >= size)
    if layout.density <= most:
        return None
    block = "x".join(map(str, map(min, layout.block_size, layout.shape)))
    return f"dense is faster: {layout.density:.0%} is kept, and {block} blocks pay up to {most:.0%}"


def why_too_narrow(shape: Sequence[int], block_size: Sequence[int]) -> str | None:
    """As a classifier's last layer often is, or the first layer on an image."""
    if min(math.ceil(size / side) for size, side in zip(shape, block_size, strict=True)) > 1:
        return None
    return f"its {shape[0]}x{shape[1]} kernel is one block wide, so pruning would cut off features"
