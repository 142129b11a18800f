"""A product with constant weights becomes a `Linear`.

Pattern: a `MatMul`, `BatchMatMul` or `Einsum` with one constant operand, or this package's own
block-sparse `matmul`. Check: it is in a float type that the kernels take, and the constant acts as
one matrix for all rows. Build: the input is transposed and reshaped so that the summed axes are one
last axis, and the result is brought back to the old shape.
"""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from tf_blocksparse.graph._context import Context
from tf_blocksparse.graph.ir import build, stock_ops
from tf_blocksparse.graph.ir.graph import FLOATS, Node, Value
from tf_blocksparse.graph.ir.operations import Linear
from tf_blocksparse.graph.ir.stock_ops import Contraction
from tf_blocksparse.graph.rules.rule import NoMatch, Rule
from tf_blocksparse.reference._blocks import sides, unpack

SPARSE_PRODUCT = "TfBlocksparseMatmul"
_SMALL_STEP = 1 << 14  # weights, as many as an LSTM of 64 units has
MOST_UNPACKED = 1 << 28  # elements of a sparse layer's matrix, which packing builds whole


class _Found(NamedTuple):
    """The node is `linear` between two transposes, each with a reshape."""

    node: Node
    x: Value
    linear: Linear
    input_order: list[int]  # the rows' axes, then the summed ones
    row_axes: int  # how many axes the rows have
    output_order: list[int]  # the result's axes: those of the rows, then those of the outputs


def _match(node: Node, context: Context) -> _Found | None:
    if sum(bool(x.constant) for x in node.inputs[:2]) != 1:
        return None
    if any(x.dtype == tf.int8 for x in node.inputs[:2]):
        raise NoMatch('it is quantised already; the float model with quantize="int8" is faster')
    if any(x.dtype != node.outputs[0].dtype or x.dtype not in FLOATS for x in node.inputs[:2]):
        raise NoMatch(f"it is in {node.outputs[0].dtype.name}")
    if any(x.rank < 0 for x in (*node.inputs[:2], node.outputs[0])):
        raise NoMatch("the rank of its input is not known")
    if _is_small_recurrent_step(node):
        raise NoMatch("it is a small step inside a loop, which is faster as it is")
    if node.op in stock_ops.CONTRACTIONS:
        return _match_contraction(node)
    linear = _sparse_product(node)
    x = node.inputs[0]
    return _Found(node, x, linear, [*range(x.rank)], x.rank - 1, [*range(x.rank)])


def _is_small_recurrent_step(node: Node) -> bool:
    """Whether it is a small product in an RNN's loop.

    TensorFlow runs such a loop on one thread, and would hand our op to another thread in each step.
    """
    weights = max(x.constant.size for x in node.inputs if x.constant)
    if node.graph.parent is None or weights > _SMALL_STEP:
        return False
    return any(each.type.startswith("TensorList") for each in node.graph.nodes)


def _match_contraction(node: Node) -> _Found:
    if not (letters := Contraction.of(node)):
        raise NoMatch("it is not one of a matrix")
    if node.inputs[0].constant:
        (weight, x), weight_axes, input_axes = node.inputs, letters.left, letters.right
    else:
        (x, weight), weight_axes, input_axes = node.inputs, letters.right, letters.left
    assert weight.constant
    size = dict(zip(weight_axes, weight.constant.shape, strict=True))
    # Sort the letters into those of the rows, the matrix's inputs and its outputs. A weight's axis
    # of size one may be broadcast along the rows.
    rows = [a for a in input_axes if a in letters.result and size.get(a, 1) == 1]
    inputs = [a for a in input_axes if a not in rows]
    outputs = [a for a in letters.result if a not in input_axes]
    result_fits = sorted(rows + outputs) == sorted(letters.result)
    weight_fits = set(inputs) <= set(size) <= {*rows, *inputs, *outputs}
    if not (result_fits and weight_fits and inputs and outputs and weight.size):
        raise NoMatch("it is not one of a matrix")
    given = [x.axes[input_axes.index(a)] for a in inputs]
    if any(isinstance(n, int) and n != size[a] for a, n in zip(inputs, given, strict=True)):
        raise NoMatch("it is not one of a matrix")
    order = [weight_axes.index(a) for a in rows + inputs + outputs if a in size]
    shape = [math.prod(size[a] for a in axes) for axes in (inputs, outputs)]
    return _Found(
        node,
        x,
        Linear(weight.constant.transposed(order).reshaped(shape)),
        [input_axes.index(a) for a in rows + inputs],
        len(rows),
        [letters.result.index(a) for a in rows + outputs],
    )


def _sparse_product(node: Node) -> Linear:
    """This package's own `matmul`, with its blocks unpacked so that lowering can pack them anew."""
    x, blocks, *bias = node.inputs
    has_gate = bool(node.attributes["Tgate"].list.type)
    is_read = any(preactivation.readers for preactivation in node.outputs[1:])
    if has_gate or is_read or not blocks.constant or not all(each.constant for each in bias):
        raise NoMatch("it is a sparse one with a gate, a gradient or a bias that varies")
    layout, is_transposed = node.attributes["layout"].s, node.attribute("transpose")
    inputs, outputs = sides(layout)
    if not 0 < inputs.features * outputs.features <= MOST_UNPACKED:
        raise NoMatch("it is a sparse one, and too large to pack")

    def dense(values: Any) -> tf.Tensor:
        return tf.cast(unpack(tf.constant(values.astype(np.float32)), inputs, outputs)[0], dtype)

    dtype, activation = x.dtype, node.attribute("activation")
    matrix = blocks.constant.derive("Unpack", layout, (inputs.features, outputs.features), dense)
    return Linear(
        matrix.transposed([1, 0]) if is_transposed else matrix,
        bias[0].constant.as_float32() if bias and bias[0].constant else None,
        None if activation == "none" else activation,
    )


def _build(found: _Found, context: Context) -> None:
    node, x, linear, input_order, row_axes, output_order = found
    graph, result = node.graph, node.outputs[0]
    name = linear.weight.name or node.name
    x = build.transpose(graph, x, input_order)
    rows = x.axes[:row_axes]
    x = build.reshape(graph, x, (*rows, linear.weight.shape[0]))
    # Rows that were flattened for `MatMul` get their axes back.
    if x.op == "Reshape" and x.inputs[0].shape and x.inputs[0].axes[-1] == x.axes[-1]:
        x = x.inputs[0]
    product = build.typed(graph, linear, [x], name)
    y = product.add_output(x.dtype, (*x.axes[:-1], linear.weight.shape[-1]))
    y = build.reshape(graph, y, (*rows, *(result.axes[axis] for axis in output_order[row_axes:])))
    result.replace(build.transpose(graph, y, np.argsort(output_order).tolist()))


RULE = Rule((*stock_ops.CONTRACTIONS, SPARSE_PRODUCT), _match, _build)
