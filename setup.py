"""Builds the native libraries with CMake, and pins the TensorFlow that they were built against."""

import importlib.metadata
import os
import subprocess
import sys
import sysconfig
from pathlib import Path

from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext

ROOT = Path(__file__).resolve().parent


def tensorflow_requirement() -> str:
    """The distribution and minor version in the build environment, such as tensorflow==2.22.*."""
    for name in ("tensorflow", "tensorflow-cpu"):
        for distribution in importlib.metadata.distributions(name=name):
            major, minor = map(int, distribution.version.split(".")[:2])
            if not (2, 20) <= (major, minor) <= (2, 22):
                sys.exit(f"tf-blocksparse needs TensorFlow 2.20 to 2.22, found {major}.{minor}")
            return f"{name}=={major}.{minor}.*"
    sys.exit("tf-blocksparse is built against TensorFlow: install tensorflow or tensorflow-cpu")


class CMakeBuild(build_ext):  # type: ignore[misc]
    def run(self) -> None:
        in_place = self.inplace or self.editable_mode
        output = (
            ROOT / "python" if in_place else Path(self.build_lib).resolve()
        ) / "tf_blocksparse"
        # An earlier build in this tree may have been for another TensorFlow.
        for stale in output.glob("*.so"):
            stale.unlink()
        options = [f"-DPython_EXECUTABLE={sys.executable}", f"-DTFBS_OUTPUT_DIR={output}"]
        if archs := os.environ.get("TF_BLOCKSPARSE_CUDA_ARCHS"):
            options.append(f"-DTFBS_CUDA_ARCHS={archs}")
        # --fresh, because the cache holds paths into a build environment that pip has deleted.
        configure = ["--fresh", "-S", str(ROOT), "-B", self.build_temp, "-G", "Ninja", *options]
        # The build tools are beside this Python even when its environment is not activated.
        path = os.pathsep.join([os.environ.get("PATH", ""), sysconfig.get_path("scripts")])
        for arguments in (configure, ["--build", self.build_temp]):
            subprocess.run(["cmake", *arguments], check=True, env={**os.environ, "PATH": path})


setup(
    install_requires=[tensorflow_requirement(), "keras>=3.15,<3.17", "numpy", "wrapt"],
    ext_modules=[Extension("tf_blocksparse._native", [])],
    cmdclass={"build_ext": CMakeBuild},
)
