"""PyTorch and ONNX Runtime as baselines, where they are installed."""

from __future__ import annotations

import importlib.metadata
import importlib.util
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from benchmarks.harness import Baseline
from benchmarks.machine import THREADS


def versions() -> dict[str, str]:
    names = (name for name in ("torch", "onnxruntime") if importlib.util.find_spec(name))
    return {name: importlib.metadata.version(name) for name in names}


def pytorch(
    name: str,
    prepare: Callable[..., Callable[[], Any]],
    inputs: Sequence[tf.Tensor],
    faster: float | None = None,
    view: Callable[[Any], Any] = lambda result: result,
) -> list[Baseline]:
    """`prepare(torch, *tensors)` returns the run. `view` puts its axes in our order."""
    if "torch" not in versions():
        return []
    import torch

    torch.set_num_threads(THREADS)
    dtype = inputs[0].dtype.name
    arrays = (torch.from_numpy(tf.cast(x, tf.float32).numpy()) for x in inputs)
    run = prepare(torch, *(x.to(getattr(torch, dtype)) for x in arrays))
    return [Baseline(f"PyTorch {name}", run, faster, convert=lambda y: view(y).float().numpy())]


def onnx_runtime(
    op: str, x: tf.Tensor, *weights: tf.Tensor, faster: float | None = None, **attributes: Any
) -> list[Baseline]:
    """One float32 operator. Its weights are constants, so that it can pack them beforehand."""
    if "onnxruntime" not in versions() or x.dtype != tf.float32:
        return []
    from onnx import helper

    constants = {f"w{i}": w.numpy() for i, w in enumerate(weights)}
    nodes = [helper.make_node(op, ["x", *constants], ["y"], **attributes)]
    return [Baseline(f"ONNX Runtime `{op}`", _session(nodes, constants, x), faster)]


def onnx_runtime_int8(x: tf.Tensor, matrix: tf.Tensor, faster: float | None) -> list[Baseline]:
    """The product as `quantize_dynamic` leaves it, with a scale for each output."""
    if "onnxruntime" not in versions():
        return []
    from onnx import helper

    scales = np.maximum(np.abs(matrix).max(0), 1e-30) / np.float32(127)
    constants = {"w": np.rint(matrix / scales).astype(np.int8), "scales": scales}
    node = helper.make_node(
        "DynamicQuantizeMatMul", ["x", *constants], ["y"], domain="com.microsoft"
    )
    run = _session([node], constants, x)
    return [Baseline("ONNX Runtime, dynamic int8", run, faster, same_result=False)]


def _session(nodes: list[Any], constants: dict[str, Any], x: tf.Tensor) -> Callable[[], Any]:
    from onnx import TensorProto, helper, numpy_helper

    arrays = [numpy_helper.from_array(value, name) for name, value in constants.items()]
    ends = [[helper.make_tensor_value_info(name, TensorProto.FLOAT, None)] for name in "xy"]
    model = helper.make_model(
        helper.make_graph(nodes, "peer", *ends, arrays),
        opset_imports=[helper.make_opsetid("", 23), helper.make_opsetid("com.microsoft", 1)],
        ir_version=11,
    )
    session, feed = onnx_session(model.SerializeToString()), x.numpy()
    return lambda: session.run(None, {"x": feed})


def onnx_session(model: bytes | str) -> Any:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = THREADS
    # Its idle threads would otherwise spin through the next contender's turn.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    return onnxruntime.InferenceSession(model, options)
