"""What attention hides changes nothing, in the kernels and in the plain-TensorFlow form."""

import contextlib

import numpy as np
import pytest
import tensorflow as tf

import tf_blocksparse as bs
from kernels import dense_attention as dense
from kernels.checks import normal

from .cases import Attention
from .harness import MODES, assert_all_close, assert_close, calls
from .test_errors import ERRORS

BIGBIRD = (
    bs.masks.bigbird(8, 1, 0, 2),
    dense.chunked(8) | dense.random_blocks(2, 8, 0),
)


@pytest.fixture(params=["native", "portable"])
def form(request):
    with calls() as ran, bs.portable() if request.param == "portable" else contextlib.nullcontext():
        yield request.param
    assert ("Attention" in ran) == (request.param == "native")


@pytest.fixture
def checked_numerics():
    tf.debugging.enable_check_numerics()
    yield
    tf.debugging.disable_check_numerics()


@pytest.mark.parametrize("how", ["eager", "xla"])
def test_each_example_draws_as_it_would_alone(form, how, rng):
    lengths = [200, 128, 129, 57]
    key_mask = np.arange(200) < np.array(lengths)[:, None]
    masks = (
        bs.masks.PerHead([BIGBIRD[0]] * 3 + [bs.masks.Window(2)]),
        [BIGBIRD[1]] * 3 + [dense.band(-2)],
    )
    case = Attention(masks, lengths=(200, 200), key_mask=key_mask)
    inputs, seeds = case.make(rng, "float32", batch=4)
    outputs, gradients = MODES[how](case, inputs, seeds)
    assert_all_close(gradients, case.exact_gradients(inputs, seeds))
    for row, length in enumerate(lengths):
        alone = {name: array[row : row + 1, :length] for name, array in inputs.items()}
        exact = Attention(masks, lengths=(length, length)).exact(**alone)["y"]
        assert_close(outputs["y"][row : row + 1, :length], exact)


def test_the_draw_among_all_keys_counts_padding(form, rng):
    masks = bs.masks.RandomBlocks(2, 8, all_keys=True), dense.random_blocks(2, 8, 0, "all")
    case = Attention(masks, key_mask=np.arange(70)[None] < 40)
    inputs = case.inputs(rng, "float32", 1)
    assert_all_close(case(**inputs), case.exact(**inputs))


@pytest.mark.parametrize("cache", [76, 100, 300])
def test_decoding_ignores_the_length_and_the_rest_of_the_cache(form, cache, rng):
    mask = bs.masks.Causal() & BIGBIRD[0]
    exact_mask = dense.band() & (dense.chunked(8) | dense.random_blocks(2, 8, 0, "earlier"))
    x = normal(rng, (1, 90, 2, 4), "float32")
    exact = dense.attention(x, x, x, dense.visible(exact_mask, (1, 2, 90, 90)), x)["output"]
    held = np.pad(x[:, :76], [(0, 0), (0, cache - 76), (0, 0), (0, 0)], constant_values=np.nan)
    assert_close(bs.attention(x[:, 75:76], held, held, mask, query_offset=75), exact[:, 75:76])


@pytest.mark.parametrize("how", ["eager", "function", "xla"])
def test_nan_stays_in_the_padding_and_in_its_segment(form, how, rng):
    keys = np.arange(70)[None]
    case = Attention(lengths=(70, 70), key_mask=keys > 4, segment_ids=keys // 41)
    inputs, seeds = case.make(rng, "float32", batch=1)
    exact = case.exact(**inputs) | case.exact_gradients(inputs, seeds)
    for name, bad in (("key", np.nan), ("value", -np.inf)):
        inputs[name][:, :5] = inputs[name][:, 50] = bad
    outputs, gradients = MODES[how](case, inputs, seeds)
    for name, result in (outputs | gradients).items():
        assert_close(result[:, :41], exact[name][:, :41], name)
    assert np.isnan(outputs["y"][:, 41:]).all()


@pytest.mark.usefixtures("checked_numerics")
@pytest.mark.parametrize("how", ["eager", "function"])
def test_a_padded_example_gives_no_infinity_to_report(form, how, rng):
    key_mask = np.arange(70) < np.array([[0], [30]])
    case = Attention(
        (bs.masks.Causal(), dense.band()),
        bias=(9, 70),
        key_mask=key_mask,
        query_offset=-2,
        dropout=0.3,
        seed=(1, 2),
    )
    inputs, seeds = case.make(rng, "float32", batch=2)
    inputs["bias"][4:, 1] = np.finfo("float32").min
    outputs, gradients = MODES[how](case, inputs, seeds)
    assert_all_close(outputs, case.exact(**inputs))
    assert_all_close(gradients, case.exact_gradients(inputs, seeds))


@pytest.mark.parametrize("huge", [-1e9, np.finfo("float32").min])
def test_a_huge_bias_on_a_whole_row_weighs_its_keys_alike(form, huge, rng):
    case = Attention(bias=(9, 70))
    inputs, seeds = case.make(rng, "float32")
    inputs["bias"][:] = huge
    outputs, gradients = MODES["eager"](case, inputs, seeds)
    alike = inputs | {"query": 0 * inputs["query"], "bias": np.zeros((9, 70))}
    assert_all_close(outputs, case.exact(**alike))
    assert_close(gradients["value"], case.exact_gradients(alike, seeds)["value"])
    assert all(np.isfinite(gradient).all() for gradient in gradients.values())


TABLE = bs.masks.FromFunction(lambda i, j: j <= i, (32, 64)) | bs.masks.Window(1)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("offset", [31, 40, -1])
def test_an_offset_past_a_table_is_refused(offset, dtype):
    query, key = tf.ones((1, 2, 1, 4), dtype), tf.ones((1, 64, 1, 4), dtype)

    def attend(at):
        return bs.attention(query, key, key, TABLE, query_offset=at)

    traced = tf.function(attend, autograph=False)
    with tf.device("/CPU:0"):
        for function, at in [
            (attend, offset),
            (attend, tf.constant(offset)),
            (traced, tf.constant(offset)),
        ]:
            with pytest.raises(ERRORS, match="the mask covers query positions 0 to 31"):
                function(at)
        np.testing.assert_allclose(traced(tf.constant(30)), 1, rtol=1e-6)
    with pytest.raises(ValueError, match="make its table cover every position"):
        traced.get_concrete_function(offset)


def test_stock_ops_under_xla_give_nan_past_a_table():
    query, key = tf.ones((1, 2, 1, 4), tf.float64), tf.ones((1, 64, 1, 4), tf.float64)
    attend = tf.function(
        lambda at: bs.attention(query, key, key, TABLE, query_offset=at),
        autograph=False,
        jit_compile=True,
    )
    np.testing.assert_allclose(attend(tf.constant(31))[0, :, 0, 0], [1, np.nan])
