from typing import Any

import tensorflow as tf

from tf_blocksparse import _library, _native
from tf_blocksparse._version import __version__


def info() -> dict[str, Any]:
    """What is installed and in use. `library` is the path to give `tf.load_op_library`."""
    return {
        "version": __version__,
        "tensorflow": tf.__version__,
        "cpu_isa": _native.cpu_isa(),
        "cuda_archs": _native.cuda_archs(),
        "library": str(_library.PATH),
    }
