"""`bs.matmul` against the dense product."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import tensorflow as tf

import tf_blocksparse as bs
from benchmarks import harness, peers
from benchmarks.harness import Baseline, Line, Row, normal, traced
from benchmarks.machine import peak_flops

TITLE = "Matrix products"


@dataclass(frozen=True)
class Product:
    target: float | None = None
    shape: tuple[int, int] = (4096, 4096)
    block: int = 32
    density: float = 0.1
    batch: int = 512
    dtype: str = "float32"
    gradients: bool = False
    chain: int = 1  # products in one call, which share the cost of calling a tf.function
    skewed: bool = False  # a few full columns hold half of the blocks
    with_peers: bool = False

    @property
    def name(self) -> str:
        return (
            f"matmul {self.shape[0]}x{self.shape[1]} block={self.block} {self.density:.0%} "
            f"batch={self.batch} {self.dtype} {'gradients' if self.gradients else 'forward'}"
            + (f" chain={self.chain}" if self.chain > 1 else "")
            + " skewed" * self.skewed
        )

    def _work(self, product: Callable[..., tf.Tensor]) -> Callable[..., Any]:
        def forward(x: tf.Tensor, weights: tf.Tensor) -> tf.Tensor:
            return functools.reduce(product, [weights] * self.chain, x)

        return harness.with_gradients(forward) if self.gradients else forward

    def _layout(self) -> bs.BlockLayout:
        layout = bs.BlockLayout.random(self.shape, self.block, self.density / (1 + self.skewed))
        full = np.linspace(0, 1, layout.mask.shape[1]) < self.skewed * self.density / 2
        return bs.BlockLayout(layout.mask | full, self.block, self.shape)

    def _peers(self, x: tf.Tensor, matrix: tf.Tensor) -> list[Baseline]:
        def bsr(torch: Any, x: Any, matrix: Any) -> harness.Run:
            sparse, columns = matrix.T.contiguous().to_sparse_bsr(self.block), x.T.contiguous()
            return lambda: sparse @ columns

        return [
            *peers.pytorch("BSR product", bsr, [x, matrix], view=lambda y: y.T),
            *peers.onnx_runtime("MatMul", x, matrix),
        ]

    def measure(self, rounds: int) -> list[Line]:
        layout = self._layout()
        x = normal([self.batch, self.shape[0]], self.dtype)
        blocks = normal(layout.weight_shape, self.dtype, (self.shape[0] * self.density) ** -0.5)
        upstream = [normal([self.batch, self.shape[1]], self.dtype)] * self.gradients
        sparse = self._work(lambda x, blocks: bs.matmul(x, blocks, layout))
        unpacked = self._work(lambda x, blocks: tf.matmul(x, layout.unpack(blocks)))
        dense = traced(self._work(tf.matmul), x, layout.unpack(blocks), *upstream)
        products = self.chain * (3 if self.gradients else 1)
        weights = int(tf.size(blocks))
        words = normal([weights * blocks.dtype.size // 4])  # float32, so nothing is converted
        # Its weight gradient is the dense one, which is not the same result.
        baselines = [Baseline("`tf.matmul`", dense, self.target, same_result=not self.gradients)]
        if self.with_peers:
            baselines += self._peers(x, layout.unpack(blocks))
        return harness.compare(
            traced(sparse, x, blocks, *upstream),
            baselines,
            rounds,
            exact=harness.in_float64(unpacked, x, blocks, *upstream),
            tolerance=harness.TOLERANCES[self.dtype],
            traffic=traced(lambda: _read(words, products)),
            arithmetic=2 * self.batch * weights * products / peak_flops(self.dtype),
        )


def _read(words: tf.Tensor, times: int) -> list[tf.Tensor]:
    # Slices of different lengths copy nothing, and keep the graph optimiser from merging the sums.
    return [tf.reduce_sum(words[: words.shape[0] - 16 * i]) for i in range(times)]


PRODUCTS = (
    Product(8, with_peers=True),
    Product(7, gradients=True),
    Product(8, batch=384),
    Product(9, batch=24),
    Product(10, batch=1),
    Product(10, batch=16, with_peers=True),
    Product(batch=1, chain=8),
    Product(batch=16, chain=8),
    Product(6.5, block=16),
    Product(6, dtype="bfloat16"),
    Product(1.7, density=0.5),
    Product(0.85, density=1.0),
    Product(skewed=True),
    Product(batch=16, skewed=True),
    Product(3.2, (1024, 2560), block=16, density=0.25, batch=640, gradients=True),
    Product(3.5, (1024, 2560), block=32, density=0.25, batch=640, gradients=True),
    Product(shape=(768, 3000), density=0.25, batch=1000, gradients=True),
)


def rows() -> Iterator[Row]:
    for product in PRODUCTS:
        yield Row(product.name, product.measure)
