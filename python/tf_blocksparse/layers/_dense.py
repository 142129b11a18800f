"""`BlockSparseDense`."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from tf_blocksparse.layers._base import BlockSparseLayer
from tf_blocksparse.layers._saving import serializable
from tf_blocksparse.layouts import BlockLayout
from tf_blocksparse.layouts._geometry import BlockSize
from tf_blocksparse.ops._matmul import matmul


@serializable
class BlockSparseDense(BlockSparseLayer):
    """Keras's `Dense` with a block-sparse kernel. Give either `layout` or `density`.

    Args:
        units: the number of outputs.
        activation: any Keras activation; relu, gelu and silu are fused into the product.
        use_bias: whether to add a bias.
        layout: a `BlockLayout` of shape `(inputs, units)`.
        density: the fraction of blocks to keep, drawn by `BlockLayout.random` at build time.
        block_size: the size of the drawn blocks.
        seed: picks the drawn layout. `None` is 0, so every process draws the same one.
        **kwargs: `Dense`'s initialisers, regularisers and constraints, and `Layer`'s arguments.

    Attributes:
        layout: the `BlockLayout`; with `density`, `None` until the layer is built.
        kernel: the blocks, `layout.weight_shape`. `layout.unpack(kernel)` is the dense kernel.
    """

    def __init__(
        self,
        units: int,
        activation: Any = None,
        use_bias: bool = True,
        *,
        layout: BlockLayout | None = None,
        density: float | None = None,
        block_size: BlockSize = 32,
        seed: int | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(
            layout=layout,
            density=density,
            block_size=block_size,
            seed=seed,
            activation=activation,
            use_bias=use_bias,
            **kwargs,
        )
        if not isinstance(units, int | np.integer) or units < 1:
            raise ValueError(f"BlockSparseDense: units must be a positive integer, got {units!r}")
        if layout is not None and layout.shape[1] != units:
            raise ValueError(
                f"BlockSparseDense: layout must have {units} outputs, as units says, "
                f"got {layout.shape[1]}"
            )
        self.units = int(units)
        self.input_spec = keras.InputSpec(min_ndim=2)
        self.supports_masking = True

    def build(self, input_shape: Sequence[Any]) -> None:
        self._build_weights((input_shape[-1], self.units), self.units)
        self.input_spec = keras.InputSpec(min_ndim=2, axes={-1: input_shape[-1]})

    def call(self, inputs: Any) -> tf.Tensor:
        return self._apply(matmul, inputs)

    def compute_output_shape(self, input_shape: Sequence[Any]) -> tuple[Any, ...]:
        return (*input_shape[:-1], self.units)

    def get_config(self) -> dict[str, Any]:
        return {**super().get_config(), "units": self.units}
