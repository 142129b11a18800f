"""Keras 3 layers on the native ops."""

from tf_blocksparse.layers._attention import BlockSparseMultiHeadAttention
from tf_blocksparse.layers._conv import (
    BlockSparseConv1D,
    BlockSparseConv1DTranspose,
    BlockSparseConv2D,
    BlockSparseConv2DTranspose,
    BlockSparseConv3D,
    BlockSparseConv3DTranspose,
)
from tf_blocksparse.layers._dense import BlockSparseDense
from tf_blocksparse.layers._experts import MixtureOfExperts
from tf_blocksparse.layers._normalization import LayerNormalization, RMSNormalization
from tf_blocksparse.layers._residual import ResidualNormalization

__all__ = [
    "BlockSparseConv1D",
    "BlockSparseConv1DTranspose",
    "BlockSparseConv2D",
    "BlockSparseConv2DTranspose",
    "BlockSparseConv3D",
    "BlockSparseConv3DTranspose",
    "BlockSparseDense",
    "BlockSparseMultiHeadAttention",
    "LayerNormalization",
    "MixtureOfExperts",
    "RMSNormalization",
    "ResidualNormalization",
]
