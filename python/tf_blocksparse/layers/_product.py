"""An einsum with a kernel, read as one matrix product."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import keras
import tensorflow as tf


def reorder(x: Any, source: str, target: str) -> tf.Tensor:
    """Transposes `x` from the axes `source` to the axes `target`, both in einsum's letters."""
    equation = f"{source}->{target}".replace(".", "...")
    return tf.convert_to_tensor(x) if source == target else tf.einsum(equation, x)


class Product(NamedTuple):
    """An einsum read as `[rows, inputs] @ [inputs, outputs]`.

    Each field is a string of the equation's letters, in which `.` stands for `...`. The first three
    are the equation's own terms, and the last three sort their axes by role.
    """

    data: str
    kernel: str
    result: str
    rows: str
    inputs: str
    outputs: str

    @classmethod
    def of(cls, equation: str) -> Product | None:
        """None unless `equation` is one matrix product."""
        data, kernel, result = equation.replace("...", ".").replace("->", ",").split(",")
        rows = "".join(axis for axis in data if axis not in kernel)
        inputs = "".join(axis for axis in data if axis in kernel)
        outputs = "".join(axis for axis in result if axis not in data)
        distinct = all(len(set(axes)) == len(axes) for axes in (data, kernel, result))
        whole = set(result) == set(rows + outputs) and set(kernel) == set(inputs + outputs)
        if not (distinct and whole and inputs and outputs):
            return None
        return cls(data, kernel, result, rows, inputs, outputs)

    def sizes(self, axes: str, kernel_shape: Sequence[int]) -> list[int]:
        return [kernel_shape[self.kernel.index(axis)] for axis in axes]

    def matrix_shape(self, kernel_shape: Sequence[int]) -> tuple[int, int]:
        inputs, outputs = (self.sizes(axes, kernel_shape) for axes in (self.inputs, self.outputs))
        return math.prod(inputs), math.prod(outputs)

    def to_matrix(self, kernel: Any) -> tf.Tensor:
        ordered = reorder(kernel, self.kernel, self.inputs + self.outputs)
        return tf.reshape(ordered, self.matrix_shape(kernel.shape))

    def to_kernel(self, matrix: Any, kernel_shape: Sequence[int]) -> tf.Tensor:
        axes = self.inputs + self.outputs
        return reorder(tf.reshape(matrix, self.sizes(axes, kernel_shape)), axes, self.kernel)


def product_of(layer: Any) -> Product | None:
    return Product.of(layer.equation) if isinstance(layer, keras.layers.EinsumDense) else None


def to_matrix(layer: Any, kernel: Any) -> tf.Tensor:
    """The dense kernel of any layer as `[*taps, rows, columns]`."""
    product = product_of(layer)
    return product.to_matrix(kernel) if product else tf.convert_to_tensor(kernel)


def to_matrix_shape(layer: Any, kernel_shape: Sequence[int]) -> tuple[int, int]:
    product = product_of(layer)
    return product.matrix_shape(kernel_shape) if product else (kernel_shape[-2], kernel_shape[-1])
