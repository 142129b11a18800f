"""A softmax between two products becomes `attention`."""

from __future__ import annotations

import math
from typing import Any

import numpy as np
import tensorflow as tf

from tf_blocksparse.graph._ir import FLOATS, Context, Graph, Node, Value
from tf_blocksparse.graph._match import Contraction, other_operand, scaled, sole_reader
from tf_blocksparse.graph._scores import Left, detach_shapes, follow, path_to, to_second_product
from tf_blocksparse.layers._attend import MAX_HEAD_SIZE
from tf_blocksparse.ops._attention import attention_outputs, sees_a_key
from tf_blocksparse.reference._conv_geometry import sizes_of


def _arranged(x: tf.Tensor, axes: str, groups: list[str], sizes: dict[str, Any]) -> tf.Tensor:
    """A mask or a bias with one axis for each group of letters, of size 1 where it has none."""
    order = "".join(groups)
    x = tf.transpose(x, [axes.index(a) for a in order if a in axes]) if len(axes) > 1 else x
    x = x[tuple(slice(None) if a in axes else None for a in order)]
    if len(order) == 4 and all(groups):
        return x
    own = dict(zip(order, sizes_of(x, 0, len(order)), strict=True))
    for group in groups:
        if len(group) > 1 and any(x.shape[order.index(a)] != 1 for a in group):
            own |= {a: sizes[a] for a in group}
    x = tf.broadcast_to(x, tf.stack([tf.cast(own[a], tf.int64) for a in order]))
    return tf.reshape(x, [math.prod(own[a] for a in group) for group in groups])


def _without_repeats(graph: Graph, x: Value) -> Value:
    """Keys or values before each head was repeated for its group of queries."""
    tiled = x.inputs[0] if x.op == "Reshape" and x.rank == 4 else x
    if tiled.op != "Tile" or tiled.inputs[0].op != "ExpandDims" or not (x.shape and tiled.shape):
        return x
    source, axis = tiled.inputs[0].inputs
    if axis.integers() not in ([3], [-2]) or not source.shape or None in source.shape[2:]:
        return x
    multiples = tiled.inputs[1]
    parts = (
        [v.scalar() for v in multiples.inputs] if multiples.op == "Pack" else multiples.integers()
    )
    if not parts or parts[:3] + parts[4:] != [1] * 4:
        return x
    heads, size = source.shape[2:]
    if not (heads and parts[3] and x.shape[2:] == (heads * parts[3], size)):
        return x

    def emit(source: tf.Tensor, shape: tf.Tensor) -> tf.Tensor:
        return tf.reshape(source, tf.concat([shape[:2], [heads, size]], 0))

    return graph.call("Regroup", emit, [source, x.inputs[1]], x.dtype, (*x.shape[:2], heads, size))


def _fuse(softmax: Node, path: list[Value]) -> None:
    first = Contraction.of(path[0].node)
    assert first
    scores = follow(path, first)
    node, weights, axes, zeroed = to_second_product(softmax.outputs[0], scores)
    second, graph, result = Contraction.of(node), node.graph, node.outputs[0]
    assert second
    is_left = node.inputs[0] is weights
    names = dict(zip(second.left if is_left else second.right, axes, strict=True))
    value_axes, result_axes = (
        "".join(names.get(a, "$") for a in each)
        for each in (second.right if is_left else second.left, second.result)
    )
    j = scores.axes[-1]
    (query, query_axes), (key, key_axes) = scores.operands[:: -1 if j in first.left else 1]
    shared = "".join(a for a in scores.axes if a in query_axes and a in key_axes)
    own = "".join(a for a in scores.axes if a not in key_axes)
    depth = "".join(a for a in query_axes if a not in scores.axes)
    if not (
        len(shared) <= 2
        and 1 <= len(own) <= 2
        and len(depth) == 1
        and j not in query_axes
        and sorted(key_axes) == sorted(shared + j + depth)
        and sorted(value_axes) == sorted(shared + j + "$")
        and sorted(result_axes) == sorted(shared + own + "$")
    ):
        raise Left("its axes are not those of batch, heads and positions")
    batch, heads, group, i = shared[:1], shared[1:], own[:-1], own[-1]

    def ordered(x: Value, given: str, wanted: str) -> Value:
        return graph.transpose(x, [given.index(a) for a in wanted])

    q = ordered(query, query_axes, batch + i + heads + group + depth)
    k = ordered(key, key_axes, batch + j + heads + depth)
    v = ordered(other_operand(node, weights), value_axes, batch + j + heads + "$")
    if any(
        x.dtype not in FLOATS or not x.shape or (x.shape[-1] or 999) > MAX_HEAD_SIZE for x in (k, v)
    ):
        raise Left(f"its heads are float64, or not known to be at most {MAX_HEAD_SIZE} wide")
    assert q.shape and k.shape and v.shape
    if len(shared) == 2 and not (k.shape[2] == v.shape[2] and k.shape[2] in (1, q.shape[2])):
        raise Left("its queries or its values are broadcast over the heads")
    if (step := scaled(q)) and sole_reader(step[0]):
        q, scores.scale = step[0], scores.scale * step[1]
    plain = _without_repeats(graph, k), _without_repeats(graph, v)
    counts = {x.shape[2] for x in plain if x.shape and x.rank == 4}
    if len(shared) == 2 and not group and len(counts) == 1:
        k, v = plain
    groups = [batch, heads + group, i, j]
    terms = [term for term, _ in scores.terms]

    def emit(q: tf.Tensor, k: tf.Tensor, v: tf.Tensor, *terms: tf.Tensor) -> tf.Tensor:
        letters = batch + i + heads + group
        sizes = dict(zip(letters, sizes_of(q, 0, len(letters)), strict=True))
        dtype = q.dtype if q.dtype == v.dtype else tf.float32
        q, k, v = _as_heads(
            [tf.cast(x, dtype) for x in (q, k, v)], bool(batch), bool(heads), bool(group)
        )
        options: dict[str, Any] = {"scale": scores.scale, "soft_cap": scores.soft_cap}
        for term, (_, given, factor) in zip(terms, scores.biases, strict=False):
            term = _arranged(tf.cast(term, tf.float32), given, groups, sizes)
            term = term if factor == 1 else term * factor
            options["bias"] = options["bias"] + term if "bias" in options else term
        mask = None
        if scores.mask:
            mask = _arranged(
                ~terms[-1] if scores.inverted else terms[-1], scores.mask[1], groups, sizes
            )
        outputs = attention_outputs(q, k, v, mask, **options)
        y = outputs["output"]
        if scores.mask and not zeroed:  # a query that sees no key weighs them all alike
            mean = tf.reduce_mean(tf.cast(v, tf.float32), 1, keepdims=True)
            mean = tf.repeat(
                mean * (1 if scores.fill > -np.inf else np.nan), tf.shape(q)[2] // tf.shape(v)[2], 2
            )
            y = tf.where(sees_a_key(outputs)[..., None], y, tf.cast(mean, y.dtype))
        if not (batch and len(heads + group) == 1):
            y = tf.reshape(
                y, [*[-1] * len(batch), *(sizes[a] for a in letters[len(batch) :]), y.shape[-1]]
            )
        return tf.cast(y, result.dtype)

    letters = batch + i + heads + group + "$"
    shape = result.shape and [result.shape[result_axes.index(a)] for a in letters]
    labels = [letters, letters, *[batch + j + heads + depth] * 2, *(a for _, a in scores.terms)]
    head = (heads + group)[:1] or "?"
    places = [each.index(head) - len(each) if head in each else None for each in labels]
    y = graph.call("Attention", emit, [q, k, v, *terms], result.dtype, shape, heads=places)
    result.replace(ordered(y, letters, result_axes))
    detach_shapes(scores)


def _as_heads(tensors: list[tf.Tensor], batch: bool, heads: bool, group: bool) -> list[tf.Tensor]:
    """Each as `[batch, length, heads, size]`."""
    tensors = [x if batch else x[None] for x in tensors]
    q, k, v = (x if heads else x[:, :, None] for x in tensors)
    if group:
        a, b, c, d, e = sizes_of(q, 0, 5)
        q = tf.reshape(q, [a, b, c * d, e])
    if q.shape[0] is not None and q.shape[0] == k.shape[0] == v.shape[0]:
        return [q, k, v]
    # A product broadcasts its batch. Where they are alike this copies nothing.
    first, second, third = (tf.shape(x)[:1] for x in (q, k, v))
    size = tf.broadcast_dynamic_shape(first, tf.broadcast_dynamic_shape(second, third))
    spread = [tf.broadcast_to(x, tf.concat([size, tf.shape(x)[1:]], 0)) for x in (q, k, v)]
    return [
        tf.ensure_shape(y, [None, *x.shape[1:]]) for x, y in zip((q, k, v), spread, strict=True)
    ]


def fuse_attention(graph: Graph, context: Context) -> None:
    for node in list(graph.walk()):
        if node.op == "Softmax" and (path := path_to(node.inputs[0])):
            try:
                _fuse(node, path)
                context.note("attention: fused")
            except Left as reason:
                context.note(f"attention: left, as {reason}")
