"""The weights that `prune` may change, and the views through which a graph reads them."""

from __future__ import annotations

import collections
import dataclasses
import functools
import math
from collections.abc import Hashable, Iterable
from typing import Any

import numpy as np
import tensorflow as tf

from tf_blocksparse.graph.ir import stock_ops
from tf_blocksparse.graph.ir.constants import Constant, Rearrangement
from tf_blocksparse.graph.ir.graph import Graph, Node
from tf_blocksparse.pruning._least_squares import Array


@dataclasses.dataclass(eq=False)
class Weight:
    """A variable or a constant. Changes stay here until the pruned model is made."""

    name: str
    original: Constant
    owner: Any = None  # its Keras layer, which `layer_filter` gets in its place
    changed: Array | None = None

    @property
    def shape(self) -> tuple[int, ...]:
        return self.original.shape

    def read(self) -> Array:
        values = self.original.array() if self.changed is None else self.changed
        return np.asarray(values, np.float32)

    def write(self, values: Array) -> None:
        self.changed = values.reshape(self.shape).astype(self.original.dtype.as_numpy_dtype)


@dataclasses.dataclass
class StoredWeight:
    """A weight in the shape in which the graph uses it, after any reshapes and transposes.

    `write` puts each element back where the model stores it.
    """

    weight: Weight
    views: list[Rearrangement]

    def _viewed(self, array: Array) -> Array:
        return functools.reduce(lambda array, view: view(array), self.views, array)

    def read(self) -> Array:
        return np.array(self._viewed(self.weight.read()), order="C")

    def write(self, values: Array) -> None:
        size = math.prod(self.weight.shape)
        places = np.arange(size, dtype=np.min_scalar_type(size)).reshape(self.weight.shape)
        flat = np.empty(size, np.float32)
        flat[self._viewed(places).ravel()] = values.ravel()
        self.weight.write(flat)


class Weights:
    """A model's weights, by `Constant.variable`, and the nodes that read each."""

    def __init__(self, weights: dict[Hashable, Weight], graph: Graph) -> None:
        self.by_source = weights
        self.readers: dict[Hashable, set[Node]] = collections.defaultdict(set)
        for node in graph.walk():
            for part in (part for constant in node.constants() for part in constant.parts()):
                self.readers[part.variable].add(node)

    def stored(self, constant: Constant, readers: Iterable[Node]) -> StoredWeight | str:
        """The weight that the constant is a view of, or else the reason why it cannot be changed.

        It can be changed only if no node but these `readers` reads it.
        """
        views: list[Rearrangement] = []
        while constant.view:
            views.insert(0, constant.view)
            constant = constant.operands[0]
        if constant.variable not in self.by_source or not constant.dtype.is_floating:
            return "its kernel is computed, as a quantised, sparse, masked or LoRA layer's is"
        if self.readers[constant.variable] - set(readers):
            return "its kernel has another use, as a tied embedding has"
        return StoredWeight(self.by_source[constant.variable], views)

    def by_feature(
        self, constant: Constant, count: int, readers: list[Node]
    ) -> list[StoredWeight] | None:
        """The weights to reorder so that this vector of `count` features is reordered.

        That works if the vector is computed from them element by element. Otherwise the result is
        None.
        """
        found = []
        for part in constant.parts():
            if part.size == 1:
                continue
            if not part.size == max(part.shape) == count:
                return None
            if not part.operands:
                if not isinstance(stored := self.stored(part, readers), str):
                    found.append(stored)
                elif np.ptp(tf.cast(part.tensor(), tf.float32)):  # Equal values suit any order.
                    return None
            elif not part.view and part.op not in stock_ops.ELEMENTWISE:
                return None
        return found

    def term_of(self, constant: Constant, reader: Node) -> StoredWeight | None:
        """A weight that is added to make the constant, as a batch norm's offset is."""
        if not isinstance(stored := self.stored(constant, [reader]), str):
            return stored
        if constant.view or constant.op == "Sub":
            terms = constant.operands[:1]
        else:
            terms = constant.operands if constant.op in stock_ops.ADDITIONS else []
        found = (self.term_of(term, reader) for term in terms if term.size == constant.size)
        return next(filter(None, found), None)
