"""Which weights of a layer are pruned."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import tensorflow as tf

from tf_blocksparse.layers._block_mask import apply_mask, kernel_mask
from tf_blocksparse.layers._blocks import Blocks
from tf_blocksparse.layers._dense_kernel import variable_of
from tf_blocksparse.layers._product import product_of, to_matrix
from tf_blocksparse.layouts import BlockLayout
from tf_blocksparse.layouts._geometry import Grid, Pair
from tf_blocksparse.models._selection import largest_blocks


class KernelMask:
    """Pruned blocks are the smallest, so the weights alone say what an earlier run's mask was."""

    def __init__(self, layer: Any, block_size: Pair, is_last: bool) -> None:
        self._layer = layer
        self._block_size = block_size
        self._is_last = is_last
        self._variable = variable_of(layer.kernel)
        self._kept = tf.Variable(tf.ones(self._variable.shape, tf.bool), trainable=False)
        matrix = self._matrix()
        self._grid = Grid.of(matrix.shape[-2:], block_size)
        # A kernel that starts at zero has not been pruned.
        self._count = BlockLayout.from_dense(matrix, block_size).num_blocks or self._grid.size

    def would_cut(self, density: float) -> bool:
        """Whether the weights that it started with have more blocks than `density` allows."""
        fewest = max(self._grid.rows, self._grid.columns) if self._is_last else 0
        return max(self._grid.count_at(density), fewest) < self._count

    def prune(self, density: float, final_density: float) -> None:
        matrix = self._matrix()
        if not matrix.any() and density > final_density:  # nothing tells its blocks apart yet
            return
        density = min(density, max(self._count / self._grid.size, final_density))
        layout = largest_blocks(self._layer, matrix, self._block_size, density, self._is_last)
        shape = self._layer.kernel.shape
        kept = kernel_mask(layout, product_of(self._layer), shape)
        kept = tf.cast(tf.broadcast_to(kept, shape), tf.float32)
        if isinstance(self._variable, Blocks):
            kept = self._variable.packing.pack(kept)
        self._kept.assign(kept > 0)

    def apply(self, optimizers: Iterable[Any]) -> None:
        """To the kernel, and to the averages that may take its place."""
        kernel = self._variable
        kernel.assign(apply_mask(self._kept, kernel, kernel.constraint, optimizers))

    def _matrix(self) -> Any:
        return to_matrix(self._layer, self._layer.kernel).numpy()
