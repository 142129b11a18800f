"""Reads what attention's scores go through, from its first product to its second."""

from __future__ import annotations

import dataclasses
import functools
import itertools

import tensorflow as tf

from tf_blocksparse.graph._ir import FLOATS, Context, Graph, Node, Value
from tf_blocksparse.graph._match import Contraction, other_operand, scaled, sole_reader

_HIDING = -1e4  # a score from here down gets no weight beside any that a model makes
_SELECTS = ("Select", "SelectV2")

Labelled = tuple[Value, str]  # with a letter for each axis


class Left(Exception):
    """Says why."""


@dataclasses.dataclass
class Scores:
    """What happens between the first product and the softmax."""

    axes: str
    scale: float = 1.0
    soft_cap: float | None = None
    biases: list[tuple[Value, str, float]] = dataclasses.field(default_factory=list)
    mask: Labelled | None = None
    inverted: bool = False  # the mask is true where a pair is hidden
    fill: float = 0.0
    # Each value on the way with its axes, and the operands that its shape is broadcast from.
    steps: list[tuple[Value, str, list[Labelled]]] = dataclasses.field(default_factory=list)
    operands: list[Labelled] = dataclasses.field(default_factory=list)

    @property
    def terms(self) -> list[Labelled]:
        return [(bias, axes) for bias, axes, _ in self.biases] + ([self.mask] if self.mask else [])

    def passes(self, value: Value, axes: str) -> None:
        if len(value.data_readers) != 1 or value.readers.count(value.data_readers[0]) > 1:
            raise Left("its scores or its weights have another reader")
        self.steps.append((value, axes, self.operands + self.terms))


def _broadcast_axes(value: Value, axes: str) -> str:
    if not 0 <= value.rank <= len(axes):
        raise Left("a mask or a bias has an unknown rank")
    return axes[len(axes) - value.rank :]


def path_to(value: Value, budget: int = 14) -> list[Value] | None:
    """From a product of two tensors to this value, through steps that scores may take."""
    if Contraction.of(value.node):
        return None if any(x.fixed for x in value.inputs) else [value]
    if value.op in ("Transpose", "Cast", "Tanh"):
        before = value.inputs[:1]
    elif value.op in ("Add", "AddV2", "Sub"):
        before = value.inputs[: 1 + (value.op != "Sub")]
    else:
        step = scaled(value)
        before = value.inputs[1:] if value.op in _SELECTS else [step[0]] if step else []
    paths = (path_to(x, budget - 1) for x in before if budget and x.rank == value.rank)
    path = next(filter(None, paths), None)
    return path and [*path, value]


def follow(path: list[Value], first: Contraction) -> Scores:
    operands = list(zip(path[0].inputs, first[:2], strict=True))
    scores, is_capping = Scores(first.result, operands=operands), False
    for before, value in itertools.pairwise(path):
        assert value.node
        scores.passes(before, scores.axes)
        if value.op == "Transpose" and (order := value.inputs[1].integers()):
            scores.axes = "".join(scores.axes[axis] for axis in order)
        elif value.op == "Cast" and value.dtype in FLOATS:
            continue
        elif scores.mask or value.op in ("Transpose", "Cast"):
            raise Left("its scores change after they are masked")
        elif step := scaled(value):
            if scores.soft_cap and step[1] < 0:
                raise Left("its cap is negative")
            scores.scale *= step[1]
            scores.soft_cap = scores.soft_cap and scores.soft_cap * step[1]
            scores.biases = [(bias, own, factor * step[1]) for bias, own, factor in scores.biases]
        elif value.op == "Tanh":
            if scores.biases or is_capping:
                raise Left("its cap comes after a bias")
            scores.soft_cap, is_capping = 1.0, True
        elif value.op in _SELECTS:
            mask, scores.inverted = value.inputs[0], value.inputs[2] is before
            scores.fill = value.inputs[1 if scores.inverted else 2].scalar() or 0.0
            if not scores.fill <= _HIDING or (value.op == "Select" and mask.rank != value.rank):
                raise Left("its mask does not hide keys")
            scores.mask = mask, _broadcast_axes(mask, scores.axes)
        else:
            bias = other_operand(value.node, before)
            factor = -1.0 if value.op == "Sub" else 1.0
            scores.biases.append((bias, _broadcast_axes(bias, scores.axes), factor))
    scores.passes(path[-1], scores.axes)
    return scores


def to_second_product(weights: Value, scores: Scores) -> tuple[Node, Value, str, bool]:
    """The product, its operand, that one's axes, and whether hidden weights are zeroed."""
    axes, zeroed = scores.axes, False
    while True:
        scores.passes(weights, axes)
        if Contraction.of(node := weights.data_readers[0]):
            return node, weights, axes, zeroed
        if node.op == "Transpose" and (order := node.inputs[1].integers()):
            axes = "".join(axes[axis] for axis in order)
        elif node.op in (*_SELECTS, "Mul") and scores.mask and axes.endswith(scores.mask[1]):
            if node.op == "Mul":
                other = other_operand(node, weights)
                same = (
                    other.op == "Cast" and other.inputs[0] is scores.mask[0] and not scores.inverted
                )
            else:
                mask, kept, hidden = node.inputs
                kept, hidden = (hidden, kept) if scores.inverted else (kept, hidden)
                same = mask is scores.mask[0] and kept is weights and hidden.scalar() == 0
            if not same:
                raise Left("its weights are changed after the softmax")
            zeroed = True
        elif node.op != "Cast" or node.outputs[0].dtype not in FLOATS:
            raise Left("its weights are used for more than a product")
        weights = node.outputs[0]


def _shape(axes: str, labels: tuple[str, ...], dtype: tf.DType, *operands: tf.Tensor) -> tf.Tensor:
    sizes: dict[str, tf.Tensor] = {}
    for own, x in zip(labels, operands, strict=True):
        for letter, size in zip(own, tf.unstack(tf.shape(x, dtype), len(own)), strict=True):
            sizes[letter] = tf.where(size == 1, sizes.get(letter, size), size)
    return tf.stack([sizes[letter] for letter in axes])


def detach_shapes(scores: Scores) -> None:
    """Or the scores would still be computed for the sake of their shape."""
    for value, axes, operands in scores.steps:
        for node in (node for node in value.readers if node.op == "Shape"):
            (shape,), (inputs, labels) = node.outputs, zip(*operands, strict=True)
            emit = functools.partial(_shape, axes, labels, shape.dtype)
            shape.replace(node.graph.call("Sizes", emit, inputs, shape.dtype, shape.shape))


def _multiply_groups(adjoint: bool, x: tf.Tensor, y: tf.Tensor) -> tf.Tensor:
    return tf.matmul(x, y[:, :, None], adjoint_b=adjoint)


def unfold_groups(graph: Graph, context: Context) -> None:
    """A product whose rows are a group's heads and positions gets an axis for each."""
    for node in list(graph.walk()):
        if not node.op.startswith("BatchMatMul") or node.attribute("adj_x"):
            continue
        (folded, other), reader = node.inputs, sole_reader(node.outputs[0])
        if folded.op != "Reshape" or not reader or reader.op != "Reshape" or other.rank != 4:
            continue
        x, y, product = folded.inputs[0], reader.outputs[0], node.outputs[0]
        if not (x.shape and y.shape and x.rank == y.rank == 5 and x.dtype == y.dtype):
            continue
        _, heads, group, length, depth = x.shape
        if not (heads and group and length and depth and y.shape[4]):
            continue
        is_folded = (folded.shape or ())[1:] == (heads, group * length, depth)
        is_unfolded = y.shape[1:4] == x.shape[1:4] and (product.shape or ())[3:] == y.shape[4:]
        if is_folded and is_unfolded:
            adjoint = node.attribute("adj_y")
            emit = functools.partial(_multiply_groups, adjoint)
            equation = f"abcde,ab{'fe' if adjoint else 'ef'}->abcdf"
            y.replace(
                node.graph.call("Einsum", emit, [x, other], y.dtype, y.shape, equation=equation)
            )
