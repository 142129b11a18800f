"""LayerNorm and RMSNorm over the last axis become one op, with the sum before them."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from tf_blocksparse.graph._ir import FLOATS, Context, Graph, Node, Value, constant
from tf_blocksparse.graph._match import POINTWISE, Array, Region, is_pointwise, is_row_sum
from tf_blocksparse.ops._norms import fused_norm

# Of the probes' rows, from far under any epsilon to far over.
_SPREADS = 10.0 ** np.array([-7, -5, -4, -3, -2, -1, 0, 0, 0, 0, 1, 3, 6])[:, None]
_SMOOTH = POINTWISE.keys() - {"Erf", "Erfc", "Exp", "Maximum", "Relu", "Sigmoid", "Tanh"}


class _Norm(NamedTuple):
    x: Value
    y: Value
    kind: str
    epsilon: float
    gamma: Array
    beta: Array


def _belongs(node: Node) -> bool:
    """Probes cannot rule out a kink, so the only one allowed is that which guards a variance."""
    if node.op == "Maximum":
        shape = node.outputs[0].shape
        return node.inputs[1].scalar() == 0 and shape is not None and shape[-1:] == (1,)
    return is_row_sum(node) or (node.op in _SMOOTH and is_pointwise(node))


def _sources(root: Node) -> Iterator[Value]:
    """What may be the input of the norm that takes this root, the earliest first."""
    found, level = [], [root.inputs[0]]
    for _ in range(12):
        level = [x for v in level if v.node and _belongs(v.node) for x in v.inputs if not x.fixed]
        level = list(dict.fromkeys(level))[:8]
        found += [v for v in level if v.shape and (v.shape[-1] or 0) > 1 and len(v.readers) > 1]
    return reversed(dict.fromkeys(found))


def _identify(x: Value, root: Node) -> _Norm | None:
    assert x.shape and x.shape[-1]
    width = x.shape[-1]

    def by_feature(value: Value) -> bool:
        is_row = value.size == 1 or (
            value.size == width and value.shape and value.shape[-1] == width
        )
        return bool(is_row) and value.rank <= x.rank

    region = Region(x, _belongs, by_feature)
    if root not in region.nodes:
        return None
    rng = np.random.default_rng(0)
    probes = (rng.normal(size=(len(_SPREADS), width)) + rng.normal(size=_SPREADS.shape)) * _SPREADS
    values = region.evaluate(probes)
    numbers = {v.scalar() or 0.0 for node in region.behind(root.outputs[0]) for v in node.inputs}
    epsilons = sorted(e for number in numbers for e in (number, number / width) if 0 <= e < 1)
    for y in reversed([node.outputs[0] for node in region.nodes]):
        if values[y].shape != probes.shape or root not in region.behind(y):
            continue
        for kind, centred in ("layer", probes - probes.mean(1, keepdims=True)), ("rms", probes):
            for epsilon in epsilons:
                normal = centred / np.sqrt(np.mean(centred**2, 1, keepdims=True) + epsilon)
                if line := _fit(normal, values[y]):
                    return _Norm(x, y, kind, epsilon, *line)
    return None


def _fit(normal: Array, y: Array) -> tuple[Array, Array] | None:
    """Each feature's gain and offset, if they explain all of `y`."""
    with np.errstate(all="ignore"):
        spread = normal - normal.mean(0)
        gamma = (spread * y).sum(0) / (spread**2).sum(0)
        beta = (y - gamma * normal).mean(0)
        size = abs(gamma) + abs(beta)
        fits = (abs(gamma * normal + beta - y) <= 1e-7 * size).all()
    return (gamma, np.where(abs(beta) < 1e-12 * size, 0, beta)) if fits else None


def _replace(norm: _Norm, graph: Graph, context: Context) -> None:
    x, y = norm.x, norm.y
    dtype = x.dtype if x.dtype == y.dtype else tf.float32
    parameters = [constant(p, tf.float32) for p in (norm.gamma, norm.beta)[: 1 + norm.beta.any()]]
    is_sum = x.op in ("Add", "AddV2") and x.dtype == dtype
    is_sum = is_sum and x.node is not None and x.node.graph is graph
    is_sum = is_sum and all(term.shape == x.shape for term in x.inputs)
    terms = list(x.inputs) if is_sum else [graph.cast(x, dtype)]

    def emit(*tensors: tf.Tensor) -> Any:
        first, residual = tensors[0], tensors[1] if is_sum else None
        if is_sum and x.size is None:  # either may be broadcast; if neither is, this copies nothing
            shape = tf.broadcast_dynamic_shape(tf.shape(first), tf.shape(residual))
            first, residual = (
                tf.ensure_shape(tf.broadcast_to(term, shape), x.shape) for term in tensors[:2]
            )
        options: Any = {"kind": norm.kind, "epsilon": norm.epsilon, "residual": residual}
        result = fused_norm(first, *tensors[len(terms) :], **options)
        return [result.y, result.total][: len(terms)]

    node = Node(
        "Norm", [*terms, *parameters], graph, attributes={"gains": parameters[0]}, emit=emit
    )
    y.replace(graph.cast(node.give(dtype, y.shape), y.dtype))
    if is_sum:
        x.replace(node.give(dtype, x.shape))
    name = "LayerNorm" if norm.kind == "layer" else "RMSNorm"
    context.note(f"{name}{', with the sum before it' * is_sum}: fused")


def fuse_norms(graph: Graph, context: Context) -> None:
    for root in list(graph.walk()):
        is_root = root.op in ("Rsqrt", "Sqrt")
        if not (is_root or (root.op == "Pow" and root.inputs[1].scalar() in (0.5, -0.5))):
            continue
        sources = [x for x in _sources(root) if x.dtype in FLOATS]
        norm = next(filter(None, (_identify(x, root) for x in sources)), None)
        if norm and norm.y.node and norm.y.dtype in FLOATS:
            _replace(norm, norm.y.node.graph, context)
        elif sources:
            context.note("a root of a sum: left, as it is neither norm over the last axis")
