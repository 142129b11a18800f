"""`optimize` on networks other than classifiers, with random weights."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import keras
import numpy as np
import tensorflow as tf
from keras import layers

import tf_blocksparse as bs
from benchmarks.harness import check, normal
from benchmarks.pretrained import converted
from benchmarks.pretrained.optimized import race


def _normed(x: Any) -> Any:
    return layers.ReLU()(layers.BatchNormalization()(x))


def unet() -> Any:
    def level(x: Any, channels: int) -> Any:
        for _ in range(2):
            x = _normed(layers.Conv2D(channels, 3, padding="same")(x))
        return x

    x = inputs = keras.Input([128, 128, 3])
    skipped = []
    for channels in 32, 64, 128:
        skipped.append(level(x, channels))
        x = layers.MaxPool2D()(skipped[-1])
    x = level(x, 256)
    for channels in 128, 64, 32:
        up = layers.Conv2DTranspose(channels, 2, 2)(x)
        x = level(layers.Concatenate()([up, skipped.pop()]), channels)
    return keras.Model(inputs, layers.Conv2D(2, 1)(x))


def dcgan() -> Any:
    inputs = keras.Input([128])
    x = layers.Reshape([8, 8, 256])(layers.Dense(8 * 8 * 256)(inputs))
    for channels in 256, 128, 64:
        x = _normed(layers.Conv2DTranspose(channels, 4, 2, "same")(x))
    return keras.Model(inputs, layers.Conv2DTranspose(3, 3, 2, "same", activation="tanh")(x))


def latent_decoder() -> Any:
    """A small one of the kind that diffusion models have."""

    def convolved(x: Any, channels: int) -> Any:
        x = layers.Activation("silu")(layers.GroupNormalization(32)(x))
        return layers.Conv2D(channels, 3, padding="same")(x)

    x = inputs = keras.Input([32, 32, 4])
    for index, channels in enumerate((128, 128, 64)):
        x = layers.Conv2D(channels, 3, padding="same")(layers.UpSampling2D()(x) if index else x)
        for _ in range(2):
            x += convolved(convolved(x, channels), channels)
    return keras.Model(inputs, convolved(x, 3))


def darknet() -> Any:
    """A small backbone of the kind that YOLOv3 has."""

    def convolved(x: Any, channels: int, taps: int, stride: int = 1) -> Any:
        x = layers.Conv2D(channels, taps, stride, "same")(x)
        return layers.LeakyReLU(0.1)(layers.BatchNormalization()(x))

    inputs = keras.Input([256, 256, 3])
    x = convolved(inputs, 16, 3)
    for channels, blocks in (32, 1), (64, 2), (128, 3), (256, 3), (512, 1):
        x = convolved(x, channels, 3, 2)
        for _ in range(blocks):
            x += convolved(convolved(x, channels // 2, 1), channels, 3)
    return keras.Model(inputs, layers.Conv2D(255, 1)(x))


def mobilefacenet() -> Any:
    """The blocks of MobileFaceNet, which have PReLU."""

    def activated(x: Any) -> Any:
        slopes = keras.initializers.RandomUniform(0, 0.5)
        return layers.PReLU(slopes, shared_axes=[1, 2])(layers.BatchNormalization()(x))

    inputs = keras.Input([112, 112, 3])
    x = activated(layers.Conv2D(64, 3, 2, "same")(inputs))
    x = activated(layers.DepthwiseConv2D(3, 1, "same")(x))
    stages = (2, 64, 5, 2), (4, 128, 1, 2), (2, 128, 6, 1), (4, 128, 1, 2), (2, 128, 2, 1)
    for expansion, channels, blocks, stride in stages:
        for index in range(blocks):
            y = activated(layers.Conv2D(x.shape[-1] * expansion, 1)(x))
            y = activated(layers.DepthwiseConv2D(3, 1 if index else stride, "same")(y))
            y = layers.BatchNormalization()(layers.Conv2D(channels, 1)(y))
            x = x + y if x.shape == y.shape else y
    return keras.Model(inputs, activated(layers.Conv2D(512, 1)(x)))


def lstm() -> Any:
    return keras.Sequential([keras.Input([100, 128]), layers.LSTM(128), layers.Dense(16)])


def bidirectional_lstm() -> Any:
    both = [layers.Bidirectional(layers.LSTM(256, return_sequences=True)) for _ in range(2)]
    return keras.Sequential([keras.Input([100, 256]), *both, layers.Dense(32)])


def _compare(build: Callable[[], Any], batch: int, has_peers: bool, rounds: int) -> str:
    keras.utils.set_random_seed(0)
    model = build()
    model.name = build.__name__  # The converted files are kept under it.
    x = normal([batch, *model.input_shape[1:]])
    floats = {"stock": tf.function(model), "optimize": bs.optimize(model, report=None)}
    # Conversion would leave an RNN as a loop, and not give it the peers' own ops for one.
    xla = {"XLA": tf.function(model, jit_compile=True)}
    floats |= converted.float_peers(model, batch) if has_peers else xla
    for name, function in floats.items():
        check(name, function(x), [np.float64(floats["stock"](x))], 1e-3)
    contenders = floats | {"optimize int8": bs.optimize(model, quantize="int8", report=None)}
    runs = {name: functools.partial(function, x) for name, function in contenders.items()}
    return f"{build.__name__}, on a batch of {batch}: {race(dict(runs), rounds)}"


def _generators(sst2: Path | None, rounds: int) -> Iterator[str]:
    return (_compare(build, 1, True, rounds) for build in (unet, dcgan, latent_decoder))


def _other_activations(sst2: Path | None, rounds: int) -> Iterator[str]:
    return (_compare(build, 1, True, rounds) for build in (darknet, mobilefacenet))


def _rnns(sst2: Path | None, rounds: int) -> Iterator[str]:
    for build in lstm, bidirectional_lstm:
        yield from (_compare(build, batch, False, rounds) for batch in (1, 32))


PARTS: dict[str, Any] = {
    "generators": _generators,
    "activations": _other_activations,
    "rnns": _rnns,
}
