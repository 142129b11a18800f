"""A portable product has two forms, and takes the cheaper."""

import numpy as np
import pytest
import tensorflow as tf

import tf_blocksparse as bs
from kernels.checks import assert_close, normal
from tf_blocksparse.reference._cost import Cost

from .cases import CASES
from .harness import MODES
from .test_modes import check


@pytest.mark.parametrize("rows", [0, np.inf], ids=["dense", "gathered"])
@pytest.mark.parametrize("name", [name for name in CASES if "matmul" in name or "conv" in name])
def test_both_forms_are_right(name, rows, rng, monkeypatch):
    monkeypatch.setattr(Cost, "most_rows", lambda self: rows)
    with bs.portable():
        assert not check(CASES[name], MODES["eager"], rng, "float32")


def test_many_rows_of_small_blocks_take_no_more_memory_than_dense():
    layout = bs.BlockLayout.random((1024, 4096), 8, 0.25)
    specs = tf.TensorSpec((1280, 1024)), tf.TensorSpec(layout.weight_shape)
    with bs.portable():
        product = tf.function(lambda x, w: bs.matmul(x, w, layout)).get_concrete_function(*specs)
    sizes = [
        y.shape.num_elements() or 0 for op in product.graph.get_operations() for y in op.outputs
    ]
    assert max(sizes) == 1280 * 4096


@pytest.mark.parametrize("rows", [1, 300])
def test_gelu_and_an_unknown_batch_convert_to_litert(rows, rng):
    layout = bs.BlockLayout.random((512, 256), 32, 0.1)
    x, blocks = normal(rng, (rows, 512), "float32"), normal(rng, layout.weight_shape, "float32")
    module = tf.Module()
    module.serve = tf.function(lambda x: bs.matmul(x, blocks, layout, activation="gelu"))
    with bs.portable():
        serve = module.serve.get_concrete_function(tf.TensorSpec((None, 512)))
        flat = tf.lite.TFLiteConverter.from_concrete_functions([serve], module).convert()
    (y,) = tf.lite.Interpreter(model_content=flat).get_signature_runner()(x=x).values()
    z = x.astype(np.float64) @ layout.unpack(blocks).numpy()
    assert_close(y, tf.nn.gelu(z).numpy())
