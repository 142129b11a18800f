"""Turns a convolution's keywords into the attributes of its op."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from tf_blocksparse.layouts import ChannelGroups
from tf_blocksparse.ops._arguments import Arguments
from tf_blocksparse.ops._signature import Attributes
from tf_blocksparse.reference._conv_geometry import Size, larger, sizes_of, spatial_sizes

DATA_FORMATS = ("channels_last", "channels_first")
_MAX_SIZE = 1 << 30


def _is_sequence(value: Any) -> bool:
    is_array = isinstance(value, np.ndarray) and value.ndim > 0
    return is_array or (isinstance(value, Sequence) and not isinstance(value, str | bytes))


def spatial_rank(
    arguments: Arguments, x: tf.Tensor, filters: tf.Tensor, layout: Any, *per_axis: Any
) -> int:
    """The number of spatial axes, from the first argument that shows it."""
    if x.shape.rank is not None:
        if not 3 <= x.shape.rank <= 5:
            expected = "of rank 3 to 5, with one to three spatial axes"
            raise ValueError(arguments.message("x", expected, f"shape {x.shape.as_list()}"))
        return int(x.shape.rank) - 2
    if filters.shape.rank is not None:
        rank = int(filters.shape.rank) - (1 if isinstance(layout, ChannelGroups) else 3)
        if not 1 <= rank <= 3:
            expected = "[*taps, *layout.weight_shape], with one to three axes of taps"
            raise ValueError(arguments.message("filters", expected, filters.shape.as_list()))
        return rank
    for value in filter(_is_sequence, per_axis):
        return len(value)
    expected = "of known rank, unless strides has an entry for each spatial axis"
    raise ValueError(arguments.message("x or filters", expected, "unknown ranks"))


def each_axis(arguments: Arguments, name: str, value: Any, rank: int, low: int = 1) -> list[int]:
    """Checks an int or a sequence of them, and returns one for each spatial axis."""
    values = value if _is_sequence(value) else [value] * rank
    if len(values) != rank:
        expected = f"an int, or one for each of the {rank} spatial axes"
        raise ValueError(arguments.message(name, expected, repr(value)))
    sizes = [arguments.integer(name, size) for size in values]
    if not all(low <= size <= _MAX_SIZE for size in sizes):
        raise ValueError(arguments.message(name, f"from {low} to {_MAX_SIZE}", repr(value)))
    return sizes


def padding_of(arguments: Arguments, value: Any, rank: int) -> str | list[tuple[int, int]]:
    """Checks a padding, and returns its name in lower case or a pair for each axis."""
    names = ("valid", "same", "causal") if rank == 1 else ("valid", "same")
    if isinstance(value, str) and value.lower() in names:
        return value.lower()
    is_listed = _is_sequence(value) and len(value) == rank
    if is_listed and all(_is_sequence(pair) and len(pair) == 2 for pair in value):
        pairs = [
            (arguments.integer("padding", before), arguments.integer("padding", after))
            for before, after in value
        ]
        if min(map(min, pairs)) < 0:
            raise ValueError(arguments.message("padding", "at least 0", repr(value)))
        return pairs
    expected = (
        f"'valid', 'same', 'causal' (in 1-D), or a (before, after) pair for each of the {rank} "
        "spatial axes"
    )
    raise ValueError(arguments.message("padding", expected, repr(value)))


def padding_attributes(
    arguments: Arguments, padding: str | list[tuple[int, int]], shape: tf.TensorShape, dilation: int
) -> Attributes:
    """The op's "padding" and "pads". Causal padding needs `shape`, which is that of the filters."""
    if padding == "causal":
        if shape.rank == 0 or shape[0] is None:
            expected = "of a known number of taps for causal padding"
            raise ValueError(arguments.message("filters", expected, f"shape {shape}"))
        padding = [(max(shape[0] - 1, 0) * dilation, 0)]
    if isinstance(padding, str):
        return {"padding": "same" if padding == "same" else "explicit", "pads": []}
    return {"padding": "explicit", "pads": [pad for pair in padding for pad in pair]}


def transposed_size(size: Size, extent: Size, stride: int, padding: str | tuple[int, int]) -> Size:
    """The default size of one axis of a transposed convolution, which is Keras's."""
    if padding in ("same", "causal"):
        return size * stride
    padded = (size - 1) * stride + larger(extent, stride)
    return padded if isinstance(padding, str) else padded - sum(padding)


def default_sizes(
    x: tf.Tensor, filters: tf.Tensor, padding: str | list[tuple[int, int]], attributes: Attributes
) -> list[Size]:
    """The spatial sizes of a transposed convolution's result when `output_shape` is not given."""
    strides, dilations = attributes["strides"], attributes["dilations"]
    rank = len(strides)
    sizes = spatial_sizes(x, rank, attributes["data_format"])
    # Filters of too low a rank are for the op to report.
    is_short = filters.shape.rank is not None and filters.shape.rank < rank
    taps = [1] * rank if is_short else sizes_of(filters, 0, rank)
    return [
        transposed_size(
            sizes[d],
            (taps[d] - 1) * dilations[d] + 1,
            strides[d],
            padding if isinstance(padding, str) else padding[d],
        )
        for d in range(rank)
    ]


def given_sizes(arguments: Arguments, value: Any, rank: int) -> list[Size]:
    """Reads `output_shape`, which may be ints or scalar tensors, a vector, or in 1-D one int."""
    name, expected = "output_shape", f"the {rank} spatial sizes, without batch and channels"
    if rank == 1 and isinstance(value, int | np.integer):
        value = [value]
    elif tf.is_tensor(value):
        if not value.shape.is_compatible_with([rank]):
            raise ValueError(arguments.message(name, expected, f"a tensor of shape {value.shape}"))
        value = tf.unstack(tf.ensure_shape(value, [rank]))
    elif isinstance(value, tf.TensorShape):
        value = value.as_list()
    if not _is_sequence(value) or len(value) != rank:
        raise ValueError(arguments.message(name, expected, repr(value)))
    sizes = []
    for size in value:
        if tf.is_tensor(size):
            size = arguments.integers(name, size)
            known = tf.get_static_value(size)
            sizes.append(size if known is None else arguments.integer(name, known))
        else:
            sizes.append(arguments.integer(name, size))
    return sizes


def check_sizes(arguments: Arguments, sizes: Sequence[Size]) -> None:
    """Refuses sizes that no tensor can have. The op checks the rest."""
    known = [size for size in sizes if not tf.is_tensor(size)]
    if any(size < 0 for size in known) or np.prod(np.maximum(known, 1), dtype=float) > _MAX_SIZE:
        expected = f"sizes of at least 0, with at most {_MAX_SIZE} positions"
        raise ValueError(arguments.message("output_shape", expected, list(sizes)))
