"""The constraint that keeps the zeros of a pruned layer whose kernel stays dense."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import keras
import tensorflow as tf

from tf_blocksparse import _internals
from tf_blocksparse.layers._product import Product
from tf_blocksparse.layers._saving import serializable
from tf_blocksparse.layouts import BlockLayout


def kernel_mask(layout: BlockLayout, product: Product | None, kernel_shape: Any) -> tf.Tensor:
    """Booleans that broadcast to the kernel. They are spread by ops, to keep a graph small."""
    kept = tf.constant(layout.mask)
    for axis in 0, 1:
        kept = tf.gather(kept, tf.range(layout.shape[axis]) // layout.block_size[axis], axis=axis)
    return product.to_kernel(tf.cast(kept, tf.float32), kernel_shape) > 0 if product else kept


def apply_mask(kept: Any, kernel: Any, constraint: Any, optimizers: Iterable[Any]) -> tf.Tensor:
    """Gives the kernel's new value, and masks its moving averages in place."""

    def masked(values: Any) -> tf.Tensor:
        return tf.where(kept, values, tf.zeros([], values.dtype))

    # Keras averages before it constrains, and ends `fit` with the average in place.
    for optimizer in optimizers:
        for average in _internals.moving_averages(optimizer, kernel):
            average.assign(masked(average))
    # A norm constraint is to count only the kept blocks.
    return masked(constraint(masked(kernel))) if constraint else masked(kernel)


@serializable
class BlockMask(keras.constraints.Constraint):  # type: ignore[misc]
    """Zeroes what is outside `layout`. `inner` is the constraint that the kernel had before."""

    def __init__(self, layout: BlockLayout, equation: str | None, inner: Any) -> None:
        self.layout, self.equation, self.inner = layout, equation, inner

    def __bool__(self) -> bool:
        """False for a bare mask, since `enable_lora` refuses any constraint that is true.

        LoRA freezes the kernel, so the mask would do no harm.
        """
        return self.inner is not None

    def __call__(self, kernel: Any) -> tf.Tensor:
        product = Product.of(self.equation) if self.equation else None
        shape = product.matrix_shape(kernel.shape) if product else tuple(kernel.shape[-2:])
        if shape != self.layout.shape:
            raise ValueError(
                f"sparsify masked a kernel of {self.layout.shape}, but its layer was built again "
                f"with one of {shape}. Remove the mask with densify."
            )
        optimizer = _internals.caller(keras.Optimizer)
        kept = kernel_mask(self.layout, product, kernel.shape)
        return apply_mask(kept, kernel, self.inner, [optimizer] if optimizer else [])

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
    """The constraint that a kernel had before it was masked."""
    return constraint.inner if isinstance(constraint, BlockMask) else constraint


def set_mask(layer: Any, layout: BlockLayout | None) -> None:
    """Masks a dense layer's kernel to `layout`, or with None removes the mask.

    The constraint is set in two places: the layer's goes into its config, and the variable's is the
    one that optimisers apply.
    """
    owners = [(layer, "kernel_constraint")]
    if layer.built and not layer.quantization_mode:
        owners.append((_internals.stored_kernel(layer), "constraint"))
    equation = layer.equation if isinstance(layer, keras.layers.EinsumDense) else None
    for owner, name in owners:
        inner = unmasked(getattr(owner, name))
        setattr(owner, name, inner if layout is None else BlockMask(layout, equation, inner))
