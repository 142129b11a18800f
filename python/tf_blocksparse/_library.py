"""Loads the op library, if it was built for the installed TensorFlow."""

from pathlib import Path
from types import ModuleType

import tensorflow as tf

_STEM = "libtf_blocksparse_ops-tf"
_CURE = (
    "To rebuild it for this TensorFlow, run in a copy of its source:\n"
    "    pip install 'setuptools>=77' cmake ninja pybind11 nvidia-cuda-nvrtc-cu12\n"
    "    pip install --no-build-isolation --no-deps --force-reinstall ."
)


def _load() -> tuple[Path, ModuleType]:
    # TensorFlow's C++ interface changes with each minor version, and a mismatch can crash.
    minor = ".".join(tf.__version__.split(".")[:2])
    path = Path(__file__).resolve().with_name(f"{_STEM}{minor}.so")
    if not path.exists():
        built = sorted(other.stem.removeprefix(_STEM) for other in path.parent.glob(f"{_STEM}*.so"))
        state = f"was built for TensorFlow {' and '.join(built)}" if built else "has not been built"
        raise ImportError(
            f"tf-blocksparse {state}, and TensorFlow {tf.__version__} is installed. {_CURE}"
        )
    try:
        return path, tf.load_op_library(str(path))
    except tf.errors.NotFoundError as error:
        raise ImportError(
            f"tf-blocksparse was built for TensorFlow {minor}, but does not load under this build "
            f"of TensorFlow {tf.__version__}: {error.message}\n{_CURE}"
        ) from None


PATH, RAW_OPS = _load()
