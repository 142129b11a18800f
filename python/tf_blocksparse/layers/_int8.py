"""`quantize("int8")` on a sparse matrix product. The layer then holds packed tiles."""

from __future__ import annotations

import dataclasses
from functools import cached_property
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from tf_blocksparse import _internals
from tf_blocksparse.layers._base import WithLora
from tf_blocksparse.layers._blocks import Blocks
from tf_blocksparse.layers._dense_kernel import DenseKernel, scope_of, variable_of
from tf_blocksparse.layers._packing import Packing
from tf_blocksparse.layouts import BlockLayout
from tf_blocksparse.layouts._tiling import TILE, Tiling
from tf_blocksparse.ops._arguments import Arguments
from tf_blocksparse.ops._matmul import matmul
from tf_blocksparse.ops._packed_matmul import packed_product


@dataclasses.dataclass(frozen=True)
class _Tiles(Packing):
    """The storage of a quantised layer: packed tiles of 16 by 16 in the place of its blocks."""

    layout: BlockLayout

    @cached_property
    def tiling(self) -> Tiling:
        return Tiling.of(self.layout)

    @property
    def shape(self) -> tuple[int, ...]:
        return self.tiling.count, TILE, TILE

    def take_from(self, source: Packing, blocks: Any, fill: float = 0) -> tf.Tensor:
        """Tiles do not train, so their layout changes only for values that are being loaded."""
        return tf.zeros(self.shape, blocks.dtype)


class _Int8Kernel(DenseKernel):
    """Reads as the float kernel that the tiles stand for."""

    def __init__(self, packing: Packing) -> None:
        tiles = _Tiles(**vars(packing))
        super().__init__(Blocks("zeros", tiles, "int8"), None, None)
        outputs = tiles.layout.shape[1:]
        vars(self)["scales"] = keras.Variable(
            "zeros", outputs, "float32", False, False, name="kernel_scale"
        )
        self.blocks.trainable = False

    @property
    def dtype(self) -> str:
        return "float32"

    @property
    def value(self) -> tf.Tensor:
        tiling, product = self.blocks.packing.tiling, self.blocks.packing.product
        matrix = tiling.unpack(tiling.dequantize(self.blocks, self.scales))
        return product.to_kernel(matrix, self.shape) if product else matrix

    def assign(self, value: Any) -> tf.Tensor:
        raise ValueError(f"'{self.path}' is quantised; assign to the layer before quantising it")


class WithInt8(WithLora):
    """Gives a sparse product Keras's `quantize`, and the methods that Keras calls after it."""

    def quantize(
        self, mode: str | None = None, type_check: bool = True, config: Any = None
    ) -> None:
        """As Keras's, for int8. The layer then multiplies as `prepack(quantize="int8")` does."""
        mode = mode or getattr(config, "mode", None)
        if mode != "int8" or getattr(config, "weight_quantizer", None) is not None:
            raise NotImplementedError(
                f"'{self.name}' is sparse, and takes plain int8 only; bs.densify it for {mode}"
            )
        if not self.built or isinstance(self._dense_kernel, _Int8Kernel):
            state = "already quantised" if self.built else "not built"
            raise ValueError(f"Cannot quantise layer '{self.name}': it is {state}.")
        layout, blocks = self.blocks.packing.layout, self.blocks
        assert isinstance(layout, BlockLayout)
        tiling = Tiling.of(layout)
        try:
            codes, scales = tiling.quantize(tiling.pack(layout, np.asarray(blocks)))
        except ValueError as error:
            raise ValueError(f"Cannot quantise layer '{self.name}': {error}") from None
        self._store_int8(blocks.packing)
        self.blocks.saved_layout = blocks.saved_layout
        self.blocks.assign(codes)
        self._dense_kernel.scales.assign(scales)

    def quantized_build(self, shape: Any, mode: str, config: Any = None) -> None:
        if mode != "int8":
            raise ValueError(f"'{self.name}' is sparse, and takes plain int8 only, got {mode}")
        self._adopt_kernel(_Int8Kernel(self._packing(tuple(shape))), None)

    def restore_int8(self) -> None:
        """Makes room for quantised weights, which a file will fill."""
        if not self.built:
            _internals.mark_quantized(self, "int8")
        elif not self.quantization_mode:
            self._store_int8(self.blocks.packing)

    def _store_as(self, layout: Any) -> None:
        if not (self.built and self.quantization_mode):
            return super()._store_as(layout)
        # A parent is being loaded, and has made this layer as Keras's quantised one.
        self._layout = layout
        self._store_int8(self._packing(tuple(self._dense_kernel.shape)))

    def _store_int8(self, packing: Packing) -> None:
        """Replaces the kernel's variable with int8 tiles and scales, which are still zero."""
        old = self._dense_kernel
        with scope_of(old):
            kernel = _Int8Kernel(packing)
        scales = [
            weight for weight in _internals.own_weights(self) if weight.name == "kernel_scale"
        ]
        _internals.drop_weights(self, [variable_of(old), *scales])
        self._adopt_kernel(kernel, variable_of(old))

    def _adopt_kernel(self, kernel: _Int8Kernel, old: Any) -> None:
        for variable in kernel.blocks, kernel.scales:
            _internals.add_weight(self, variable)
        _internals.replace_kernel(self, old, kernel.blocks, kernel)
        self.kernel_scale = kernel.scales
        children = {"kernel": kernel.blocks, "_layout_record": kernel.blocks.record}
        _internals.set_checkpoint_children(self, children)
        _internals.mark_quantized(self, "int8")

    @property
    def kernel(self) -> Any:
        if not (self.built and self.quantization_mode):
            return super().kernel
        if not self.lora_enabled:
            return self._dense_kernel
        update = keras.ops.matmul(self.lora_kernel_a, self.lora_kernel_b)
        return self._dense_kernel.value + self.lora_alpha / self.lora_rank * update

    def quantized_call(self, *args: Any, **kwargs: Any) -> Any:
        return self.call(*args, **kwargs)

    def _product(self, x: tf.Tensor, bias: Any = None, activation: str | None = None) -> tf.Tensor:
        blocks = self.blocks
        if not isinstance(blocks.packing, _Tiles):
            return matmul(x, *blocks.operands(), bias=bias, activation=activation)
        packed = blocks.packing.tiling, blocks, self.kernel_scale
        return packed_product(Arguments("matmul"), x, *packed, bias, activation or "none")
