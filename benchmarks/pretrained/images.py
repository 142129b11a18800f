"""`optimize` on convolutional networks, against stock TensorFlow and the dedicated runtimes."""

from __future__ import annotations

import functools
import itertools
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import keras
import numpy as np
import tensorflow as tf

import tf_blocksparse as bs
from benchmarks.harness import Run, check, normal, traced
from benchmarks.pretrained import converted, photographs, presets
from benchmarks.pretrained.optimized import error, race

APPLICATIONS = "ResNet50", "MobileNetV2", "EfficientNetB0"
LAYERS = (56, 64), (28, 128), (14, 256), (7, 512)  # sides and channels
REPEATS = 8


def application(name: str) -> Any:
    """With random weights, and batch norms whose statistics are those of real photographs."""
    keras.utils.set_random_seed(0)
    model = getattr(keras.applications, name)(weights=None, classifier_activation=None)
    for layer in model.layers:
        if isinstance(layer, keras.layers.BatchNormalization):
            layer.momentum = 0.0
    model(images_for(name, 8), training=True)
    return model


def images_for(name: str, batch: int) -> Any:
    """EfficientNet normalises its pixels itself."""
    images = photographs.crops(batch, 0)
    return images * 58 + 115 if name.startswith("EfficientNet") else images


def _against_peers(name: str, sst2: Path | None, rounds: int) -> Iterator[str]:
    model = application(name)
    ours = {
        "stock": tf.function(model),
        "optimize": bs.optimize(model, report=None),
        "optimize int8": bs.optimize(model, quantize="int8", report=None),
    }
    for batch in 1, 8:
        images = images_for(name, batch)
        x, floats = tf.constant(images), converted.float_peers(model, batch)
        exact = np.float64(ours["stock"](x))
        for peer, function in {"optimize": ours["optimize"], **floats}.items():
            check(peer, function(x), [exact], 1e-3)
        contenders = ours | floats | converted.int8_peers(model, images)
        runs = {peer: functools.partial(function, x) for peer, function in contenders.items()}
        yield f"a batch of {batch}: {race(dict(runs), rounds)}"
    sizes = [_megabytes(ours[each]) for each in ("optimize", "optimize int8")]
    yield f"export: {sizes[0]:.1f} MB, and {sizes[1]:.1f} MB in int8"


def _megabytes(optimized: Any) -> float:
    """Of its export."""
    with tempfile.TemporaryDirectory() as folder:
        optimized.export(folder)
        return sum(file.stat().st_size for file in Path(folder).rglob("*") if file.is_file()) / 1e6


def resnet_accuracy(sst2: Path | None, rounds: int) -> Iterator[str]:
    model = presets.image_classifier(presets.RESNET50)
    # On 400 crops, the agreement varies by a point from one draw to the next.
    batches = [each for seed in range(1, 6) for each in np.split(photographs.crops(400, seed), 50)]
    exact, logits = (
        np.concatenate([function(batch) for batch in batches])
        for function in (tf.function(model), bs.optimize(model, quantize="int8", report=None))
    )
    agreement = np.mean(logits.argmax(1) == exact.argmax(1))
    spread = error(logits - exact.mean(), exact - exact.mean())
    yield f"int8 on {len(exact)} crops: agreement {agreement:.1%}, error {spread:.3f} of the spread"


def sparse_layer(sst2: Path | None, rounds: int) -> Iterator[str]:
    """The 3 x 3 layers of ResNet50, with a quarter of their blocks of 16 and with all."""
    for batch, (side, channels), quantize in itertools.product((1, 8), LAYERS, (None, "int8")):
        x, runs = normal([batch, side, side, channels]), {}
        for name, density in ("dense", 1.0), ("25%", 0.25):
            layout = bs.BlockLayout.random((channels, channels), 16, density, seed=0)
            filters = normal([3, 3, *layout.weight_shape], stddev=(9 * channels * density) ** -0.5)
            packed = bs.prepack(filters, layout, quantize=quantize)
            layer = functools.partial(bs.conv, filters=packed, padding="same")
            check(name, layer(x), [np.float64(tf.nn.conv2d(x, packed.unpack(), 1, "SAME"))], 0.02)
            runs[name] = _repeated(layer, x)
        shape = f"{batch} x {side} x {side} x {channels}"
        yield f"{shape} in {quantize or 'float32'}, {REPEATS} times: {race(runs, rounds)}"


def _repeated(layer: Any, x: tf.Tensor) -> Run:
    """One after another in one graph, since a call of it takes longer than a sparse layer."""

    def each_in_turn(x: tf.Tensor) -> tf.Tensor:
        for _ in range(REPEATS):
            x = layer(x)
        return x

    return traced(each_in_turn, x)


PARTS: dict[str, Any] = {
    **{name.lower(): functools.partial(_against_peers, name) for name in APPLICATIONS},
    "resnet50-accuracy": resnet_accuracy,
    "sparse-conv": sparse_layer,
}
