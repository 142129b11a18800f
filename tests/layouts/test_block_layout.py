import copy
import json
import pickle
import struct
import sys

import numpy as np
import pytest
import scipy.sparse
import tensorflow as tf

from tf_blocksparse import BlockLayout, _native

MASK = np.array([[0, 1, 1], [0, 0, 0], [1, 0, 1]], bool)
LAYOUTS = {
    "whole": BlockLayout(MASK, (2, 4)),
    "overhang": BlockLayout(MASK, (2, 4), shape=(5, 9)),
    "no_blocks": BlockLayout(np.zeros((2, 3)), 4),
    "no_rows": BlockLayout(np.zeros((0, 3)), 4),
    "no_columns": BlockLayout(np.zeros((3, 0)), 4),
}
every_layout = pytest.mark.parametrize("layout", LAYOUTS.values(), ids=LAYOUTS)


def dense_of(layout, blocks):
    height, width = layout.block_size
    rows, columns = layout.mask.shape
    dense = np.zeros((*blocks.shape[:-3], rows * height, columns * width), blocks.dtype)
    for index, (i, j) in enumerate(np.argwhere(layout.mask)):
        block = blocks[..., index, :, :]
        dense[..., i * height : (i + 1) * height, j * width : (j + 1) * width] = block
    return dense[..., : layout.shape[0], : layout.shape[1]]


def random_blocks(layout, leading=()):
    return np.random.default_rng(0).uniform(1, 2, (*leading, *layout.weight_shape))


def plan(layout):
    x = ("float32", [1, layout.shape[0]])
    inputs = {"x": x, "blocks": ("float32", list(layout.weight_shape))}
    return _native.Call("Matmul", {"layout": layout._encoded}, inputs).outputs["y"][1]


@pytest.mark.parametrize(
    "convert",
    [
        np.ndarray.tolist,
        np.asfortranarray,
        lambda mask: mask * -0.25,
        lambda mask: mask * np.int64(1 << 40),
        lambda mask: mask.astype(object),
        lambda mask: mask[::-1].copy()[::-1],
        lambda mask: tf.cast(mask, tf.bfloat16),
        tf.Variable,
        scipy.sparse.csc_matrix,
        scipy.sparse.dok_array,
        # Out of order, with a stored zero and two entries that cancel.
        lambda _: scipy.sparse.coo_array(
            ([1, 1, 1, 1, 0, 3, -3], ([2, 2, 0, 0, 1, 1, 1], [2, 0, 2, 1, 0, 1, 1]))
        ),
    ],
)
def test_any_form_of_mask(convert):
    layout = BlockLayout(convert(MASK), (2, 4))
    np.testing.assert_array_equal(layout.mask, MASK)
    np.testing.assert_array_equal(layout.coords, np.argwhere(MASK))
    assert (layout.shape, layout.block_size, layout.weight_shape) == ((6, 12), (2, 4), (4, 2, 4))
    assert (layout.num_blocks, layout.density) == (4, 4 / 9)


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        (([1, 0], 8), ValueError, r"mask must be 2-D.*\(2,\)"),
        (([[1], [1, 0]], 8), ValueError, "mask must be a rectangular"),
        (([["1"]], 8), TypeError, "mask must hold numbers"),
        ((MASK, 0), ValueError, "block_size must be from 1 to .* got 0"),
        ((MASK, 8.0), TypeError, "block_size must be an integer, got 8.0"),
        ((MASK, (8, 8, 8)), ValueError, "block_size must be a pair"),
        ((MASK, 1 << 16), ValueError, "elements in a block"),
        ((MASK, (1 << 29, 1)), ValueError, "shape must be from 0 to 1073741824"),
        ((MASK, 8, (16, 24)), ValueError, r"mask of shape \(2, 3\), got \(3, 3\)"),
        ((MASK, 8, (24, 25)), ValueError, r"mask of shape \(3, 4\), got \(3, 3\)"),
        ((MASK, 8, (None, 24)), TypeError, "shape must be an integer, got None"),
        ((scipy.sparse.coo_array((1, (1 << 24) + 1)), 1), ValueError, "number of block columns"),
    ],
)
def test_bad_arguments(arguments, error, message):
    with pytest.raises(error, match=message):
        BlockLayout(*arguments)


def test_symbolic_mask_is_refused():
    with pytest.raises(TypeError, match="mask must be known when tracing"):
        tf.function(lambda mask: BlockLayout(mask, 8).num_blocks)(tf.constant(MASK))


def test_is_an_immutable_value():
    mask = MASK.copy()
    layout = BlockLayout(mask, (2, 4))
    mask[:] = False
    assert layout == LAYOUTS["whole"]
    assert len({layout, *LAYOUTS.values(), BlockLayout(MASK.T, (2, 4))}) == len(LAYOUTS) + 1
    assert layout != "layout"
    assert repr(layout) == (
        "BlockLayout(shape=(6, 12), block_size=(2, 4), num_blocks=4, density=0.444)"
    )
    for name in ("mask", "coords", "shape", "other"):
        with pytest.raises(AttributeError, match="immutable"):
            setattr(layout, name, None)
    for array in (layout.mask, layout.coords):
        with pytest.raises(ValueError, match="read-only"):
            array[0, 0] = 1


@every_layout
def test_copies_are_equal(layout):
    config = json.loads(json.dumps(layout.get_config()))
    assert BlockLayout.from_config(config) == layout
    assert pickle.loads(pickle.dumps(layout)) == layout
    assert hash(copy.deepcopy(layout)) == hash(layout)


SAVED_CONFIG = {
    "version": 1,
    "shape": [5, 9],
    "block_size": [2, 4],
    "blocks": "eJxjYmRhYsADAAExAAo=",
}


def test_saved_forms_do_not_change():
    layout = LAYOUTS["overhang"]
    assert BlockLayout.from_config(SAVED_CONFIG) == layout
    assert layout._encoded == b"BSLY" + struct.pack(
        "<14i", 1, 5, 9, 2, 4, 4, 0, 2, 2, 4, 1, 2, 0, 2
    )


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"version": 2}, "version 2.*upgrade"),
        ({"version": 1, "shape": [5, 9]}, "lacks block_size, blocks"),
        ({**SAVED_CONFIG, "blocks": SAVED_CONFIG["blocks"][:-8]}, "damaged"),
        ({**SAVED_CONFIG, "shape": [4, 9]}, "do not fit"),
    ],
)
def test_bad_config(config, message):
    with pytest.raises(ValueError, match=message):
        BlockLayout.from_config(config)


@every_layout
def test_the_native_planner_reads_it(layout):
    assert plan(layout) == [1, layout.shape[1]]


def test_a_million_blocks_in_a_mask_too_large_to_store():
    layout = BlockLayout.random((1 << 21, 1 << 21), 8, 1e6 / (1 << 36))
    assert layout.num_blocks == 1_000_000
    assert plan(layout) == [1, 1 << 21]
    config = layout.get_config()
    assert len(json.dumps(config)) < 4_000_000
    assert BlockLayout.from_config(config) == layout


@every_layout
@pytest.mark.parametrize("leading", [(), (0,), (2, 1, 3, 1, 2)])
def test_pack_and_unpack(layout, leading):
    blocks = random_blocks(layout, leading)
    dense = dense_of(layout, blocks)
    np.testing.assert_array_equal(layout.unpack(blocks), dense, strict=True)
    packed = layout.pack(np.where(dense == 0, np.nan, dense)).numpy()
    assert packed.shape == blocks.shape
    np.testing.assert_array_equal(dense_of(layout, packed), dense)
    assert np.count_nonzero(packed) == np.count_nonzero(dense)


@pytest.mark.parametrize("jit_compile", [False, True])
def test_pack_and_unpack_are_each_other_s_gradient(jit_compile):
    layout = LAYOUTS["overhang"]
    specs = [tf.TensorSpec((None, *tail), tf.float64) for tail in (layout.weight_shape, (5, 9))]

    @tf.function(input_signature=specs, jit_compile=jit_compile)
    def gradients(blocks, dense):
        with tf.GradientTape(persistent=True) as tape:
            tape.watch([blocks, dense])
            unpacked, packed = layout.unpack(blocks), layout.pack(dense)
        assert (packed.shape, unpacked.shape) == (specs[0].shape, specs[1].shape)
        return tape.gradient(unpacked, blocks, dense), tape.gradient(packed, dense, blocks)

    blocks, dense = random_blocks(layout, (2,)), np.arange(90.0).reshape(2, 5, 9)
    dblocks, ddense = gradients(blocks, dense)
    np.testing.assert_array_equal(dblocks, layout.pack(dense))
    np.testing.assert_array_equal(ddense, dense_of(layout, blocks))


def test_pack_and_unpack_check_shapes():
    layout = LAYOUTS["whole"]
    with pytest.raises(ValueError, match=r"pack: dense .* \[..., 6, 12\], got \[12, 6\]"):
        layout.pack(np.zeros((12, 6)))
    with pytest.raises(ValueError, match=r"unpack: blocks .* \[..., 4, 2, 4\], got \[2, 4\]"):
        layout.unpack(np.zeros((2, 4)))
    pack = tf.function(layout.pack, input_signature=[tf.TensorSpec(None)])
    assert pack(tf.zeros((6, 12))).shape == layout.weight_shape
    with pytest.raises(tf.errors.InvalidArgumentError, match="pack: dense must have shape"):
        pack(tf.zeros((12, 6)))


@every_layout
def test_scipy_round_trip(layout):
    blocks = random_blocks(layout)
    matrix = layout.to_scipy(tf.constant(blocks))
    np.testing.assert_array_equal(matrix.toarray(), dense_of(layout, blocks))
    for form in (matrix, matrix.tocsc(), matrix.tocoo()):
        again, values = BlockLayout.from_scipy(form, layout.block_size)
        assert again == layout
        np.testing.assert_array_equal(dense_of(layout, values), dense_of(layout, blocks))


def test_bsr_keeps_its_block_size_and_its_stored_zeros():
    layout = LAYOUTS["whole"]
    matrix = layout.to_scipy(tf.zeros(layout.weight_shape, tf.bfloat16))
    assert (matrix.format, matrix.dtype) == ("bsr", np.float32)
    assert BlockLayout.from_scipy(matrix)[0] == layout


def test_bsr_with_unsorted_and_repeated_blocks():
    data = np.arange(12.0).reshape(3, 2, 2)
    matrix = scipy.sparse.bsr_array((data, [1, 0, 1], [0, 3]), shape=(2, 4))
    np.testing.assert_array_equal(BlockLayout.from_scipy(matrix)[1], [data[1], data[0] + data[2]])
    np.testing.assert_array_equal(matrix.indices, [1, 0, 1])


def test_plot():
    from matplotlib.figure import Figure

    ax = LAYOUTS["overhang"].plot(Figure().subplots())
    np.testing.assert_array_equal(ax.images[0].get_array(), MASK)
    assert (ax.get_xlim(), ax.get_ylim()) == ((0, 9), (5, 0))


def test_plot_names_the_missing_package(monkeypatch):
    monkeypatch.setitem(sys.modules, "matplotlib.pyplot", None)
    with pytest.raises(ImportError, match="pip install matplotlib"):
        LAYOUTS["whole"].plot()
