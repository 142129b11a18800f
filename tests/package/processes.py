"""Runs code in a new Python process, for what can happen only once in each."""

import multiprocessing
import os
import runpy
import subprocess
import sys
import tempfile
import textwrap
from pathlib import Path

_SECONDS = 300
# Importing TensorFlow takes eight seconds. The server has done that, and run nothing.
_FORKS = multiprocessing.get_context("forkserver")
_FORKS.set_forkserver_preload(["tensorflow"])


def run(*arguments, **environment):
    """A new interpreter, from its start to its exit."""
    command = [sys.executable, *map(str, arguments)]
    return subprocess.run(
        command, env=os.environ | environment, capture_output=True, text=True, timeout=_SECONDS
    )


def _main(logs, script, *arguments):
    assert "tf_blocksparse" not in sys.modules
    for stream, log in zip((sys.stdout, sys.stderr), logs, strict=True):
        os.dup2(os.open(log, os.O_WRONLY | os.O_CREAT), stream.fileno())
    sys.argv, sys.path[:0] = [script, *arguments], [str(Path(script).parent)]
    runpy.run_path(script, run_name="__main__")


def output_of_script(script, *arguments):
    """In a process that has imported TensorFlow, but not the package."""
    with tempfile.TemporaryDirectory() as folder:
        logs = output, errors = Path(folder, "output"), Path(folder, "errors")
        process = _FORKS.Process(target=_main, args=(logs, *map(str, (script, *arguments))))
        process.start()
        process.join(_SECONDS)
        process.kill()
        assert process.exitcode == 0, output.read_text() + errors.read_text()
        return output.read_text()


def output_of(code, *arguments):
    with tempfile.TemporaryDirectory() as folder:
        (script := Path(folder, "script.py")).write_text(textwrap.dedent(code))
        return output_of_script(script, *arguments)
