"""Infers symbolic shapes, and the contents of the small integer tensors that hold sizes.

The contents matter because a model computes the shape for a `Reshape` from `Shape`, slices and
products. Following them shows which sizes of the result are those of which other tensors.

Symbols only flow forwards, so every size is computed from values that its own value depends on.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from tf_blocksparse.graph.ir import build, sizes, stock_ops
from tf_blocksparse.graph.ir.constants import Array
from tf_blocksparse.graph.ir.graph import Node, Value
from tf_blocksparse.graph.ir.integers import integer_at
from tf_blocksparse.graph.ir.operations import (
    Attention,
    GroupNorm,
    Linear,
    Lookup,
    Norm,
    Pool,
    Sizes,
)
from tf_blocksparse.graph.ir.sizes import Size
from tf_blocksparse.graph.ir.stock_ops import Contraction, axes_of

Inferred = Sequence[Size | None] | None  # None for whatever a rule cannot tell
_MOST_ELEMENTS = 16  # of a tensor whose contents are followed
_INTEGERS = (tf.int32, tf.int64)


def infer(node: Node) -> None:
    """Sets the shapes and the elements of the node's outputs. Sizes that TensorFlow knew stay."""
    if node.type in ("CustomGradient", "NoGradient"):  # These pass their inputs on.
        for x, output in zip(node.inputs, node.outputs, strict=True):
            _merge(output, x.shape)
        return
    is_plain = node.operation is None and not node.bodies
    inferred = _of_stock_op(node) if is_plain else _of_operation(node)
    if is_plain or inferred:
        for output in node.outputs:
            _merge(output, inferred)
    for index, output in enumerate(node.outputs):
        is_short = output.rank in (0, 1) and 0 < (output.size or 0) <= _MOST_ELEMENTS
        elements = _elements(node, index) if is_short and output.dtype in _INTEGERS else None
        fits = elements is not None and np.size(elements) == output.size
        output.elements = tuple(np.array(elements, object).flat) if fits else None


def _merge(value: Value, inferred: Inferred) -> None:
    """Takes the inferred sizes wherever the value's shape has no fixed one."""
    known = sizes.static(value.shape)
    if known is None or inferred is None or len(known) != len(inferred):
        value.set_shape(inferred if known is None else known)
    else:
        value.set_shape(b if a is None else a for a, b in zip(known, inferred, strict=True))


def elements_of(value: Value) -> Array | None:
    """The contents of a small integer tensor. Each is an integer, a symbolic size, or None."""
    if value.elements is not None:
        return np.array(value.elements, object).reshape([-1] * value.rank)
    if value.dtype not in _INTEGERS or value.size is None or value.size > _MOST_ELEMENTS:
        return None
    if value.constant:
        return value.constant.array().astype(object)
    return np.full([value.size] * value.rank, None, object) if value.rank < 2 else None


def _is_size(element: Any) -> bool:
    return isinstance(element, sizes.Unknown) or (element is not None and element >= 0)


def _as_sizes(value: Value) -> list[Size | None] | None:
    """Its elements, with None for each that is unknown or negative."""
    elements = elements_of(value)
    return None if elements is None else [x if _is_size(x) else None for x in elements.flat]


def _combined(combine: Callable[[Any], Size | None], parts: Sequence[Any]) -> Size | None:
    return combine(parts) if all(map(_is_size, parts)) else None


# ---- Contents

_ARITHMETIC: dict[str, Callable[[Any], Size | None]] = {
    "Add": sizes.total,
    "AddV2": sizes.total,
    "FloorDiv": lambda pair: sizes.divide(*pair),
    "Mul": sizes.product,
}


def _elements(node: Node, index: int) -> Any:
    """The contents of the node's output at `index`, or None if they cannot be told."""
    op, inputs = node.op, node.inputs
    if isinstance(node.operation, Sizes):
        pairs = zip(node.operation.origins, inputs, strict=True)
        now = {origin: x.shape[origin.axis] if x.shape else None for origin, x in pairs}
        arithmetic = sizes.Arithmetic(lambda origin: now[origin])
        if None in now.values():
            return None
        return [arithmetic.evaluate(size) for size in node.operation.elements]
    if op in ("Shape", "ShapeN"):
        return inputs[index].shape
    if op in ("Size", "Rank") and inputs[0].shape is not None:
        return sizes.product(inputs[0].shape) if op == "Size" else inputs[0].rank
    return _from_input_elements(node, index)


def _from_input_elements(node: Node, index: int) -> Any:
    """As `_elements`, for an op that moves or combines the elements of short integer tensors."""
    op, inputs = node.op, node.inputs
    parts: list[Any] = [elements_of(x) for x in inputs]
    if not parts or any(part is None or part.ndim > 1 for part in parts):
        return None
    first = parts[0]
    if op in ("Cast", "ExpandDims", "Reshape", "Squeeze"):
        return first
    if op in ("Pack", "ConcatV2"):
        return [x for part in (parts if op == "Pack" else parts[:-1]) for x in part.flat]
    if op in _ARITHMETIC and len({part.size for part in parts} - {1}) < 2:
        return [_combined(_ARITHMETIC[op], pair) for pair in np.broadcast(*parts)]
    if op == "Prod" and node.inputs[1].integers() in ([0], [-1]):
        return _combined(sizes.product, list(first.flat))
    if op == "Unpack":
        return first[index]
    if op == "GatherV2" and (places := inputs[1].integers()):
        return first[places] if set(places) <= set(range(first.size)) else None
    if op == "StridedSlice" and (where := stock_ops.slice_index(node)):
        is_inside = all(-first.size <= each < first.size for each in where if type(each) is int)
        return first[tuple(where)] if is_inside and all(map(stock_ops.is_static, where)) else None
    return None


# ---- Shapes. A rule runs only where the ranks of all inputs are known.


def _of_stock_op(node: Node) -> Inferred:
    if node.obstacle or not node.inputs or any(x.rank < 0 for x in node.inputs):
        return None
    if stock_ops.is_elementwise(node) or node.type == "Identity":
        return _broadcast(node)
    rule = _SHAPES.get(node.op)
    return rule(node) if rule else None


def _of_operation(node: Node) -> Inferred:
    """A typed operation got its shape from a rule, but more may be known of its inputs by now."""
    operation = node.operation
    if isinstance(operation, Norm | GroupNorm):
        return _broadcast(node)
    if isinstance(operation, Linear | Pool) and (window := operation.window):
        batch, *given, channels = node.inputs[0].axes
        pairs = zip(given, window.size_terms(), strict=True)
        kept = [size if terms == (0, 1) else None for size, terms in pairs]
        return [batch, *kept, channels]
    if isinstance(operation, Linear):
        return [*node.inputs[0].axes[:-1], None]
    if isinstance(operation, Attention):
        return [*node.inputs[0].axes[:3], None]
    is_known = isinstance(operation, Lookup) and node.inputs[0].rank >= 0
    return [*node.inputs[0].axes, None] if is_known else None


def _same(node: Node) -> Inferred:
    return node.inputs[0].shape


def _broadcast(node: Node) -> Inferred:
    return sizes.broadcast_shapes(x.axes for x in node.inputs)


def _same_batch(node: Node) -> Inferred:
    x = node.inputs[0]
    return [*x.axes[:1], *[None] * (x.rank - 1)]


def _reshape(node: Node) -> Inferred:
    x, argument = node.inputs
    shape, elements = _as_sizes(argument), elements_of(argument)
    if shape and elements is not None and shape.count(None) == 1 and -1 in list(elements.flat):
        # The size that is given as -1 is what the other sizes leave.
        others = sizes.product(size for size in shape if size is not None)
        shape[shape.index(None)] = sizes.divide(sizes.product(x.axes), others)
    if x.op == "Attention" and shape and shape[1:] == [None, sizes.product(x.axes[2:])]:
        # transformers joins the heads by `[batch, -1, features]`, with the batch size from before
        # the mask's was broadcast with it. The model needs the two to be equal.
        is_batch = isinstance(shape[0], sizes.Unknown) and sizes.covers(x.axes[0], shape[0])
        shape[1] = x.axes[1] if is_batch and elements is not None and elements[1] == -1 else None
    return shape


def _expand_dims(node: Node) -> Inferred:
    x = node.inputs[0]
    axes = axes_of(node.inputs[1], x.rank + 1)
    return (*x.axes[: axes[0]], 1, *x.axes[axes[0] :]) if axes else None


def _squeeze(node: Node) -> Inferred:
    x = node.inputs[0]
    axes = {axis % max(x.rank, 1) for axis in node.attribute("squeeze_dims")}
    return [size for axis, size in enumerate(x.axes) if axis not in axes] if axes else None


def _transpose(node: Node) -> Inferred:
    order = build.permutation(node)
    return order and [node.inputs[0].axes[axis] for axis in order]


def _strided_slice(node: Node) -> Inferred:
    if (index := stock_ops.slice_index(node)) is None:
        return None
    shape: list[Size | None] = []
    remaining = iter(node.inputs[0].axes)
    for each in index:
        size = 1 if each is None else next(remaining)
        if each in (None, slice(None)):
            shape.append(size)
        elif isinstance(each, slice) and isinstance(size, int) and stock_ops.is_static(each):
            shape.append(len(range(size)[each]))
        elif isinstance(each, slice):
            shape.append(None)
    return shape


def _slice(node: Node) -> Inferred:
    x, begin, size = node.inputs
    shape, starts, counts = _as_sizes(size), elements_of(begin), elements_of(size)
    if shape is None or starts is None or counts is None or {len(shape), starts.size} != {x.rank}:
        return shape
    is_whole = [start == 0 and count == -1 for start, count in zip(starts, counts, strict=True)]
    return [x.axes[axis] if is_whole[axis] else own for axis, own in enumerate(shape)]


def _tile(node: Node) -> Inferred:
    x, multiples = node.inputs[0], _as_sizes(node.inputs[1])
    if multiples is None or len(multiples) != x.rank:
        return None
    return [_combined(sizes.product, pair) for pair in zip(x.axes, multiples, strict=True)]


def _with_axis(x: Value, axes: list[int] | None, new: list[Any]) -> Inferred:
    """The shape of `x`, with the `new` sizes in the place of the axis `axes[0]`."""
    return (*x.axes[: axes[0]], *new, *x.axes[axes[0] + 1 :]) if axes else None


def _concat(node: Node) -> Inferred:
    *parts, axis = node.inputs
    axes = axes_of(axis, parts[0].rank)
    if not axes or len({part.rank for part in parts}) > 1:
        return None
    return _with_axis(parts[0], axes, [sizes.total(part.axes[axes[0]] for part in parts)])


def _split(node: Node) -> Inferred:
    axis, x = node.inputs
    axes = axes_of(axis, x.rank)
    return axes and _with_axis(x, axes, [sizes.divide(x.axes[axes[0]], len(node.outputs))])


def _split_unevenly(node: Node) -> Inferred:
    x, _, axis = node.inputs
    return _with_axis(x, axes_of(axis, x.rank), [None])


def _pack(node: Node) -> Inferred:
    shape = node.inputs[0].axes
    axis = node.attribute("axis") % (len(shape) + 1)
    return (*shape[:axis], len(node.inputs), *shape[axis:])


def _unpack(node: Node) -> Inferred:
    x = node.inputs[0]
    return _with_axis(x, [node.attribute("axis") % max(x.rank, 1)], [])


def _reduce(node: Node) -> Inferred:
    x = node.inputs[0]
    if (axes := axes_of(node.inputs[1], x.rank)) is None:
        return None
    if "keep_dims" in node.attributes and node.attribute("keep_dims"):
        return [1 if axis in axes else size for axis, size in enumerate(x.axes)]
    return [size for axis, size in enumerate(x.axes) if axis not in axes]


def _contract(node: Node) -> Inferred:
    if not (letters := Contraction.of(node)):
        return None
    left, right = node.inputs
    pairs = list(zip(letters.left + letters.right, left.axes + right.axes, strict=True))
    return [sizes.broadcast(size for a, size in pairs if a == each) for each in letters.result]


def _gather(node: Node) -> Inferred:
    x, indices, axis = node.inputs
    batch_dims = node.attribute("batch_dims")
    if batch_dims < 0:
        return None
    return _with_axis(x, axes_of(axis, x.rank), list(indices.axes[batch_dims:]))


def _one_hot(node: Node) -> Inferred:
    depth = _as_sizes(node.inputs[1])
    if node.attribute("axis") != -1:
        return None
    return depth and (*node.inputs[0].axes, *depth)


def _range(node: Node) -> Inferred:
    start, limit, delta = node.inputs
    if limit.op == "Cast" and limit.dtype in (tf.float32, tf.float64):  # Keras counts in floats.
        limit = limit.inputs[0]
    return _as_sizes(limit) if start.scalar() == 0 and delta.scalar() == 1 else None


def _pad(node: Node) -> Inferred:
    x, pads = node.inputs[0], node.inputs[1].integers()
    if pads is None or len(pads) != 2 * x.rank:
        return None
    triples = zip(x.axes, pads[::2], pads[1::2], strict=True)
    return [_combined(sizes.total, triple) for triple in triples]


def _space_and_batch(node: Node) -> Inferred:
    """The rule for `SpaceToBatchND` and its inverse, on an image with its channels first.

    The channels keep their size, since their axis has blocks of 1 and no padding or cropping.
    """
    x, blocks, margins = node.inputs
    if x.rank < 2 or (blocks.integers() or [0])[0] != 1 or margins.rank != 2 or not margins.size:
        return None
    is_kept = all(integer_at(margins, (0, side)) == (0, None) for side in (0, 1))
    return [None, x.axes[1], *[None] * (x.rank - 2)] if is_kept else None


_SHAPES: dict[str, Callable[[Node], Inferred]] = {
    **dict.fromkeys(stock_ops.CONTRACTIONS, _contract),
    **dict.fromkeys((*stock_ops.REDUCTIONS, "ArgMax", "ArgMin"), _reduce),
    **dict.fromkeys(("CheckNumerics", "Cumsum", "EnsureShape", "LogSoftmax", "Softmax"), _same),
    **dict.fromkeys(("MatrixBandPart", "OnesLike", "ReverseV2", "Roll", "ZerosLike"), _same),
    **dict.fromkeys(("MatrixSetDiagV3", "TensorScatterUpdate", "XlaDynamicUpdateSlice"), _same),
    **dict.fromkeys((*stock_ops.POOLS, "Conv2D", "Conv3D"), _same_batch),
    **dict.fromkeys(("BiasAdd", *stock_ops.BATCH_NORMS), _same),
    **dict.fromkeys(("BatchToSpaceND", "SpaceToBatchND"), _space_and_batch),
    **dict.fromkeys(stock_ops.TRANSPOSED_CONVOLUTIONS, lambda node: _as_sizes(node.inputs[0])),
    "BroadcastTo": lambda node: _as_sizes(node.inputs[1]),
    "ConcatV2": _concat,
    "DepthwiseConv2dNative": _same_batch,
    "ExpandDims": _expand_dims,
    "Fill": lambda node: _as_sizes(node.inputs[0]),
    "GatherV2": _gather,
    "OneHot": _one_hot,
    "Pack": _pack,
    "Pad": _pad,
    "Range": _range,
    "Reshape": _reshape,
    "Slice": _slice,
    "Split": _split,
    "SplitV": _split_unevenly,
    "Squeeze": _squeeze,
    "StridedSlice": _strided_slice,
    "Tile": _tile,
    "TopKV2": lambda node: (*node.inputs[0].axes[:-1], *(_as_sizes(node.inputs[1]) or [None])),
    "Transpose": _transpose,
    "Unpack": _unpack,
}
