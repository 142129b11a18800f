"""Packs a weight in the form that is fastest on the target.

There are two forms. `Tiles` are the 16 by 16 tiles of the packed kernels, in float or in int8,
without the tiles that are all zeros. `Blocks` are the weights of the block-sparse ops, with a
layout. Where neither would be faster, the weight stays as it is, for a stock op.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Hashable
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from tf_blocksparse import _internals
from tf_blocksparse.graph._context import Context
from tf_blocksparse.graph.ir.constants import Array, Constant
from tf_blocksparse.graph.ir.graph import Graph
from tf_blocksparse.graph.ir.operations import Linear
from tf_blocksparse.graph.lowering.moments import input_moments
from tf_blocksparse.graph.rules.images.windows import convolution_of
from tf_blocksparse.layouts import BlockLayout
from tf_blocksparse.layouts._rounding import round_to_int8_grid
from tf_blocksparse.layouts._tiling import TILE, Tiling, tile_matrix
from tf_blocksparse.ops._payoff import why_dense_is_faster

# By a block's side, the density up to which `conv` may beat cuDNN, which fuses more.
_CONVOLUTION_BREAK_EVEN = {32: 0.6, 16: 0.5}


class Tiles(NamedTuple):
    """A weight as `prepack` would give it."""

    tiling: Tiling
    values: Constant
    scales: Constant | None

    @property
    def is_dense(self) -> bool:
        return bool(self.tiling.count == self.tiling.grid.size)

    @property
    def description(self) -> str:
        """For the report."""
        precision = " as int8" if self.scales else ""
        return f"packed{precision}{'' if self.is_dense else ', without its zero blocks'}"


class Blocks(NamedTuple):
    layout: BlockLayout
    values: Constant
    description: str


def as_tensor_constant(key: Hashable, values: Any) -> Constant:
    """A constant that holds the values in a tensor, whose memory a variable can then share."""
    with _internals.eagerly():
        tensor = tf.convert_to_tensor(values)
    return Constant(key, tensor.dtype, tuple(tensor.shape), lambda: tensor)


def _key(linear: Linear) -> Hashable:
    return "packed", linear.weight.key, linear.kind, linear.precision, linear.groups


def pack_int8_convolutions(graph: Graph, context: Context) -> None:
    """Packs those whose inputs' moments can be estimated, ahead of the other weights."""
    waiting = {}
    for node in graph.walk():
        if (linear := convolution_of(node)) and linear.precision != "float" and linear.groups == 1:
            in_int8 = dataclasses.replace(linear, precision="int8")
            if not context.store.has_made(_key(in_int8)):
                waiting[node] = in_int8
    for node, moments in input_moments(graph, waiting) if waiting else ():
        pack(waiting[node], context, moments)


def pack(linear: Linear, context: Context, moments: Array | None = None) -> Tiles | Blocks | str:
    """The packed weight, or the reason to leave it as it is.

    `moments` guide the rounding of an int8 kernel, as `round_to_int8_grid` describes.
    """
    key, is_int8 = _key(linear), linear.precision == "int8"

    def make() -> Tiles | Blocks | str:
        values, on_gpu = linear.weight.array(), context.target == "gpu"
        if not np.isfinite(values).all():
            return "its weights are not finite"
        with _internals.eagerly():
            if linear.kind == "convolution" and on_gpu:
                return _pack_convolution_for_gpu(key, values, linear.groups)
            if linear.kind == "convolution":
                kernel = round_to_int8_grid(values, moments) if is_int8 else values
                return _tiles(key, *tile_matrix(_matrix_of_kernel(kernel, linear.groups)), is_int8)
            if on_gpu and linear.kind == "product":
                return _pack_for_gpu(key, values, is_int8)
            return _pack_matrix(key, values, is_int8)

    return context.store.once(key, make)


def pack_in_tiles(matrix: Constant, is_int8: bool, context: Context) -> Tiles:
    """For an op that takes no other form."""
    key = "tiles", matrix.key, is_int8

    def make() -> Tiles:
        with _internals.eagerly():
            return _tiles(key, *tile_matrix(matrix.array()), is_int8)

    return context.store.once(key, make)


def _tiles(key: Hashable, tiling: Tiling, tiles: Array, is_int8: bool) -> Tiles:
    if not is_int8:
        return Tiles(tiling, as_tensor_constant(key, tiles), None)
    codes, scales = tiling.quantize(tiles)
    return Tiles(
        tiling, as_tensor_constant(key, codes), as_tensor_constant((key, "scales"), scales)
    )


def _blocks(key: Hashable, layout: BlockLayout, values: Array, description: str) -> Blocks:
    return Blocks(layout, as_tensor_constant(key, layout.pack(values)), description)


def _pack_matrix(key: Hashable, values: Array, is_int8: bool) -> Tiles | Blocks:
    tiling, tiles = tile_matrix(values)
    density = tiling.count / tiling.grid.size
    # Where even the tiles that are kept are half empty, smaller blocks may pay.
    if not is_int8 and values.ndim == 2 and np.count_nonzero(tiles) < density * values.size / 2:
        for side in 8, 4:
            layout = BlockLayout.from_dense(values, side)
            # The blocks must beat the tiles, which skip zeros too. So they are judged as a layout
            # whose density is theirs relative to that of the tiles.
            relative = BlockLayout.random(values.shape, side, min(1.0, layout.density / density))
            if why_dense_is_faster(relative, on_gpu=False) is None:
                return _blocks(key, layout, values, f"packed in blocks of {side}")
    return _tiles(key, tiling, tiles, is_int8)


def _pack_for_gpu(key: Hashable, values: Array, is_int8: bool) -> Tiles | Blocks | str:
    """On a GPU, a product is faster in large blocks than in tiles. Only int8 needs tiles."""
    for side in (TILE,) if is_int8 else (64, 32, 16, 8):
        layout = BlockLayout.from_dense(values, side)
        if why_dense_is_faster(layout, on_gpu=True) is None:
            if is_int8:
                return _tiles(key, *tile_matrix(values), is_int8)
            return _blocks(key, layout, values, f"in blocks of {side}")
    return "cuBLAS is estimated to be faster at its density"


def _matrix_of_kernel(kernel: Array, groups: int) -> Array:
    """The kernel as `[taps * channels, outputs]`, with its groups on the diagonal between zeros."""
    *_, inputs, outputs = kernel.shape
    if groups == 1:
        return kernel.reshape(-1, outputs)
    by_group = kernel.reshape(-1, inputs, groups, outputs // groups)
    matrix = np.zeros((len(by_group), groups, *by_group.shape[1:]), kernel.dtype)
    for group in range(groups):
        matrix[:, group, :, group] = by_group[:, :, group]
    return matrix.reshape(-1, outputs)


def _pack_convolution_for_gpu(key: Hashable, values: Array, groups: int) -> Blocks | str:
    if groups == 1:
        for side, break_even in _CONVOLUTION_BREAK_EVEN.items():
            layout = BlockLayout.from_dense(values, side)
            if layout.density <= break_even and why_dense_is_faster(layout, on_gpu=True) is None:
                return _blocks(key, layout, values, "made sparse")
    return "cuDNN is estimated to be faster at its density"
