"""Sets of tokens, described by the tensors that decide them when the graph runs."""

from __future__ import annotations

import dataclasses
from typing import NamedTuple

from tf_blocksparse.graph.ir import sizes
from tf_blocksparse.graph.ir.graph import Value
from tf_blocksparse.graph.ir.sizes import Size
from tf_blocksparse.graph.ir.tokens import Tokens
from tf_blocksparse.graph.rules.rows.keys import Masking


@dataclasses.dataclass(frozen=True)
class Need:
    """A set of tokens, out of `batch` by `length`.

    It has those that any of the `marks` marks, those at the `positions`, and all that these attend
    to under the `maskings`.
    """

    batch: Size
    length: Size
    marks: frozenset[Value] = frozenset()  # booleans that broadcast to `[batch, length]`
    positions: frozenset[Value] = frozenset()  # int32: one for all examples, or one for each
    maskings: frozenset[Masking] = frozenset()

    @property
    def position(self) -> Value | None:
        """The position, if the need is just one token of each example."""
        is_one = len(self.positions) == 1 and not self.marks and not self.maskings
        return next(iter(self.positions)) if is_one else None

    def sources(self) -> list[Value]:
        """The values that decide the set."""
        terms = [term for masking in self.maskings for term in masking.flat_terms()]
        return [*self.marks, *self.positions, *terms, *size_sources(self.batch, self.length)]

    def attending(self, masking: Masking) -> Need:
        return dataclasses.replace(self, maskings=self.maskings | {masking})

    def union(self, other: Need) -> Need | None:
        """The tokens of both, if the sizes of one are known to broadcast to the other's."""
        for larger, smaller in (self, other), (other, self):
            covers_batch = sizes.covers(larger.batch, smaller.batch)
            if covers_batch and sizes.covers(larger.length, smaller.length):
                return dataclasses.replace(
                    larger,
                    marks=self.marks | other.marks,
                    positions=self.positions | other.positions,
                    maskings=self.maskings | other.maskings,
                )
        return None


def size_sources(*elements: Size) -> list[Value]:
    return [origin.value.current() for size in elements for origin in sizes.origins(size)]


class Demand(NamedTuple):
    """A need, together with the axes on which one value has its tokens."""

    tokens: Tokens
    need: Need

    def union(self, other: Demand) -> Demand | None:
        mine, theirs = self.tokens, other.tokens
        is_alike = mine.is_like(theirs)
        need = self.need.union(other.need) if mine.axes == theirs.axes and is_alike else None
        return Demand(mine, need) if need else None
