"""Draws a layout with Matplotlib."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import NDArray

from tf_blocksparse.layouts._geometry import Grid

# A larger mask is pooled down to this many pixels a side.
_MAX_PIXELS = 2048


def new_axes(owner: str) -> Any:
    try:
        import matplotlib.pyplot as plt
    except ImportError as error:
        raise ImportError(f"{owner}.plot needs Matplotlib: pip install matplotlib") from error
    return plt.subplots()[1]


def plot(grid: Grid, coords: NDArray[np.int64], ax: Any) -> Any:
    if ax is None:
        ax = new_axes("BlockLayout")
    ax.set(xlabel="output feature", ylabel="input feature")
    if grid.size:
        lines = np.array([grid.rows, grid.columns])
        pixels = np.minimum(lines, _MAX_PIXELS)
        image = np.zeros(pixels, np.float32)
        image[tuple((coords * pixels // lines).T)] = 1
        height, width = grid.padded_shape
        ax.imshow(image, cmap="Greys", vmin=0, vmax=1, extent=(0, width, height, 0))
        ax.set(xlim=(0, grid.shape[1]), ylim=(grid.shape[0], 0))
    return ax
