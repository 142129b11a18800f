"""The names of openai/blocksparse that are not offered, and what to use in their place."""

from __future__ import annotations

import dis
import functools
import sys
import types
from typing import NoReturn

_MODULES = ("lstm", "nccl", "quantize")

# From the old names, with spaces between, to their equivalent.
_EQUIVALENTS = {
    "replace_add_n restore_add_n": "tf.add_n",
    "filter_tensor_op": "tf_blocksparse.compat.filter_tensor",
    "concrete_gate concrete_gate_infer": "tf.sigmoid of noisy logits, then tf.clip_by_value",
    "recomputable": "tf.recompute_grad",
    "lstm fused_lstm_gates FusedBasicLSTMCell grouped_lstm group_lstm_grads": "keras.layers.LSTM",
    "split4": "tf.split",
    "concat4": "tf.concat",
    "sparse_relu": "tf.nn.moments and tf.nn.relu",
    "nccl allreduce group_allreduce reduce_scatter": "tf.distribute.ReplicaContext.all_reduce",
    "all_gather": "tf.distribute.ReplicaContext.all_gather",
    "sync_variables_op sync_globals_zero_init_op serialize_nccl_ops": (
        "tf.distribute.MultiWorkerMirroredStrategy"
    ),
    "AdamOptimizer adam_op blocksparse_adam_op": "keras.optimizers.Adam",
    "AdafactorOptimizer adafactor1d_op adafactor2d_op": "keras.optimizers.Adafactor",
    "Ema": "tf.train.ExponentialMovingAverage",
    "clip_by_global_norm ClipGlobalNorm": "tf.clip_by_global_norm",
    "QuantizeSpec quantize": "tf.quantization.fake_quant_with_min_max_vars",
    "log_stats": "tf.summary.histogram",
    "rectified_top_k masked_top_k_softmax": "tf.math.top_k",
    "dw_matmul_large_n": "tf.matmul(x, dy, transpose_a=True)",
    "block_reduced_full_dw get_bsmm_dx_ops": "tf.GradientTape and tf_blocksparse.sampled_matmul",
    "get_entropy entropy_size": "tf.random.Generator",
    "bst_conv_layout bst_deconv_layout": "tf_blocksparse.masks.FromFunction",
}
EQUIVALENTS = {name: new for names, new in _EQUIVALENTS.items() for name in names.split()}


def _explain(module: str, name: str) -> NoReturn:
    if name not in EQUIVALENTS:
        raise AttributeError(f"module {module!r} has no attribute {name!r}")
    # `hasattr` needs an AttributeError, whose text `from ... import` would replace with its own.
    caller = sys._getframe(1)
    imports = dis.opname[caller.f_code.co_code[caller.f_lasti]] == "IMPORT_FROM"
    message = f"{module} does not offer {name}; in TensorFlow 2 use {EQUIVALENTS[name]}"
    raise (ImportError if imports else AttributeError)(message)


def explain_in(*modules: str) -> None:
    for module in modules:
        vars(sys.modules[module])["__getattr__"] = functools.partial(_explain, module)


def add_modules(package: str) -> None:
    """The old modules of which nothing is offered, so that the error can name what was wanted."""
    for name in (f"{package}.{module}" for module in _MODULES):
        sys.modules[name] = types.ModuleType(name)
        explain_in(name)
