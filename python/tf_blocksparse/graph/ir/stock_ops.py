"""What TensorFlow's own ops mean, in one form for all their spellings."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

from tf_blocksparse.graph.ir.graph import Node, Value

ADDITIONS = ("Add", "AddV2", "BiasAdd")
DIVISIONS = ("Div", "RealDiv")
CONTRACTIONS = ("MatMul", "BatchMatMul", "BatchMatMulV2", "BatchMatMulV3", "Einsum")
REDUCTIONS = ("All", "Any", "Max", "Mean", "Min", "Prod", "Sum")
# Each pooling op, with its `Pool.kind`.
POOLS = {"AvgPool": "mean", "AvgPool3D": "mean", "MaxPool": "max", "MaxPool3D": "max"}
TRANSPOSED_CONVOLUTIONS = ("Conv2DBackpropInput", "Conv3DBackpropInputV2")
BATCH_NORMS = ("FusedBatchNorm", "FusedBatchNormV2", "FusedBatchNormV3")
COMPARISONS = ("Equal", "Greater", "GreaterEqual", "Less", "LessEqual", "NotEqual")

# Each element of the result depends only on the same element of each broadcast input.
ELEMENTWISE = {
    *ADDITIONS,
    *DIVISIONS,
    *COMPARISONS,
    *("Abs", "Cast", "Ceil", "Cos", "Elu", "Erf", "Erfc", "Exp", "Expm1", "Floor", "Inv"),
    *("LeakyRelu", "Log", "Log1p", "LogicalNot", "Neg", "Reciprocal", "Relu", "Relu6", "Round"),
    *("Rsqrt", "Selu", "Sigmoid", "Sign", "Sin", "Softplus", "Softsign", "Sqrt", "Square", "Tanh"),
    *("AddN", "ClipByValue", "DivNoNan", "FloorDiv", "FloorMod", "LogicalAnd", "LogicalOr"),
    *("Maximum", "Minimum", "Mul", "MulNoNan", "Pow", "SelectV2", "SquaredDifference", "Sub"),
    *("Identity", "IsFinite", "IsNan", "PreventGradient", "StopGradient"),
}


def is_elementwise(node: Node) -> bool:
    if node.op == "BiasAdd":
        return bool(node.attribute("data_format") == "NHWC")
    if node.op == "Select":  # a vector of conditions would choose whole rows
        return node.inputs[0].rank in (0, node.inputs[1].rank) and node.inputs[0].rank >= 0
    return node.op in ELEMENTWISE


def is_reshape(node: Node | None) -> bool:
    """Whether it gives the elements of its first input in their order, in a known shape."""
    if node is None or not node.op or not node.inputs or not node.outputs:
        return False
    if node.inputs[0].rank < 0 or node.outputs[0].rank < 0:
        return False
    if node.op == "StridedSlice":
        index = slice_index(node)
        return index is not None and all(each in (None, slice(None)) for each in index)
    is_stack_of_one = node.op == "Pack" and len(node.inputs) == 1
    return is_stack_of_one or node.op in ("Reshape", "ExpandDims", "Squeeze")


def is_inference_batch_norm(node: Node) -> bool:
    """Whether a batch norm uses fixed statistics, and nothing reads its other outputs."""
    return not node.attribute("is_training") and not any(y.readers for y in node.outputs[1:])


def uniform(value: Value) -> float | None:
    """The number that all its elements are, if it is a constant, a `Fill` or ones made of those."""
    if value.constant:
        array = value.constant.array()
        return float(array.flat[0]) if array.size and (array == array.flat[0]).all() else None
    if value.op == "Fill":
        return value.inputs[1].scalar()
    if value.op in ("Cast", "Reshape") and uniform(value.inputs[0]) == 1:
        return 1
    return 1 if value.op in ADDITIONS and list(map(uniform, value.inputs)) == [1, 0] else None


def scaled(value: Value) -> tuple[Value, float] | None:
    """Returns `x` and `c`, if the value is `x * c` for a finite constant other than zero."""
    if not value.dtype.is_floating or value.op not in ("Mul", *DIVISIONS):
        return None
    orders = [value.inputs, value.inputs[::-1]] if value.op == "Mul" else [value.inputs]
    for x, factor in orders:
        number = factor.scalar()
        if number and math.isfinite(number) and x.rank == value.rank:
            return x, number if value.op == "Mul" else 1 / number
    return None


def axes_of(value: Value, rank: int) -> list[int] | None:
    """The axes that a constant names, with negative ones counted from the end."""
    axes = value.integers()
    if axes is None or not all(-rank <= axis < rank for axis in axes):
        return None
    return [axis % rank for axis in axes]


class Dynamic:
    """In an index, a bound that is known only when the graph runs."""


def slice_index(node: Node) -> list[Any] | None:
    """A `StridedSlice` as a NumPy index with an entry for every axis, and so no ellipsis."""
    x, begin, end, strides = node.inputs
    count = strides.size
    if x.rank < 0 or count is None:
        return None
    begins, ends, steps = (_bounds(each, count) for each in (begin, end, strides))

    def is_set(mask: str, place: int) -> bool:
        return bool(node.attribute(f"{mask}_mask") >> place & 1)

    index: list[Any] = []
    for place in range(count):
        if is_set("ellipsis", place):
            index.append(...)
        elif is_set("new_axis", place):
            index.append(None)
        elif is_set("shrink_axis", place):
            index.append(begins[place])
        else:
            first = None if is_set("begin", place) else begins[place]
            last = None if is_set("end", place) else ends[place]
            step = None if steps[place] == 1 else steps[place]
            index.append(slice(None if first == 0 and step is None else first, last, step))
    missing = x.rank - sum(each not in (None, ...) for each in index)
    if missing < 0 or index.count(...) > 1 or 0 in steps:
        return None
    place = index.index(...) if ... in index else len(index)
    index[place : place + 1] = [slice(None)] * missing
    return index


def _bounds(vector: Value, count: int) -> list[Any]:
    known = vector.integers() or vector.elements or ()
    if len(known) != count:
        return [Dynamic] * count
    return [each if isinstance(each, int) else Dynamic for each in known]


def is_static(index: Any) -> bool:
    """Whether one entry of an index has no `Dynamic` bound."""
    parts = (index.start, index.stop, index.step) if isinstance(index, slice) else (index,)
    return Dynamic not in parts


class Contraction(NamedTuple):
    """A `MatMul`, `BatchMatMul` or `Einsum` of two operands, with a letter for each axis."""

    left: str
    right: str
    result: str

    @classmethod
    def of(cls, node: Node | None) -> Contraction | None:
        if node is None or node.op not in CONTRACTIONS or len(node.inputs) != 2:
            return None
        left_rank, right_rank = (x.rank for x in node.inputs)
        if min(left_rank, right_rank) < 0:
            return None
        if node.op == "Einsum":
            equation = node.attribute("equation")
        else:
            flags = ("transpose_a", "transpose_b") if node.op == "MatMul" else ("adj_x", "adj_y")
            flips_left, flips_right = map(node.attribute, flags)
            left_matrix = "km" if flips_left else "mk"
            right_matrix = "nk" if flips_right else "kn"
            equation = f"...{left_matrix},...{right_matrix}->...mn"
        left, right, result = equation.replace("->", ",").split(",")
        left_count, right_count = (
            _axes_in_ellipsis(left, left_rank),
            _axes_in_ellipsis(right, right_rank),
        )
        axes = cls(
            _spell_out(left, left_count),
            _spell_out(right, right_count),
            _spell_out(result, max(left_count, right_count)),
        )
        has_repeats = any(len(set(letters)) < len(letters) for letters in axes)
        fits = (len(axes.left), len(axes.right)) == (left_rank, right_rank)
        return axes if fits and not has_repeats else None

    def operand_orders(self) -> tuple[tuple[str, str], tuple[str, str]]:
        """For the left operand and then the right one: its letters, and the other's."""
        return (self.left, self.right), (self.right, self.left)


def _axes_in_ellipsis(letters: str, rank: int) -> int:
    return rank - len(letters.replace("...", "")) if "..." in letters else 0


def _spell_out(letters: str, count: int) -> str:
    """Replaces the ellipsis with `count` Greek letters, which no equation uses.

    They are counted from the right, as broadcasting aligns axes.
    """
    return letters.replace("...", "".join(chr(0x3B1 + n) for n in reversed(range(count))))
