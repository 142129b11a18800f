"""Builds the pybind11 module, checks every kernel on this machine's GPU, and times them.

A second run goes on where the first stopped, unless the libraries have changed.
"""

from __future__ import annotations

import argparse
import contextlib
import hashlib
import importlib.util
import os
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path
from typing import Any

from . import results

ROOT = Path(__file__).resolve().parents[2]
STEPS = "build", "check", "sanitize", "bench"
FAMILIES = "matmul", "attention", "norms", "run_time", "conv", "sweeps"
# Those with the most inline PTX first, since only a card shows how it is assembled and run.
CHECKS = (
    "attention",
    "matmul",
    "packed",
    "norm",
    "attention_at_run_time",
    "conv",
    "epilogue_grad",
    "l2_normalize",
)
SANITIZERS = {"memcheck": 10, "racecheck": 40, "synccheck": 40}  # each runs one check in so many


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gpu", description=__doc__)
    parser.add_argument("--steps", default="build,check,bench", help="any of %(default)s, sanitize")
    parser.add_argument("--families", default=",".join(FAMILIES), help="what to time")
    parser.add_argument("--deadline", type=float, default=1e6, help="stop after so many seconds")
    parser.add_argument("--images", type=Path, help="embed the cubins in this folder")
    parser.add_argument("--target", help="such as sm_90 or compute_75; by default this GPU's")
    parser.add_argument("--build-dir", type=Path, default=ROOT / "build" / "gpu")
    parser.add_argument("--results", type=Path, default=ROOT / "build" / "gpu_results.json")
    parser.add_argument("--backend", choices=["gpu", "emulator"], default="gpu")
    parser.add_argument("-k", default="", help="run only the checks that match, as in pytest")
    options = parser.parse_args()
    for name, known in ("steps", STEPS), ("families", FAMILIES):
        if unknown := set(getattr(options, name).split(",")) - set(known):
            parser.error(f"--{name} takes {', '.join(known)}, not {unknown.pop()}")
    options.end, options.build_dir = (
        time.monotonic() + options.deadline,
        options.build_dir.resolve(),
    )
    options.results = options.results.resolve()
    return options


def run(options: argparse.Namespace, command: list[Any], **environment: str) -> dict[str, Any]:
    """At the deadline it ends the command with its children, and raises `TimeoutExpired`."""
    start = time.monotonic()
    with subprocess.Popen(
        command,
        cwd=ROOT,
        env=os.environ | environment,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        start_new_session=True,
    ) as process:
        try:
            output = process.communicate(timeout=max(0, options.end - start))[0]
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
    passed = process.returncode in (0, 5)  # the latter is pytest's, if nothing is selected
    summary = output.splitlines()[-1 if passed else -25 :]
    return {"passed": passed, "seconds": round(time.monotonic() - start), "summary": summary}


def query_gpu(field: str) -> str:
    command = ["nvidia-smi", f"--query-gpu={field}", "--format=csv,noheader"]
    return subprocess.check_output(command, text=True).splitlines()[0]


def build(options: argparse.Namespace) -> None:
    is_real = options.backend == "gpu"
    own = "sm_" + query_gpu("compute_cap").replace(".", "") if is_real else "sm_90"
    settings = {
        "TFBS_TENSORFLOW": "OFF",
        "TFBS_CUDA_ARCHS": options.target or own,
        "TFBS_CUDA_IMAGES": options.images.resolve() if options.images else "",
        "TFBS_OUTPUT_DIR": options.build_dir,
        "Python_EXECUTABLE": sys.executable,
    }
    configure = ["-S", ROOT, "-B", options.build_dir, *(f"-D{k}={v}" for k, v in settings.items())]
    configure += ["-G", "Ninja"] if shutil.which("ninja") else []
    for arguments in configure, ["--build", options.build_dir, "-j", str(os.cpu_count())]:
        if not (outcome := run(options, ["cmake", *arguments]))["passed"]:
            sys.exit("\n".join(outcome["summary"]))


def check(options: argparse.Namespace, name: str, flags: list[str], *prefix: str) -> None:
    """Runs float64 checks of tests/kernels, unless they have passed."""
    name += f" -k {options.k}" * bool(options.k)
    if results.read(options.results).get(name, {}).get("passed"):
        return
    command = [*prefix, sys.executable, "-m", "pytest", "-q", "--tb=line", "--maxfail=10", *flags]
    command += ["-k", options.k, f"--native-dir={options.build_dir}"]
    command.append(f"--launched={options.results.with_suffix('.launched')}")
    if importlib.util.find_spec("xdist"):
        command += ["-nlogical", "--maxprocesses=12"]
    outcome = run(options, command, OMP_NUM_THREADS="1", OPENBLAS_NUM_THREADS="1")
    results.record(options.results, name, outcome)


def check_all(options: argparse.Namespace) -> None:
    """First as a small GPU, on which small checks reach every kernel, and then at its own size."""
    for backend in ["gpu-small", "gpu"] if options.backend == "gpu" else ["emulator"]:
        for name in CHECKS:
            flags = [f"tests/kernels/test_{name}.py", f"--backends={backend}"]
            check(options, f"check {name} on {backend}", flags)
    launched = options.results.with_suffix(".launched")
    if not options.k and launched.exists():
        counts = [line.split() for line in launched.read_text().splitlines()]
        missed = {name for name, _ in counts} - {name for name, count in counts if int(count)}
        results.record(options.results, "census", {"passed": not missed, "missed": sorted(missed)})


def sanitize(options: argparse.Namespace) -> None:
    """The stand-in driver is its own sanitizer."""
    is_real = options.backend == "gpu"
    for tool, step in SANITIZERS.items():
        prefix = ["compute-sanitizer", f"--tool={tool}", "--error-exitcode=1", "--print-limit=5"]
        prefix.append("--target-processes=all")
        for name in CHECKS:
            flags = [f"tests/kernels/test_{name}.py", f"--one-in={step}"]
            flags.append(f"--backends={'gpu-small' if is_real else 'emulator'}")
            check(options, f"{tool} {name}", flags, *prefix * is_real)


def bench(options: argparse.Namespace) -> None:
    path, environment = options.results, {"TFBS_BACKEND": options.backend}
    environment["PYTHONPATH"] = os.pathsep.join(map(str, [options.build_dir, ROOT / "tests"]))
    for family in options.families.split(","):
        while True:
            before = results.read(path)
            try:
                command = [sys.executable, "-m", f"{__package__}.family", family, path]
                outcome = run(options, command, **environment)
            finally:
                new = {name: x for name, x in results.read(path).items() if name not in before}
                timed = {name: x for name, x in new.items() if x["passed"]}
                results.write(path, before | timed)
            for name, line in new.items():
                results.record(path, name, line if line["passed"] else outcome)
            if outcome["passed"] or not new:
                break
        results.record(
            path,
            f"time {family}",
            {**outcome, "summary": outcome["summary"] * (not outcome["passed"])},
        )


def begin(options: argparse.Namespace) -> None:
    library = options.build_dir / "libtf_blocksparse_kernels.so"
    if not library.exists():
        sys.exit(f"{options.build_dir} has no libraries; run the step `build` first")
    is_real = options.backend == "gpu"
    setting = {
        "gpu": query_gpu("name,driver_version") if is_real else "the stand-in; times mean nothing",
        "library": hashlib.sha256(library.read_bytes()).hexdigest(),
    }
    if results.read(options.results).get("setting") != setting:
        results.write(options.results, {"setting": setting})
        options.results.with_suffix(".launched").unlink(missing_ok=True)


def main() -> int:
    options = parse_arguments()
    steps = options.steps.split(",")
    try:
        if "build" in steps:
            build(options)
        begin(options)
        for name, step in ("check", check_all), ("sanitize", sanitize), ("bench", bench):
            if name in steps:
                step(options)
    except subprocess.TimeoutExpired:
        print("The deadline has passed. Run the same command again to go on.")
        return 2
    return int(not all(x.get("passed", True) for x in results.read(options.results).values()))


if __name__ == "__main__":
    sys.exit(main())
