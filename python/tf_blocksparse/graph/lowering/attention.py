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

from tf_blocksparse import masks
from tf_blocksparse.graph.ir.operations import EVERYWHERE, Attention, Operands, Positions, Step
from tf_blocksparse.graph.ir.write import ReadConstant
from tf_blocksparse.graph.lowering import arrangements
from tf_blocksparse.graph.lowering.arrangements import is_by_query
from tf_blocksparse.ops._attention import attention_outputs
from tf_blocksparse.reference._mask import UNBOUNDED

MARGIN = 40  # a key whose score is this far under the best has no weight in float32
LARGE = 256  # beyond this size, a score's rounding depends on how its biases were added


@dataclasses.dataclass
class _Folded:
    """The steps as `where(all(masks), cap(scale * product) + sum(biases), a low score)`."""

    scale: float = 1.0
    soft_cap: float | None = None
    biases: list[tf.Tensor] = dataclasses.field(default_factory=list)
    tensors: list[tf.Tensor] = dataclasses.field(default_factory=list)  # of the masks
    patterns: list[masks.Mask] = dataclasses.field(default_factory=list)  # likewise
    hidden: list[Any] = dataclasses.field(default_factory=list)  # each mask's highest low score

    @classmethod
    def of(cls, attention: Attention, operands: Operands) -> _Folded:
        folded = cls()
        for step, terms in zip(attention.score_steps, operands.terms, strict=False):
            if step.kind == "scale":
                folded.scale *= step.number
                folded.soft_cap = folded.soft_cap and folded.soft_cap * step.number
                folded.biases = [bias * step.number for bias in folded.biases]
                folded.hidden = [score * step.number for score in folded.hidden]
            elif step.kind == "tanh":
                folded.soft_cap = 1.0
            elif step.kind == "bias":
                bias = tf.cast(terms[0], tf.float32)
                folded.biases.append(bias if step.number == 1 else bias * step.number)
                folded.hidden = [x + tf.reduce_max(folded.biases[-1]) for x in folded.hidden]
            elif step.hides:
                folded.tensors += terms
                folded.patterns += _as_masks(step.positions)
                before = folded.highest(attention, operands, step) if step.kind == "penalty" else 0
                folded.hidden.append(before + step.number)
        return folded

    def largest_score(self, attention: Attention) -> float:
        """In size, without the biases."""
        return self.soft_cap or abs(self.scale) * attention.largest_product

    def highest(self, attention: Attention, operands: Operands, penalty: Step) -> Any:
        """The most that a score can be so far. The kernel never sees those of hidden keys."""
        largest: Any = self.largest_score(attention)
        if 2 * (largest + LARGE) >= -penalty.number:
            query, key = (tf.cast(tf.stop_gradient(x), tf.float32) for x in operands[:2])
            squares = [tf.reduce_max(tf.reduce_sum(x * x, -1)) for x in (query, key)]
            largest = abs(self.scale) * tf.sqrt(squares[0] * squares[1])
        return sum(map(tf.reduce_max, self.biases), largest)


def _as_masks(positions: Positions) -> list[masks.Mask]:
    left, right = (UNBOUNDED if x is None else x for x in (positions.left, positions.right))
    found: list[masks.Mask] = [masks.Chunked(positions.chunk)] if positions.chunk else []
    if (left, right) == (UNBOUNDED, 0):
        return [masks.Causal(), *found]
    return found if left == right == UNBOUNDED else [masks.Window(left, right), *found]


def emit_fused(attention: Attention, read: ReadConstant, *inputs: tf.Tensor) -> tf.Tensor:
    arranged = arrangements.for_kernel(attention, attention.operands(inputs))
    operands = arranged.operands
    folded = _Folded.of(attention, operands)
    query, key, value = operands[:3]
    dtype = query.dtype if query.dtype == value.dtype else tf.float32
    # In the kernel, a mask of queries would take a bit for each pair.
    of_queries = [x for x in folded.tensors if is_by_query(x)]
    others = [x for x in folded.tensors if not is_by_query(x)]
    key_mask = arranged.key_mask
    if arranged.segment_ids is not None and [x.shape[1] for x in others] == [1]:
        key_mask = tf.reshape(others.pop(), [1, -1])  # which takes no pass of its own
    parts = folded.patterns + ([masks.Dynamic(all_of(others))] if others else [])
    outputs = attention_outputs(
        tf.cast(query, dtype),
        tf.cast(key, dtype),
        tf.cast(value, dtype),
        mask=all_of(parts) if parts else None,
        scale=folded.scale,
        key_mask=key_mask,
        segment_ids=arranged.segment_ids,
        query_offset=0 if operands.offset is None else operands.offset,
        soft_cap=folded.soft_cap,
        bias=functools.reduce(operator.add, folded.biases) if folded.biases else None,
    )
    fused = tf.cast(arranged.result(outputs["output"]), value.dtype)
    sees = arranged.by_row(all_of(of_queries)) if of_queries else None
    if sees is not None and attention.gives_zeros_without_keys:
        fused, sees = tf.where(sees, fused, tf.zeros([], fused.dtype)), None
    if _is_always_exact(folded, attention, operands):
        return fused
    statistics = arranged.by_row(tf.stop_gradient(outputs["logsumexp"]), keeps_order=False)
    is_exact = _is_exact(folded, attention, statistics)
    if sees is not None:
        is_exact &= tf.reduce_all(sees)
    return tf.cond(is_exact, lambda: fused, lambda: emit_plain(attention, read, *inputs))


def all_of(conditions: list[Any]) -> Any:
    return functools.reduce(operator.and_, conditions)


def _is_always_exact(folded: _Folded, attention: Attention, operands: Operands) -> bool:
    if folded.biases or any(map(tf.is_tensor, folded.hidden)):
        return False
    # Under a plain causal mask, every query sees the first key.
    is_causal = set(folded.patterns) <= {masks.Causal()} and operands.offset is None
    if not attention.gives_zeros_without_keys and (folded.tensors or not is_causal):
        return False
    return all(-folded.largest_score(attention) > score + MARGIN for score in folded.hidden)


def _is_exact(folded: _Folded, attention: Attention, statistics: tf.Tensor) -> tf.Tensor:
    """`statistics` has each query's best score and a logarithm, which is -1 if it sees no key."""
    floors = [score + MARGIN for score in folded.hidden] + [-LARGE] * bool(folded.biases)
    if any(map(tf.is_tensor, floors)):
        floors = [tf.reduce_max([tf.cast(floor, tf.float32) for floor in floors])]
    if attention.gives_zeros_without_keys:  # So does the kernel.
        is_exact = tf.reduce_min(statistics) > max(floors)
    else:
        best, logarithm = tf.unstack(tf.reduce_min(statistics, [0, 1, 2]), 2)
        is_exact = (best > max(floors)) & (logarithm > -0.5)
    for bias in folded.biases if len(folded.biases) > 1 else ():  # One may cancel another.
        is_exact &= tf.reduce_max(bias) < LARGE
    return is_exact


def emit_plain(attention: Attention, read: ReadConstant, *inputs: tf.Tensor) -> tf.Tensor:
    arranged = arrangements.padded(attention.operands(inputs), zeroes_gaps=True)
    operands = arranged.operands
    query, key, value = (tf.transpose(x, [0, 2, 1, 3]) for x in operands[:3])
    if (group := query.shape[1] // key.shape[1]) > 1:
        heads = [head // group for head in range(query.shape[1])]
        key, value = tf.gather(key, heads, axis=1), tf.gather(value, heads, axis=1)
    scores = tf.matmul(query, key, transpose_b=True)
    lengths = tf.shape(query)[2], tf.shape(key)[2]
    for step, terms in zip(attention.steps, operands.terms, strict=True):
        if step.kind == "scale":
            scores *= step.number
        elif step.kind == "tanh":
            scores = tf.tanh(scores)
        elif step.kind == "bias":
            scores = _apart(scores) + terms[0] if step.number > 0 else _apart(scores) - terms[0]
        elif step.hides and (kept := [*terms, *kept_at(step.positions, *lengths, operands.offset)]):
            low, zero = (tf.constant(x, scores.dtype) for x in (step.number, 0))
            if step.kind == "mask":
                scores = tf.where(all_of(kept), scores, low)
            else:
                scores = _apart(scores) + tf.where(all_of(kept), zero, low)
        elif step.kind == "cast":
            scores = tf.cast(scores, step.dtype)
        elif step.kind == "softmax":
            scores = tf.nn.softmax(scores)
    return arranged.result(tf.transpose(tf.matmul(scores, value), [0, 2, 1, 3]))


def _apart(scores: tf.Tensor) -> tf.Tensor:
    """Or Grappler would add two biases first."""
    return tf.ensure_shape(scores, [None] * 4) if scores.op.type in ("AddV2", "Sub") else scores


def kept_at(positions: Positions, queries: Any, keys: Any, offset: Any = None) -> list[tf.Tensor]:
    """Masks with four axes, which must all hold."""
    if positions == EVERYWHERE:
        return []
    i, j = tf.reshape(tf.range(queries), [1, 1, -1, 1]), tf.reshape(tf.range(keys), [1, 1, 1, -1])
    if offset is not None:
        i += tf.reshape(offset, [-1, 1, 1, 1])
    kept = [] if positions.chunk is None else [tf.equal(i // positions.chunk, j // positions.chunk)]
    kept += [] if positions.left is None else [j >= i - positions.left]
    return kept + ([] if positions.right is None else [j <= i + positions.right])
