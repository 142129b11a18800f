"""Dense float64 attention, and masks, written apart from the package's own."""

import dataclasses
import functools
from collections.abc import Callable

import numpy as np

from .dense import _mix32, dropout_factors, wide


@dataclasses.dataclass
class Mask:
    """`keeps(i, j, unpadded)` takes a column of positions, a row of all keys, and how many of those
    come before the padding. `nodes(pool)` encodes it."""

    keeps: Callable
    nodes: Callable

    def _join(self, other, kind, combine):
        return Mask(
            lambda *at: combine(self.keeps(*at), other.keeps(*at)),
            lambda pool: [*self.nodes(pool), *other.nodes(pool), [kind, 0, 0, 0]],
        )

    __and__ = functools.partialmethod(_join, kind=0, combine=np.logical_and)
    __or__ = functools.partialmethod(_join, kind=1, combine=np.logical_or)


def _leaf(keeps, kind, a, b=0, c=0):
    return Mask(lambda i, j, _: keeps(i, j), lambda pool: [[kind, a, b, c]])


def band(low=-(2**31), high=0):
    return _leaf(lambda i, j: (low <= j - i) & (j - i <= high), 2, low, high)


def chunked(size, reach=0):
    return _leaf(lambda i, j: (abs(i // size - j // size) <= reach) & (i >= 0), 3, size, reach)


def strided(stride, width):
    return _leaf(lambda i, j: j % stride >= stride - width, 4, stride, width)


def global_(count):
    return _leaf(lambda i, j: (i < count) | (j < count), 5, count)


def random_blocks(per_row, size, seed, among="unpadded"):
    def keeps(i, j, unpadded):
        last = {"all": j.max(), "unpadded": unpadded - 1, "earlier": i}[among]
        count = np.maximum(last + 0 * i, 0) // size + 1
        bits = np.uint32([[max(1, int(n - 1).bit_length())] for n in count[:, 0]])
        key = _mix32(_mix32(np.uint32([seed])) + (np.maximum(i, 0) // size).astype(np.uint32))
        place, outside = (j // size % count).astype(np.uint32), np.True_
        while outside.any():
            moved = place
            for step in range(4):
                salt = _mix32(key + np.uint32(step * 0x9E3779B9 % 2**32))
                moved = (moved * (salt >> 16 | 1) + salt) % 2**bits
                moved ^= moved >> (bits + 1) // 2
            place = np.where(outside, moved, place)
            outside = place >= count
        return (place < per_row) & (i >= 0) & (j // size < count)

    kind = {"all": 6, "unpadded": 9, "earlier": 10}[among]
    return Mask(keeps, lambda pool: [[kind, size, per_row, seed]])


def bitmap(cells, size, nested=False):
    def keeps(i, j, _):
        inside = (i >= 0) & (i < len(cells) * size)
        return cells[np.where(inside, i, 0) // size, j // size] & inside

    def nodes(pool):
        padded = np.pad(cells, [(0, -n % 32) for n in cells.shape])
        words = np.packbits(padded, axis=1, bitorder="little").view("<i4")
        tiles = words.reshape(-1, 32, words.shape[1]).swapaxes(1, 2).reshape(-1, 32)
        first = len(pool)
        codes = [
            -2 if (tile == -1).all() else first + 32 * n if tile.any() else -1
            for n, tile in enumerate(tiles)
        ]
        pool += [*tiles.flat]
        if nested:
            grid = np.reshape(codes, (-1, words.shape[1]))
            grid = np.pad(grid, [(0, -n % 32) for n in grid.shape], constant_values=-1)
            regions = grid.reshape(-1, 32, grid.shape[1] // 32, 32).swapaxes(1, 2).reshape(-1, 1024)
            codes = [
                region[0] if region[0] < 0 and len(set(region)) == 1 else len(pool) + 1024 * n
                for n, region in enumerate(regions)
            ]
            pool += [*regions.flat]
        start = len(pool)
        pool += [cells.shape[0] * size, cells.shape[1] * size, *codes]
        return [[7 + nested, size, start, 0]]

    return Mask(keeps, nodes)


def dynamic(size, term=0):
    """Only encodes: its pairs are the caller's to give."""
    return Mask(None, lambda pool: [[11, size, term, 0]])


def mask_words(mask):
    """Of a mask, or of a list with one for each head."""
    pool, heads = [], len(mask) if isinstance(mask, list) else 0
    programs = [each.nodes(pool) for each in (mask if heads else [mask])]
    starts = np.cumsum([0, *map(len, programs)])
    version = 1 + (np.concatenate(programs)[:, 0].max() > 7)
    header = [int.from_bytes(b"BSMK", "little"), version, heads, starts[-1], len(pool)]
    return np.array([*header, *starts, *np.concatenate(programs).flat, *pool], "<i4")


def visible(mask, shape, key_mask=None, segment_ids=None, query_offset=0):
    """Which scores of [batch, heads, queries, keys] are kept."""
    if np.ndim(query_offset):
        rows = [[None] * shape[0] if x is None else x[:, None] for x in (key_mask, segment_ids)]
        each = zip(*rows, query_offset, strict=True)
        return np.concatenate([visible(mask, (1, *shape[1:]), *own) for own in each])
    kept = np.ones(shape, bool)
    i, j = np.arange(shape[2])[:, None] + int(query_offset), np.arange(shape[3])[None]
    for example in range(shape[0] if key_mask is not None else 1):
        rows = slice(None) if key_mask is None else example
        unpadded = shape[3] if key_mask is None else len(np.trim_zeros(key_mask[example], "b"))
        for head in range(shape[1] if mask and kept.size else 0):
            kept[rows, head] &= (mask[head] if isinstance(mask, list) else mask).keeps(
                i, j, unpadded
            )
    if key_mask is not None:
        kept &= key_mask[:, None, None]
    if segment_ids is not None and kept.size:
        own = segment_ids[:, np.clip(i, 0, shape[3] - 1)]
        kept &= ((own == segment_ids[:, None]) & (i >= 0) & (i < shape[3]))[:, None]
    return kept


def attention(
    query,
    key,
    value,
    kept,
    doutput,
    scale=None,
    bias=None,
    dropout=0.0,
    seed=None,
    soft_cap=None,
    dlogsumexp=None,
):
    """The output, the log-sum-exp as one number, and all gradients."""
    group = query.shape[2] // key.shape[2]
    q, dy = (wide(array).swapaxes(1, 2) for array in (query, doutput))
    k, v = (wide(array).swapaxes(1, 2).repeat(group, axis=1) for array in (key, value))
    scale = q.shape[-1] ** -0.5 if scale is None else scale
    scores, slopes = scale * q @ k.swapaxes(2, 3), 1
    if soft_cap:
        scores, slopes = soft_cap * np.tanh(scores / soft_cap), np.cosh(scores / soft_cap) ** -2
    scores = np.where(kept, scores + wide(bias, 0), -np.inf)
    logsumexp = np.logaddexp.reduce(scores, axis=-1, keepdims=True, initial=-np.inf)
    blind = logsumexp == -np.inf
    logsumexp[blind] = 0
    weights = np.exp(scores - logsumexp)
    factors = dropout_factors(scores.shape, float(np.float32(dropout)), seed) if dropout else 1
    dweights = dy @ v.swapaxes(2, 3) * factors
    dscores = weights * (dweights - (weights * dweights).sum(axis=-1, keepdims=True))
    if dlogsumexp is not None:
        dscores += weights * wide(dlogsumexp)[..., None]

    def shared(grad):
        return grad.reshape(len(grad), key.shape[2], group, *grad.shape[2:]).sum(2).swapaxes(1, 2)

    results = {
        "output": (weights * factors @ v).swapaxes(1, 2),
        "logsumexp": np.where(blind, -1, logsumexp)[..., 0],
        "dquery": (scale * dscores * slopes @ k).swapaxes(1, 2),
        "dkey": shared(scale * (dscores * slopes).swapaxes(2, 3) @ q),
        "dvalue": shared((weights * factors).swapaxes(2, 3) @ dy),
    }
    if bias is not None:
        sizes = (1,) * (4 - bias.ndim) + bias.shape
        axes = tuple(axis for axis, size in enumerate(sizes) if size == 1)
        results["dbias"] = dscores.sum(axes).reshape(bias.shape)
    return results
