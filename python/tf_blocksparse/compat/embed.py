"""The embedding table."""

from __future__ import annotations

from typing import Any

import tensorflow as tf

from tf_blocksparse.ops._arguments import Arguments

__all__ = ["embedding_lookup"]


def embedding_lookup(
    emb: Any, idx: Any, sort_grad: bool = True, bench: int = 0, use_tf: bool = False
) -> tf.Tensor:
    """The rows `idx` of `emb`, with a dense gradient. The last three have no effect."""
    arguments = Arguments("embedding_lookup")
    table = tf.expand_dims(arguments.data("emb", emb), 0)  # on axis 0 the gradient is sparse
    return tf.squeeze(tf.gather(table, arguments.integers("idx", idx), axis=1), 0)
