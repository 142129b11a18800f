"""Stands in for the CPU half of the pybind11 module, with the AArch64 runner under qemu.

`pytest tests/kernels --native-dir=tests/arm` then checks the Arm kernels. Every buffer is
copied through a pipe, so it cannot serve the slow tests, whose buffers take gigabytes.
"""

import collections
import ctypes
import math
import struct
import subprocess
from pathlib import Path

import numpy as np

RUNNER = Path(__file__).resolve().parents[2] / "build" / "arm" / "runner"

_runner = subprocess.Popen(["qemu-aarch64", RUNNER], stdin=subprocess.PIPE, stdout=subprocess.PIPE)
_counts = collections.Counter()


def _encode(value):
    if isinstance(value, str):
        return value.encode()
    if isinstance(value, bytes):
        return value
    if isinstance(value, list | tuple):
        return np.array(value, np.int64).tobytes()
    return struct.pack("qd", 0 if isinstance(value, float) else int(value), value)


def _integers(field):
    return np.frombuffer(field, np.int64).tolist()


def _read():
    size = _runner.stdout.read(8)
    if not size:
        raise RuntimeError(f"the Arm runner ended with status {_runner.wait()}")
    return _runner.stdout.read(*_integers(size))


def _ask(*values):
    _runner.stdin.write(b"".join(struct.pack("q", len(f)) + f for f in map(_encode, values)))
    _runner.stdin.flush()
    error = _read()
    reply = [_read() for _ in range(*_integers(_read()))]
    if error:
        raise ValueError(error.decode())
    return reply


def supported_isas():
    return [name.decode() for name in _ask("supported_isas")]


def cpu_isa():
    return _ask("cpu_isa")[0].decode()


def set_isa(name):
    _ask("set_isa", name)


def call_counts():
    return {"cpu": _counts.copy()}


class Call:
    def __init__(self, op, attributes, inputs):
        self._op, self._inputs = op, inputs
        self._fields = [op, len(attributes), *(f for item in attributes.items() for f in item)]
        self._fields += [len(inputs), *(f for name, spec in inputs.items() for f in (name, *spec))]
        fields = _ask("describe", *self._fields, 1)[1:]
        self.outputs = {
            name.decode(): (dtype.decode(), _integers(shape))
            for name, dtype, shape in zip(fields[::3], fields[1::3], fields[2::3], strict=True)
        }

    def cpu_workspace(self, threads):
        return _integers(_ask("describe", *self._fields, threads)[0])[0]

    def run_cpu(self, inputs, outputs, workspace, threads):
        """The runner has its own workspace, and a guard page after each buffer."""
        names = collections.defaultdict(list)  # an output may share an input's buffer
        for prefix, addresses, specs in ("", inputs, self._inputs), ("out ", outputs, self.outputs):
            for name, (dtype, shape) in specs.items():
                size = math.prod(shape) * np.dtype(dtype).itemsize
                names[addresses[name], size].append(prefix + name)
        buffers = [f for at, n in names.items() for f in (ctypes.string_at(*at), len(n), *n)]
        count, *contents = _ask("run", *self._fields, threads, len(names), *buffers)
        _counts[self._op] = _integers(count)[0]
        for (address, size), content in zip(names, contents, strict=True):
            ctypes.memmove(address, content, size)
