"""The convolution layers and their transposes."""

from __future__ import annotations

import inspect
from collections.abc import Sequence
from typing import Any, ClassVar

import keras
import tensorflow as tf

from tf_blocksparse.layers._base import BlockSparseLayer, WithLora
from tf_blocksparse.layers._saving import serializable
from tf_blocksparse.layouts import BlockLayout, ChannelGroups
from tf_blocksparse.layouts._geometry import integer
from tf_blocksparse.ops import _conv_arguments as keywords
from tf_blocksparse.ops._arguments import Arguments
from tf_blocksparse.ops._conv import Padding, PerAxis, conv, conv_transpose
from tf_blocksparse.reference._conv_geometry import Size, spatial_sizes


class _Convolution(BlockSparseLayer):
    """The arguments of Keras's convolutions, and those of `BlockSparseDense`."""

    _RANK: ClassVar[int]
    _LAYOUTS = (BlockLayout, ChannelGroups)

    def __init__(
        self,
        filters: int,
        kernel_size: PerAxis,
        strides: PerAxis = 1,
        padding: Padding = "valid",
        data_format: str | None = None,
        dilation_rate: PerAxis = 1,
        groups: int = 1,
        *args: Any,
        **kwargs: Any,
    ) -> None:
        label, rank = type(self).__name__, self._RANK
        arguments = Arguments(label)
        if groups != 1:
            expected = "1; give a layout from BlockLayout.block_diagonal or ChannelGroups"
            raise ValueError(arguments.message("groups", expected, groups))
        data_format = keras.config.image_data_format() if data_format is None else data_format
        data_format = arguments.choice("data_format", data_format, keywords.DATA_FORMATS)
        # Further positional arguments are those of Keras's layer, from `activation` on.
        names = list(inspect.signature(super(BlockSparseLayer, self).__init__).parameters)
        kwargs = dict(zip(names[names.index("activation") :], args, strict=False), **kwargs)
        # Keras refuses explicit padding, and strides together with dilations. So the padding and
        # the dilations are set only after its `__init__`.
        super().__init__(
            integer("filters", filters, 1, owner=label),
            tuple(keywords.each_axis(arguments, "kernel_size", kernel_size, rank)),
            tuple(keywords.each_axis(arguments, "strides", strides, rank)),
            data_format=data_format,
            **kwargs,
        )
        spacings = keywords.each_axis(arguments, "dilation_rate", dilation_rate, rank)
        self.dilation_rate = tuple(spacings)
        pads = keywords.padding_of(
            arguments, padding.lower() if isinstance(padding, str) else padding, rank
        )
        self.padding = pads if isinstance(pads, str) else tuple(pads)
        layout = self.layout
        if layout is not None and layout.shape[0 if self._TRANSPOSED else 1] != self.filters:
            shape = f"({filters}, channels)" if self._TRANSPOSED else f"(channels, {filters})"
            raise ValueError(
                f"{label}: layout must have shape {shape}, as filters says, got {layout.shape}"
            )

    def call(self, inputs: Any) -> tf.Tensor:
        return self._apply(inputs)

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


class _ForwardConvolution(_Convolution, WithLora):
    def _multiply(self, x: tf.Tensor, bias: Any, activation: str | None) -> tf.Tensor:
        blocks, layout = self.blocks.operands()
        return conv(x, blocks, layout, bias=bias, activation=activation, **self._keywords())

    def _through_adapters(self, x: tf.Tensor, a: tf.Tensor, b: tf.Tensor) -> tf.Tensor:
        one_block = BlockLayout([[1]], tuple(a.shape[-2:]))
        narrow = conv(x, tf.expand_dims(a, -3), one_block, **self._keywords())
        first = self.data_format == "channels_first"
        return tf.einsum("br...,rf->bf..." if first else "...r,rf->...f", narrow, b)


class _TransposedConvolution(_Convolution):
    """Its layout is `(filters, channels)`, as the last axes of Keras's kernel are."""

    _TRANSPOSED = True
    lora_enabled = False

    def __init__(
        self,
        filters: int,
        kernel_size: PerAxis,
        strides: PerAxis = 1,
        padding: Padding = "valid",
        output_padding: PerAxis | None = None,
        data_format: str | None = None,
        dilation_rate: PerAxis = 1,
        *args: Any,
        **kwargs: Any,
    ) -> None:
        super().__init__(
            filters, kernel_size, strides, padding, data_format, dilation_rate, 1, *args, **kwargs
        )
        if output_padding is not None:
            arguments = Arguments(type(self).__name__)
            extras = keywords.each_axis(arguments, "output_padding", output_padding, self.rank, 0)
            if any(extra >= stride for extra, stride in zip(extras, self.strides, strict=True)):
                expected = f"less than the strides {self.strides}"
                raise ValueError(arguments.message("output_padding", expected, output_padding))
            self.output_padding = tuple(extras)

    def _multiply(self, x: tf.Tensor, bias: Any, activation: str | None) -> tf.Tensor:
        given = spatial_sizes(x, self.rank, self.data_format)
        sizes = [self._output_size(size, d) for d, size in enumerate(given)]
        options = {"bias": bias, "activation": activation, **self._keywords()}
        return conv_transpose(x, *self.blocks.operands(), sizes, **options)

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
class BlockSparseConv1D(_ForwardConvolution, keras.layers.Conv1D):  # type: ignore[misc]
    """Keras's `Conv1D` with a block-sparse kernel. Give either `layout` or `density`.

    It takes the arguments of Keras's layer but for `groups`, any `padding` of `bs.conv`, and the
    `density`, `block_size` and `seed` of `BlockSparseDense`, whose attributes and errors it has
    too. `layout` is a `BlockLayout` or `ChannelGroups` of shape `(channels, filters)`.

    Examples:
        >>> layer = bs.layers.BlockSparseConv1D(32, 2, strides=2, density=0.5)
        >>> layer(tf.ones((1, 4, 64))).shape
        TensorShape([1, 2, 32])
    """

    _RANK = 1


@serializable
class BlockSparseConv2D(_ForwardConvolution, keras.layers.Conv2D):  # type: ignore[misc]
    """Keras's `Conv2D` with a block-sparse kernel. Give either `layout` or `density`.

    It takes the arguments of Keras's layer but for `groups`, any `padding` of `bs.conv`, and the
    `density`, `block_size` and `seed` of `BlockSparseDense`, whose attributes and errors it has
    too. `layout` is a `BlockLayout` or `ChannelGroups` of shape `(channels, filters)`.

    Examples:
        >>> layer = bs.layers.BlockSparseConv2D(32, 2, strides=2, density=0.5)
        >>> layer(tf.ones((1, 4, 4, 64))).shape
        TensorShape([1, 2, 2, 32])
    """

    _RANK = 2


@serializable
class BlockSparseConv3D(_ForwardConvolution, keras.layers.Conv3D):  # type: ignore[misc]
    """Keras's `Conv3D` with a block-sparse kernel. Give either `layout` or `density`.

    It takes the arguments of Keras's layer but for `groups`, any `padding` of `bs.conv`, and the
    `density`, `block_size` and `seed` of `BlockSparseDense`, whose attributes and errors it has
    too. `layout` is a `BlockLayout` or `ChannelGroups` of shape `(channels, filters)`.

    Examples:
        >>> layer = bs.layers.BlockSparseConv3D(32, 2, strides=2, density=0.5)
        >>> layer(tf.ones((1, 4, 4, 4, 64))).shape
        TensorShape([1, 2, 2, 2, 32])
    """

    _RANK = 3


@serializable
class BlockSparseConv1DTranspose(_TransposedConvolution, keras.layers.Conv1DTranspose):  # type: ignore[misc]
    """Keras's `Conv1DTranspose` with a block-sparse kernel. Give either `layout` or `density`.

    It takes the arguments of Keras's layer but for `groups`, any `padding` of `bs.conv`, and the
    `density`, `block_size` and `seed` of `BlockSparseDense`, whose attributes and errors it has
    too. `layout` is a `BlockLayout` or `ChannelGroups` of shape `(filters, channels)`.

    Examples:
        >>> layer = bs.layers.BlockSparseConv1DTranspose(32, 2, strides=2, density=0.5)
        >>> layer(tf.ones((1, 4, 64))).shape
        TensorShape([1, 8, 32])
    """

    _RANK = 1


@serializable
class BlockSparseConv2DTranspose(_TransposedConvolution, keras.layers.Conv2DTranspose):  # type: ignore[misc]
    """Keras's `Conv2DTranspose` with a block-sparse kernel. Give either `layout` or `density`.

    It takes the arguments of Keras's layer but for `groups`, any `padding` of `bs.conv`, and the
    `density`, `block_size` and `seed` of `BlockSparseDense`, whose attributes and errors it has
    too. `layout` is a `BlockLayout` or `ChannelGroups` of shape `(filters, channels)`.

    Examples:
        >>> layer = bs.layers.BlockSparseConv2DTranspose(32, 2, strides=2, density=0.5)
        >>> layer(tf.ones((1, 4, 4, 64))).shape
        TensorShape([1, 8, 8, 32])
    """

    _RANK = 2


@serializable
class BlockSparseConv3DTranspose(_TransposedConvolution, keras.layers.Conv3DTranspose):  # type: ignore[misc]
    """Keras's `Conv3DTranspose` with a block-sparse kernel. Give either `layout` or `density`.

    It takes the arguments of Keras's layer but for `groups`, any `padding` of `bs.conv`, and the
    `density`, `block_size` and `seed` of `BlockSparseDense`, whose attributes and errors it has
    too. `layout` is a `BlockLayout` or `ChannelGroups` of shape `(filters, channels)`.

    Examples:
        >>> layer = bs.layers.BlockSparseConv3DTranspose(32, 2, strides=2, density=0.5)
        >>> layer(tf.ones((1, 4, 4, 4, 64))).shape
        TensorShape([1, 8, 8, 8, 32])
    """

    _RANK = 3
