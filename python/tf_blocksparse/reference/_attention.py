"""Attention on a list of tiles of scores, all at once, so that it has every derivative.

The list holds the tiles that the mask keeps. XLA must be able to tell its length from shapes, so it
has spare tiles if a length is unknown when tracing, and the mask's whole band if the offset is.
"""

import functools
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from tf_blocksparse.reference._common import Tensors, ensure_shape, pull_back, widen
from tf_blocksparse.reference._dropout import drop
from tf_blocksparse.reference._mask import UNBOUNDED, Node, Program

BLIND = -1  # kBlind of core/attention_args.h
_TILE = 64
_TILES_AT_ONCE = 1024  # while looking for the empty ones
_MAX_OFFSET = 1 << 30  # as in core/visibility.h


class _Axis(NamedTuple):
    """The queries or the keys, cut into tiles. `length` is an int if it is known."""

    length: Any
    tile: int

    @classmethod
    def of(cls, tensor: tf.Tensor) -> "_Axis":
        length = _size(tensor, 1)
        return cls(length, min(max(length, 1), _TILE) if isinstance(length, int) else _TILE)

    @property
    def count(self) -> tf.Tensor:
        return tf.cast((self.length + self.tile - 1) // self.tile, tf.int64)

    def indices(self, tiles: tf.Tensor) -> tf.Tensor:
        """`[tiles, tile]`. The last index stands in for those past the end."""
        return tf.minimum(self._unclipped(tiles), self.length - 1)

    def inside(self, tiles: tf.Tensor) -> tf.Tensor:
        return self._unclipped(tiles) < self.length

    def _unclipped(self, tiles: tf.Tensor) -> tf.Tensor:
        return tiles[:, None] * self.tile + tf.range(self.tile, dtype=tf.int64)


def _size(tensor: tf.Tensor, axis: int) -> Any:
    return tf.shape(tensor, tf.int64)[axis] if tensor.shape[axis] is None else tensor.shape[axis]


def _band_tiles(program: Program, queries: _Axis, keys: _Axis, offset: Any) -> tf.Tensor:
    """The tiles that the mask's band may touch, as `[rows of tiles, width, 2]`.

    The last axis is a tile's row and column. The width does not depend on the offset.
    """
    low, high = program.band()
    width = tf.minimum(keys.count, max(high - low + queries.tile - 1, 0) // keys.tile + 2)
    rows = tf.range(queries.count)[:, None]
    first = tf.clip_by_value(
        (rows * queries.tile + offset + low) // keys.tile, 0, keys.count - width
    )
    columns = first + tf.range(width)
    return tf.stack([rows + tf.zeros_like(columns), columns], -1)


def _tiles(
    program: Program,
    queries: _Axis,
    keys: _Axis,
    offset: tf.Tensor | None,
    unpadded: tf.Tensor | None,
) -> tf.Tensor:
    """The row and the column of each tile of scores that is computed, as `[tiles, 2]`.

    The more is known when tracing, the shorter the list: all tiles, or the mask's band, or a
    bounded number that are chosen as the graph runs, or exactly those that the mask keeps.
    """
    if offset is not None and offset.shape.rank != 0:  # each example's band is elsewhere
        rows, columns = tf.meshgrid(tf.range(queries.count), tf.range(keys.count), indexing="ij")
        return tf.reshape(tf.stack([rows, columns], -1), [-1, 2])
    known = 0 if offset is None else tf.get_static_value(offset)
    if known is None:
        return tf.reshape(_band_tiles(program, queries, keys, _clamp(offset)), [-1, 2])
    start = int(np.clip(known, -_MAX_OFFSET, _MAX_OFFSET))

    @tf.autograph.experimental.do_not_convert  # type: ignore[untyped-decorator]
    def are_used(tiles: tf.Tensor) -> tf.Tensor:
        i, j = queries.indices(tiles[:, 0]) + start, keys.indices(tiles[:, 1])
        return tf.reduce_any(program.keeps(i, j, keys.length, unpadded), [1, 2, 3, 4])

    is_static = isinstance(queries.length, int) and isinstance(keys.length, int)
    if is_static and unpadded is None and tf.compat.v1.executing_eagerly_outside_functions():
        with tf.init_scope(), tf.device("/CPU:0"):
            band = _band_tiles(program, queries, keys, start).numpy().reshape(-1, 2)
            parts = np.array_split(band, len(band) // _TILES_AT_ONCE + 1)
            kept = np.concatenate([part[are_used(part).numpy()] for part in parts])
        return tf.constant(kept)
    band = _band_tiles(program, queries, keys, start)
    tiles = tf.reshape(band, [-1, 2])
    if not program.has_gaps():
        return tiles
    # With a spare row, because map_fn cannot stack no results.
    used = tf.map_fn(are_used, tf.pad(band, [(0, 1), (0, 0), (0, 0)]), fn_output_signature=tf.bool)
    draws = 1 if unpadded is None else _size(unpadded, 0)
    most = program.most_tiles((queries.tile, keys.tile), queries.count, keys.count, start, draws)
    # top_k puts the used tiles first. Any unused ones after them are hidden by the mask anyway.
    count = tf.cast(tf.minimum(most, tf.shape(tiles, tf.int64)[0]), tf.int32)
    _, chosen = tf.math.top_k(tf.cast(tf.reshape(used[:-1], [-1]), tf.float32), count)
    return tf.gather(tiles, chosen)


def _unpadded_lengths(key_mask: tf.Tensor) -> tf.Tensor:
    """Each example's number of keys up to the last one that `key_mask` keeps."""
    ends = tf.cast(key_mask, tf.int64) * tf.range(1, _size(key_mask, 1) + 1, dtype=tf.int64)
    return tf.maximum(tf.reduce_max(ends, 1), 0)


def _refuse_past_table(output: tf.Tensor, positions: int, offset: tf.Tensor) -> tf.Tensor:
    """XLA drops assertions, so the rows that the table lacks also become NaN."""
    at = tf.range(_size(output, 1), dtype=tf.int64) + offset[..., None]
    covered = (at >= 0) & (at < positions)
    message = (
        f"attention: the mask covers query positions 0 to {positions - 1}; make its table cover "
        "every position, got query_offset"
    )
    with tf.control_dependencies([tf.Assert(tf.reduce_all(covered), [message, offset])]):
        one_or_nan = tf.sqrt(2 * tf.cast(covered, output.dtype) - 1)
        return output * one_or_nan[..., None, None]


def _split_finite(tensor: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
    """Splits a tensor into its finite part, and a mark for each row that had anything else.

    The first has zeros in place of NaN and infinities. The mark is 0, or else NaN or +inf.
    """
    finite = tf.where(tf.abs(tensor) <= tensor.dtype.max, tensor, tf.zeros([], tensor.dtype))
    return finite, tf.stop_gradient(tf.reduce_sum(tf.abs(tensor - finite), -1, keepdims=True))


def _clamp(offset: tf.Tensor | None) -> Any:
    return 0 if offset is None else tf.clip_by_value(offset, -_MAX_OFFSET, _MAX_OFFSET)


def _take(tensor: tf.Tensor, indices: tf.Tensor) -> tf.Tensor:
    """`[batch, length, ...]` to `[tiles, batch, tile, ...]`."""
    order = [1, 0, *range(2, tensor.shape.rank + 1)]
    return tf.transpose(tf.gather(tensor, indices, axis=1), order)


def _take_heads(tensor: tf.Tensor, indices: tf.Tensor, heads: Any) -> tf.Tensor:
    """`[batch, length, own heads, size]` to `[tiles, batch, heads, tile, size]`."""
    own = _size(tensor, 2)
    if tensor.shape[2] is None or not isinstance(heads, int) or own != heads:
        tensor = tf.gather(tensor, tf.range(heads, dtype=tf.int64) // (heads // own), axis=2)
    return tf.transpose(_take(tensor, indices), [0, 1, 3, 2, 4])


def _take_bias(bias: tf.Tensor, i: tf.Tensor, j: tf.Tensor) -> tf.Tensor:
    """The tiles of a bias or a tensor mask, as `[tiles, batch or 1, heads or 1, rows, columns]`."""
    shape = tf.concat([tf.ones(4, tf.int64), tf.shape(bias, tf.int64)], 0)[-4:]
    batch, heads, rows, columns = (shape[axis] for axis in range(4))
    index = tf.minimum(i, rows - 1)[:, :, None] * columns + tf.minimum(j, columns - 1)[:, None, :]
    flat = tf.reshape(bias, [batch, heads, rows * columns])
    return tf.transpose(tf.gather(flat, index, axis=2), [2, 0, 1, 3, 4])


def _same_segment(segment_ids: tf.Tensor, at: tf.Tensor, j: tf.Tensor, length: Any) -> tf.Tensor:
    """Whether the queries at the positions `at` and the keys `j` have the same segment id."""
    clipped = tf.maximum(tf.minimum(at, length - 1), 0)
    examples = tf.range(_size(segment_ids, 0), dtype=tf.int64)[:, None]
    own = tf.gather(tf.reshape(segment_ids, [-1]), examples * length + clipped)
    theirs, has_id = _take(segment_ids, j), tf.equal(at, clipped)[..., None]
    return (tf.equal(own[:, :, :, None], theirs[:, :, None, :]) & has_id)[:, :, None]


def _softmax(
    scores: tf.Tensor, kept: tf.Tensor, rows: tf.Tensor, count: tf.Tensor
) -> tuple[tf.Tensor, tf.Tensor]:
    """The weights by tile, and the two terms of the log-sum-exp by row of tiles.

    It makes no infinity, which `enable_check_numerics` would report, and keeps a row's NaN out of
    the pairs that are not kept.
    """
    zero, one, lowest = (tf.constant(n, scores.dtype) for n in (0, 1, scores.dtype.min))
    scores = tf.where(kept, scores, lowest)
    peaks = tf.reduce_max(tf.stop_gradient(scores), -1)
    shift = tf.maximum(tf.math.unsorted_segment_max(peaks, rows, count), lowest)
    weights = tf.where(kept, tf.exp(scores - tf.gather(shift, rows)[..., None]), zero)
    total = tf.math.unsorted_segment_sum(tf.reduce_sum(weights, -1), rows, count)
    blind = tf.equal(total, 0)
    total = tf.where(blind, one, total)
    logarithm = tf.where(blind, tf.constant(BLIND, total.dtype), tf.math.log(total))
    weights = tf.where(kept, weights * tf.gather(1 / total, rows)[..., None], zero)
    return weights, tf.stack([tf.where(blind, zero, shift), logarithm], -1)


def _untile(tensor: tf.Tensor, queries: _Axis) -> tf.Tensor:
    """`[rows of tiles, batch, heads, tile, size]` to `[batch, length, heads, size]`."""
    batch, heads, size = (_size(tensor, axis) for axis in (1, 2, 4))
    shape = [batch, queries.count * queries.tile, heads, size]
    return tf.reshape(tf.transpose(tensor, [1, 0, 3, 2, 4]), shape)[:, : queries.length]


def attention(
    query: tf.Tensor,
    key: tf.Tensor,
    value: tf.Tensor,
    key_mask: tf.Tensor | None = None,
    segment_ids: tf.Tensor | None = None,
    query_offset: tf.Tensor | None = None,
    bias: tf.Tensor | None = None,
    seed: tf.Tensor | None = None,
    keep: tf.Tensor | None = None,
    *,
    mask: bytes,
    scale: float,
    scale_by_size: bool,
    dropout: float,
    soft_cap: float,
) -> Tensors:
    query, key, value = (ensure_shape(x, [None] * 4) for x in (query, key, value))
    program, queries, keys = Program.decode(mask), _Axis.of(query), _Axis.of(key)
    for axis, limit in zip((queries, keys), program.limits(), strict=True):
        if not isinstance(axis.length, int):
            message = f"attention: the mask covers lengths up to {limit}"
            tf.debugging.assert_less_equal(axis.length, tf.constant(limit, tf.int64), message)
    unpadded = None
    if key_mask is not None:
        key_mask = ensure_shape(key_mask, [None] * 2)
        unpadded = _unpadded_lengths(key_mask) if program.counts_padding() else None
    rows, columns = tf.unstack(_tiles(program, queries, keys, query_offset, unpadded), 2, axis=1)
    i, j = queries.indices(rows), keys.indices(columns)
    offsets = tf.cast(_clamp(query_offset), tf.int64)
    # `i` and `j` index the queries and keys of each tile, and `at` has the queries' positions.
    at = i[:, None] + tf.reshape(offsets, [1 if offsets.shape.rank == 0 else -1, 1])

    def dynamic(node: Node) -> tf.Tensor:
        assert keep is not None
        return _take_bias(keep[node.number], i // node.size, j // node.size)

    kept = program.keeps(at, j, keys.length, unpadded, None if keep is None else dynamic)
    kept &= keys.inside(columns)[:, None, None, None]
    if key_mask is not None:
        kept &= _take(key_mask, j)[:, :, None, None]
    if segment_ids is not None:
        kept &= _same_segment(ensure_shape(segment_ids, [None] * 2), at, j, keys.length)

    batch, heads = _size(query, 0), _size(query, 2)
    # A hidden key or value may hold NaN, which a weight of zero would not remove. So the products
    # get only the finite parts, and the rest is added to the scores, where the mask can hide it.
    (key, bad_keys), (value, bad_values) = _split_finite(widen(key)), _split_finite(widen(value))
    pairs = (widen(query), i), (key, j), (value, j), (bad_keys + bad_values, j)
    q, k, v, bad = (_take_heads(*pair, heads) for pair in pairs)
    scores = tf.matmul(q, k, transpose_b=True) * np.array(scale, q.dtype.name)
    if scale_by_size:
        scores /= tf.sqrt(tf.cast(_size(query, 3), scores.dtype))
    if soft_cap:
        cap = np.array(soft_cap, q.dtype.name)
        scores = cap * tf.tanh(scores / cap)
    if bias is not None:
        hides = bias < bias.dtype.min  # -inf, without putting an infinity into the graph
        kept &= ~_take_bias(hides, i, j)
        scores += _take_bias(widen(tf.where(hides, tf.zeros([], bias.dtype), bias)), i, j)
    scores += tf.linalg.matrix_transpose(bad)
    weights, logsumexp = _softmax(scores, kept, rows, queries.count)
    if dropout:
        lines = tf.reshape(tf.range(batch * heads, dtype=tf.int64), [batch, heads, 1, 1])
        index = (lines * queries.length + i[:, None, None, :, None]) * keys.length
        weights = drop(weights, dropout, seed, index + j[:, None, None, None, :])

    sums = tf.math.unsorted_segment_sum(tf.matmul(weights, v), rows, queries.count)
    output = _untile(sums, queries)
    positions = program.limits()[0]
    if query_offset is not None and positions < UNBOUNDED:
        output = _refuse_past_table(output, positions, _clamp(query_offset))
    output.set_shape(query.shape[:3].concatenate(value.shape[3:]))
    return {"output": output, "logsumexp": tf.transpose(_untile(logsumexp, queries), [0, 2, 1, 3])}


def attention_grad(
    doutput: tf.Tensor,
    output: tf.Tensor,
    logsumexp: tf.Tensor,
    bias_grad: bool,
    dlogsumexp: tf.Tensor | None = None,
    **arguments: Any,
) -> Tensors:
    """Recomputes the forward results, so a derivative of this has no term through them."""
    names = [name for name in arguments if name in ("query", "key", "value", "bias")]
    inputs = {name: arguments.pop(name) for name in names}
    seeds = {"output": doutput}
    if dlogsumexp is not None:
        seeds["logsumexp"] = tf.stack([dlogsumexp] * 2, -1)
    gradients = pull_back(functools.partial(attention, **arguments), inputs, seeds)
    return {f"d{name}": widen(tf.convert_to_tensor(g)) for name, g in gradients.items()}
