"""What the rewrites match with.

Norms and activations have too many spellings to list. So a `Region` gathers all that is computed
from one value alone, and a rewrite tells what function that is by evaluating it in float64.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from tf_blocksparse.graph._ir import Node, Value

Array = NDArray[np.float64]
erfc = np.vectorize(math.erfc, otypes=[np.float64])

POINTWISE: dict[str, Callable[..., Any]] = {
    **dict.fromkeys(("Add", "AddV2", "BiasAdd"), np.add),
    **dict.fromkeys(("Div", "RealDiv"), np.divide),
    **dict.fromkeys(("Inv", "Reciprocal"), np.reciprocal),
    "Cast": lambda x: x,
    "Erf": lambda x: 1 - erfc(x),
    "Erfc": erfc,
    "Exp": np.exp,
    "Maximum": np.maximum,
    "Mul": np.multiply,
    "Neg": np.negative,
    "Pow": np.power,
    "Relu": lambda x: np.maximum(x, 0),
    "Rsqrt": lambda x: x**-0.5,
    "Sigmoid": lambda x: 1 / (1 + np.exp(-x)),
    "Sqrt": np.sqrt,
    "Square": np.square,
    "SquaredDifference": lambda x, y: np.square(x - y),
    "Sub": np.subtract,
    "Tanh": np.tanh,
}
ROW_SUMS: dict[str, Callable[..., Any]] = {"Mean": np.mean, "Sum": np.sum}
_MOST_NODES = 40  # of a region


def is_pointwise(node: Node) -> bool:
    if node.op not in POINTWISE or not all(v.dtype.is_floating for v in node.inputs + node.outputs):
        return False
    return node.op != "BiasAdd" or bool(node.attribute("data_format") == "NHWC")


def is_row_sum(node: Node) -> bool:
    if node.op not in ROW_SUMS or not node.attribute("keep_dims"):
        return False
    return node.inputs[1].integers() in ([-1], [node.inputs[0].rank - 1])


def sole_reader(value: Value) -> Node | None:
    readers = value.data_readers
    return readers[0] if len(readers) == 1 else None


def other_operand(node: Node, value: Value) -> Value:
    return node.inputs[node.inputs[0] is value]


def scaled(value: Value) -> tuple[Value, float] | None:
    """`x` and `c`, if it is `x * c` for a fixed number."""
    if value.op in ("Mul", "RealDiv", "Div"):
        for x, factor in (value.inputs, value.inputs[::-1])[: 1 + (value.op == "Mul")]:
            if (c := factor.scalar()) and math.isfinite(c) and x.rank == value.rank:
                return x, c if value.op == "Mul" else 1 / c
    return None


class Contraction(NamedTuple):
    """A `MatMul`, `BatchMatMul` or `Einsum` of two operands, with a letter for each axis."""

    left: str
    right: str
    result: str

    @classmethod
    def of(cls, node: Node | None) -> Contraction | None:
        if node is None or len(node.inputs) != 2 or min(x.rank for x in node.inputs) < 0:
            return None
        ranks, batch = [x.rank for x in node.inputs], "ABCDEFGHIJKLMNOP"
        if node.op == "Einsum":
            parts = node.attribute("equation").replace("->", ",").split(",")
            free = [chr(0x3B1 + n) for n in range(16)]
            counts = [
                rank - len(part) + 3 if "..." in part else 0
                for rank, part in zip(ranks, parts, strict=False)
            ]
            dots = ["".join(free[16 - count :]) for count in (*counts, max(counts))]
            axes = [part.replace("...", each) for part, each in zip(parts, dots, strict=True)]
            return cls(*axes) if all(len(set(each)) == len(each) for each in axes) else None
        if node.op == "MatMul":
            flipped = node.attribute("transpose_a"), node.attribute("transpose_b")
        elif node.op.startswith("BatchMatMul"):
            flipped = node.attribute("adj_x"), node.attribute("adj_y")
        else:
            return None
        left, right, result = (batch[len(batch) + 2 - rank :] for rank in (*ranks, max(ranks)))
        return cls(
            left + ("km" if flipped[0] else "mk"),
            right + ("nk" if flipped[1] else "kn"),
            result + "mn",
        )


class Region:
    """The nodes that read nothing but `x`, each other, and fixed values that `takes` accepts."""

    def __init__(self, x: Value, allows: Callable[[Node], bool], takes: Callable[[Value], bool]):
        self.x = x
        self.nodes: list[Node] = []
        inside, queue = {x}, [x]
        while queue and len(self.nodes) < _MOST_NODES:
            for node in queue.pop(0).data_readers:
                is_new = allows(node) and node.outputs[0] not in inside
                if is_new and all(v in inside or (v.fixed and takes(v)) for v in node.inputs):
                    self.nodes.append(node)
                    inside.add(node.outputs[0])
                    queue.append(node.outputs[0])

    def evaluate(self, x: Array) -> dict[Value, Array]:
        """Each value, given `[rows, features]`. Fixed ones are flattened."""
        values = {self.x: x}
        with np.errstate(all="ignore"):
            for node in self.nodes:
                operands = [
                    v.fixed.array().astype(np.float64).ravel() if v.fixed else values[v]
                    for v in node.inputs
                ]
                values[node.outputs[0]] = (
                    ROW_SUMS[node.op](operands[0], -1, keepdims=True)
                    if node.op in ROW_SUMS
                    else POINTWISE[node.op](*operands)
                )
        return values

    def behind(self, result: Value) -> list[Node]:
        """The nodes that `result` is computed by."""
        needed = {result}
        for node in reversed(self.nodes):
            if node.outputs[0] in needed:
                needed.update(node.inputs)
        return [node for node in self.nodes if node.outputs[0] in needed]


def escapes(values: Iterable[Value], nodes: Iterable[Node]) -> bool:
    """Whether any other node reads one of the values."""
    inside = set(nodes)
    return any(reader not in inside for value in values for reader in value.data_readers)
