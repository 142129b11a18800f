"""Runs exports in examples/serve.c, a process with no Python in it."""

import shutil
import subprocess
from pathlib import Path

import keras
import numpy as np
import pytest
import tensorflow as tf
from tensorflow.core.protobuf import saved_model_pb2

import tf_blocksparse as bs

SOURCE = Path(__file__).resolve().parents[2] / "examples" / "serve.c"
X = np.random.default_rng(0).normal(size=(3, 10, 12, 16)).astype(np.float32)
# The names that docs/serving.md gives.
OPS = "serve_image", "StatefulPartitionedCall"


@pytest.fixture(scope="module")
def program(tmp_path_factory):
    path, libraries = tmp_path_factory.mktemp("c_api") / "serve", tf.sysconfig.get_lib()
    command = ["cc", "-std=c11", "-Wall", "-Wextra", "-Werror", SOURCE, "-o", path]
    command += ["-isystem", tf.sysconfig.get_include(), f"-L{libraries}", f"-Wl,-rpath,{libraries}"]
    if shutil.which("ld.gold"):  # the default linker takes five times as long over these libraries
        command.append("-fuse-ld=gold")
    subprocess.run(
        [*command, "-l:libtensorflow_cc.so.2", "-l:libtensorflow_framework.so.2"], check=True
    )
    return path


@pytest.fixture(scope="module")
def library(program):
    """Away from the package, with only the file that the manual says to copy beside it."""
    original = Path(bs.info()["library"])
    shutil.copy(original.with_name("libtf_blocksparse_kernels.so"), program.parent)
    return shutil.copy(original, program.parent)


@pytest.fixture(scope="module")
def model():
    image = keras.Input(X.shape[1:], name="image")
    hidden = keras.layers.Conv2D(64, 3, activation="relu")(image)
    hidden = keras.layers.LayerNormalization(epsilon=1e-3)(hidden)
    model = keras.Model(image, keras.layers.Dense(48)(hidden))
    rng = np.random.default_rng(1)
    model.set_weights([rng.normal(size=weight.shape) / 4 for weight in model.weights])
    return model


@pytest.fixture(scope="module")
def exports(model, program):
    for target in "cpu", "stock":
        bs.optimize(model, target=target, report=None).export(program.parent / target)
    return program.parent


def in_float64(model):
    kernel, bias, gain, shift, matrix, last_bias = map(np.float64, model.get_weights())
    windows = np.lib.stride_tricks.sliding_window_view(np.float64(X), (3, 3), (1, 2))
    hidden = np.maximum(np.einsum("nhwcij,ijco->nhwo", windows, kernel) + bias, 0)
    hidden -= hidden.mean(-1, keepdims=True)
    hidden /= np.sqrt(hidden.var(-1, keepdims=True) + 1e-3)
    return (hidden * gain + shift) @ matrix + last_bias


def serve(program, library, folder, ops=OPS, shape=X.shape, **environment):
    """With an empty environment, so that nothing is found through the caller's paths."""
    command = list(map(str, (program, library, folder, *ops, *shape)))
    return subprocess.run(
        command, input=X.tobytes(), env=environment, capture_output=True, timeout=120
    )


def assert_right(result, model):
    assert result.returncode == 0, result.stderr.decode()[-2000:]
    y = np.frombuffer(result.stdout, np.float32)
    np.testing.assert_allclose(y, in_float64(model).ravel(), atol=2e-5)


def ops_in(folder):
    saved = saved_model_pb2.SavedModel.FromString((folder / "saved_model.pb").read_bytes())
    functions = saved.meta_graphs[0].graph_def.library.function
    return {node.op for function in functions for node in function.node_def}


def test_an_optimised_export_runs_without_python(program, library, exports, model):
    native = {f"TfBlocksparse{op}" for op in ("PackedConv", "Norm", "PackedMatmul")}
    assert native <= ops_in(exports / "cpu")
    # The loader then names each library that it opens, also those opened while running.
    result = serve(program, library, exports / "cpu", LD_DEBUG="files")
    assert_right(result, model)
    assert b"libtf_blocksparse_kernels.so" in result.stderr
    assert b"libpython" not in result.stderr and b"_pywrap" not in result.stderr


def test_it_fails_clearly_without_the_library(program, exports):
    result = serve(program, "-", exports / "cpu")
    assert (result.returncode, result.stdout) == (1, b"")
    assert b"Op type not registered 'TfBlocksparse" in result.stderr.splitlines()[-1]


def test_a_stock_export_needs_no_library(program, exports, model):
    assert_right(serve(program, "-", exports / "stock"), model)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"library": "absent.so"}, b"cannot load the library"),
        ({"ops": ("absent", OPS[1])}, b"absent: the model has no such op"),
        ({"shape": (2, *X.shape[1:])}, b"does not match the shape"),
        ({"shape": (-3, *X.shape[1:])}, b"bad size"),
    ],
)
def test_a_bad_argument_is_named(program, library, exports, change, message):
    result = serve(program, **{"library": library, "folder": exports / "cpu"} | change)
    assert result.returncode == 1 and message in result.stderr.splitlines()[-1]
