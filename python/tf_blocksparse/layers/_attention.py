"""`BlockSparseMultiHeadAttention`."""

from __future__ import annotations

from typing import Any

import keras
import tensorflow as tf

from tf_blocksparse.layers._attend import MAX_HEAD_SIZE, FusedAttention
from tf_blocksparse.layers._saving import serializable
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
class BlockSparseMultiHeadAttention(FusedAttention, keras.layers.MultiHeadAttention):  # type: ignore[misc]
    """`keras.layers.MultiHeadAttention` under a mask, with its arguments, call and weights.

    Keras padding masks, `use_causal_mask` and `attention_mask` narrow `mask` further. A padded
    query, or one that sees no key, gives the output projection's bias. Positions along several
    attention axes count in row-major order.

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
        if isinstance(masks["attention_mask"], Mask):
            raise TypeError(
                f"{_LABEL}: attention_mask must be a tensor; build the layer with mask="
            )
        return self.attend_fused(query, key, value, masks, training, self.mask), None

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
