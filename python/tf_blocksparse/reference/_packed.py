"""The products on packed weights and on groups of rows."""

from collections.abc import Sequence

import tensorflow as tf

from tf_blocksparse.layouts._tiling import tiling_of
from tf_blocksparse.reference import _matmul
from tf_blocksparse.reference._common import Tensors, ensure_shape, widen
from tf_blocksparse.reference._conv_geometry import sizes_of
from tf_blocksparse.reference._epilogue import activate

PARTS = ("y", "second", "third")  # the results of a packed product


def packed_matmul(
    x: tf.Tensor,
    tiles: tf.Tensor,
    scales: tf.Tensor | None = None,
    bias: tf.Tensor | None = None,
    steps: tf.Tensor | None = None,
    group_sizes: tf.Tensor | None = None,
    *,
    layout: bytes,
    activation: str,
    parts: Sequence[int],
    plain_parts: int,
    **_: object,
) -> Tensors:
    """Floats in `x` are multiplied as they are: stock ops would gain nothing by quantising them."""
    tiling, x = tiling_of(layout), widen(x)
    if steps is not None:  # x is int8, and these are the scales of its rows
        x *= steps[..., None]
    tiles = tf.cast(tiles if scales is None else tiling.dequantize(tiles, scales), x.dtype)
    if group_sizes is not None:
        weights = tiling.unpack(tiles)
        return grouped_matmul(x, weights, group_sizes, bias, transpose=False, activation=activation)
    blocks = tiling.as_layout()._encoded
    whole = "none" if parts else activation
    results = _matmul.matmul(x, tiles, bias, layout=blocks, transpose=False, activation=whole)
    if not parts:
        return results
    return dict(zip(PARTS, in_parts(results["y"], activation, parts, plain_parts), strict=False))


def in_parts(z: tf.Tensor, activation: str, widths: Sequence[int], plain: int) -> list[tf.Tensor]:
    """The last `plain` parts skip the activation."""
    parts, activated = tf.split(z, list(widths), -1), len(widths) - plain
    return [*(activate(part, activation) for part in parts[:activated]), *parts[activated:]]


class _Batches:
    """Deals the rows into equal batches, each with rows of one group only, for a batched product.

    There are twice as many batches as groups, which is always enough. So the shapes do not depend
    on the groups' sizes, and the work is at most twice what is needed.
    """

    def __init__(self, x: tf.Tensor, sizes: tf.Tensor) -> None:
        (rows,), (groups,) = sizes_of(x, 0, 1), sizes_of(sizes, 0, 1)
        ends = tf.cumsum(sizes)
        is_valid = tf.reduce_all((sizes >= 0) & (sizes <= rows) & (ends <= rows))
        message = "grouped_matmul: group_sizes must not be negative, nor sum past the rows of x"
        with tf.control_dependencies([tf.debugging.Assert(is_valid, [message, sizes])]):
            sizes = tf.identity(sizes)
        height = rows // groups + 1
        counts = (sizes + height - 1) // height
        first_batches, starts = tf.cumsum(counts, exclusive=True), ends - sizes

        def owners(firsts: tf.Tensor, count: object) -> tuple[tf.Tensor, tf.Tensor]:
            """The indices below `count`, and the group of each, given each group's first index."""
            index = tf.range(count, dtype=tf.int64)
            return index, tf.searchsorted(firsts, index, "right", tf.int64) - 1

        batch, self.groups = owners(first_batches, 2 * groups)
        first = (
            tf.gather(starts, self.groups)
            + (batch - tf.gather(first_batches, self.groups)) * height
        )
        sources = first[:, None] + tf.range(height, dtype=tf.int64)
        # What does not exist reads a row of zeros after the last.
        self._sources = tf.where(sources < tf.gather(ends, self.groups)[:, None], sources, rows)
        row, group = owners(starts, rows)
        self.used = row < ends[-1]
        places = tf.gather(first_batches * height - starts, group) + row
        self._places = tf.where(self.used, places, tf.zeros([], tf.int64))

    def deal(self, x: tf.Tensor) -> tf.Tensor:
        """`[rows, features]` to `[batches, height, features]`."""
        return tf.gather(tf.pad(widen(x), [(0, 1), (0, 0)]), self._sources)

    def own(self, by_group: tf.Tensor) -> tf.Tensor:
        """Each batch's weights or bias. A gather on axis 0 would give a sparse gradient."""
        return tf.gather(widen(by_group)[None], self.groups, axis=1)[0]

    def collect(self, batches: tf.Tensor) -> tf.Tensor:
        """Undoes `deal`. The rows past the last group get zeros."""
        rows = tf.gather(tf.reshape(batches, [-1, *sizes_of(batches, 2, 1)]), self._places)
        return tf.where(self.used[:, None], rows, tf.zeros([], rows.dtype))


def grouped_matmul(
    x: tf.Tensor,
    weights: tf.Tensor,
    group_sizes: tf.Tensor,
    bias: tf.Tensor | None = None,
    *,
    transpose: bool,
    activation: str,
    **_: object,
) -> Tensors:
    x = ensure_shape(x, [None, None])
    if weights.shape[0] == 0:
        outputs = weights.shape[1] if transpose else weights.shape[2]
        z = tf.zeros([*sizes_of(x, 0, 1), outputs], x.dtype)
        return {"y": z, "preactivation": z}
    batches = _Batches(x, group_sizes)
    z = tf.matmul(batches.deal(x), batches.own(weights), transpose_b=transpose)
    if bias is not None:
        z += batches.own(bias)[:, None]
    z = batches.collect(z)
    return {"y": activate(z, activation), "preactivation": z}


def grouped_matmul_grad(a: tf.Tensor, b: tf.Tensor, group_sizes: tf.Tensor, **_: object) -> Tensors:
    if group_sizes.shape == [0]:
        return {"weights": tf.zeros([0, *sizes_of(a, 1, 1), *sizes_of(b, 1, 1)], a.dtype)}
    batches = _Batches(a, group_sizes)
    parts = tf.matmul(batches.deal(a), batches.deal(b), transpose_a=True)
    return {"weights": tf.math.unsorted_segment_sum(parts, batches.groups, tf.size(group_sizes))}
