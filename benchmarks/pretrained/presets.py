"""The models, as keras-hub loads them, and their inputs."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import huggingface_hub
import keras
import keras_hub
import numpy as np
import safetensors.numpy
import tokenizers

DISTILBERT = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
VIT = "google/vit-base-patch16-224"
GPT2 = "openai-community/gpt2"
SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
RESNET18 = "timm/resnet18.a1_in1k"
RESNET50 = "timm/resnet50.a1_in1k"
MINILM = "sentence-transformers/all-MiniLM-L6-v2"

Inputs = dict[str, Any]


def backbone(name: str) -> Any:
    return keras_hub.models.Backbone.from_preset(f"hf://{name}", dtype="float32")


def image_classifier(name: str) -> Any:
    return keras_hub.models.ImageClassifier.from_preset(f"hf://{name}", preprocessor=None)


def sentiment() -> Any:
    """keras-hub converts DistilBERT's backbone, but not its head."""
    model = keras_hub.models.DistilBertTextClassifier(backbone(DISTILBERT), 2, preprocessor=None)
    path = huggingface_hub.hf_hub_download(DISTILBERT, "model.safetensors")
    with safetensors.safe_open(path, "numpy") as file:
        for layer, name in (
            (model.pooled_dense, "pre_classifier"),
            (model.output_dense, "classifier"),
        ):
            layer.set_weights(
                [file.get_tensor(f"{name}.weight").T, file.get_tensor(f"{name}.bias")]
            )
    return model


def sentence_embedding() -> Any:
    """MiniLM with the pooling of sentence-transformers."""
    x = {
        name: keras.Input([None], dtype="int32", name=name)
        for name in ("token_ids", "padding_mask")
    }
    states = backbone(MINILM)(x | {"segment_ids": x["token_ids"] * 0})
    mask = keras.ops.cast(x["padding_mask"], "float32")[..., None]
    return keras.Model(x, keras.ops.normalize(keras.ops.sum(states["sequence_output"] * mask, 1)))


def language_model(name: str) -> Any:
    kind = keras_hub.models.GPT2CausalLM if name == GPT2 else keras_hub.models.Llama3CausalLM
    model = kind(backbone(name), preprocessor=None)
    model.compile(sampler="greedy")
    return model


def sentences(folder: Path, part: str) -> tuple[list[str], Any]:
    """Of SST-2, with their labels."""
    rows = [line.split("\t") for line in (folder / f"{part}.tsv").read_text("utf-8").splitlines()]
    return [text for text, _ in rows], np.array([int(label) for _, label in rows])


def padded(name: str, texts: list[str]) -> Inputs:
    """For a model of BERT's kind. They share one vocabulary."""
    vocabulary = huggingface_hub.hf_hub_download(name, "vocab.txt")
    tokenizer = tokenizers.BertWordPieceTokenizer(vocabulary)
    tokenizer.enable_padding()
    ids = np.array([each.ids for each in tokenizer.encode_batch(texts)], np.int32)
    return {"token_ids": ids, "padding_mask": (ids != 0).astype(np.int32)}


def padded_batch(name: str, sst2: Path | None, length: int | None) -> Inputs:
    """32 sentences, padded to that length or to the longest. Without SST-2, random ones."""
    if sst2:
        x = padded(name, sentences(sst2, "dev")[0][:32])
    else:
        lengths = np.random.default_rng(0).integers(6, 40, (32, 1))
        real = (np.arange(lengths.max()) < lengths).astype(np.int32)
        x = {key: each * real for key, each in random_tokens(*real.shape).items()}
    more = length - x["token_ids"].shape[1] if length else 0
    return {key: np.pad(each, [(0, 0), (0, more)]) for key, each in x.items()}


def running_text(name: str, texts: list[str], length: int) -> Inputs:
    """The sentences one after another, in rows of that many tokens."""
    tokenizer = tokenizers.Tokenizer.from_file(
        huggingface_hub.hf_hub_download(name, "tokenizer.json")
    )
    ids = np.array(tokenizer.encode(" ".join(texts)).ids, np.int32)
    ids = ids[: len(ids) // length * length].reshape(-1, length)
    return {"token_ids": ids, "padding_mask": np.ones_like(ids)}


def random_tokens(batch: int, length: int) -> Inputs:
    ids = np.random.default_rng(0).integers(1000, 20000, (batch, length), np.int32)
    return {"token_ids": ids, "padding_mask": np.ones_like(ids)}


def predict(function: Any, inputs: Inputs, size: int = 32) -> Any:
    """In batches of like length, without the padding that they share."""
    lengths = inputs["padding_mask"].sum(1)
    order = np.argsort(lengths, kind="stable")
    batches = np.split(order, range(size, len(order), size))
    results = [
        function({k: x[rows, : lengths[rows].max()] for k, x in inputs.items()}) for rows in batches
    ]
    return np.concatenate(results)[np.argsort(order)]


def perplexity(function: Any, inputs: Inputs) -> float:
    losses = []
    for index, ids in enumerate(inputs["token_ids"]):
        logits = np.asarray(function({k: x[index : index + 1] for k, x in inputs.items()}))[0, :-1]
        logits = logits - logits.max(1, keepdims=True)
        losses.append(np.log(np.exp(logits).sum(1)) - logits[np.arange(len(logits)), ids[1:]])
    return float(np.exp(np.mean(losses)))
