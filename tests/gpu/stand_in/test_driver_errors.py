"""Each failure of the driver becomes an error that says what failed, and leaves nothing broken."""

import os
import re
import subprocess
import sys

import numpy as np
import pytest

from kernels.backends import ROOT, Emulator, load_native

from . import driver

# A first call loads what later ones reuse, so each script has a process of its own.
PRELUDE = """
import numpy as np
from gpu.stand_in import driver
from kernels import checks, dense
from kernels.backends import Emulator, load_native
from kernels.layouts import Layout

gpu = Emulator(load_native(), 0)
rng, layout = np.random.default_rng(0), Layout.of([[1, 1], [0, 1]], 16)
inputs = {"x": checks.normal(rng, (5, 32), "float16"), "blocks": layout.weights(rng, "float16")}
attributes = {"layout": layout.encode()}

def report(work):
    try:
        work()
    except RuntimeError as error:
        print(error)
    else:
        print("no error")

def matmul():
    y = gpu.run("Matmul", inputs, attributes)["y"]
    checks.assert_close(y, dense.matmul(**inputs, layout=layout)["y"])
"""
PROBLEM = re.escape("matmul of x float16[5, 32], blocks float16[3, 16, 16]: ")
KERNEL = r"kernel matmul\w+ \(grid \d+, block \d+, shared memory \d+ bytes\): "


def run_script(script, **environment):
    environment = {**os.environ, "TF_BLOCKSPARSE_DEBUG": "", **environment}
    command = [sys.executable, "-c", PRELUDE + script]
    return subprocess.check_output(
        command, text=True, env=environment, cwd=ROOT / "tests"
    ).splitlines()


def test_each_failure_is_named_and_survived():
    before_a_kernel = ["cuStreamGetCtx", "cuCtxGetCurrent", "cuCtxGetId", "cuCtxGetDevice"]
    before_a_kernel += [
        "cuDeviceGetAttribute",
        "cuStreamCreate",
        "cuMemAllocAsync",
        "cuMemcpyHtoDAsync",
        "cuStreamSynchronize",
    ]
    for_a_kernel = [
        "cuModuleLoadData",
        "cuModuleGetFunction",
        "cuFuncSetAttribute",
        "cuLaunchKernel",
    ]
    functions = before_a_kernel + for_a_kernel
    *errors, totals = run_script(f"""
for function in {functions}:
    with driver.failing(function, 1):
        report(matmul)
matmul()
print(driver.count("cuMemAllocAsync") - driver.count("cuMemFreeAsync"), end=" ")
print(driver.count("cuModuleLoadData"))
""")
    for function, error in zip(functions, errors, strict=True):
        cause = rf"{function} failed with CUDA_ERROR_INVALID_VALUE \(invalid argument\)"
        assert re.fullmatch(PROBLEM + KERNEL * (function in for_a_kernel) + cause, error)
    assert totals == "2 2"  # of each, one call failed and one is in use: nothing leaked


def test_tables_come_and_go_without_waiting_for_the_callers_work():
    lines = run_script("""
def churn(first, count):
    for number in range(first, first + count):
        bits = [[number >> bit & 1] for bit in range(12)]
        kept = number.bit_count()
        ones = {"x": np.ones((1, 12), "float32"), "blocks": np.ones((kept, 1, 1), "float32")}
        assert gpu.run("Matmul", ones, {"layout": Layout.of(bits, 1).encode()})["y"] == kept

with driver.failing("cuEventQuery", 600):  # not ready
    churn(1, 2060)
print(driver.count("cuMemFreeAsync"))
churn(3000, 1)
print(driver.count("cuMemFreeAsync"))
print(sum(map(driver.count, [f"waits for {gpu.stream.value}", "cuCtxSynchronize", "cuMemFree"])))
""")
    assert lines == ["0", "13", "0"]  # the cache holds 2048 plans


@pytest.mark.parametrize("debug", ["1", "0"])
def test_debug_setting_reports_a_fault_at_its_launch(debug):
    script = """
call = gpu.call("Matmul", inputs, attributes)
report(lambda: call.run_cuda({"x": 256, "blocks": 256}, {"y": 256}, 0, gpu.stream.value, False))
"""
    (error,) = run_script(script, TF_BLOCKSPARSE_DEBUG=debug)
    cause = r"cuStreamSynchronize failed with CUDA_ERROR_LAUNCH_FAILED \(illegal address.*"
    assert re.fullmatch(PROBLEM + KERNEL + cause if debug == "1" else "no error", error)


def norm(gpu):
    return gpu.run("Norm", {"x": np.float32([[1, 3]])}, {"epsilon": 0.0})["y"]


def test_a_result_that_the_driver_cannot_name():
    with driver.failing("cuLaunchKernel", 12345), pytest.raises(RuntimeError, match="error 12345"):
        norm(Emulator(load_native(), 0))


def test_a_failed_clear():
    empty = np.zeros((0, 4), np.float32)
    inputs = {"dy": empty, "saved": empty, "rstd": empty[:, 0], "gamma": np.ones(4, np.float32)}
    with driver.failing("cuMemsetD8Async", 1), pytest.raises(RuntimeError, match="cuMemsetD8Async"):
        Emulator(load_native(), 0).run("NormGrad", inputs, {"kind": "rms"})


def test_a_chip_that_is_too_old():
    with pytest.raises(RuntimeError, match=r"compute capability 7\.0; the kernels need 7\.5"):
        norm(Emulator(load_native(), 4))


def test_the_stream_decides_the_context():
    first, second = Emulator(load_native(), 0), Emulator(load_native(), 1)
    with driver.failing("cuCtxSetCurrent", 201):
        assert norm(second).tolist() == [[-1, 1]]
        with pytest.raises(RuntimeError, match=r"cuCtxSetCurrent .*INVALID_CONTEXT"):
            norm(first)
    with driver.counting("cuCtxSetCurrent", "cuLaunchKernel") as calls:
        assert norm(first).tolist() == [[-1, 1]]
    assert calls["cuCtxSetCurrent"] == 2 * calls["cuLaunchKernel"]  # there, and back again
