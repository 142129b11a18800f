"""`BlockSparseMultiHeadAttention`."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import keras
import tensorflow as tf

from tf_blocksparse.layers._saving import serializable
from tf_blocksparse.masks import Causal, Mask, Window
from tf_blocksparse.masks.mask import KINDS
from tf_blocksparse.ops._attention import attention

_LABEL = "BlockSparseMultiHeadAttention"
_MAX_HEAD_SIZE = 256  # of core/attention_args.h

# So that a user's own layer can hold a mask.
for _kind in KINDS.values():
    serializable(_kind)


class _Masks(NamedTuple):
    """What Keras would merge into one `[batch, queries, keys]` tensor, kept apart."""

    pattern: Mask | None
    queries: tf.Tensor | None
    keys: tf.Tensor | None
    pairs: tf.Tensor | None


def _both(first: Any, second: Any) -> Any:
    return second if first is None else first if second is None else first & second


def _booleans(mask: Any) -> tf.Tensor | None:
    return None if mask is None else tf.cast(mask, tf.bool)


def _refuse_scores(wanted: bool) -> None:
    if wanted:
        raise ValueError(
            f"{_LABEL} never forms the attention scores, so return_attention_scores must be False. "
            "To see them, give its weights and mask.to_dense(...) to Keras's MultiHeadAttention."
        )


@serializable
class BlockSparseMultiHeadAttention(keras.layers.MultiHeadAttention):  # type: ignore[misc]
    """`keras.layers.MultiHeadAttention` under a mask, with its arguments, call and weights.

    Inputs are `[batch, length, features]`. Keras padding masks, `use_causal_mask` and
    `attention_mask` narrow `mask` further; only `attention_mask` costs memory for each pair. A
    padded query, or one that sees no key, gives the output projection's bias.

    Args:
        num_heads: the number of heads.
        key_dim: the size of each head's queries and keys, at most 256.
        mask: a value from `bs.masks`, or None to keep every pair.
        **kwargs: the other arguments of `MultiHeadAttention`.
    """

    def __init__(
        self, num_heads: int, key_dim: int, mask: Mask | None = None, **kwargs: Any
    ) -> None:
        super().__init__(num_heads, key_dim, **kwargs)
        if not isinstance(mask, Mask | None):
            got = type(mask).__name__
            raise TypeError(f"{_LABEL}: mask must be a value from bs.masks, got {got}")
        if mask is not None and mask._heads not in (0, num_heads):
            raise ValueError(
                f"{_LABEL}: mask is for {mask._heads} heads, but num_heads is {num_heads}"
            )
        for name in ("key_dim", "value_dim"):
            if (size := getattr(self, name)) > _MAX_HEAD_SIZE:
                raise ValueError(f"{_LABEL}: {name} must be at most {_MAX_HEAD_SIZE}, got {size}")
        if not 0 <= self.dropout < 1:
            raise ValueError(f"{_LABEL}: dropout must be in [0, 1), got {self.dropout}")
        if tuple(self.attention_axes or (1,)) not in ((1,), (-2,)):
            raise ValueError(
                f"{_LABEL} attends along axis 1 only, got attention_axes={self.attention_axes}"
            )
        self.mask = mask

    def build(
        self,
        query_shape: Sequence[Any],
        value_shape: Sequence[Any],
        key_shape: Sequence[Any] | None = None,
    ) -> None:
        for name, shape in (("query", query_shape), ("value", value_shape)):
            if len(shape) != 3:
                raise ValueError(
                    f"{_LABEL}: {name} must be [batch, length, features], got shape "
                    f"{tuple(shape)}; reshape it so that the positions lie along one axis"
                )
        super().build(query_shape, value_shape, key_shape)

    def _compute_attention_mask(
        self,
        query: Any,
        value: Any,
        query_mask: Any = None,
        value_mask: Any = None,
        key_mask: Any = None,
        attention_mask: Any = None,
        use_causal_mask: bool = False,
    ) -> _Masks:
        if isinstance(attention_mask, Mask):
            raise TypeError(
                f"{_LABEL}: attention_mask must be a tensor; build the layer with mask="
            )
        pattern = _both(self.mask, Causal() if use_causal_mask else None)
        if window := getattr(self, "_sliding_window", None):  # older Keras has none
            pattern = _both(pattern, Window(window - 1, window - 1))
        keys = _both(_booleans(value_mask), _booleans(key_mask))
        return _Masks(pattern, _booleans(query_mask), keys, _booleans(attention_mask))

    def _compute_attention(
        self,
        query: tf.Tensor,
        key: tf.Tensor,
        value: tf.Tensor,
        attention_mask: _Masks,
        training: bool | None = None,
        return_attention_scores: bool = False,
    ) -> tuple[tf.Tensor, None]:
        _refuse_scores(return_attention_scores)
        pattern, queries, keys, pairs = attention_mask
        zero = tf.zeros([], query.dtype)
        options: dict[str, Any] = {}
        if pairs is not None:
            pairs = pairs[:, None] if pairs.shape.rank == 3 else pairs
            options["bias"] = tf.where(pairs, zero, tf.constant(-math.inf, query.dtype))
        if training and self.dropout:
            options.update(dropout=self.dropout, seed=self._dropout_layer.seed_generator.next())
        output = attention(query, key, value, pattern, key_mask=keys, **options)
        return output if queries is None else tf.where(queries[..., None, None], output, zero), None

    def compute_output_spec(self, *args: Any, **kwargs: Any) -> Any:
        spec = super().compute_output_spec(*args, **kwargs)
        _refuse_scores(isinstance(spec, tuple))
        return spec

    def get_config(self) -> dict[str, Any]:
        return {**super().get_config(), "mask": self.mask and self.mask.get_config()}

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> BlockSparseMultiHeadAttention:
        mask = config.get("mask")
        return cls(**{**config, "mask": mask and Mask.from_config(mask)})
