import copy
import functools
import json
import operator
import pickle
import tracemalloc

import numpy as np
import pytest
import scipy.sparse
import tensorflow as tf
from matplotlib.figure import Figure

from kernels import dense_attention as dense
from tf_blocksparse import BlockLayout, _native, masks
from tf_blocksparse.masks import (
    Blocks,
    Causal,
    Chunked,
    FromFunction,
    Global,
    Mask,
    PerHead,
    RandomBlocks,
    Strided,
    Window,
)
from tf_blocksparse.masks.mask import encode

from . import pairs

i, j = np.ogrid[:75, :101]
CELLS = np.random.default_rng(0).random((40, 51)) < 0.5


def check_natively(mask, heads=1):
    specs = dict.fromkeys(("query", "key", "value"), ("float32", [1, 1, heads, 8]))
    _native.Call("Attention", {"mask": encode(mask)}, specs)


@pytest.mark.parametrize(
    ("mask", "expected"),
    [
        (Causal(), j <= i),
        (Window(7), (i - 7 <= j) & (j <= i)),
        (Window(0, 2**31 - 1), i <= j),
        (Chunked(20), i // 20 == j // 20),
        (Strided(9), j % 9 == 8),
        (Strided(9, 4), j % 9 >= 5),
        (Global(3), (i < 3) | (j < 3)),
        (Blocks(CELLS, 2), CELLS[i // 2, j // 2]),
        (FromFunction(lambda i, j: (i ^ j) % 3 == 0, (80, 101)), (i ^ j) % 3 == 0),
        (FromFunction(lambda i, j: j > 40, 101), j > 40),
        (Causal() & (Window(2) | Strided(8)), (j <= i) & ((j >= i - 2) | (j % 8 == 7))),
        (masks.longformer(10, 2), (abs(i - j) <= 5) | (i < 2) | (j < 2)),
        (masks.longformer(10, 0), abs(i - j) <= 5),
        (masks.bigbird(8, random_blocks=0), (abs(i // 8 - j // 8) <= 1) | (i < 16) | (j < 16)),
    ],
    ids=lambda value: repr(value) if isinstance(value, Mask) else "",
)
def test_each_mask_keeps_its_formula(mask, expected):
    expected = np.broadcast_to(expected, (75, 101))
    np.testing.assert_array_equal(mask.to_dense(75, 101), expected, strict=True)
    np.testing.assert_array_equal(mask.to_dense(5, 101, query_offset=70), expected[70:])
    assert mask.to_dense(0, 3).shape == (0, 3) and mask.to_dense(3, 0).shape == (3, 0)


@pytest.mark.parametrize("seed", range(30))
def test_random_expressions(seed):
    rng = np.random.default_rng(seed)
    mask, exact = pairs.tree(rng, heads=2, depth=3)
    queries, keys = rng.integers(1, pairs.LONGEST, 2)
    offset = rng.integers(pairs.least_offset(mask, -20), 40)
    expected = dense.visible(exact, (1, 2, queries, keys), query_offset=offset)[0]
    actual = mask.to_dense(queries, keys, query_offset=offset)
    assert actual.ndim == 2 + ("PerHead" in repr(mask))
    np.testing.assert_array_equal(np.broadcast_to(actual, expected.shape), expected)
    check_natively(mask, heads=2)
    config = json.loads(json.dumps(mask.get_config()))
    for same in (Mask.from_config(config), pickle.loads(pickle.dumps(mask)), copy.deepcopy(mask)):
        assert same == mask and hash(same) == hash(mask)


@pytest.mark.parametrize("blocks", [1, 2, 3, 17, 64, 65])
def test_random_blocks_keeps_that_many_in_each_row(blocks):
    kept = RandomBlocks(3, 4, seed=-5).to_dense(200, 4 * blocks - 1)[::4, ::4]
    assert (kept.sum(1) == min(3, blocks)).all()
    if blocks > 3:
        assert len(np.unique(kept, axis=0)) > 40
        assert (kept != RandomBlocks(3, 4, seed=5).to_dense(200, 4 * blocks)[::4, ::4]).any()


def test_bigbird_adds_its_random_blocks():
    fixed = masks.bigbird(4, random_blocks=0).to_dense(80, 80)
    drawn = RandomBlocks(3, 4, seed=7).to_dense(80, 80)
    np.testing.assert_array_equal(masks.bigbird(4, seed=7).to_dense(80, 80), fixed | drawn)


@pytest.mark.parametrize(
    "form",
    [
        np.ndarray.tolist,
        np.asfortranarray,
        tf.constant,
        scipy.sparse.coo_matrix,
        lambda a: a * -0.5,
        lambda a: a.astype(object),
    ],
)
def test_blocks_takes_any_table(form):
    assert Blocks(form(CELLS), 3) == Blocks(CELLS, 3)


def test_masks_are_values():
    cells = CELLS.copy()
    blocks = Blocks(cells, 2)
    cells[:] = False
    assert blocks == Blocks(CELLS, np.int8(2)) != Blocks(CELLS, 3)
    a, b, c = Window(4), Global(4), Chunked(4)
    assert len({a, Window(np.int64(4), 0), b, c, a & b, a | b, PerHead([a, b])}) == 6
    assert (a | b) | c == a | (b | c) and a & a == a
    assert repr(Causal() & (a | b)) == "Causal() & (Window(left=4, right=0) | Global(count=4))"
    for mask, name in ((a, "left"), (blocks, "block_size"), (a & b, "masks")):
        with pytest.raises(AttributeError):
            setattr(mask, name, 1)


def test_a_released_config_keeps_its_meaning():
    table = {"shape": [2, 2], "block_size": 2, "pattern": "eJxjYGBgYGQYWAAAAQQAAg=="}
    drawn = {"kind": "RandomBlocks", "per_row": 1, "block_size": 1, "seed": 3}
    terms = [{"version": 1, "kind": "Blocks", **table}, {"version": 1, **drawn}]
    mask = Mask.from_config({"version": 1, "kind": "AnyOf", "masks": terms})
    assert mask == Blocks([[1, 0], [0, 0]], 2) | RandomBlocks(1, 1, seed=3, all_keys=True)
    expected = [[1, 1, 0, 0], [1, 1, 0, 1], [1, 0, 0, 0], [0, 0, 0, 1]]
    np.testing.assert_array_equal(mask.to_dense(4, 4), expected)


def test_a_function_is_evaluated_in_chunks_and_its_tiles_are_shared():
    length = 8192
    tracemalloc.start()
    mask = FromFunction(lambda i, j: j <= i, length)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < length**2 / 4
    assert len(json.dumps(mask.get_config())) < 4000
    assert len(encode(PerHead([mask] * 8))) < 5000  # one region, along the diagonal
    last = mask.to_dense(40, length, query_offset=length - 40)
    np.testing.assert_array_equal(last, np.tri(40, length, length - 40))


def test_a_table_of_several_regions_survives_its_config():
    rows, columns = np.ogrid[:2100, :3100]
    cells = (columns // 1024 == 1) | (columns > 2500) & (rows > 1000) & ((rows + columns) % 7 == 0)
    mask = Blocks(cells, 1)
    assert Mask.from_config(mask.get_config()) == mask
    np.testing.assert_array_equal(mask.to_dense(90, 3100, query_offset=980), cells[980:1070])
    check_natively(mask)


def test_a_causal_draw_is_among_the_earlier_blocks():
    mask = Causal() & (RandomBlocks(2, 4) | Global(0))
    kept = mask.to_dense(80, 200)
    np.testing.assert_array_equal(kept[::4, ::4].sum(1), [1, *[2] * 19])
    np.testing.assert_array_equal(kept[:, :80], mask.to_dense(80, 80))


MISREAD = [
    (np.where(CELLS, 0, -np.inf), "added to scores; pass `mask == 0`"),
    (np.where(CELLS, 0, -10000), "added to scores"),
    (tf.constant(np.where(CELLS, 0, -1e9), tf.bfloat16), "added to scores"),
    (scipy.sparse.lil_array(np.where(CELLS, 0, -np.inf)), "added to scores"),
    ([[1, np.nan]], "finite numbers, got nan"),
    (scipy.sparse.csr_array([[1, np.nan]]), "finite numbers, got nan"),
    ([[1, None]], "must hold numbers, got None"),
    ([[1, "0"]], "must hold numbers, got strings"),
    (np.array([[1, "0"]], object), "must hold numbers, got '0'"),
]


@pytest.mark.parametrize("make", [Blocks, BlockLayout])
@pytest.mark.parametrize(("table", "message"), MISREAD, ids=range(len(MISREAD)))
def test_a_table_that_would_be_misread_is_refused(make, table, message):
    with pytest.raises((TypeError, ValueError), match=message):
        make(table, 1)


def test_deep_nesting_fits_the_stack():
    mask, expected = Global(1), (i < 1) | (j < 1)
    for n in range(1, 40):
        mask = Strided(n + 5) | (Window(99 - n, 99 - n) & mask)
        expected = (j % (n + 5) == n + 4) | ((abs(i - j) <= 99 - n) & expected)
    check_natively(mask)
    np.testing.assert_array_equal(mask.to_dense(75, 101), expected)


def balanced(levels):
    terms = [Global(n) for n in range(2**levels)]
    for level in range(levels):
        terms = list(map((operator.and_, operator.or_)[level % 2], terms[::2], terms[1::2]))
    return terms[0]


def chain(count):
    return functools.reduce(operator.or_, map(Global, range(count)))


@pytest.mark.parametrize(("make", "most"), [(balanced, 5), (chain, 128)])
def test_the_limits_are_the_kernels(make, most):
    check_natively(make(most))
    with pytest.raises(ValueError, match="use one Blocks or FromFunction"):
        make(most + 1).to_dense(1, 1)


def test_plot_draws_the_chosen_head():
    axes = Figure().subplots()
    assert PerHead([Causal(), Global(1)]).plot(75, 101, head=1, ax=axes) is axes
    np.testing.assert_array_equal(axes.images[0].get_array(), (i < 1) | (j < 1))


def altered(**fields):
    return Mask.from_config(Blocks(CELLS, 2).get_config() | fields)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: Window(-1), "Window: left must be from 0"),
        (lambda: Window(2.5), "Window: left must be an integer, got 2.5"),
        (lambda: Chunked(0), "Chunked: size must be from 1"),
        (lambda: Strided(2**31), "Strided: stride must be from 1 to 1073741824"),
        (lambda: RandomBlocks(1, 4, None), "RandomBlocks: seed must be an integer"),
        (lambda: Blocks([1, 0], 4), r"Blocks: mask must be 2-D.*\(2,\)"),
        (lambda: Blocks([[]], 4), "Blocks: each size of mask must be from 1"),
        (lambda: Blocks([[1]], 4).to_dense(4, 5), "covers up to 4 queries and 4 keys, got 4 and 5"),
        (lambda: Blocks([[1]], 4).to_dense(2, 4, query_offset=3), "positions 0 to 3, got 2 quer"),
        (lambda: FromFunction(lambda i, j: (j > i) * -10000, 4), "added to scores"),
        (lambda: FromFunction(None, 4), "fn must be callable"),
        (lambda: FromFunction(np.less, (1, 2, 3)), "lengths must be an int or a pair"),
        (lambda: FromFunction(lambda i, j: None, 4), "fn must give booleans, got object"),
        (lambda: FromFunction(lambda i, j: [True] * 3, 4), r"\(4, 4\), got \(3,\)"),
        (lambda: PerHead([]), "at least one mask"),
        (lambda: PerHead(Causal()), "must be a list of bs.masks values"),
        (lambda: PerHead([Causal()] * 2) & PerHead([Causal()] * 3), r"heads, got \[2, 3\]"),
        (lambda: PerHead([PerHead([Causal()] * 2)]), r"heads, got \[1, 2\]"),
        (lambda: Causal() & True, "unsupported operand"),
        (lambda: Causal().to_dense(-1, 2), "query_length must be from 0"),
        (lambda: masks.bigbird(window_blocks=2), "window_blocks must be odd, got 2"),
        (lambda: Mask.from_config({"version": 1}), "lacks 'kind'"),
        (lambda: Mask.from_config({"version": 1, "kind": "Window"}), "damaged.*left"),
        (lambda: altered(version=2), "upgrade tf-blocksparse"),
        (lambda: altered(pattern="abcd"), "pattern is damaged"),
        (lambda: altered(shape=[400, 51]), "does not fit its 400 by 51 cells"),
    ],
)
def test_bad_arguments(make, message):
    with pytest.raises((TypeError, ValueError), match=message):
        make()
