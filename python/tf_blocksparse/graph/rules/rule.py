"""A rule finds a pattern, proves its conditions, and only then builds."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Collection
from typing import Generic, TypeVar

from tf_blocksparse.graph._context import Context
from tf_blocksparse.graph.ir.graph import Graph, Node

_Match = TypeVar("_Match")


class NoMatch(Exception):
    """The pattern is there, but a condition fails. The message goes into the report."""


@dataclasses.dataclass
class Rule(Generic[_Match]):
    """A pass that tries each node whose op is among the `anchors`.

    `match` changes nothing. It returns None where the pattern is absent, raises `NoMatch` where a
    condition fails, and otherwise returns all that `build` needs to change the graph.
    """

    anchors: Collection[str]
    match: Callable[[Node, Context], _Match | None]
    build: Callable[[_Match, Context], None]

    def __call__(self, graph: Graph, context: Context) -> None:
        # Packing the weights of a gradient would only take time and memory.
        nodes = [node for node in graph.walk() if not node.graph.is_gradient]
        for node in [node for node in nodes if node.op in self.anchors]:
            try:
                found = self.match(node, context)
            except NoMatch as reason:
                context.reasons.setdefault(node, str(reason))
                continue
            if found is not None:
                self.build(found, context)
