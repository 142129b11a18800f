"""The block-sparse and norm calls of openai/blocksparse, on the native ops."""

from tf_blocksparse.compat import _retired, conv, matmul, norms, optimize, transformer
from tf_blocksparse.compat.conv import (
    BlocksparseConv,
    BlocksparseDeconv,
    ConvEdgeBias,
    conv_edge_bias_init,
    cwise_linear,
    deconv_edge_bias_init,
)
from tf_blocksparse.compat.matmul import BlocksparseMatMul, SparseProj, group_param_grads
from tf_blocksparse.compat.norms import batch_norm, batch_norm_inference, layer_norm
from tf_blocksparse.compat.optimize import blocksparse_l2_decay, blocksparse_norm, blocksparse_prune
from tf_blocksparse.compat.transformer import BlocksparseTransformer

__all__ = [
    "BlocksparseConv",
    "BlocksparseDeconv",
    "BlocksparseMatMul",
    "BlocksparseTransformer",
    "ConvEdgeBias",
    "SparseProj",
    "batch_norm",
    "batch_norm_inference",
    "blocksparse_l2_decay",
    "blocksparse_norm",
    "blocksparse_prune",
    "conv",
    "conv_edge_bias_init",
    "cwise_linear",
    "deconv_edge_bias_init",
    "group_param_grads",
    "layer_norm",
    "matmul",
    "norms",
    "optimize",
    "transformer",
]

_retired.explain_in(__name__, *(m.__name__ for m in (conv, matmul, norms, optimize, transformer)))
_retired.add_modules(__name__)
