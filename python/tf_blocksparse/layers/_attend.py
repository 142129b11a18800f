"""The step between the projections of Keras's attention layers, on the fused kernel."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Sequence
from typing import Any, NamedTuple

import tensorflow as tf

from tf_blocksparse import _internals
from tf_blocksparse.masks import Causal, Mask, Window
from tf_blocksparse.ops._attention import attention, attention_outputs
from tf_blocksparse.reference._conv_geometry import sizes_of

MAX_HEAD_SIZE = 256  # of core/attention_args.h
# Absorbs any score. It is finite, since `enable_check_numerics` reports an infinity.
_HIDDEN = -1e30


class _Visibility(NamedTuple):
    """What Keras would merge into one boolean for each pair, kept apart."""

    pattern: Mask | None
    queries: tf.Tensor | None = None  # [batch, queries]
    keys: tf.Tensor | None = None  # [batch, keys]
    pairs: tf.Tensor | None = None  # [batch, heads, queries, keys]; any size may be 1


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


def _attend(
    query: tf.Tensor, key: tf.Tensor, value: tf.Tensor, seen: _Visibility, **options: Any
) -> tuple[tf.Tensor, tf.Tensor | None]:
    """Also gives `[batch, queries, heads]`: false where `queries` or `pairs` leaves no key."""
    pattern, queries, keys, pairs = seen
    if pairs is not None:
        options["bias"] = tf.where(pairs, 0.0, _HIDDEN)
        if query.dtype == tf.float64:
            options["bias"] = tf.cast(options["bias"], tf.float64)
    outputs = attention_outputs(query, key, value, pattern, key_mask=keys, **options)
    sighted = None if queries is None else queries[..., None]
    if pairs is not None:
        peaks = tf.transpose(outputs["logsumexp"][..., 0], [0, 2, 1])
        sighted = _all_of(sighted, ~(peaks < _HIDDEN / 2))  # a NaN stays
    return outputs["output"], sighted


def _sees_a_key(seen: _Visibility, query: tf.Tensor, key: tf.Tensor) -> tf.Tensor | None:
    """`[batch, queries, 1]`, under the pattern and the mask of the keys."""
    if seen.pattern in (None, Causal()):
        if seen.keys is None:
            return None
        if seen.pattern is None:
            return tf.reduce_any(seen.keys, 1)[:, None, None]
    queries, keys = (tf.ones([*sizes_of(x, 0, 2), 1, 1]) for x in (query, key))
    return attention(queries, keys, keys, seen.pattern, key_mask=seen.keys)[..., 0] > 0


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
    ) -> tf.Tensor:
        """A query that sees no key gives zeros or, with `blind_mean`, the mean of all values."""
        scale, window, dropout = self.keras_settings()
        options: dict[str, Any] = {"scale": scale}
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
            seen = _Visibility(None, pairs=_of_grids(pairs, moved[0], moved[1], counts))
            query, key, value = (_merged(x, *counts) for x in moved)
        seen = seen._replace(pattern=_all_of(pattern, seen.pattern))

        output, sighted = _attend(query, key, value, seen, **options)
        if blind_mean:
            sighted = _all_of(sighted, _sees_a_key(seen, query, key))
        if sighted is not None:
            blind = tf.zeros([], output.dtype)
            if blind_mean:
                wide = tf.reduce_mean(tf.cast(value, tf.float32), 1, keepdims=True)
                blind = tf.cast(wide, output.dtype)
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
    )
    keys = None if keys is None else tf.broadcast_to(keys, [batch, length])
    return _Visibility(pattern, queries, keys, pairs)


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
