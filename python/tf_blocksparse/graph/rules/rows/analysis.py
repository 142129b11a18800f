"""Works backwards from a graph's results, and finds the nodes of which only some rows are needed.

Each value collects the demands of its readers, or None if one of them needs all its rows. A node
that passes such a demand on to its inputs, or starts one, gets a `Plan`. No node is changed here:
`rule.py` carries the plans out.
"""

from __future__ import annotations

import collections
import dataclasses
import functools
from collections.abc import Iterable
from typing import NamedTuple

import tensorflow as tf

from tf_blocksparse.graph.ir import sizes
from tf_blocksparse.graph.ir.graph import Graph, Node, Value
from tf_blocksparse.graph.ir.operations import Attention
from tf_blocksparse.graph.ir.tokens import Tokens, tokens_in_inputs
from tf_blocksparse.graph.rules.rows import regrouping
from tf_blocksparse.graph.rules.rows.keys import Masking
from tf_blocksparse.graph.rules.rows.needs import Demand, Need, size_sources
from tf_blocksparse.graph.rules.rows.uses import Uses
from tf_blocksparse.graph.rules.rule import NoMatch
from tf_blocksparse.graph.rules.simplify import is_own_size


class Plan(NamedTuple):
    """What one node computes, and what it needs for that."""

    result: Demand | None  # None for all rows
    inputs: dict[int, Demand]  # by index; it reads all of any other input


@dataclasses.dataclass
class Analysis:
    graph: Graph
    uses: Uses
    plans: dict[Node, Plan] = dataclasses.field(default_factory=dict)
    reasons: dict[Node, str] = dataclasses.field(default_factory=dict)  # why it needs all rows
    _demands: dict[Value, Demand | None] = dataclasses.field(default_factory=dict)
    # The nodes that decide which rows are needed, and all before them. These must keep all rows.
    _whole: set[Node] = dataclasses.field(default_factory=set)
    # For some needs, a slightly larger one that is used instead, so that all layers can have the
    # same rows.
    _widened: dict[Need, Need] = dataclasses.field(default_factory=dict)

    @classmethod
    def of(cls, graph: Graph) -> Analysis:
        first = cls(graph, Uses(graph))
        first._run()
        if not first._widened:
            return first
        # A need was widened after the nodes that follow it had been planned, so plan again.
        second = cls(graph, first.uses, _widened=first._widened)
        second._run()
        return second

    def _run(self) -> None:
        awaited = {node for each in self.graph.nodes for node in each.controls}
        for node in reversed(self.graph.nodes):
            self._visit(node, node in awaited)
        self._drop_idle_plans()

    def has_rows(self, value: Value) -> bool:
        """Whether only some of its rows are computed."""
        return value.node in self.plans and self.plans[value.node].result is not None

    def _visit(self, node: Node, is_awaited: bool) -> None:
        """Plans a node whose readers have all been visited, and notes its demands on its inputs."""
        plan = None
        if node not in self._whole:
            try:
                plan = self._plan(node)
            except NoMatch as reason:
                self.reasons[node] = str(reason)
        # A control edge would keep the old node alive beside its copy.
        if plan and not (is_awaited and plan.result) and self._keep_whole(node, plan):
            self.plans[node] = plan
        inputs = self.plans[node].inputs if node in self.plans else {}
        for index, x in enumerate(node.inputs):
            demand = inputs.get(index)
            if x.op == "Route" and inputs and not demand:  # The groups' sizes follow the rows.
                continue
            self._add(x, demand if demand and _has_every_token(x, demand) else None)
        for x in (x for body in node.bodies for x in body.outer):
            self._add(x, None)

    def _add(self, value: Value, demand: Demand | None) -> None:
        """Adds one reader's demand on the value. None is a demand for all rows."""
        self._demands[value] = _union(self._demands.get(value, demand), demand)

    def _plan(self, node: Node) -> Plan | None:
        result = self._demand_on(node)
        if node.op == "Attention":
            return self._plan_attention(node, result)
        # An op that works on each token by itself passes the need on.
        if result and (found := tokens_in_inputs(node, result.tokens)):
            inputs = {i: Demand(tokens, result.need) for i, tokens in enumerate(found) if tokens}
            if all(each.tokens.has_known_rows(node.inputs[i]) for i, each in inputs.items()):
                return Plan(result, inputs)
        if result and (before := regrouping.demand_before(node, result, self.uses)):
            return Plan(result, {0: before})
        # Any other computes all its rows, but may start a need by picking or masking tokens.
        inputs = {
            index: Demand(tokens, self._widened.get(need, need))
            for index, (tokens, need) in self.uses.of(node).items()
            if tokens.has_known_rows(node.inputs[index])
        }
        return Plan(None, inputs) if inputs else None

    def _demand_on(self, node: Node) -> Demand | None:
        """What the readers need of all the node's outputs, or None if that is every row."""
        demands = [self._demands[y] for y in node.outputs if y in self._demands]
        if not demands or any(y.rank < 0 for y in node.outputs):
            return None
        if (demand := functools.reduce(_union, demands)) is None:
            return None
        for y in node.outputs:
            if not demand.tokens.has_known_rows(y) or any(is_own_size(y, n) for n in y.axes):
                return None
        return demand

    def _plan_attention(self, node: Node, result: Demand | None) -> Plan | None:
        query, key, value = node.inputs[:3]
        result = result if result and result.tokens.axes == (0, 1) else None
        try:
            keys = self._needed_keys(node, result.need if result else None)
        except NoMatch as reason:
            self.reasons[node], keys = str(reason), None
        if result and keys and keys.maskings and not result.need.position:
            # Computing a few more queries costs less than arranging them apart from the keys.
            if not result.need.maskings and _has_one_mask(keys):
                self._widened[result.need] = keys
            result = Demand(result.tokens, keys)
        inputs = {}
        if result:
            inputs[0] = Demand(Tokens.of(query), result.need)
        if keys:
            inputs |= {1: Demand(Tokens.of(key), keys), 2: Demand(Tokens.of(value), keys)}
        return Plan(result, inputs) if inputs else None

    def _needed_keys(self, node: Node, queries: Need | None) -> Need | None:
        """The keys that these queries give any weight. For both, None stands for all."""
        attention = node.operation
        assert isinstance(attention, Attention)
        query, key = node.inputs[:2]
        # In self-attention, the queries and the keys are projections of the same value.
        is_self = bool(_projected_from(query) & _projected_from(key)) or not _projected_from(key)
        if is_self and not queries:  # Its queries need all rows of the same layer anyway.
            return None
        masking = Masking.of(node)
        # In self-attention, the needed keys can be described as the queries' own tokens, and all
        # that those attend to.
        is_aligned = query.axes[1] == key.axes[1] and not attention.has_offset
        if queries and is_self and (is_aligned or not masking.has_positions):
            is_inside = sizes.covers(query.axes[1], key.axes[1])
            if is_inside and (masking.hides_keys or masking.is_causal):
                return queries.attending(masking)
        # Otherwise the keys are those that the masks show to any query.
        if not masking.hides_keys or (masking.has_positions and not masking.zeroes_blind_queries):
            return None
        function = functools.partial(masking.functions().weighed, masking.zeroes_blind_queries)
        marks = self.uses.computed(function, masking.flat_terms(), tf.bool, [None, None])
        batch = queries.batch if queries else key.axes[0]
        return Need(batch, key.axes[1], marks=frozenset({marks}))

    def _keep_whole(self, node: Node, plan: Plan) -> bool:
        """Marks each node that decides the plan's rows as one that must compute all its rows.

        Returns False, and marks none, if one of them has a plan already or is this node.
        """
        demands = [*plan.inputs.values(), *filter(None, [plan.result])]
        stack = [x.node for need in {each.need for each in demands} for x in need.sources()]
        for tokens in (each.tokens for each in demands):
            stack += [x.node for x in size_sources(tokens.batch, tokens.length)]
        found = set()
        while stack:
            before = stack.pop()
            if before is node or before in self.plans:
                return False
            is_new = before not in found and before not in self._whole
            if before and before.graph is self.graph and is_new:
                found.add(before)
                stack += [x.node for x in before.values_read()] + before.controls
        self._whole |= found
        return True

    def _drop_idle_plans(self) -> None:
        """Drops the plans that lead to no product or attention, as they would save nothing."""
        neighbours = collections.defaultdict(list)
        with_rows = [node for node, plan in self.plans.items() if plan.result]
        for node in with_rows:
            for before in (x.node for x in node.inputs if x.node and self.has_rows(x)):
                neighbours[node].append(before)
                neighbours[before].append(node)
        stack = [node for node in with_rows if node.type in ("Attention", "Linear")]
        useful = set(stack)
        while stack:
            new = {each for each in neighbours[stack.pop()] if each not in useful}
            useful |= new
            stack += new
        for node in set(with_rows) - useful:
            del self.plans[node]


def _union(first: Demand | None, second: Demand | None) -> Demand | None:
    return first.union(second) if first and second else None


def _has_every_token(x: Value, demand: Demand) -> bool:
    """Whether `x` has a row for each token, and not one that examples or positions share."""
    tokens, need = demand
    if min(tokens.axes) < 0:
        return False
    return (tokens.batch != 1 or need.batch == 1) and (tokens.length != 1 or need.length == 1)


def _has_one_mask(need: Need) -> bool:
    """Whether its marks and its keys come from the same inputs, as with pooling under the mask."""
    terms = [term for masking in need.maskings for term in masking.flat_terms()]
    return not need.positions and _inputs_behind(need.marks) == _inputs_behind(terms)


def _inputs_behind(values: Iterable[Value]) -> set[Value]:
    """The graph's inputs whose elements these values are computed from."""
    stack = list(values)
    seen = set(stack)
    while stack:
        value = stack.pop()
        new = [x for x in value.inputs if x not in seen and value.op != "Sizes"]
        seen.update(new)
        stack += new
    return {x for x in seen if not x.inputs and not x.constant}


def _projected_from(value: Value) -> set[Value]:
    """The inputs of the nearest products that the value is computed from."""
    found, stack, seen = set(), [value], {value}
    while stack:
        value = stack.pop()
        if value.op == "Linear":
            source = value.inputs[0]
            while source.op in ("Cast", "Reshape"):
                source = source.inputs[0]
            found.add(source)
        elif value.op not in ("Attention", "Norm"):
            new = [x for x in value.inputs if x.dtype.is_floating and x not in seen]
            seen.update(new)
            stack += new
    return found
