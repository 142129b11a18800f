"""Whether what reads a layer's result can bear the noise of int8."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from tf_blocksparse.graph.ir import stock_ops
from tf_blocksparse.graph.ir.constants import Array
from tf_blocksparse.graph.ir.graph import Node, Value
from tf_blocksparse.graph.ir.operations import Linear
from tf_blocksparse.graph.rules import algebra
from tf_blocksparse.graph.rules.epilogues import activation_of, through_reshapes

# A product stays float if it has at most `_MOST_CHOICES` outputs and a choice is made from it, or
# at most `_MOST_CLASSES` and a softmax or a sigmoid follows. A product onto a vocabulary has more,
# and is worth quantising because it takes most of the time.
_MOST_CHOICES, _MOST_CLASSES = 1024, 256
_LARGE_MEAN = 3  # in units of the spread about it

_CHOICES = (
    *("ArgMax", "ArgMin", "Bucketize", "Ceil", "Floor", "FloorDiv", "FloorMod", "Round", "Sign"),
    *("TopKV2", *stock_ops.COMPARISONS),
)
# These turn noise on a small value, or on a large angle, into a large error.
_MAGNIFYING = (
    *("Cos", "Digamma", "Inv", "Lgamma", "Log", "Log1p", "Reciprocal", "Rsqrt", "Sin", "Tan"),
)
_MAGNIFYING_THE_SECOND = (*stock_ops.DIVISIONS, "DivNoNan", "Xdivy", "Xlog1py", "Xlogy")
# These give NaN if noise takes a value past the edge of their domain.
_WITH_AN_EDGE = ("Acos", "Acosh", "Asin", "Atanh", "Sqrt")
_MAGNITUDES = ("Abs", "EuclideanNorm", "L2Loss", "Square")
# After these, features have a scale that the model set.
BOUNDED = ("Attention", "Recurrence", "Sigmoid", "Softmax", "Tanh")
_AVERAGING = (*stock_ops.REDUCTIONS, "Attention", "Norm", "Sizes", "Softmax")


class Readers:
    """`raw` holds the values that come from the model's inputs through no layer."""

    def __init__(self, nodes: list[Node], raw: set[Value]) -> None:
        evening_out = (*_AVERAGING, *BOUNDED, "Exp")
        self._magnified = _reaching(nodes, _magnified_inputs, evening_out)

        def spread_of_channel(node: Node) -> list[Value]:
            """An instance norm divides by that."""
            is_divisor = _is_mean_of_each_channel(node) and node.outputs[0] in self._magnified
            return node.inputs if is_divisor else []

        self._normalised = _reaching(nodes, spread_of_channel, (*evening_out, "Linear"))
        # Only the last layer can take a value past an edge, and not through these.
        away_from_edges = (*evening_out, *_MAGNITUDES, "Linear", "Softplus")
        self._magnified |= _reaching(nodes, _inputs_with_an_edge, away_from_edges)
        measured = _reaching(nodes, _inputs_of_magnitude, (*evening_out, "Linear"))

        def compared_with_raw(node: Node) -> list[Value]:
            """An autoencoder's anomaly score is such a distance."""
            is_distance = node.type == "SquaredDifference" or (
                node.type == "Sub" and node.outputs[0] in measured
            )
            return node.inputs if is_distance and not raw.isdisjoint(node.inputs) else []

        self._reconstructions = _reaching(nodes, compared_with_raw, _AVERAGING)

    def why_lookup_needs_float(self, node: Node) -> str | None:
        return self._why_needs_float(node, decides=False)

    def why_product_needs_float(self, node: Node, linear: Linear) -> str | None:
        y, outputs = node.outputs[0], linear.weight.shape[-1]
        if y in self._normalised:
            return "an instance norm would magnify its errors wherever an input has little contrast"
        decides = outputs <= _MOST_CHOICES and _decides(y, is_narrow=outputs <= _MOST_CLASSES)
        return self._why_needs_float(node, decides)

    def _why_needs_float(self, node: Node, decides: bool) -> str | None:
        if node.outputs[0] in self._magnified:
            return "a logarithm, a root, a reciprocal or an angle would magnify its errors"
        if node.outputs[0] in self._reconstructions:
            return "the model measures its distance from an input, which may be less than the noise"
        if decides:
            return "a choice is made from it, as from a router's"
        offsets = standardisation_after(node)
        if offsets is not None and np.sqrt(np.mean(offsets**2)) > _LARGE_MEAN:
            return "its results vary little about a large mean, which a batch norm removes"
        return None


def _reaching(
    nodes: list[Node], sensitive_inputs: Callable[[Node], list[Value]], stops: tuple[str, ...]
) -> set[Value]:
    """The values that reach a sensitive input of some node, through none of the types `stops`."""
    found: set[Value] = set()
    for node in reversed(nodes):
        passes_on = node.type not in stops and not found.isdisjoint(node.outputs)
        inputs = node.inputs if passes_on else sensitive_inputs(node)
        found.update(x for x in inputs if x.dtype.is_floating)
    return found


def _is_mean_of_each_channel(node: Node) -> bool:
    """Whether it is a mean over positions, which mixes no channels."""
    if node.type != "Mean" or (x := node.inputs[0]).rank < 3:
        return False
    axes = stock_ops.axes_of(node.inputs[1], x.rank) or ()
    return 1 in axes and (x.rank - 1 not in axes or x.axes[-1] == 1)


def _magnified_inputs(node: Node) -> list[Value]:
    if node.type in _MAGNIFYING:
        return node.inputs
    return node.inputs[1:] if node.type in _MAGNIFYING_THE_SECOND else []


def _inputs_with_an_edge(node: Node) -> list[Value]:
    is_root = node.type == "Pow" and (node.inputs[1].scalar() or 1) < 1
    return node.inputs if is_root or node.type in _WITH_AN_EDGE else []


def _inputs_of_magnitude(node: Node) -> list[Value]:
    is_square = node.type in ("Mul", *stock_ops.CONTRACTIONS) and len(set(node.inputs)) == 1
    return node.inputs if is_square or node.type in (*_MAGNITUDES, "Pow") else []


def _decides(value: Value, is_narrow: bool, depth: int = 8) -> bool:
    """Whether a discrete choice is made from the value, within so many ops.

    If the value `is_narrow`, a softmax or a sigmoid counts too.
    """
    if activation := activation_of(value):  # The sigmoid in a silu chooses nothing.
        value = activation[1]
    for node in value.data_readers:
        truncates = node.type == "Cast" and not node.outputs[0].dtype.is_floating
        classifies = is_narrow and node.type in ("Sigmoid", "Softmax")
        if truncates or classifies or node.type in _CHOICES:
            return True
        passes_on = depth and not node.operation and node.type not in stock_ops.CONTRACTIONS
        if passes_on and any(_decides(y, is_narrow, depth - 1) for y in node.outputs):
            return True
    return False


def standardisation_after(node: Node) -> Array | None:
    """The offsets of a batch norm or the like that follows the node, if one does.

    They show each output's mean, in units of its spread.
    """
    if isinstance(node.operation, Linear) and node.operation.standardising_offset:
        return node.operation.standardising_offset.array()
    (linear_term,) = algebra.X.terms
    y = through_reshapes(node.outputs[0])
    for _, form in algebra.Region(y, algebra.last_axis_of(y)).results():
        if form.terms.keys() == {linear_term, algebra.ONE} and np.ndim(form.terms[algebra.ONE]):
            return np.asarray(form.terms[algebra.ONE])
    return None
