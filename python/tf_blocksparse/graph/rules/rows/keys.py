"""Which keys an attention gives any weight, as far as its masks and biases tell.

A pair is one query with one key. These words describe pairs and queries here:

- A pair is shut if a mask hides it, or if its bias is very low.
- A pair is open if no mask hides it, and its bias is small. Some pairs are neither.
- A query is blind if none of its pairs is open.

A query that is not blind gives no weight to the keys that are shut for it. In most models a blind
query weighs all its keys, padding too.
"""

from __future__ import annotations

import dataclasses
import functools
import math
import operator
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from tf_blocksparse.graph.ir.graph import Node, Value
from tf_blocksparse.graph.ir.masking import LARGE, MARGIN, all_of, kept_at
from tf_blocksparse.graph.ir.operations import EVERYWHERE, Attention, Step
from tf_blocksparse.graph.rules.masks.terms import HIDING
from tf_blocksparse.graph.rules.rule import NoMatch

# A fill is the large constant with which a bias hides keys. None is taken to be larger than this,
# since a larger constant may be there for another reason.
_DEEPEST = 1e9
_MOST_STEPS = 12  # back from a bias, in search of its fill


class Masking(NamedTuple):
    """The steps that hide keys or bias them. Layers that share them have equal maskings."""

    steps: tuple[Step, ...]
    terms: tuple[tuple[Value, ...], ...]
    depth: float  # a bias that is at least this far below zero shuts its pair
    # Whether blind queries can be ignored, because the model gives them zeros and so they weigh no
    # key.
    zeroes_blind_queries: bool

    @classmethod
    def of(cls, node: Node) -> Masking:
        """An attention's masking. Raises `NoMatch` unless shut keys provably get no weight."""
        attention = node.operation
        assert isinstance(attention, Attention)
        pairs = zip(attention.score_steps, attention.operands(node.inputs).terms, strict=False)
        steps: list[Step] = []
        terms, largest = [], attention.largest_product
        for step, own in pairs:
            if step.hides or step.terms:
                steps.append(step)
                terms.append(own)
            elif step.kind == "scale":
                largest *= abs(step.number)
                steps = [dataclasses.replace(x, number=x.number * step.number) for x in steps]
            elif step.kind == "tanh":
                largest = 1.0
        biases = [(x, own[0]) for x, own in zip(steps, terms, strict=True) if x.kind == "bias"]
        depth = _shutting_depth(biases)
        # Each way to shut a pair must lower its score by more than two scores can differ.
        drops = [-step.number for step in steps if step.hides]
        if depth < math.inf:
            drops.append(depth)
        if not all(2 * (largest + LARGE) + MARGIN < drop for drop in drops):
            raise NoMatch("its weights do not prove that attention's mask outweighs every score")
        zeroes_blind_queries = attention.gives_zeros_without_keys and not biases
        return cls(tuple(steps), tuple(terms), depth, zeroes_blind_queries)

    @property
    def is_causal(self) -> bool:
        return any(step.positions.right == 0 for step in self.steps)

    @property
    def has_positions(self) -> bool:
        return any(step.positions != EVERYWHERE for step in self.steps)

    @property
    def hides_keys(self) -> bool:
        """Whether a tensor may hide a key from all queries."""
        return any(
            term.axes[3] != 1 and (step.hides or self.depth < math.inf)
            for step, own in zip(self.steps, self.terms, strict=True)
            for term in own
        )

    def flat_terms(self) -> list[Value]:
        return [term for of_step in self.terms for term in of_step]

    def functions(self) -> MaskFunctions:
        return MaskFunctions(self.steps, self.depth)


def _shutting_depth(biases: list[tuple[Step, Value]]) -> float:
    """How far below zero a bias must be to shut its pair.

    A bias counts as a mask only if a large constant goes into it. Otherwise this is infinite.
    """
    fills = [abs(step.number) * _largest_constant(term) for step, term in biases]
    fill = min(max(fills, default=0), _DEEPEST)
    return 0.9 * fill if -fill <= HIDING else math.inf


def _largest_constant(value: Value, steps: int = _MOST_STEPS) -> float:
    """The largest absolute value in the float constants that `value` is computed from."""
    if not value.dtype.is_floating:
        return 0.0
    if value.constant:
        return float(np.nanmax(abs(value.constant.array().astype(np.float64)), initial=0))
    if not steps or not value.node or value.op in ("Attention", "Linear", "Norm"):
        return 0.0
    before = value.inputs + [x for body in value.node.bodies for x in body.results.inputs]
    return max((_largest_constant(x, steps - 1) for x in before), default=0.0)


@dataclasses.dataclass(frozen=True)
class MaskFunctions:
    """Works out the needed tokens from a masking's tensors, when the graph runs.

    It holds no `Value`, so that equal maskings have equal functions. `rows` are booleans of
    `[batch, length]`, and `terms` are the tensors of `Masking.flat_terms`.
    """

    steps: tuple[Step, ...]
    depth: float

    def _split(self, terms: tuple[tf.Tensor, ...]) -> tuple[list[tf.Tensor], Any]:
        """The masks, and the sum of the biases or None."""
        masks, biases, remaining = [], [], iter(terms)
        for step in self.steps:
            own = [next(remaining) for _ in range(step.terms)]
            if step.hides:
                masks += own
            else:
                biases.append(tf.cast(own[0], tf.float32) * step.number)
        return masks, functools.reduce(operator.add, biases) if biases else None

    def seen(self, *terms: tf.Tensor) -> tf.Tensor:
        """Marks the keys that are not shut for every query. It broadcasts to `[batch, length]`."""
        masks, bias = self._split(terms)
        if bias is not None and self.depth < math.inf:
            masks.append(~(bias <= -self.depth))
        by_key = [_any(mask, [1, 2]) for mask in masks if mask.shape[3] != 1]
        return all_of(by_key) if by_key else tf.constant([[True]])

    def with_seen(self, is_causal: bool, rows: tf.Tensor, *terms: tf.Tensor) -> tf.Tensor:
        """Adds to `rows` the keys that those queries may see."""
        seen = self.seen(*terms)
        if is_causal:
            positions = tf.range(tf.shape(rows)[1])
            seen &= positions <= tf.reduce_max(tf.where(rows, positions, -1), 1, keepdims=True)
        return rows | seen

    def blind(self, *terms: tf.Tensor) -> tf.Tensor:
        """Marks the queries that may be blind. It broadcasts to `[batch, length]`.

        If the steps have positions, the queries must be at the same positions as the keys.
        """
        masks, bias = self._split(terms)
        if bias is not None:
            masks.append(bias >= -LARGE)
            if any(step.hides for step in self.steps):  # It could lift a hidden key's score.
                masks.append(tf.reduce_max(bias, 3, keepdims=True) <= LARGE)
        sighted = [mask for mask in masks if mask.shape[3] == 1]
        if others := [mask for mask in masks if mask.shape[3] != 1]:
            sighted.append(self._has_open_key(all_of(others)))
        return _any(~all_of(sighted), [1, 3]) if sighted else tf.constant([[False]])

    def _has_open_key(self, is_open: tf.Tensor) -> tf.Tensor:
        """For each query, whether a key is open among those that the steps' positions keep."""
        positions = [step.positions for step in self.steps if step.positions != EVERYWHERE]
        if positions and is_open.shape[2] == 1:
            # This avoids a tensor for all pairs. Every query keeps the key at its own position, and
            # with no left limit and no chunks it keeps all earlier ones too.
            if all(each.left is None and each.chunk is None for each in positions):
                is_open = tf.cumsum(tf.cast(is_open, tf.int32), 3) > 0
            return tf.transpose(is_open, [0, 1, 3, 2])
        length = tf.reduce_max(tf.shape(is_open)[2:]) if positions else None
        kept = [mask for each in positions for mask in kept_at(each, length, length)]
        return tf.reduce_any(all_of([is_open, *kept]), 3, keepdims=True)

    def with_blind(self, rows: tf.Tensor, *terms: tf.Tensor) -> tf.Tensor:
        """Adds all tokens of each example in which one of the `rows` may be a blind query."""
        return rows | tf.reduce_any(rows & self.blind(*terms), 1, keepdims=True)

    def weighed(self, zeroes_blind_queries: bool, *terms: tf.Tensor) -> tf.Tensor:
        """Marks the keys that any query weighs, where the queries are other tokens."""
        seen = self.seen(*terms)
        return (
            seen
            if zeroes_blind_queries
            else seen | tf.reduce_any(self.blind(*terms), 1, keepdims=True)
        )


def _any(x: tf.Tensor, axes: list[int]) -> tf.Tensor:
    return tf.squeeze(x, axes) if all(x.shape[a] == 1 for a in axes) else tf.reduce_any(x, axes)
