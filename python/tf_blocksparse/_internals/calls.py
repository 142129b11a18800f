"""TensorFlow: eager calls, tapes and converters for `vectorized_map`."""

from __future__ import annotations

from collections.abc import Callable, Sequence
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
dtype_enum, shape_tuple = EagerTensor._datatype_enum, EagerTensor._shape_tuple
op_definition = op_def_registry.get  # no public call gives a loaded op's default attributes


def execute_unrecorded(op: str, outputs: int, inputs: list[Any], attributes: Any) -> list[Any]:
    """Runs an op eagerly, unseen by any tape.

    A raw op's own wrapper would make each tape keep all of its inputs and outputs alive.
    """
    return list(execute.execute(op, outputs, inputs, attributes, context.context()))


def read_unrecorded(variable: Any) -> tf.Tensor | None:
    """Reads a plain variable quickly. Returns None for anything else, or if a tape may record."""
    if type(variable) is not resource_variable_ops.ResourceVariable or tape_may_record():
        return None
    if variable.trainable:  # tf.custom_gradient watches these, with no tape recording
        pywrap_tfe.TFE_Py_VariableWatcherVariableAccessed(variable)
    return gen_resource_variable_ops.read_variable_op(variable.handle, variable.dtype)


# No public call says whether a tape is recording, or registers a converter.
tape_may_record: Callable[[], bool] = record.could_possibly_record
register_vectorizer, stacked = pfor.RegisterPFor, pfor.wrap


class FlatFunction:
    """Calls a concrete function eagerly, on arrays that fit it. The public call checks that again.

    The function must have captured only tensors, and no closures.
    """

    def __init__(self, function: Any) -> None:
        self._function, self._name = function, function.name.decode()
        self._captured = function.captured_inputs
        self._dtypes = [x.dtype for x in function.inputs]
        self._outputs = len(function.function_type.flat_outputs)
        self._gives_one_tensor = isinstance(function.structured_outputs, tf.Tensor)
        self._inline: tf.Tensor | None = None
        self._inline_attributes: tuple[Any, ...] = ()

    def make_inline(self) -> None:
        """Makes later calls run on the caller's thread, as tf_ops/inline_call.cc describes."""
        definition = self._function.function_def
        types = [each.type for each in definition.signature.input_arg]
        given = len(types) - len(self._captured)
        inputs = [tf.constant(definition.SerializeToString()), *self._captured]
        results = [each.type for each in definition.signature.output_arg]
        self._inline_attributes = "Tin", types[:given], "Tout", results
        (self._inline,) = execute_unrecorded(
            "TfBlocksparseMakeInlineFunction", 1, inputs, ("Tcaptured", types[given:])
        )

    def __call__(self, arrays: Sequence[Any], executor: str = "") -> Any:
        """An executor that the user has chosen comes before `executor`."""
        tensors = [
            array if type(array) is EagerTensor else tf.convert_to_tensor(array, dtype)
            for array, dtype in zip(arrays, self._dtypes, strict=False)
        ]
        if tape_may_record():
            return self._function._call_flat(tensors, self._captured)
        options = context.context().function_call_options
        if self._inline is not None and not options.executor_type:
            op, inputs = "TfBlocksparseCallInline", [self._inline, *tensors]
            attributes = self._inline_attributes
        else:
            op, inputs = self._name, tensors + self._captured
            attributes = (
                *("executor_type", options.executor_type or executor),
                *("config_proto", options.config_proto_serialized),
            )
        results = execute_unrecorded(op, self._outputs, inputs, attributes)
        if self._gives_one_tensor:
            return results[0]
        return self._function.function_type.pack_output(results)


def is_watched(tensor: tf.Tensor) -> bool:
    """Whether some tape may ask for a gradient with respect to this tensor."""
    return bool(gradients_util.PossibleTapeGradientTypes([tensor]))


def has_tangents(tensors: list[tf.Tensor]) -> bool:
    """Whether forward-mode differentiation is following any of these tensors."""
    return bool(forwardprop_util.pack_tangents(tensors)[1])


def record_call(outputs: list[Any], inputs: list[Any], backward: Callable[..., Any]) -> None:
    """Records a call on the active tapes, with `backward` as its gradient function.

    Among the four outputs after the first, `backward` gets None for those that are unused.
    """
    # Under any other op name, TensorFlow would fill the unused outputs' gradients with zeros. The
    # name has no other effect.
    record.record_operation("FusedBatchNorm", outputs, inputs, backward)


def vectorize_by_loop(node: Any) -> Any:
    """Vectorises an op with a loop, as TensorFlow does without a converter, but does not warn."""
    return pfor._fallback_converter(node, warn=False)
