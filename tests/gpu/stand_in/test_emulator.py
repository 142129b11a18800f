"""The emulator catches planted bugs, and the stand-in keeps to a real driver's limits."""

import ctypes

import ml_dtypes
import numpy as np
import pytest

from kernels.backends import EMULATORS, Emulator, load_native

INPUT = np.arange(256, dtype=np.float32)


def launch(name, bug=0, data=INPUT, *, device=0, reverse=0, opt_in=None, widen=1, **sizes):
    """Runs a kernel of planted.cu, by default as one block of two warps."""
    blocks, threads, shared = {"blocks": 1, "threads": 64, "shared": 1024, **sizes}.values()
    gpu = Emulator(load_native(), device)
    module, function = ctypes.c_void_p(), ctypes.c_void_p()
    gpu.do("cuModuleLoadData", ctypes.byref(module), b"")
    gpu.do("cuModuleGetFunction", ctypes.byref(function), module, f"planted_{name}".encode())
    if opt_in:
        gpu.do("cuFuncSetAttribute", function, 8, opt_in)
    gpu.do("StandInReverseOrder", reverse)
    with gpu.allocate(data.nbytes) as source, gpu.allocate(widen * data.nbytes) as target:
        gpu.write(source, data)
        parameters = (ctypes.c_uint64 * 3)(source, target, bug)
        arguments = ctypes.byref(ctypes.pointer(parameters))
        grid = blocks, 1, 1, threads, 1, 1, shared
        gpu.do("cuLaunchKernel", function, *grid, gpu.stream, arguments, None)
        gpu.do("cuStreamSynchronize", gpu.stream)
        return gpu.read(target, widen * data.nbytes).view(np.float32)


@pytest.mark.parametrize("reverse", [0, 1])
def test_right_kernels_pass(reverse):
    lanes = np.arange(64)
    np.testing.assert_array_equal(launch("barrier", reverse=reverse)[:64], lanes % 32)
    np.testing.assert_array_equal(launch("shuffle", reverse=reverse)[:64], lanes ^ 1)
    np.testing.assert_array_equal(launch("copy", reverse=reverse), INPUT)
    np.testing.assert_array_equal(launch("async_copy", reverse=reverse), INPUT)


def test_a_missing_barrier_shows_in_one_order():
    assert not np.isnan(launch("barrier", bug=1)[:64]).any()
    assert np.isnan(launch("barrier", bug=1, reverse=1)[32:64]).all()


@pytest.mark.parametrize("bug", [1, 2])
def test_a_missing_wait_gives_poison(bug):
    assert np.isnan(launch("async_copy", bug)).all()


def test_a_warpgroup_product_is_poison_until_its_wait():
    np.testing.assert_array_equal(launch("warpgroup", threads=128, shared=2048)[:128], INPUT[:128])
    assert np.isnan(launch("warpgroup", 1, threads=128, shared=2048)[:128]).all()


def test_products_and_sums_are_fused():
    data = np.float32([1 + 2**-13, 1 - 2**-13, -1, 0])
    assert launch("contract", data=data, threads=1)[0] == -(2**-26)


@pytest.mark.parametrize(
    ("name", "bug", "message"),
    [
        ("copy", 1, "illegal address .* thread 63 of block 0 of planted_copy"),
        ("copy", 2, "illegal address .* thread 63"),
        ("copy", 3, "illegal address .* thread 63"),
        ("copy", 4, "misaligned address .*planted.cu"),
        ("shuffle", 1, "deadlock"),
    ],
)
def test_faults(name, bug, message):
    with pytest.raises(RuntimeError, match=f"cuStreamSynchronize .*{message}"):
        launch(name, bug)


def test_overruns_that_reach_no_guard_page():
    with pytest.raises(RuntimeError, match="a write outside shared memory"):
        launch("copy", shared=1008)
    with pytest.raises(RuntimeError, match="at offset 1008 is outside shared memory"):
        launch("async_copy", shared=1008)


@pytest.mark.parametrize(
    "sizes",
    [{"blocks": 0}, {"blocks": 2**31}, {"threads": 257}, {"threads": 1025}, {"shared": 49153}],
    ids=str,
)
def test_launch_limits(sizes):
    with pytest.raises(RuntimeError, match="cuLaunchKernel failed"):
        launch("copy", **sizes)


@pytest.mark.parametrize(("device", "kilobytes"), [(0, 227), (2, 99), (3, 64)])
def test_shared_memory_opt_in(device, kilobytes):
    limit = 1024 * kilobytes
    np.testing.assert_array_equal(launch("copy", device=device, opt_in=limit, shared=limit), INPUT)
    with pytest.raises(RuntimeError, match="cuFuncSetAttribute failed"):
        launch("copy", device=device, opt_in=limit + 1)


@pytest.mark.parametrize("device", EMULATORS.values())
def test_conversions(device):
    """Ties of each format, with its neighbours. Older chips use the product's own rounding."""
    ties = np.arange(2**20, dtype=np.uint32) << 12
    ties = ties[::7]
    special = np.float32([np.inf, -np.inf, np.nan, 65519, 65520, 448, 464, 465, 3.4e38, -0.0])
    round_values = np.arange(2**16, dtype=np.uint32) << 16
    bits = np.concatenate([special.view(np.uint32), ties, round_values, round_values | 0x8000])
    values = np.resize([bits - 1, bits, bits + 1], 3 * (bits.size + -bits.size % 64)).view("f4")
    words = launch("convert", data=values, device=device, widen=4, blocks=values.size // 64)
    half, brain, byte, back = words.view(np.uint32).reshape(-1, 4).T
    with np.errstate(over="ignore", invalid="ignore"):
        for actual, expected in [
            (half.astype(np.uint16).view(np.float16), values.astype(np.float16)),
            (brain.astype(np.uint16).view(ml_dtypes.bfloat16), values.astype(ml_dtypes.bfloat16)),
            (
                byte.astype(np.uint8).view("float8_e4m3fn"),
                values.clip(-448, 448).astype("float8_e4m3fn"),
            ),
            (back.view(np.float32), values.astype(np.float16)),
        ]:
            np.testing.assert_array_equal(actual.astype(np.float32), expected.astype(np.float32))
