"""TensorFlow: eager calls, tapes and converters for `vectorized_map`."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import tensorflow as tf
from tensorflow.python import pywrap_tfe
from tensorflow.python.eager import context, execute, forwardprop_util, record
from tensorflow.python.framework import op_def_registry
from tensorflow.python.ops import (
    gen_resource_variable_ops,
    gradients_util,
    resource_variable_ops,
)
from tensorflow.python.ops.parallel_for import pfor

# The public ways of calling an op take longer than a small op does.
EagerTensor = tf.__internal__.EagerTensor
dtype_enum = EagerTensor._datatype_enum
op_definition = op_def_registry.get  # of a loaded library, no public call gives the defaults


def execute_unrecorded(op: str, outputs: int, inputs: list[Any], attributes: Any) -> list[Any]:
    """A raw op's own wrapper would have each tape keep all its inputs and outputs alive."""
    return list(execute.execute(op, outputs, inputs, attributes, context.context()))


def read_unrecorded(variable: Any) -> tf.Tensor | None:
    """The value of a plain variable, where no tape needs to see it read."""
    if type(variable) is not resource_variable_ops.ResourceVariable or tape_may_record():
        return None
    if variable.trainable:  # tf.custom_gradient watches these, with no tape recording
        pywrap_tfe.TFE_Py_VariableWatcherVariableAccessed(variable)
    return gen_resource_variable_ops.read_variable_op(variable.handle, variable.dtype)


# Tapes tell nothing in public.
tape_may_record: Callable[[], bool] = record.could_possibly_record
register_vectorizer, stacked = pfor.RegisterPFor, pfor.wrap


def is_watched(tensor: tf.Tensor) -> bool:
    return bool(gradients_util.PossibleTapeGradientTypes([tensor]))


def has_tangents(tensors: list[tf.Tensor]) -> bool:
    return bool(forwardprop_util.pack_tangents(tensors)[1])


def record_call(outputs: list[Any], inputs: list[Any], backward: Callable[..., Any]) -> None:
    """`backward` gets None for the unused ones among the four outputs after the first."""
    # Under any other name they would be filled with zeros. The name has no other effect.
    record.record_operation("FusedBatchNorm", outputs, inputs, backward)


def vectorize_by_loop(node: Any) -> Any:
    """What an op without a converter gets, less the warning."""
    return pfor._fallback_converter(node, warn=False)
