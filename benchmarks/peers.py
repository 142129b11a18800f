"""PyTorch and ONNX Runtime as baselines, where they are installed."""

from __future__ import annotations

import importlib.metadata
import importlib.util
from collections.abc import Callable, Sequence
from typing import Any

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


def onnx_runtime(op: str, x: tf.Tensor, *weights: tf.Tensor, **attributes: Any) -> list[Baseline]:
    """One float32 operator. Its weights are constants, so that it can pack them beforehand."""
    if "onnxruntime" not in versions() or x.dtype != tf.float32:
        return []
    import onnxruntime
    from onnx import TensorProto, helper, numpy_helper

    constants = [numpy_helper.from_array(w.numpy(), f"w{i}") for i, w in enumerate(weights)]
    node = helper.make_node(op, ["x", *(c.name for c in constants)], ["y"], **attributes)
    ends = [[helper.make_tensor_value_info(name, TensorProto.FLOAT, None)] for name in "xy"]
    model = helper.make_model(
        helper.make_graph([node], op, *ends, constants),
        opset_imports=[helper.make_opsetid("", 23)],
        ir_version=11,
    )
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = THREADS
    # Its idle threads would otherwise spin through the next contender's turn.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    session, feed = onnxruntime.InferenceSession(model.SerializeToString(), options), x.numpy()
    return [Baseline(f"ONNX Runtime `{op}`", lambda: session.run(None, {"x": feed}))]
