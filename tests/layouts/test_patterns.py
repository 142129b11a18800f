import numpy as np
import pytest
import tensorflow as tf

from tf_blocksparse import BlockLayout


def picture(layout):
    return " ".join("".join(".#"[int(cell)] for cell in row) for row in layout.mask)


@pytest.mark.parametrize("grid", [(1, 1), (1, 9), (16, 16), (7, 40), (40, 7)])
@pytest.mark.parametrize("density", [0, 1e-6, 0.0625, 0.15, 0.5, 1])
def test_random_has_the_density_and_reaches_every_line_it_can(grid, density):
    layout = BlockLayout.random((grid[0] * 4 - 1, grid[1] * 8), (4, 8), density, seed=3)
    count = max(round(density * grid[0] * grid[1]), density > 0)
    assert layout.mask.shape == grid
    assert layout.mask.sum() == layout.num_blocks == count
    assert layout.mask.any(axis=1).sum() == min(count, grid[0])
    assert layout.mask.any(axis=0).sum() == min(count, grid[1])


@pytest.mark.parametrize("density", [0.2, 0.6])
def test_random_favours_no_block(density):
    masks = [BlockLayout.random((10, 12), 1, density, seed).mask for seed in range(-500, 500)]
    assert np.abs(np.mean(masks, axis=0) - density).max() < 0.06


# A failure here means that users' seeds would name other layouts, and their weights not load.
@pytest.mark.parametrize(
    ("layout", "expected"),
    [
        (
            BlockLayout.random((5, 8), 1, 0.25, seed=1),
            ".....#.. ...##.#. .#.....# ......#. #.#....#",
        ),
        (BlockLayout.random((5, 8), 1, 0.5), ".....#.. #...#.#. .####.## #...#### .####..#"),
        (BlockLayout.small_world((6, 6), 1, 2, 0.5), "#...#. .##..# .##.#. ...#.# #.#.## .#.###"),
        (BlockLayout.scale_free((6, 6), 1, 2, seed=7), "#.##.# .####. ###.## ##.#.. .##.#. #.#..#"),
    ],
)
def test_seeds_keep_their_layouts(layout, expected):
    assert picture(layout) == expected


def test_banded():
    i, j = np.indices((6, 6))
    for width in (0, 2, 10**30):
        np.testing.assert_array_equal(
            BlockLayout.banded((48, 48), 8, width).mask, abs(i - j) <= width
        )
    assert picture(BlockLayout.banded((3, 6), 1, 1)) == "###... .####. ...###"
    assert picture(BlockLayout.banded((4, 2), 1, 0)) == "#. #. .# .#"


def test_block_diagonal():
    layout = BlockLayout.block_diagonal((48, 96), 8, 3)
    np.testing.assert_array_equal(layout.mask, np.kron(np.eye(3), np.ones((2, 4))))
    assert picture(BlockLayout.block_diagonal((3, 5), 1, 2)) == "###.. ###.. ...##"


@pytest.mark.parametrize("rewire", [0, 0.3, 1])
@pytest.mark.parametrize(("nodes", "neighbours"), [(200, 6), (7, 6), (1, 0)])
def test_small_world_moves_links_and_loses_none(nodes, neighbours, rewire):
    mask = BlockLayout.small_world((nodes, nodes), 1, neighbours, rewire).mask
    i, j = np.indices(mask.shape)
    ring = np.minimum((i - j) % nodes, (j - i) % nodes) <= neighbours // 2
    assert (mask == mask.T).all() and mask.diagonal().all()
    assert mask.sum() == ring.sum()
    if nodes == 200:
        assert (mask & ~ring).sum() / (nodes * neighbours) == pytest.approx(rewire, rel=0.15)


def test_scale_free_grows_hubs():
    mask = BlockLayout.scale_free((1000, 1000), 1, 3).mask
    assert (mask == mask.T).all() and mask.diagonal().all()
    assert (np.tril(mask, -1).sum(axis=1)[3:] == 3).all()
    assert mask.sum(axis=0).max() > 50  # uniform attachment gives about 25


@pytest.mark.parametrize("shape", [(10, 37), (37, 10), (0, 5), (5, 0)])
def test_every_pattern_fits_a_rectangle(shape):
    for layout in (
        BlockLayout.random(shape, 1, 0.3),
        BlockLayout.banded(shape, 1, 1),
        BlockLayout.block_diagonal(shape, 1, 1),
        BlockLayout.small_world(shape, 1, min(4, *shape), 0.2),
        BlockLayout.scale_free(shape, 1, 1),
    ):
        assert layout == BlockLayout(layout.mask, 1)
        assert layout.shape == shape
        assert 0 in shape or (layout.mask.any(axis=0).all() and layout.mask.any(axis=1).all())


def test_from_dense_keeps_exactly_the_non_zero_blocks():
    weights = np.zeros((2, 5, 9))
    weights[0, 0, 0], weights[1, 0, 0] = 1, -1
    weights[1, 4, 8], weights[0, 2, 5] = 1e-300, np.nan
    layout = BlockLayout.from_dense(weights, (2, 4))
    assert (picture(layout), layout.shape) == ("#.. .#. ..#", (5, 9))


def test_from_dense_ranks_blocks_by_their_norm_over_all_taps():
    weights = np.zeros((2, 2, 6), np.float16)
    weights[:, 0, 0] = 3000  # 4243, whose square overflows float16
    weights[0, :, 2:4] = 2000  # 4000
    weights[1, 1, 5] = -4100
    assert picture(BlockLayout.from_dense(weights, 2, 1 / 3)) == "#.."
    assert picture(BlockLayout.from_dense(tf.cast(weights, tf.bfloat16), 2, 2 / 3)) == "#.#"


@pytest.mark.parametrize(
    ("build", "error", "message"),
    [
        (lambda: BlockLayout.random((8, 8), 1, 10), ValueError, "density must be from 0 to 1"),
        (lambda: BlockLayout.random((8, 8), 1, np.nan), ValueError, "density .* got nan"),
        (lambda: BlockLayout.random((8, 8), 1, 0.5, None), TypeError, "seed must be an integer"),
        (lambda: BlockLayout.random(8, 1, 0.5), TypeError, "shape must be a pair"),
        (lambda: BlockLayout.random((1 << 20,) * 2, 1, 0.5), ValueError, "number of blocks"),
        (lambda: BlockLayout.banded((1 << 20,) * 2, 1, 999), ValueError, "number of blocks"),
        (lambda: BlockLayout.banded((8, 8), 1, -1), ValueError, "width must be at least 0"),
        (lambda: BlockLayout.block_diagonal((8, 8), 2, 5), ValueError, "groups.* 1 to 4, got 5"),
        (lambda: BlockLayout.small_world((8, 8), 1, 8, 0), ValueError, "neighbours.* got 8"),
        (lambda: BlockLayout.small_world((8, 8), 1, 2, 2), ValueError, "rewire .* got 2"),
        (lambda: BlockLayout.scale_free((8, 8), 1, 8), ValueError, "attachments.* got 8"),
        (lambda: BlockLayout.from_dense([1, 2], 1), ValueError, r"weights must have shape"),
        (lambda: BlockLayout.from_dense([[np.nan]], 1, 1), ValueError, "weights hold NaN"),
        (lambda: BlockLayout.from_scipy(np.eye(2)), TypeError, "must be a SciPy sparse matrix"),
    ],
)
def test_bad_arguments(build, error, message):
    with pytest.raises(error, match=message):
        build()
