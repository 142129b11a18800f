"""`info`, which reports the versions and the kernels that are in use."""

from typing import Any

import tensorflow as tf

from tf_blocksparse import _library, _native
from tf_blocksparse._version import __version__


def info() -> dict[str, Any]:
    """Says what is installed and in use.

    Returns:
        A dict. `version` and `tensorflow` are the two versions, `cpu_isa` is the build of the CPU
        kernels that runs, `cuda_archs` lists the GPU targets, and `library` is the path to give
        `tf.load_op_library`.

    Examples:
        >>> list(bs.info())
        ['version', 'tensorflow', 'cpu_isa', 'cuda_archs', 'library']
    """
    return {
        "version": __version__,
        "tensorflow": tf.__version__,
        "cpu_isa": _native.cpu_isa(),
        "cuda_archs": _native.cuda_archs(),
        "library": str(_library.PATH),
    }
