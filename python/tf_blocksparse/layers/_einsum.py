"""What `sparsify` makes of an `EinsumDense`. Private, but saved models hold its config."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import keras
import tensorflow as tf
from keras.src.layers.core.einsum_dense import _analyze_einsum_string

from tf_blocksparse.layers._base import BlockSparseLayer
from tf_blocksparse.layers._saving import serializable
from tf_blocksparse.layouts import BlockLayout
from tf_blocksparse.layouts._value import check_config
from tf_blocksparse.ops._matmul import matmul

_VERSION = 1


def _reorder(x: Any, source: str, target: str) -> tf.Tensor:
    equation = f"{source}->{target}".replace(".", "...")
    return tf.convert_to_tensor(x) if source == target else tf.einsum(equation, x)


def _reshape_last(x: tf.Tensor, count: int, sizes: Sequence[int]) -> tf.Tensor:
    if x.shape[-count:] == sizes:
        return x
    y = tf.reshape(x, tf.concat([tf.shape(x)[:-count], sizes], 0))
    y.set_shape(x.shape[:-count].concatenate(sizes))
    return y


class Product(NamedTuple):
    """An einsum read as `[rows, inputs] @ [inputs, outputs]`. Fields are axes; `.` is `...`."""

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
        ordered = _reorder(kernel, self.kernel, self.inputs + self.outputs)
        return tf.reshape(ordered, self.matrix_shape(kernel.shape))

    def to_kernel(self, matrix: Any, kernel_shape: Sequence[int]) -> tf.Tensor:
        axes = self.inputs + self.outputs
        return _reorder(tf.reshape(matrix, self.sizes(axes, kernel_shape)), axes, self.kernel)


@serializable
class BlockSparseEinsumDense(BlockSparseLayer):
    """Keras's `EinsumDense`, where that is a matrix product. `layout` is that of the matrix."""

    def __init__(
        self,
        equation: str,
        output_shape: Sequence[int | None],
        activation: Any = None,
        bias_axes: str | None = None,
        *,
        layout: BlockLayout,
        **kwargs: Any,
    ) -> None:
        super().__init__(
            layout=layout,
            density=None,
            block_size=layout.block_size,
            seed=None,
            activation=activation,
            use_bias=False,  # the bias has Keras's shape, so `build` makes it
            **kwargs,
        )
        product = Product.of(equation)
        if product is None:
            raise ValueError(f"BlockSparseEinsumDense: '{equation}' is not a matrix product")
        self._product = product
        self.equation = equation
        self.partial_output_shape = tuple(output_shape)
        self.bias_axes = bias_axes

    def _shapes(self, input_shape: Sequence[Any]) -> Any:
        """Of the dense kernel, the bias and the output."""
        return _analyze_einsum_string(
            self.equation, self.bias_axes, input_shape, self.partial_output_shape
        )[:3]

    def build(self, input_shape: Sequence[Any]) -> None:
        kernel_shape, bias_shape, _ = self._shapes(input_shape)
        self._kernel_shape = tuple(kernel_shape)
        shape = self._product.matrix_shape(kernel_shape)
        self._build_weights(shape, shape[1])
        if bias_shape is not None:
            self.bias = self._add("bias", tuple(bias_shape), autocast=False)
        self.input_spec = keras.InputSpec(ndim=len(input_shape))

    def call(self, inputs: Any) -> tf.Tensor:
        return self._apply(self._einsum, inputs)

    def _einsum(
        self, x: tf.Tensor, blocks: Any, layout: BlockLayout, bias: Any, activation: str | None
    ) -> tf.Tensor:
        product = self._product
        sizes = product.sizes(product.outputs, self._kernel_shape)
        x = _reorder(x, product.data, product.rows + product.inputs)
        x = _reshape_last(x, len(product.inputs), layout.shape[:1])
        # The op adds a bias that varies with the output feature only.
        by_feature = product.result.endswith(product.outputs)
        fused = bias is None or (by_feature and len(bias.shape) <= len(sizes))
        if fused:
            bias = None if bias is None else tf.reshape(tf.broadcast_to(bias, sizes), [-1])
            y = matmul(x, blocks, layout, bias=bias, activation=activation)
        else:
            y = matmul(x, blocks, layout)
        y = _reorder(_reshape_last(y, 1, sizes), product.rows + product.outputs, product.result)
        return y if fused else keras.activations.get(activation)(y + tf.cast(bias, y.dtype))

    def compute_output_shape(self, input_shape: Sequence[Any]) -> tuple[Any, ...]:
        return tuple(self._shapes(input_shape)[2])

    def get_config(self) -> dict[str, Any]:
        config = super().get_config()
        for unused in ("density", "block_size", "seed", "use_bias"):
            del config[unused]
        return config | {
            "version": _VERSION,
            "equation": self.equation,
            "output_shape": list(self.partial_output_shape),
            "bias_axes": self.bias_axes,
        }

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> BlockSparseLayer:
        check_config("BlockSparseEinsumDense", config, _VERSION)
        return super().from_config({key: config[key] for key in config if key != "version"})
