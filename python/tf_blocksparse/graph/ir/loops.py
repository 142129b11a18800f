"""What a `While` carries from step to step, and how many steps it takes."""

from __future__ import annotations

from typing import NamedTuple

from tf_blocksparse.graph.ir import stock_ops
from tf_blocksparse.graph.ir.graph import Node, Value


class Carried(NamedTuple):
    """One of the values that a loop hands from step to step."""

    start: Value
    in_test: Value
    old: Value
    new: Value
    last: Value

    @property
    def is_counter(self) -> bool:
        is_sum = self.new.op in stock_ops.ADDITIONS and self.old in self.new.inputs
        step = self.new.node.other_input(self.old) if is_sum and self.new.node else None
        return bool(step and step.integers() == [1] and self.start.integers() == [0])


def carried_by(loop: Node) -> list[Carried]:
    test, body = loop.bodies
    ports = loop.inputs, test.arguments, body.arguments, body.results.inputs, loop.outputs
    return list(map(Carried, *ports))


def limits(loop: Node) -> list[Value | None]:
    """For each condition of the loop's test, the number of steps after which it ends the loop.

    That is None for a condition that does not compare a counter with a fixed number.
    """
    test = loop.bodies[0]
    counters = {each.in_test for each in carried_by(loop) if each.is_counter}

    def of(condition: Value) -> list[Value | None]:
        if condition.op == "LogicalAnd":
            return [limit for each in condition.inputs for limit in of(each)]
        if condition.op != "Less":
            return [None]
        count, limit = condition.inputs
        return [limit if count in counters and limit.graph is not test and not limit.rank else None]

    return of(test.results.inputs[0])
