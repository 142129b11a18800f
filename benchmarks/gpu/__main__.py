"""Builds the pybind11 module, checks every kernel on this machine's GPU, and times them."""

from __future__ import annotations

import argparse
import importlib
import importlib.metadata
import importlib.util
import json
import os
import subprocess
import sys
import time
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parents[2]
FAMILIES = ("norms", "matmul", "conv", "attention")


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gpu", description=__doc__)
    parser.add_argument("--steps", default="build,check,bench", help="any of %(default)s, sanitize")
    parser.add_argument("--families", default=",".join(FAMILIES), help="what to time")
    parser.add_argument(
        "--images", type=Path, help="embed the cubins in this folder (build/*/cuda)"
    )
    parser.add_argument("--target", help="such as sm_90 or compute_75; by default this GPU's")
    parser.add_argument("--build-dir", type=Path, default=ROOT / "build" / "gpu")
    parser.add_argument("--results", type=Path, default=ROOT / "build" / "gpu_results.json")
    parser.add_argument("--backend", default="gpu", help="`emulator` tries the checks with no GPU")
    parser.add_argument("-k", default="", help="run only the checks that match, as in pytest")
    return parser.parse_args()


def query_gpu(field: str) -> str:
    command = ["nvidia-smi", f"--query-gpu={field}", "--format=csv,noheader"]
    return subprocess.check_output(command, text=True).splitlines()[0]


def build(options: argparse.Namespace) -> None:
    target = options.target or "sm_" + query_gpu("compute_cap").replace(".", "")
    settings = {
        "TFBS_TENSORFLOW": "OFF",
        "TFBS_CUDA_ARCHS": target,
        "TFBS_CUDA_IMAGES": options.images.resolve() if options.images else "",
        "TFBS_OUTPUT_DIR": options.build_dir.resolve(),
        "Python_EXECUTABLE": sys.executable,
    }
    defines = [f"-D{name}={value}" for name, value in settings.items()]
    subprocess.run(["cmake", "-S", ROOT, "-B", options.build_dir, *defines], check=True)
    subprocess.run(["cmake", "--build", options.build_dir, "-j", str(os.cpu_count())], check=True)


def check(options: argparse.Namespace, *prefix: str) -> dict[str, Any]:
    """Runs the float64 checks of tests/kernels, and gives their last lines."""
    command = [*prefix, sys.executable, "-m", "pytest", "-q", "--tb=line", "--maxfail=20"]
    command += [str(ROOT / "tests" / "kernels"), "-k", options.k, f"--backends={options.backend}"]
    command.append(f"--native-dir={options.build_dir}")
    if importlib.util.find_spec("xdist"):
        command.append(f"-n{min(os.cpu_count() or 1, 12)}")
    environment = {**os.environ, "OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"}
    done = subprocess.run(
        command, env=environment, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
    )
    print(done.stdout, flush=True)
    return {"passed": done.returncode == 0, "summary": done.stdout.splitlines()[-2:]}


def bench(options: argparse.Namespace, results: dict[str, Any]) -> None:
    sys.path.insert(0, str(options.build_dir))
    from . import harness

    results["gpu"], results["driver"] = query_gpu("name"), query_gpu("driver_version")
    results["torch"] = importlib.metadata.version("torch")
    for family in options.families.split(","):
        for title, lines in importlib.import_module(f"{__package__}.{family}").tables():
            results[title] = lines
            print(f"\n{title}\n\n{harness.markdown(lines)}", flush=True)


def main() -> int:
    options = parse_arguments()
    steps, start = options.steps.split(","), time.monotonic()
    results: dict[str, Any] = {}
    checks = results["checks"] = {}
    try:
        if "build" in steps:
            build(options)
        if "check" in steps:
            checks["float64"] = check(options)
        for tool in ("memcheck", "racecheck", "synccheck") if "sanitize" in steps else ():
            flags = ["--error-exitcode=1", "--target-processes=all", "--print-limit=5"]
            checks[tool] = check(options, "compute-sanitizer", f"--tool={tool}", *flags)
        if "bench" in steps:
            bench(options, results)
    finally:
        results["seconds"] = round(time.monotonic() - start)
        options.results.parent.mkdir(parents=True, exist_ok=True)
        options.results.write_text(json.dumps(results, indent=1) + "\n")
    return 0 if all(outcome["passed"] for outcome in checks.values()) else 1


if __name__ == "__main__":
    sys.exit(main())
