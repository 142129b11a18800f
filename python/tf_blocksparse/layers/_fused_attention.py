"""What `accelerate` makes of Keras's attention layers. Private, but saved models name them.

They keep Keras's names because weight files are keyed by them.
"""

from __future__ import annotations

from typing import Any

import keras
import tensorflow as tf

from tf_blocksparse.layers._attend import MAX_HEAD_SIZE, FusedAttention
from tf_blocksparse.layers._saving import serializable


class _AsKeras(FusedAttention):
    """Gives Keras's results everywhere, and runs its code for what the kernel lacks."""

    dropout: float

    def attend(
        self,
        query: tf.Tensor,
        key: tf.Tensor,
        value: tf.Tensor,
        masks: dict[str, Any],
        training: bool | None,
        scores: bool,
    ) -> tuple[tf.Tensor, tf.Tensor | None]:
        rank = query.shape.rank
        if (
            scores
            or rank < 4
            or query.dtype not in (tf.float32, tf.float16, tf.bfloat16)
            or max(query.shape[-1], value.shape[-1]) > MAX_HEAD_SIZE
            or not self.dropout < 1
        ):
            return self.keras_attend(query, key, value, masks, training, scores)
        # Keras has two code paths. For a query that sees no key, the one that it takes on sequences
        # without dropout gives the mean of the values, and the other gives zeros.
        mean = rank == 4 and not self.dropout
        return self.attend_fused(query, key, value, masks, training, blind_mean=mean), None


@serializable
class MultiHeadAttention(_AsKeras, keras.layers.MultiHeadAttention):  # type: ignore[misc]
    pass


@serializable
class GroupedQueryAttention(_AsKeras, keras.layers.GroupQueryAttention):  # type: ignore[misc]
    pass
