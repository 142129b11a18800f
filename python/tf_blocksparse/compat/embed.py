"""The embedding table."""

from __future__ import annotations

from typing import Any

import tensorflow as tf

from tf_blocksparse.ops._arguments import Arguments

__all__ = ["embedding_lookup"]


def embedding_lookup(
    emb: Any, idx: Any, sort_grad: bool = True, bench: int = 0, use_tf: bool = False
) -> tf.Tensor:
    """Looks up rows of a table. The table's gradient is a dense tensor.

    Args:
        emb: the table, with one row for each id.
        idx: the ids, in any shape.
        sort_grad: is accepted and ignored.
        bench: is accepted and ignored.
        use_tf: is accepted and ignored.

    Returns:
        A tensor with the axes of `idx` and then those of a row, in the dtype of `emb`.

    Raises:
        TypeError: if `emb` is not floating-point, or `idx` does not hold integers.

    Examples:
        >>> bs.compat.embedding_lookup([[1.0, 2.0], [3.0, 4.0]], [1, 1, 0]).numpy().tolist()
        [[3.0, 4.0], [3.0, 4.0], [1.0, 2.0]]
    """
    arguments = Arguments("embedding_lookup")
    table = tf.expand_dims(arguments.data("emb", emb), 0)  # on axis 0 the gradient is sparse
    return tf.squeeze(tf.gather(table, arguments.integers("idx", idx), axis=1), 0)
