"""Takes tokens to their experts' groups of rows, and back."""

from typing import Any

import tensorflow as tf


class Routing:
    """Every shape is static. Both ways are gathers, so no gradient needs an unordered sum."""

    def __init__(self, experts: tf.Tensor, num_experts: int) -> None:
        """`experts` is int32 `[tokens, k]`."""
        self._k = experts.shape[1]
        flat = tf.reshape(experts, [-1])
        # Ties keep their order. The CPU's top_k is a heap, and stays fast only on distinct keys.
        count = tf.size(flat, tf.int64)
        keys = tf.cast(flat, tf.int64) * count + tf.range(count)
        self.order = tf.math.top_k(-keys, tf.size(flat)).indices
        # XLA tries to compute the input of invert_permutation while it compiles, and its scatter_nd
        # takes no size that depends on the data.
        places = tf.math.unsorted_segment_sum(tf.range(tf.size(flat)), self.order, tf.size(flat))
        self.places = tf.reshape(places, [-1, self._k])
        self.sizes = tf.math.unsorted_segment_sum(tf.ones_like(flat, tf.int64), flat, num_experts)

    def dispatch(self, x: tf.Tensor) -> tf.Tensor:
        """`[tokens, width]` to `[tokens * k, width]`, sorted by expert."""
        tokens, places = self.order // self._k, self.places

        @tf.custom_gradient  # type: ignore[untyped-decorator]
        def gather(x: tf.Tensor) -> tuple[tf.Tensor, Any]:
            return tf.gather(x, tokens), lambda dy: tf.reduce_sum(tf.gather(dy, places), 1)

        return gather(x)

    def combine(self, rows: tf.Tensor, shares: tf.Tensor) -> tf.Tensor:
        """The sum of each token's rows, weighted by `shares`, which is `[tokens, k]`."""
        order, places, width = self.order, self.places, rows.shape[1]

        @tf.custom_gradient  # type: ignore[untyped-decorator]
        def gather(rows: tf.Tensor) -> tuple[tf.Tensor, Any]:
            return tf.gather(rows, places), lambda dy: tf.gather(tf.reshape(dy, [-1, width]), order)

        return tf.reduce_sum(gather(rows) * tf.cast(shares, rows.dtype)[..., None], 1)
