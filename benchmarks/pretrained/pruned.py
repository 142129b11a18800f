"""`prune`: its accuracy, the speed-up that it was asked for, and magnitude pruning beside it."""

from __future__ import annotations

import functools
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import tensorflow as tf

import tf_blocksparse as bs
from benchmarks.pretrained import images, photographs, presets, runtimes
from benchmarks.pretrained.optimized import any_shape, error, race

EXAMPLES = 512
Part = Callable[[Path | None, int], Iterator[str]]


def _needs_text(part: Callable[[Path, int], Iterator[str]]) -> Part:
    return lambda sst2, rounds: part(sst2, rounds) if sst2 else iter(["left out: it needs --sst2"])


def _timed(model: Any, data: Any, **amount: Any) -> tuple[Any, str]:
    start = time.perf_counter()
    return bs.prune(model, data, **amount, report=None), f"in {time.perf_counter() - start:.0f} s"


def _rivals(model: Any, data: Any, score: Callable[[Any], str]) -> Iterator[str]:
    yield f"dense: {score(model)}"
    for density in 0.75, 0.5:
        pruned, took = _timed(model, data, density=density)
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
    exact = presets.predict(any_shape(tf.function(model)), inputs)
    yield f"dense: accuracy {np.mean(exact.argmax(1) == labels):.1%}"
    runs = {
        "stock": tf.function(model),
        "optimize": bs.optimize(model, report=None),
        "ONNX Runtime int8": runtimes.onnx_runtime(presets.DISTILBERT, "int8"),
    }
    for speedup in 2, 3:
        pruned, took = _timed(model, data, speedup=speedup)
        for quantize in None, "int8":
            name = f"speedup={speedup}{', int8' * bool(quantize)}"
            runs[name] = bs.optimize(pruned, quantize=quantize, report=None)
            logits = presets.predict(any_shape(runs[name]), inputs)
            accuracy, agreement = (
                np.mean(logits.argmax(1) == y) for y in (labels, exact.argmax(1))
            )
            yield (
                f"{name}, {took}: accuracy {accuracy:.1%}, agreement {agreement:.1%}, "
                f"error of the logits {error(logits, exact):.3f}"
            )
    batches = {
        "32 sentences padded to the longest": presets.padded_batch(presets.DISTILBERT, sst2, None),
        "8 x 128": presets.random_tokens(8, 128),
    }
    for what, batch in batches.items():
        x = tf.nest.map_structure(tf.constant, batch)
        yield f"{what}: {race({name: functools.partial(f, x) for name, f in runs.items()}, rounds)}"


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
    crops = photographs.crops(200, 1)
    exact = model.predict(crops, verbose=0)

    def score(each: Any) -> str:
        logits = each.predict(crops, verbose=0)
        agreement = np.mean(logits.argmax(1) == exact.argmax(1))
        return f"agreement {agreement:.1%}, error {error(logits, exact):.3f}"

    return _rivals(model, photographs.crops(128, 0), score)


def resnet50(sst2: Path | None, rounds: int) -> Iterator[str]:
    """It is scored on other photographs than it is fitted on."""
    model = presets.image_classifier(presets.RESNET50)
    pruned, took = _timed(model, photographs.crops(160, 0, photographs.OTHERS), speedup=1.5)
    fast = {"dense": bs.optimize(model, report=None), "pruned": bs.optimize(pruned, report=None)}
    batches = np.split(photographs.crops(200, 1), 25)
    exact, logits = (np.concatenate([f(batch) for batch in batches]) for f in fast.values())
    yield f"speedup=1.5, {took}: agreement {np.mean(logits.argmax(1) == exact.argmax(1)):.1%}"
    yield race({name: functools.partial(f, batches[0]) for name, f in fast.items()}, rounds)


def mobilenet(sst2: Path | None, rounds: int) -> Iterator[str]:
    """With random weights, so only the speed says anything."""
    model, data = images.application("MobileNetV2"), photographs.crops(32, 0)
    fast = {"dense": bs.optimize(model, report=None)}
    for speedup in 1.5, 2.5:
        fast[f"speedup={speedup}"] = bs.optimize(
            _timed(model, data, speedup=speedup)[0], report=None
        )
    yield race({name: functools.partial(f, data) for name, f in fast.items()}, rounds)


PARTS: dict[str, Part] = {
    "prune-distilbert": distilbert,
    "prune-gpt2": gpt2,
    "prune-minilm": minilm,
    "prune-resnet": resnet,
    "prune-resnet50": resnet50,
    "prune-mobilenet": mobilenet,
}
