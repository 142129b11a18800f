"""The command for a real GPU, with its checks pointed at the emulator."""

import json
import subprocess
import sys

from kernels.backends import PACKAGE


def test_it_checks_and_writes_its_results(tmp_path):
    command = [sys.executable, "-m", "benchmarks.gpu", "--steps=check", "--backend=emulator"]
    command += ["--build-dir", PACKAGE, "--results", tmp_path / "results.json"]
    subprocess.run([*command, "-k", "another_order"], cwd=PACKAGE.parents[1], check=True)
    outcome = json.loads((tmp_path / "results.json").read_text())["checks"]["float64"]
    assert outcome["passed"] and "10 passed" in outcome["summary"][-1]
