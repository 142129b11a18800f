"""The names of openai/blocksparse that are not offered, and what to use in their place."""

from __future__ import annotations

import functools
import sys
import types
from typing import NoReturn

_MODULES = ("embed", "ewops", "grads", "lstm", "nccl", "quantize", "utils")
_IN_TF_MATH = "add subtract multiply divide maximum minimum negative reciprocal square sqrt exp log"

# From the old names, with spaces between, to their equivalent.
_EQUIVALENTS = {
    **{name: f"tf.math.{name}" for name in _IN_TF_MATH.split()},
    **{name: f"tf.nn.{name}" for name in ("sigmoid", "tanh", "relu", "elu", "dropout", "softmax")},
    "gelu": "tf.nn.gelu(x, approximate=True)",
    "swish": "tf.nn.silu",
    "fast_gelu": "tf.nn.silu(x, beta=1.702)",
    "bias_relu": "tf.nn.relu(x + b), or the bias and activation of tf_blocksparse.matmul",
    "add_n add_n8 replace_add_n restore_add_n": "tf.add_n",
    "assign_add": "tf.Variable.assign_add",
    "float_cast": "tf.cast, or keras.mixed_precision",
    "filter_tensor filter_tensor_op scale_tensor": "keras.optimizers.LossScaleOptimizer",
    "concrete_gate concrete_gate_infer": "tf.sigmoid of noisy logits, then tf.clip_by_value",
    "fancy_gather": "tf.gather with batch_dims",
    "reduce_max": "tf.reduce_max",
    "embedding_lookup": "tf.nn.embedding_lookup",
    "gradients": "tf.GradientTape, or tf.gradients",
    "recomputable": "tf.recompute_grad",
    "fused_lstm_gates FusedBasicLSTMCell grouped_lstm group_lstm_grads": "keras.layers.LSTM",
    "split4": "tf.split",
    "concat4": "tf.concat",
    "sparse_relu": "tf.nn.moments and tf.nn.relu",
    "allreduce group_allreduce reduce_scatter": "tf.distribute.ReplicaContext.all_reduce",
    "all_gather": "tf.distribute.ReplicaContext.all_gather",
    "sync_variables_op sync_globals_zero_init_op serialize_nccl_ops": (
        "tf.distribute.MultiWorkerMirroredStrategy"
    ),
    "AdamOptimizer adam_op blocksparse_adam_op": "keras.optimizers.Adam",
    "AdafactorOptimizer adafactor1d_op adafactor2d_op": "keras.optimizers.Adafactor",
    "Ema": "tf.train.ExponentialMovingAverage",
    "clip_by_global_norm ClipGlobalNorm": "tf.clip_by_global_norm",
    "global_norm": "tf.linalg.global_norm",
    "QuantizeSpec quantize": "tf.quantization.fake_quant_with_min_max_vars",
    "log_stats": "tf.summary.histogram",
    "masked_softmax": "keras.layers.Softmax with a mask",
    "softmax_cross_entropy": "tf.nn.sparse_softmax_cross_entropy_with_logits",
    "transpose_2d transpose_0213": "tf.transpose",
    "top_k rectified_top_k": "tf.math.top_k",
    "dw_matmul_large_n": "tf.matmul(x, dy, transpose_a=True)",
    "block_reduced_full_dw get_bsmm_dx_ops": "tf.GradientTape and tf_blocksparse.sampled_matmul",
    "get_entropy set_entropy entropy_size": "tf.random.Generator",
    "scalar_constant reset_scalar_constants clear_bst_constants": "tf.constant",
    "bst_conv_layout bst_deconv_layout": "tf_blocksparse.masks.FromFunction",
    "ceil_div": "-(-x // y)",
    "reduce_mul": "math.prod",
}
EQUIVALENTS = {name: new for names, new in _EQUIVALENTS.items() for name in names.split()}


def _explain(module: str, name: str) -> NoReturn:
    if name not in EQUIVALENTS:
        raise AttributeError(f"module {module!r} has no attribute {name!r}")
    # `from ... import` would replace the text of an AttributeError with its own.
    raise ImportError(f"{module} does not offer {name}; in TensorFlow 2 use {EQUIVALENTS[name]}")


def explain_in(*modules: str) -> None:
    for module in modules:
        vars(sys.modules[module])["__getattr__"] = functools.partial(_explain, module)


def add_modules(package: str) -> None:
    """The old modules of which nothing is offered, so that the error can name what was wanted."""
    for name in (f"{package}.{module}" for module in _MODULES):
        sys.modules[name] = types.ModuleType(name)
        explain_in(name)
