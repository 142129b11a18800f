"""The command for a real GPU, pointed at the emulator."""

import json
import subprocess
import sys

from kernels.backends import PACKAGE


def test_it_keeps_a_deadline_writes_each_result_and_goes_on(tmp_path, monkeypatch):
    path = tmp_path / "results.json"
    command = [sys.executable, "-m", "benchmarks.gpu", "--steps=check", "--backend=emulator"]
    command += ["--build-dir", PACKAGE, "--results", path, "-k", "another_order"]

    def run(*more):
        return subprocess.run([*command, *more], cwd=PACKAGE.parents[1], capture_output=True)

    assert run("--deadline=0").returncode == 2 and len(json.loads(path.read_text())) == 1
    with monkeypatch.context() as patch:  # workers are slow to start; the last run has them
        patch.setenv("PYTEST_XDIST_AUTO_NUM_WORKERS", "0")
        assert run().returncode == 0
    results = json.loads(path.read_text())
    assert (
        "9 passed" in results.pop(name := "check matmul on emulator -k another_order")["summary"][0]
    )
    path.write_text(json.dumps(results))
    assert [line.split(":")[0] for line in run().stdout.decode().splitlines()] == [name]
