"""Whether blocks pay for a layer. Each function gives a reason in words, or None."""

from __future__ import annotations

import math
from collections.abc import Sequence

import tensorflow as tf

from tf_blocksparse.layouts import BlockLayout

# By a block's shorter side, the density up to which it beats the dense product. Read off the curves
# in docs/performance.md, and not timed here, so that a model converts alike on every CPU.
_BREAK_EVEN = {32: 0.8, 16: 0.7, 8: 0.55, 4: 0.35, 1: 0.03}
# Estimates for an H100 against cuBLAS, from the products' L2 traffic. None has been measured.
_BREAK_EVEN_ON_GPU = {64: 0.35, 32: 0.2, 16: 0.1, 8: 0.05, 1: 0.0}


def has_gpu() -> bool:
    """Whether TensorFlow would put a model on a GPU. Asking does not initialise the GPU."""
    return bool(tf.config.get_visible_devices("GPU"))


def why_dense_is_faster(layout: BlockLayout, on_gpu: bool) -> str | None:
    side = min(*layout.block_size, *layout.shape)
    limits = _BREAK_EVEN_ON_GPU if on_gpu else _BREAK_EVEN
    most = next(density for size, density in limits.items() if max(side, 1) >= size)
    if layout.density <= most:
        return None
    block = "x".join(map(str, map(min, layout.block_size, layout.shape)))
    limit = f"an estimated {most:.0%} on a GPU" if on_gpu else f"{most:.0%}"
    return f"dense is faster: {layout.density:.0%} is kept, and {block} blocks pay up to {limit}"


def why_too_narrow(shape: Sequence[int], block_size: Sequence[int]) -> str | None:
    """Objects to a kernel that is only one block wide.

    A classifier's last layer often is, and so is the first layer on an image.
    """
    if min(math.ceil(size / side) for size, side in zip(shape, block_size, strict=True)) > 1:
        return None
    return f"its {shape[0]}x{shape[1]} kernel is one block wide, so pruning would cut off features"
