"""Reads what attention's scores go through, from its first product to its second.

`path_to` walks back from the softmax to the first product. `Scores` then walks forwards, turns each
op into a `Step`, and raises `NoMatch` at one that the kernel could not express.
"""

from __future__ import annotations

import dataclasses
import itertools
import math
from typing import NamedTuple

import numpy as np

from tf_blocksparse.graph.ir import build, sizes, stock_ops
from tf_blocksparse.graph.ir.graph import FLOATS, Node, Value
from tf_blocksparse.graph.ir.operations import Step
from tf_blocksparse.graph.ir.stock_ops import Contraction
from tf_blocksparse.graph.rules import algebra
from tf_blocksparse.graph.rules.labels import Axes, Labels
from tf_blocksparse.graph.rules.masks.terms import HIDING, is_ones_and_zeros
from tf_blocksparse.graph.rules.rule import NoMatch

SELECTS = ("Select", "SelectV2")
_MOST_STEPS = 16


class Term(NamedTuple):
    """A mask or a bias, with the axes that it has where it meets the scores."""

    value: Value
    axes: Axes
    is_inverted: bool  # a mask that is true where a pair is hidden

    @classmethod
    def of(cls, value: Value, axes: Axes, is_inverted: bool = False) -> Term:
        if not 0 <= value.rank <= len(axes):
            raise NoMatch("a mask or a bias has an unknown rank")
        return cls(value, axes[len(axes) - value.rank :], is_inverted)


def path_to(value: Value, budget: int = _MOST_STEPS) -> list[Value] | None:
    """The values from a product of two tensors up to this one, through ops that scores may take."""
    node = value.node
    if node is None or not budget:
        return None
    if node.type in stock_ops.CONTRACTIONS:
        return None if any(x.constant for x in node.inputs) else [value]
    if node.type in SELECTS:
        before = node.inputs[1:]
    elif node.type in ("Add", "AddV2", "Mul"):
        before = node.inputs
    else:
        is_step = node.type in ("Cast", "Reshape", "Sub", "Tanh", "Transpose", *stock_ops.DIVISIONS)
        before = node.inputs[:1] if is_step else []
    paths = (path_to(x, budget - 1) for x in sorted(before, key=lambda x: -x.rank))
    path = next(filter(None, paths), None)
    return path and [*path, value]


class Scores:
    """The steps so far, and the axes that the scores or the weights now have."""

    def __init__(self, labels: Labels, axes: Axes) -> None:
        self.labels, self.axes = labels, axes
        self.steps: list[Step] = []
        self.terms: list[Term] = []

    def read_to_softmax(self, path: list[Value]) -> None:
        """Reads the steps along a path from `path_to`."""
        pairs = iter(itertools.pairwise(path))
        for before, value in pairs:
            node = _reader_of(before)
            if self._moves_or_casts(node):
                continue
            if not stock_ops.is_elementwise(node) or before.rank != value.rank:
                raise NoMatch("a mask or a bias adds an axis to its scores")
            if scaled := stock_ops.scaled(value):
                self._scale(scaled[1])
            elif node.op == "Tanh":
                if any(step.kind not in ("scale", "cast") for step in self.steps):
                    raise NoMatch("its cap comes after a bias or a mask")
                self.steps.append(Step("tanh"))
            elif node.op in SELECTS:
                self._select(node, before)
            elif node.op == "Mul":
                # Such a mask takes two ops, so the next one on the path is read too.
                _, total = next(pairs, (value, value))
                value = self._multiply_by_mask(node, before, total)
            elif node.op in stock_ops.DIVISIONS:
                raise NoMatch("its scale is not constant")
            else:
                sign = -1.0 if node.op == "Sub" else 1.0
                self._add(Step("bias", sign), Term.of(node.other_input(before), self.axes))
            self.labels.grow(self.axes, value.axes)
        _reader_of(path[-1])  # This raises unless the softmax is the only reader.
        self.steps.append(Step("softmax"))

    def read_to_product(self, weights: Value) -> tuple[Node, Value]:
        """Reads the steps after the softmax. Returns the second product and its weights."""
        while not Contraction.of(node := _reader_of(weights)):
            if not self._moves_or_casts(node):
                self._zero_hidden(node, weights)
            weights = node.outputs[0]
        return node, weights

    def _add(self, step: Step, term: Term) -> None:
        self.steps.append(dataclasses.replace(step, terms=1))
        self.terms.append(term)

    def _moves_or_casts(self, node: Node) -> bool:
        """Reads a transpose, a reshape or a cast, and returns whether the node is one."""
        if order := build.permutation(node):
            self.axes = [self.axes[axis] for axis in order]
        elif stock_ops.is_reshape(node):
            self.axes = self.labels.reshaped(self.axes, node.outputs[0].axes)
        elif node.op == "Cast" and node.outputs[0].dtype in FLOATS:
            self.steps.append(Step("cast", dtype=node.outputs[0].dtype))
        else:
            return False
        return True

    def _scale(self, factor: float) -> None:
        if factor < 0 and any(step.kind in ("tanh", "mask") for step in self.steps):
            raise NoMatch("its scores change sign after a cap or a mask")
        self.steps.append(Step("scale", factor))

    def _select(self, node: Node, scores: Value) -> None:
        mask, first, second = node.inputs
        fill = (second if first is scores else first).scalar()
        if fill is None or not fill <= HIDING:
            raise NoMatch("its mask does not hide keys")
        mask = _without_all_true(mask, scores)
        self._add(Step("mask", fill), Term.of(mask, self.axes, is_inverted=second is scores))

    def _multiply_by_mask(self, product: Node, scores: Value, total: Value) -> Value:
        """`scores * b + fill * (1 - b)` is a mask, where `b` is all ones and zeros."""
        ones, masked = product.other_input(scores), product.outputs[0]
        if not is_ones_and_zeros(ones) or total.op not in ("Add", "AddV2", "Sub"):
            raise NoMatch("its scale is not constant")
        fill = _multiple_of_complement(_reader_of(masked).other_input(masked), ones)
        fill = -fill if total.op == "Sub" else fill
        if not -math.inf < fill <= HIDING or total.rank != scores.rank:
            raise NoMatch("its mask does not hide keys")
        self._add(Step("mask", fill), Term.of(ones, self.axes))
        return total

    def _zero_hidden(self, node: Node, weights: Value) -> None:
        """Keras zeroes the weights that a mask hid, so that a query with no key gives zeros."""
        if node.op in SELECTS and stock_ops.is_elementwise(node):
            mask, first, second = node.inputs
            is_zeroing = (second if first is weights else first).scalar() == 0
            term = Term.of(_without_all_true(mask, weights), self.axes, second is weights)
        elif node.op == "Mul" and node.other_input(weights).op == "Cast":
            is_zeroing = all(math.isfinite(step.number) for step in self.steps)
            term = Term.of(node.other_input(weights).inputs[0], self.axes)
        else:
            raise NoMatch("its weights are used for more than a product")
        masks = zip([step for step in self.steps if step.terms], self.terms, strict=True)
        if not is_zeroing or not any(s.kind == "mask" and t == term for s, t in masks):
            raise NoMatch("its weights are changed after the softmax")
        self._add(Step("mask", 0.0), term)


def _reader_of(value: Value) -> Node:
    """The only reader of the scores or the weights, which must be one that rules may touch."""
    node = value.sole_reader
    if node is None or node.type == "Results" or node.graph is not value.graph:
        raise NoMatch("its scores or its weights have another reader")
    if not node.op or len(node.outputs) != 1:
        raise NoMatch(node.obstacle or "it has a control dependency")
    if node.outputs[0].rank < 0:
        raise NoMatch("a mask or a bias has an unknown rank")
    return node


def _without_all_true(mask: Value, scores: Value) -> Value:
    """Drops the mask of all pairs that Keras starts from, which is as large as the scores."""
    if mask.op != "LogicalAnd":
        return mask
    for ones, other in mask.inputs, mask.inputs[::-1]:
        source = ones.inputs[1] if ones.op == "Fill" else ones
        is_all_true = source.constant and source.constant.array().all() and ones.rank >= 0
        if is_all_true and sizes.broadcast_shapes([ones.axes, scores.axes]) == scores.shape:
            return other
    return mask


def _multiple_of_complement(term: Value, ones: Value) -> float:
    """Returns `c` if the term is `c * (1 - ones)`, and otherwise NaN."""
    if term.constant and ones.constant and term.shape == ones.shape:
        values, kept = term.constant.array().astype(np.float64), ones.constant.array() != 0
        fills = np.unique(values[~kept])
        if values[kept].any() or len(fills) > 1:
            return math.nan
        return float(fills[0]) if len(fills) else math.nan
    form = algebra.Region(ones).forms.get(term)
    factor = float(form.terms.get(algebra.ONE, 0)) if form else 0
    is_multiple = form and factor and form.matches((algebra.X * -1 + 1) * factor, 0)
    return factor if is_multiple else math.nan
