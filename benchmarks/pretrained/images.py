"""`optimize` on convolutional networks, against stock TensorFlow and the dedicated runtimes."""

from __future__ import annotations

import functools
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import keras
import numpy as np
import tensorflow as tf

import tf_blocksparse as bs
from benchmarks.harness import check
from benchmarks.pretrained import converted, photographs, presets
from benchmarks.pretrained.optimized import error, race

APPLICATIONS = "ResNet50", "MobileNetV2", "EfficientNetB0"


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
    sizes = [sum(v.numpy().nbytes for v in ours[each].variables) / 1e6 for each in list(ours)[1:]]
    yield f"weights: {sizes[0]:.1f} MB, and {sizes[1]:.1f} MB in int8"


def resnet_accuracy(sst2: Path | None, rounds: int) -> Iterator[str]:
    model = presets.image_classifier(presets.RESNET50)
    batches = np.split(photographs.crops(400, 1), 50)
    exact, logits = (
        np.concatenate([function(batch) for batch in batches])
        for function in (tf.function(model), bs.optimize(model, quantize="int8", report=None))
    )
    agreement = np.mean(logits.argmax(1) == exact.argmax(1))
    yield f"int8 on {len(exact)} crops: agreement {agreement:.1%}, error {error(logits, exact):.3f}"


PARTS: dict[str, Any] = {
    **{name.lower(): functools.partial(_against_peers, name) for name in APPLICATIONS},
    "resnet50-accuracy": resnet_accuracy,
}
