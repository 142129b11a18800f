"""Merges the products of one input, and packs each product in the form that pays best."""

from __future__ import annotations

import functools
import math
from collections.abc import Hashable
from typing import Any

import numpy as np
import tensorflow as tf

from tf_blocksparse.graph._fixed import Fixed, Store
from tf_blocksparse.graph._ir import Context, Graph, Node, Value
from tf_blocksparse.graph._products import Product, new_product, product_of
from tf_blocksparse.layouts import BlockLayout
from tf_blocksparse.layouts._tiling import TILE
from tf_blocksparse.models._payoff import why_dense_is_faster
from tf_blocksparse.ops._matmul import matmul
from tf_blocksparse.ops._packed import PackedWeights, prepack
from tf_blocksparse.reference._epilogue import activate


def merge_products(graph: Graph, context: Context) -> None:
    """Those that read the same input."""
    alike: dict[Any, list[Node]] = {}
    for node in graph.walk():
        if node.op == "Product" and product_of(node).shape[1] % TILE == 0:
            alike.setdefault((node.graph, node.inputs[0], product_of(node).activation), []).append(
                node
            )
    for (own, x, activation), nodes in alike.items():
        if len(nodes) < 2:
            continue
        parts = [product_of(node) for node in nodes]
        sizes, matrices = [part.shape[1] for part in parts], [part.matrix for part in parts]
        matrix = Fixed(tuple(each.key for each in matrices), functools.partial(_joined, matrices))
        biases = [
            np.zeros(n, np.float32) if p.bias is None else p.bias
            for p, n in zip(parts, sizes, strict=True)
        ]
        bias = np.concatenate(biases) if any(part.bias is not None for part in parts) else None
        y = new_product(
            own, x, Product(matrix, (parts[0].shape[0], sum(sizes)), bias, activation, parts)
        )
        split = Node(
            "Split", [y], own, emit=functools.partial(tf.split, num_or_size_splits=sizes, axis=-1)
        )
        for node in nodes:
            node.outputs[0].replace(split.give(y.dtype, node.outputs[0].shape))
        context.note(f"{len(nodes)} products of one input: merged")


def _joined(matrices: list[Fixed]) -> tf.Tensor:
    return tf.concat([matrix.tensor() for matrix in matrices], 1)


def _pack_for_gpu(values: Any, quantize: str | None) -> tuple[PackedWeights | None, str]:
    """There large blocks are faster as they are. int8 has only tiles."""
    for side in (TILE,) if quantize else (64, 32, 16, 8):
        layout = BlockLayout.from_dense(values, side)
        if why_dense_is_faster(layout, on_gpu=True) is None:
            if quantize:
                return prepack(values, quantize=quantize), "packed as int8, without its zero blocks"
            return PackedWeights(
                layout, None, np.asarray(layout.pack(values))
            ), f"in blocks of {side}"
    return None, "left to cuBLAS, which is estimated to be faster at its density"


def _pack_values(
    values: Any, quantize: str | None, on_gpu: bool
) -> tuple[PackedWeights | None, str]:
    """In whichever form pays best, and the words for it."""
    if not np.isfinite(values).all():
        return None, "left, as its weights are not finite"
    if on_gpu:
        return _pack_for_gpu(values, quantize)
    packed = prepack(values, quantize=quantize)
    density = math.prod(packed.values.shape) / math.prod(-(-n // TILE) * TILE for n in values.shape)
    if quantize is None and np.count_nonzero(values) < density * values.size / 2:
        for side in 8, 4:
            layout = BlockLayout.from_dense(values, side)
            relative = BlockLayout.random(values.shape, side, min(1.0, layout.density / density))
            if why_dense_is_faster(relative, on_gpu=False) is None:
                return prepack(layout.pack(values), layout), f"packed in blocks of {side}"
    return (
        packed,
        f"packed{' as int8' * bool(quantize)}{', without its zero blocks' * (density < 1)}",
    )


def _pack(
    product: Product, quantize: str | None, context: Context
) -> tuple[PackedWeights | None, str]:
    """A part that another trace merged otherwise comes from there: the original may be gone."""
    homes = context.store.once(("homes", quantize), dict[Hashable, Any])
    parts, arrays = product.parts or [product], []
    for part in parts:
        home, columns = homes.get(part.matrix.key, (None, None))
        array = np.asarray(home.unpack()[:, columns]) if home else part.matrix.array()
        arrays.append(array.astype(np.float32, copy=False) if quantize else array)
    values = np.concatenate(arrays, 1) if product.parts else arrays[0]
    weights, words = _pack_values(values, quantize, context.on_gpu)
    ends = np.cumsum([part.shape[1] for part in parts]).tolist()
    for part, end in zip(parts, ends, strict=True):
        homes.setdefault(part.matrix.key, (weights, slice(end - part.shape[1], end)))
    return weights, words


def pack_products(graph: Graph, context: Context) -> None:
    nodes = [node for node in graph.walk() if node.op == "Product"]
    # Packing takes a few copies, so the largest go while the rest take no memory yet.
    for node in sorted(nodes, key=lambda node: -math.prod(product_of(node).shape)):
        product, y = product_of(node), node.outputs[0]
        # So few outputs decide something, as a router's or a classifier's do, and cost nothing.
        is_router = any(reader.op == "Softmax" for reader in y.readers) and product.shape[1] <= 256
        quantize = None if product.shape[1] < TILE or is_router else context.quantize
        make = functools.partial(_pack, product, quantize, context)
        weights, words = context.store.once((product.matrix.key, quantize), make)
        emit = functools.partial(_emit_packed, product, weights)
        node.emit = emit if weights else functools.partial(emit_dense, product, context.store)
        extras = ["its bias"] * (product.bias is not None) + [product.activation] * bool(
            product.activation
        )
        context.note(f"product{' with ' * bool(extras)}{' and '.join(map(str, extras))}: {words}")


def take_turns(graph: Graph, context: Context) -> None:
    """Products of one input that stay apart would run at once, and fight over the cores."""
    latest: dict[tuple[Graph, Value], Node] = {}
    for node in [node for node in graph.walk() if node.op == "Product" and not context.on_gpu]:
        if before := latest.get(place := (node.graph, node.inputs[0])):
            node.inputs.append(before.outputs[0])
            node.emit = functools.partial(_emit_after, node.emit)
        latest[place] = node


def _emit_after(emit: Any, x: tf.Tensor, before: tf.Tensor) -> tf.Tensor:
    with tf.control_dependencies([before]):
        return emit(x)


def _emit_packed(product: Product, weights: PackedWeights | None, x: tf.Tensor) -> tf.Tensor:
    bias = None if product.bias is None else tf.constant(product.bias, tf.float32)
    return matmul(x, weights, bias=bias, activation=product.activation)


def emit_dense(product: Product, store: Store, x: tf.Tensor) -> tf.Tensor:
    y = tf.tensordot(x, store.tensor(product.matrix, math.prod(product.shape)), 1)
    y = y if product.bias is None else y + tf.cast(product.bias, y.dtype)
    return activate(y, product.activation or "none")
