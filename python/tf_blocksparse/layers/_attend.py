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
from tf_blocksparse.reference._conv_geometry import sizes_of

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
            (batch,) = sizes_of(key, 0, 1)
            seen = _of_sequences(masks, window, batch, *sizes_of(key, 1, 1))
        else:
            order = [axis for axis in range(rank - 2) if axis not in axes]
            counts = (len(order), len(axes), 1, 1)
            order += [*axes, rank - 2, rank - 1]
            moved = [tf.transpose(x, order) for x in (query, key, value)]
            pairs = _booleans(self.keras_mask(query, value, masks))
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


def _of_sequences(
    masks: dict[str, Any], window: int | None, batch: Any, length: Any
) -> _Visibility:
    queries, values, keys, pairs = (
        _booleans(masks.get(f"{name}_mask")) for name in ("query", "value", "key", "attention")
    )
    keys = _all_of(values, keys)
    if pairs is not None:
        pairs = _expanded(pairs, 4, 1)
        if pairs.shape[1:3] == (1, 1):  # as keras-hub passes padding, whose tiles can be skipped
            keys, pairs = _all_of(keys, pairs[:, 0, 0]), None
    pattern = _all_of(
        Causal() if masks.get("use_causal_mask") else None,
        Window(window - 1, window - 1) if window else None,
        None if pairs is None else Dynamic(pairs),
    )
    keys = None if keys is None else tf.broadcast_to(keys, [batch, length])
    return _Visibility(pattern, queries, keys)


def _of_grids(
    pairs: tf.Tensor | None, query: tf.Tensor, key: tf.Tensor, counts: Sequence[int]
) -> tf.Tensor | None:
    """Keras's mask, where the batch and the positions each have any number of axes."""
    if pairs is None:
        return None
    batch, positions = counts[:2]
    pairs = _expanded(pairs, batch + 1 + 2 * positions, positions)
    shape = [*sizes_of(query, 0, batch), *sizes_of(pairs, batch, 1)]
    shape += [*sizes_of(query, batch, positions), *sizes_of(key, batch, positions)]
    return _merged(tf.broadcast_to(pairs, shape), batch, 1, positions, positions)
