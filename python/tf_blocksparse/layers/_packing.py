"""How a dense kernel is stored as blocks."""

from __future__ import annotations

import dataclasses
from typing import Any

import numpy as np
import tensorflow as tf
from numpy.typing import NDArray

from tf_blocksparse.layers._product import Product
from tf_blocksparse.layouts import BlockLayout, ChannelGroups

Layout = BlockLayout | ChannelGroups


def places_in(source: Layout, layout: Layout) -> NDArray[np.int64]:
    """The index in `source` of each block of `layout`, or `source.num_blocks` if it has none."""
    assert isinstance(source, BlockLayout) and isinstance(layout, BlockLayout)
    places = np.searchsorted(source._cells, layout._cells)
    return np.where(np.isin(layout._cells, source._cells), places, source.num_blocks)


@dataclasses.dataclass(frozen=True)
class Packing:
    """Goes between a dense kernel, in the shape of Keras's layer, and its blocks."""

    layout: Layout
    kernel_shape: tuple[int, ...]
    product: Product | None  # of an einsum

    @property
    def taps(self) -> tuple[int, ...]:
        return () if self.product else self.kernel_shape[:-2]

    @property
    def shape(self) -> tuple[int, ...]:
        return self.taps + self.layout.weight_shape

    def pack(self, kernel: Any) -> tf.Tensor:
        matrix = self.product.to_matrix(kernel) if self.product else kernel
        layout = self.layout
        return layout._pack(matrix) if isinstance(layout, ChannelGroups) else layout.pack(matrix)

    def unpack(self, blocks: Any) -> tf.Tensor:
        matrix = self.layout.unpack(blocks)
        return self.product.to_kernel(matrix, self.kernel_shape) if self.product else matrix

    def take_from(self, source: Packing, blocks: Any, fill: float = 0) -> tf.Tensor:
        """Rearranges the blocks of `source` for this layout. The new ones hold `fill`."""
        axis = len(self.taps)
        shape = [*blocks.shape[:axis], 1, *blocks.shape[axis + 1 :]]
        padded = tf.concat([blocks, tf.fill(shape, tf.cast(fill, blocks.dtype))], axis)
        # On axis 0, the gradient of a gather would be an `IndexedSlices`.
        return tf.gather(padded[None], places_in(source.layout, self.layout), axis=axis + 1)[0]
