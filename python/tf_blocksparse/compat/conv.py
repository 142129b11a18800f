"""`BlocksparseConv`, its adjoint, and their helpers. Pickles name this module."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, ClassVar

import numpy as np
import tensorflow as tf
from numpy.typing import NDArray

from tf_blocksparse.compat._edges import ConvEdgeBias, conv_edge_bias_init, deconv_edge_bias_init
from tf_blocksparse.compat._tensors import flat, per_channel, shaped, wide_dtype, with_features
from tf_blocksparse.layouts import ChannelGroups
from tf_blocksparse.layouts._geometry import integer
from tf_blocksparse.ops._arguments import Arguments, public_op
from tf_blocksparse.ops._conv import conv, conv_transpose
from tf_blocksparse.reference._common import widen

__all__ = [
    "BlocksparseConv",
    "BlocksparseDeconv",
    "ConvEdgeBias",
    "conv_edge_bias_init",
    "cwise_linear",
    "deconv_edge_bias_init",
]

Sizes = Sequence[int]


class BlocksparseConv:
    """Convolves channels-first images, connecting only the given groups of channels.

    Call the object with the filters first and the images second. A block's filter has the shape
    `[outputs, inputs, *TRS]`. Each tuple of sizes has one to three entries, and a shorter one
    describes the last axes.

    Args:
        BCK: a pair `(input ids, output ids)` for each block. Where blocks share an output, their
            results are added.
        TRS: the sizes of the filter.
        DHW: the sizes of the input.
        MPQ: the sizes of the output, by default as many positions as fit.
        strides: the stride along each axis.
        dilates: the dilation along each axis.
        padding: "SAME" pads both sides of each axis by half the filter's span, rounded down, and
            "VALID" pads nothing. A tuple gives the pad for both sides of each axis.
        debug: is accepted and ignored.

    Raises:
        TypeError: if a channel id or a size is not an integer.
        ValueError: if a channel id or a size is out of range, a block repeats an id, a tuple does
            not have one to three entries, `padding` is unknown, or the filter leaves no output.

    Examples:
        >>> conv = bs.compat.BlocksparseConv([([0], [0]), ([1], [1])], TRS=(3,), DHW=(4,))
        >>> conv.f_shape()
        [2, 1, 1, 3]
        >>> conv(tf.ones(conv.f_shape()), tf.ones([1, 2, 4])).numpy().tolist()
        [[[2.0, 3.0, 3.0, 2.0], [2.0, 3.0, 3.0, 2.0]]]
    """

    # If so, BCK, C, K, DHW and MPQ describe the convolution that this is the adjoint of.
    _ADJOINT: ClassVar[bool] = False

    def __init__(
        self,
        BCK: Iterable[Sequence[Any]],
        TRS: Sizes,
        DHW: Sizes,
        MPQ: Sizes | None = None,
        strides: Sizes = (1, 1, 1),
        dilates: Sizes = (1, 1, 1),
        padding: str | Sizes = "SAME",
        debug: bool = False,
    ) -> None:
        self._op = type(self).__name__
        self._groups = ChannelGroups(BCK)
        if self._ADJOINT:
            swapped = [(outputs, inputs) for inputs, outputs in self._groups._groups]
            self._groups = ChannelGroups(swapped)
        self.BCK = [[ids.tolist() for ids in group] for group in self._groups._groups]
        self.blocks = len(self.BCK)
        self.C, self.K = self._groups.shape
        self.TRS, given = self._three("TRS", TRS), self._three("DHW", DHW)
        self.strides, self.dilates = (
            self._three("strides", strides),
            self._three("dilates", dilates),
        )
        self._taps = self.TRS[-len(TRS) :]
        self._spans = [(s - 1) * d + 1 for s, d in zip(self.TRS, self.dilates, strict=True)]
        self.padding = self._pads(padding)
        if MPQ is None:
            MPQ = self._default_sizes(given)
            if min(MPQ) < 1:
                raise ValueError(
                    f"{self._op}: a filter that spans {self._spans} leaves no output of an image "
                    f"of {given} with padding {self.padding}"
                )
        made = self._three("MPQ", MPQ)
        self.DHW, self.MPQ = (made, given) if self._ADJOINT else (given, made)
        self._sizes = [(len(k), len(c)) for c, k in self.BCK]
        self.sizeF = math.prod(self.TRS) * self._groups.weight_shape[0]
        self.flops = 2 * self.sizeF * math.prod(self.MPQ)

    def _three(self, name: str, sizes: Any, fill: int = 1) -> list[int]:
        """Checks one to three sizes, and fills them up to three on the left."""
        if np.ndim(sizes) != 1 or not 1 <= len(sizes) <= 3:
            raise ValueError(f"{self._op}: {name} must be one to three integers, got {sizes!r}")
        return [fill] * (3 - len(sizes)) + [integer(name, n, fill, owner=self._op) for n in sizes]

    def _pads(self, padding: str | Sizes) -> list[int]:
        if not isinstance(padding, str):
            return self._three("padding", padding, 0)
        rule = Arguments(self._op).choice("padding", padding.upper(), ("SAME", "VALID"))
        return [span // 2 if rule == "SAME" else 0 for span in self._spans]

    def _default_sizes(self, given: Sizes) -> list[int]:
        axes = zip(given, self._spans, self.padding, self.strides, strict=True)
        return [(size + 2 * pad - span) // stride + 1 for size, span, pad, stride in axes]

    def i_shape(self, N: Any) -> list[Any]:
        """Returns the shape of a batch of `N` inputs, with three spatial axes."""
        return [N, self.K, *self.MPQ] if self._ADJOINT else [N, self.C, *self.DHW]

    def o_shape(self, N: Any) -> list[Any]:
        """Returns the shape of a batch of `N` outputs, with three spatial axes."""
        return [N, self.C, *self.DHW] if self._ADJOINT else [N, self.K, *self.MPQ]

    def f_shape(self, block: int | None = None) -> list[int]:
        """Returns the shape of the filter of `block`, or by default that of all the filters.

        The filters are stacked if the blocks all have one size, and otherwise form one flat vector.
        """
        if block is not None:
            return [*self._sizes[block], *self._taps]
        return [self.blocks, *self.f_shape(0)] if len(set(self._sizes)) == 1 else [self.sizeF]

    def collapse_filter(self, F: Sequence[Any], dtype: Any = None) -> NDArray[Any]:
        """Joins the filters of the blocks into one flat NumPy array.

        Args:
            F: one array for each block, of shape `f_shape(block)`.
            dtype: the dtype of the result, by default that of the arrays.

        Returns:
            A vector that the object takes as its filters.

        Raises:
            ValueError: if the number of arrays, or the size of one, is wrong.
        """
        sizes = [math.prod(self.f_shape(block)) for block in range(self.blocks)]
        if (got := [np.size(f) for f in F]) != sizes:
            raise ValueError(f"{self._op}: the filters must have sizes {sizes}, got {got}")
        joined = np.concatenate([np.ravel(f) for f in F])
        return joined.astype(tf.as_dtype(dtype).as_numpy_dtype) if dtype else joined

    def _filter(self, F: Any) -> tf.Tensor:
        F = Arguments(self._op).data("F", F)
        if F.shape.rank == 1:
            return shaped(self._op, "F", F, [self.sizeF])
        shape = self.f_shape()
        if len(shape) > 1 and F.shape.rank == 6:
            shape[3:] = self.TRS
        return shaped(self._op, "F", F, shape)

    def _runs(self, F: tf.Tensor) -> Iterator[tf.Tensor]:
        """Each run of blocks of one size, as `[blocks, K, C, taps]`."""
        runs = itertools.groupby(self._sizes)
        shapes = [(len(list(run)), *size, math.prod(self.TRS)) for size, run in runs]
        sizes = list(map(math.prod, shapes))
        parts = [F] if len(shapes) == 1 else tf.split(F, sizes)
        return map(tf.reshape, parts, shapes)

    def _native_filters(self, F: tf.Tensor, rank: int) -> tf.Tensor:
        taps = self.TRS[-rank:]
        parts = [tf.reshape(tf.transpose(run, [3, 0, 2, 1]), [*taps, -1]) for run in self._runs(F)]
        return tf.concat(parts, -1)

    def _keywords(self, rank: int) -> tuple[dict[str, Any], list[int]]:
        """The keywords of the native op, and how many last positions of each axis no tap reads.

        The native op derives the output's size from the image's, so it must not be given those.
        """
        pads, unread = [], []
        for d in range(3 - rank, 3):
            reach = (self.MPQ[d] - 1) * self.strides[d] + self._spans[d] - self.padding[d]
            pads.append((self.padding[d], max(0, reach - self.DHW[d])))
            unread.append(max(0, self.DHW[d] - reach - self.strides[d] + 1))
        keywords: dict[str, Any] = {
            "strides": self.strides[-rank:],
            "padding": pads,
            "dilations": self.dilates[-rank:],
            "data_format": "channels_first",
        }
        if self._ADJOINT:
            keywords["output_shape"] = np.subtract(self.DHW[-rank:], unread).tolist()
        return keywords, unread

    @public_op
    def __call__(self, F: Any, I: Any) -> tf.Tensor:
        """Applies the filters `F` to the images `I`.

        Args:
            F: the filters, of shape `f_shape()` or flat. They are cast to the dtype of `I`.
            I: the images, of shape `i_shape(N)`. Leading spatial axes may be left out if they have
                size 1 in both the input and the output.

        Returns:
            A tensor of shape `o_shape(N)` and the dtype of `I`, without the axes that `I` left out.

        Raises:
            TypeError: if `F` or `I` is not floating-point.
            ValueError: if `F` or `I` has the wrong shape.
        """
        x = Arguments(self._op).data("I", I)
        rank = 5 if x.shape.rank is None else x.shape.rank
        given, made = self.i_shape(None), self.o_shape(-1)
        # An image of fewer than three spatial axes lacks the leading ones, which have size 1.
        dropped = slice(2, 7 - rank)
        if not 3 <= rank <= 5 or any(size != 1 for size in given[dropped] + made[dropped]):
            raise ValueError(
                f"{self._op}: I must have shape {given}, less any leading sizes that are 1 in both "
                f"it and the output, got {x.shape}"
            )
        x = shaped(self._op, "I", x, given[:2] + given[dropped.stop :])
        x = tf.reshape(x, self.i_shape(-1))
        filters = self._native_filters(tf.cast(self._filter(F), x.dtype), 3)
        keywords, unread = self._keywords(3)
        if self._ADJOINT:
            y = conv_transpose(x, filters, self._groups, **keywords)
            y = tf.pad(y, [(0, n) for n in (0, 0, *unread)]) if any(unread) else y
        else:
            if any(unread):
                read = [slice(None, -count) if count else slice(None) for count in unread]
                x = x[(..., *read)]
            y = conv(x, filters, self._groups, **keywords)
        return tf.reshape(y, made[:2] + made[dropped.stop :])

    def l2_normalize(
        self, F: Any, gain: Any = None, epsilon: float = 1e-12, dtype: Any = np.float32
    ) -> tf.Tensor:
        """Scales the weights of each output of each block to a norm of `gain`.

        Args:
            F: the filters, of shape `f_shape()` or flat.
            gain: one value for each output, in the order in which the blocks list them; by default
                1.
            epsilon: the least value of an output's sum of squares.
            dtype: the dtype of the result.

        Returns:
            The scaled filters, with the shape of `F`.

        Raises:
            TypeError: if `F` or `gain` is not floating-point.
            ValueError: if `F` or `gain` has the wrong size, or there is a gain and blocks share an
                output.
        """
        F = self._filter(F)
        runs = list(self._runs(widen(F)))
        axes = (1, 3) if self._ADJOINT else (2, 3)
        sums = [tf.reduce_sum(tf.square(run), axes, keepdims=True) for run in runs]
        factors = [tf.math.rsqrt(tf.maximum(total, epsilon)) for total in sums]
        if gain is not None:
            side = 0 if self._ADJOINT else 1
            outputs = [channel for group in self.BCK for channel in group[side]]
            if len(set(outputs)) < len(outputs):
                raise ValueError(f"{self._op}: gain needs blocks whose outputs do not overlap")
            gain = flat(self._op, "gain", gain, len(outputs), wide_dtype(F))
            gains = tf.split(gain, [factor.shape.num_elements() for factor in factors])
            factors = [f * tf.reshape(g, f.shape) for f, g in zip(factors, gains, strict=True)]
        parts = [tf.reshape(run * factor, [-1]) for run, factor in zip(runs, factors, strict=True)]
        return tf.cast(tf.reshape(tf.concat(parts, 0), F.shape), dtype)

    def to_native(self, F: Any) -> tuple[ChannelGroups, tf.Tensor, dict[str, Any]]:
        """Converts the filters for `bs.conv`, or those of a deconvolution for `bs.conv_transpose`.

        Call the native op with `(x, filters, layout, **keywords)`. The images `x` are
        channels-first, and have one spatial axis for each size that was given in `TRS`.

        Args:
            F: the filters, of shape `f_shape()` or flat.

        Returns:
            The tuple `(layout, filters, keywords)`.

        Raises:
            TypeError: if `F` is not floating-point.
            ValueError: if `F` has the wrong shape, the images have more axes than `TRS`, or `MPQ`
                leaves positions of the image which no tap reaches. The native ops neither crop nor
                add positions, but calling this object still works with such an `MPQ`.
        """
        rank = len(self._taps)
        keywords, unread = self._keywords(rank)
        if any(unread) or math.prod(self.DHW[:-rank] + self.MPQ[:-rank]) > 1:
            raise ValueError(
                f"{self._op}: no native op of {rank} axes relates the sizes {self.DHW} and "
                f"{self.MPQ} at this padding; give an MPQ that the filter reaches the end of"
            )
        return self._groups, self._native_filters(self._filter(F), rank), keywords


class BlocksparseDeconv(BlocksparseConv):
    """Applies the transpose of a `BlocksparseConv`, and has the same methods.

    A block's filter has the shape `[inputs, outputs, *TRS]`. Each tuple of sizes has one to three
    entries, and a shorter one describes the last axes.

    Args:
        BCK: a pair `(input ids, output ids)` for each block. Where blocks share an output, their
            results are added.
        TRS: the sizes of the filter.
        DHW: the sizes of the input.
        MPQ: the sizes of the output. By default each is
            `size * stride + taps - 2 * pad - taps % 2`.
        strides: the stride along each axis, by which the image grows.
        dilates: the dilation along each axis.
        padding: the padding of the convolution that this transposes, as for `BlocksparseConv`.
        debug: is accepted and ignored.

    Raises:
        TypeError: if a channel id or a size is not an integer.
        ValueError: if a channel id or a size is out of range, a block repeats an id, a tuple does
            not have one to three entries, `padding` is unknown, or the padding leaves no output.

    Examples:
        >>> deconv = bs.compat.BlocksparseDeconv(
        ...     [([0], [0])], TRS=(2,), DHW=(2,), MPQ=(4,), strides=(2,), padding="VALID"
        ... )
        >>> deconv([1.0, 10.0], [[[1.0, 2.0]]]).numpy().tolist()
        [[[1.0, 10.0, 2.0, 20.0]]]
    """

    _ADJOINT = True

    def _default_sizes(self, given: Sizes) -> list[int]:
        axes = zip(given, self.TRS, self.padding, self.strides, strict=True)
        return [size * stride + taps - 2 * pad - taps % 2 for size, taps, pad, stride in axes]


def cwise_linear(
    x: Any,
    gain: Any = None,
    bias: Any = None,
    relu: bool = False,
    bias_first: bool = False,
    use_tf: bool = False,
) -> tf.Tensor:
    """Computes `x * gain + bias`, with one gain and one bias for each channel.

    Args:
        x: the data, with its channels on axis 1.
        gain: one value for each channel, in any shape; by default 1.
        bias: one value for each channel, in any shape; by default 0.
        relu: if True, a ReLU is applied last.
        bias_first: if True, it computes `(x + bias) * gain`.
        use_tf: is accepted and ignored.

    Returns:
        A tensor with the shape and the dtype of `x`.

    Raises:
        TypeError: if `x`, `gain` or `bias` is not floating-point.
        ValueError: if `x` has no axis 1, or `gain` or `bias` has the wrong number of values.

    Examples:
        >>> y = bs.compat.cwise_linear([[1.0, 2.0]], gain=[2.0, 3.0], bias=[-5.0, 1.0])
        >>> y.numpy().tolist()
        [[-3.0, 7.0]]
    """
    x = with_features("cwise_linear", "x", x, 1, None)
    y = widen(x)
    steps = [("gain", gain, tf.multiply), ("bias", bias, tf.add)]
    if bias_first:
        steps.reverse()
    for name, value, apply in steps:
        if value is not None:
            y = apply(y, per_channel("cwise_linear", name, value, y))
    return tf.cast(tf.nn.relu(y) if relu else y, x.dtype)
