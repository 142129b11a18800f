"""`bs.conv` against the dense convolution, and its other forms against the plain one."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import tensorflow as tf

import tf_blocksparse as bs
from benchmarks import harness, peers
from benchmarks.harness import Baseline, Line, Row, normal, traced
from benchmarks.machine import peak_flops

TITLE = "Convolution"
TAPS, BLOCK = 3, 32


@dataclass(frozen=True)
class Convolution:
    """With "same" padding, and as many outputs as inputs."""

    target: float | None = None  # over the dense convolution
    rate: float | None = None  # the target as a share of the first row's useful FLOP rate
    shape: tuple[int, ...] = (8, 28, 28, 256)
    density: float = 0.125
    groups: int = 0  # makes the layout block-diagonal
    stride: int = 1
    channels_first: bool = False
    dtype: str = "float32"
    gradients: bool = False

    @property
    def name(self) -> str:
        pattern = f"groups={self.groups}" if self.groups else f"{self.density * 100:g}%"
        return (
            f"conv {self._rank}-D {'x'.join(map(str, self.shape))} {pattern} "
            + f"stride={self.stride} " * (self.stride > 1)
            + "channels-first " * self.channels_first
            + f"{self.dtype} {'gradients' if self.gradients else 'forward'}"
        )

    @property
    def _rank(self) -> int:
        return len(self.shape) - 2

    @property
    def layout(self) -> bs.BlockLayout:
        channels = (self.shape[-1],) * 2
        if self.groups:
            return bs.BlockLayout.block_diagonal(channels, BLOCK, self.groups)
        return bs.BlockLayout.random(channels, BLOCK, self.density)

    @property
    def flops(self) -> int:
        positions = self.shape[0] * math.prod(-(-n // self.stride) for n in self.shape[1:-1])
        weights = TAPS**self._rank * math.prod(self.layout.weight_shape)
        return int(2 * positions * weights * (3 if self.gradients else 1))

    def inputs(self) -> list[tf.Tensor]:
        """The images, the filters and, for gradients, that of the result."""
        x = self._arranged(normal(self.shape, self.dtype))
        filters = normal((TAPS,) * self._rank + self.layout.weight_shape, self.dtype, 0.05)
        if not self.gradients:
            return [x, filters]
        return [x, filters, normal(self._sparse(x, filters).shape, self.dtype)]

    def _arranged(self, images: tf.Tensor) -> tf.Tensor:
        return tf.experimental.numpy.moveaxis(images, -1, 1) if self.channels_first else images

    def _work(self, forward: Callable[..., tf.Tensor]) -> Callable[..., Any]:
        return harness.with_gradients(forward) if self.gradients else forward

    def _sparse(self, x: tf.Tensor, filters: tf.Tensor) -> tf.Tensor:
        order = "channels_first" if self.channels_first else "channels_last"
        return bs.conv(
            x, filters, self.layout, strides=self.stride, padding="same", data_format=order
        )

    def _dense(self, x: tf.Tensor, kernel: tf.Tensor) -> tf.Tensor:
        x = tf.experimental.numpy.moveaxis(x, 1, -1) if self.channels_first else x
        return self._arranged(tf.nn.convolution(x, kernel, self.stride, "SAME"))

    def _grouped(self, x: tf.Tensor, kernel: tf.Tensor) -> list[Baseline]:
        """PyTorch in each of its memory formats."""
        parts = tf.split(kernel, self.groups, 3)
        diagonal = [tf.split(part, self.groups, 2)[i] for i, part in enumerate(parts)]

        def baseline(name: str, memory_format: str) -> list[Baseline]:
            def prepare(torch: Any, x: Any, kernel: Any) -> harness.Run:
                x, kernel = (
                    tensor.contiguous(memory_format=getattr(torch, memory_format))
                    for tensor in (x.permute(0, 3, 1, 2), kernel.permute(3, 2, 0, 1))
                )
                return lambda: torch.conv2d(x, kernel, padding=TAPS // 2, groups=self.groups)

            inputs = [x, tf.concat(diagonal, 3)]
            return peers.pytorch(name, prepare, inputs, 1, lambda y: y.permute(0, 2, 3, 1))

        return [
            *baseline("grouped, channels-last", "channels_last"),
            *baseline("grouped, channels-first", "contiguous_format"),
        ]

    def _baselines(self, x: tf.Tensor, kernel: tf.Tensor, *upstream: tf.Tensor) -> list[Baseline]:
        if self.rate is not None:
            first = CONVOLUTIONS[0]
            run, work = traced(first._sparse, *first.inputs()), self.flops / first.flops
            return [Baseline("the first row, per FLOP", run, self.rate, None, False, work)]
        dense = traced(self._work(self._dense), x, kernel, *upstream)
        # Its filter gradient is the dense one, which is not the same result.
        baselines = [Baseline("`tf.nn.conv2d`", dense, self.target, same_result=not self.gradients)]
        return baselines + (self._grouped(x, kernel) if self.groups else [])

    def measure(self, rounds: int) -> list[Line]:
        x, filters, *upstream = inputs = self.inputs()
        unpacked = self._work(lambda x, filters: self._dense(x, self.layout.unpack(filters)))
        size = math.prod(self.shape) * x.dtype.size
        return harness.compare(
            traced(self._work(self._sparse), *inputs),
            self._baselines(x, self.layout.unpack(filters), *upstream),
            rounds,
            exact=harness.in_float64(unpacked, *inputs),
            tolerance=harness.TOLERANCES[self.dtype],
            traffic=harness.moving(size // self.stride, *[1] * (3 if self.gradients else 1)),
            arithmetic=self.flops / peak_flops(self.dtype),
        )


CONVOLUTIONS = (
    Convolution(6.5),
    Convolution(5.5, gradients=True),
    Convolution(groups=8),
    Convolution(1.6, density=0.5),
    Convolution(rate=0.7, channels_first=True),
    Convolution(rate=0.7, stride=2),
    Convolution(rate=0.7, shape=(8, 784, 256)),
    Convolution(rate=0.7, shape=(2, 16, 14, 14, 256)),
    Convolution(dtype="bfloat16"),
    Convolution(shape=(3, 37, 50, 160), density=0.28, gradients=True),
)


def rows() -> Iterator[Row]:
    for convolution in CONVOLUTIONS:
        yield Row(convolution.name, convolution.measure)
