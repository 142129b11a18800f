"""The op that `optimize` makes of a chain of elementwise ops. Its gradient is its plain form's."""

from collections.abc import Collection, Sequence

import tensorflow as tf

from tf_blocksparse.ops._op import Op
from tf_blocksparse.ops._signature import Attributes
from tf_blocksparse.reference import _elementwise as reference
from tf_blocksparse.reference._common import Tensors, present
from tf_blocksparse.reference._elementwise import OPERANDS, Instruction


def elementwise(
    operands: Sequence[tf.Tensor],
    program: Sequence[Instruction],
    constants: tf.Tensor | None = None,
) -> tf.Tensor:
    """The result has the first operand's shape. `constants` are `[any, channels]`."""
    inputs = dict(zip(OPERANDS[: len(operands)], operands, strict=True))
    inputs |= present(constants=constants)
    attributes = {"program": reference.encode(program)}
    return _ELEMENTWISE(inputs, {"y": operands[0].dtype}, attributes)["y"]


def _row_inputs(inputs: Tensors, attributes: Attributes) -> Collection[str]:
    """Iterations can join the batch only if no operand is broadcast along it."""
    others = [inputs[name].shape for name in OPERANDS[1:] if name in inputs]
    return OPERANDS if all(shape.rank and shape[0] != 1 for shape in others) else ()


_ELEMENTWISE = Op("Elementwise", reference.elementwise, None, _row_inputs, fixed_rank=True)
