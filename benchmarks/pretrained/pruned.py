"""`prune` against magnitude pruning and against leaving more to blocks."""

from __future__ import annotations

import functools
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np
import tensorflow as tf

import tf_blocksparse as bs
from benchmarks.pretrained import photographs, presets, runtimes
from benchmarks.pretrained.optimized import any_shape, error, race
from tf_blocksparse.pruning import _prune

EXAMPLES = 512
Part = Callable[[Path | None, int], Iterator[str]]


def _needs_text(part: Callable[[Path, int], Iterator[str]]) -> Part:
    return lambda sst2, rounds: part(sst2, rounds) if sst2 else iter(["left out: it needs --sst2"])


def _timed(model: Any, data: Any, density: float) -> tuple[Any, str]:
    start = time.perf_counter()
    return bs.prune(model, data, density, report=None), f"in {time.perf_counter() - start:.0f} s"


def _rivals(model: Any, data: Any, score: Callable[[Any], str]) -> Iterator[str]:
    yield f"dense: {score(model)}"
    for density in 0.75, 0.5:
        pruned, took = _timed(model, data, density)
        cut = bs.densify(
            bs.sparsify(model, 16, density, force=True, layer_filter=_is_inner, report=None),
            report=None,
        )
        yield f"{density:.0%}, {took}: {score(pruned)}; by magnitude: {score(cut)}"


def _is_inner(layer: Any) -> bool:
    return layer.name not in ("predictions", "conv1_conv", "pooled_dense")


@_needs_text
def distilbert(sst2: Path, rounds: int) -> Iterator[str]:
    model = presets.sentiment()
    data = presets.padded(presets.DISTILBERT, presets.sentences(sst2, "train")[0][:EXAMPLES])
    texts, labels = presets.sentences(sst2, "dev")
    inputs = presets.padded(presets.DISTILBERT, texts)
    x = tf.nest.map_structure(tf.constant, presets.random_tokens(8, 128))
    exact = presets.predict(any_shape(tf.function(model)), inputs)
    yield f"dense: accuracy {np.mean(exact.argmax(1) == labels):.1%}"
    peer = runtimes.onnx_runtime(presets.DISTILBERT, "int8")
    runs = {"stock": tf.function(model), "ONNX Runtime int8": peer}
    for density in 0.5, 0.25:
        for kind, narrowing in ("pruned", _prune.NARROWING), ("partly in blocks", 0.75):
            with mock.patch.object(_prune, "NARROWING", narrowing):
                pruned, took = _timed(model, data, density)
            for quantize in (None, "int8")[: 1 + (density == 0.25)]:
                name = f"{kind} to {density:.0%}{', int8' * bool(quantize)}"
                runs[name] = bs.optimize(pruned, quantize=quantize, report=None)
                logits = presets.predict(any_shape(runs[name]), inputs)
                accuracy, agreement = (
                    np.mean(logits.argmax(1) == y) for y in (labels, exact.argmax(1))
                )
                yield (
                    f"{name}, {took}: accuracy {accuracy:.1%}, agreement {agreement:.1%}, "
                    f"error of the logits {error(logits, exact):.3f}"
                )
    yield f"8 x 128: {race({name: functools.partial(f, x) for name, f in runs.items()}, rounds)}"


@_needs_text
def gpt2(sst2: Path, rounds: int) -> Iterator[str]:
    data, text = (
        presets.running_text(presets.GPT2, presets.sentences(sst2, part)[0][:count], 128)
        for part, count in (("train", EXAMPLES), ("dev", 200))
    )

    def score(model: Any) -> str:
        return f"perplexity {presets.perplexity(bs.optimize(model, report=None), text):.1f}"

    return _rivals(presets.language_model(presets.GPT2), data, score)


@_needs_text
def minilm(sst2: Path, rounds: int) -> Iterator[str]:
    data, inputs = (
        presets.padded(presets.MINILM, presets.sentences(sst2, part)[0][:EXAMPLES])
        for part in ("train", "dev")
    )
    model = presets.sentence_embedding()

    def embed(model: Any) -> Any:
        return presets.predict(any_shape(bs.optimize(model, report=None)), inputs)

    exact = embed(model)
    return _rivals(model, data, lambda each: f"cosine {(embed(each) * exact).sum(1).mean():.3f}")


def resnet(sst2: Path | None, rounds: int) -> Iterator[str]:
    model = presets.image_classifier(presets.RESNET18)
    images = photographs.crops(200, 1)
    exact = model.predict(images, verbose=0)

    def score(each: Any) -> str:
        logits = each.predict(images, verbose=0)
        agreement = np.mean(logits.argmax(1) == exact.argmax(1))
        return f"agreement {agreement:.1%}, error {error(logits, exact):.3f}"

    return _rivals(model, photographs.crops(128, 0), score)


PARTS: dict[str, Part] = {
    "prune-distilbert": distilbert,
    "prune-gpt2": gpt2,
    "prune-minilm": minilm,
    "prune-resnet": resnet,
}
