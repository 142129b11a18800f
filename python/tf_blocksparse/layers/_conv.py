"""The convolution layers and their transposes."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, ClassVar

import keras
import tensorflow as tf

from tf_blocksparse.layers._base import BlockSparseLayer
from tf_blocksparse.layers._saving import serializable
from tf_blocksparse.layouts import BlockLayout, ChannelGroups
from tf_blocksparse.layouts._geometry import BlockSize, integer
from tf_blocksparse.ops import _conv_arguments as keywords
from tf_blocksparse.ops._arguments import Arguments
from tf_blocksparse.ops._conv import Padding, PerAxis, conv, conv_transpose
from tf_blocksparse.reference._conv_geometry import Size, spatial_sizes


class _Convolution(BlockSparseLayer):
    """The arguments of Keras's convolutions, without `groups`, and those of `BlockSparseDense`."""

    rank: ClassVar[int]
    _LAYOUTS = (BlockLayout, ChannelGroups)

    def __init__(
        self,
        filters: int,
        kernel_size: PerAxis,
        strides: PerAxis = 1,
        padding: Padding = "valid",
        data_format: str | None = None,
        dilation_rate: PerAxis = 1,
        *,
        activation: Any = None,
        use_bias: bool = True,
        layout: BlockLayout | ChannelGroups | None = None,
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
        label, rank = type(self).__name__, self.rank
        arguments = Arguments(label)
        self.filters = integer("filters", filters, 1, owner=label)
        self.kernel_size = tuple(keywords.each_axis(arguments, "kernel_size", kernel_size, rank))
        self.strides = tuple(keywords.each_axis(arguments, "strides", strides, rank))
        spacings = keywords.each_axis(arguments, "dilation_rate", dilation_rate, rank)
        self.dilation_rate = tuple(spacings)
        pads = keywords.padding_of(arguments, padding, rank)
        self.padding = pads if isinstance(pads, str) else tuple(pads)
        data_format = keras.config.image_data_format() if data_format is None else data_format
        self.data_format = arguments.choice("data_format", data_format, keywords.DATA_FORMATS)
        axis = 0 if self._TRANSPOSED else 1
        if layout is not None and layout.shape[axis] != self.filters:
            shape = f"({filters}, channels)" if self._TRANSPOSED else f"(channels, {filters})"
            raise ValueError(
                f"{label}: layout must have shape {shape}, as filters says, got {layout.shape}"
            )
        self.input_spec = keras.InputSpec(ndim=rank + 2)

    def build(self, input_shape: Sequence[Any]) -> None:
        axis = 1 if self.data_format == "channels_first" else -1
        channels = input_shape[axis]
        shape = (self.filters, channels) if self._TRANSPOSED else (channels, self.filters)
        self._build_weights(shape, self.filters, self.kernel_size)
        self.input_spec = keras.InputSpec(ndim=self.rank + 2, axes={axis: channels})

    def call(self, inputs: Any) -> tf.Tensor:
        return self._apply(conv, inputs, **self._keywords())

    def _keywords(self) -> dict[str, Any]:
        return {
            "strides": self.strides,
            "padding": self.padding,
            "dilations": self.dilation_rate,
            "data_format": self.data_format,
        }

    def _axis(self, d: int) -> tuple[int, int, str | tuple[int, int]]:
        """The span of the filter, the stride and the padding."""
        extent = (self.kernel_size[d] - 1) * self.dilation_rate[d] + 1
        padding = self.padding if isinstance(self.padding, str) else tuple(self.padding[d])
        return extent, self.strides[d], padding  # type: ignore[return-value]

    def _output_size(self, size: Size, d: int) -> Size:
        extent, stride, padding = self._axis(d)
        if padding in ("same", "causal"):
            return -(-size // stride)
        padded = size if isinstance(padding, str) else size + sum(padding)
        if padded < extent:
            raise ValueError(
                f"{type(self).__name__}: the filter is larger than the padded image on spatial "
                f"axis {d}: it spans {extent} positions, and the image has {padded}"
            )
        return (padded - extent) // stride + 1

    def compute_output_shape(self, input_shape: Sequence[Any]) -> tuple[Any, ...]:
        first = self.data_format == "channels_first"
        sizes = [
            None if size is None else self._output_size(size, d)
            for d, size in enumerate(input_shape[2:] if first else input_shape[1:-1])
        ]
        batch = input_shape[0]
        return (batch, self.filters, *sizes) if first else (batch, *sizes, self.filters)

    def get_config(self) -> dict[str, Any]:
        names = ("filters", "kernel_size", "strides", "padding", "data_format", "dilation_rate")
        return {**super().get_config(), **{name: getattr(self, name) for name in names}}


class _TransposedConvolution(_Convolution):
    """Its layout is `(filters, channels)`, as the last axes of Keras's kernel are."""

    _TRANSPOSED = True

    def __init__(
        self,
        filters: int,
        kernel_size: PerAxis,
        strides: PerAxis = 1,
        padding: Padding = "valid",
        output_padding: PerAxis | None = None,
        data_format: str | None = None,
        dilation_rate: PerAxis = 1,
        **kwargs: Any,
    ) -> None:
        super().__init__(
            filters, kernel_size, strides, padding, data_format, dilation_rate, **kwargs
        )
        self.output_padding = None
        if output_padding is not None:
            arguments = Arguments(type(self).__name__)
            extras = keywords.each_axis(arguments, "output_padding", output_padding, self.rank, 0)
            if any(extra >= stride for extra, stride in zip(extras, self.strides, strict=True)):
                expected = f"less than the strides {self.strides}"
                raise ValueError(arguments.message("output_padding", expected, output_padding))
            self.output_padding = tuple(extras)

    def call(self, inputs: Any) -> tf.Tensor:
        inputs = keras.ops.convert_to_tensor(inputs, sparse=False)
        given = spatial_sizes(inputs, self.rank, self.data_format)
        sizes = [self._output_size(size, d) for d, size in enumerate(given)]
        return self._apply(conv_transpose, inputs, output_shape=sizes, **self._keywords())

    def _output_size(self, size: Size, d: int) -> Size:
        extent, stride, padding = self._axis(d)
        if self.output_padding is None:
            return keywords.transposed_size(size, extent, stride, padding)
        if isinstance(padding, str):
            last = {"valid": extent, "same": extent % 2, "causal": 1}[padding]
        else:
            last = extent - sum(padding)
        return (size - 1) * stride + last + self.output_padding[d]

    def get_config(self) -> dict[str, Any]:
        return {**super().get_config(), "output_padding": self.output_padding}


@serializable
class BlockSparseConv1D(_Convolution):
    """Keras's `Conv1D`, with a `layout` of shape `(channels, filters)` or a `density`."""

    rank = 1


@serializable
class BlockSparseConv2D(_Convolution):
    """Keras's `Conv2D`, with a `layout` of shape `(channels, filters)` or a `density`."""

    rank = 2


@serializable
class BlockSparseConv3D(_Convolution):
    """Keras's `Conv3D`, with a `layout` of shape `(channels, filters)` or a `density`."""

    rank = 3


@serializable
class BlockSparseConv1DTranspose(_TransposedConvolution):
    """Keras's `Conv1DTranspose`, with a `layout` of shape `(filters, channels)` or a `density`."""

    rank = 1


@serializable
class BlockSparseConv2DTranspose(_TransposedConvolution):
    """Keras's `Conv2DTranspose`, with a `layout` of shape `(filters, channels)` or a `density`."""

    rank = 2


@serializable
class BlockSparseConv3DTranspose(_TransposedConvolution):
    """Keras's `Conv3DTranspose`, with a `layout` of shape `(filters, channels)` or a `density`."""

    rank = 3
