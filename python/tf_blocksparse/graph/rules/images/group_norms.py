"""On the CPU, a group norm or an instance norm becomes a `GroupNorm`, with its activation.

Pattern: a square root of a mean over all positions of `[batch, *positions, channels]`, or over the
positions and the last axis of `[batch, *positions, groups, channels of one]`. Check: as for a
LayerNorm (`norms.py`), over those axes. Build: a `GroupNorm` on the first of those shapes.
"""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from tf_blocksparse.graph._context import Context
from tf_blocksparse.graph.ir import build, stock_ops
from tf_blocksparse.graph.ir.constants import Constant
from tf_blocksparse.graph.ir.graph import Node, Value
from tf_blocksparse.graph.ir.operations import GroupNorm
from tf_blocksparse.graph.rules import algebra, epilogues, norms
from tf_blocksparse.graph.rules.rule import Rule

_FEWEST_CHANNELS = 8  # The kernel's lanes run along them.


class _Found(NamedTuple):
    x: Value
    y: Value  # before the activation
    result: Value
    norm: GroupNorm
    spatial_axes: int


def _match(node: Node, context: Context) -> _Found | None:
    if context.target != "cpu" or not (reduction := norms.reduction_before(node)):
        return None
    shape = reduction.inputs[0].shape or ()
    axes = sorted(stock_ops.axes_of(reduction.inputs[1], len(shape)) or ())
    spatial = [axis for axis in axes if axis < len(shape) - 1]
    features: Any = shape[len(spatial) + 1 :]
    if spatial not in ([1], [1, 2], [1, 2, 3]) or len(features) != 1 + len(axes) - len(spatial):
        return None
    if not all(isinstance(size, int) for size in features):
        return None
    if (channels := math.prod(features)) < _FEWEST_CHANNELS:
        return None
    found = norms.find(node, reduction, algebra.Rows(axes, features))
    if not found or found.norm.kind != "layer":
        return None
    x, y, plain = found
    activation, result = epilogues.activation_of(epilogues.through_reshapes(y)) or (None, y)
    offset = plain.offset or Constant.of(np.zeros(channels), tf.float32)
    norm = GroupNorm(features[0], plain.epsilon, plain.gain, offset, activation)
    return _Found(x, y, result, norm, len(spatial)) if result.graph is y.graph else None


def _build(found: _Found, context: Context) -> None:
    x, y, result, norm, spatial_axes = found
    assert y.node
    graph = y.node.graph
    dtype = x.dtype if x.dtype == y.dtype else tf.float32
    images = build.reshape(graph, x, (*x.axes[: spatial_axes + 1], norm.gain.size))
    images = build.cast(graph, images, dtype)
    new = build.typed(graph, norm, [images], y.node.name).add_output(dtype, images.shape)
    new = build.reshape(graph, build.cast(graph, new, y.dtype), x.axes)
    epilogues.replace_with_epilogue(y, result, new)
    name = "instance norm" if norm.groups == norm.gain.size else "group norm"
    context.notes.gained(f"{name}{f' with {norm.activation}' if norm.activation else ''}: fused")


RULE = Rule(norms.ROOTS, _match, _build)
