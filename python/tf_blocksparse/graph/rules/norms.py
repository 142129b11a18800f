"""LayerNorm and RMSNorm over the last axis become a `Norm`.

Pattern: a square root of a mean or a sum over the last axis. A few of the values before it are
tried as the norm's input `x`. Check: something computed from `x` has the normal form (`algebra.py`)
of `gain * centred / sqrt(variance + epsilon) + offset`. Build: a `Norm`, which also takes in the
residual sum if `x` is one.

Keras 2 spells LayerNorm with a batch norm instead, which has a pattern of its own here.
"""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from tf_blocksparse.graph._context import Context
from tf_blocksparse.graph.ir import build, sizes, stock_ops
from tf_blocksparse.graph.ir.constants import Constant
from tf_blocksparse.graph.ir.graph import FLOATS, Node, Value
from tf_blocksparse.graph.ir.operations import Norm
from tf_blocksparse.graph.rules import algebra
from tf_blocksparse.graph.rules.algebra import ONE, Polynomial, Region, X
from tf_blocksparse.graph.rules.rule import NoMatch, Rule

ROOTS = ("Pow", "Rsqrt", "Sqrt")
NOT_FUSED = "it is not of a supported form, such as LayerNorm over a last axis of known size"
# The ops that may lie between a norm's input and the mean of its squares.
_BEFORE_MEAN = ("Cast", "Mul", "Pow", "Square", "SquaredDifference", "Sub")
_MEAN_SQUARE = algebra.mean(X**2)
_EXACT = 1e-12  # for coefficients that are products of the same constants, in float64


class Found(NamedTuple):
    x: Value
    y: Value
    norm: Norm


def _match(node: Node, context: Context) -> Found | None:
    if node.op in stock_ops.BATCH_NORMS:
        return _match_batch_norm(node)
    reduction = reduction_before(node)
    rows = algebra.last_axis_of(reduction.inputs[0]) if reduction else None
    if reduction and rows and rows.features[0] > 1 and (found := find(node, reduction, rows)):
        return found
    if reduction and _is_stored(reduction.outputs[0]):
        raise NoMatch("it updates its statistics; for inference, call with training=False")
    raise NoMatch(NOT_FUSED)


def find(root: Node, reduction: Node, rows: algebra.Rows) -> Found | None:
    """The norm of these rows that takes this root of this reduction, if there is one."""
    for x in _possible_inputs(reduction) if rows.are_reduced_by(reduction) else ():
        region = Region(x, rows)
        best = None
        for y, form in region.forms.items():
            is_after_root = y.dtype in FLOATS and root.outputs[0] in region.behind(y)
            if not (is_after_root and (norm := _as_norm(form, math.prod(rows.features)))):
                continue
            # It takes in a further scale only if nothing else needs its result without that.
            if best is None or set(best.y.data_readers) <= {v.node for v in (*region.behind(y), y)}:
                best = Found(x, y, norm)
        if best:
            return best
    return None


def _is_stored(value: Value, depth: int = 6) -> bool:
    """Whether it goes into a variable within so many ops, as a variance does in training."""
    return any(
        node.type.startswith("Assign")
        or (depth and node.outputs and _is_stored(node.outputs[0], depth - 1))
        for node in value.data_readers
    )


def reduction_before(root: Node) -> Node | None:
    """The mean or sum that a square root is taken of."""
    if root.type == "Pow" and root.inputs[1].scalar() not in (0.5, -0.5):
        return None
    node: Node | None = root
    for _ in range(5):
        node = next((x.node for x in node.inputs if x.node), None) if node else None
        if node and node.type in ("Mean", "Sum"):
            return node
    return None


def _possible_inputs(reduction: Node) -> list[Value]:
    """The values that may be the input of the norm with this reduction, the earliest first."""
    found: list[Value] = []
    value = reduction.inputs[0]
    while len(found) < 5:
        found.append(value)
        before = [x for x in value.inputs if x.shape == value.shape and not x.constant]
        if not before or value.op not in _BEFORE_MEAN:
            break
        value = before[0]
    return [x for x in reversed(found) if x.dtype in FLOATS]


def _as_norm(form: Polynomial, width: Any) -> Norm | None:
    """The norm, if the form is `gain * centred / sqrt(variance + epsilon) + offset`."""
    roots = {atom for term in form.terms for atom, power in term if power == -0.5}
    if len(roots) != 1:
        return None
    root = roots.pop()
    under_root = Polynomial.of(root.argument if root.function == "itself" else root)
    inverse_root = Polynomial({frozenset({(root, -0.5)}): np.float64(1)})

    # Read the numbers off single terms. `scale` is the width where a sum stands for the mean.
    (square_term,) = _MEAN_SQUARE.terms
    (x_term,) = (X * inverse_root).terms
    scale, gain = under_root.terms.get(square_term), form.terms.get(x_term)
    if scale is None or gain is None or not under_root.is_row_constant or scale <= 0:
        return None
    epsilon, offset = under_root.terms.get(ONE, 0.0) / scale, form.terms.get(ONE, 0.0)
    if not 0 <= epsilon < 1e30:
        return None

    # Then prove that a norm with those numbers has the same form in all its terms.
    kinds = [("layer", X - algebra.mean(X), variance) for variance in algebra.VARIANCES]
    for kind, centred, variance in *kinds, ("rms", X, _MEAN_SQUARE):
        if not under_root.matches((variance + epsilon) * scale, _EXACT):
            continue
        if np.any(gain) and form.matches(centred * inverse_root * gain + offset, _EXACT):
            gains, offsets = _vector(gain / np.sqrt(scale), width), _vector(offset, width)
            return Norm(kind, float(epsilon), gains, offsets if np.any(offset) else None)
    return None


def _vector(numbers: Any, width: int) -> Constant:
    return Constant.of(np.broadcast_to(numbers, [width]), tf.float32)


def _match_batch_norm(node: Node) -> Found | None:
    """Keras 2 spells LayerNorm as a batch norm in training, with a channel for each row."""
    rows, gain, offset = node.inputs[:3]
    back = node.outputs[0].sole_reader
    if not node.attribute("is_training") or node.attribute("data_format") != "NCHW":
        return None
    if not (rows.op == "Reshape" and rows.rank == 4 and back and stock_ops.is_reshape(back)):
        return None
    x, y = rows.inputs[0], back.outputs[0]
    width = rows.axes[2]
    is_by_row = (rows.axes[0], rows.axes[3]) == (1, 1) and x.rank > 0 and x.axes[-1] == width
    is_plain = _is_filled(gain, 1) and _is_filled(offset, 0) and x.dtype in FLOATS
    has_readers = any(statistic.readers for statistic in node.outputs[1:])
    if not (is_by_row and is_plain and isinstance(width, int)) or has_readers or y.shape != x.shape:
        return None
    # The batch norm's own gain and offset are ones and zeros. The real ones follow it.
    for result, form in Region(y, algebra.last_axis_of(y)).results():
        (x_term,) = X.terms
        if result.dtype == x.dtype and form.terms.keys() - {ONE} == {x_term}:
            gains, offsets = (_vector(form.terms.get(term, 0), width) for term in (x_term, ONE))
            return Found(x, result, Norm("layer", node.attribute("epsilon"), gains, offsets))
    return None


def _is_filled(value: Value, number: float) -> bool:
    if value.constant:
        return bool((value.constant.array() == number).all())
    return value.op == "Fill" and value.inputs[1].scalar() == number


def _is_residual_sum(x: Value) -> bool:
    """Whether it is the sum of two tensors of its own shape, as far as sizes are known."""
    is_sum = x.op in ("Add", "AddV2")
    return is_sum and all(sizes.static(term.shape) == sizes.static(x.shape) for term in x.inputs)


def _build(found: Found, context: Context) -> None:
    x, y, norm = found
    assert y.node
    graph = y.node.graph
    dtype = x.dtype if x.dtype == y.dtype else tf.float32
    is_sum = _is_residual_sum(x) and x.dtype == dtype and x.graph is graph
    if is_sum:
        inputs = [build.broadcast_to(graph, term, x.axes) for term in x.inputs]
    else:
        inputs = [build.cast(graph, x, dtype)]
    node = build.typed(graph, norm, inputs, y.node.name)
    y.replace(build.cast(graph, node.add_output(dtype, x.shape), y.dtype))
    if is_sum:
        x.replace(node.add_output(dtype, x.shape))
    name = "LayerNorm" if norm.kind == "layer" else "RMSNorm"
    if context.target != "stock":  # There it becomes stock ops again.
        context.notes.gained(f"{name}{', with the sum before it' if is_sum else ''}: fused")


RULE = Rule((*ROOTS, *stock_ops.BATCH_NORMS), _match, _build)
