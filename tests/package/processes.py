"""Runs code in a new Python process, for what can happen only once in each."""

import os
import subprocess
import sys
import textwrap


def run(*arguments, **environment):
    command = [sys.executable, *map(str, arguments)]
    return subprocess.run(
        command, env=os.environ | environment, capture_output=True, text=True, timeout=300
    )


def output_of(code, *arguments, **environment):
    result = run("-c", textwrap.dedent(code), *arguments, **environment)
    assert result.returncode == 0, result.stderr
    return result.stdout
