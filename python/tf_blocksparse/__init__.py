"""Block-sparse ops and fused norms for TensorFlow. Importing registers the ops."""

import importlib as _importlib
import typing as _typing

from tf_blocksparse import layers, masks
from tf_blocksparse._info import info
from tf_blocksparse._version import __version__
from tf_blocksparse.graph._optimize import optimize
from tf_blocksparse.layouts import BlockLayout, ChannelGroups
from tf_blocksparse.models._convert import accelerate, densify, sparsify
from tf_blocksparse.ops._attention import attention
from tf_blocksparse.ops._conv import conv, conv_transpose
from tf_blocksparse.ops._l2_normalize import l2_normalize
from tf_blocksparse.ops._matmul import grouped_matmul, matmul, sampled_matmul
from tf_blocksparse.ops._norms import NormResult, fused_norm, layer_norm, rms_norm
from tf_blocksparse.ops._packed import PackedWeights, prepack
from tf_blocksparse.ops._portable import portable
from tf_blocksparse.pruning._prune import prune
from tf_blocksparse.training._pruning import BlockPruning
from tf_blocksparse.training._regrowth import BlockRegrowth

__all__ = [
    "BlockLayout",
    "BlockPruning",
    "BlockRegrowth",
    "ChannelGroups",
    "NormResult",
    "PackedWeights",
    "__version__",
    "accelerate",
    "attention",
    "compat",
    "conv",
    "conv_transpose",
    "densify",
    "fused_norm",
    "grouped_matmul",
    "info",
    "l2_normalize",
    "layer_norm",
    "layers",
    "masks",
    "matmul",
    "optimize",
    "portable",
    "prepack",
    "prune",
    "rms_norm",
    "sampled_matmul",
    "sparsify",
]

if _typing.TYPE_CHECKING:
    from tf_blocksparse import compat
else:  # hidden from type checkers, which would accept every name

    def __getattr__(name: str) -> object:
        if name == "compat":
            return _importlib.import_module(f"{__name__}.compat")
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")

    def __dir__() -> list[str]:
        return sorted({*globals(), *__all__})
