"""Connects an op's gradient to TensorFlow's tapes and graphs."""

import functools
from collections.abc import Callable, Set
from typing import NamedTuple

import tensorflow as tf

from tf_blocksparse._internals import is_watched, record_call
from tf_blocksparse.ops._signature import Attributes, Signature
from tf_blocksparse.reference._common import Tensors, pull_back


class Call(NamedTuple):
    """One call of an op, as its gradient sees it."""

    inputs: Tensors
    outputs: Tensors
    attributes: Attributes
    wanted: Set[str]  # the inputs whose gradients may be asked for


# From the outputs' gradients to the inputs', by name. Of the outputs, only the first is sure to be
# there. A tape keeps a Backward alive, so it should close over no tensor that it does not need.
Backward = Callable[[Tensors], Tensors]
Gradient = Callable[[Call], Backward]

_DIFFERENTIABLE = (tf.float32, tf.float16, tf.bfloat16)


def record_eager_call(
    gradient: Gradient, inputs: Tensors, outputs: Tensors, attributes: Attributes
) -> None:
    """Records a call on the tapes, so that they keep only the tensors that its gradient needs.

    TensorFlow's own record of a custom op would keep all its inputs and outputs alive.
    """
    wanted = {name for name, tensor in inputs.items() if is_watched(tensor)}
    if not wanted:
        return
    backward = gradient(Call(inputs, outputs, attributes, wanted))
    sources = list(inputs)
    targets = [name for name, tensor in outputs.items() if tensor.dtype in _DIFFERENTIABLE]

    def flat_backward(*gradients: tf.Tensor | None) -> list[tf.Tensor | None]:
        pairs = zip(targets, gradients, strict=True)
        results = backward({name: tf.convert_to_tensor(g) for name, g in pairs if g is not None})
        return [results.get(name) for name in sources]

    recorded = [outputs[name] for name in targets]
    record_call(recorded, list(inputs.values()), flat_backward)


def register_gradient(signature: Signature, gradient: Gradient) -> None:
    """Registers the gradient for graphs, where inputs and outputs are flat lists without names."""

    def flat_gradient(op: tf.Operation, *gradients: tf.Tensor | None) -> list[tf.Tensor | None]:
        inputs = dict(zip(signature.present(signature.inputs, op), op.inputs, strict=True))
        outputs = dict(zip(signature.present(signature.outputs, op), op.outputs, strict=True))
        skipped = getattr(op, "skip_input_indices", None) or ()
        wanted = {name for index, name in enumerate(inputs) if index not in skipped}
        given = {
            name: tf.convert_to_tensor(value)
            for index, (name, value) in enumerate(zip(outputs, gradients, strict=True))
            if value is not None and (index == 0 or not _is_filler(value))
        }
        results = gradient(Call(inputs, outputs, signature.attributes(op), wanted))(given)
        return [results.get(name) for name in inputs]

    tf.RegisterGradient(signature.type)(flat_gradient)


def _is_filler(gradient: tf.Tensor) -> bool:
    """Whether this gradient is just the zeros that a graph supplies for an unused output.

    If nothing reads them, TensorFlow prunes them from the graph.
    """
    if not tf.is_symbolic_tensor(gradient) or is_watched(gradient):
        return False
    op = gradient.op
    if op.type == "Fill":
        op = op.inputs[1].op
    if op.type == "Const":
        return not tf.get_static_value(op.outputs[0]).any()
    return bool(op.type == "ZerosLike")


def through_reference(reference: Callable[..., Tensors]) -> Gradient:
    """The gradient of an op that has no kernel for one: that of its plain-TensorFlow form."""

    def gradient(call: Call) -> Backward:
        wanted = {name: x for name, x in call.inputs.items() if name in call.wanted}
        others = {name: x for name, x in call.inputs.items() if name not in wanted}
        function = functools.partial(reference, **others, **call.attributes)
        return functools.partial(pull_back, function, wanted)

    return gradient
