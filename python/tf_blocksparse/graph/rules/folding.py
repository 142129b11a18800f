"""Constant folding, for `simplify.py`.

A small result is computed at once. A large one stays an expression, and is computed when it is
packed.
"""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import tensorflow as tf

from tf_blocksparse import _internals
from tf_blocksparse.graph.ir import build, sizes, stock_ops
from tf_blocksparse.graph.ir.constants import SMALL, Constant, as_array
from tf_blocksparse.graph.ir.graph import Node, Value

_TINY = 16  # A result of so few elements gets its value as its key, so that equal ones merge.
# With inputs of known shapes these cannot fail, so computing them can wait.
_SAFE = {
    *("BroadcastTo", "ConcatV2", "Pack", "Pad", "ReverseV2", "Split", "SplitV", "StridedSlice"),
    *("Slice", "Tile", "Unpack", *stock_ops.CONTRACTIONS, *stock_ops.REDUCTIONS),
}


def fold(node: Node) -> list[Value] | None:
    """The node's outputs as constants, if all its inputs are constants and it does not fail."""
    operands = [x.constant for x in node.inputs if x.constant]
    is_numeric = all(y.dtype.is_numeric or y.dtype.is_bool for y in node.outputs)
    if len(operands) < len(node.inputs) or node.operation or not is_numeric:
        return None
    if node.op == "Const":
        array = tf.make_ndarray(node.attributes["value"].tensor)
        return [Value.of(Constant.of(array, node.outputs[0].dtype, node.name))]
    if not operands or node.op.startswith(("Placeholder", "Xla", "_")):
        return None
    x, y = node.inputs[0], node.outputs[0]
    if order := build.permutation(node):
        return [build.transpose(node.graph, x, order)]
    if stock_ops.is_reshape(node) and y.size == x.size:
        return [Value.of(operands[0].reshaped(_shape(y)))]
    if node.op in ("StopGradient", "PreventGradient", "EnsureShape") and x.shape == y.shape:
        return [x]
    counts = [each.size for each in node.outputs]
    # A result that is larger than its operands, as a broadcast's is, is not folded, because the
    # constant would take more memory than they do.
    most = max(SMALL, sum(operand.size for operand in operands))
    if any(count is not None and count > most for count in counts):
        return None
    is_safe = node.op in _SAFE or (stock_ops.is_elementwise(node) and x.dtype.is_floating)
    if is_safe and all(count is not None and count > SMALL for count in counts):
        return [
            Value.of(_expression(node, operands, i, _shape(y))) for i, y in enumerate(node.outputs)
        ]
    if None in counts and most > SMALL:  # Only computing it would tell its size.
        return None
    return _computed(node, operands, most)


def _shape(value: Value) -> Any:
    return tuple(sizes.static(value.shape) or ())


def _computed(node: Node, operands: Sequence[Constant], most: int) -> list[Value] | None:
    """Runs the op now. Returns None if it fails, or gives more than `most` elements."""
    try:
        results = _execute(node.type, len(node.outputs), node.attributes, operands)
    except tf.errors.OpError:  # It may lie in a branch that is never taken.
        return None
    arrays = [as_array(result) for result in results]
    if any(array.size > most for array in arrays):
        return None
    constants = []
    for index, (array, y) in enumerate(zip(arrays, node.outputs, strict=True)):
        expression = _expression(node, operands, index, array.shape)
        key = Constant.of(array, y.dtype).key if array.size <= _TINY else expression.key
        kept = array if array.size <= SMALL else None
        constants.append(Value.of(dataclasses.replace(expression, key=key, _kept=kept)))
    return constants


def _execute(op: str, outputs: int, attributes: Any, operands: Sequence[Constant]) -> list[Any]:
    return _internals.execute_eagerly(op, outputs, [x.tensor() for x in operands], attributes)


def _expression(node: Node, operands: Sequence[Constant], index: int, shape: Any) -> Constant:
    """A constant that runs the op whenever its output at `index` is read."""
    execute = functools.partial(_execute, node.type, len(node.outputs), node.attributes, operands)
    attributes = frozenset((k, each.SerializeToString()) for k, each in node.attributes.items())
    key = node.type, attributes, index, *(operand.key for operand in operands)
    dtype, name = node.outputs[index].dtype, max(operands, key=lambda each: each.size).name
    # Under mixed precision a layer reads its kernel through a cast, which moves no element.
    is_view = node.op == "Cast" and dtype.is_floating and operands[0].dtype.is_floating
    view = (lambda array: array) if is_view else None
    return Constant(
        key, dtype, shape, lambda: execute()[index], node.type, operands, view, name=name
    )
