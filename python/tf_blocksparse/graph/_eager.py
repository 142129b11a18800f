"""Calls a rewritten function eagerly, with as little of TensorFlow's overhead as it can."""

from __future__ import annotations

import contextlib
from collections.abc import Sequence
from typing import Any

import tensorflow as tf

from tf_blocksparse import _internals
from tf_blocksparse.graph.ir import stock_ops
from tf_blocksparse.ops._signature import NATIVE

# This executor runs the ops one after another. Each op still uses all the intra-op threads.
_IN_ORDER = "SINGLE_THREADED_EXECUTOR"
# Stock ops that need none of TensorFlow's rewrites of a graph, either to run or to be fast.
_PLAIN = {
    *stock_ops.ELEMENTWISE,
    *stock_ops.REDUCTIONS,
    *("ArgMax", "BroadcastTo", "ConcatV2", "Cumsum", "EnsureShape", "ExpandDims", "Fill", "Pack"),
    *("GatherNd", "GatherV2", "NoOp", "OnesLike", "Pad", "Range", "ReadVariableOp", "Reshape"),
    *("ReverseV2", "ScatterNd", "Shape", "Size", "Slice", "Softmax", "Split", "SplitV", "Squeeze"),
    *("StridedSlice", "Tile", "Transpose", "Unpack", "Where", "ZerosLike"),
}
# With more, as in a transformer's arithmetic on sizes, Grappler saves as much as running inline.
_MOST_STOCK_OPS = 64


class EagerCall:
    """Calls one concrete function on arrays that are known to fit it.

    After a model has flushed the caches, the usual call of a concrete function takes a fifth of a
    MobileNet's time. Most of that goes on checks in Python, and on scheduling the ops.
    """

    def __init__(self, function: Any) -> None:
        self._flat = _internals.FlatFunction(function)
        # Ops on several devices wait for each other, and in order they could wait for ever.
        has_one_device = len(tf.config.list_logical_devices()) == 1
        self._runs_in_order = has_one_device and may_run_in_order(function.graph)
        if self._runs_in_order and may_run_inline(function.graph):
            # Only TensorFlow's own way of calling adds the kernels that oneDNN has for some dtypes.
            with contextlib.suppress(tf.errors.NotFoundError):
                self._flat.make_inline()

    def __call__(self, arrays: Sequence[Any]) -> Any:
        if not self._runs_in_order:
            return self._flat(arrays)
        try:
            return self._flat(arrays, _IN_ORDER)
        except (tf.errors.FailedPreconditionError, tf.errors.UnimplementedError):
            # XLA's auto-clustering adds branches, which that executor refuses. This graph has no
            # side effects, so it may run again.
            results = self._flat(arrays)
            self._runs_in_order = False
            return results


def may_run_in_order(graph: tf.Graph) -> bool:
    """Whether running the ops one after another is safe, and gives up little parallelism.

    That is so if the graph has no side effects and calls no function, and if at least half of its
    work lies on one path or is ours. Our ops use all the threads, and side by side they only get in
    each other's way. Arithmetic on sizes and masks, and reading weights, are not counted.
    """
    depths: dict[tf.Operation, int] = {}
    work = ours = 0
    for op in graph.get_operations():
        reads_weight = op.type == "ReadVariableOp"
        calls_function = any("func" in attribute.type for attribute in op.op_def.attr)
        if calls_function or (op.op_def.is_stateful and not reads_weight):
            return False
        has_data = any(not (y.dtype.is_integer or y.dtype.is_bool) for y in op.outputs)
        is_work = has_data and len(op.inputs) > 0 and not reads_weight
        is_ours = op.type.startswith(NATIVE)
        work, ours = work + is_work, ours + is_ours
        cost = 1 if is_work and not is_ours else 0
        depths[op] = cost + max((depths[x.op] for x in op.inputs), default=0)
    return 2 * (ours + max(depths.values(), default=0)) >= work


def may_run_inline(graph: tf.Graph) -> bool:
    """Whether the graph is ours but for a few plain ops. Inline, TensorFlow does not rewrite it."""
    types = [op.type for op in graph.get_operations() if op.type not in ("Const", "Placeholder")]
    stock = [each for each in types if not each.startswith(NATIVE)]
    return len(stock) < min(len(types), _MOST_STOCK_OPS) and _PLAIN.issuperset(stock)
