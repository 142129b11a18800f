"""`BlockSparseDense`. Its storage and saving are in `_base.py`, and its int8 in `_int8.py`."""

from __future__ import annotations

from typing import Any

import keras
import numpy as np
import tensorflow as tf

from tf_blocksparse.layers._int8 import WithInt8
from tf_blocksparse.layers._saving import serializable
from tf_blocksparse.layouts import BlockLayout
from tf_blocksparse.layouts._geometry import BlockSize


@serializable
class BlockSparseDense(WithInt8, keras.layers.Dense):  # type: ignore[misc]
    """A `keras.layers.Dense` with a block-sparse kernel. Give either `layout` or `density`.

    Args:
        units: the number of outputs.
        *args: the other arguments of `Dense`. A relu, gelu or silu activation is fused.
        layout: a `BlockLayout` of shape `(inputs, units)`.
        density: the fraction of blocks to keep, drawn by `BlockLayout.random` at build time.
        block_size: the size of the drawn blocks. By default 32, halved until every input and
            output has a weight.
        seed: picks the drawn layout. `None` is 0, so every process draws the same one.
        **kwargs: the other keywords of `Dense`.

    Attributes:
        layout: the `BlockLayout`; with `density`, `None` until the layer is built.
        blocks: the variable, of `layout.weight_shape`.
        kernel: the dense kernel, which is computed from the blocks when it is read.

    Raises:
        ValueError: if both or neither of `layout` and `density` are given, if the layout has
            another shape, or if `block_size` is too large to give every feature a weight.

    Examples:
        >>> layer = bs.layers.BlockSparseDense(256, "relu", density=0.25)
        >>> layer(tf.ones((2, 128))).shape, layer.blocks.shape
        (TensorShape([2, 256]), TensorShape([8, 32, 32]))
    """

    def __init__(
        self,
        units: int,
        *args: Any,
        layout: BlockLayout | None = None,
        density: float | None = None,
        block_size: BlockSize | None = None,
        seed: int | None = None,
        **kwargs: Any,
    ) -> None:
        if not isinstance(units, int | np.integer) or units < 1:
            raise ValueError(f"BlockSparseDense: units must be a positive integer, got {units!r}")
        sparsity: dict[str, Any] = {
            "layout": layout,
            "density": density,
            "block_size": block_size,
            "seed": seed,
        }
        super().__init__(int(units), *args, **sparsity, **kwargs)
        if layout is not None and layout.shape[1] != units:
            raise ValueError(
                f"BlockSparseDense: layout must have {units} outputs, as units says, "
                f"got {layout.shape[1]}"
            )

    def call(self, inputs: Any, training: bool | None = None) -> tf.Tensor:
        return self._apply(inputs)

    def _multiply(self, x: tf.Tensor, bias: Any, activation: str | None) -> tf.Tensor:
        return self._product(x, bias, activation)

    def _through_adapters(self, x: tf.Tensor, a: tf.Tensor, b: tf.Tensor) -> tf.Tensor:
        return tf.matmul(tf.matmul(x, a), b)
