"""Converters for `tf.vectorized_map` and Jacobians."""

from collections.abc import Callable, Collection
from typing import Any

import tensorflow as tf

from tf_blocksparse import _internals
from tf_blocksparse.ops._signature import Attributes, Signature
from tf_blocksparse.reference._common import Tensors

# Takes a call's inputs by name, and its attributes. Gives the inputs on which a new first axis just
# means more rows, so that all iterations can run as one call. It gives none if that would change a
# result, as it would change a sum over the rows.
RowInputs = Callable[[Tensors, Attributes], Collection[str]]


def register_converter(
    signature: Signature, row_inputs: RowInputs | None, fixed_rank: bool
) -> None:
    """Iterations become rows of one call where they can, and otherwise a call each.

    An op of `fixed_rank` takes no new axis, so the iterations join its batch.
    """

    def convert(node: Any) -> Any:
        names = signature.present(signature.inputs, node.op)
        attributes = signature.attributes(node.op)
        rows: Collection[str] = ()
        if row_inputs:
            rows = row_inputs(dict(zip(names, node.op.inputs, strict=True)), attributes)
        pairs = zip(names, node.inputs, strict=True)
        if any(value.is_stacked and name not in rows for name, value in pairs):
            return _internals.vectorize_by_loop(node)
        node.stack_inputs([index for index, name in enumerate(names) if name in rows])
        if attributes.get("axis", -1) >= 0:
            attributes["axis"] += 1
        inputs = {name: value.t for name, value in zip(names, node.inputs, strict=True)}
        outputs = signature.present(signature.outputs, node.op)
        dtypes: dict[str, tf.DType] = {
            name: output.dtype for name, output in zip(outputs, node.outputs, strict=True)
        }
        if fixed_rank:
            leading = tf.shape(inputs[names[0]])[:2]
            merged = [leading[0] * leading[1]]
            inputs |= {
                name: _with_leading(inputs[name], 2, merged) for name in names if name in rows
            }
        results = signature.run(inputs, dtypes, attributes)
        if fixed_rank:
            results = {name: _with_leading(result, 1, leading) for name, result in results.items()}
        return [_internals.stacked(result, True) for result in results.values()]

    _internals.register_vectorizer(signature.type)(convert)


def _with_leading(tensor: tf.Tensor, count: int, sizes: Any) -> tf.Tensor:
    """Reshapes the first `count` axes."""
    return tf.reshape(tensor, tf.concat([sizes, tf.shape(tensor)[count:]], 0))
