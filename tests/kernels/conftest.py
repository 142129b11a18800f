import zlib
from pathlib import Path

import numpy as np
import pytest

from . import backends


def pytest_addoption(parser):
    parser.addoption(
        "--backends",
        default="cpu",
        help="a list with commas: cpu (every instruction set) or one such as avx2; and any of "
        f"{', '.join(backends.GPUS)}, or else of {', '.join(backends.EMULATORS)}",
    )
    parser.addoption(
        "--every-kernel", action="store_true", help="fail if any CUDA kernel is never launched"
    )
    parser.addoption(
        "--launched", type=Path, help="append each built CUDA kernel's launches to this file"
    )
    parser.addoption("--one-in", type=int, default=1, help="run a fixed sample of the tests")
    parser.addoption(
        "--native-dir", type=Path, default=backends.PACKAGE, help="the folder that holds _native"
    )


def pytest_configure(config):
    config.addinivalue_line("markers", "every_chip: with the emulator, run on its older chips too")
    config.addinivalue_line("markers", "every_dot: with the CPU, run on the plain int8 builds too")
    config.addinivalue_line("markers", "packed: with the CPU, run on the VNNI and AMX builds too")


def pytest_collection_modifyitems(config, items):
    """The census of kernels comes last, and only if it was asked for."""
    census = [item for item in items if item.name == "test_every_kernel_was_launched"]
    rest = [item for item in items if item not in census]
    step = config.getoption("one_in")
    items[:] = [item for item in rest if zlib.crc32(item.name.encode()) % step == 0]
    items += census if config.getoption("every_kernel") else []


def pytest_sessionfinish(session):
    if path := session.config.getoption("launched"):
        native = backends.load_native(session.config.getoption("native_dir"))
        chips = [backends.capability_of(target) for target in native.cuda_archs()]
        with path.open("a") as file:
            for name, (*_, count) in native.cuda_kernels().items():
                if any(native.cuda_runs_on(name, chip) for chip in chips):
                    file.write(f"{name} {count}\n")


def pytest_generate_tests(metafunc):
    if "backend" not in metafunc.fixturenames:
        return
    isas = backends.load_native(metafunc.config.getoption("native_dir")).supported_isas()
    asked = metafunc.config.getoption("backends").split(",")
    names = [name for word in asked for name in (isas if word == "cpu" else [word])]
    if not any(set(names) <= {*isas, *gpus} for gpus in (backends.GPUS, backends.EMULATORS)):
        raise pytest.UsageError(f"--backends cannot be {','.join(asked)} here; see --help")
    if "cpu" in asked and not metafunc.definition.get_closest_marker("packed"):
        names = [name for name in names if name not in backends.PACKED_ONLY_BUILDS]
    if "cpu" in asked and "avx2" in isas and metafunc.definition.get_closest_marker("every_dot"):
        names += backends.PLAIN_BUILDS
    if "emulator" in names and metafunc.definition.get_closest_marker("every_chip"):
        names += [name for name in backends.EMULATORS if name not in names]
    metafunc.parametrize("backend", names, indirect=True)


@pytest.fixture(scope="session")
def native(request):
    return backends.load_native(request.config.getoption("native_dir"))


@pytest.fixture
def backend(request, native):
    major = {"emulator-86": "8", "emulator-75": "7"}.get(request.param)
    if major and not any(f"_{major}" in target for target in native.cuda_archs()):
        pytest.skip(f"TF_BLOCKSPARSE_CUDA_ARCHS left out compute capability {major}")
    chosen = backends.open_backend(native, request.param)
    with chosen.selected():
        yield chosen


@pytest.fixture
def rng(request):
    """Seeded by the test and its case, and the same for every back end."""
    case = getattr(request.node, "callspec", None)
    values = [value for name, value in case.params.items() if name != "backend"] if case else []
    return np.random.default_rng(zlib.crc32(f"{request.node.originalname}{values}".encode()))
