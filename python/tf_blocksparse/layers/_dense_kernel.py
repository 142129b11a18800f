"""A sparse layer's `kernel`: a view of its blocks for code that expects Keras's dense kernel."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from tf_blocksparse import _internals
from tf_blocksparse.layers._blocks import Blocks

_OF_THE_BLOCKS = ("dtype", "name", "path", "trainable", "handle")


class DenseKernel(_internals.TensorLike):
    """Reads as the dense kernel, which it builds from the blocks each time, and stores nothing.

    It is no `keras.Variable`, because a layer that held it would then train and save it.
    """

    __array_priority__ = 100  # NumPy's operators give way, as they do to a tensor

    def __init__(self, blocks: Blocks, regularizer: Any, constraint: Any) -> None:
        vars(self).update(blocks=blocks, regularizer=regularizer, constraint=constraint)

    def __getattr__(self, name: str) -> Any:
        if name == "blocks" or name not in _OF_THE_BLOCKS:
            raise AttributeError(f"A sparse layer's kernel has no attribute {name}; see .blocks")
        return getattr(self.blocks, name)

    def __setattr__(self, name: str, value: Any) -> None:
        if name != "trainable":
            raise AttributeError(f"Cannot set {name} on a sparse layer's kernel; see .blocks")
        self.blocks.trainable = value

    @property
    def shape(self) -> tf.TensorShape:
        return tf.TensorShape(self.blocks.packing.kernel_shape)

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def value(self) -> tf.Tensor:
        blocks, layout = self.blocks.operands()
        return dataclasses.replace(self.blocks.packing, layout=layout).unpack(blocks)

    def numpy(self) -> Any:
        return self.value.numpy()

    def assign(self, value: Any) -> tf.Tensor:
        """Keeps the part of `value` that lies in the layout's blocks."""
        value = tf.cast(tf.convert_to_tensor(value, dtype_hint=self.dtype), self.dtype)
        if not value.shape.is_compatible_with(self.shape):
            raise ValueError(
                f"'{self.path}' is the dense kernel, of shape {self.shape}, got {value.shape}. "
                "Assign blocks to the layer's .blocks."
            )
        self.blocks.assign(self.blocks.packing.pack(value))
        return value

    def assign_add(self, value: Any) -> tf.Tensor:
        return self.assign(self.value + value)

    def assign_sub(self, value: Any) -> tf.Tensor:
        return self.assign(self.value - value)

    def __tf_tensor__(self, dtype: Any = None, name: str | None = None) -> tf.Tensor:
        return tf.convert_to_tensor(self.value, dtype, name=name)

    def __array__(self, dtype: Any = None, *, copy: bool | None = None) -> Any:
        return np.asarray(self.numpy(), dtype)

    def __repr__(self) -> str:
        return f"<Dense kernel of {self.path}, shape={self.shape}, dtype={self.dtype}>"


def _operator(name: str) -> Callable[..., Any]:
    return lambda kernel, *others: getattr(kernel.value, name)(*others)


for _name in tf.Tensor.OVERLOADABLE_OPERATORS:
    setattr(DenseKernel, _name, _operator(_name))


def variable_of(kernel: Any) -> Any:
    """What holds a stock or a sparse layer's kernel."""
    return kernel.blocks if isinstance(kernel, DenseKernel) else kernel


def scope_of(kernel: Any) -> Any:
    """A name scope in which a new kernel gets the same path."""
    *parents, layer, _ = kernel.path.split("/")
    return keras.name_scope(layer, override_parent="/".join(parents))


def read(kernel: Any, shape: Any, dtype: str) -> tf.Tensor:
    """The value of a kernel in `dtype`, not rounded to the layer's compute dtype on the way.

    It ignores `shape`, which it takes so that `functools.partial(read, kernel)` is an initialiser.
    """
    with _internals.without_autocast():
        return tf.cast(tf.convert_to_tensor(kernel), dtype)
