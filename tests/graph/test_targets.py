"""`target=`."""

import keras
import numpy as np
import onnxruntime
import pytest
import tensorflow as tf
from keras import layers

import tf_blocksparse as bs
from layers.checks import assert_close, normal
from package.processes import output_of

from .checks import ops_of, weight

X = normal(2, 5, 32)


@pytest.fixture(scope="module")
def exported(tmp_path_factory):
    """A transformer layer with dead heads and units, and what it gives."""
    x = keras.Input([None, 32], name="x")
    attention, down = layers.MultiHeadAttention(4, 16), layers.Dense(32)
    hidden = bs.layers.LayerNormalization()(x + attention(x, x, use_causal_mask=True))
    model = keras.Model(x, down(layers.Dense(512, "gelu")(hidden)))
    output = attention.weights[-2]
    output.assign(output * np.float32([1, 0, 1, 0])[:, None, None])
    down.kernel.assign(down.kernel * (np.arange(512) % 4 == 0)[:, None])
    folder, lines = tmp_path_factory.mktemp("stock"), []
    bs.optimize(model, target="stock", report=lines.append).export(folder)
    for words in "2  heads whose", "384  hidden units whose", "3 products of one input: merged":
        assert words in lines[0]
    return folder, model(X)


def test_stock_ops_run_without_this_package(exported, tmp_path):
    folder, expected = exported
    np.savez(tmp_path / "case.npz", x=X, y=expected)
    code = """
        import sys, numpy as np, tensorflow as tf
        case, loaded = np.load(sys.argv[2]), tf.saved_model.load(sys.argv[1])
        print(np.allclose(loaded.serve(case["x"]), case["y"], atol=1e-5))
    """
    assert output_of(code, folder, tmp_path / "case.npz").split() == ["True"]


def test_stock_ops_convert_to_onnx(exported, tmp_path):
    folder, expected = exported
    command = "import runpy; runpy.run_module('tf2onnx.convert', run_name='__main__')"
    output_of(command, "--saved-model", folder, "--output", tmp_path / "model.onnx")
    (y,) = onnxruntime.InferenceSession(tmp_path / "model.onnx").run(None, {"x": X})
    assert_close(y, expected)


def test_stock_ops_convert_to_litert(exported):
    folder, expected = exported
    converted = tf.lite.TFLiteConverter.from_saved_model(str(folder)).convert()
    (y,) = tf.lite.Interpreter(model_content=converted).get_signature_runner()(x=X).values()
    assert_close(y, expected)


def test_a_traced_native_op_has_no_stock_form():
    traced = tf.function(bs.layer_norm).get_concrete_function(X)
    with pytest.raises(ValueError, match="cannot replace TfBlocksparseNorm"):
        bs.optimize(traced, target="stock")(X)


@pytest.mark.parametrize("sees_a_gpu", [False, True])
def test_the_target_need_not_be_this_machine(monkeypatch, sees_a_gpu):
    monkeypatch.setattr(tf.config, "get_visible_devices", lambda kind: ["a GPU"] * sees_a_gpu)
    w = weight(32, 48)
    for target, is_packed in ("cpu", True), ("gpu", False), (None, not sees_a_gpu):
        fast = bs.optimize(lambda x: x @ w, target=target, report=None)
        assert ("TfBlocksparsePackedMatmul" in ops_of(fast, X)) == is_packed


def test_a_padded_convolution_for_a_gpu_takes_an_empty_image():
    kernel, bias = weight(3, 3, 32, 32), weight(32)

    @tf.function(input_signature=[tf.TensorSpec([None, None, None, 32])])
    def layer(x):
        padded = tf.pad(x, [(0, 0), (2, 2), (2, 2), (0, 0)])
        return tf.nn.relu(tf.nn.conv2d(padded, kernel, 2, "VALID") + bias)

    y = bs.optimize(layer, target="gpu", report=None)(tf.zeros([1, 0, 8, 32]))
    np.testing.assert_array_equal(y, np.broadcast_to(np.maximum(bias, 0), (1, 1, 5, 32)))
