"""The op that `optimize` makes of elementwise ops on images. Its gradient is its plain form's."""

from collections.abc import Collection, Sequence

import tensorflow as tf

from tf_blocksparse.ops._op import Op
from tf_blocksparse.ops._signature import Attributes
from tf_blocksparse.reference import _elementwise as reference
from tf_blocksparse.reference._common import Tensors, present
from tf_blocksparse.reference._elementwise import IMAGE_INPUTS, Instruction


def elementwise(
    images: Sequence[tf.Tensor],
    program: Sequence[Instruction],
    vectors: tf.Tensor | None = None,
    constants: tf.Tensor | None = None,
) -> tf.Tensor:
    """`vectors` are `[any, batch, channels]`, and `constants` are `[any, channels]`."""
    inputs = dict(zip(IMAGE_INPUTS[: len(images)], images, strict=True))
    inputs |= present(vectors=vectors, constants=constants)
    return _ELEMENTWISE(inputs, {"y": images[0].dtype}, {"program": reference.encode(program)})["y"]


def _row_inputs(inputs: Tensors, attributes: Attributes) -> Collection[str]:
    return () if "vectors" in inputs else IMAGE_INPUTS


_ELEMENTWISE = Op("Elementwise", reference.elementwise, None, _row_inputs, fixed_rank=True)
