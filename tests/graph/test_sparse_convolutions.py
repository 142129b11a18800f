"""`optimize` on this package's own convolution layers."""

import keras
import numpy as np
import pytest

import tf_blocksparse as bs
from kernels.dense_conv import Geometry
from layers.checks import assert_close, f64, normal

from .test_images import trained, work_of


@pytest.mark.parametrize("data_format", ["channels_last", "channels_first"])
@pytest.mark.parametrize(("block_size", "op"), [(16, "PackedConv"), (4, "Conv")])
def test_whole_tiles_are_packed_with_their_batch_norm(block_size, op, data_format):
    axis = 1 if data_format == "channels_first" else -1
    options = {"density": 0.5, "block_size": block_size, "data_format": data_format}
    layer = bs.layers.BlockSparseConv2D(64, 3, strides=2, padding="same", **options)
    norm, x = keras.layers.BatchNormalization(axis), normal(2, 7, 6, 32)
    given = np.moveaxis(x, -1, axis)
    model = trained(keras.Sequential([keras.Input(given.shape[1:]), layer, norm]))
    fast = bs.optimize(model, report=None)
    y = Geometry((7, 6), (3, 3), (2, 2), (1, 1), "same").conv(f64(x), f64(layer.kernel))
    gain, offset, mean, variance = map(f64, norm.weights)
    exact = (y + f64(layer.bias) - mean) / np.sqrt(variance + norm.epsilon) * gain + offset
    assert_close(fast(given), np.moveaxis(exact, -1, axis))
    work = work_of(fast, given)
    assert op in work
    assert ("Mul" in work) == (op == "Conv")
