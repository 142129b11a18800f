"""Gives attention its masks in parts: what positions decide, and the smallest tensors.

Pattern: the masks and the biases of an `Attention`. A bias that is either zero or very low is a
mask too, and becomes a "penalty" step. Check: all steps agree on the position of the first query.
Build: each step gets `Positions`, and keeps as tensors only the conditions that need one, in their
smallest shapes. A step that cannot be split stays as it is.
"""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Hashable

import tensorflow as tf

from tf_blocksparse.graph._context import Context
from tf_blocksparse.graph.ir import build
from tf_blocksparse.graph.ir.graph import Graph, Node, Value
from tf_blocksparse.graph.ir.operations import EVERYWHERE, Attention, Positions, Step
from tf_blocksparse.graph.ir.views import View
from tf_blocksparse.graph.rules.masks import bands, terms
from tf_blocksparse.graph.rules.masks.affine import KEY, QUERY, Affine
from tf_blocksparse.graph.rules.masks.terms import HIDING, Factor, Test

_Part = tuple[Step, tuple[Value, ...]]  # a step with its terms


def split_masks(graph: Graph, context: Context) -> None:
    made: dict[Hashable, Value] = {}  # so that layers go on sharing their terms
    for node in [node for node in graph.walk() if node.op == "Attention"]:
        attention = node.operation
        assert isinstance(attention, Attention)
        operands, splitter = attention.operands(node.inputs), _Splitter(node, made)
        parts: list[_Part] = []
        for step, step_terms in zip(attention.steps, operands.terms, strict=True):
            parts += splitter.split(step, step_terms)
        steps, new_terms = zip(*parts, strict=True)
        operands = operands._replace(terms=new_terms, offset=splitter.built_offset())
        operation = dataclasses.replace(attention, steps=steps).taking(operands)
        (result,) = node.outputs
        result.replace(node.copy(operands.flat(), [result.shape], operation=operation).outputs[0])
        if context.target != "stock":
            for words in {_in_words(step.positions) for step in steps} - {""}:
                context.notes.gained(f"mask: {words}, so it is never built")


def _in_words(positions: Positions) -> str:
    is_window = positions.left is not None or positions.right not in (None, 0)
    kinds = {"causal": positions.right == 0, "a window": is_window, "in chunks": positions.chunk}
    return " and ".join(words for words, holds in kinds.items() if holds)


class _Splitter:
    """Splits the steps of one attention, which must all agree on the first query's position."""

    def __init__(self, node: Node, made: dict[Hashable, Value]) -> None:
        self._graph, self._made = node.graph, made
        self._lengths = {QUERY: node.inputs[0].axes[1], KEY: node.inputs[1].axes[1]}
        self._offset: Affine | None = None

    def built_offset(self) -> Value | None:
        """The position of the first query as a value, unless that is zero."""
        if self._offset is None or self._offset == Affine():
            return None
        if (key := (self._graph, self._offset)) not in self._made:
            self._made[key] = self._offset.build(self._graph)
        return self._made[key]

    def split(self, step: Step, own: tuple[Value, ...]) -> list[_Part]:
        """The steps that replace one step with its terms."""
        if step.kind == "mask":
            return [self._mask(step, View.of(own[0]), "nonzero") or (step, own)]
        return self._bias(step, own[0]) if step.kind == "bias" else [(step, own)]

    def _mask(self, step: Step, view: View, test: Test) -> _Part | None:
        """The step with its positions and its remaining tensors, or None to leave it as it is."""
        conditions = terms.conditions(view, test, self._lengths)
        factors = list(dict.fromkeys(each for each in conditions if isinstance(each, Factor)))
        found = bands.as_positions([each for each in conditions if not isinstance(each, Factor)])
        if found is None:
            return None
        positions, offset = found
        if positions != EVERYWHERE:
            if self._offset not in (None, offset):
                return None
            self._offset = offset
        elif step.kind == "penalty" or any(each.test == "checked" for each in factors):
            return None
        built = tuple(self._built(*factor) for factor in factors)
        return dataclasses.replace(step, terms=len(built), positions=positions), built

    def _bias(self, step: Step, term: Value) -> list[_Part]:
        """Turns each summand of a bias that is really a mask into a penalty."""
        view = View.of(term)
        if (number := terms.uniform(view)) is not None and abs(number) < 1:
            return []  # A softmax ignores it. transformers adds 1e-9.
        summands = terms.summands(view)
        penalties = [self._penalty(step, each) for each in summands]
        if not any(penalties):
            return [(step, (self._built(view),))]
        pairs = zip(summands, penalties, strict=True)
        return [penalty or (step, (self._built(each),)) for each, penalty in pairs]

    def _penalty(self, step: Step, view: View) -> _Part | None:
        found = terms.choice(view)
        if found is None or found.condition is None or 0 not in (found.chosen, found.other):
            return None
        fill = step.number * (found.chosen + found.other)  # One of the two is zero.
        test: Test = "zero" if found.chosen else "nonzero"
        return self._mask(Step("penalty", fill), found.condition, test) if fill <= HIDING else None

    def _built(self, view: View, test: Test | None = None) -> Value:
        """A term with four axes: the tensor itself, or booleans for where it passes the test."""
        key = self._graph, view.source(), test
        if key not in self._made:
            x = view.compact(self._graph, 4)
            if test and not (test == "nonzero" and x.dtype.is_bool):
                x = build.indexing(
                    self._graph, functools.partial(_kept, test), [x], tf.bool, x.shape
                )
            self._made[key] = x
        return self._made[key]


def _kept(test: Test, x: tf.Tensor) -> tf.Tensor:
    if test == "checked":
        # keras-hub takes the minimum of its masks, so a negative entry would undo the causal one.
        roots = tf.sqrt(tf.cast(x, tf.float32))
        return tf.debugging.check_numerics(roots, "a padding mask has a negative entry") > 0
    if test == "positive":
        return x > 0
    return tf.cast(x, tf.bool) if test == "nonzero" else ~tf.cast(x, tf.bool)
