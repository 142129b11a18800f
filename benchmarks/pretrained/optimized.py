"""`optimize` against stock TensorFlow and the dedicated runtimes."""

from __future__ import annotations

import functools
import statistics
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import keras_hub
import numpy as np
import tensorflow as tf
from keras_hub.src.models.mixtral.mixtral_decoder import MixtralSparseMoeBlock

import tf_blocksparse as bs
from benchmarks.harness import Run, alternate, check, duration
from benchmarks.pretrained import presets, runtimes

PROMPT, NEW, SHORT = 32, 64, 16


def race(runs: dict[str, Run], rounds: int) -> str:
    """Each one's time, and the median of its speed-ups over the first."""
    times = alternate(list(runs.values()), rounds)
    return "; ".join(
        f"{name} {duration(statistics.median(own))} ({np.median(np.divide(times[0], own)):.2f}x)"
        for name, own in zip(runs, times, strict=True)
    )


def any_shape(function: Any) -> Any:
    """Traced once, for texts of every length."""
    specs = dict.fromkeys(("token_ids", "padding_mask"), tf.TensorSpec([None, None], tf.int32))
    concrete = function.get_concrete_function(specs)
    return lambda x: concrete(tf.nest.map_structure(tf.constant, x))


def _contenders(model: Any, name: str) -> dict[str, Any]:
    return {
        "stock": tf.function(model),
        "optimize": bs.optimize(model, report=None),
        "ONNX Runtime": runtimes.onnx_runtime(name),
        "OpenVINO": runtimes.openvino(name),
        "optimize int8": bs.optimize(model, quantize="int8", report=None),
        "ONNX Runtime int8": runtimes.onnx_runtime(name, "int8"),
        "OpenVINO int8": runtimes.openvino(name, "int8"),
    }


def _compare(contenders: dict[str, Any], x: Any, rounds: int) -> str:
    x = tf.nest.map_structure(tf.constant, x)
    exact = np.float64(contenders["stock"](x))
    for name in "optimize", "ONNX Runtime", "OpenVINO":
        check(name, contenders[name](x), [exact], 1e-4 if name == "optimize" else 1e-2)
    return race({name: functools.partial(f, x) for name, f in contenders.items()}, rounds)


def error(actual: Any, exact: Any) -> float:
    return float(np.linalg.norm(actual - exact) / np.linalg.norm(exact))


def _padded(contenders: dict[str, Any], name: str, sst2: Path | None, rounds: int) -> Iterator[str]:
    for length in 128, None:
        x = presets.padded_batch(name, sst2, length)
        shape, share = x["padding_mask"].shape, 1 - x["padding_mask"].mean()
        what = f"{shape[0]} {'sentences' if sst2 else 'random texts'} padded to {shape[1]}"
        yield f"{what}, {share:.0%} padding: {_compare(contenders, x, rounds)}"


def distilbert(sst2: Path | None, rounds: int) -> Iterator[str]:
    model = presets.sentiment()
    contenders = _contenders(model, presets.DISTILBERT)
    for batch, length in (1, 32), (1, 128), (8, 128):
        x = presets.random_tokens(batch, length)
        yield f"{batch} x {length}, no padding: {_compare(contenders, x, rounds)}"
    others = {
        "optimize under XLA": tf.function(contenders["optimize"], jit_compile=True),
        "optimize to stock ops": bs.optimize(model, target="stock", report=None),
    }
    yield from _padded(contenders | others, presets.DISTILBERT, sst2, rounds)
    if sst2:
        texts, labels = presets.sentences(sst2, "dev")
        inputs, exact = presets.padded(presets.DISTILBERT, texts), None
        for name in "optimize", "optimize int8", "ONNX Runtime int8":
            function = contenders[name] if "ONNX" in name else any_shape(contenders[name])
            logits = presets.predict(function, inputs)
            exact = logits if exact is None else exact
            accuracy = np.mean(logits.argmax(1) == labels)
            yield f"{name}: accuracy {accuracy:.1%}, error of the logits {error(logits, exact):.3f}"


def embeddings(sst2: Path | None, rounds: int) -> Iterator[str]:
    contenders = _contenders(presets.sentence_embedding(), presets.MINILM)
    yield f"8 x 96, no padding: {_compare(contenders, presets.random_tokens(8, 96), rounds)}"
    yield from _padded(contenders, presets.MINILM, sst2, rounds)


def window(sst2: Path | None, rounds: int) -> Iterator[str]:
    """Mistral's layers, with random weights."""
    sizes = {"num_query_heads": 4, "num_key_value_heads": 2, "intermediate_dim": 512}
    model = keras_hub.models.MistralBackbone(20000, 2, hidden_dim=256, sliding_window=256, **sizes)
    contenders = {"stock": tf.function(model), "optimize": bs.optimize(model, report=None)}
    for length in 1024, 4096, 8192:
        x = tf.nest.map_structure(tf.constant, presets.random_tokens(1, length))
        check("optimize", contenders["optimize"](x), [np.float64(contenders["stock"](x))], 1e-4)
        runs: dict[str, Run] = {name: functools.partial(f, x) for name, f in contenders.items()}
        yield f"a window of 256 in {length} tokens: {race(runs, max(1, rounds // 2))}"


def vit(sst2: Path | None, rounds: int) -> Iterator[str]:
    contenders = _contenders(presets.backbone(presets.VIT), presets.VIT)
    image = np.random.default_rng(0).uniform(-1, 1, (1, 224, 224, 3)).astype(np.float32)
    yield f"one image: {_compare(contenders, image, rounds)}"
    for name in "optimize int8", "ONNX Runtime int8":
        yield f"{name}: error {error(contenders[name](image), contenders['stock'](image)):.3f}"


def _short_answer(stock: Any, fast: Any, rounds: int) -> str:
    """It ends with a stop token, long before `max_length`."""
    prompt = presets.random_tokens(1, PROMPT)["token_ids"]

    def inputs(length: int) -> Any:
        ids = np.pad(prompt, [(0, 0), (0, length - PROMPT)])
        return {"token_ids": tf.constant(ids), "padding_mask": tf.constant(ids != 0)}

    answer = fast(inputs(128), None)["token_ids"].numpy()[0, PROMPT : PROMPT + SHORT].tolist()
    stop = max(answer, key=answer.index)  # the one that comes up last
    runs: dict[str, Run] = {
        f"{name} under {length}": functools.partial(function, inputs(length), (stop,))
        for name, function in (("stock", stock), ("optimize", fast))
        for length in (128, 1024)
    }
    return f"{answer.index(stop) + 1} tokens after {PROMPT}: {race(runs, max(1, rounds // 4))}"


def _generation(name: str, sst2: Path | None, rounds: int) -> Iterator[str]:
    model, x = presets.language_model(name), presets.random_tokens(1, PROMPT + NEW)
    x["padding_mask"] = np.arange(PROMPT + NEW)[None] < PROMPT

    def generate(function: Any) -> Any:
        model.generate_function = function
        return model.generate(x, stop_token_ids=None)["token_ids"]

    stock = model.make_generate_function()
    runs: dict[str, Run] = {"stock": functools.partial(generate, stock)}
    optimized = {
        quantize or "float32": bs.optimize(model.generate_step, quantize=quantize, report=None)
        for quantize in (None, "int8")
    }
    for kind, fast in optimized.items():
        runs[f"optimize {kind}"] = functools.partial(generate, fast)
        runs[f"CTranslate2 {kind}"] = runtimes.ctranslate2(
            name, kind, x["token_ids"][0, :PROMPT], NEW
        )
    np.testing.assert_array_equal(runs["optimize float32"](), runs["stock"]())
    yield f"{NEW} tokens after {PROMPT}: {race(runs, max(1, rounds // 4))}"
    yield _short_answer(stock, optimized["float32"], rounds)
    if sst2:
        text = presets.running_text(name, presets.sentences(sst2, "dev")[0][:100], 128)
        for quantize in None, "int8":
            value = presets.perplexity(bs.optimize(model, quantize=quantize, report=None), text)
            yield f"perplexity in {quantize or 'float32'}: {value:.2f}"


def mixtral(sst2: Path | None, rounds: int) -> Iterator[str]:
    block = MixtralSparseMoeBlock(512, 256, num_experts=64, top_k=4)
    x = tf.random.stateless_normal([1, 1024, 512], (0, 0))
    block(x)
    runs = {
        name: functools.partial(wrap(lambda x: block(x)[0]), x)
        for name, wrap in (
            ("stock", tf.function),
            ("optimize", functools.partial(bs.optimize, report=None)),
        )
    }
    check("optimize", runs["optimize"](), [np.float64(runs["stock"]())], 1e-5)
    yield f"64 experts, top 4, 1024 tokens: {race(dict(runs), rounds)}"


PARTS = {
    "distilbert": distilbert,
    "embeddings": embeddings,
    "window": window,
    "vit": vit,
    "gpt2": functools.partial(_generation, presets.GPT2),
    "smollm2": functools.partial(_generation, presets.SMOLLM2),
    "mixtral": mixtral,
}
