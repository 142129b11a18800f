"""The layout of a layer that was given a density."""

from __future__ import annotations

from tf_blocksparse.layouts import BlockLayout
from tf_blocksparse.layouts._geometry import Grid, Pair

DEFAULT_SIDE = 32


def _reaches_all(shape: Pair, block_size: Pair, density: float) -> bool:
    """Whether there are enough blocks for `BlockLayout.random` to leave no row or column empty."""
    grid = Grid.of(shape, block_size)
    return not density or grid.count_at(density) >= max(grid.rows, grid.columns)


def draw_layout(
    label: str, shape: Pair, block_size: Pair | None, density: float, seed: int
) -> BlockLayout:
    """Gives every input and every output a weight, unless the density is zero."""
    if block_size is not None and _reaches_all(shape, block_size, density):
        return BlockLayout.random(shape, block_size, density, seed)
    # Halving keeps to the sizes that the kernels are tuned for.
    sides = [DEFAULT_SIDE >> halvings for halvings in range(DEFAULT_SIDE.bit_length())]
    side = next((side for side in sides if _reaches_all(shape, (side, side), density)), None)
    if side is not None and block_size is None:
        return BlockLayout.random(shape, side, density, seed)
    size = "of any size" if block_size is None else "of {}x{}".format(*block_size)
    cure = f"block_size={side}" if side else f"a density of at least 1/{min(shape)}"
    raise ValueError(
        f"{label}: at density {density}, blocks {size} would leave some of its {shape[0]} by "
        f"{shape[1]} features without a weight. Give {cure}, or a layout, which may leave out any."
    )
