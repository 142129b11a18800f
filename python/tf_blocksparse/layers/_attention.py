"""`BlockSparseMultiHeadAttention`: Keras's attention layer, under one of this package's masks."""

from __future__ import annotations

from typing import Any

import keras
import tensorflow as tf

from tf_blocksparse._internals import GroupedHeads
from tf_blocksparse.layers._attend import MAX_HEAD_SIZE, FusedAttention
from tf_blocksparse.layers._saving import serializable
from tf_blocksparse.layouts._geometry import integer
from tf_blocksparse.masks import Mask
from tf_blocksparse.masks.mask import KINDS

_LABEL = "BlockSparseMultiHeadAttention"

# So that a user's own layer can hold a mask.
for _kind in KINDS.values():
    serializable(_kind)


def _refuse_scores(wanted: bool) -> None:
    if wanted:
        raise ValueError(
            f"{_LABEL} never forms the attention scores, so return_attention_scores must be False. "
            "To see them, give its weights and mask.to_dense(...) to Keras's MultiHeadAttention."
        )


@serializable
class BlockSparseMultiHeadAttention(FusedAttention, GroupedHeads, keras.layers.MultiHeadAttention):  # type: ignore[misc]
    """`keras.layers.MultiHeadAttention` under a mask, with its arguments, call and weights.

    Keras padding masks, `use_causal_mask` and `attention_mask` narrow `mask` further. A padded
    query, or one that sees no key, gives the output projection's bias. Positions along several
    attention axes count in row-major order. A call also takes the `segment_ids` of `bs.attention`,
    and a value from `bs.masks` as its `attention_mask`.

    Args:
        num_heads: the number of heads.
        key_dim: the size of each head's queries and keys, at most 256.
        mask: a value from `bs.masks`, or None to keep every pair.
        num_key_value_heads: divides `num_heads`; consecutive query heads share a key and a value.
        **kwargs: the other arguments of `MultiHeadAttention`.

    Raises:
        TypeError: if `mask` is not a value from `bs.masks`, or has a `Dynamic` in it.
        ValueError: if the numbers of heads disagree, if a head is over 256 wide, or if a call asks
            for the attention scores, which are never formed.

    Examples:
        >>> layer = bs.layers.BlockSparseMultiHeadAttention(4, 16, bs.masks.Window(31))
        >>> x = tf.ones((2, 100, 64))
        >>> layer(x, x).shape
        TensorShape([2, 100, 64])
    """

    def __init__(
        self,
        num_heads: int,
        key_dim: int,
        mask: Mask | None = None,
        *,
        num_key_value_heads: int | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(num_heads, key_dim, **kwargs)
        if not isinstance(mask, Mask | None):
            got = type(mask).__name__
            raise TypeError(f"{_LABEL}: mask must be a value from bs.masks, got {got}")
        if mask is not None and mask._dynamics:
            raise TypeError(
                f"{_LABEL}: a Dynamic mask belongs to one call; pass it as attention_mask"
            )
        shared = num_heads if num_key_value_heads is None else num_key_value_heads
        self.num_key_value_heads = integer("num_key_value_heads", shared, 1, owner=_LABEL)
        if num_heads % shared:
            raise ValueError(
                f"{_LABEL}: num_key_value_heads must divide the {num_heads} heads, got {shared}"
            )
        if mask is not None and mask._heads not in (0, num_heads):
            raise ValueError(
                f"{_LABEL}: mask is for {mask._heads} heads, but num_heads is {num_heads}"
            )
        for name in ("key_dim", "value_dim"):
            if (size := getattr(self, name)) > MAX_HEAD_SIZE:
                raise ValueError(f"{_LABEL}: {name} must be at most {MAX_HEAD_SIZE}, got {size}")
        if not 0 <= self.dropout < 1:
            raise ValueError(f"{_LABEL}: dropout must be in [0, 1), got {self.dropout}")
        self.mask = mask

    def attend(
        self,
        query: tf.Tensor,
        key: tf.Tensor,
        value: tf.Tensor,
        masks: dict[str, Any],
        training: bool | None,
        scores: bool,
    ) -> tuple[tf.Tensor, None]:
        _refuse_scores(scores)
        given, segment_ids = masks["attention_mask"]
        if isinstance(given, Mask):
            pattern: Mask | None = given & self.mask if self.mask else given
            masks = {**masks, "attention_mask": None}
        else:
            pattern = self.mask
            masks = {**masks, "attention_mask": given}
        y = self.attend_fused(query, key, value, masks, training, pattern, segment_ids=segment_ids)
        return y, None

    def call(
        self,
        query: Any,
        value: Any,
        key: Any = None,
        query_mask: Any = None,
        value_mask: Any = None,
        key_mask: Any = None,
        attention_mask: Any = None,
        return_attention_scores: bool = False,
        training: bool | None = None,
        use_causal_mask: bool = False,
        segment_ids: Any = None,
    ) -> Any:
        # Keras hands its `attention_mask` on to `attend` unread, so the ids go with it.
        masks = query_mask, value_mask, key_mask, (attention_mask, segment_ids)
        options = return_attention_scores, training, use_causal_mask
        return super().call(query, value, key, *masks, *options)

    def compute_output_spec(self, *args: Any, segment_ids: Any = None, **kwargs: Any) -> Any:
        spec = super().compute_output_spec(*args, **kwargs)
        _refuse_scores(isinstance(spec, tuple))
        return spec

    def get_config(self) -> dict[str, Any]:
        return {
            **super().get_config(),
            "mask": self.mask and self.mask.get_config(),
            "num_key_value_heads": self.num_key_value_heads,
        }

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> BlockSparseMultiHeadAttention:
        mask = config.get("mask")
        return cls(**{**config, "mask": mask and Mask.from_config(mask)})
