"""Compiles and launches the kernels that tests bring of their own."""

import ctypes
import runpy
from pathlib import Path

from kernels.backends import ROOT


def compile_cuda(name, target, *include_folders):
    """The PTX of a source in this folder, compiled as the product's kernels are."""
    compile_image = runpy.run_path(ROOT / "cmake" / "nvrtc.py")["compile_image"]
    _, ptx, _ = compile_image(Path(__file__).with_name(name), target, ROOT, *include_folders)
    return ptx


def load_module(gpu, image):
    module = ctypes.c_void_p()
    gpu.do("cuModuleLoadData", ctypes.byref(module), image)
    return module


def get_function(gpu, module, name):
    function = ctypes.c_void_p()
    gpu.do("cuModuleGetFunction", ctypes.byref(function), module, name.encode())
    return function


def load(gpu, image, name):
    return get_function(gpu, load_module(gpu, image), name)


def launch(gpu, function, arguments, *, threads, blocks=1, shared=0):
    """Runs a kernel on arguments that are ctypes values, and waits for it."""
    pointers = (ctypes.c_void_p * len(arguments))(*map(ctypes.addressof, arguments))
    sizes = blocks, 1, 1, threads, 1, 1, shared
    gpu.do("cuLaunchKernel", function, *sizes, gpu.stream, pointers, None)
    gpu.do("cuStreamSynchronize", gpu.stream)
