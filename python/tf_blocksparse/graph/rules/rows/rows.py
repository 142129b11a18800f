"""The rows of a need as tensors, and the moves between whole values and those rows.

A value with only some rows keeps its axes: that of the examples has size 1, and that of the
positions holds the rows. So the nodes that work on it keep their attributes.
"""

from __future__ import annotations

import functools
from typing import Any

import tensorflow as tf

from tf_blocksparse.graph.ir import build, sizes
from tf_blocksparse.graph.ir.graph import Graph, Value
from tf_blocksparse.graph.ir.masking import row_numbers
from tf_blocksparse.graph.ir.sizes import Shape, Size
from tf_blocksparse.graph.ir.tokens import Tokens
from tf_blocksparse.graph.rules.rows.needs import Need


class Rows:
    """Builds the nodes for one need. Each is made when it is first asked for, and only once."""

    def __init__(self, graph: Graph, need: Need, may_be_empty: bool) -> None:
        self._graph, self.need, self._may_be_empty = graph, need, may_be_empty
        self._sizes = need.batch, need.length
        self._taken: dict[tuple[Value, tuple[int, int]], Value] = {}

    @functools.cached_property
    def marks(self) -> Value:
        """Booleans of `[batch, length]` that mark the needed tokens."""
        need = self.need

        def computed(function: Any, *inputs: Value) -> Value:
            return build.indexing(self._graph, function, inputs, tf.bool, self._sizes)

        rows = computed(_union, build.of_sizes(self._sizes), *need.positions, *need.marks)
        # Causal maskings come last, since the keys that they add depend on the rows so far. In this
        # order no step adds a row for which an earlier one would add more.
        for masking in sorted(need.maskings, key=lambda masking: masking.is_causal):
            with_seen = functools.partial(masking.functions().with_seen, masking.is_causal)
            rows = computed(with_seen, rows, *masking.flat_terms())
        for masking in need.maskings:
            if masking.flat_terms() and not masking.zeroes_blind_queries:
                rows = computed(masking.functions().with_blind, rows, *masking.flat_terms())
        return rows if self._may_be_empty else computed(_at_least_one, rows)

    @functools.cached_property
    def index(self) -> Value:
        """`[rows, 2]`: each row's example and position, in order."""
        if position := self.need.position:
            inputs = [position, build.of_sizes(self._sizes[:1], rank=0)]
            return build.indexing(self._graph, _one_each, inputs, tf.int32, [self.need.batch, 2])
        return build.indexing(self._graph, _where, [self.marks], tf.int32, [None, 2])

    @property
    def count(self) -> Size:
        return self.index.axes[0]

    @functools.cached_property
    def _columns(self) -> list[Value]:
        node = build.stock_node(self._graph, "Unpack", [self.index], num=2, axis=1)
        return [node.add_output(tf.int32, [self.count]) for _ in range(2)]

    @property
    def examples(self) -> Value:
        return self._columns[0]

    @property
    def positions(self) -> Value:
        return self._columns[1]

    @functools.cached_property
    def _numbers(self) -> Value:
        return build.indexing(self._graph, row_numbers, [self.marks], tf.int32, self._sizes)

    def shape_of(self, shape: Shape, tokens: Tokens) -> Shape:
        """The shape of a value once it has only these rows."""
        count = sizes.product([self.count, tokens.experts or 1])
        own: dict[int, Size] = {tokens.batch_axis: 1} | {tokens.length_axis: count}
        return tuple(own.get(axis, size) for axis, size in enumerate(shape))

    def of_whole(self, x: Value, tokens: Tokens) -> Value:
        """Gathers these rows from a value that has all rows."""
        if (x, tokens.axes) not in self._taken:
            self._taken[x, tokens.axes] = self._of_whole(x, tokens)
        return self._taken[x, tokens.axes]

    def _of_whole(self, x: Value, tokens: Tokens) -> Value:
        assert not tokens.experts, "the experts' rows are all made by one Route"
        graph = self._graph
        if (lacking := -min(tokens.axes)) > 0:
            x = build.reshape(graph, x, (*[1] * lacking, *x.axes))
            return self._of_whole(x, tokens.moved(x, lambda axis: axis + lacking))
        shape = self.shape_of(x.axes, tokens)
        if tokens.is_merged:
            axis = tokens.batch_axis
            x = build.reshape(
                graph, x, (*x.axes[:axis], tokens.batch, tokens.length, *x.axes[axis + 1 :])
            )
            return build.reshape(graph, self._of_whole(x, Tokens.of(x, axis, axis + 1)), shape)
        order = [*tokens.axes, *(axis for axis in range(x.rank) if axis not in tokens.axes)]
        x = build.transpose(graph, x, order)
        row = x.axes[2:]
        if 1 in x.axes[:2]:  # The examples share it, or the positions do.
            axis = 1 if x.axes[0] == 1 else 0  # the one along which it varies
            x = build.reshape(graph, x, (x.axes[axis], *row))
            x = build.broadcast_to(graph, x, (self._sizes[axis], *row))
            taken = build.gather(graph, x, self._columns[axis], 0)
        else:
            x = build.broadcast_to(graph, x, (*self._sizes, *row))
            taken = build.stock(graph, "GatherNd", [x, self.index], (self.count, *row))
        taken = build.reshape(graph, taken, (1, self.count, *row))
        return build.transpose(graph, taken, [order.index(axis) for axis in range(len(order))])

    def of_superset(self, x: Value, tokens: Tokens, superset: Rows) -> Value:
        """Gathers these rows from a value that has the rows of `superset`."""
        if superset is self:
            return x
        if (x, tokens.axes) not in self._taken:
            places = build.stock(
                self._graph, "GatherNd", [superset._numbers, self.index], [self.count]
            )
            self._taken[x, tokens.axes] = build.gather(self._graph, x, places, tokens.length_axis)
        return self._taken[x, tokens.axes]

    def as_whole(self, x: Value, tokens: Tokens) -> Value:
        """Scatters these rows among zeros for the other tokens, whose axes must come first."""
        graph, row = self._graph, x.axes[tokens.length_axis + 1 :]
        shape = (*self._sizes, *row)
        inputs = [self.index, build.reshape(graph, x, (self.count, *row)), build.of_sizes(shape)]
        whole = build.stock_node(graph, "ScatterNd", inputs).add_output(x.dtype, shape)
        if tokens.is_merged:
            return build.reshape(graph, whole, (sizes.product(self._sizes), *row))
        return whole


def _union(shape: tf.Tensor, *parts: tf.Tensor) -> tf.Tensor:
    """Marks the tokens that any part names. A part is either marks or positions."""
    marks = [
        x if x.dtype.is_bool else tf.equal(tf.expand_dims(x, 1), tf.range(shape[1])) for x in parts
    ]
    return tf.broadcast_to(functools.reduce(tf.logical_or, marks), shape)


def _at_least_one(marks: tf.Tensor) -> tf.Tensor:
    """Marks the first token if no other is marked."""
    is_first = tf.reshape(tf.equal(tf.range(tf.size(marks)), 0), tf.shape(marks))
    return marks | (is_first & ~tf.reduce_any(marks))


def _where(marks: tf.Tensor) -> tf.Tensor:
    return tf.cast(tf.where(marks), tf.int32)


def _one_each(positions: tf.Tensor, batch: tf.Tensor) -> tf.Tensor:
    return tf.stack([tf.range(batch), tf.broadcast_to(positions, [batch])], 1)
