"""A portable export goes through tf2onnx, and runs in ONNX Runtime."""

import keras
import numpy as np
import onnxruntime
import pytest

import tf_blocksparse as bs
from layers.checks import assert_close, normal, randomize

from .processes import output_of


@pytest.mark.parametrize("rows", [1, 40])
def test_sparse_layers_and_norms_run_in_onnx_runtime(tmp_path, rows):
    layers = [
        keras.Input([6, 6, 64], batch_size=None if rows > 1 else 1),
        bs.layers.BlockSparseConv2D(64, 3, density=0.5, activation="relu"),
        keras.layers.GlobalAveragePooling2D(),
        bs.layers.LayerNormalization(),
        bs.layers.BlockSparseDense(256, density=0.5, activation="gelu"),
        bs.layers.RMSNormalization(),
    ]
    model, x = randomize(keras.Sequential(layers)), normal(rows, 6, 6, 64)
    expected = model(x)
    with bs.portable():
        model.export(tmp_path / "saved", verbose=False)
    path = tmp_path / "model.onnx"
    command = "import runpy; runpy.run_module('tf2onnx.convert', run_name='__main__')"
    output_of(command, "--saved-model", tmp_path / "saved", "--output", path)
    session = onnxruntime.InferenceSession(path)
    (y,) = session.run(None, {session.get_inputs()[0].name: np.asarray(x)})
    assert_close(y, expected)
