"""Saves passes over an image, by giving elementwise work to our convolutions on the CPU.

There are five rewrites:

- A batch norm that follows no convolution becomes a depthwise convolution of one tap, together with
  its activation.
- A convolution takes in the residual sum after it, and that sum's activation.
- A convolution takes in the squeeze-and-excitation gains that multiply its input.
- A convolution takes in the leaky relu or the PReLU after it.
- A depthwise convolution takes in the 1 x 1 convolution that expands its input.
"""

from __future__ import annotations

import dataclasses

import numpy as np
import tensorflow as tf

from tf_blocksparse.graph._context import Context
from tf_blocksparse.graph.ir import build
from tf_blocksparse.graph.ir.constants import Array, Constant
from tf_blocksparse.graph.ir.graph import Graph, Node, Value
from tf_blocksparse.graph.ir.operations import Linear, Window
from tf_blocksparse.graph.rules import affine, algebra, simplify
from tf_blocksparse.graph.rules.epilogues import activation_of, replace_with_epilogue
from tf_blocksparse.graph.rules.images import windows

# `(x - mean) * scale` is exact near the mean, and `x * scale + offset` is not. The difference is
# harmless up to a mean as large as a pixel's value.
_LARGEST_MEAN = 256


def fuse(graph: Graph, context: Context) -> None:
    if context.target != "cpu" or not any(map(windows.window_of, graph.walk())):
        return
    simplify.tidy(graph, context)  # for the sizes that the rules before this have proved equal
    graph.refresh()
    images = windows.images_in(graph)
    taken: set[Node] = set()
    for node in list(graph.walk()):
        if node not in taken and (x := next((x for x in node.inputs if x in images), None)):
            taken.update(_scale_in_one_pass(x, node, images))
    graph.refresh()
    for node in list(graph.walk()):
        if node.op in ("Add", "AddN", "AddV2") and len(node.inputs) == 2:
            _take_residual(node)
        elif windows.convolution_of(node):
            _take_gains(node)
    graph.refresh()
    for node in list(graph.walk()):
        _take_sloped_activation(node)


def take_expansions(graph: Graph, context: Context) -> None:
    for node in list(graph.walk()) if context.target == "cpu" else ():
        depthwise = windows.convolution_of(node)
        if not (depthwise and _is_usual_depthwise(depthwise)):
            continue
        x = node.inputs[0]
        expansion = windows.convolution_of(x.node)
        is_free = x.graph is node.graph and x.readers == [node] and x.dtype == tf.float32
        if expansion and is_free and _expands(expansion):
            fused = dataclasses.replace(depthwise, expansion=expansion)
            node.outputs[0].replace(windows.apply(node.graph, fused, x.inputs, node.name))


def _is_usual_depthwise(linear: Linear) -> bool:
    """Whether the CPU's kernel for both convolutions together takes these filters."""
    window = linear.window
    if not (window and linear.is_depthwise) or linear.weight.shape[-1] != linear.groups:
        return False
    is_plain = window.dilations[-1] == 1 and window.strides[-1] <= 2
    return window.rank == 2 and window.taps[-1] in (3, 5, 7) and is_plain


def _expands(linear: Linear) -> bool:
    """Whether it is a plain 1 x 1 convolution in float that at least doubles the channels."""
    window, (*_, inputs, outputs) = linear.window, linear.weight.shape
    assert window
    is_pointwise = set(window.taps) == set(window.strides) == {1} and not window.has_pads
    is_plain = linear.groups == 1 and not linear.has_gains and not linear.has_residual
    return is_pointwise and is_plain and linear.precision == "float" and outputs >= 2 * inputs


def _takes_operands(linear: Linear | None) -> bool:
    """Whether our op for this convolution can take gains and a residual."""
    return linear is not None and not linear.is_depthwise


def _take_residual(addition: Node) -> None:
    """A convolution among the terms takes in the other term, and the sum's activation."""
    for y, other in addition.inputs, addition.inputs[::-1]:
        linear, node = windows.convolution_of(y.node), y.node
        if not (node and linear and _takes_operands(linear)) or node.graph is not addition.graph:
            continue
        is_free = not linear.activation and not linear.has_residual and y.readers == [addition]
        if not (is_free and windows.have_one_shape(y, other)):
            continue
        activation, result = activation_of(addition.outputs[0]) or (None, addition.outputs[0])
        if result.graph is not node.graph:
            activation, result = None, addition.outputs[0]
        fused = dataclasses.replace(linear, has_residual=True, activation=activation)
        result.replace(windows.apply(node.graph, fused, [*node.inputs, other], node.name))
        return


def _take_gains(node: Node) -> None:
    """The convolution takes in a gain for each channel of each image that multiplies its input."""
    linear, product = windows.convolution_of(node), node.inputs[0]
    if not (linear and _takes_operands(linear)) or product.op != "Mul":
        return
    for x, gains in product.inputs, product.inputs[::-1]:
        if x.rank != product.rank or gains.constant or set(product.readers) != {node}:
            continue
        batch, *sizes, channels = x.axes
        if gains.shape == (batch, *[1] * len(sizes), channels):
            inputs = [x, build.reshape(node.graph, gains, (batch, channels))]
            fused = dataclasses.replace(linear, has_gains=True)
            node.outputs[0].replace(windows.apply(node.graph, fused, inputs, node.name))
            return


def _take_sloped_activation(node: Node) -> None:
    """The convolution takes in a leaky relu or a PReLU."""
    linear = windows.convolution_of(node)
    if not linear or linear.activation or not (found := _sloped_activation_of(node.outputs[0])):
        return
    activation, slopes, result = found
    if result.graph is node.graph:
        each = Constant.of(np.broadcast_to(slopes, linear.weight.shape[-1]), tf.float32)
        fused = dataclasses.replace(linear, activation=activation, slopes=each)
        replace_with_epilogue(
            node.outputs[0], result, windows.apply(node.graph, fused, node.inputs, node.name)
        )


def _sloped_activation_of(x: Value) -> tuple[str, Array | float, Value] | None:
    """The name, the slopes and the result of such an activation, if nothing else reads `x`."""
    if (reader := x.sole_reader) and reader.op == "LeakyRelu":
        return "leaky_relu", reader.attribute("alpha"), reader.outputs[0]
    region = algebra.Region(x, algebra.last_axis_of(x))
    positive, negative = algebra.relu(algebra.X), algebra.relu(algebra.X * -1)
    (negative_term,) = negative.terms
    for y, form in region.results():
        slopes = -form.terms.get(negative_term, 0)
        is_prelu = np.any(slopes) and form.matches(positive - negative * slopes, 0)
        if is_prelu and y.dtype == x.dtype and region.is_private(y):
            # Written with `maximum`, it has the same values but another gradient at zero.
            has_maximum = any(each.op == "Maximum" for each in region.behind(y))
            return None if has_maximum else ("prelu", slopes, y)
    return None


def _scale_in_one_pass(x: Value, first: Node, images: set[Value]) -> list[Node]:
    """Makes a depthwise convolution of the scales and offsets from `first` on.

    Returns the nodes that it replaced.
    """
    channels = x.axes[-1]
    # 16-bit filters would round the scale, and the offset would no longer cancel the mean.
    if x.dtype != tf.float32 or not isinstance(channels, int) or not channels:
        return []
    found = affine.after(x, channels, first, through_reshapes=False)
    if found.scale is None or found.offset is None or found.largest_mean > _LARGEST_MEAN:
        return []
    activation, result = activation_of(found.result) or (None, found.result)
    if result.graph is not first.graph:
        return []
    y = _scaled(first.graph, x, found, activation, first.name)
    result.replace(y)
    images.add(y)
    return found.nodes


def _scaled(
    graph: Graph, x: Value, found: affine.ScaleAndOffset, activation: str | None, name: str
) -> Value:
    assert found.scale is not None and found.offset is not None
    window = Window.of_one_tap([1] * (x.rank - 2))
    weight = Constant.of(found.scale.reshape(*window.taps, 1, -1), x.dtype)
    bias = Constant.of(found.offset.astype(np.float32))
    statistics = None if found.statistics is None else Constant.of(found.statistics, tf.float32)
    linear = Linear(
        weight, bias, activation, window, groups=len(found.scale), statistics=statistics
    )
    return windows.apply(graph, linear, [x], name)
