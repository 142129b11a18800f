"""The one op behind every norm, and its gradient."""

from collections.abc import Collection

import tensorflow as tf

from tf_blocksparse.ops._autodiff import Backward, Call
from tf_blocksparse.ops._op import Op
from tf_blocksparse.ops._signature import Attributes
from tf_blocksparse.reference import _norms as reference
from tf_blocksparse.reference._common import Tensors, present, widen

_PARAMETERS = ("gamma", "beta", "bias")
_FORWARD_ONLY = ("epsilon", "quantize", "keep_unquantized")


def run_norm(inputs: Tensors, attributes: Attributes) -> Tensors:
    """Runs the op, for the outputs that these inputs and attributes call for."""
    x = inputs["x"]
    dtypes = {"rstd": tf.float32}
    if attributes["kind"] == "layer":
        dtypes["mean"] = tf.float32
    if attributes.get("keep_unquantized", True):
        dtypes["y"] = x.dtype
    if "bias" in inputs or "residual" in inputs or attributes.get("dropout"):
        dtypes["total"] = inputs.get("residual", x).dtype
    if attributes.get("quantize", "none") != "none":
        dtypes |= {"quantized": tf.as_dtype(attributes["quantize"]), "scale": tf.float32}
    return _NORM(inputs, dtypes, attributes)


def _gradient(call: Call) -> Backward:
    inputs, outputs = call.inputs, call.outputs
    attributes = {k: value for k, value in call.attributes.items() if k not in _FORWARD_ONLY}
    kept = {name: inputs[name] for name in (*_PARAMETERS, "seed") if name in inputs}
    kept["rstd"] = outputs["rstd"]
    if attributes["save"] == "output":
        kept["saved"] = outputs["y"]
    else:
        kept |= present(saved=outputs.get("total", inputs["x"]), mean=outputs.get("mean"))

    dtypes = {f"d{name}": inputs[name].dtype for name in ("x", *_PARAMETERS) if name in inputs}
    total_dtype = inputs.get("residual", inputs["x"]).dtype
    has_residual = "residual" in inputs
    if has_residual:
        attributes["residual"] = "same" if total_dtype == dtypes["dx"] else "float32"
        if attributes["dropout"] or total_dtype != dtypes["dx"]:
            dtypes["dresidual"] = total_dtype

    def backward(gradients: Tensors) -> Tensors:
        dy = gradients["y"] if "y" in gradients else tf.zeros_like(kept["saved"], dtypes["dx"])
        dtotal = gradients.get("total")
        # The statistics get a gradient only in a second derivative, as inputs of the first.
        if "mean" in gradients or "rstd" in gradients:
            dmean, drstd = gradients.get("mean"), gradients.get("rstd")
            extra = reference.statistics_grad(dmean, drstd, **kept, **attributes)
            dtotal = tf.cast(extra if dtotal is None else extra + widen(dtotal), total_dtype)
        results = _NORM_GRAD(present(dy=dy, dtotal=dtotal) | kept, dtypes, attributes)
        if has_residual:
            results.setdefault("dresidual", results["dx"])
        return {name.removeprefix("d"): result for name, result in results.items()}

    return backward


def _forward_rows(_: Collection[str], attributes: Attributes) -> Collection[str]:
    # The dropout mask follows the position in the tensor, which folding would change.
    return () if attributes["dropout"] else ("x", "residual")


def _backward_rows(names: Collection[str], attributes: Attributes) -> Collection[str]:
    # A parameter's gradient is a sum over the rows, which must not run over the iterations too.
    if attributes["dropout"] or any(name in names for name in _PARAMETERS):
        return ()
    return ("dy", "saved", "mean", "rstd", "dtotal")


_NORM = Op("Norm", reference.norm, _gradient, _forward_rows)
_NORM_GRAD = Op("NormGrad", reference.norm_grad, row_inputs=_backward_rows)
