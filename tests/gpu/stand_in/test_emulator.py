"""The emulator catches planted bugs, and the stand-in keeps to a real driver's limits."""

import ctypes
import functools

import ml_dtypes
import numpy as np
import pytest

from kernels.backends import EMULATORS, Emulator, load_native

from . import programs

INPUT = np.arange(256, dtype=np.float32)
TARGETS = {0: "compute_90a", 2: "compute_80", 3: "compute_75"}  # by device


@functools.cache
def planted(device):
    return programs.compile_cuda("planted.cu", TARGETS[device])


def launch(name, bug=0, data=INPUT, *, device=0, reverse=0, opt_in=None, widen=1, **sizes):
    """Runs a kernel of planted.cu, by default as one block of two warps."""
    gpu = Emulator(load_native(), device)
    function = programs.load(gpu, planted(device), f"planted_{name}")
    if opt_in:
        gpu.do("cuFuncSetAttribute", function, 8, opt_in)
    gpu.do("StandInReverseOrder", reverse)
    with gpu.allocate(data.nbytes) as source, gpu.allocate(widen * data.nbytes) as target:
        gpu.write(source, data)
        parameters = (ctypes.c_uint64 * 3)(source, target, bug)
        programs.launch(gpu, function, [parameters], **{"threads": 64, "shared": 1024, **sizes})
        return gpu.read(target, widen * data.nbytes).view(np.float32)


@pytest.mark.parametrize("reverse", [0, 1])
def test_right_kernels_pass(reverse):
    lanes = np.arange(64)
    np.testing.assert_array_equal(launch("barrier", reverse=reverse)[:64], lanes % 32)
    np.testing.assert_array_equal(launch("shuffle", reverse=reverse)[:64], lanes ^ 1)
    np.testing.assert_array_equal(launch("exchange", reverse=reverse)[:64], lanes ^ 1)
    np.testing.assert_array_equal(launch("copy", reverse=reverse), INPUT)
    np.testing.assert_array_equal(launch("async_copy", reverse=reverse), INPUT)


def test_a_missing_barrier_shows_in_one_order():
    assert not np.isnan(launch("barrier", bug=1)[:64]).any()
    assert np.isnan(launch("barrier", bug=1, reverse=1)[32:64]).all()


@pytest.mark.parametrize("bug", [1, 2])
def test_a_missing_wait_gives_poison(bug):
    assert np.isnan(launch("async_copy", bug)).all()


@pytest.mark.parametrize("bug", [1, 2])
def test_lanes_do_not_pass_for_running_in_lockstep(bug):
    with pytest.raises(RuntimeError, match="races with a store by lane"):
        launch("exchange", bug, reverse=1)


def test_a_warpgroup_product_with_its_fences_and_waits():
    sums = launch("warpgroup0", threads=128, shared=8192)
    np.testing.assert_array_equal(sums[:128], 2 * INPUT[:128])


@pytest.mark.parametrize(
    ("bug", "message"),
    [
        (1, "a register of a wgmma is used before its wait"),
        (2, "a wgmma.fence is missing"),
        (3, "a wgmma.fence is missing"),
        (4, "a fence.proxy.async is missing"),
    ],
)
def test_a_warpgroup_product_without_them(bug, message):
    with pytest.raises(RuntimeError, match=message):
        launch(f"warpgroup{bug}", threads=128, shared=8192)


def test_products_and_sums_are_fused():
    data = np.float32([1 + 2**-13, 1 - 2**-13, -1, 0])
    assert launch("contract", data=data, threads=1)[0] == -(2**-26)


@pytest.mark.parametrize(
    ("name", "bug", "message"),
    [
        ("copy", 1, "illegal address .* thread 63 of block 0 of planted_copy"),
        ("copy", 2, "illegal address .* thread 63"),
        ("copy", 3, "illegal address .* thread 63"),
        ("copy", 4, "misaligned address .* in global memory, at ld.global"),
        ("shuffle", 1, "deadlock"),
    ],
)
def test_faults(name, bug, message):
    with pytest.raises(RuntimeError, match=f"cuStreamSynchronize .*{message}"):
        launch(name, bug)


def test_overruns_that_reach_no_guard_page():
    for name in "copy", "async_copy":
        with pytest.raises(RuntimeError, match="illegal address 0x3f0 in shared memory"):
            launch(name, shared=1008)
    with pytest.raises(RuntimeError, match=r"illegal address .* in global memory.* thread 63"):
        launch("copy", data=INPUT[:-1])


@pytest.mark.parametrize(
    ("statement", "message"),
    [
        ("sin.approx.f32 %r0, %r1;", "unknown instruction sin.approx.f32 with 2 operands"),
        ("add.rz.f32 %r0, %r1, %r1;", "unknown instruction add.rz.f32"),
        ("add.s32 %r0, %r1;", "unknown instruction add.s32 with 2 operands"),
        ("mov.u32 %r0, %tid.y;", "unknown operand %tid.y"),
        ("mov.f32 %r0, 1.5;", "unknown number 1.5"),
        (".local .b8 depot[8];", "unknown directive .local"),
        ("bra nowhere;", "unknown label nowhere"),
    ],
)
def test_what_it_does_not_know_is_refused(statement, message):
    """Even after a ret, where it would never run."""
    ptx = f".target sm_80\n.entry example() {{\n.reg .b32 %r<2>;\nret; {statement} }}"
    with pytest.raises(RuntimeError, match=f"cuModuleGetFunction .*example, line 4: {message}"):
        programs.load(Emulator(load_native(), 0), ptx.encode(), "example")


def test_code_for_a_later_chip_is_refused():
    with pytest.raises(RuntimeError, match="no kernel image for the device"):
        programs.load(Emulator(load_native(), 3), planted(0), "planted_copy")


@pytest.mark.parametrize("name", EMULATORS)
def test_it_knows_all_that_ships(name):
    """Most checks run on one chip, so this decodes each kernel for the others too."""
    native = load_native()
    gpu, images = Emulator(native, EMULATORS[name]), native.cuda_images()
    modules = {
        module: programs.load_module(gpu, images[module, target])
        for module, target in images
        if target == native.cuda_target(module, gpu.capability)
    }
    kernels = native.cuda_kernels()
    found = [programs.get_function(gpu, modules[home], n) for n, (home, *_) in kernels.items()]
    assert found and all(found)


@pytest.mark.parametrize(
    ("size", "stride", "sectors", "passes"),
    [
        (4, 0, 1, 1),
        (4, 1, 4, 1),
        (4, 2, 8, 2),
        (4, 3, 12, 1),
        (4, 32, 32, 32),
        (4, 33, 32, 1),
        (16, 1, 16, 4),
        (16, 2, 32, 8),
        (16, 3, 32, 4),
        (16, 8, 32, 32),
    ],
)
def test_traffic_of_a_warp_with_a_stride(size, stride, sectors, passes):
    data = np.zeros(2048, np.float32)
    with Emulator(load_native(), 0).counting_traffic() as traffic:
        launch(f"strided{size}", stride, data, threads=32, shared=data.nbytes)
    unavoidable = size // 4
    assert [(each.opcode[:9], each.needed, each.used) for each in traffic] == [
        ("ld.global", size * (32 if stride else 1), 32 * sectors),
        ("st.shared", unavoidable, passes),
        ("ld.shared", unavoidable, unavoidable),  # a broadcast
        ("st.global", 32 * size, 32 * size),
    ]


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


@pytest.mark.parametrize(("device", "ties_to_even"), [(0, True), (2, False)])
def test_rounding_to_tf32(device, ties_to_even):
    """It has the precision of float16. Ampere rounds ties away from zero."""
    steps = np.arange(1024, 2048, 0.25) * np.resize([1, -1, 1], 4096)
    rounded = np.rint(steps) if ties_to_even else np.trunc(steps + np.copysign(0.5, steps))
    for scale in 2.0**-100, 1, 2.0**100:
        actual = launch("round", data=np.float32(steps * scale), device=device, blocks=64)
        np.testing.assert_array_equal(actual, rounded * scale)
