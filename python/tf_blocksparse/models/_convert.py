"""`accelerate`, `sparsify` and `densify`. Each decides layer by layer, and `_convert` acts."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Callable
from typing import Any

import keras
import tensorflow as tf

from tf_blocksparse import layers
from tf_blocksparse.layers._product import to_matrix
from tf_blocksparse.layouts import BlockLayout
from tf_blocksparse.layouts._geometry import BlockSize, block_pair, fraction
from tf_blocksparse.models._copy import copy_model
from tf_blocksparse.models._forms import FUSED, SPARSE, STOCK, Form, change, form
from tf_blocksparse.models._objects import walk
from tf_blocksparse.models._obstacles import LayerFilter, Obstacles
from tf_blocksparse.models._omissions import why_not_fused, why_not_sparse
from tf_blocksparse.models._parents import mark_parents
from tf_blocksparse.models._report import Decision, describe
from tf_blocksparse.models._selection import largest_blocks, last_layers, nonzero_blocks
from tf_blocksparse.ops._payoff import has_gpu, why_dense_is_faster, why_too_narrow

Report = Callable[[str], Any] | None
_OURS = (
    *STOCK,
    layers.ResidualNormalization,
    layers.BlockSparseMultiHeadAttention,
    layers.MixtureOfExperts,
)


def accelerate(model: Any, *, layer_filter: LayerFilter = None, report: Report = print) -> Any:
    """An uncompiled copy of `model`, with fused norm and attention layers in place of Keras's.

    Args:
        model: a Sequential, functional or subclassed model, or a layer.
        layer_filter: takes a layer of `model`, and says whether it may be changed.
        report: takes a table of what was converted, what was left and why. None is silent.

    Returns:
        The copy, of the same kind as `model`, which is left as it is.

    Raises:
        TypeError: if `model` is not a Keras 3 model or layer.
        ValueError: if the model's code reaches a layer through a global or a closure, so that
            the copy would use the original's.

    Examples:
        >>> model = keras.Sequential([keras.Input([8]), keras.layers.LayerNormalization()])
        >>> type(bs.accelerate(model, report=None).layers[0]) is bs.layers.LayerNormalization
        True
    """
    obstacles = Obstacles("accelerate", model, layer_filter)

    def decide(layer: Any) -> Decision | None:
        if isinstance(layer, _OURS):
            return None
        if not isinstance(layer, tuple(FUSED)):
            return why_not_fused(layer)
        if getattr(layer, "rms_scaling", False):
            return "rms_scaling has no fused form"
        return obstacles.to_any_change(layer) or Form("fused")

    return _convert("accelerate", model, decide, report)


def sparsify(
    model: Any,
    block_size: BlockSize | None = None,
    density: float | None = None,
    *,
    layer_filter: LayerFilter = None,
    force: bool = False,
    report: Report = print,
) -> Any:
    """An uncompiled copy of `model`, with block-sparse `Dense`, `EinsumDense` and `Conv` layers.

    A layer that is left dense gets a constraint that keeps its zero blocks at zero in training.

    Args:
        model: a built Sequential, functional or subclassed model, or a layer.
        block_size: an int, or `(rows, columns)`. By default 32, or 16 for a layer that was pruned
            in blocks of 16.
        density: the fraction of each layer's blocks to keep, by mean square. None keeps the
            non-zero blocks, so the outputs do not change.
        layer_filter: takes a layer of `model`, and says whether it may be changed.
        force: converts a layer even where it is faster dense, or only one block wide.
        report: takes a table of what was converted, what was left and why. None is silent.

    Returns:
        The copy, of the same kind as `model`, which is left as it is.

    Raises:
        TypeError: if `model` is not a Keras 3 model or layer.
        ValueError: if the model is not built or cannot be copied, or if a kernel holds NaN.

    Examples:
        >>> model = keras.Sequential([keras.Input([128]), keras.layers.Dense(128)])
        >>> bs.sparsify(model, 32, density=0.25, force=True, report=None).layers[0].layout
        BlockLayout(shape=(128, 128), block_size=(32, 32), num_blocks=4, density=0.25)
    """
    obstacles = Obstacles("sparsify", model, layer_filter)
    given = None if block_size is None else block_pair(block_size)
    density = None if density is None else fraction("density", density, "sparsify")
    if not model.built:
        raise ValueError(
            f"sparsify: '{model.name}' is not built, so it has no weights; call it on data first"
        )

    last = last_layers(model)

    def decide(layer: Any) -> Decision | None:
        if not issubclass(type(layer), tuple(SPARSE)):
            return why_not_sparse(layer)
        if reason := obstacles.to_blocks(layer):
            return reason
        matrix = to_matrix(layer, layer.kernel).numpy()
        layout = nonzero_blocks(matrix, given)
        block = layout.block_size
        if density is not None and layout.density > density:
            if not force and (reason := why_too_narrow(layout.shape, block)):
                return reason
            try:
                layout = largest_blocks(layer, matrix, block, density, layer in last)
            except ValueError as error:
                raise ValueError(f"sparsify: layer '{obstacles.paths[layer]}': {error}") from None
        elif form(layer).name == "sparse" and not _holds_less(layout, layer.layout):
            return "it is sparse already"
        if not force and (reason := why_dense_is_faster(layout, has_gpu())):
            return reason
        return Form("sparse", layout)

    def mask(layer: Any) -> Form | None:
        if not obstacles.can_mask(layer):
            return None
        layout = nonzero_blocks(to_matrix(layer, layer.kernel).numpy(), given)
        return Form("masked", layout) if 0 < layout.num_blocks < layout.mask.size else None

    return _convert("sparsify", model, decide, report, mask)


def _holds_less(new: BlockLayout, old: Any) -> bool:
    """Whether the new layout stores fewer weights than the old, but not none.

    A kernel of nothing but zeros has not been pruned: it has yet to be trained.
    """
    return 0 < math.prod(new.weight_shape) < math.prod(old.weight_shape)


def densify(model: Any, *, layer_filter: LayerFilter = None, report: Report = print) -> Any:
    """An uncompiled copy of `model`, with Keras's layers in place of block-sparse and fused ones.

    Args:
        model: a Sequential, functional or subclassed model, or a layer.
        layer_filter: takes a layer of `model`, and says whether it may be changed.
        report: takes a table of what was converted, what was left and why. None is silent.

    Returns:
        The copy, of the same kind as `model`, which is left as it is.

    Raises:
        TypeError: if `model` is not a Keras 3 model or layer.
        ValueError: if the model's code reaches a layer through a global or a closure, so that
            the copy would use the original's.

    Examples:
        >>> sparse = bs.layers.BlockSparseDense(64, density=0.5)
        >>> model = keras.Sequential([keras.Input([64]), sparse])
        >>> type(bs.densify(model, report=None).layers[0]) is keras.layers.Dense
        True
    """
    obstacles = Obstacles("densify", model, layer_filter)

    def decide(layer: Any) -> Decision | None:
        if form(layer).name == "masked" and not obstacles.is_left_out(layer):
            return Form("stock")
        if not isinstance(layer, _OURS):
            return None
        return obstacles.to_stock(layer) or Form("stock")

    return _convert("densify", model, decide, report)


def _convert(
    label: str,
    model: Any,
    decide: Callable[[Any], Decision | None],
    report: Report,
    otherwise: Callable[[Any], Form | None] = lambda layer: None,
) -> Any:
    """Copies the model, changes the copy's layers, and reports on them.

    `decide` gives a layer's new form, or the reason why it is left, or None if the layer is of no
    concern. For a layer that is left, `otherwise` may still give a form, which is how it is masked.
    """
    if report is not None and not callable(report):
        raise TypeError(f"{label}: report must be a function, such as print, or None")
    decisions = {layer: decision for layer in walk(model) if (decision := decide(layer))}
    is_distributed = isinstance(model, keras.Model) and not tf.distribute.has_strategy()
    with model.distribute_strategy.scope() if is_distributed else contextlib.nullcontext():
        result = copy_model(model)
        for layer, copy in zip(walk(model), walk(result), strict=True):
            decision = decisions.get(layer)
            target = otherwise(layer) if isinstance(decision, str) else decision
            if target:
                change(copy, target)
    mark_parents(result)
    if report is not None:
        report(describe(label, model, result, decisions))
    return result
