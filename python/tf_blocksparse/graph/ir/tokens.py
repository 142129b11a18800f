"""Which ops work on each token by itself, and where their inputs have the tokens.

A token is one position of one example, and its row is all of a value's elements for that token. If
an op works on each token by itself, and only some rows of its result are needed, then only those
rows of its inputs are needed too. `rules/rows/` follows that backwards through a graph with
`tokens_in_inputs`.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

from tf_blocksparse.graph.ir import build, sizes, stock_ops
from tf_blocksparse.graph.ir.graph import Node, Value
from tf_blocksparse.graph.ir.operations import Linear, Route
from tf_blocksparse.graph.ir.sizes import Size
from tf_blocksparse.graph.ir.stock_ops import Contraction, axes_of


class Tokens(NamedTuple):
    """The axes of a value that run over the examples and over the positions.

    The two are the same axis where a reshape has merged them. A negative axis is one that the value
    lacks, and gets by broadcasting.
    """

    batch_axis: int
    length_axis: int
    batch: Size
    length: Size
    experts: int = 0  # after a `Route`, the number of rows of each token; otherwise 0

    @classmethod
    def of(cls, value: Value, batch_axis: int = 0, length_axis: int = 1) -> Tokens:
        batch, length = (value.axes[a] if a >= 0 else 1 for a in (batch_axis, length_axis))
        return cls(batch_axis, length_axis, batch, length)

    @property
    def axes(self) -> tuple[int, int]:
        return self.batch_axis, self.length_axis

    @property
    def is_merged(self) -> bool:
        return self.batch_axis == self.length_axis

    def moved(self, value: Value, move: Callable[[int], int]) -> Tokens:
        """The same tokens in another value. `move` maps each of the two axes to that value's."""
        batch_axis, length_axis = map(move, self.axes)
        if self.is_merged:
            return self._replace(batch_axis=batch_axis, length_axis=length_axis)
        return Tokens.of(value, batch_axis, length_axis)

    def in_value(self, value: Value) -> Tokens:
        """The same tokens in another value, which has them on the same axes."""
        return self.moved(value, lambda axis: axis)

    def is_like(self, other: Tokens) -> bool:
        """Given that both have as many tokens, whether they have the same batch size."""
        pairs = (self.batch, other.batch), (self.length, other.length)
        return (
            any(a == b for a, b in pairs)
            or all(sizes.covers(a, b) for a, b in pairs)
            or all(sizes.covers(b, a) for a, b in pairs)
        )

    def has_known_rows(self, value: Value) -> bool:
        """Whether all the value's other axes have fixed sizes."""
        return all(isinstance(n, int) for a, n in enumerate(value.axes) if a not in self.axes)


InputTokens = list[Tokens | None] | None


def tokens_in_inputs(node: Node, tokens: Tokens) -> InputTokens:
    """For each input of the node, where it has the tokens that the outputs have at `tokens`.

    An entry is None if all tokens share that input. The list is a proof that each row of the
    outputs depends on no other row of the inputs. Where that cannot be proved, the result is None.
    """
    if node.obstacle or node.is_stateful or any(x.rank < 0 for x in node.inputs + node.outputs):
        return None
    # An `Identity` that waits for a check has no `op`, so it is known by its `type`.
    if stock_ops.is_elementwise(node) or node.type == "Identity":
        return _broadcast(node, tokens, node.inputs)
    if stock_ops.is_reshape(node):
        return _in_one_input(node, 0, _across_reshape(node.outputs[0], node.inputs[0], tokens))
    rule = _RULES.get(node.op)
    return rule(node, tokens) if rule else None


def _in_one_input(node: Node, index: int, tokens: Tokens | None) -> InputTokens:
    """The input at `index` has the tokens, and all tokens share the others."""
    if tokens is None:
        return None
    return [tokens if each == index else None for each in range(len(node.inputs))]


def _broadcast(node: Node, tokens: Tokens, inputs: list[Value]) -> InputTokens:
    """The rule for an op that broadcasts these inputs to the shape of its result."""
    y = node.outputs[0]
    found: list[Tokens | None] = [None] * len(node.inputs)
    for index, x in enumerate(inputs):
        own = tokens.moved(x, lambda axis, x=x: axis - y.rank + x.rank)  # type: ignore[misc]
        if any(axis >= 0 and x.axes[axis] != 1 for axis in own.axes):
            found[index] = own
            if own.is_merged and x.axes[own.batch_axis] != y.axes[tokens.batch_axis]:
                return None
    return found


def _is_same_span(x: Value, own: range, y: Value, other: range) -> bool:
    """Whether the axes `own` of `x` count the same thing as the axes `other` of its reshape `y`.

    They do if the products of the sizes before them, within them and after them are equal. Both
    values have as many elements, so two equal products imply the third.
    """

    def products(value: Value, axes: range) -> list[Size]:
        parts = slice(axes.start), slice(axes.start, axes.stop), slice(axes.stop, None)
        return [sizes.product(value.axes[part]) for part in parts]

    return sum(a == b for a, b in zip(products(x, own), products(y, other), strict=True)) >= 2


def _across_reshape(y: Value, x: Value, tokens: Tokens) -> Tokens | None:
    """Where `x` has the tokens of its reshape `y`."""

    def starts(first: int, last: int, count: int) -> list[int]:
        """Each axis of `x` at which `count` axes start that match `y`'s `first` to `last`."""
        spans = (range(axis, axis + count) for axis in range(x.rank - count + 1))
        return [span.start for span in spans if _is_same_span(x, span, y, range(first, last + 1))]

    batch_axis, length_axis = tokens.axes
    # Each of the two axes may be an axis of `x` too.
    if not tokens.is_merged:
        for first in starts(batch_axis, batch_axis, 1):
            for second in starts(length_axis, length_axis, 1):
                if first != second and (first < second) == (batch_axis < length_axis):
                    return Tokens.of(x, first, second)
    if length_axis - batch_axis not in (0, 1):
        return None
    # Together they may be two neighbouring axes of `x`.
    if not tokens.experts:
        for axis in starts(batch_axis, length_axis, 2):
            if (pair := Tokens.of(x, axis, axis + 1)).is_like(tokens):
                return pair
    # Or `x` may have them merged into one.
    merged = starts(batch_axis, length_axis, 1)
    return tokens._replace(batch_axis=merged[0], length_axis=merged[0]) if merged else None


def _along(node: Node, tokens: Tokens, axes: list[int] | None, inputs: list[Value]) -> InputTokens:
    """The rule for an op that works along these axes of these inputs, and keeps their rank."""
    if axes is None or set(axes) & set(tokens.axes):
        return None
    return [tokens.in_value(x) if x in inputs else None for x in node.inputs]


def _along_last(node: Node, tokens: Tokens) -> InputTokens:
    if isinstance(node.operation, Linear) and node.operation.kind != "product":
        return _in_one_input(node, 0, tokens) if tokens.experts else None
    floats = [x for x in node.inputs if x.rank > 0]
    return _along(node, tokens, [node.outputs[0].rank - 1], floats)


def _split(node: Node, tokens: Tokens) -> InputTokens:
    axis, x = node.inputs if node.op == "Split" else (node.inputs[2], node.inputs[0])
    return _along(node, tokens, axes_of(axis, x.rank), [x])


def _concat(node: Node, tokens: Tokens) -> InputTokens:
    *parts, axis = node.inputs
    return _along(node, tokens, axes_of(axis, parts[0].rank), parts)


def _tile_or_pad(node: Node, tokens: Tokens) -> InputTokens:
    x, numbers = node.inputs[0], node.inputs[1].integers()
    if numbers is None:
        return None
    if node.op == "Tile":
        changed_axes = [axis for axis, multiple in enumerate(numbers) if multiple != 1]
    else:  # Each axis has two pads.
        changed_axes = [index // 2 for index, pad in enumerate(numbers) if pad != 0]
    return _along(node, tokens, changed_axes, [x])


def _from_axes(
    node: Node, tokens: Tokens, sources: list[int | None], count: int = 1
) -> InputTokens:
    """The rule for an op that adds, drops or moves axes of its first `count` inputs.

    `sources` has, for each axis of the result, the inputs' axis that it is, or None for a new one.
    """
    if any(sources[axis] is None for axis in tokens.axes):
        return None
    found = [tokens.moved(x, lambda axis: sources[axis] or 0) for x in node.inputs[:count]]
    return [*found, *[None] * (len(node.inputs) - count)]


def _transpose(node: Node, tokens: Tokens) -> InputTokens:
    order = build.permutation(node)
    return _from_axes(node, tokens, [*order]) if order else None


def _reduce(node: Node, tokens: Tokens) -> InputTokens:
    x = node.inputs[0]
    if (axes := axes_of(node.inputs[1], x.rank)) is None:
        return None
    if node.outputs[0].rank == x.rank:
        return _along(node, tokens, axes, [x])
    return _from_axes(node, tokens, [axis for axis in range(x.rank) if axis not in axes])


def _pack(node: Node, tokens: Tokens) -> InputTokens:
    sources: list[int | None] = [*range(node.inputs[0].rank)]
    sources.insert(node.attribute("axis") % (len(sources) + 1), None)
    return _from_axes(node, tokens, sources, len(node.inputs))


def _unpack(node: Node, tokens: Tokens) -> InputTokens:
    rank = node.inputs[0].rank
    return _from_axes(node, tokens, [a for a in range(rank) if a != node.attribute("axis") % rank])


def _strided_slice(node: Node, tokens: Tokens) -> InputTokens:
    index = stock_ops.slice_index(node)
    if index is None or not all(map(stock_ops.is_static, index)):
        return None
    sources: list[int | None] = []
    axes = iter(range(node.inputs[0].rank))
    for each in index:
        axis = None if each is None else next(axes)
        if not isinstance(each, int):
            sources.append(axis if each == slice(None) else None)
    return _from_axes(node, tokens, sources)


def _lookup(node: Node, tokens: Tokens) -> InputTokens:
    """The rule for an op that turns each index in its first input into a vector."""
    if node.op == "OneHot" and node.attribute("axis") != -1:
        return None
    return _from_axes(node, tokens, [*range(node.inputs[0].rank), None])


def _gather(node: Node, tokens: Tokens) -> InputTokens:
    x, indices, axis = node.inputs
    axes = axes_of(axis, x.rank)
    if not axes or node.attribute("batch_dims"):
        return None
    route = indices.node.operation if indices.node else None
    if isinstance(route, Route) and not x.constant:  # to the experts' rows, or back
        if tokens.axes != (0, 0):
            return None
        return [tokens._replace(experts=0 if tokens.experts else route.top), tokens, None]
    if max(tokens.axes) < axes[0]:
        return _in_one_input(node, 0, tokens.in_value(x))
    is_lookup = axes == [0] and max(tokens.axes) < indices.rank
    return _in_one_input(node, 1, tokens.in_value(indices)) if is_lookup else None


def _contract(node: Node, tokens: Tokens) -> InputTokens:
    """The rule for a product that stays a stock op, as one with a written variable does."""
    if not (letters := Contraction.of(node)):
        return None
    own = {letters.result[axis] for axis in tokens.axes}
    for index, (mine, theirs) in enumerate(letters.operand_orders()):
        if own <= set(mine) and not own & set(theirs):
            places = [mine.find(letter) for letter in letters.result]
            return _in_one_input(node, index, tokens.moved(node.inputs[index], places.__getitem__))
    return None


_RULES: dict[str, Callable[[Node, Tokens], InputTokens]] = {
    **dict.fromkeys(("Linear", "LogSoftmax", "Norm", "Softmax", "TopKV2"), _along_last),
    **dict.fromkeys((*stock_ops.REDUCTIONS, "ArgMax", "ArgMin"), _reduce),
    **dict.fromkeys(stock_ops.CONTRACTIONS, _contract),
    **dict.fromkeys(("Lookup", "OneHot"), _lookup),
    **dict.fromkeys(("Pad", "Tile"), _tile_or_pad),
    **dict.fromkeys(("Split", "SplitV"), _split),
    **dict.fromkeys(("BroadcastTo", "EnsureShape"), lambda n, t: _broadcast(n, t, n.inputs[:1])),
    "ConcatV2": _concat,
    "GatherV2": _gather,
    "Pack": _pack,
    "Route": lambda node, tokens: [tokens._replace(experts=0)],
    "StridedSlice": _strided_slice,
    "Transpose": _transpose,
    "Unpack": _unpack,
}
