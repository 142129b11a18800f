"""Tensors of more than 2^31 elements. Only their first and last rows are set and read."""

import contextlib
import math

import numpy as np
import pytest

from . import dense
from .checks import assert_close, normal
from .layouts import Layout

pytestmark = pytest.mark.slow
ROWS, WIDTH = 524289, 4096


def run_on_ends(backend, op, attributes, x, others, in_place=False):
    """Runs on ROWS rows, of which `x` holds the first and the last, and gives those rows of y."""
    whole = np.broadcast_to(x[0], (ROWS, WIDTH))
    call = backend.call(op, {"x": whole, **others}, attributes)
    with contextlib.ExitStack() as stack:

        def allocate(size):
            return stack.enter_context(backend.allocate(max(size, 1)))

        inputs = {name: allocate(a.nbytes) for name, a in {"x": whole, **others}.items()}
        for name, array in others.items():
            backend.write(inputs[name], array)
        backend.write(inputs["x"], x[0])
        backend.write(inputs["x"] + whole.nbytes - x[1].nbytes, x[1])
        outputs = {"y": inputs["x"]} if in_place else {}
        for name, (dtype, shape) in call.outputs.items():
            if name not in outputs:
                outputs[name] = allocate(math.prod(shape) * np.dtype(dtype).itemsize)
        backend.launch(call, inputs, outputs, allocate(backend.workspace(call, 1)), False, 1)
        size = call.outputs["y"][1][1] * x.itemsize
        ends = [backend.read(outputs["y"] + row * size, size) for row in (0, ROWS - 1)]
    return np.stack(ends).view(x.dtype)


def test_norm(backend, rng):
    x = normal(rng, (2, WIDTH), "float16")
    assert_close(run_on_ends(backend, "Norm", {}, x, {}, in_place=True), dense.norm(x)["y"])


def test_matmul(backend, rng):
    layout = Layout.of(np.arange(WIDTH // 32)[:, None] == WIDTH // 32 - 1, 32)
    x, blocks = normal(rng, (2, WIDTH), "float16"), layout.weights(rng, "float16")
    y = run_on_ends(backend, "Matmul", {"layout": layout.encode()}, x, {"blocks": blocks})
    assert_close(y, dense.matmul(x, blocks, layout)["y"])
