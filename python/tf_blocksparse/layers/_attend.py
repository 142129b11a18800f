"""The step between the projections of Keras's attention layers, on the fused kernel.

Keras merges its masks into one boolean for each pair, broadcasts freely, and can attend over
several axes. The kernel takes `[batch, length, heads, size]` and masks of its own kinds. This
module translates from the one to the other.
"""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import tensorflow as tf

from tf_blocksparse import _internals
from tf_blocksparse.layers._remat import repeating_dropout
from tf_blocksparse.masks import Causal, Dynamic, Mask, Window
from tf_blocksparse.ops._attention import attention_outputs, sees_a_key
from tf_blocksparse.reference._conv_geometry import Size, sizes_of

MAX_HEAD_SIZE = 256  # of core/attention_args.h


class _Visibility(NamedTuple):
    """The masks that Keras would merge into one boolean for each pair, kept apart."""

    mask: Mask | None
    queries: tf.Tensor | None = None  # [batch, queries]
    keys: tf.Tensor | None = None  # [batch, keys]


def _all_of(*masks: Any) -> Any:
    """The `&` of the masks that are not None, or None if there is none."""
    given = [mask for mask in masks if mask is not None]
    return functools.reduce(operator.and_, given) if given else None


def _booleans(mask: Any) -> tf.Tensor | None:
    return None if mask is None else tf.cast(mask, tf.bool)


def _expanded(pairs: tf.Tensor, rank: int, num_axes: int) -> tf.Tensor:
    """Adds axes before those of the queries and keys, as Keras does, until a mask has `rank`."""
    while pairs.shape.rank < rank:
        pairs = tf.expand_dims(pairs, max(pairs.shape.rank - 2 * num_axes, 0))
    return pairs


def _merged(x: tf.Tensor, *counts: int) -> tf.Tensor:
    """Reshapes `x` to one axis for each count, which is made of so many of its axes."""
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
    """A mixin, which comes before one of Keras's attention layers among a class's bases."""

    def rematerialized_call(self, layer_call: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        _, _, dropout = self.keras_settings()
        repeating = repeating_dropout(layer_call, dropout.seed_generator if dropout.rate else None)
        return super().rematerialized_call(repeating, *args, **kwargs)  # type: ignore[misc]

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
        """Attends under Keras's `masks` and under `pattern`. `options` go to the op.

        A query that sees no key gives zeros or, with `blind_mean`, the mean of all values.
        """
        scale, window, dropout = self.keras_settings()
        options["scale"] = scale
        if training and dropout.rate:
            options.update(dropout=dropout.rate, seed=dropout.seed_generator.next())
        rank, axes = query.shape.rank, tuple(getattr(self, "attention_axes", (1,)))
        if rank == 4 and axes == (1,):
            if not _can_stay_apart(masks, query):
                masks, window = {"attention_mask": self.keras_mask(query, value, masks)}, None
            query, key, value, seen = _prepare_sequences(query, key, value, masks, window)
            if options.get("segment_ids") is not None:
                options["segment_ids"] = _for_each_example(options["segment_ids"], query)
            return _attend(query, key, value, seen, pattern, blind_mean, options)

        # The batch axes are merged into one, and so are the attention axes.
        batch_axes = [axis for axis in range(rank - 2) if axis not in axes]
        order = [*batch_axes, *axes, rank - 2, rank - 1]
        counts = (len(batch_axes), len(axes), 1, 1)
        moved = [tf.transpose(x, order) for x in (query, key, value)]
        pairs = _booleans(self.keras_mask(query, value, masks))
        if pairs is not None:
            pairs = _expanded(pairs, len(batch_axes) + 1 + 2 * len(axes), len(axes))
        batch = [_common_size([*moved, pairs], axis) for axis in range(len(batch_axes))]
        moved = [_broadcast(x, *batch) for x in moved]
        pairs = _merge_mask_axes(pairs, moved[0], moved[1], counts)
        seen = _Visibility(None if pairs is None else Dynamic(pairs))
        query, key, value = (_merged(x, *counts) for x in moved)
        output = _attend(query, key, value, seen, pattern, blind_mean, options)
        shape = [*sizes_of(moved[0], 0, rank - 1), value.shape[-1]]
        return tf.transpose(tf.reshape(output, shape), [order.index(a) for a in range(rank)])


def _attend(
    query: tf.Tensor,
    key: tf.Tensor,
    value: tf.Tensor,
    seen: _Visibility,
    pattern: Mask | None,
    blind_mean: bool,
    options: dict[str, Any],
) -> tf.Tensor:
    """Runs the op, and fills in the results of padded queries and of those that see no key."""
    mask = _all_of(pattern, seen.mask)
    outputs = attention_outputs(query, key, value, mask, key_mask=seen.keys, **options)
    output = outputs["output"]
    has_result = None if seen.queries is None else seen.queries[..., None]
    fill = tf.zeros([], output.dtype)
    # The op itself gives zeros for a query that sees no key, so only the mean needs to find those.
    if blind_mean and (mask not in (None, Causal()) or seen.keys is not None):
        has_result = _all_of(has_result, sees_a_key(outputs))
    if has_result is None:
        return output
    if blind_mean:
        mean = tf.reduce_mean(tf.cast(value, tf.float32), 1, keepdims=True)
        fill = tf.cast(mean, output.dtype)
    return tf.where(has_result[..., None], output, fill)


def _mask_tensors(masks: dict[str, Any]) -> list[tf.Tensor | None]:
    names = "query_mask", "value_mask", "key_mask", "attention_mask"
    return [_booleans(masks.get(name)) for name in names]


def _can_stay_apart(masks: dict[str, Any], query: tf.Tensor) -> bool:
    """Whether the masks can go to the op separately, without Keras merging them.

    They cannot if a padding mask has an unusual rank, or if they broadcast one query to several.
    """
    queries, values, keys, pairs = _mask_tensors(masks)
    if any(mask is not None and mask.shape.rank != 2 for mask in (queries, values, keys)):
        return False
    repeats_query = (queries is not None and queries.shape[1] != 1) or (
        pairs is not None and _expanded(pairs, 4, 1).shape[2] != 1
    )
    return not (query.shape[1] == 1 and repeats_query)


def _for_each_example(segment_ids: Any, query: tf.Tensor) -> tf.Tensor:
    ids = tf.convert_to_tensor(segment_ids)
    return _broadcast(ids, *sizes_of(query, 0, 1)) if ids.shape.rank == 2 else ids


def _prepare_sequences(
    query: tf.Tensor, key: tf.Tensor, value: tf.Tensor, masks: dict[str, Any], window: int | None
) -> tuple[tf.Tensor, tf.Tensor, tf.Tensor, _Visibility]:
    """Broadcasts the query, key and value against each other and the masks, and sorts the masks."""
    queries, values, keys, pairs = _mask_tensors(masks)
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


def _merge_mask_axes(
    pairs: tf.Tensor | None, query: tf.Tensor, key: tf.Tensor, counts: Sequence[int]
) -> tf.Tensor | None:
    """Brings Keras's mask to `[batch, heads, queries, keys]` when those have several axes each."""
    if pairs is None:
        return None
    batch, positions = counts[:2]
    shape = [*sizes_of(query, 0, batch), *sizes_of(pairs, batch, 1)]
    shape += [*sizes_of(query, batch, positions), *sizes_of(key, batch, positions)]
    return _merged(tf.broadcast_to(pairs, shape), batch, 1, positions, positions)
