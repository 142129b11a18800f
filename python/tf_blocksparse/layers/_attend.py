"""The step between the projections of Keras's attention layers, on the fused kernel."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Sequence
from typing import Any, NamedTuple

import tensorflow as tf

from tf_blocksparse import _internals
from tf_blocksparse.masks import Causal, Dynamic, Mask, Window
from tf_blocksparse.ops._attention import attention_outputs, sees_a_key
from tf_blocksparse.reference._conv_geometry import Size, sizes_of

MAX_HEAD_SIZE = 256  # of core/attention_args.h


class _Visibility(NamedTuple):
    """What Keras would merge into one boolean for each pair, kept apart."""

    mask: Mask | None
    queries: tf.Tensor | None = None  # [batch, queries]
    keys: tf.Tensor | None = None  # [batch, keys]


def _all_of(*masks: Any) -> Any:
    given = [mask for mask in masks if mask is not None]
    return functools.reduce(operator.and_, given) if given else None


def _booleans(mask: Any) -> tf.Tensor | None:
    return None if mask is None else tf.cast(mask, tf.bool)


def _expanded(pairs: tf.Tensor, rank: int, num_axes: int) -> tf.Tensor:
    """As Keras does, before the axes of the queries and the keys."""
    while pairs.shape.rank < rank:
        pairs = tf.expand_dims(pairs, max(pairs.shape.rank - 2 * num_axes, 0))
    return pairs


def _merged(x: tf.Tensor, *counts: int) -> tf.Tensor:
    """Merges runs of so many axes."""
    sizes = iter(sizes_of(x, 0, x.shape.rank))
    return tf.reshape(x, [math.prod(next(sizes) for _ in range(count)) for count in counts])


def _common_size(tensors: Sequence[tf.Tensor | None], axis: int) -> Size:
    """The size to which these tensors broadcast along an axis."""
    given = [x for x in tensors if x is not None and x.shape[axis] != 1]
    for x in given:
        if x.shape[axis] is not None:
            return x.shape[axis]
    sizes = [sizes_of(x, axis, 1)[0] for x in given] or [1]
    return functools.reduce(lambda size, other: tf.where(size == 1, other, size), sizes)


def _broadcast(x: tf.Tensor, *leading: Size) -> tf.Tensor:
    """Gives the first axes these sizes. It copies nothing if they have them already."""
    count = len(leading)
    if all(isinstance(size, int) for size in leading) and x.shape[:count] == leading:
        return x
    return tf.broadcast_to(x, [*leading, *sizes_of(x, count, x.shape.rank - count)])


class FusedAttention(_internals.AttentionHooks):
    """Stands before one of Keras's attention layers among the bases."""

    def attend_fused(
        self,
        query: tf.Tensor,
        key: tf.Tensor,
        value: tf.Tensor,
        masks: dict[str, Any],
        training: bool | None,
        pattern: Mask | None = None,
        blind_mean: bool = False,
        **options: Any,
    ) -> tf.Tensor:
        """A query that sees no key gives zeros or, with `blind_mean`, the mean of all values."""
        scale, window, dropout = self.keras_settings()
        options["scale"] = scale
        if training and dropout.rate:
            options.update(dropout=dropout.rate, seed=dropout.seed_generator.next())
        rank, axes = query.shape.rank, tuple(getattr(self, "attention_axes", (1,)))
        is_sequence = rank == 4 and axes == (1,)
        if is_sequence:
            if not _can_stay_apart(masks, query):
                masks, window = {"attention_mask": self.keras_mask(query, value, masks)}, None
            query, key, value, seen = _of_sequences(query, key, value, masks, window)
            if options.get("segment_ids") is not None:
                options["segment_ids"] = _for_each_example(options["segment_ids"], query)
        else:
            order = [axis for axis in range(rank - 2) if axis not in axes]
            counts = (len(order), len(axes), 1, 1)
            order += [*axes, rank - 2, rank - 1]
            moved = [tf.transpose(x, order) for x in (query, key, value)]
            pairs = _booleans(self.keras_mask(query, value, masks))
            if pairs is not None:
                pairs = _expanded(pairs, counts[0] + 1 + 2 * len(axes), len(axes))
            batch = [_common_size([*moved, pairs], axis) for axis in range(counts[0])]
            moved = [_broadcast(x, *batch) for x in moved]
            pairs = _of_grids(pairs, moved[0], moved[1], counts)
            seen = _Visibility(None if pairs is None else Dynamic(pairs))
            query, key, value = (_merged(x, *counts) for x in moved)

        mask = _all_of(pattern, seen.mask)
        outputs = attention_outputs(query, key, value, mask, key_mask=seen.keys, **options)
        output, sighted = (
            outputs["output"],
            None if seen.queries is None else seen.queries[..., None],
        )
        blind = tf.zeros([], output.dtype)
        if blind_mean and (mask not in (None, Causal()) or seen.keys is not None):
            sighted = _all_of(sighted, sees_a_key(outputs))
        if blind_mean and sighted is not None:
            blind = tf.cast(
                tf.reduce_mean(tf.cast(value, tf.float32), 1, keepdims=True), output.dtype
            )
        if sighted is not None:
            output = tf.where(sighted[..., None], output, blind)
        if is_sequence:
            return output
        shape = [*sizes_of(moved[0], 0, rank - 1), value.shape[-1]]
        return tf.transpose(tf.reshape(output, shape), [order.index(a) for a in range(rank)])


def _tensors(masks: dict[str, Any]) -> list[tf.Tensor | None]:
    names = "query_mask", "value_mask", "key_mask", "attention_mask"
    return [_booleans(masks.get(name)) for name in names]


def _can_stay_apart(masks: dict[str, Any], query: tf.Tensor) -> bool:
    """Not if a padding mask has an unusual rank, or the masks make several queries out of one."""
    queries, values, keys, pairs = _tensors(masks)
    if any(mask is not None and mask.shape.rank != 2 for mask in (queries, values, keys)):
        return False
    repeats_query = (queries is not None and queries.shape[1] != 1) or (
        pairs is not None and _expanded(pairs, 4, 1).shape[2] != 1
    )
    return not (query.shape[1] == 1 and repeats_query)


def _for_each_example(segment_ids: Any, query: tf.Tensor) -> tf.Tensor:
    ids = tf.convert_to_tensor(segment_ids)
    return _broadcast(ids, *sizes_of(query, 0, 1)) if ids.shape.rank == 2 else ids


def _of_sequences(
    query: tf.Tensor, key: tf.Tensor, value: tf.Tensor, masks: dict[str, Any], window: int | None
) -> tuple[tf.Tensor, tf.Tensor, tf.Tensor, _Visibility]:
    """The query, key and value, broadcast against each other and the masks, and what is seen."""
    queries, values, keys, pairs = _tensors(masks)
    keys = _all_of(values, keys)
    pairs = None if pairs is None else _expanded(pairs, 4, 1)

    batch = _common_size([query, key, value, queries, keys, pairs], 0)
    (length,) = sizes_of(value, 1, 1)
    query, key, value = (_broadcast(x, batch) for x in (query, key, value))
    if query.shape[1] == 1 and pairs is not None:
        query = _broadcast(query, batch, *sizes_of(pairs, 2, 1))
    if key.shape[1] == 1:
        key = _broadcast(key, batch, length)

    # keras-hub passes padding in this shape. As a mask of keys, its tiles can be skipped.
    if pairs is not None and pairs.shape[1:3] == (1, 1):
        keys, pairs = _all_of(keys, pairs[:, 0, 0]), None
    pattern = _all_of(
        Causal() if masks.get("use_causal_mask") else None,
        Window(window - 1, window - 1) if window else None,
        None if pairs is None else Dynamic(pairs),
    )
    keys = None if keys is None else _broadcast(keys, batch, length)
    return query, key, value, _Visibility(pattern, queries, keys)


def _of_grids(
    pairs: tf.Tensor | None, query: tf.Tensor, key: tf.Tensor, counts: Sequence[int]
) -> tf.Tensor | None:
    """Keras's mask, where the batch and the positions each have any number of axes."""
    if pairs is None:
        return None
    batch, positions = counts[:2]
    shape = [*sizes_of(query, 0, batch), *sizes_of(pairs, batch, 1)]
    shape += [*sizes_of(query, batch, positions), *sizes_of(key, batch, positions)]
    return _merged(tf.broadcast_to(pairs, shape), batch, 1, positions, positions)
