"""Keras 3 layers on the native ops."""

from tf_blocksparse.layers._attention import BlockSparseMultiHeadAttention
from tf_blocksparse.layers._dense import BlockSparseDense
from tf_blocksparse.layers._normalization import LayerNormalization, RMSNormalization
from tf_blocksparse.layers._residual import ResidualNormalization

__all__ = [
    "BlockSparseDense",
    "BlockSparseMultiHeadAttention",
    "LayerNormalization",
    "RMSNormalization",
    "ResidualNormalization",
]
