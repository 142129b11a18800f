"""Compiles one CUDA source to a cubin (sm_XX) or to PTX (compute_XX) with NVRTC.

Usage: nvrtc.py ROOT SOURCE TARGET OUTPUT [PTX]. Beside OUTPUT go a depfile (.d), the compiler's
report of registers and spills (.log), and the PTX that a cubin was assembled from (.ptx), which the
tests' emulator runs. PTX takes a copy of that, as an image of its own.
"""

import ctypes
import re
import shutil
import sys
from pathlib import Path


def load_nvrtc() -> ctypes.CDLL:
    """From a wheel or else a toolkit. Version 12 comes first: its images run on older drivers."""
    wheels = "nvidia/cuda_nvrtc/lib", "nvidia/cu13/lib"
    folders = [Path(entry, wheel) for wheel in wheels for entry in sys.path]
    toolkits = [Path(nvcc).resolve().parents[1]] if (nvcc := shutil.which("nvcc")) else []
    toolkits.append(Path("/usr/local/cuda"))
    folders += [toolkit / name for toolkit in toolkits for name in ("lib64", "lib")]
    for folder in folders:
        for path in sorted(folder.glob("libnvrtc.so.1[23]")):
            # NVRTC opens this by name, and a wheel's folder is not on the loader's path.
            for builtins in folder.glob(f"libnvrtc-builtins.so{path.suffix}.*"):
                ctypes.CDLL(str(builtins))
            return ctypes.CDLL(str(path))
    sys.exit(
        "NVRTC was not found. Run `pip install nvidia-cuda-nvrtc-cu12`, "
        "or build for the CPU alone with TF_BLOCKSPARSE_CUDA_ARCHS=none."
    )


def includes(root: Path, source: Path, found: set[Path]) -> set[Path]:
    """Adds the project headers that the source reaches to `found`."""
    for name in re.findall(r'^#include "(.+)"', source.read_text(), re.MULTILINE):
        if root / name not in found:
            found.add(root / name)
            includes(root, root / name, found)
    return found


def compile_image(source: Path, target: str, *folders: Path) -> tuple[bytes, bytes, str]:
    """Returns the image, its PTX and the compiler's report. `folders` hold the headers."""
    nvrtc = load_nvrtc()
    program = ctypes.c_void_p()
    nvrtc.nvrtcCreateProgram(
        ctypes.byref(program), source.read_bytes(), source.name.encode(), 0, None, None
    )

    def fetch(what: str) -> bytes:
        size = ctypes.c_size_t()
        getattr(nvrtc, f"nvrtcGet{what}Size")(program, ctypes.byref(size))
        buffer = ctypes.create_string_buffer(size.value)
        getattr(nvrtc, f"nvrtcGet{what}")(program, buffer)
        return buffer.raw

    # Hopper's warpgroup instructions need sm_90a, which runs wherever sm_90 does.
    arch = "sm_90a" if target == "sm_90" else target
    options = [f"-arch={arch}", "-std=c++17", "-default-device", "-Xptxas=-v"]
    options += [f"-I{folder}" for folder in folders]
    options.append("-diag-suppress=128")  # code for other chips is unreachable
    major, minor = ctypes.c_int(), ctypes.c_int()
    nvrtc.nvrtcVersion(ctypes.byref(major), ctypes.byref(minor))
    if (major.value, minor.value) >= (12, 9):  # the compile cache would skip the report
        options.append("--no-cache")
    encoded = (ctypes.c_char_p * len(options))(*(option.encode() for option in options))
    failed = nvrtc.nvrtcCompileProgram(program, len(options), encoded)
    log = fetch("ProgramLog").rstrip(b"\0").decode()
    if failed:
        sys.exit(f"NVRTC could not compile {source.name} for {target}:\n{log}")
    return fetch("CUBIN" if target.startswith("sm_") else "PTX"), fetch("PTX"), log


def main() -> None:
    root, source, target, output, *ptx_outputs = sys.argv[1:]
    image, ptx, log = compile_image(Path(source), target, Path(root))
    Path(output).parent.mkdir(parents=True, exist_ok=True)
    Path(output).write_bytes(image)
    for path in ptx_outputs:
        Path(path).write_bytes(ptx)
    if target.startswith("sm_"):
        Path(f"{output}.ptx").write_bytes(ptx)
    Path(f"{output}.log").write_text(log)
    paths = [output, *map(str, sorted(includes(Path(root), Path(source), set())))]
    first, *headers = (path.replace(" ", "\\ ") for path in paths)
    Path(f"{output}.d").write_text(f"{first}: {' '.join(headers)}\n")


if __name__ == "__main__":
    main()
