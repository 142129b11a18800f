import zlib
from pathlib import Path

import numpy as np
import pytest

from . import backends


def pytest_addoption(parser):
    parser.addoption(
        "--backends",
        default="cpu",
        help="a list with commas: cpu (every instruction set) or one such as avx2; and either gpu "
        f"or any of {', '.join(backends.EMULATORS)}",
    )
    parser.addoption(
        "--native-dir", type=Path, default=backends.PACKAGE, help="the folder that holds _native"
    )


def pytest_generate_tests(metafunc):
    if "backend" not in metafunc.fixturenames:
        return
    isas = backends.load_native(metafunc.config.getoption("native_dir")).supported_isas()
    asked = metafunc.config.getoption("backends").split(",")
    names = [name for word in asked for name in (isas if word == "cpu" else [word])]
    if not any(set(names) <= {*isas, *gpus} for gpus in (["gpu"], backends.EMULATORS)):
        raise pytest.UsageError(f"--backends cannot be {','.join(asked)} here; see --help")
    metafunc.parametrize("backend", names, indirect=True)


@pytest.fixture(scope="session")
def native(request):
    return backends.load_native(request.config.getoption("native_dir"))


@pytest.fixture
def backend(request, native):
    chosen = backends.open_backend(native, request.param)
    with chosen.selected():
        yield chosen


@pytest.fixture
def rng(request):
    """Seeded by the test and its case, and the same for every back end."""
    case = getattr(request.node, "callspec", None)
    values = [value for name, value in case.params.items() if name != "backend"] if case else []
    return np.random.default_rng(zlib.crc32(f"{request.node.originalname}{values}".encode()))
