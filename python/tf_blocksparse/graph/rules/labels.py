"""Follows axes through transposes and reshapes, by giving each a label.

A label is an integer with a size. An axis of a tensor is a group of labels, from the outermost in.
A transpose reorders the groups. A reshape regroups the labels, and splits one into two halves where
it must. For example, reshaping `[batch, heads, n, n]` to `[batch * heads, n, n]` turns the axes
`[(0,), (1,), (2,), (3,)]` into `[(0, 1), (2,), (3,)]`.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from tf_blocksparse.graph.ir import build, sizes
from tf_blocksparse.graph.ir.graph import Graph, Value
from tf_blocksparse.graph.ir.sizes import Shape, Size
from tf_blocksparse.graph.rules.rule import NoMatch

Group = tuple[int, ...]
Axes = list[Group]
_UNPROVED = "its axes are reshaped in a way that cannot be followed"


class Arrangement(NamedTuple):
    """A reshape, a transpose, a broadcast and a reshape, which give a value other axes.

    Most of the four usually do nothing.
    """

    split: Shape  # with an axis for each label
    order: list[int]
    spread: Shape
    merged: Shape

    def apply(self, graph: Graph, x: Value) -> Value:
        x = build.transpose(graph, build.reshape(graph, x, self.split), self.order)
        if sizes.product(self.spread) != sizes.product(x.axes):
            x = build.broadcast_to(graph, x, self.spread)
        return build.reshape(graph, x, self.merged)


class Labels:
    """The labels of one attention, with their sizes and the halves of those that were split."""

    def __init__(self) -> None:
        self.sizes: dict[int, Size] = {}  # after every broadcast so far
        self._first_sizes: dict[int, Size] = {}
        self._halves: dict[int, Group] = {}
        self._numbers = itertools.count()

    def new(self, size: Size) -> int:
        label = next(self._numbers)
        self.sizes[label] = self._first_sizes[label] = size
        return label

    def flat(self, groups: Iterable[Group]) -> Group:
        """The groups' labels in order, with its two halves for each label that was split."""
        labels = [label for group in groups for label in group]
        parts = (self.flat([self._halves[a]]) if a in self._halves else (a,) for a in labels)
        return tuple(itertools.chain(*parts))

    def size(self, group: Group) -> Size:
        return sizes.product(self.sizes[label] for label in self.flat([group]))

    def grow(self, axes: Axes, shape: Shape) -> None:
        """Updates the labels' sizes after a tensor with these axes is broadcast to `shape`."""
        for group, size in zip(axes, shape, strict=True):
            labels = self.flat([group])
            if len(labels) == 1:
                self.sizes[labels[0]] = sizes.broadcast([self.sizes[labels[0]], size])
            elif size not in (1, self.size(group)):
                raise NoMatch(_UNPROVED)

    def reshaped(self, axes: Axes, shape: Shape) -> Axes:
        """The axes of a tensor after it is reshaped to `shape`."""
        labels = list(self.flat(axes))
        # With as many elements as before any broadcast, none of the broadcasts did anything.
        if sizes.product(self._first_sizes[label] for label in labels) == sizes.product(shape):
            self.sizes |= {label: self._first_sizes[label] for label in labels}
        result = [self._take(labels, size) for size in shape]
        if any(self.sizes[label] != 1 for label in labels):
            raise NoMatch(_UNPROVED)
        return result

    def _take(self, labels: list[int], size: Size) -> Group:
        """Removes and returns the first labels, as many as make up that size."""
        if size == 1:
            return (labels.pop(0) if labels and self.sizes[labels[0]] == 1 else self.new(1),)
        group = []
        while size != 1:
            if not labels:
                raise NoMatch(_UNPROVED)
            label = labels.pop(0)
            if (rest := sizes.divide(size, self.sizes[label])) is not None:
                group.append(label)
                size = rest
            elif (inner := sizes.divide(self.sizes[label], size)) is not None:
                self._halves[label] = self.new(size), self.new(inner)
                labels[:0] = self._halves[label]
            else:
                raise NoMatch(_UNPROVED)
        return tuple(group)

    def _sizes_in(self, shape: Shape, axes: Axes) -> dict[int, Size]:
        """Each label's size in a value of this shape, which is 1 where the value is broadcast."""
        own: dict[int, Size] = {}
        for group, size in zip(axes, shape, strict=True):
            labels = self.flat([group])
            if len(labels) > 1 and size not in (1, self.size(group)):
                raise NoMatch(_UNPROVED)
            is_whole = len(labels) > 1 and size != 1
            own |= {label: self.sizes[label] if is_whole else size for label in labels}
        return own

    def arrange(
        self, shape: Shape, axes: Axes, wanted: Sequence[Group], spread: bool
    ) -> Arrangement:
        """How to bring a value of this shape and these axes to the `wanted` axes.

        An axis of size one is broadcast only if it must be merged with others, or with `spread`.
        """
        own = self._sizes_in(shape, axes)
        order = self.flat(wanted)
        if any(size != 1 for label, size in own.items() if label not in order):
            raise NoMatch("its axes are not those of batch, heads and positions")
        # A missing label gets an axis of size one, where that does not make a transpose.
        given = [label for label in own if label in order]
        for place, label in enumerate(order):
            if label not in own:
                given.insert(place, label)
        final: dict[int, Size] = {}
        for group in wanted:
            labels = self.flat([group])
            is_merged = len(labels) > 1 and any(own.get(label, 1) != 1 for label in labels)
            final |= {a: self.sizes[a] if spread or is_merged else own.get(a, 1) for a in labels}
        return Arrangement(
            tuple(own.get(label, 1) for label in given),
            [given.index(label) for label in order],
            tuple(final[label] for label in order),
            tuple(sizes.product(final[a] for a in self.flat([group])) for group in wanted),
        )
