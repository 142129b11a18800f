"""`BlocksparseTransformer`. Pickles name this module, so it keeps its path."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np
import tensorflow as tf
from numpy.typing import NDArray

from tf_blocksparse import masks
from tf_blocksparse.compat._dense import (
    clear_bst_constants,
    masked_softmax,
    softmax,
    softmax_cross_entropy,
    top_k,
    transpose_0213,
    transpose_2d,
)
from tf_blocksparse.compat._tensors import scalar, shaped, sizes, wide_dtype
from tf_blocksparse.layouts import BlockLayout
from tf_blocksparse.layouts._geometry import Grid, check_count, integer
from tf_blocksparse.layouts.block_layout import _numbers
from tf_blocksparse.ops._arguments import public_op
from tf_blocksparse.ops._matmul import matmul, sampled_matmul

__all__ = [
    "BlocksparseTransformer",
    "clear_bst_constants",
    "masked_softmax",
    "softmax",
    "softmax_cross_entropy",
    "top_k",
    "transpose_0213",
    "transpose_2d",
]

_OP = "BlocksparseTransformer"
MaskCallback = Callable[[tuple[int, int], int, int, int, int], Any]


class BlocksparseTransformer:
    """Computes block-sparse attention in three steps: scores, a softmax and a weighted sum.

    Queries, keys and values have the shape `[batch, length, heads * size]`. Scores and weights have
    the shape `[batch, heads, blocks, block_size, block_size]`, with the blocks in row-major order.
    The methods that take them raise `TypeError` if one is not floating-point, and `ValueError` if a
    shape does not fit the layout.

    The scores of all examples and heads are the blocks of one block-diagonal matrix, so each
    product is one native op. If the batch size is unknown when tracing, the products loop over the
    examples.

    Args:
        layout: an array of `[query blocks, key blocks]`, with or without a leading axis of 1 or
            `heads`. Any non-zero entry is a block.
        block_size: the side of a block.
        heads: the number of heads, by default the size of the layout's leading axis.
        mask_callback: takes `(block shape, head, query block, key block, block index)`, and gives a
            boolean block that is true where `masked_softmax` keeps a score. If the heads share a
            layout, it is called only for head 0.
        name: the name scope of its products.

    Raises:
        TypeError: if `layout` does not hold numbers, or `block_size` or `heads` is not an integer.
        ValueError: if a size is below 1, `layout` has the wrong shape, it has two axes and `heads`
            is missing, the heads differ in their number of blocks, or `mask_callback` gives the
            wrong shape.

    Examples:
        >>> bst = bs.compat.BlocksparseTransformer([[1, 0], [1, 1]], block_size=2, heads=1)
        >>> q = k = tf.zeros([1, 4, 8])
        >>> weights = bst.softmax(bst.query_key_op(q, k))
        >>> weights.shape.as_list()
        [1, 1, 3, 2, 2]
        >>> y = bst.weight_value_op(weights, [[[1.0], [3.0], [5.0], [7.0]]])
        >>> y[0, :, 0].numpy().round(3).tolist()
        [2.0, 2.0, 4.0, 4.0]
    """

    def __init__(
        self,
        layout: Any,
        block_size: int = 64,
        heads: int | None = None,
        mask_callback: MaskCallback | None = None,
        name: str | None = None,
    ) -> None:
        layout = _numbers(f"{_OP}: layout", layout) != 0
        if layout.ndim == 2 and heads is None:
            raise ValueError(f"{_OP}: a layout that all heads share needs heads")
        layout = layout[None] if layout.ndim == 2 else layout
        if layout.ndim != 3 or not layout.size or len(layout) not in (1, heads or len(layout)):
            raise ValueError(
                f"{_OP}: layout must be [query blocks, key blocks] or have a leading axis of 1 or "
                f"heads, which is {heads}; got shape {layout.shape}"
            )
        counts = layout.sum((1, 2)).tolist()
        if len(set(counts)) > 1:
            raise ValueError(f"{_OP}: each head must have as many blocks, got {counts}")
        self.heads = integer("heads", len(layout) if heads is None else heads, 1, owner=_OP)
        self.blk_size = integer("block_size", block_size, 1, owner=_OP)
        self.blk_shape = (self.blk_size, self.blk_size)
        self.blocks = counts[0]
        self.ctx_blks_q, self.ctx_blks_k = layout.shape[1:]
        self.name = name or _OP
        self._layout = layout
        self._coords = np.argwhere(layout)[:, 1:].reshape(len(layout), self.blocks, 2)
        self._masks = None if mask_callback is None else self._evaluate(mask_callback)
        self._last: tuple[int, BlockLayout] | None = None

    def _evaluate(self, callback: MaskCallback) -> tuple[NDArray[np.bool_], NDArray[np.int32]]:
        """The distinct masks, of which the first is empty, and which one each block has."""
        distinct = {bytes(self.blk_size**2): 0}
        codes = np.zeros(self._coords.shape[:2], np.int32)
        for head, block in np.ndindex(codes.shape):
            mask = np.asarray(callback(self.blk_shape, head, *self.block_coord(block, head), block))
            if mask.shape != self.blk_shape:
                raise ValueError(
                    f"{_OP}: mask_callback must give shape {self.blk_shape}, got {mask.shape}"
                )
            codes[head, block] = distinct.setdefault((mask != 0).tobytes(), len(distinct))
        return np.frombuffer(b"".join(distinct), bool).reshape(-1, *self.blk_shape), codes

    def block_coord(self, block: int, head: int = 0) -> tuple[int, int]:
        """Returns the query block and the key block of the block with that index in `head`."""
        query, key = self._coords[head if len(self._coords) > 1 else 0, block].tolist()
        return query, key

    def _diagonal(self, batch: int) -> BlockLayout:
        """The block-diagonal layout of all examples and heads. The last one made is kept."""
        if (last := self._last) is None or last[0] != batch:
            sides = np.array([self.ctx_blks_q, self.ctx_blks_k])
            check_count(batch * self.heads * self.blocks)
            grid = Grid.of(batch * self.heads * self.blk_size * sides, self.blk_size)
            corners = np.arange(batch * self.heads).reshape(batch, self.heads, 1, 1) * sides
            cells = (corners + self._coords) @ [grid.columns, 1]
            last = self._last = batch, BlockLayout._of(grid, cells.ravel())
        return last[1]

    def _sequence(self, name: str, value: Any, blocks: int, width: int | None = None) -> tf.Tensor:
        x = shaped(_OP, name, value, [None, blocks * self.blk_size, width])
        if sizes(x)[2] is None or sizes(x)[2] % self.heads:
            raise ValueError(
                f"{_OP}: the last size of {name} must be a known multiple of the {self.heads} "
                f"heads, got {sizes(x)[2]}"
            )
        return x

    def _scores(self, name: str, value: Any) -> tf.Tensor:
        return shaped(_OP, name, value, [None, self.heads, self.blocks, *self.blk_shape])

    def _columns(self, x: tf.Tensor) -> tf.Tensor:
        """`[batch, length, heads * size]` to `[size, batch * heads * length]`."""
        batch, length, width = sizes(x)
        size = width // self.heads
        x = tf.transpose(tf.reshape(x, [batch, length, self.heads, size]), [3, 0, 2, 1])
        return tf.reshape(x, [size, batch * self.heads * length])

    def _batched(
        self, name: str | None, product: Callable[..., tf.Tensor], a: tf.Tensor, b: tf.Tensor
    ) -> tf.Tensor:
        """A layout is fixed when tracing, so a batch of unknown size goes example by example."""
        if not a.shape[:1].is_compatible_with(b.shape[:1]):
            raise ValueError(f"{_OP}: the batch sizes must agree, got {a.shape} and {b.shape}")
        with tf.name_scope(name or self.name):
            if sizes(a)[0] is not None and sizes(b)[0] is not None:
                return product(a, b)
            message = f"{_OP}: the batch sizes must agree"
            agree = tf.debugging.assert_equal(tf.shape(a)[0], tf.shape(b)[0], message)
            with tf.control_dependencies([agree]):
                pairs = a[:, None], b[:, None]
            one = public_op(lambda pair: product(*pair)[0])
            return tf.map_fn(one, pairs, fn_output_signature=b.dtype)

    @public_op
    def nt_op(self, a: Any, b: Any, name: str | None = None, bench: int = 0) -> tf.Tensor:
        """Computes the layout's blocks of `a·bᵀ`, for each head.

        Args:
            a: a tensor of `[batch, query length, heads * size]`.
            b: a tensor of `[batch, key length, heads * size]`.
            name: the name scope of this call, by default the object's.
            bench: is accepted and ignored.

        Returns:
            The scores, in the dtype of `a`.
        """

        def product(a: tf.Tensor, b: tf.Tensor) -> tf.Tensor:
            scores = sampled_matmul(self._columns(a), self._columns(b), self._diagonal(sizes(a)[0]))
            return tf.reshape(scores, [sizes(a)[0], self.heads, self.blocks, *self.blk_shape])

        a = self._sequence("the queries", a, self.ctx_blks_q)
        b = self._sequence("the keys", b, self.ctx_blks_k, sizes(a)[2])
        return self._batched(name, product, a, b)

    def _weigh(self, a: Any, b: Any, to_queries: bool, name: str | None) -> tf.Tensor:
        """Sums the rows of `b` with the sparse weights `a`, for each query or for each key."""
        if to_queries:
            source, target = self.ctx_blks_k, self.ctx_blks_q
        else:
            source, target = self.ctx_blks_q, self.ctx_blks_k

        def product(a: tf.Tensor, b: tf.Tensor) -> tf.Tensor:
            (batch, _, width), length = sizes(b), target * self.blk_size
            layout = self._diagonal(batch)
            blocks = tf.reshape(a, layout.weight_shape)
            y = matmul(self._columns(b), blocks, layout, transpose=to_queries)
            y = tf.reshape(y, [width // self.heads, batch, self.heads, length])
            return tf.reshape(tf.transpose(y, [1, 3, 2, 0]), [batch, length, width])

        b = self._sequence("the values", b, source)
        return self._batched(name, product, tf.cast(self._scores("the weights", a), b.dtype), b)

    @public_op
    def nn_op(self, a: Any, b: Any, name: str | None = None, bench: int = 0) -> tf.Tensor:
        """Computes `a·b` for each head, where `a` is block-sparse.

        Args:
            a: the blocks, shaped as the scores. They are cast to the dtype of `b`.
            b: a tensor of `[batch, key length, heads * size]`.
            name: the name scope of this call, by default the object's.
            bench: is accepted and ignored.

        Returns:
            A tensor of `[batch, query length, heads * size]`, in the dtype of `b`.
        """
        return self._weigh(a, b, True, name)

    @public_op
    def tn_op(self, a: Any, b: Any, name: str | None = None, bench: int = 0) -> tf.Tensor:
        """Computes `aᵀ·b` for each head, where `a` is block-sparse.

        Args:
            a: the blocks, shaped as the scores. They are cast to the dtype of `b`.
            b: a tensor of `[batch, query length, heads * size]`.
            name: the name scope of this call, by default the object's.
            bench: is accepted and ignored.

        Returns:
            A tensor of `[batch, key length, heads * size]`, in the dtype of `b`.
        """
        return self._weigh(a, b, False, name)

    def query_key_op(self, q: Any, k: Any, name: str | None = None, bench: int = 0) -> tf.Tensor:
        """Scores each query against the keys of its blocks, as `nt_op` does.

        Args:
            q: the queries.
            k: the keys.
            name: the name scope of this call, by default the object's.
            bench: is accepted and ignored.

        Returns:
            The unscaled scores, in the dtype of `q`.
        """
        return self.nt_op(q, k, name)

    def weight_value_op(self, w: Any, v: Any, name: str | None = None, bench: int = 0) -> tf.Tensor:
        """Sums the values for each query with the given weights, as `nn_op` does.

        Args:
            w: the weights, from `softmax` or `masked_softmax`.
            v: the values.
            name: the name scope of this call, by default the object's.
            bench: is accepted and ignored.

        Returns:
            A tensor of `[batch, query length, heads * size]`, in the dtype of `v`.
        """
        return self.nn_op(w, v, name)

    def softmax(self, x: Any, scale: Any = 1.0, dtype: Any = None) -> tf.Tensor:
        """Takes the softmax of `scale * x` over all the keys of each query's blocks.

        Args:
            x: the scores.
            scale: a number or a scalar tensor that multiplies the scores.
            dtype: the dtype of the result, by default that of `x`.

        Returns:
            The weights, with the shape of `x`.
        """
        return self._softmax(x, scale, [], dtype)

    def masked_softmax(
        self, x: Any, scale: Any = 1.0, autoregress_at_key: Any = None, dtype: Any = None
    ) -> tf.Tensor:
        """Takes the softmax of `scale * x` over the keys that `mask_callback` keeps.

        Args:
            x: the scores.
            scale: a number or a scalar tensor that multiplies the scores.
            autoregress_at_key: the position of a key. From that key on, a query also sees no key
                that comes after itself.
            dtype: the dtype of the result, by default that of `x`.

        Returns:
            The weights, with the shape of `x`. A query that keeps no key has weights of zero.
        """
        kept = [] if self._masks is None else [tf.gather(*self._masks)]
        if autoregress_at_key is not None:
            starts = tf.constant(self._coords * self.blk_size, tf.int64)[..., None]
            query, key = tf.unstack(starts + np.arange(self.blk_size), axis=2)
            query, key = query[..., None], key[..., None, :]
            kept.append((key < tf.cast(autoregress_at_key, tf.int64)) | (key <= query))
        return self._softmax(x, scale, kept, dtype)

    @public_op
    def _softmax(self, x: Any, scale: Any, kept: list[tf.Tensor], dtype: Any) -> tf.Tensor:
        x = self._scores("x", x)
        wide = wide_dtype(x)
        z = tf.cast(x, wide) * scalar(scale, wide)
        for mask in kept:
            z = tf.where(mask, z, tf.constant(-np.inf, wide))
        # For each head and block, its row of blocks, counted over all heads.
        first_rows = np.arange(self.heads)[:, None] * self.ctx_blks_q
        rows = (first_rows + self._coords[..., 0]).astype(np.int32)

        def over_rows(within: Any, between: Any, values: tf.Tensor) -> tf.Tensor:
            """Reduces each query's values, first within each block and then between its blocks."""
            parts = tf.transpose(within(values, -1), [1, 2, 0, 3])
            whole = tf.transpose(between(parts, rows, self.heads * self.ctx_blks_q), [1, 0, 2])
            return tf.gather(whole, rows, axis=1)[..., None]

        top = over_rows(tf.reduce_max, tf.math.unsorted_segment_max, tf.stop_gradient(z))
        weights = tf.exp(z - tf.maximum(top, wide.min))
        total = over_rows(tf.reduce_sum, tf.math.unsorted_segment_sum, weights)
        # A row's largest weight is 1, so only an empty row has a smaller total.
        return tf.cast(weights * (1 / tf.maximum(total, 0.5)), dtype or x.dtype)

    def to_native(self) -> masks.Mask:
        """Returns the mask with which `bs.attention` equals the three steps with `masked_softmax`.

        Call `bs.attention` on tensors of shape `[batch, length, heads, size]`, with the same
        `scale`. That does all of attention in one pass, and stores no scores.
        """
        per_head = [self._head_mask(head) for head in range(len(self._layout))]
        return per_head[0] if len(per_head) == 1 else masks.PerHead(per_head)

    def _head_mask(self, head: int) -> masks.Mask:
        layout, size = self._layout[head], self.blk_size
        if self._masks is None:
            return masks.Blocks(layout, size)
        distinct, codes = self._masks
        table = np.zeros(layout.shape, np.int32)
        table[layout] = codes[head]
        return masks.FromFunction(
            lambda i, j: distinct[table[i // size, j // size], i % size, j % size],
            (self.ctx_blks_q * size, self.ctx_blks_k * size),
        )
