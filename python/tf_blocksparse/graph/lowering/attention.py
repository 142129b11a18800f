"""Writes attention: on the fused kernel, or step by step in stock ops.

The kernel gives a hidden key no weight at all. A model gives it a low score, which is the same
unless a query's best score is nearly as low. Where the weights do not rule that out, the kernel's
result is checked as the graph runs, and if such a query exists, the model's own steps run instead.
"""

from __future__ import annotations

import dataclasses
import functools
import operator
from typing import Any

import tensorflow as tf

from tf_blocksparse.graph.ir.operations import Attention
from tf_blocksparse.graph.ir.write import ReadConstant
from tf_blocksparse.ops._attention import attention_outputs

_MARGIN = 40  # a key whose score is this far under the best has no weight in float32
_LARGE = 256  # beyond this size, a score's rounding depends on how its biases were added


@dataclasses.dataclass
class _Folded:
    """The steps as `where(all(masks), cap(scale * product) + sum(biases), a low score)`."""

    scale: float = 1.0
    soft_cap: float | None = None
    biases: list[tuple[tf.Tensor, float]] = dataclasses.field(default_factory=list)
    masks: list[tf.Tensor] = dataclasses.field(default_factory=list)
    hidden: list[Any] = dataclasses.field(default_factory=list)  # each mask's highest low score
    zeroes_weights: bool = False

    @classmethod
    def of(cls, attention: Attention, terms: tuple[tf.Tensor, ...]) -> _Folded:
        folded, remaining = cls(), iter(terms)
        for step in attention.steps:
            if step.kind == "scale":
                folded.scale *= step.number
                folded.soft_cap = folded.soft_cap and folded.soft_cap * step.number
                folded.biases = [(bias, factor * step.number) for bias, factor in folded.biases]
                folded.hidden = [score * step.number for score in folded.hidden]
            elif step.kind == "tanh":
                folded.soft_cap = 1.0
            elif step.kind == "bias":
                bias = tf.cast(next(remaining), tf.float32)
                folded.biases.append((bias, step.number))
                if folded.hidden:
                    highest = tf.reduce_max(bias if step.number == 1 else bias * step.number)
                    folded.hidden = [score + highest for score in folded.hidden]
            elif step.kind == "mask":
                folded.masks.append(next(remaining))
                folded.hidden.append(step.number)
            elif step.kind == "softmax":
                folded.zeroes_weights = next(remaining, None) is not None
                break
        return folded


def emit_fused(attention: Attention, read: ReadConstant, *inputs: tf.Tensor) -> tf.Tensor:
    query, key, value, *terms = inputs
    folded = _Folded.of(attention, tuple(terms))
    dtype = query.dtype if query.dtype == value.dtype else tf.float32
    biases = [bias if factor == 1 else bias * factor for bias, factor in folded.biases]
    outputs = attention_outputs(
        tf.cast(query, dtype),
        tf.cast(key, dtype),
        tf.cast(value, dtype),
        mask=functools.reduce(operator.and_, folded.masks) if folded.masks else None,
        scale=folded.scale,
        soft_cap=folded.soft_cap,
        bias=functools.reduce(operator.add, biases) if biases else None,
    )
    fused = tf.cast(outputs["output"], value.dtype)
    if not terms or _is_always_exact(folded, attention):
        return fused
    is_exact = _is_exact(folded, biases, tf.stop_gradient(outputs["logsumexp"]))
    return tf.cond(is_exact, lambda: fused, lambda: emit_plain(attention, read, *inputs))


def _is_always_exact(folded: _Folded, attention: Attention) -> bool:
    if folded.biases or not folded.zeroes_weights or len(folded.masks) > 1:
        return False
    largest_score = folded.soft_cap or abs(folded.scale) * attention.largest_product
    return bool(-largest_score > folded.hidden[0] + _MARGIN)


def _is_exact(folded: _Folded, biases: list[tf.Tensor], statistics: tf.Tensor) -> tf.Tensor:
    """`statistics` has each query's best score and a logarithm, which is -1 if it sees no key."""
    floors = [score + _MARGIN for score in folded.hidden] + [-_LARGE] * bool(folded.biases)
    if any(map(tf.is_tensor, floors)):
        floors = [tf.reduce_max([tf.cast(floor, tf.float32) for floor in floors])]
    if folded.zeroes_weights and len(folded.masks) == 1:  # Both give zeros for no key.
        is_exact = tf.reduce_min(statistics) > max(floors)
    else:
        best, logarithm = tf.unstack(tf.reduce_min(statistics, [0, 1, 2]), 2)
        is_exact = (best > max(floors)) & (logarithm > -0.5)
    for bias in biases if len(biases) > 1 else ():  # A large one may cancel another.
        is_exact &= tf.reduce_max(bias) < _LARGE
    return is_exact


def emit_plain(attention: Attention, read: ReadConstant, *inputs: tf.Tensor) -> tf.Tensor:
    query, key, value = (tf.transpose(x, [0, 2, 1, 3]) for x in inputs[:3])
    if (group := query.shape[1] // key.shape[1]) > 1:
        heads = [head // group for head in range(query.shape[1])]
        key, value = tf.gather(key, heads, axis=1), tf.gather(value, heads, axis=1)
    scores, terms = tf.matmul(query, key, transpose_b=True), iter(inputs[3:])
    for step in attention.steps:
        if step.kind == "scale":
            scores *= step.number
        elif step.kind == "tanh":
            scores = tf.tanh(scores)
        elif step.kind == "bias":
            if scores.op.type in ("AddV2", "Sub"):  # or Grappler adds the two biases first
                scores = tf.ensure_shape(scores, [None] * 4)
            scores = scores + next(terms) if step.number > 0 else scores - next(terms)
        elif step.kind == "mask":
            scores = tf.where(next(terms), scores, tf.constant(step.number, scores.dtype))
        elif step.kind == "cast":
            scores = tf.cast(scores, step.dtype)
        else:
            scores = tf.nn.softmax(scores)
    return tf.transpose(tf.matmul(scores, value), [0, 2, 1, 3])
