"""Convolution as gathers and batched products.

TensorFlow's own convolutions will not do: on the CPU they refuse channels-first data, strides with
dilations, and the gradients of groups.
"""

import math
from collections.abc import Iterator, Sequence
from typing import Any

import tensorflow as tf

from tf_blocksparse.reference import _conv_geometry as geometry
from tf_blocksparse.reference._common import Tensors, widen
from tf_blocksparse.reference._conv_geometry import Size, sizes_of, spatial_sizes
from tf_blocksparse.reference._epilogue import activate
from tf_blocksparse.reference._tiles import Tiling, tiling

# Taps are taken in this many parts: each holds its own copy of the image, and adds to the graph.
_PARTS = 9


def conv(
    x: tf.Tensor,
    filters: tf.Tensor,
    bias: tf.Tensor | None = None,
    image: tf.Tensor | None = None,
    *,
    layout: bytes,
    data_format: str,
    activation: str,
    keep_preactivation: bool,
    **options: Any,
) -> Tensors:
    rank, transpose = len(options["strides"]), image is not None
    given = spatial_sizes(x, rank, data_format)
    sizes = sizes_of(image, 0, rank) if transpose else given
    axes = geometry.axes_of(sizes, sizes_of(filters, 0, rank), **options)
    plan = tiling(layout)
    if transpose:
        geometry.check_outputs(axes, given)
        plan = plan.transposed()
    else:
        sizes = [axis.outputs for axis in axes]

    taps = math.prod(axis.taps for axis in axes)
    weights = _with_zeros(tf.transpose(tf.reshape(widen(filters), [taps, plan.weights])))
    sums = [0] * len(plan.batches)
    for part, patches in _patches(x, axes, plan, transpose, data_format):
        for index, (tiles, patch) in enumerate(zip(plan.batches, patches, strict=True)):
            count, width = tiles.outputs.shape
            matrices = tf.transpose(tf.gather(weights[:, part], tiles.weights), [0, 2, 1, 3])
            matrices = tf.reshape(matrices, [count, width, *sizes_of(patch, 1, 1)])
            sums[index] += tf.matmul(matrices, patch)
    z = _collect(sums, [tiles.outputs for tiles in plan.batches], plan.outputs)
    if bias is not None:
        z += tf.reshape(widen(bias), [plan.outputs, 1])

    z = tf.reshape(z, [plan.outputs, *sizes_of(x, 0, 1), *sizes])
    spatial = range(2, rank + 2)
    z = tf.transpose(z, [1, 0, *spatial] if data_format == "channels_first" else [1, *spatial, 0])
    return {"y": activate(z, activation), "preactivation": z}


def conv_filter_grad(
    x: tf.Tensor,
    dy: tf.Tensor,
    filters: tf.Tensor,
    *,
    layout: bytes,
    data_format: str,
    **options: Any,
) -> Tensors:
    rank, plan = len(options["strides"]), tiling(layout)
    sizes = spatial_sizes(x, rank, data_format)
    axes = geometry.axes_of(sizes, sizes_of(filters, 0, rank), **options)
    planes = _planes(dy, rank, plan.outputs, data_format)
    rows = tf.reshape(planes, [plan.outputs + 1, math.prod(sizes_of(planes, 1, 2))])
    upstream = [tf.gather(rows, tiles.outputs) for tiles in plan.batches]
    parts = []
    for part, patches in _patches(x, axes, plan, False, data_format):
        products = []
        for tiles, patch, outputs in zip(plan.batches, patches, upstream, strict=True):
            shape = [*tiles.inputs.shape, part.stop - part.start, tiles.outputs.shape[1]]
            product = tf.reshape(tf.matmul(patch, outputs, transpose_b=True), shape)
            products.append(tf.transpose(product, [0, 1, 3, 2]))
        parts.append(_collect(products, [tiles.weights for tiles in plan.batches], plan.weights))
    return {"dfilters": tf.reshape(tf.transpose(tf.concat(parts, 1)), tf.shape(filters, tf.int64))}


def _with_zeros(rows: tf.Tensor) -> tf.Tensor:
    """An id one past the last reads zeros."""
    return tf.pad(rows, [[0, 1], *[[0, 0]] * (rows.shape.rank - 1)])


def _collect(parts: Sequence[tf.Tensor], ids: Sequence[Any], count: int) -> tf.Tensor:
    """Adds up the rows that have the same id, and drops those with an id one past the last."""
    pairs = zip(parts, ids, strict=True)
    return tf.add_n([tf.math.unsorted_segment_sum(*pair, count + 1) for pair in pairs])[:count]


def _planes(images: tf.Tensor, rank: int, channels: int, data_format: str) -> tf.Tensor:
    """`[channels + 1, batch, positions]`."""
    (batch,) = sizes_of(images, 0, 1)
    positions = math.prod(spatial_sizes(images, rank, data_format))
    if data_format == "channels_first":
        shape, order = [batch, channels, positions], [1, 0, 2]
    else:
        shape, order = [batch, positions, channels], [2, 0, 1]
    return _with_zeros(tf.transpose(tf.reshape(widen(images), shape), order))


def _patches(
    x: tf.Tensor, axes: Sequence[geometry.Axis], plan: Tiling, transpose: bool, data_format: str
) -> Iterator[tuple[slice, list[tf.Tensor]]]:
    """Some taps, with what they read for each batch of tiles: `[tiles, height * taps, rows]`."""
    planes = tf.pad(_planes(x, len(axes), plan.inputs, data_format), [[0, 0], [0, 0], [0, 1]])
    table = geometry.table(axes, transpose)
    rows: Size = sizes_of(x, 0, 1)[0] * sizes_of(table, 1, 1)[0]
    taps = math.prod(axis.taps for axis in axes)
    count = 1 if tf.is_tensor(taps) else min(taps, _PARTS)
    for index in range(count):
        part = slice(taps * index // count, taps * (index + 1) // count)
        shifted = tf.transpose(tf.gather(planes, table[part], axis=2), [0, 2, 1, 3])
        patches = []
        for tiles in plan.batches:
            shape = [len(tiles.inputs), tiles.inputs.shape[1] * (part.stop - part.start), rows]
            patches.append(tf.reshape(tf.gather(shifted, tiles.inputs), shape))
        yield part, patches
