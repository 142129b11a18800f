"""Prunes, optimises and exports a pretrained sentiment model, and compares it with the original.

Run it with `make pretrained`, which gives keras-hub an environment of its own.
"""

from __future__ import annotations

import argparse
import statistics
import sys
import time
from pathlib import Path
from typing import Any

import huggingface_hub
import keras_hub
import matplotlib.figure
import numpy as np
import safetensors
import tensorflow as tf

import tf_blocksparse as bs

MODEL = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
BATCH, LENGTH, ROUNDS, FITTED, FEWEST = 32, 128, 5, 512, 32
KINDS: dict[str, Any] = {
    "stock ops": {"target": "stock"},  # which TensorFlow Serving runs
    "float32": {},
    "int8": {"quantize": "int8"},
}


def built_in_text() -> list[str]:
    """Reviews made of stock phrases. They vary less than real ones, so agreement is flattered."""
    parts = [
        "the plot|this film|her performance|the script|its last hour|the cast|every scene|the "
        "score|his debut|the sequel|the dialogue|this comedy|the camera work|a long opening",
        "is|seems|turns out|is never|remains|is far from|is hardly|grows|feels|is at times",
        "moving|dull|sharp and funny|a mess|tender|predictable|gripping|clumsy|full of life|"
        "shallow|a delight|overlong|honest|forgettable|inventive|tiresome|quietly wise|cheap",
        ", and i would watch it again|, though few will care|from start to finish|, as the "
        "director intended|despite a fine premise|, which is a pity|, to my surprise|for a "
        "summer release|, and the children in the audience knew it|in the best sense|by any "
        "standard|, but nothing else comes close this year",
    ]
    rng = np.random.default_rng(0)
    return [" ".join(rng.choice(part.split("|")) for part in parts) for _ in range(2 * FITTED)]


def read_text(path: Path) -> list[str]:
    try:
        lines = path.read_text("utf-8-sig").splitlines()
    except OSError as error:
        sys.exit(f"cannot read {path}: {error.strerror}")
    except UnicodeError:
        sys.exit(f"{path} is not UTF-8; save it in that encoding")
    if len(texts := [line.strip() for line in lines if line.strip()]) < FEWEST:
        sys.exit(f"{path} has {len(texts)} examples, one a line, and needs at least {FEWEST}")
    return texts


def download() -> tuple[Any, Any]:
    """The model and its preprocessor. keras-hub converts the backbone, but not the head."""
    models, preset = keras_hub.models, f"hf://{MODEL}"
    model = models.DistilBertTextClassifier(models.Backbone.from_preset(preset), 2, None)
    path = huggingface_hub.hf_hub_download(MODEL, "model.safetensors")
    with safetensors.safe_open(path, "numpy") as file:
        for layer, name in (
            (model.pooled_dense, "pre_classifier"),
            (model.output_dense, "classifier"),
        ):
            layer.set_weights(
                [file.get_tensor(f"{name}.weight").T, file.get_tensor(f"{name}.bias")]
            )
    kind = models.DistilBertTextClassifierPreprocessor
    return model, kind.from_preset(preset, sequence_length=LENGTH)


def export_stock(model: Any, signature: Any, folder: Path) -> None:
    """Keras's own `export` writes each weight twice, which would flatter the other sizes."""
    module = tf.Module()
    module.weights = [variable.value for variable in model.variables]
    module.serve = tf.function(lambda inputs: model(inputs), signature)
    tf.saved_model.save(module, folder)


def trimmed(batch: dict[str, tf.Tensor]) -> dict[str, tf.Tensor]:
    """Padded only to its longest example."""
    length = np.sum(batch["padding_mask"], 1).max()
    return {name: x[:, :length] for name, x in batch.items()}


def decisions(serve: Any, inputs: dict[str, tf.Tensor]) -> Any:
    batches = tf.data.Dataset.from_tensor_slices(inputs).batch(BATCH)
    return np.concatenate([np.argmax(serve(trimmed(batch)), 1) for batch in batches])


def median_times(loaded: dict[str, Any], batch: dict[str, tf.Tensor]) -> dict[str, float]:
    times: dict[str, list[float]] = {name: [] for name in loaded}
    for _ in range(ROUNDS):
        for name, each in loaded.items():
            start = time.perf_counter()
            each.serve(batch)
            times[name].append(time.perf_counter() - start)
    return {name: statistics.median(own) for name, own in times.items()}


def compare(folders: dict[str, Path], inputs: dict[str, tf.Tensor], plot: Path) -> None:
    """Of the exports, as a server would load them."""
    loaded = {name: tf.saved_model.load(folder) for name, folder in folders.items()}
    long = {name: x[:BATCH] for name, x in inputs.items()}
    times, long_times = (median_times(loaded, batch) for batch in (trimmed(long), long))
    answers = {name: decisions(each.serve, inputs) for name, each in loaded.items()}

    axes = matplotlib.figure.Figure((6, 3.5), layout="constrained").subplots()
    shares = [1 - np.mean(batch["padding_mask"]) for batch in (trimmed(long), long)]
    print(
        f"\nTime of {len(long['padding_mask'])} sentences padded to the longest ({shares[0]:.0%} "
        f"padding), and to {LENGTH} ({shares[1]:.0%}).\n"
        f"Agreement is on {len(answers['stock'])} examples that were not fitted."
    )
    print(f"{'model':<20}{'time':>10}{'speed':>8}{f'at {LENGTH}':>8}{'size':>10}{'agreement':>11}")
    for name, folder in folders.items():
        speed, long_speed = (each["stock"] / each[name] for each in (times, long_times))
        size = sum(file.stat().st_size for file in folder.rglob("*")) / 1e6
        agreement = 100 * np.mean(answers[name] == answers["stock"])
        print(
            f"{name:<20}{1000 * times[name]:>7.0f} ms{speed:>7.1f}x{long_speed:>7.1f}x"
            f"{size:>7.0f} MB{agreement:>10.1f}%"
        )
        axes.plot(speed, agreement, "o", label=name)
    axes.set(xlabel="speed over stock", ylabel="agreement with stock (%)")
    axes.legend()
    axes.figure.savefig(plot)
    print(f"The exports and a plot are in {plot.parent}.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--text", type=Path, help="one example a line (default: built-in reviews)")
    parser.add_argument("--densities", type=float, nargs="+", default=[0.5, 0.25])
    parser.add_argument("--output", type=Path, default=Path("build/pretrained"))
    options = parser.parse_args()
    if not all(0 < density <= 1 for density in options.densities):
        parser.error("a density must be in (0, 1]")
    texts = read_text(options.text) if options.text else built_in_text()
    model, preprocess = download()
    data, others = (preprocess(texts[first::2][:FITTED]) for first in (0, 1))
    signature = [{name: tf.TensorSpec([None, None], x.dtype, name) for name, x in data.items()}]

    folders = {"stock": options.output / "stock"}
    export_stock(model, signature, folders["stock"])
    for density in 1, *options.densities:
        pruned = bs.prune(model, data, density) if density < 1 else model
        for kind, options_of_kind in KINDS.items():
            name = f"{density:.0%}, {kind}"
            folders[name] = options.output / name.replace("%, ", "-").replace(" ", "-")
            bs.optimize(pruned, report=None, **options_of_kind).export(folders[name], signature)
    compare(folders, others, options.output / "agreement.png")


if __name__ == "__main__":
    main()
