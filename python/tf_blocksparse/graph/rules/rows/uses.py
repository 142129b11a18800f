"""Finds the ops that use only some rows of an input. Every need starts at one of these.

An op may mask tokens, as in `x * mask` or in a product with the mask. It may pick them, as in
`x[:, 0]` or in a gather. Or it may be a decoding loop, which reads only the start of its cache
(`generation.py`).
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Hashable
from typing import Any

import tensorflow as tf

from tf_blocksparse.graph.ir import build, sizes, stock_ops
from tf_blocksparse.graph.ir.graph import Graph, Node, Value
from tf_blocksparse.graph.ir.sizes import Shape, Size
from tf_blocksparse.graph.ir.stock_ops import Contraction, axes_of
from tf_blocksparse.graph.ir.tokens import Tokens
from tf_blocksparse.graph.ir.views import View
from tf_blocksparse.graph.rules.masks.affine import Affine
from tf_blocksparse.graph.rules.rows import generation
from tf_blocksparse.graph.rules.rows.needs import Demand, Need
from tf_blocksparse.graph.rules.rows.origins import Origin, Origins
from tf_blocksparse.graph.rules.rule import NoMatch
from tf_blocksparse.graph.rules.simplify import is_own_size

# The ways in which an op can mask rows. Each has the index of the masked input, that of the mask,
# and whether the mask keeps the rows at which it is not zero.
_MASKINGS = {
    "Mul": [(0, 1, True), (1, 0, True)],
    "MulNoNan": [(0, 1, True)],
    **dict.fromkeys(("Select", "SelectV2"), ((1, 0, True), (2, 0, False))),
}


class Uses:
    """The uses in one graph. Equal uses get the same tensors, so that their needs are equal too."""

    def __init__(self, graph: Graph) -> None:
        self.graph, self.origins = graph, Origins(graph)
        self._made: dict[Hashable, Value] = {}
        # The shapes of the nodes whose result is just one whole row of each example.
        self.picks: dict[Node, Shape] = {}

    def of(self, node: Node) -> dict[int, Demand]:
        """The node's demand on each input of which it uses only some rows, by the input's index."""
        if node.type == "While" and not node.obstacle:
            caches = generation.filled_lengths(node)
            return {i: self._first_rows(node.inputs[i], count) for i, count in caches.items()}
        if not node.inputs or any(x.rank < 0 for x in node.inputs + node.outputs):
            return {}
        if node.op in _MASKINGS and stock_ops.is_elementwise(node):
            return self._masked(node)
        if letters := Contraction.of(node):
            return self._pooled(node, letters)
        if node.op not in _PICKS or Origin.LAYERS not in self.origins[node.inputs[0]]:
            return {}
        demand = _PICKS[node.op](self, node)
        return {0: demand} if demand else {}

    def computed(
        self, function: Callable[..., Any], inputs: list[Value], dtype: tf.DType, shape: Any
    ) -> Value:
        """The value of `function(*inputs)`, which is made only once for equal arguments."""
        name = (
            (function.func, function.args) if isinstance(function, functools.partial) else function
        )
        key = name, *(x.constant.key if x.constant else x for x in inputs)
        if key not in self._made:
            self._made[key] = build.indexing(self.graph, function, inputs, dtype, shape)
        return self._made[key]

    def _first_rows(self, cache: Value, count: Affine) -> Demand:
        if count not in self._made:
            self._made[count] = count.build(self.graph)
        inputs = [self._made[count], build.of_sizes([cache.axes[1]], rank=0)]
        return _marked(cache, self.computed(_before, inputs, tf.bool, [1, cache.axes[1]]))

    # ---- Masks

    def _masked(self, node: Node) -> dict[int, Demand]:
        rank = node.outputs[0].rank
        found = {}
        for index, of_mask, keeps_nonzero in _MASKINGS[node.op]:
            x, view = node.inputs[index], View.of(node.inputs[of_mask], rank)
            is_by_token = x.rank == rank > 1 and view.varies_along() <= {0, 1}
            if is_by_token and self._is_mask_of(x, view, length_axis=1):
                found[index] = self._under(x, view, (0, 1), keeps_nonzero)
        return found

    def _pooled(self, node: Node, letters: Contraction) -> dict[int, Demand]:
        """The demand of a product with a mask, which sums only the rows that the mask keeps."""
        for index, (own, of_mask) in enumerate(letters.operand_orders()):
            x, view = node.inputs[index], View.of(node.inputs[1 - index])
            if x.rank > 2 and set(own[:2]) <= set(of_mask):
                axes = of_mask.index(own[0]), of_mask.index(own[1])
                if self._is_mask_of(x, view, axes[1]):
                    return {index: self._under(x, view, axes, keeps_nonzero=True)}
        return {}

    def _is_mask_of(self, x: Value, view: View, length_axis: int) -> bool:
        """Whether to treat this factor of `x` as a padding mask.

        Skipping the rows where a factor is zero is correct for any factor. But only one that comes
        from the model's inputs is likely to have zeros.
        """
        origin = self.origins[view.value]
        if Origin.LAYERS not in self.origins[x] or Origin.LAYERS in origin or not origin:
            return False
        if length_axis not in view.varies_along():
            return False
        source = x
        while stock_ops.is_reshape(source.node):
            source = source.inputs[0]
        if source.op == "Attention":  # Gemma zeroes its blind queries, which are too few to skip.
            return False
        if Origin.FLOATS in origin and x.rank > 2:  # Most matrices hold no tokens at all.
            raise NoMatch(
                "a float mask has a gradient there too; give the mask as integers or booleans"
            )
        return Origin.FLOATS not in origin

    def _under(self, x: Value, view: View, axes: tuple[int, int], keeps_nonzero: bool) -> Demand:
        """The demand for the rows that a mask keeps. The mask has its tokens on `axes`."""
        rank = max(view.value.rank, x.rank if axes == (0, 1) else 0)
        if (key := (view.source(), rank)) not in self._made:
            self._made[key] = view.compact(self.graph, rank)
        mask = self._made[key]
        function = functools.partial(_kept_tokens, axes, keeps_nonzero)
        return _marked(x, self.computed(function, [mask], tf.bool, [mask.axes[a] for a in axes]))

    # ---- Picks

    def _at(self, node: Node, position: Value, wraps: bool) -> Demand:
        """The demand for one position of the first input, or for one in each example.

        With `wraps`, a negative position counts from the end.
        """
        x = node.inputs[0]
        batch, length = x.axes[:2]
        inputs = [position, build.of_sizes([length], rank=0)] if wraps else [position]
        position = self.computed(_as_positions, inputs, tf.int32, [None])
        # A slice of one position along an unknown length has a size of its own.
        (result,) = node.outputs
        shape = tuple(1 if is_own_size(result, size) else size for size in result.axes)
        if sizes.product(shape) == sizes.product([batch, *x.axes[2:]]):
            self.picks[node] = shape
        return Demand(Tokens.of(x), Need(batch, length, positions=frozenset({position})))

    def _strided_slice(self, node: Node) -> Demand | None:
        whole = stock_ops.slice_index(node) or []
        index = [each for each in whole if each is not None]
        if len(index) < 3:
            return None
        position = along_length = index[1]
        if isinstance(along_length, slice):
            position = _only_position(along_length, node.inputs[0].axes[1])
            if position is None and _is_few(along_length):
                bounds = along_length.start, along_length.stop, along_length.step
                return self._at_several(node.inputs[0], functools.partial(_by_slice, bounds))
        elif along_length is stock_ops.Dynamic and whole[0] is not None and whole[1] is not None:
            # The position is the second of the slice's starts, unless an ellipsis comes first.
            has_early_ellipsis = node.attribute("ellipsis_mask") & 0b11
            position = None if has_early_ellipsis else self._second(node.inputs[1])
        if isinstance(position, int):
            position = build.constant(position)
        if not isinstance(position, Value):
            return None
        demand = self._at(node, position, wraps=True)
        if any(each != slice(None) for each in (index[0], *index[2:])):
            self.picks.pop(node, None)
        return demand

    def _slice(self, node: Node) -> Demand | None:
        x, begin, _ = node.inputs
        shape = node.outputs[0].axes
        if x.rank < 3 or shape[1] != 1 or any(is_own_size(node.outputs[0], n) for n in shape):
            return None
        return self._at(node, self._second(begin), wraps=False)

    def _second(self, vector: Value) -> Value:
        return build.gather(self.graph, vector, build.constant(1), 0)

    def _gather(self, node: Node) -> Demand | None:
        x, indices, axis = node.inputs
        axes, batch_dims = axes_of(axis, x.rank), node.attribute("batch_dims")
        source = x.inputs[0] if x.op == "Reshape" else x
        if axes == [0] and not batch_dims and source.rank == x.rank + 1 > 2:
            return self._gather_of_merged(x, source, indices)
        if axes != [1] or x.rank < 3 or batch_dims not in (0, 1):
            return None
        if sizes.product(indices.axes[batch_dims:]) == 1:
            return self._at(node, indices, wraps=False)
        return self._at_several(x, functools.partial(_by_example, bool(batch_dims)), indices)

    def _gather_of_merged(self, x: Value, source: Value, indices: Value) -> Demand | None:
        """A gather from tokens on one merged axis, as `tf.boolean_mask` and BERT's code have it."""
        if source.axes[2:] != x.axes[1:]:
            return None
        need = self._at_several(source, _by_token, indices).need
        return Demand(Tokens(0, 0, source.axes[0], source.axes[1]), need)

    def _gather_nd(self, node: Node) -> Demand | None:
        x, indices = node.inputs
        is_of_tokens = x.rank > 2 and indices.rank > 0 and indices.axes[-1] == 2
        return self._at_several(x, _by_pair, indices) if is_of_tokens else None

    def _take_along_axis(self, node: Node) -> Demand | None:
        """Keras's `take_along_axis`.

        It broadcasts, moves the positions to the last axis, merges the other axes, and gathers.
        """
        x, reader = node.inputs[0], node
        if node.op == "BroadcastTo":
            reader = node.outputs[0].sole_reader or node
        if x.rank != 3 or x.op == "BroadcastTo" or build.permutation(reader) != [0, 2, 1]:
            return None
        merge = reader.outputs[0].sole_reader
        gather = merge.outputs[0].sole_reader if merge and merge.op == "Reshape" else None
        if not (merge and gather) or gather.op != "GatherV2" or gather.attribute("batch_dims") != 1:
            return None
        merged, indices, axis = gather.inputs
        is_by_position = merged.rank == 2 and merged.axes[1] == x.axes[1] != 1
        if merged is not merge.outputs[0] or not is_by_position or axes_of(axis, 2) != [1]:
            return None
        return self._at_several(x, functools.partial(_by_example, True), indices)

    def _at_several(self, x: Value, function: Callable[..., Any], *indices: Value) -> Demand:
        """The demand for the tokens that `function(*indices, [batch, length])` marks."""
        inputs = [*indices, build.of_sizes(x.axes[:2])]
        return _marked(x, self.computed(function, inputs, tf.bool, x.axes[:2]))


_PICKS: dict[str, Callable[[Uses, Node], Demand | None]] = {
    "BroadcastTo": Uses._take_along_axis,
    "GatherNd": Uses._gather_nd,
    "GatherV2": Uses._gather,
    "Slice": Uses._slice,
    "StridedSlice": Uses._strided_slice,
    "Transpose": Uses._take_along_axis,
}


def _marked(x: Value, marks: Value) -> Demand:
    batch, length = sizes.broadcast_shapes([x.axes[:2], marks.axes])
    return Demand(Tokens.of(x), Need(batch, length, marks=frozenset({marks})))


def _only_position(index: slice, length: Size) -> int | None:
    """The position that the slice takes, if it takes exactly one."""
    if not stock_ops.is_static(index):
        return None
    if isinstance(length, int):
        return range(length)[index][0] if len(range(length)[index]) == 1 else None
    if index == slice(1):
        return 0
    return -1 if index == slice(-1, None) else None


def _is_few(index: slice) -> bool:
    """Whether the slice takes a limited number of positions, however long the sequence is."""
    if not stock_ops.is_static(index) or index.step is not None:
        return False
    return (index.start or 0) < 0 or (index.stop or 0) > 0


# ---- Functions of tensors. Marks are booleans that broadcast to `[batch, length]`.


def _as_positions(positions: tf.Tensor, length: Any = None) -> tf.Tensor:
    """The positions as an int32 vector. With a length, negative ones count from the end."""
    positions = tf.reshape(tf.cast(positions, tf.int32), [-1])
    return positions if length is None else tf.where(positions < 0, positions + length, positions)


def _before(count: tf.Tensor, length: tf.Tensor) -> tf.Tensor:
    """Marks the first `count` positions, or all if that is negative.

    A loop that starts before the first position has blind queries, which read everything.
    """
    return tf.expand_dims(tf.range(length) < tf.where(count < 0, length, count), 0)


def _kept_tokens(axes: tuple[int, int], keeps_nonzero: bool, mask: tf.Tensor) -> tf.Tensor:
    kept = tf.cast(mask, tf.bool) if keeps_nonzero else ~mask
    kept = tf.reduce_any(kept, [axis for axis in range(mask.shape.rank) if axis not in axes])
    return kept if axes[0] < axes[1] else tf.transpose(kept)


def _by_token(numbers: tf.Tensor, shape: tf.Tensor) -> tf.Tensor:
    """Marks the tokens with these numbers, which count through the whole batch."""
    numbers = tf.reshape(tf.cast(numbers, tf.int32), [-1, 1])
    counts = tf.scatter_nd(numbers, tf.ones_like(numbers[:, 0]), [shape[0] * shape[1]])
    return tf.reshape(counts > 0, shape)


def _by_example(has_own: bool, positions: tf.Tensor, shape: tf.Tensor) -> tf.Tensor:
    """Marks these positions, which each example has for itself or which all examples share."""
    positions = tf.reshape(tf.cast(positions, tf.int32), [shape[0] if has_own else 1, -1])
    return _by_token(tf.expand_dims(tf.range(shape[0]) * shape[1], 1) + positions, shape)


def _by_slice(bounds: tuple[Any, ...], shape: tf.Tensor) -> tf.Tensor:
    return _by_example(False, tf.range(shape[1])[slice(*bounds)], shape)


def _by_pair(pairs: tf.Tensor, shape: tf.Tensor) -> tf.Tensor:
    """Marks the tokens at these pairs of an example and a position."""
    pairs = tf.reshape(tf.cast(pairs, tf.int32), [-1, 2])
    return _by_token(pairs[:, 0] * shape[1] + pairs[:, 1], shape)
