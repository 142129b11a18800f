"""Chooses what `quantize` turns into int8, with no examples to go by.

A product quantises each row of its input as it comes. So it needs features of similar scale, and
readers that can bear about 1% of noise. A layer stays float where the graph or the weights put
either in doubt, or where it is too small to gain. Each `_why_...` function gives such a reason for
the report, or None. Where only a few features are out of scale, `_equalise` evens them out.

A value is called raw if its features come from the model's inputs through no layer, so that nothing
has set their scales.
"""

from __future__ import annotations

import collections
import dataclasses
import functools

import numpy as np

from tf_blocksparse.graph._context import Context
from tf_blocksparse.graph.ir import build, stock_ops
from tf_blocksparse.graph.ir.constants import Array, Constant
from tf_blocksparse.graph.ir.graph import Graph, Node, Value
from tf_blocksparse.graph.ir.operations import Linear, Lookup, Norm
from tf_blocksparse.graph.rules import algebra
from tf_blocksparse.graph.rules.epilogues import through_reshapes
from tf_blocksparse.layouts._tiling import INT8_LIMIT, TILE

_FEWEST_INPUTS = 32  # under that, a product's time goes on quantising
# A convolution gains only with this many weights for each of its input and output channels. It was
# measured on AVX2, where int8 gains least.
_FEWEST_WEIGHTS_A_CHANNEL = 50
# Fewer raw inputs than this are likely to be a table's columns, each in units of its own.
_FEWEST_RAW_INPUTS = 128
# Leaving a product in float costs little if it has at most this share of all products' weights.
_SMALL_SHARE = 0.1
# A ratio above this shows uneven scales. It is applied to the rows and the bias of a product of raw
# inputs, and to the mean that a batch norm removes.
_UNEVEN = 3
_HUGE_GAIN = 4  # times the median of a norm's gains
_OUTLYING_ROW = 32  # times the median size of a weight's rows
# A product stays float if it has at most `_MOST_CHOICES` outputs and a choice is made from it, or
# at most `_MOST_CLASSES` and a softmax or a sigmoid follows. A product onto a vocabulary has more,
# and is worth quantising because it takes most of the time.
_MOST_CHOICES, _MOST_CLASSES = 1024, 256
_FEWEST_ROWS = 2048  # of an embedding that is worth quantising
_MOST_TABLE_ERROR = 0.05  # relative, in any column of an embedding

_CHOICES = (
    *("ArgMax", "ArgMin", "Bucketize", "Ceil", "Floor", "FloorDiv", "FloorMod", "Round", "Sign"),
    *("TopKV2", *stock_ops.COMPARISONS),
)
# These turn noise on a small value, or on a large angle, into a large error.
_MAGNIFYING = ("Cos", "Inv", "Log", "Log1p", "Reciprocal", "Rsqrt", "Sin", "Tan")
# After these, features have a scale that the model set.
_BOUNDED = ("Attention", "Sigmoid", "Softmax", "Tanh")
_LAYERS = ("Conv2D", "Conv3D", "DepthwiseConv2dNative", "GatherV2")


def choose_precisions(graph: Graph, context: Context) -> None:
    if context.int8 is None:
        return
    nodes = list(graph.walk())
    products = {
        node: node.operation
        for node in nodes
        if isinstance(node.operation, Linear) and _has_int8_form(node.operation, context.target)
    }
    distinct_sizes = {each.weight.key: each.weight.size for each in products.values()}
    total = sum(distinct_sizes.values())
    magnified, raw = _magnified_values(nodes), _raw_values(graph, nodes)
    readers: dict[tuple[Graph, Value], list[Node]] = collections.defaultdict(list)
    for node in nodes:
        if isinstance(node.operation, Lookup):
            table = node.operation.table
            _choose(node, table, "embedding", _why_table_stays(table, context), context)
        elif linear := products.get(node):
            reason = _why_output_needs_float(node, linear, magnified)
            if not reason and node.inputs[0] in raw:
                reason = _why_raw_input_needs_float(node, linear, total, context)
            kind = "convolution" if linear.window else "product"
            is_int8 = _choose(node, linear.weight, kind, reason, context)
            if is_int8 and linear.kind == "product":
                readers[node.graph, node.inputs[0]].append(node)
    for (own, x), group in readers.items():
        _equalise(own, x, group, context)


def _has_int8_form(linear: Linear, target: str) -> bool:
    return not linear.is_depthwise and not (linear.window and target == "gpu")


def _choose(node: Node, weight: Constant, kind: str, reason: str | None, context: Context) -> bool:
    """Sets the node's precision: float if there is a `reason`. Returns whether it may be int8."""
    assert context.int8 and isinstance(node.operation, Linear | Lookup)
    precision = "float" if reason else context.int8.precision(weight, node.name)
    node.operation = dataclasses.replace(node.operation, precision=precision)
    if precision == "float":
        reason = reason or "the tolerance demands it"
        context.notes.left(f"{kind}: stays float, as {reason}", node.name)
    return precision != "float"


def _magnified_values(nodes: list[Node]) -> set[Value]:
    """The values that reach a `_MAGNIFYING` op or a divisor before their noise is evened out."""
    found: set[Value] = set()
    for node in reversed(nodes):
        stops = node.type in (*_BOUNDED, *stock_ops.REDUCTIONS, "Exp", "Norm", "Sizes")
        if node.type in _MAGNIFYING or (not stops and not found.isdisjoint(node.outputs)):
            found.update(x for x in node.inputs if x.dtype.is_floating)
        elif node.type in stock_ops.DIVISIONS:
            found.add(node.inputs[1])
    return found


def _raw_values(graph: Graph, nodes: list[Node]) -> set[Value]:
    """The values with features that come from outside, in any units, through no layer."""
    found = set(graph.arguments)
    for node in nodes:
        data = [x for x in node.inputs if x.dtype.is_floating and not x.constant]
        are_raw = [x in found for x in data]
        has_weights = node.type in _LAYERS and any(x.constant for x in node.inputs[:2])
        if node.type in (*_BOUNDED, "Linear", "Lookup", "OneHot") or has_weights:
            continue
        if not data and any(x.dtype.is_floating for x in node.inputs):  # such as a class token
            continue
        # A node with no float input, such as a parser or a cast, brings features from outside.
        is_raw = any(are_raw) if node.type in ("ConcatV2", "Pack") else all(are_raw)
        if is_raw or node.type in ("Log", "Log1p"):
            found.update(node.outputs)
    return found


def _why_output_needs_float(node: Node, linear: Linear, magnified: set[Value]) -> str | None:
    *_, inputs, outputs = linear.weight.shape
    has_few_inputs = _is_thin(linear) if linear.window else inputs < _FEWEST_INPUTS
    if outputs < TILE or has_few_inputs:
        return "it is too small to gain"
    if node.outputs[0] in magnified:
        return "a logarithm, a reciprocal or an angle would magnify its errors"
    if outputs <= _MOST_CHOICES and _decides(node.outputs[0], is_narrow=outputs <= _MOST_CLASSES):
        return "a choice is made from it, as from a router's"
    offsets = _standardisation_after(node)
    if offsets is not None and np.sqrt(np.mean(offsets**2)) > _UNEVEN:
        return "its results vary little about a large mean, which a batch norm removes"
    return None


def _is_thin(convolution: Linear) -> bool:
    """Whether quantising each position and scaling its results would take more than int8 saves."""
    *_, inputs, outputs = convolution.weight.shape
    moved = inputs * convolution.groups + outputs
    return convolution.weight.size < _FEWEST_WEIGHTS_A_CHANNEL * moved


def _decides(value: Value, is_narrow: bool, depth: int = 8) -> bool:
    """Whether a discrete choice is made from the value, within so many ops.

    If the value `is_narrow`, a softmax or a sigmoid counts too.
    """
    for node in value.data_readers:
        truncates = node.type == "Cast" and not node.outputs[0].dtype.is_floating
        classifies = is_narrow and node.type in ("Sigmoid", "Softmax")
        if truncates or classifies or node.type in _CHOICES:
            return True
        passes_on = depth and not node.operation and node.type not in stock_ops.CONTRACTIONS
        if passes_on and any(_decides(y, is_narrow, depth - 1) for y in node.outputs):
            return True
    return False


def _standardisation_after(node: Node) -> Array | None:
    """The offsets of a batch norm or the like that follows the node, if one does.

    They show each output's mean, in units of its spread.
    """
    if isinstance(node.operation, Linear) and node.operation.standardising_offset:
        return node.operation.standardising_offset.array()
    (linear_term,) = algebra.X.terms
    for _, form in algebra.Region(through_reshapes(node.outputs[0]), by_row=True).results():
        if form.terms.keys() == {linear_term, algebra.ONE} and np.ndim(form.terms[algebra.ONE]):
            return np.asarray(form.terms[algebra.ONE])
    return None


def _why_raw_input_needs_float(
    node: Node, linear: Linear, total: int, context: Context
) -> str | None:
    """`total` is the number of weights in all the model's products."""
    is_tabular = linear.weight.shape[-2] < _FEWEST_RAW_INPUTS and linear.weight.size < total
    if is_tabular or linear.weight.size <= _SMALL_SHARE * total:
        return "it is a small one on the model's own inputs, whose scales are not known"
    if _standardisation_after(node) is not None:
        return "a batch norm after it hides the scales of the model's own inputs"
    rows = _row_sizes(linear.weight, context)
    ratios = rows[rows > 0] / np.median(rows[rows > 0]) if rows.any() else np.ones(1)
    # `reach` is how large an output gets from inputs of size one. A bias far above that is there to
    # cancel inputs that are far from zero.
    reach = np.sqrt(np.sum(rows**2))
    is_offset = linear.bias and np.sqrt(np.mean(linear.bias.array() ** 2)) > _UNEVEN * reach
    if max(ratios.max(), 1 / ratios.min()) > _UNEVEN or is_offset:
        return "its weights show that the model's own inputs differ in scale"
    return None


def _row_sizes(weight: Constant, context: Context) -> Array:
    """The root mean square of each input's weights."""

    def measure() -> Array:
        values = weight.as_float32().array().reshape(-1, *weight.shape[-2:])
        squares = np.einsum("gij,gij->i", values, values) / (weight.size / weight.shape[-2])
        return np.asarray(np.nan_to_num(np.sqrt(squares), posinf=0))

    return context.store.once(("row sizes", weight.key), measure)


def _why_table_stays(table: Constant, context: Context) -> str | None:
    if table.shape[0] < _FEWEST_ROWS or table.shape[1] < 8:
        return "it is too small to gain"
    if context.target == "gpu":
        return "it is on a GPU"
    error = context.store.once(("table error", table.key), lambda: _worst_column_error(table))
    return None if error <= _MOST_TABLE_ERROR else "its columns differ in scale, or are not finite"


def _worst_column_error(table: Constant) -> float:
    """The largest relative error of any column, if each row has one int8 scale.

    It is estimated from a sample of the rows.
    """
    values = table.array()
    if not np.isfinite(values).all():
        return np.inf
    sample = values[:: max(1, len(values) // _FEWEST_ROWS)].astype(np.float64)
    sample = sample[sample.any(1)]
    if not len(sample):
        return 0.0
    # With a scale of a 127th of each row's peak, rounding leaves this much noise.
    noise = 1 / INT8_LIMIT / np.sqrt(12)
    columns = np.sqrt(np.mean((sample / abs(sample).max(1, keepdims=True)) ** 2, 0))
    return float(noise / columns[columns > 0].min())


def _equalise(graph: Graph, x: Value, nodes: list[Node], context: Context) -> None:
    """Moves scale from the few huge features of `x` into the weights of the products that read it.

    This is SmoothQuant (Xiao et al., 2023), with a norm's gains and the weights' rows in the place
    of calibration data. The factors are powers of two, which round nothing.
    """
    products = [node.operation for node in nodes if isinstance(node.operation, Linear)]
    factors = _factors_from_gains(x, products[0].weight.shape[0])
    rows = functools.reduce(np.maximum, (_row_sizes(each.weight, context) for each in products))
    factors *= _factors_from_rows(rows * factors)
    if x.dtype.size < 4:
        factors = factors.clip(2.0**-6, 2.0**6)  # 16 bits have little range to spare
    if (factors == 1).all():
        return
    scaled = build.elementwise(graph, "Mul", x, build.constant(1 / factors, x.dtype))
    column = Constant.of(factors[:, None], x.dtype)
    for node, linear in zip(nodes, products, strict=True):
        weight = linear.weight.derive("Mul", None, linear.weight.shape, np.multiply, [column])
        if context.int8:
            context.int8.sources[weight.key] = linear.weight.key
        node.inputs[0], node.operation = scaled, dataclasses.replace(linear, weight=weight)
    context.notes.gained("features of unusual scale: evened out for int8")


def _factors_from_gains(x: Value, width: int) -> Array:
    """What to divide each feature by, if `x` comes from a norm with some huge gains."""
    while x.node and x.node.type in ("Cast", "Identity", "Reshape", "StridedSlice"):
        x = x.inputs[0]
    norm = x.node.operation if x.node and x is x.node.outputs[0] else None
    if not isinstance(norm, Norm) or norm.gain.size != width:
        return np.ones(width)
    gains = abs(norm.gain.array().astype(np.float64))
    if not 0 < (median := np.median(gains)) < gains.max() / _HUGE_GAIN:
        return np.ones(width)
    # The square root of each gain's excess moves into the weights.
    return np.asarray(2 ** np.round(np.log2(np.clip(gains / median, 1, 64)) / 2))


def _factors_from_rows(rows: Array) -> Array:
    """What to divide each feature by, from the sizes of the weights' rows.

    A feature whose weights are tiny is likely to be huge, and the other way round.
    """
    if not rows.any():
        return np.ones(len(rows))
    ratios = np.where(rows > 0, np.median(rows[rows > 0]) / np.where(rows > 0, rows, 1), 1)
    is_outlier = (ratios > _OUTLYING_ROW) | (ratios < 1 / _OUTLYING_ROW)
    return np.where(is_outlier, 2 ** np.round(np.log2(ratios)).clip(-40, 40), 1)
