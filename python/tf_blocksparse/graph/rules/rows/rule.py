"""Rewrites each node of which only some rows are needed, so that it computes only those."""

from __future__ import annotations

from typing import NamedTuple

import tensorflow as tf

from tf_blocksparse.graph._context import Context
from tf_blocksparse.graph.ir import build, sizes, stock_ops
from tf_blocksparse.graph.ir.graph import Graph, Node, Value
from tf_blocksparse.graph.ir.operations import EVERYWHERE, Attention, Operands, Route
from tf_blocksparse.graph.rules import simplify
from tf_blocksparse.graph.rules.rows import regrouping, report
from tf_blocksparse.graph.rules.rows.analysis import Analysis, Plan
from tf_blocksparse.graph.rules.rows.needs import Demand, Need
from tf_blocksparse.graph.rules.rows.rows import Rows


def skip_rows(graph: Graph, context: Context) -> None:
    if regrouping.free_lengths(graph):
        graph.refresh()
        simplify.tidy(graph, context)
        graph.refresh()
    graphs = [graph, *(body for node in graph.walk() for body in node.bodies)]
    # All are analysed first, since the proof about a loop's cache reads its body.
    for analysis in [Analysis.of(each) for each in graphs if _may_gain(each)]:
        report.note(analysis, context.notes)
        _Rewriter(analysis, context).run()


def _may_gain(graph: Graph) -> bool:
    return any(node.op in ("Attention", "Linear") for node in graph.nodes)


class _WithRows(NamedTuple):
    """A value's copy that has only some rows."""

    value: Value
    rows: Rows


class _Rewriter:
    """Carries out the plans for one graph, from its first node to its last."""

    def __init__(self, analysis: Analysis, context: Context) -> None:
        self._analysis, self._graph, self._context = analysis, analysis.graph, context
        self._rows: dict[Need, Rows] = {}
        self._with_rows: dict[Value, _WithRows] = {}  # by the value that has all rows

    def run(self) -> None:
        plans = self._analysis.plans
        for node in [node for node in self._graph.nodes if node in plans]:
            if node.op == "Attention":
                self._attention(node, plans[node])
            elif plans[node].result:
                self._copy(node, plans[node])
            else:
                self._feed(node, plans[node])

    def _rows_of(self, need: Need) -> Rows:
        if need not in self._rows:
            # LiteRT and ONNX Runtime refuse some ops on empty tensors.
            self._rows[need] = Rows(self._graph, need, may_be_empty=self._context.target != "stock")
        return self._rows[need]

    def _taken(self, x: Value, demand: Demand) -> Value:
        """The rows of `x` that are demanded, from its copy if it has one."""
        rows = self._rows_of(demand.need)
        if copy := self._with_rows.get(x):
            return rows.of_superset(copy.value, demand.tokens, copy.rows)
        return rows.of_whole(x.current(), demand.tokens)

    def _shared(self, x: Value) -> Value:
        """An input that all tokens share. Only the sizes of the experts' groups have a copy."""
        return self._with_rows[x].value if x in self._with_rows else x.current()

    def _copy(self, node: Node, plan: Plan) -> None:
        """Copies a node onto the needed rows."""
        assert plan.result
        graph, rows = self._graph, self._rows_of(plan.result.need)
        inputs = [
            self._taken(x, plan.inputs[index]) if index in plan.inputs else self._shared(x)
            for index, x in enumerate(node.inputs)
        ]
        shapes = [rows.shape_of(y.axes, plan.result.tokens) for y in node.outputs]
        if isinstance(route := node.operation, Route):
            routed, by_token = (sizes.product([rows.count, route.top]),), (rows.count, route.top)
            shapes = [routed, routed, node.outputs[2].axes, by_token, by_token]
        if stock_ops.is_reshape(node):
            outputs = [build.reshape(graph, inputs[0], shapes[0])]
        elif node.op in ("BroadcastTo", "EnsureShape"):
            outputs = [build.broadcast_to(graph, inputs[0], shapes[0])]
        else:
            outputs = (copy := node.copy(inputs, shapes)).outputs
            if node.op == "Linear":
                self._context.row_examples[copy] = rows.examples
        for old, new in zip(node.outputs, outputs, strict=True):
            self._with_rows[old] = _WithRows(new, rows)

    def _feed(self, node: Node, plan: Plan) -> None:
        """Connects a node that picks or masks tokens, and so ignores what the other rows hold.

        If it only picks those rows, they replace it. Otherwise it gets them among zeros.
        """
        for index, demand in plan.inputs.items():
            if (x := node.inputs[index]) not in self._with_rows:
                continue
            taken = self._taken(x, demand)
            if (shape := self._analysis.uses.picks.get(node)) is not None:
                node.outputs[0].replace(build.reshape(self._graph, taken, shape))
            else:
                node.inputs[index] = self._rows_of(demand.need).as_whole(taken, demand.tokens)

    def _attention(self, node: Node, plan: Plan) -> None:
        attention = node.operation
        assert isinstance(attention, Attention)
        graph, (result,) = self._graph, node.outputs
        operands = attention.operands([x.current() for x in node.inputs])
        if any(x in self._with_rows for x in node.inputs[1:3]):
            key, value = (self._taken(node.inputs[i], plan.inputs[i]) for i in (1, 2))
            rows = self._rows_of(plan.inputs[1].need)
            operands = operands._replace(key=key, value=value, key_rows=(rows.marks, rows.index))
        if plan.result is None:
            result.replace(_attend(node, operands))
            return
        rows = self._rows_of(plan.result.need)
        operands = operands._replace(query=self._taken(node.inputs[0], plan.inputs[0]))
        if not operands.key_rows:
            key, value = (
                build.broadcast_to(graph, x, (rows.need.batch, *x.axes[1:])) for x in operands[1:3]
            )
            operands = operands._replace(key=key, value=value)
        if rows.need.position:
            operands = self._with_one_query(attention, operands, rows)
        else:
            operands = operands._replace(query_rows=(rows.marks, rows.index))
        shape = rows.shape_of(result.axes, plan.result.tokens)
        y = build.reshape(graph, _attend(node, operands), shape)
        self._with_rows[result] = _WithRows(y, rows)

    def _with_one_query(self, attention: Attention, operands: Operands, rows: Rows) -> Operands:
        """The operands for one query of each example, as a decoding step has them."""
        graph, batch = self._graph, rows.need.batch

        def of_query(term: Value) -> Value:
            if term.axes[2] == 1:
                return term
            shape = batch, term.axes[1], 1, term.axes[3]
            return build.indexing(graph, _query_of_each, [term, rows.index], term.dtype, shape)

        offset = operands.offset
        if any(step.positions != EVERYWHERE for step in attention.steps):
            own = rows.positions
            offset = build.elementwise(graph, "AddV2", own, offset) if offset else own
        return operands._replace(
            query=build.reshape(graph, operands.query, (batch, 1, *operands.query.axes[2:])),
            terms=tuple(tuple(map(of_query, of_step)) for of_step in operands.terms),
            offset=offset,
        )


def _attend(node: Node, operands: Operands) -> Value:
    assert isinstance(node.operation, Attention)
    shape = (*operands.query.axes[:3], operands.value.axes[3])
    return node.copy(operands.flat(), [shape], operation=node.operation.taking(operands)).outputs[0]


def _query_of_each(term: tf.Tensor, index: tf.Tensor) -> tf.Tensor:
    """The term's row for each example's one query. A shared term is not broadcast first."""
    by_query = tf.transpose(term, [0, 2, 1, 3])
    index = tf.where(tf.equal(tf.shape(by_query)[:2], 1), 0, index)
    return tf.expand_dims(tf.gather_nd(by_query, index), 2)
