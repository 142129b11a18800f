"""What `sparsify` makes of an `EinsumDense`. Private, but saved models hold its config."""

from __future__ import annotations

import string
from collections.abc import Sequence
from typing import Any

import keras
import tensorflow as tf

from tf_blocksparse.layers._int8 import WithInt8
from tf_blocksparse.layers._product import Product, reorder
from tf_blocksparse.layers._saving import serializable
from tf_blocksparse.layouts._value import check_config

_VERSION = 1


def reshape_last(x: tf.Tensor, count: int, sizes: Sequence[int]) -> tf.Tensor:
    """Reshapes the last `count` axes of `x` to `sizes`."""
    if x.shape[-count:] == sizes:
        return x
    y = tf.reshape(x, tf.concat([tf.shape(x)[:-count], sizes], 0))
    y.set_shape(x.shape[:-count].concatenate(sizes))
    return y


@serializable
class BlockSparseEinsumDense(WithInt8, keras.layers.EinsumDense):  # type: ignore[misc]
    """Keras's `EinsumDense`, where that is a matrix product. `layout` is that of the matrix."""

    def __init__(self, equation: str, *args: Any, **kwargs: Any) -> None:
        super().__init__(equation, *args, **kwargs)
        if Product.of(equation) is None:
            raise ValueError(f"BlockSparseEinsumDense: '{equation}' is not a matrix product")

    def call(self, inputs: Any, training: bool | None = None) -> tf.Tensor:
        return self._apply(inputs)

    def _multiply(self, x: tf.Tensor, bias: Any, activation: str | None) -> tf.Tensor:
        packing = self.blocks.packing
        layout, product = packing.layout, packing.product
        assert product is not None
        sizes = product.sizes(product.outputs, packing.kernel_shape)
        x = reorder(x, product.data, product.rows + product.inputs)
        x = reshape_last(x, len(product.inputs), layout.shape[:1])
        # The op adds a bias that varies with the output feature only.
        by_feature = product.result.endswith(product.outputs)
        fused = bias is None or (by_feature and len(bias.shape) <= len(sizes))
        if fused:
            bias = None if bias is None else tf.reshape(tf.broadcast_to(bias, sizes), [-1])
            y = self._product(x, bias, activation)
        else:
            y = self._product(x)
        y = reorder(reshape_last(y, 1, sizes), product.rows + product.outputs, product.result)
        return y if fused else keras.activations.get(activation)(y + tf.cast(bias, y.dtype))

    def _through_adapters(self, x: tf.Tensor, a: tf.Tensor, b: tf.Tensor) -> tf.Tensor:
        data, kernel, result = self.equation.replace("->", ",").split(",")
        # The kernel is `a @ b`, where `b` holds its last axis. An unused letter names LoRA's rank.
        rank = next(axis for axis in string.ascii_letters if axis not in self.equation)
        last = kernel[-1]
        a_axes, b_axes = kernel.replace(last, rank), rank + last
        if last in result:
            narrow_axes = result.replace(last, rank)
            narrow = tf.einsum(f"{data},{a_axes}->{narrow_axes}", x, a)
            return tf.einsum(f"{narrow_axes},{b_axes}->{result}", narrow, b)
        # The kernel's last axis is summed over, so the data meets `b` first.
        narrow_axes = data.replace(last, rank)
        narrow = tf.einsum(f"{data},{b_axes}->{narrow_axes}", x, b)
        return tf.einsum(f"{narrow_axes},{a_axes}->{result}", narrow, a)

    def get_config(self) -> dict[str, Any]:
        return {**super().get_config(), "version": _VERSION}

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> Any:
        check_config("BlockSparseEinsumDense", config, _VERSION)
        return super().from_config({key: config[key] for key in config if key != "version"})
