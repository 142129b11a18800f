"""Which weights of a layer are pruned."""

from __future__ import annotations

import math
from collections.abc import Iterable
from typing import Any

import numpy as np
import tensorflow as tf

from tf_blocksparse import _internals
from tf_blocksparse.layers._block_mask import apply_mask, kernel_mask
from tf_blocksparse.layers._blocks import Blocks
from tf_blocksparse.layers._dense_kernel import variable_of
from tf_blocksparse.layers._product import product_of, to_matrix, to_matrix_shape
from tf_blocksparse.layouts import BlockLayout
from tf_blocksparse.layouts._geometry import Grid, Pair
from tf_blocksparse.training._ranking import Scored, mean_squares


class KernelMask:
    """Holds a layer's pruned blocks at zero, for as long as its variable stores them.

    Attributes:
        layer: a stock or a sparse layer.
        variable: what holds its kernel.
        grid: the blocks that are pruned as one.
        block_cost: the number of weights in such a block.
        kept: the blocks that are not pruned.
    """

    def __init__(self, layer: Any, block_size: Pair) -> None:
        self.layer, self.variable = layer, variable_of(layer.kernel)
        self.grid = Grid.of(to_matrix_shape(layer, layer.kernel.shape), block_size)
        taps = math.prod(layer.kernel.shape) // math.prod(self.grid.shape)
        self.block_cost = taps * math.prod(block_size)
        self._stored = self._stored_layout()
        # If a sparse layer is pruned in the same blocks that it stores, its dense kernel is never
        # built.
        self._is_by_block = self._stored is not None and self._stored._grid == self.grid
        self.kept = self._all_blocks()
        with _internals.placed_like(self.variable):
            self._mask = tf.Variable(tf.ones(self.variable.shape, tf.bool), trainable=False)

    @property
    def is_stale(self) -> bool:
        """Whether the layer's layout has changed since this mask was made."""
        return self._stored_layout() is not self._stored

    @property
    def is_needed(self) -> bool:
        """Whether the variable may store pruned weights, which must then be held at zero."""
        return not self._is_by_block or self.kept != self._stored

    def scored(self) -> Scored:
        """The kernel's blocks, scored by their mean square. A pruned block scores zero."""
        layout = self._all_blocks()
        if self._is_by_block:
            blocks = self.variable.numpy()
        else:
            blocks = layout.pack(to_matrix(self.layer, self.layer.kernel)).numpy()
        scores = mean_squares(f"BlockPruning: '{self.variable.path}'", layout, blocks)
        return Scored(layout, scores, self.block_cost)

    def keep(self, layout: BlockLayout) -> None:
        """Makes `layout` the blocks that are kept. `apply` then zeroes the others."""
        self.kept = layout
        if self._is_by_block:
            is_kept = np.isin(self._all_blocks()._cells, layout._cells)
            self._mask.assign(tf.broadcast_to(is_kept[:, None, None], self._mask.shape))
            return
        shape = self.layer.kernel.shape
        mask = tf.broadcast_to(kernel_mask(layout, product_of(self.layer), shape), shape)
        if isinstance(self.variable, Blocks):
            mask = self.variable.packing.pack(tf.cast(mask, tf.float32)) > 0
        self._mask.assign(mask)

    def apply(self, optimizers: Iterable[Any]) -> None:
        """Zeroes the pruned weights of the kernel, and of the averages that may take its place."""
        kernel = self.variable
        kernel.assign(apply_mask(self._mask, kernel, kernel.constraint, optimizers))

    def smallest_layout(self) -> BlockLayout | None:
        """The layer's `BlockLayout`, if it has one, without the blocks that are wholly pruned."""
        if self._stored is None:
            return None
        if self._is_by_block:
            return self.kept
        mask = self._mask.numpy()
        is_used = mask.any((*range(mask.ndim - 3), -2, -1))
        return BlockLayout._of(self._stored._grid, self._stored._cells[is_used])

    def _stored_layout(self) -> BlockLayout | None:
        layout = self.variable.packing.layout if isinstance(self.variable, Blocks) else None
        return layout if isinstance(layout, BlockLayout) else None

    def _all_blocks(self) -> BlockLayout:
        if self._stored is not None and self._is_by_block:
            return self._stored
        return BlockLayout._of(self.grid, np.arange(self.grid.size))
