"""The interpreter against NumPy, on PTX from compilers and libraries that are known to run on GPUs.

Without this, our kernels and the interpreter could share one misreading of an instruction.
"""

import contextlib
import ctypes
import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from kernels import checks
from kernels.backends import ROOT, Emulator, Gpu, load_native

from ..tools import wheel_file
from . import programs

TRITON_KERNELS = [
    *(f"matmul_{dtype}_80" for dtype in ("float16", "bfloat16", "float32")),
    *(f"matmul_{dtype}_90" for dtype in ("float16", "bfloat16")),
    *("attention_float16_80", "attention_bfloat16_90"),
    *(f"convert_{dtype}_90" for dtype in ("float16", "bfloat16", "float8_e4m3fn")),
]
CUTE_KERNELS = ["turing_float16", "turing_int8", "ampere_int8"]

# By name: a file of the interpreter, an expression in it, a misreading, and a kernel that shows it.
MISTAKES = {
    "the order of A's registers": (
        "fragments.h",
        "along * kDown + down",
        "down * kAlong + along",
        "matmul_float16_80",
    ),
    "the order of B's registers": (
        "fragments.h",
        "registers[along].row",
        "registers[kAlong - 1 - along].row",
        "matmul_float32_80",
    ),
    "the order within a register": (
        "fragments.h",
        "Format::Unpack(words[lane], i)",
        "Format::Unpack(words[lane], kPack - 1 - i)",
        "attention_bfloat16_90",
    ),
    "a lane's sums": ("fragments.h", "2 * lane + i", "lane + 32 * i", "turing_float16"),
    "the order of the sums": ("fragments.h", "2 * down + i", "2 * down + 1 - i", "turing_int8"),
    "int8 without its sign": (
        "fragments.h",
        "static_cast<int8_t>(word >> 8 * i)",
        "uint8_t(word >> 8 * i)",
        "ampere_int8",
    ),
    "ldmatrix's rows": ("matrices.cc", "8 * i + row", "4 * row + i", "matmul_bfloat16_80"),
    "ldmatrix's transpose": (
        "matrices.cc",
        "stored[column][row]",
        "stored[row][column]",
        "matmul_float16_80",
    ),
    "the swizzle": ("warpgroups.cc", "plain >> 7 & 7", "plain >> 7 & 3", "matmul_bfloat16_90"),
    "the stride offset": ("warpgroups.cc", "field(32)", "field(16)", "matmul_bfloat16_90"),
    "the leading offset": (
        "warpgroups.cc",
        "column / 64 * leading_offset_",
        "column / 64 * stride_offset_",
        "matmul_float16_90",
    ),
    "a warp's rows": (
        "warpgroups.cc",
        "warp.index % 4 * 16",
        "warp.index * 8",
        "matmul_float16_90",
    ),
    "wgmma always adding": ("warpgroups.cc", "option(0)", "1", "attention_bfloat16_90"),
    "the order of a converted pair": (
        "conversions.cc",
        "kNarrow(high) << kWidth | kNarrow(low)",
        "kNarrow(low) << kWidth | kNarrow(high)",
        "convert_float8_e4m3fn_90",
    ),
    "the butterfly": ("control.cc", "lane ^ choice", "lane + choice", "attention_float16_80"),
    "the groups that a wait leaves": (
        "transfers.cc",
        "warp.copy_groups[lane] - pending",
        "warp.copy_groups[lane] - pending - 1",
        "matmul_float16_80",
    ),
}


@pytest.fixture(scope="module")
def kernels(tmp_path_factory):
    """By name, each kernel's PTX and how to launch it."""
    folder = tmp_path_factory.mktemp("triton")
    settings = {"TRITON_CACHE_DIR": str(folder / "cache"), "TRITON_DISABLE_LINE_INFO": "1"}
    command = [sys.executable, Path(__file__).with_name("triton_kernels.py"), folder]
    subprocess.run(command, env=os.environ | settings, check=True)
    found = {path.stem: json.loads(path.read_text()) for path in folder.glob("*.json")}
    assert sorted(found) == sorted(TRITON_KERNELS)
    ptx = programs.compile_cuda(
        "cute_kernels.cu",
        "compute_80",
        wheel_file("nvidia-cutlass", "cute/layout.hpp").parents[1],
        wheel_file("nvidia-cuda-runtime-cu12", "include/cuda_fp16.h").parent,
        wheel_file("nvidia-cuda-nvcc-cu12", "crt/host_defines.h").parents[1],
        wheel_file("nvidia-cuda-cccl-cu12", "include/nv/target").parents[1],
    ).decode()
    return found | {n: {"ptx": ptx, "name": n, "threads": 32, "shared": 0} for n in CUTE_KERNELS}


def run(gpu, kernel, inputs, shape, dtype, *integers, blocks=1):
    """Calls kernel(*inputs, output, *integers), and gives the output."""
    function = programs.load(gpu, kernel["ptx"].encode(), kernel["name"])
    gpu.do("cuFuncSetAttribute", function, 8, kernel["shared"])
    arrays = [*map(np.ascontiguousarray, inputs), np.zeros(shape, dtype)]
    with contextlib.ExitStack() as stack:
        addresses = [stack.enter_context(gpu.allocate(array.nbytes)) for array in arrays]
        for address, array in zip(addresses, arrays, strict=True):
            gpu.write(address, array)
        # Triton adds two pointers to scratch memory, which these kernels do not use.
        arguments = [ctypes.c_uint64(word) for word in [*addresses, *integers, 0, 0]]
        sizes = {"threads": kernel["threads"], "shared": kernel["shared"], "blocks": blocks}
        programs.launch(gpu, function, arguments, **sizes)
        return gpu.read(addresses[-1], arrays[-1].nbytes).view(dtype).reshape(shape)


def small_integers(rng, shape, dtype):
    """Their products and sums are exact in every format."""
    return rng.integers(-8, 9, shape).astype(dtype)


def check_matmul(gpu, kernel, dtype, rng):
    depth, width = 272, kernel["constants"]["WIDTH"]  # the last step is partly masked
    a, b = small_integers(rng, (64, depth), dtype), small_integers(rng, (depth, width), dtype)
    stored = b if kernel["constants"]["B_BY_ROWS"] else b.T
    c = run(gpu, kernel, [a, stored], (64, width), "float32", depth)
    np.testing.assert_array_equal(c, a.astype(np.float64) @ b.astype(np.float64))


def check_attention(gpu, kernel, dtype, rng):
    keys, size = 256, kernel["constants"]["SIZE"]
    inputs = [(rng.normal(size=(rows, size)) / 2).astype(dtype) for rows in (64, keys, keys)]
    query, key, value = (array.astype(np.float64) for array in inputs)
    weights = np.exp(query @ key.T)
    output = run(gpu, kernel, inputs, (64, size), "float32", keys)
    checks.assert_close(output.astype(dtype), weights / weights.sum(1, keepdims=True) @ value)


def check_convert(gpu, kernel, dtype, rng):
    values = np.float32(rng.uniform(-1, 1, 4096) * 2.0 ** rng.integers(-26, 9, 4096))
    converted = run(gpu, kernel, [values], values.shape, dtype, blocks=4)
    np.testing.assert_array_equal(np.float32(converted), np.float32(values.astype(dtype)))


def check_cute(gpu, kernel, dtype, rng):
    a, b = small_integers(rng, (2, 16, 32), dtype)
    c = run(gpu, kernel, [a, b], (16, 16), "int32" if dtype == "int8" else "float32")
    np.testing.assert_array_equal(c, a.astype(np.float64) @ b.astype(np.float64).T)


def check(gpu, kernels, name):
    family, dtype = name.removesuffix("_80").removesuffix("_90").split("_", 1)
    by_family = {"matmul": check_matmul, "attention": check_attention, "convert": check_convert}
    by_family.get(family, check_cute)(gpu, kernels[name], dtype, np.random.default_rng(0))


@pytest.mark.parametrize("reverse", [0, 1])
@pytest.mark.parametrize("name", TRITON_KERNELS + CUTE_KERNELS)
def test_the_kernels_of_others_are_right(kernels, name, reverse):
    gpu = Emulator(load_native(), 0)
    gpu.do("StandInReverseOrder", reverse)
    check(gpu, kernels, name)


@pytest.fixture(scope="module")
def mistaken_driver(tmp_path_factory):
    """A copy of the stand-in with all the mistakes, of which its variable `mistake` picks one."""
    folder = tmp_path_factory.mktemp("mistakes")
    copy = shutil.copytree(ROOT / "tests" / "emulator", folder / "tests" / "emulator")
    for number, (name, right, wrong, _) in enumerate(MISTAKES.values()):
        path = copy / "ptx" / name
        before, after = path.read_text().split(right)
        path.write_text(f"{before}(mistake == {number} ? ({wrong}) : ({right})){after}")
    lines = ['__attribute__((visibility("default"))) int mistake = -1;']
    lines += [f'#include "{path}"' for path in sorted(copy.glob("*/*.cc"))]
    (folder / "all.cc").write_text("\n".join(lines))
    command = [os.environ.get("CXX", "c++"), "-std=c++17", "-shared", "-fPIC", "-I."]
    command += ["-fvisibility=hidden", '-DTFBS_IMAGE_DIR=""', "all.cc", "-o", "mistaken.so"]
    subprocess.run(command, cwd=folder, check=True)
    return folder / "mistaken.so"


@pytest.mark.parametrize("mistake", MISTAKES)
def test_a_mistake_in_the_interpreter_is_caught(kernels, mistaken_driver, mistake):
    gpu, name = Gpu(load_native(), mistaken_driver), MISTAKES[mistake][-1]
    switch = ctypes.c_int.in_dll(gpu.driver, "mistake")
    switch.value = -1
    check(gpu, kernels, name)
    switch.value = list(MISTAKES).index(mistake)
    with pytest.raises(AssertionError):
        check(gpu, kernels, name)
