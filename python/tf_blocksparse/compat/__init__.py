"""The calls of openai/blocksparse, on the native ops and TensorFlow 2."""

from tf_blocksparse.compat import (
    _retired,
    conv,
    embed,
    ewops,
    grads,
    matmul,
    norms,
    optimize,
    transformer,
    utils,
)
from tf_blocksparse.compat.conv import *  # noqa: F403
from tf_blocksparse.compat.embed import *  # noqa: F403
from tf_blocksparse.compat.ewops import *  # noqa: F403
from tf_blocksparse.compat.grads import *  # noqa: F403
from tf_blocksparse.compat.matmul import *  # noqa: F403
from tf_blocksparse.compat.norms import *  # noqa: F403
from tf_blocksparse.compat.optimize import *  # noqa: F403
from tf_blocksparse.compat.transformer import *  # noqa: F403
from tf_blocksparse.compat.utils import *  # noqa: F403

_MODULES = conv, embed, ewops, grads, matmul, norms, optimize, transformer, utils
_retired.explain_in(__name__, *(module.__name__ for module in _MODULES))
_retired.add_modules(__name__)
