"""Settings for every test. The kernel tests run without TensorFlow, so this must not import it."""

import os
from pathlib import Path

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "2")
# Tests that start a process share the GPU with it.
os.environ.setdefault("TF_FORCE_GPU_ALLOW_GROWTH", "true")
# Those processes also import the package from this tree.
_PATHS = [str(Path(__file__).resolve().parents[1] / "python"), os.environ.get("PYTHONPATH")]
os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, _PATHS))
