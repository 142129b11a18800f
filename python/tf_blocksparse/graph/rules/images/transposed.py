"""On the CPU, a transposed convolution becomes a plain one whose outputs are then interleaved.

With a stride of 2, the even and the odd positions of the result each meet every other tap. Such a
set of positions is called a phase. One plain convolution computes all phases as its channels, as in
Shi et al.'s sub-pixel convolution (2016). A phase has zeros at the taps that it does not meet, and
packing drops those.

Pattern: one of `TRANSPOSED_CONVOLUTIONS` with a constant kernel, and any epilogue. Check: each size
of the result is the input's times the stride, plus a known number. Build: a `Linear`, a transpose,
and a slice if the result ends within a stride.
"""

from __future__ import annotations

import collections
import dataclasses
import functools
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from tf_blocksparse.graph._context import Context
from tf_blocksparse.graph.ir import build, sizes
from tf_blocksparse.graph.ir.constants import Array, Constant
from tf_blocksparse.graph.ir.graph import FLOATS, Graph, Node, Value
from tf_blocksparse.graph.ir.integers import linear_in
from tf_blocksparse.graph.ir.operations import Linear, Window
from tf_blocksparse.graph.ir.stock_ops import TRANSPOSED_CONVOLUTIONS
from tf_blocksparse.graph.rules import epilogues
from tf_blocksparse.graph.rules.images import windows
from tf_blocksparse.graph.rules.rule import NoMatch, Rule


class _Axis(NamedTuple):
    """Tap `t` adds input `i` to output `i * stride + t - crop`."""

    taps: int
    stride: int
    crop: int
    excess: int  # of the result's size over the input's times the stride

    @property
    def neighbours(self) -> range:
        """The inputs that the outputs from `i * stride` on read, relative to `i`."""
        first = -((self.taps - 1 - self.crop) // self.stride)
        return range(min(first, 0), (self.stride - 1 + self.crop) // self.stride + 1)

    @property
    def pads(self) -> tuple[int, int]:
        """Of the plain convolution."""
        return -self.neighbours[0], self.neighbours[-1] + math.ceil(self.excess / self.stride)

    def tap_table(self) -> Array:
        """`[neighbours, phases]`: the tap that joins the two, or `taps` where none does."""
        table = np.arange(self.stride) + self.crop - self.stride * np.c_[self.neighbours]
        return np.where((table >= 0) & (table < self.taps), table, self.taps)


class _Found(NamedTuple):
    node: Node
    axes: list[_Axis]
    linear: Linear  # with the original taps, and the epilogue
    result: Value


def _match(node: Node, context: Context) -> _Found | None:
    _, kernel, x = node.inputs
    y = node.outputs[0]
    if x.constant or not (weight := kernel.constant) or context.target != "cpu":
        return None
    if x.dtype not in FLOATS:
        raise NoMatch(f"it is in {x.dtype.name}")
    if windows.has_channels_first(node) or max(node.attribute("dilations")) > 1:
        raise NoMatch("it is transposed, and has dilations or its channels first")
    *taps, outputs, inputs = weight.shape
    window = windows.stock_window(node, taps, [1] * len(taps)) if x.rank == kernel.rank else None
    fits = y.rank == x.rank and (x.axes[-1:], y.axes[-1:]) == ((inputs,), (outputs,))
    if not (window and weight.size and fits):
        raise NoMatch("it is transposed, and its channels are not known or are in groups")
    axes = [_axis(window, i, _excess(node, i + 1, window.strides[i])) for i in range(window.rank)]
    weight = weight.transposed([*range(window.rank), window.rank + 1, window.rank])
    linear = Linear(weight, window=window)
    return _Found(node, axes, *epilogues.with_epilogue(linear, y, collections.Counter()))


def _excess(node: Node, axis: int, stride: int) -> int:
    """How much longer the result is along this axis than the input times the stride."""
    shape, _, x = node.inputs
    given, made = x.axes[axis], node.outputs[0].axes[axis]
    if isinstance(given, int) and isinstance(made, int):
        return made - given * stride
    found = linear_in(shape, (axis,), given) if shape.shape == (x.rank,) else None
    if not found or found[0] != stride:
        raise NoMatch("it is transposed, and its size does not follow from its input's")
    return found[1]


def _axis(window: Window, index: int, excess: int) -> _Axis:
    taps, stride = window.taps[index], window.strides[index]
    if window.pads is None:
        crop, is_valid = max(taps - stride - excess, 0) // 2, -stride < excess <= 0
    else:
        crop, after = window.pads[index]
        is_valid = taps - stride <= excess + crop + after < taps
    axis = _Axis(taps, stride, crop, excess)
    if not is_valid or min(axis.pads) < 0:
        raise NoMatch("it is transposed, and its size does not suit its taps")
    return axis


def _kernel_by_phase(axes: Sequence[_Axis], kernel: Array) -> Array:
    """`[*taps, inputs, outputs]` as `[*neighbours, inputs, phases * outputs]`."""
    rank = len(axes)
    kernel = np.pad(kernel, [(0, 1)] * rank + [(0, 0)] * 2)  # the zeros for "no tap"
    for index, axis in enumerate(axes):
        kernel = np.moveaxis(kernel.take(axis.tap_table(), index), index + 1, -2)
    return kernel.reshape(*kernel.shape[: rank + 1], -1)


def _by_phase(linear: Linear, axes: Sequence[_Axis]) -> Linear:
    """The plain convolution whose channels are `[*phases, outputs]`."""
    phases, ones = math.prod(axis.stride for axis in axes), (1,) * len(axes)
    taps = tuple(len(axis.neighbours) for axis in axes)
    *_, inputs, outputs = linear.weight.shape
    rearrange = functools.partial(_kernel_by_phase, axes)

    def repeated(vector: Constant | None) -> Constant | None:
        return vector and Constant.of(np.tile(vector.array(), phases))

    return dataclasses.replace(
        linear,
        weight=linear.weight.derive(
            "Phases", tuple(axes), (*taps, inputs, phases * outputs), rearrange
        ),
        window=Window(taps, ones, ones, tuple(axis.pads for axis in axes)),
        bias=repeated(linear.bias),
        standardising_offset=repeated(linear.standardising_offset),
        statistics=repeated(linear.statistics),
    )


def _interleaved(graph: Graph, y: Value, strides: Sequence[int]) -> Value:
    """Moves the phases from the channels to their positions."""
    batch, *positions, channels = y.axes
    rank, outputs = len(strides), sizes.divide(channels, math.prod(strides))
    assert isinstance(outputs, int)
    # The phases of the last axis already lie in order.
    if math.prod(strides[:-1]) > 1:
        y = build.reshape(graph, y, (batch, *positions, *strides[:-1], strides[-1] * outputs))
        pairs = [axis for index in range(1, rank + 1) for axis in (index, rank + index)]
        y = build.transpose(graph, y, [0, *pairs])
    spread = map(sizes.product, zip(positions, strides, strict=True))
    return build.reshape(graph, y, (batch, *spread, outputs))


def _cropped(graph: Graph, y: Value, ends: list[int]) -> Value:
    """Each end counts from the back, and one of zero keeps the whole axis."""
    bounds = map(build.constant, ([0] * y.rank, ends, [1] * y.rank))
    whole = sum(1 << axis for axis, end in enumerate(ends) if not end)
    return build.stock(graph, "StridedSlice", [y, *bounds], [None] * y.rank, end_mask=whole)


def _build(found: _Found, context: Context) -> None:
    node, axes, linear, result = found
    graph, old = node.graph, node.outputs[0]
    if linear.weight.op == "Scale":
        context.notes.gained("batch norm or other fixed scale: folded into the weights")
    context.notes.gained("transposed convolution: made a plain one")
    y = windows.apply(graph, _by_phase(linear, axes), node.inputs[2:], linear.weight.name)
    y = _interleaved(graph, y, [axis.stride for axis in axes])
    if any(ends := [0, *(-(-axis.excess % axis.stride) for axis in axes), 0]):
        y = _cropped(graph, y, ends)
    # The next layer's sizes were worked out from these symbols.
    y = build.stock(graph, "Identity", [y], old.axes)
    epilogues.replace_with_epilogue(old, result, y)


RULE = Rule(TRANSPOSED_CONVOLUTIONS, _match, _build)
