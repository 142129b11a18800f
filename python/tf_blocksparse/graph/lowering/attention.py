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
from tf_blocksparse.graph.ir.masking import LARGE, MARGIN, all_of, kept_at
from tf_blocksparse.graph.ir.operations import Attention, Operands, Positions, Step
from tf_blocksparse.graph.ir.write import ReadConstant
from tf_blocksparse.graph.lowering import arrangements
from tf_blocksparse.graph.lowering.arrangements import is_by_query
from tf_blocksparse.ops._attention import attention_outputs
from tf_blocksparse.reference._mask import UNBOUNDED


@dataclasses.dataclass
class _Folded:
    """The steps before the softmax, folded into the one form that the kernel takes.

    That form is `where(all(masks), cap(scale * product) + sum(biases), a low score)`.
    """

    scale: float = 1.0
    soft_cap: float | None = None
    biases: list[tf.Tensor] = dataclasses.field(default_factory=list)
    # The masks that are tensors, and those that follow from positions.
    tensors: list[tf.Tensor] = dataclasses.field(default_factory=list)
    patterns: list[masks.Mask] = dataclasses.field(default_factory=list)
    # For each mask, the highest score that the model can give a key which that mask hides.
    hidden_scores: list[Any] = dataclasses.field(default_factory=list)

    @classmethod
    def of(cls, attention: Attention, operands: Operands) -> _Folded:
        folded = cls()
        for step, terms in zip(attention.score_steps, operands.terms, strict=False):
            if step.kind == "scale":
                folded.scale *= step.number
                folded.soft_cap = folded.soft_cap and folded.soft_cap * step.number
                folded.biases = [bias * step.number for bias in folded.biases]
                folded.hidden_scores = [score * step.number for score in folded.hidden_scores]
            elif step.kind == "tanh":
                folded.soft_cap = 1.0
            elif step.kind == "bias":
                bias = tf.cast(terms[0], tf.float32)
                folded.biases.append(bias if step.number == 1 else bias * step.number)
                folded.hidden_scores = [
                    x + tf.reduce_max(folded.biases[-1]) for x in folded.hidden_scores
                ]
            elif step.hides:
                folded.tensors += terms
                folded.patterns += _as_masks(step.positions)
                before = folded.highest(attention, operands, step) if step.kind == "penalty" else 0
                folded.hidden_scores.append(before + step.number)
        return folded

    def largest_score(self, attention: Attention) -> float:
        """A bound on the absolute value of a score, without the biases."""
        return self.soft_cap or abs(self.scale) * attention.largest_product

    def highest(self, attention: Attention, operands: Operands, penalty: Step) -> Any:
        """The most that a score can be before this penalty is added.

        The kernel never computes the scores of hidden keys, so it cannot tell. If the bound from
        the weights is too loose, a bound is computed as the graph runs, from the Euclidean lengths
        of the queries and the keys.
        """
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


def _run_kernel(arranged: arrangements.Arranged, folded: _Folded) -> Any:
    """The kernel's outputs, under all the masks but those that vary only with the query."""
    operands = arranged.operands
    query, key, value = operands[:3]
    dtype = query.dtype if query.dtype == value.dtype else tf.float32

    others = [x for x in folded.tensors if not is_by_query(x)]
    key_mask = arranged.key_mask
    if arranged.segment_ids is not None and [x.shape[1] for x in others] == [1]:
        key_mask = tf.reshape(others.pop(), [1, -1])  # A key mask takes no pass of its own.
    parts = folded.patterns + ([masks.Dynamic(all_of(others))] if others else [])
    return attention_outputs(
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


def emit_fused(attention: Attention, read: ReadConstant, *inputs: tf.Tensor) -> tf.Tensor:
    """Writes the kernel, and the check of its result unless that is always exact."""
    arranged = arrangements.for_kernel(attention, attention.operands(inputs))
    operands = arranged.operands
    folded = _Folded.of(attention, operands)
    outputs = _run_kernel(arranged, folded)
    fused = tf.cast(arranged.result(outputs["output"]), operands.value.dtype)
    # A mask of queries is applied here, since in the kernel it would take a bit for each pair.
    of_queries = [x for x in folded.tensors if is_by_query(x)]
    query_mask = arranged.by_row(all_of(of_queries)) if of_queries else None
    if query_mask is not None and attention.gives_zeros_without_keys:
        fused, query_mask = tf.where(query_mask, fused, tf.zeros([], fused.dtype)), None
    if _is_always_exact(folded, attention, operands):
        return fused
    statistics = arranged.by_row(tf.stop_gradient(outputs["logsumexp"]), keeps_order=False)
    is_exact = _is_exact(folded, attention, statistics)
    if query_mask is not None:
        is_exact &= tf.reduce_all(query_mask)
    return tf.cond(is_exact, lambda: fused, lambda: emit_plain(attention, read, *inputs))


def _is_always_exact(folded: _Folded, attention: Attention, operands: Operands) -> bool:
    """Whether the kernel is proved to give what the model's own steps would, on any input."""
    if folded.biases or any(map(tf.is_tensor, folded.hidden_scores)):
        return False
    # Under a plain causal mask, every query sees the first key.
    is_causal = set(folded.patterns) <= {masks.Causal()} and operands.offset is None
    if not attention.gives_zeros_without_keys and (folded.tensors or not is_causal):
        return False
    return all(-folded.largest_score(attention) > score + MARGIN for score in folded.hidden_scores)


def _is_exact(folded: _Folded, attention: Attention, statistics: tf.Tensor) -> tf.Tensor:
    """Whether, in this call, each query's best score is far above those of the hidden keys.

    `statistics` has two numbers for each query: its best score, and a logarithm that is -1 if the
    query sees no key.
    """
    floors = [score + MARGIN for score in folded.hidden_scores]
    if folded.biases:
        floors.append(-LARGE)
    if any(map(tf.is_tensor, floors)):
        floors = [tf.reduce_max([tf.cast(floor, tf.float32) for floor in floors])]
    if attention.gives_zeros_without_keys:
        # The kernel also gives zeros for a query that sees no key, so such a query is no fault.
        is_exact = tf.reduce_min(statistics) > max(floors)
    else:
        best, logarithm = tf.unstack(tf.reduce_min(statistics, [0, 1, 2]), 2)
        is_exact = (best > max(floors)) & (logarithm > -0.5)
    if len(folded.biases) > 1:  # The best score would not show two large biases that cancel.
        for bias in folded.biases:
            is_exact &= tf.reduce_max(bias) < LARGE
    return is_exact


def emit_plain(attention: Attention, read: ReadConstant, *inputs: tf.Tensor) -> tf.Tensor:
    """Writes the model's own steps, one by one, in stock ops."""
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
            scores = _unmerged(scores)
            scores = scores + terms[0] if step.number > 0 else scores - terms[0]
        elif step.hides:
            kept = [*terms, *kept_at(step.positions, *lengths, operands.offset)]
            scores = _masked(scores, step, kept)
        elif step.kind == "cast":
            scores = tf.cast(scores, step.dtype)
        elif step.kind == "softmax":
            scores = tf.nn.softmax(scores)
    return arranged.result(tf.transpose(tf.matmul(scores, value), [0, 2, 1, 3]))


def _masked(scores: tf.Tensor, step: Step, kept: list[tf.Tensor]) -> tf.Tensor:
    if not kept:
        return scores
    low, zero = (tf.constant(x, scores.dtype) for x in (step.number, 0))
    if step.kind == "mask":
        return tf.where(all_of(kept), scores, low)
    return _unmerged(scores) + tf.where(all_of(kept), zero, low)


def _unmerged(scores: tf.Tensor) -> tf.Tensor:
    """Keeps Grappler from merging this sum with the next, which would add two biases first."""
    return tf.ensure_shape(scores, [None] * 4) if scores.op.type in ("AddV2", "Sub") else scores
