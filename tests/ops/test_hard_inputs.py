"""Inputs that have broken other libraries, through the public ops."""

import ml_dtypes
import numpy as np
import pytest
import tensorflow as tf

import tf_blocksparse as bs
from kernels import dense
from kernels.checks import normal
from kernels.layouts import Layout

from .harness import MODES, assert_all_close, assert_close, calls


def run(function, dy=None, **inputs):
    """The result, and the gradients for dy, by default ones. Fails unless a native kernel ran."""
    with calls() as ran:
        dy = np.ones_like(function(**inputs)) if dy is None else dy
        outputs, gradients = MODES["eager"](lambda **k: {"y": function(**k)}, inputs, {"y": dy})
    assert ran
    return outputs["y"].numpy(), {name: value.numpy() for name, value in gradients.items()}


def test_a_large_mean_does_not_cancel():
    y = bs.layer_norm([40000.0, 40001.0, 40002.0, 40003.0])
    np.testing.assert_allclose(y, [-1.3416, -0.4472, 0.4472, 1.3416], atol=1e-4)


def test_squares_do_not_overflow_float16():
    np.testing.assert_array_equal(bs.rms_norm(np.full((2, 1024), 8000, np.float16)), 1)


def test_parameter_gradients_accumulate_in_float32():
    x = np.ones((4097, 64), ml_dtypes.bfloat16)
    _, gradients = run(bs.rms_norm, x=x, gamma=np.ones(64, np.float32))
    np.testing.assert_allclose(gradients["gamma"], 4097, atol=0.1)


def test_tail_lanes(rng):
    np.testing.assert_allclose(bs.layer_norm([1, 2, 3]), [-1.2247, 0, 1.2247], atol=1e-4)
    x = normal(rng, (7, 769), "float16")
    x[3] = np.nan
    others = [0, 1, 2, 4, 5, 6]
    assert_close(bs.layer_norm(x).numpy()[others], dense.norm(x[others])["y"])


@pytest.mark.parametrize("dtype", ["float32", "float16"])
def test_data_one_element_into_a_buffer(dtype, rng):
    values = normal(rng, 1 + 5 * 32, dtype)
    shifted = tf.experimental.dlpack.from_dlpack(values[1:].reshape(5, 32).__dlpack__())
    aligned = tf.constant(values[1:].reshape(5, 32))
    layout, blocks = bs.BlockLayout([[1]], 32), normal(rng, (1, 32, 32), dtype)
    for function in (bs.layer_norm, lambda x: bs.matmul(x, blocks, layout)):
        np.testing.assert_array_equal(function(shifted), function(aligned))


def test_zero_gain():
    inputs = {"x": np.float32([1, 2, 3, 4]), "gamma": np.float32([1, 0, 1, 1])}
    assert run(bs.rms_norm, **inputs)[1]["gamma"][1] == pytest.approx(0.7303, abs=1e-4)


def test_a_zero_gain_is_refused_when_the_output_was_saved(mode):
    def function(**inputs):
        return {"y": bs.fused_norm(**inputs, kind="rms", save="output").y}

    inputs = {"x": np.float32([1, 2, 3, 4]), "gamma": np.float32([1, 0, 1, 1])}
    with tf.device("/CPU:0"):
        assert_close(function(**inputs)["y"], dense.norm(**inputs, kind="rms")["y"])
        with pytest.raises(tf.errors.OpError, match=r"feature 1 .*use save='input'"):
            mode(function, inputs, {"y": inputs["x"]})


def test_workspace_is_written_before_it_is_read():
    for _ in range(10):
        tf.fill([1 << 14], np.nan)
        inputs = {"x": np.zeros((300, 64), np.float32), "gamma": np.ones(64, np.float32)}
        np.testing.assert_array_equal(run(bs.rms_norm, **inputs)[1]["gamma"], 0)


def test_empty_middle_axis():
    ones = np.ones(10, np.float32)
    y, gradients = run(bs.layer_norm, x=np.zeros((1, 0, 10), np.float32), gamma=ones, beta=ones)
    assert y.shape == gradients["x"].shape == (1, 0, 10)
    np.testing.assert_array_equal([gradients["gamma"], gradients["beta"]], np.zeros((2, 10)))


@pytest.mark.parametrize("shape", [(2, 8192), (2, 131073), (65536, 8)])
@pytest.mark.parametrize(("kind", "function"), [("layer", bs.layer_norm), ("rms", bs.rms_norm)])
def test_wide_rows_and_many_rows(kind, function, shape, rng):
    x, dy, gamma = (normal(rng, size, "float32") for size in (shape, shape, shape[1]))
    y, gradients = run(lambda **k: function(**k, epsilon=1e-5), dy, x=x, gamma=gamma)
    assert_close(y, dense.norm(x, gamma, kind=kind)["y"])
    exact = dense.norm_grad(dy, x, gamma, kind=kind)
    assert_all_close(gradients, {"x": exact["dx"], "gamma": exact["dgamma"]})


def test_padding_rows_do_not_touch_real_ones(rng):
    x = normal(rng, (2, 64, 48), "float32")
    x[1, 37:] = np.nan
    layout, blocks = bs.BlockLayout(np.eye(3), 16), normal(rng, (3, 16, 16), "float32")
    for function in (bs.layer_norm, lambda x: bs.matmul(x, blocks, layout)):
        assert_close(function(x)[1, :37], dense.wide(function(x[1, :37])))


@pytest.mark.slow
def test_offsets_past_32_bits(rng):
    row = normal(rng, (1, 4096), "float16")
    x = tf.pad(row, [[524288, 0], [0, 0]])
    np.testing.assert_array_equal(bs.layer_norm(x)[-1], bs.layer_norm(row)[0])
    layout, blocks = bs.BlockLayout(np.eye(128), 32), normal(rng, (128, 32, 32), "float16")
    exact = dense.matmul(row, blocks, Layout.of(np.eye(128), 32))["y"]
    assert_close(bs.matmul(x, blocks, layout)[-1], exact[0])


@pytest.mark.parametrize(
    ("mask", "block"),
    [([[1, 1]], 16), ([[1], [1], [1]], 16), ([[1, 0], [0, 0]], 32), ([[0, 0]], 8)]
    + [([[1, 0, 1], [1, 1, 0]], block) for block in (1, 3, 24, 64, 128, (16, 64))],
)
def test_odd_layouts(mask, block, rng):
    """The comparison with dense covers the zeros of empty lines, and their zero gradients."""
    own, layout = Layout.of(mask, block), bs.BlockLayout(mask, block)
    x, dy = (normal(rng, (9, size), "float32") for size in own.shape)
    blocks = own.weights(rng, "float32")
    y, gradients = run(lambda **k: bs.matmul(**k, layout=layout), dy, x=x, blocks=blocks)
    assert_close(y, dense.matmul(x, blocks, own)["y"])
    assert_close(gradients["x"], dense.matmul(dy, blocks, own, transpose=True)["y"])
    assert_close(gradients["blocks"], dense.sampled_matmul(x, dy, own)["blocks"])
    np.testing.assert_array_equal(y[:, ~own.mask.any(0).repeat(own.block[1])], 0)
    np.testing.assert_array_equal(gradients["x"][:, ~own.mask.any(1).repeat(own.block[0])], 0)


def test_small_float16_sums_are_exact(rng):
    x = rng.integers(0, 2, (32, 32)).astype(np.float16)
    y = bs.matmul(x, np.ones((1, 32, 32), np.float16), bs.BlockLayout([[1]], 32))
    np.testing.assert_array_equal(y, x.sum(1, keepdims=True).repeat(32, 1))


def test_wrong_feature_axis():
    layout = bs.BlockLayout(np.eye(128), 32)
    with pytest.raises(tf.errors.InvalidArgumentError, match=r"size 4096 .*\[4096, 64\]"):
        bs.matmul(tf.zeros((4096, 64)), tf.zeros(layout.weight_shape), layout)
