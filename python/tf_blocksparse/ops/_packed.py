"""Weights that are packed once, for inference."""

from __future__ import annotations

import hashlib
import math
from typing import Any

import numpy as np
import tensorflow as tf
from numpy.typing import NDArray

from tf_blocksparse import _internals
from tf_blocksparse.layouts import BlockLayout
from tf_blocksparse.layouts._tiling import TILE, Tiling, tile_matrix
from tf_blocksparse.ops._arguments import Arguments, public_op

# Blocks that are not whole tiles are filled out with zeros. Past this, they are faster as they are.
_MOST_FILL = 1.2


class _Record(_internals.CheckedText):
    """Two layouts with as many tiles have weights of one shape, so a checkpoint names its own."""

    def __init__(self, index: BlockLayout) -> None:
        self._digest = hashlib.sha256(index._encoded).hexdigest()

    def text(self) -> str:
        return self._digest

    def check(self, text: bytes) -> None:
        if text.decode() != self._digest:
            raise ValueError(
                "These packed weights were saved with a different layout. Pack weights of the "
                "same shape and the same zero blocks before restoring them."
            )


class PackedWeights(tf.Module):  # type: ignore[misc]
    """What `prepack` gives. It is saved with the `tf.Module` that holds it."""

    def __init__(
        self,
        layout: BlockLayout | None,
        tiling: Tiling | None,
        values: NDArray[Any],
        scales: NDArray[np.float32] | None = None,
    ) -> None:
        """`values` are tiles or, without a tiling, the layout's own blocks."""
        super().__init__("packed_weights")
        self._layout, self._tiling = layout, tiling
        self.values = tf.Variable(values, trainable=False, name="packed")
        self.scales = (
            None if scales is None else tf.Variable(scales, trainable=False, name="scales")
        )
        self.record = _Record(tiling.index if tiling else self.layout)

    @property
    def layout(self) -> BlockLayout:
        """The one that was given, or that of a matrix's non-zero blocks of 16."""
        if self._layout is None:
            assert self._tiling is not None
            self._layout = BlockLayout._of(self._tiling.grid, self._tiling.as_layout()._cells)
        return self._layout

    @property
    def shape(self) -> tuple[int, ...]:
        """Of the dense matrix, or of one for each group."""
        matrix = self._tiling.grid.shape if self._tiling else self.layout.shape
        return (*self.values.shape[:-3], *matrix)

    @property
    def dtype(self) -> tf.DType:
        return self.values.dtype

    @property
    def nbytes(self) -> int:
        arrays = [self.values] if self.scales is None else [self.values, self.scales]
        return sum(math.prod(array.shape) * array.dtype.size for array in arrays)

    def unpack(self) -> tf.Tensor:
        """The dense matrix that it stands for, which for int8 is float32."""
        if self._tiling is None:
            return self.layout.unpack(self.values)
        if self.scales is None:
            return self._tiling.unpack(self.values)
        return self._tiling.unpack(self._tiling.dequantize(self.values, self.scales))

    def __repr__(self) -> str:
        return f"PackedWeights(shape={self.shape}, dtype={self.dtype.name}, nbytes={self.nbytes})"


@public_op
def prepack(
    weights: Any, layout: BlockLayout | None = None, *, quantize: str | None = None
) -> PackedWeights:
    """Copies weights into the form that `matmul` and `grouped_matmul` are fastest on.

    Args:
        weights: the blocks of `layout`. Without one, a dense `[inputs, outputs]` matrix or
            `[groups, inputs, outputs]`, whose zero blocks are dropped. float64 becomes float32.
        layout: which blocks exist.
        quantize: None, or "int8" for symmetric int8 weights with a scale for each output. The
            product then quantises `x` as it comes.
    """
    arguments = Arguments("prepack")
    quantize = arguments.choice("quantize", quantize, (None, "int8"))
    if not tf.executing_eagerly():
        raise ValueError(
            "prepack: call it once, outside tf.function, and use its result inside. Weights that "
            "change go to matmul as they are."
        )
    values = _values(arguments, weights)
    if layout is None:
        if values.ndim not in (2, 3):
            expected = "[inputs, outputs] or [groups, inputs, outputs], or come with a layout"
            raise ValueError(arguments.message("weights", expected, f"shape {values.shape}"))
        tiling, tiles = tile_matrix(values)
    else:
        arguments.layout(layout)
        if values.shape != layout.weight_shape:
            expected = f"of the layout's weight_shape, {layout.weight_shape}"
            raise ValueError(arguments.message("weights", expected, values.shape))
        tiling = Tiling.of(layout)
        if quantize == "none" and tiling.count * TILE * TILE > _MOST_FILL * values.size:
            return PackedWeights(layout, None, values)
        tiles = tiling.pack(layout, values)
    if quantize == "none":
        return PackedWeights(layout, tiling, tiles)
    try:
        codes, scales = tiling.quantize(tiles)
    except ValueError as error:
        raise ValueError(f"prepack: {error}") from None
    return PackedWeights(layout, tiling, codes, scales)


def _values(arguments: Arguments, weights: Any) -> NDArray[Any]:
    if not isinstance(weights, np.ndarray) or weights.dtype.kind != "f":
        with _internals.without_autocast():
            weights = arguments.data("weights", weights)
        if tf.is_symbolic_tensor(weights):
            raise TypeError(arguments.message("weights", "an array or an eager tensor", weights))
    values = np.asarray(weights)
    return values.astype(np.float32) if values.itemsize > 4 else values
