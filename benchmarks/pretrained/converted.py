"""A Keras model of images in ONNX Runtime, OpenVINO and LiteRT. Converted files are kept."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import numpy as np
import tensorflow as tf
from tensorflow.python.framework.convert_to_constants import convert_variables_to_constants_v2

import tf_blocksparse as bs
from benchmarks.machine import THREADS
from benchmarks.peers import onnx_session
from benchmarks.pretrained.runtimes import FOLDER, Peer, compiled_by_openvino


def _frozen(model: Any, batch: int) -> Any:
    spec = tf.TensorSpec([batch, *model.input_shape[1:]])
    return convert_variables_to_constants_v2(tf.function(model).get_concrete_function(spec))


def _path(model: Any, batch: int, suffix: str) -> Path:
    FOLDER.mkdir(parents=True, exist_ok=True)
    return FOLDER / f"{model.name}-{batch}.{suffix}"


def _onnx_file(model: Any, batch: int) -> Path:
    path = _path(model, batch, "onnx")
    if not path.exists():
        import tf2onnx

        frozen = _frozen(model, batch)
        tf2onnx.convert.from_graph_def(
            frozen.graph.as_graph_def(),
            input_names=[frozen.inputs[0].name],
            output_names=[frozen.outputs[0].name],
            opset=17,
            output_path=str(path),
        )
    return path


def _calibrated_file(model: Any, images: Any) -> Path:
    path = _path(model, len(images), "int8.onnx")
    if not path.exists():
        from onnxruntime import quantization

        prepared = path.with_suffix(".prepared.onnx")
        source = _onnx_file(model, len(images))
        quantization.quant_pre_process(source, prepared, skip_symbolic_shape=True)
        batches = iter([{onnx_session(str(source)).get_inputs()[0].name: images}])

        class Reader(quantization.CalibrationDataReader):  # type: ignore[misc]
            def get_next(self) -> Any:
                return next(batches, None)

        # Without VNNI, sums of 8-bit weights saturate.
        saturates = bs.info()["cpu_isa"] in ("avx2", "avx512")
        options = {"per_channel": True, "reduce_range": saturates}
        unsigned = quantization.QuantType.QUInt8
        quantization.quantize_static(prepared, path, Reader(), activation_type=unsigned, **options)
        prepared.unlink()
    return path


def _onnx_runtime(path: Path) -> Peer:
    session = onnx_session(str(path))
    name = session.get_inputs()[0].name
    return lambda x: session.run(None, {name: np.asarray(x)})[0]


def _openvino(path: Path) -> Peer:
    compiled = compiled_by_openvino(path)
    return lambda x: compiled(np.asarray(x))[0]


def _litert(model: Any, batch: int, is_int8: bool) -> Peer:
    from ai_edge_litert.interpreter import Interpreter

    path = _path(model, batch, "int8.tflite" if is_int8 else "tflite")
    if not path.exists():
        converter = tf.lite.TFLiteConverter.from_concrete_functions([_frozen(model, batch)])
        converter.optimizations = [tf.lite.Optimize.DEFAULT] if is_int8 else []
        path.write_bytes(converter.convert())
    interpreter = Interpreter(str(path), num_threads=THREADS)
    interpreter.allocate_tensors()
    (source,), (result,) = interpreter.get_input_details(), interpreter.get_output_details()

    def run(x: Any) -> Any:
        interpreter.set_tensor(source["index"], np.asarray(x))
        interpreter.invoke()
        return interpreter.get_tensor(result["index"])

    return run


def float_peers(model: Any, batch: int) -> dict[str, Peer]:
    path = _onnx_file(model, batch)
    return {
        "ONNX Runtime": _onnx_runtime(path),
        "OpenVINO": _openvino(path),
        "LiteRT": _litert(model, batch, is_int8=False),
    }


def int8_peers(model: Any, images: Any) -> dict[str, Peer]:
    """Those that need calibration get it on these images."""
    path = _calibrated_file(model, images)
    return {
        "LiteRT dynamic int8": _litert(model, len(images), is_int8=True),
        "ONNX Runtime calibrated int8": _onnx_runtime(path),
        "OpenVINO calibrated int8": _openvino(path),
    }
