"""Installs the last commit into new environments. `make test-release` runs this.

A build serves one TensorFlow, so each way to install takes another one, and three builds prove all.
"""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from docs.blocks import python_of

ROOT = Path(__file__).resolve().parents[2]
# As docs/install.md lists them.
BUILD_TOOLS = ["setuptools>=77", "cmake", "ninja", "pybind11", "nvidia-cuda-nvrtc-cu12"]
# The CUDA images do not depend on TensorFlow, so only the first build makes them.
CPU_ONLY = {"TF_BLOCKSPARSE_CUDA_ARCHS": "none"}
# Without a cache, in which pip could find the wheel that it built for another TensorFlow.
AS_INSTALLED = ["--no-build-isolation", "--no-cache-dir"]


class Environment:
    """A virtual environment that sees neither the checkout nor the tools of this process's own."""

    def __init__(self, folder, *requirements):
        assert not folder.is_relative_to(ROOT)
        self.folder = folder
        paths = [path for path in os.get_exec_path() if Path(path).parent != Path(sys.prefix)]
        self.variables = os.environ | {"PATH": os.pathsep.join(paths)}
        del self.variables["PYTHONPATH"]
        subprocess.run([sys.executable, "-m", "venv", folder / "venv"], check=True)
        if requirements:
            self.pip("install", *requirements)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        shutil.rmtree(self.folder / "venv")  # gigabytes

    def python(self, *arguments, cwd=None, **variables):
        command = [self.folder / "venv/bin/python", *arguments]
        subprocess.run(command, cwd=cwd or self.folder, env=self.variables | variables, check=True)

    def pip(self, *arguments, **variables):
        self.python("-m", "pip", *arguments, **variables)

    def check_pin(self, pin):
        self.pip("check")
        code = f"import importlib.metadata as m; assert {pin!r} in m.requires('tf-blocksparse')"
        self.python("-c", code)

    def check_use(self):
        example = python_of(ROOT / "README.md")
        assert example
        (self.folder / "example.py").write_text(example)
        self.python("example.py")
        self.python("-m", "tf_blocksparse")


@pytest.fixture(scope="module")
def oldest(tmp_path_factory):
    requirements = ["tensorflow==2.20.*", "keras==3.15.*", *BUILD_TOOLS]
    with Environment(tmp_path_factory.mktemp("oldest"), *requirements) as environment:
        yield environment


@pytest.fixture(scope="module")
def sdist(oldest):
    """From a clone, where no earlier build has left a list of files."""
    clone = oldest.folder / "clone"
    subprocess.run(["git", "clone", "--quiet", ROOT, clone], check=True)
    oldest.python("-c", "from setuptools import build_meta as b; b.build_sdist('dist')", cwd=clone)
    (archive,) = clone.glob("dist/*.tar.gz")
    return archive


def test_a_git_url_brings_the_newest_tensorflow(tmp_path):
    with Environment(tmp_path, f"git+{ROOT.as_uri()}") as environment:
        environment.check_pin("tensorflow==2.22.*")
        environment.check_use()


def test_the_sdist_beside_the_oldest_tensorflow_and_keras(oldest, sdist):
    oldest.pip("install", *AS_INSTALLED, sdist, **CPU_ONLY)
    oldest.check_pin("tensorflow==2.20.*")
    oldest.check_use()


def test_a_wheel_from_the_sdist_for_tensorflow_cpu(tmp_path, sdist):
    with Environment(tmp_path, "tensorflow-cpu==2.21.*", *BUILD_TOOLS) as builder:
        builder.pip("wheel", "--no-deps", *AS_INSTALLED, sdist, **CPU_ONLY)
    (wheel,) = tmp_path.glob("*.whl")
    with Environment(tmp_path, wheel) as environment:
        environment.check_pin("tensorflow-cpu==2.21.*")
        environment.check_use()
        # The two distributions of a version share their C++ interface.
        environment.pip("uninstall", "--yes", "tensorflow-cpu")
        environment.pip("install", "tensorflow==2.21.*")
        environment.check_use()
