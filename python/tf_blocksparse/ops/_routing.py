"""Takes tokens to their experts' groups of rows, and back."""

from typing import Any

import tensorflow as tf


class Routing:
    """Sorts the tokens' choices of expert into the groups of rows that `grouped_matmul` takes.

    No shape depends on the choices. Both directions are gathers, and so are their gradients, so
    none needs a sum in an undefined order. `order` is the choice in each row, `places` the row of
    each choice, and `sizes` the number of rows of each expert.
    """

    def __init__(self, experts: tf.Tensor, num_experts: int) -> None:
        """`experts` is int32 `[tokens, k]`."""
        self._k = experts.shape[1]
        flat = tf.reshape(experts, [-1])
        # This is a stable sort by expert. Each key includes its position, which also matters for
        # speed: the CPU's top_k is a heap, and stays fast only on distinct keys.
        count = tf.size(flat, tf.int64)
        keys = tf.cast(flat, tf.int64) * count + tf.range(count)
        self.order = tf.math.top_k(-keys, tf.size(flat)).indices
        # This inverts the permutation. invert_permutation would have XLA compute its input while
        # compiling, and XLA's scatter_nd takes no size that depends on the data.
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
