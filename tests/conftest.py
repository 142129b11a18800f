"""Settings for every test. The kernel tests run without TensorFlow, so this must not import it."""

import gc
import os
from pathlib import Path

gc.set_threshold(200_000)  # so that few tests collect before they end; see below
os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "2")
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")  # its idle threads spin on the workers' cores
os.environ.setdefault("TF_BLOCKSPARSE_PASSES", "verify")  # checks the graph after each pass
# Tests compile far more than they run. XLA's own passes stay, and only LLVM's are left out.
os.environ.setdefault("XLA_FLAGS", "--xla_backend_optimization_level=0")
# Tests that start a process share the GPU with it.
os.environ.setdefault("TF_FORCE_GPU_ALLOW_GROWTH", "true")
# Those processes also import the package from this tree.
_PATHS = [str(Path(__file__).resolve().parents[1] / "python"), os.environ.get("PYTHONPATH")]
os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, _PATHS))


def pytest_runtest_logfinish():
    """Destroying the models and functions of past tests took a fifth of the time."""
    gc.freeze()
