"""Checks of tests/kernels at the widths of real models, which between them reach each tuned kernel.

They have few rows, since more rows would only repeat the same accesses.
"""

import numpy as np

from kernels import (
    test_attention,
    test_channelwise,
    test_conv,
    test_elementwise,
    test_epilogue_grad,
    test_group_norm,
    test_matmul,
    test_norm,
    test_packed,
    test_recurrence,
    test_windows,
)
from kernels.backends import Emulator
from kernels.checks import DTYPES, normal
from kernels.dense_attention import band
from kernels.dense_conv import Geometry
from kernels.layouts import Layout

BLOCK_OF_TILE = {"tall64": 64, "tall32": 32, "tall16": 16, "short32": 32}
IMAGE = Geometry((16, 16), (3, 3), (1, 1), (1, 1), "same")


class OneRun(Emulator):
    """Runs each op once, so that its traffic is counted once."""

    def run(self, op, inputs, attributes=None, *, offset=False, aliases=None, tf32=False):
        call = self.call(op, inputs, attributes or {})
        return self._run_once(call, inputs, offset, aliases or {}, tf32, again=False)


def each_tile(gpu):
    """Makes the launcher pick each shape of tile in turn, and gives a block size for it."""
    for tile, block in BLOCK_OF_TILE.items():
        with gpu.tuned(tile=tile):
            yield block


def one_line(rng, features, block, blocks):
    """A layout with some blocks in the first row and column, so that both directions have work."""
    mask = np.zeros((features // block,) * 2, bool)
    chosen = rng.choice(len(mask), blocks, replace=False)
    mask[chosen, 0] = mask[0, chosen] = True
    return Layout.of(mask, block)


def products(gpu, rng, dtype):
    for block in each_tile(gpu):
        layout = one_line(rng, 768, block, 192 // block)
        for transpose in False, True:
            test_matmul.check_matmul(gpu, rng, layout, dtype, 256, transpose, bias="same")
        test_matmul.check_sampled(gpu, rng, layout, dtype, 256)


def convolutions(gpu, rng, dtype):
    for block in each_tile(gpu):
        layout = Layout.of(np.eye(64 // block), block)
        test_conv.check_conv(gpu, rng, layout, IMAGE, dtype, batch=1, channels_first=block == 64)


def packed(gpu, rng, dtype):
    x = normal(rng, (32, 768), dtype)
    test_packed.check_packed(gpu, rng, Layout.of([[1]], (768, 256)), x, int8=True, bias="same")
    images = normal(rng, (1, 8, 8, 64), dtype)
    small = Geometry((8, 8), (3, 3), (1, 1), (1, 1), "same")
    test_windows.check_packed(gpu, rng, small, images, 64, int8=False, residual=True)
    test_channelwise.check_depthwise(gpu, rng, small, 64, dtype)
    test_channelwise.check_concat(gpu, rng, (1, 8, 8), (64, 32), dtype)
    test_elementwise.check(gpu, rng, (1, 8, 8, 64), dtype)
    test_recurrence.check(gpu, rng, batch=8, units=64)
    test_group_norm.check(gpu, rng, (1, 8, 8, 64), 64, dtype)


def norms(gpu, rng, dtype):
    for shape in (2048, 64), (192, 768), (48, 4096), (24, 16384), (16, 32768):
        test_norm.check(gpu, rng, shape, dtype, kind="layer")
        test_norm.check(gpu, rng, shape, dtype, kind="rms", beta=None, residual="same", dtotal=True)
    dy, saved = normal(rng, (2, 32, 3072), dtype)
    test_epilogue_grad.check(gpu, dy, saved, normal(rng, 3072, dtype), "gelu")


def attention(gpu, rng, dtype):
    for size in [64] if dtype == "float32" else [64, 128]:
        test_attention.check_attention(gpu, rng, dtype, band(), (128, 128), sizes=(size, size))
    decoding = {"lengths": (1, 1024), "sizes": (64, 64), "query_offset": np.int64(1023)}
    test_attention.check_attention(gpu, rng, dtype, band(), **decoding)


def run_all(gpu):
    for workload in products, convolutions, packed, norms, attention:
        for dtype in DTYPES:
            workload(gpu, np.random.default_rng(0), dtype)
