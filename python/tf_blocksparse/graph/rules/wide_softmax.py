"""A softmax of attention's scores over several axes becomes a `Softmax` over one.

Pattern: `exp(x - logsumexp(x))` over the last axes, as Keras writes it for attention over an image.
Check: no mask hides keys, or Keras zeroes their weights again. Where a mask hides all keys, that
formula rounds each weight to 1. Build: a `Softmax` between two reshapes, for `attention.py`.
"""

from __future__ import annotations

from tf_blocksparse.graph._context import Context
from tf_blocksparse.graph.ir import build, sizes, stock_ops
from tf_blocksparse.graph.ir.graph import Node, Value
from tf_blocksparse.graph.rules.rule import Rule


def _source(value: Value, *ops: str) -> Value | None:
    """The value from which these ops, the last one first, make `value` out of their first input."""
    for op in ops:
        if value.op != op:
            return None
        value = value.inputs[0]
    return value


def _axes_of_logsumexp(value: Value, x: Value) -> list[int] | None:
    """The axes, if `value` is `tf.reduce_logsumexp(x, axes, keepdims=True)`."""
    if value.op not in stock_ops.ADDITIONS or len(value.inputs) != 2:
        return None
    logarithm, shift = value.inputs
    shifted = _source(logarithm, "Log", "Sum", "Exp")
    if not (shifted and shifted.op == "Sub" and shifted.inputs == [x, shift]):
        return None
    # The shift cancels only if it is the same all along the axes.
    largest = _source(shift, "StopGradient", "SelectV2", "IsFinite")
    total = logarithm.inputs[0]
    if not largest or _source(largest, "Max") is not x or total.rank != x.rank:
        return None
    axes = stock_ops.axes_of(total.inputs[1], x.rank)
    is_alike = axes and shift.rank == x.rank and all(shift.axes[axis] == 1 for axis in axes)
    return sorted(axes) if axes and is_alike else None


def _match(node: Node, context: Context) -> tuple[Node, Value, int] | None:
    if context.target == "stock" or not (x := _source(node.inputs[0], "Sub")) or x.rank < 0:
        return None
    axes = _axes_of_logsumexp(node.inputs[0].inputs[1], x)
    if not axes or axes != list(range(axes[0], x.rank)):
        return None
    is_safe = x.op in stock_ops.CONTRACTIONS or _is_masked_twice(x, node.outputs[0])
    return (node, x, axes[0]) if is_safe else None


def _is_masked_twice(scores: Value, weights: Value) -> bool:
    """Whether the mask that hid some scores then replaces their weights too."""
    reader = weights.sole_reader
    if not (reader and reader.op == scores.op == "SelectV2"):
        return False
    mask, kept, _ = scores.inputs
    return kept.op in stock_ops.CONTRACTIONS and reader.inputs[:2] == [mask, weights]


def _build(found: tuple[Node, Value, int], context: Context) -> None:
    node, x, first_axis = found
    shape = (*x.axes[:first_axis], sizes.product(x.axes[first_axis:]))
    y = build.stock(node.graph, "Softmax", [build.reshape(node.graph, x, shape)], shape)
    node.outputs[0].replace(build.reshape(node.graph, y, x.axes))


RULE = Rule(["Exp"], _match, _build)
