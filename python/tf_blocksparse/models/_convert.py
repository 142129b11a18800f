"""`accelerate`, `sparsify` and `densify`."""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from typing import Any

from tf_blocksparse import layers
from tf_blocksparse.layouts import BlockLayout
from tf_blocksparse.layouts._geometry import BlockSize, block_pair, fraction
from tf_blocksparse.models._copy import copy_model
from tf_blocksparse.models._forms import FUSED, SPARSE, STOCK, Form, change, to_matrix
from tf_blocksparse.models._objects import walk
from tf_blocksparse.models._obstacles import LayerFilter, Obstacles
from tf_blocksparse.models._parents import mark_parents
from tf_blocksparse.models._payoff import why_dense_is_faster, why_too_narrow

Report = Callable[[str], Any] | None
Decision = Form | str  # a layer's new form, or why it keeps the one it has


def accelerate(model: Any, *, layer_filter: LayerFilter = None, report: Report = print) -> Any:
    """An uncompiled copy of `model`, with fused norm layers in place of Keras's at any depth.

    Args:
        model: a Sequential, functional or subclassed model, or a layer.
        layer_filter: takes a layer of `model`, and says whether it may be changed.
        report: takes a table of what was converted, what was left and why. None is silent.
    """
    obstacles = Obstacles("accelerate", model, layer_filter)

    def decide(layer: Any) -> Decision:
        if getattr(layer, "rms_scaling", False):
            return "rms_scaling has no fused form"
        return obstacles.to_any_change(layer) or Form("fused")

    wanted = [x for x in obstacles.paths if isinstance(x, tuple(FUSED)) and type(x) not in STOCK]
    return _convert("accelerate", model, {layer: decide(layer) for layer in wanted}, report)


def sparsify(
    model: Any,
    block_size: BlockSize = 32,
    density: float | None = None,
    *,
    layer_filter: LayerFilter = None,
    force: bool = False,
    report: Report = print,
) -> Any:
    """An uncompiled copy of `model`, with block-sparse `Dense`, `EinsumDense` and `Conv` layers.

    Args:
        model: a built Sequential, functional or subclassed model, or a layer.
        block_size: an int, or `(rows, columns)`.
        density: the fraction of each layer's blocks to keep, by L2 norm. None keeps exactly the
            non-zero blocks, so the outputs do not change.
        layer_filter: takes a layer of `model`, and says whether it may be changed.
        force: converts a layer even where it is faster dense, or only one block wide.
        report: takes a table of what was converted, what was left and why. None is silent.
    """
    obstacles = Obstacles("sparsify", model, layer_filter)
    block = block_pair(block_size)
    density = None if density is None else fraction("density", density, "sparsify")
    if not model.built:
        raise ValueError(
            f"sparsify: '{model.name}' is not built, so it has no weights; call it on data first"
        )

    def decide(layer: Any) -> Decision:
        if reason := obstacles.to_blocks(layer):
            return reason
        matrix = to_matrix(layer, layer.kernel).numpy()
        layout = BlockLayout.from_dense(matrix, block)
        if density is not None and layout.density > density:
            if not force and (reason := why_too_narrow(layout.shape, block)):
                return reason
            try:
                layout = BlockLayout.from_dense(matrix, block, density)
            except ValueError as error:
                raise ValueError(f"sparsify: layer '{obstacles.paths[layer]}': {error}") from None
        return (not force and why_dense_is_faster(layout)) or Form("sparse", layout)

    wanted = [layer for layer in obstacles.paths if isinstance(layer, tuple(SPARSE))]
    return _convert("sparsify", model, {layer: decide(layer) for layer in wanted}, report)


def densify(model: Any, *, layer_filter: LayerFilter = None, report: Report = print) -> Any:
    """An uncompiled copy of `model`, with Keras's layers in place of block-sparse and fused ones.

    The arguments are those of `accelerate`.
    """
    obstacles = Obstacles("densify", model, layer_filter)

    def decide(layer: Any) -> Decision:
        return obstacles.to_stock(layer) or Form("stock")

    ours = (*STOCK, layers.ResidualNormalization, layers.BlockSparseMultiHeadAttention)
    wanted = [layer for layer in obstacles.paths if isinstance(layer, ours)]
    return _convert("densify", model, {layer: decide(layer) for layer in wanted}, report)


def _convert(label: str, model: Any, decisions: dict[Any, Decision], report: Report) -> Any:
    if report is not None and not callable(report):
        raise TypeError(f"{label}: report must be a function, such as print, or None")
    strategy = getattr(model, "_distribute_strategy", None)
    with strategy.scope() if strategy else contextlib.nullcontext():
        result = copy_model(model)
        for layer, copy in zip(walk(model), walk(result), strict=True):
            if isinstance(decision := decisions.get(layer), Form):
                change(copy, decision)
    mark_parents(result)
    if report is not None:
        report(_describe(label, model, result, decisions))
    return result


def _describe(label: str, model: Any, result: Any, decisions: dict[Any, Decision]) -> str:
    converted = sum(isinstance(decision, Form) for decision in decisions.values())
    title = f"{label}: converted {converted} of {len(decisions)} layers of '{model.name}'"
    if not model.built:
        title += "; it is not built, so any layers that building makes were not seen"
    elif (before := model.count_params()) != (after := result.count_params()):
        title += f"; parameters {before:,} -> {after:,}"
    paths = walk(model)
    rows = [(paths[x], type(x).__name__, _outcome(decision)) for x, decision in decisions.items()]
    widths = [max((len(row[column]) for row in rows), default=0) for column in (0, 1)]
    lines = [f"  {path:{widths[0]}}  {kind:{widths[1]}}  {text}" for path, kind, text in rows]
    return "\n".join([title, *lines])


def _outcome(decision: Decision) -> str:
    if isinstance(decision, str):
        return f"left: {decision}"
    if (layout := decision.layout) is None:
        return f"now {decision.name}"
    return f"now sparse: {layout.density:.1%} of {layout.shape[0]}x{layout.shape[1]}"
