"""The emulator's fragment layouts against CuTe's, or kernel and emulator could share a mistake."""

import os
import subprocess
from pathlib import Path

from kernels.backends import ROOT

from .tools import wheel_file


def test_layouts_match_cute(tmp_path):
    includes = [
        ROOT,
        wheel_file("nvidia-cutlass", "cute/layout.hpp").parents[1],
        wheel_file("nvidia-cuda-runtime-cu12", "include/cuda_fp16.h").parent,
        wheel_file("nvidia-cuda-nvcc-cu12", "crt/host_defines.h").parents[1],
        wheel_file("nvidia-cuda-cccl-cu12", "include/nv/target").parents[1],
    ]
    source, program = Path(__file__).with_name("fragments.cc"), tmp_path / "fragments"
    compiler = [os.environ.get("CXX", "c++"), "-std=c++17", "-w", *(f"-I{p}" for p in includes)]
    subprocess.run([*compiler, source, "-o", program], check=True)
    assert subprocess.check_output(program, text=True).splitlines() == [
        *["a 256 0", "b 128 0", "c 128 0"] * 2,
        *["a 128 0", "b 64 0", "c 128 0"],
        *["a 256 0", "b 128 0", "c 128 0"],
        *["ldmatrix 4096 0"] * 2,
    ]
