"""The same models in ONNX Runtime, OpenVINO and CTranslate2. Converted files are kept."""

from __future__ import annotations

from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

import tf_blocksparse as bs
from benchmarks.machine import THREADS
from benchmarks.peers import onnx_session
from benchmarks.pretrained import presets

FOLDER = Path("build/bench-models")
Peer = Callable[[Any], Any]


def _exported(name: str) -> Path:
    path = FOLDER / f"{Path(name).name}.onnx"
    if not path.exists():
        import torch
        import transformers

        FOLDER.mkdir(parents=True, exist_ok=True)
        if name == presets.VIT:
            model = transformers.ViTModel.from_pretrained(name, add_pooling_layer=False)
            inputs, axes = {"pixel_values": torch.zeros(1, 3, 224, 224)}, {}
        else:
            is_encoder = name == presets.MINILM
            kind = "AutoModel" if is_encoder else "AutoModelForSequenceClassification"
            model = getattr(transformers, kind).from_pretrained(name)
            mask = torch.tensor([[1, 1, 1], [1, 1, 0]])
            inputs = {"input_ids": mask, "attention_mask": mask.clone()}
            axes = {key: {0: "batch", 1: "length"} for key in inputs}
        options = {"input_names": list(inputs), "dynamic_axes": axes, "dynamo": False}
        torch.onnx.export(_by_name(model.eval(), [*inputs]), (*inputs.values(),), path, **options)
    return path


def _by_name(model: Any, names: list[str]) -> Any:
    """The exporter passes every default by position, which some of transformers' models refuse."""
    import torch

    class Called(torch.nn.Module):  # type: ignore[misc]
        def __init__(self) -> None:
            super().__init__()
            self.model = model

        def forward(self, *inputs: Any) -> Any:
            return self.model(**dict(zip(names, inputs, strict=True)))[0]

    return Called().eval()


def _feed(x: Any) -> dict[str, Any]:
    if not isinstance(x, dict):
        return {"pixel_values": np.transpose(x, (0, 3, 1, 2))}
    names = {"input_ids": "token_ids", "attention_mask": "padding_mask"}
    return {theirs: np.asarray(x[ours], np.int64) for theirs, ours in names.items()}


def _result(name: str, x: Any, y: Any) -> Any:
    if name != presets.MINILM:
        return y
    total = (np.asarray(x["padding_mask"], np.float32)[:, None] @ y)[:, 0]
    return total / np.linalg.norm(total, axis=1, keepdims=True)


def _onnx_file(name: str, quantize: str | None) -> Path:
    path = _exported(name)
    if quantize:
        from onnxruntime.quantization import quantize_dynamic

        # Its best: a scale for each output, and weights of 7 bits where x86 lacks VNNI, since its
        # sums saturate there.
        saturates = bs.info()["cpu_isa"] in ("avx2", "avx512")
        source, path = path, path.with_suffix(f".int{7 if saturates else 8}-by-output.onnx")
        if not path.exists():
            options = {"per_channel": True, "reduce_range": saturates}
            quantize_dynamic(source, path, ["MatMul", "Gemm"], **options)
    return path


def onnx_runtime(name: str, quantize: str | None = None) -> Peer:
    session = onnx_session(str(_onnx_file(name, quantize)))
    return lambda x: _result(name, x, session.run(None, _feed(x))[0])


def compiled_by_openvino(path: Path) -> Any:
    import openvino

    settings = {"INFERENCE_PRECISION_HINT": "f32", "INFERENCE_NUM_THREADS": THREADS}
    return openvino.Core().compile_model(path, "CPU", settings | {"ENABLE_CPU_PINNING": False})


def openvino(name: str, quantize: str | None = None) -> Peer:
    model = compiled_by_openvino(_onnx_file(name, quantize))
    return lambda x: _result(name, x, model(_feed(x))[0])


def ctranslate2(name: str, compute_type: str, prompt: Any, count: int) -> Callable[[], Any]:
    import ctranslate2
    import transformers

    path = FOLDER / Path(name).name
    if not path.exists():
        ctranslate2.converters.TransformersConverter(name).convert(
            str(path), quantization="float32"
        )
    generator = ctranslate2.Generator(str(path), compute_type=compute_type, intra_threads=THREADS)
    tokens = transformers.AutoTokenizer.from_pretrained(name).convert_ids_to_tokens(prompt.tolist())
    options = {"min_length": count, "max_length": count, "include_prompt_in_result": False}
    return lambda: generator.generate_batch([tokens], **options)
