"""The constraint that keeps the zeros of a pruned layer whose kernel stays dense."""

from __future__ import annotations

from typing import Any

import keras
import tensorflow as tf

from tf_blocksparse import _internals
from tf_blocksparse.layers._product import Product
from tf_blocksparse.layers._saving import serializable
from tf_blocksparse.layouts import BlockLayout


@serializable
class BlockMask(keras.constraints.Constraint):  # type: ignore[misc]
    """Zeroes what is outside `layout`. `inner` is the constraint that the kernel had before."""

    def __init__(self, layout: BlockLayout, equation: str | None, inner: Any) -> None:
        self.layout, self.equation, self.inner = layout, equation, inner

    def __bool__(self) -> bool:
        """`enable_lora` refuses a constraint that is true, though it freezes the kernel."""
        return self.inner is not None

    def __call__(self, kernel: Any) -> tf.Tensor:
        product = Product.of(self.equation) if self.equation else None
        shape = product.matrix_shape(kernel.shape) if product else tuple(kernel.shape[-2:])
        if shape != self.layout.shape:
            raise ValueError(
                f"sparsify masked a kernel of {self.layout.shape}, but its layer was built again "
                f"with one of {shape}. Remove the mask with densify."
            )
        kept = tf.constant(self.layout.mask)
        for axis in 0, 1:
            blocks = tf.range(self.layout.shape[axis]) // self.layout.block_size[axis]
            kept = tf.gather(kept, blocks, axis=axis)
        if product:
            kept = product.to_kernel(tf.cast(kept, tf.float32), kernel.shape) > 0

        def masked(values: Any) -> tf.Tensor:
            return tf.where(kept, values, tf.zeros([], values.dtype))

        # Keras averages before it constrains, and ends `fit` with the average in place.
        if optimizer := _internals.caller(keras.Optimizer):
            for average in _internals.moving_averages(optimizer, kernel):
                average.assign(masked(average))
        return masked(self.inner(masked(kernel))) if self.inner else masked(kernel)

    def get_config(self) -> dict[str, Any]:
        serialize = keras.saving.serialize_keras_object
        return {name: serialize(getattr(self, name)) for name in ("layout", "equation", "inner")}

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> BlockMask:
        layout, inner = map(
            keras.saving.deserialize_keras_object, (config["layout"], config["inner"])
        )
        return cls(layout, config["equation"], inner)


def unmasked(constraint: Any) -> Any:
    return constraint.inner if isinstance(constraint, BlockMask) else constraint


def set_mask(layer: Any, layout: BlockLayout | None) -> None:
    """None removes it. The layer's setting goes into its config, and the variable's is applied."""
    owners = [(layer, "kernel_constraint")]
    if layer.built and not layer.quantization_mode:
        owners.append((_internals.stored_kernel(layer), "constraint"))
    equation = layer.equation if isinstance(layer, keras.layers.EinsumDense) else None
    for owner, name in owners:
        inner = unmasked(getattr(owner, name))
        setattr(owner, name, inner if layout is None else BlockMask(layout, equation, inner))
