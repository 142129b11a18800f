"""What is particular to attention. The rules for every op are tested on its entries in CASES."""

import numpy as np
import pytest
import tensorflow as tf

import tf_blocksparse as bs
from kernels import dense_attention as dense
from kernels.checks import normal
from masks import pairs

from .cases import DROPOUT, SPARSE, Attention
from .harness import MODES, assert_all_close, assert_close, calls, reloaded, with_gradients
from .test_errors import ERRORS
from .test_modes import check

CAUSAL = (bs.masks.Causal(), dense.band())
BOTH = pytest.mark.parametrize("dtype", ["float32", "float64"])


def check_eagerly(case, rng, dtype, batch=2):
    ran = check(case, MODES["eager"], rng, dtype, batch)
    assert ran == (set() if dtype == "float64" else case.ops)


@pytest.mark.parametrize("seed", range(32))
def test_random_masks_and_lengths(seed):
    rng = np.random.default_rng(seed)
    queries, keys = (int(n) for n in rng.integers(1, pairs.LONGEST, 2))
    masks = pairs.tree(rng, heads=4)
    optional = {
        "key_mask": rng.random((2, keys)) < 0.8,
        "segment_ids": np.sort(rng.integers(-1, 2, (2, keys))).astype(np.int8),
        "query_offset": int(
            rng.integers(pairs.least_offset(masks[0], -(queries // 2)), keys // 2 + 1)
        ),
        "bias": [(2, 1, queries, keys), (4, 1, keys), (queries, keys), (keys,)][seed // 8],
        "scale": 0.2,
    }
    options = {name: value for name, value in optional.items() if rng.random() < 0.4}
    options |= DROPOUT if seed % 3 == 0 else {}
    case = Attention(masks, lengths=(queries, keys), **options)
    for dtype in ("float64", ["float32", "float32", "float16", "bfloat16"][seed % 4]):
        check_eagerly(case, rng, dtype)


@BOTH
@pytest.mark.parametrize("how", ["function", "xla", "saved_model"])
def test_one_trace_serves_every_length_and_offset(how, dtype, rng):
    def attend(inputs, seeds, options):
        return with_gradients(Attention(SPARSE, **options))(inputs, seeds)

    def spec(heads, size):
        return tf.TensorSpec([None, None, heads, size], dtype)

    signature = [
        {"query": spec(4, 6), "key": spec(2, 6), "value": spec(2, 5)},
        {"y": spec(4, 5)},
        {
            "key_mask": tf.TensorSpec([None, None], tf.bool),
            "segment_ids": tf.TensorSpec([None, None], tf.int32),
            "query_offset": tf.TensorSpec([], tf.int32),
        },
    ]
    function = tf.function(attend, signature, autograph=False, jit_compile=how == "xla")
    function = reloaded(function) if how == "saved_model" else function
    for lengths, offset in (((70, 130), 50), ((1, 33), 32)):
        options = {
            "key_mask": rng.random((2, lengths[1])) < 0.9,
            "segment_ids": np.sort(rng.integers(2, size=(2, lengths[1]), dtype=np.int32)),
            "query_offset": np.int32(offset),
        }
        case = Attention(SPARSE, lengths=lengths, **options)
        inputs, seeds = case.make(rng, dtype, batch=2)
        outputs, gradients = function(inputs, seeds, options)
        assert_all_close(outputs, case.exact(**inputs))
        assert_all_close(gradients, case.exact_gradients(inputs, seeds))


@BOTH
@pytest.mark.parametrize("jit_compile", [False, True])
def test_decoding_in_a_loop_equals_one_pass(jit_compile, dtype, rng):
    case = Attention((bs.masks.Window(5), dense.band(-5)), lengths=(140, 140))
    inputs = case.inputs(rng, dtype, 2)

    @tf.function(jit_compile=jit_compile, autograph=False)
    def decode(query, key, value):
        def step(at):
            one = tf.gather(query, at, axis=1)[:, None]
            return bs.attention(one, key, value, case.masks[0], query_offset=at)[:, 0]

        return tf.map_fn(step, tf.range(140), fn_output_signature=query.dtype)

    assert_close(np.swapaxes(decode(**inputs), 0, 1), case.exact(**inputs)["y"])


@BOTH
def test_an_empty_block_row_gives_zeros(dtype, rng):
    cells = np.array([[1, 0], [0, 0]], bool)
    case = Attention((bs.masks.Blocks(cells, 32), dense.bitmap(cells, 32)), lengths=(64, 64))
    check_eagerly(case, rng, dtype)
    outputs, gradients = MODES["eager"](case, *case.make(rng, dtype))
    for result in (outputs | gradients).values():
        assert np.any(result[:, :32]) and not np.any(result[:, 32:])


def test_a_partial_last_block_with_a_bias(rng):
    case = Attention(CAUSAL, bias=(1025, 1025), lengths=(1025, 1025))
    check_eagerly(case, rng, "bfloat16", batch=1)


@BOTH
def test_padding_leaves_the_valid_rows_alone(dtype, rng):
    inputs = Attention(lengths=(64, 64)).inputs(rng, dtype, 2)
    padded = bs.attention(**inputs, key_mask=tf.sequence_mask([64, 37]))
    for row, length in enumerate((64, 37)):
        alone = {name: array[row : row + 1, :length] for name, array in inputs.items()}
        exact = Attention(lengths=(length, length)).exact(**alone)["y"]
        assert_close(padded[row : row + 1, :length], exact)


@pytest.mark.parametrize("batch", [1, 2])
def test_under_xla_a_length_may_depend_on_the_data_if_there_is_a_key_mask(batch, rng):
    arrays = rng.normal(size=(3, batch, 50, 2, 16))
    keep = rng.random(50) < 0.7

    def attend(x, keep, has_key_mask=True):
        x = tf.gather(x, tf.where(keep)[:, 0], axis=2)
        key_mask = tf.ones_like(x[0, :, :, 0, 0], tf.bool) if has_key_mask else None
        return tf.reduce_sum(bs.attention(x[0], x[1], x[2], key_mask=key_mask), 1)

    query, key, value = arrays[:, :, keep]
    weights = np.exp(np.einsum("bqhs,bkhs->bhqk", query, key) / 4)
    exact = np.einsum("bhqk,bkhs->bhs", weights / weights.sum(-1, keepdims=True), value)
    arrays[:, :, ~keep] = np.nan
    compiled = tf.function(attend, jit_compile=True)
    np.testing.assert_allclose(compiled(np.float32(arrays), keep), exact, atol=1e-4)
    with pytest.raises(tf.errors.InvalidArgumentError, match="does not depend on the data"):
        compiled(np.float32(arrays), keep, False)


def test_a_batch_past_the_grid_limit(rng):
    check_eagerly(Attention(CAUSAL, lengths=(2, 2)), rng, "float32", batch=65536)


@BOTH
@pytest.mark.parametrize(
    "options",
    [
        {"lengths": (0, 5)},
        {"lengths": (5, 0)},
        {"query_offset": -(2**62)},
        {"query_offset": 2**62},
    ],
    ids=str,
)
def test_nothing_to_see(options, dtype, rng):
    check_eagerly(Attention((bs.masks.Window(3), dense.band(-3)), **options), rng, dtype)


@BOTH
def test_a_bias_of_minus_infinity_masks(dtype, rng):
    case = Attention(bias=(9, 70))
    inputs, seeds = case.make(rng, dtype)
    inputs["bias"][rng.random((9, 70)) < 0.5] = inputs["bias"][3] = -np.inf
    outputs, gradients = MODES["eager"](case, inputs, seeds)
    assert_all_close(outputs, case.exact(**inputs))
    assert_all_close(gradients, case.exact_gradients(inputs, seeds))


@BOTH
def test_one_tensor_as_query_key_and_value(dtype, rng):
    x, dy = (normal(rng, (1, 20, 2, 4), dtype) for _ in range(2))
    variable = tf.Variable(x)
    with tf.GradientTape() as tape:
        y = bs.attention(variable, variable, variable, CAUSAL[0])
    exact = dense.attention(x, x, x, np.tri(20, dtype=bool), dy)
    expected = exact["dquery"] + exact["dkey"] + exact["dvalue"]
    assert_close(tape.gradient(y, variable, tf.constant(dy)), expected)


@pytest.mark.parametrize("watched", [["query"], ["query", "bias"]])
def test_only_a_watched_bias_gets_a_gradient(watched, rng):
    case = Attention(bias=(9, 70))

    def step(inputs):
        with tf.GradientTape() as tape:
            tape.watch([inputs[name] for name in watched])
            y = case(**inputs)["y"]
        return tape.gradient(y, [inputs[name] for name in watched])

    inputs = case.inputs(rng, "float32", 1)
    graph = tf.function(step, autograph=False).get_concrete_function(inputs).graph
    (op,) = (op for op in graph.get_operations() if op.type == "TfBlocksparseAttentionGrad")
    assert op.get_attr("bias_grad") == ("bias" in watched)


@BOTH
def test_a_mapped_offset(dtype, rng):
    inputs = Attention().inputs(rng, dtype, 2)
    offsets = np.array([0, 30, 61])
    actual = tf.vectorized_map(lambda at: Attention(SPARSE, query_offset=at)(**inputs), offsets)
    exact = [Attention(SPARSE, query_offset=at).exact(**inputs)["y"] for at in offsets]
    assert_close(actual["y"], np.stack(exact))


def test_mapped_padding_and_segments_fold_into_one_call(rng):
    inputs = Attention().inputs(rng, "float32", 2)
    mapped = {
        "key_mask": rng.random((3, 2, 70)) < 0.7,
        "segment_ids": rng.integers(2, size=(3, 2, 70)),
    }
    with calls() as ran:
        actual = tf.vectorized_map(lambda options: Attention(**options)(**inputs), mapped)
    assert ran == {"Attention": 1}
    for n in range(3):
        case = Attention(**{name: array[n] for name, array in mapped.items()})
        assert_close(actual["y"][n], case.exact(**inputs)["y"])


@pytest.mark.parametrize(
    ("mask", "offset_is_known"), [(bs.masks.longformer(64, 2), True), (bs.masks.Window(64), False)]
)
def test_float64_stays_sparse(mask, offset_is_known):
    length = 4096

    def attend(x, offset):
        return bs.attention(x, x, x, mask, query_offset=0 if offset_is_known else offset)

    specs = tf.TensorSpec([1, length, 1, 8], tf.float64), tf.TensorSpec([], tf.int32)
    graph = tf.function(attend, autograph=False).get_concrete_function(*specs).graph
    (weights,) = (op.outputs[0] for op in graph.get_operations() if op.type == "Exp")
    size = graph.as_graph_element(weights.name).shape.num_elements()
    assert size <= 5 * 64 * length


def for_any_length(mask, dtype, jit_compile=False, **options):
    def attend(query, key):
        return bs.attention(query, key, key, mask, **options)

    signature = [tf.TensorSpec([1, None, 2, 4], dtype)] * 2
    return tf.function(attend, signature, autograph=False, jit_compile=jit_compile)


PATTERNS = [
    bs.masks.bigbird(),
    bs.masks.longformer(128, 70),
    bs.masks.PerHead([bs.masks.Strided(1000, 3), bs.masks.Chunked(90, neighbours=1)]),
    bs.masks.Causal() & (bs.masks.RandomBlocks(1, 100) | bs.masks.Window(5)),
]


@pytest.mark.parametrize(
    ("mask", "jit_compile"), [*((mask, False) for mask in PATTERNS), (PATTERNS[0], True)], ids=repr
)
def test_float64_leaves_out_no_tile_at_an_unknown_length(mask, jit_compile, rng):
    function = for_any_length(mask, "float64", jit_compile, query_offset=-30)
    for lengths in [(1100, 1500), (0, 5), (5, 0)]:
        query, key = (normal(rng, (1, length, 2, 4), "float64") for length in lengths)
        kept = mask.to_dense(*lengths, query_offset=-30)
        assert_close(function(query, key), dense.attention(query, key, key, kept, query)["output"])


@pytest.mark.parametrize("mask", PATTERNS, ids=repr)
def test_float64_stays_sparse_at_an_unknown_length(mask):
    function = for_any_length(mask, "float64").get_concrete_function()
    (weights,) = (op.outputs[0] for op in function.graph.get_operations() if op.type == "Exp")
    pruned = tf.compat.v1.wrap_function(
        lambda x: tf.graph_util.import_graph_def(
            function.graph.as_graph_def(), {"query": x, "key": x}, [weights.name]
        ),
        [tf.TensorSpec([1, None, 2, 4], tf.float64)],
    )
    (scores,) = pruned(tf.zeros((1, 4096, 2, 4), tf.float64))
    assert scores.shape.num_elements() <= 2 * 4096**2 / 3


def test_bigbird_on_a_sequence_whose_square_would_not_fit(rng):
    length, mask = 2**17 + 5, bs.masks.bigbird(global_blocks=0)
    x = normal(rng, (1, length, 2, 4), "float32")
    y, last = for_any_length(mask, "float32")(x, x), x[:, -9:]
    kept = mask.to_dense(9, length, query_offset=length - 9)
    assert_close(y[:, -9:], dense.attention(last, x, x, kept, last)["output"])


@BOTH
def test_a_table_refuses_a_longer_sequence_when_it_runs(dtype):
    mask = bs.masks.Blocks([[1]], 8)
    signature = [tf.TensorSpec([1, None, 1, 4], dtype)]
    function = tf.function(lambda x: bs.attention(x, x, x, mask), signature, autograph=False)
    with pytest.raises(tf.errors.InvalidArgumentError, match=r"the mask covers .*up to 8"):
        function(tf.ones((1, 9, 1, 4), dtype))


def ones(*shape):
    return np.ones(shape).tolist()


@BOTH
@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"key": ones(2, 3, 8)}, r"key must be \[batch, length, heads, size\]"),
        ({"query": tf.ones((2, 3, 4, 8), tf.int32)}, "query must be float32.* got int32"),
        ({"key": ones(2, 5, 2, 7)}, r"key .*\[2, 5, 2, 8\], got \[2, 5, 2, 7\]"),
        ({"key": tf.ones((2, 5, 2, 8), tf.float16)}, "key must be .* got float16"),
        ({"value": ones(2, 4, 2, 8)}, r"value .* got \[2, 4, 2, 8\]"),
        ({"value": ones(2, 5, 2, 257)}, "head size of value .*256.* 257"),
        ({"key": ones(2, 5, 3, 8), "value": ones(2, 5, 3, 8)}, "must divide the 4 heads"),
        ({"mask": "causal"}, "mask must be a value from bs.masks or a boolean tensor, got str"),
        ({"mask": bs.masks.PerHead([CAUSAL[0]] * 2)}, "for 2 heads, but query has 4"),
        ({"mask": bs.masks.Blocks([[1]], 4)}, "up to 4 queries and 4 keys, got 3 and 5"),
        ({"key_mask": ones(2, 5)}, "key_mask must be boolean, got float32"),
        ({"key_mask": np.ones((2, 3), bool)}, r"key_mask .*\[2, 5\], got \[2, 3\]"),
        ({"segment_ids": np.ones((2, 5))}, "segment_ids must be integers, got float64"),
        ({"segment_ids": np.ones((2, 3), int)}, r"segment_ids .*\[2, 5\], got \[2, 3\]"),
        ({"query_offset": 1.5}, "query_offset must be an integer, got float32"),
        ({"query_offset": [1, 2, 3]}, r"query_offset .*\[2\], got \[3\]"),
        ({"bias": ones(5, 3)}, r"bias must broadcast .*\[2, 4, 3, 5\], got shape \[5, 3\]"),
        ({"bias": np.ones((3, 5), bool)}, "bias must be floating-point, got bool.* key_mask"),
        ({"bias": np.ones((3, 5), np.uint8)}, "bias must be floating-point, got uint8"),
        ({"bias": [1, 1, 0, 0, 0]}, "bias must be floating-point, got int32"),
        ({"bias": [True] * 5}, "bias must be floating-point, got bool"),
        ({"bias": tf.ones(5, tf.int64)}, "bias must be floating-point, got int64"),
        ({"scale": np.inf}, "scale must be finite"),
        ({"scale": tf.ones([])}, "scale must be a Python number"),
        ({"dropout": 0.5}, "seed must be two integers"),
        ({"dropout": 1.0, "seed": [1, 2]}, "dropout must be"),
    ],
)
def test_bad_arguments(change, message, dtype):
    shapes = {"query": (2, 3, 4, 8), "key": (2, 5, 2, 8), "value": (2, 5, 2, 8)}
    arguments = {name: tf.ones(shape, dtype) for name, shape in shapes.items()}
    with pytest.raises(ERRORS, match=f"attention: .*{message}"):
        bs.attention(**arguments | change)
