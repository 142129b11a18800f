"""A layer's forms, stock, fused, sparse and masked, and the changes between them, in place.

Ours are subclasses of Keras's layers, so a change swaps the class and, at most, the kernel. A
masked layer keeps its class, and has a constraint that keeps its zero blocks.
"""

from __future__ import annotations

import functools
from typing import Any, NamedTuple

import keras
import tensorflow as tf

from tf_blocksparse import _internals, layers
from tf_blocksparse.layers import _fused_attention
from tf_blocksparse.layers._block_mask import BlockMask, set_mask
from tf_blocksparse.layers._dense_kernel import read, scope_of
from tf_blocksparse.layers._einsum import BlockSparseEinsumDense

FUSED: dict[Any, Any] = {
    keras.layers.LayerNormalization: layers.LayerNormalization,
    keras.layers.RMSNormalization: layers.RMSNormalization,
    keras.layers.MultiHeadAttention: _fused_attention.MultiHeadAttention,
    keras.layers.GroupQueryAttention: _fused_attention.GroupedQueryAttention,
}
SPARSE: dict[Any, Any] = {
    keras.layers.Dense: layers.BlockSparseDense,
    keras.layers.EinsumDense: BlockSparseEinsumDense,
    keras.layers.Conv1D: layers.BlockSparseConv1D,
    keras.layers.Conv2D: layers.BlockSparseConv2D,
    keras.layers.Conv3D: layers.BlockSparseConv3D,
    keras.layers.Conv1DTranspose: layers.BlockSparseConv1DTranspose,
    keras.layers.Conv2DTranspose: layers.BlockSparseConv2DTranspose,
    keras.layers.Conv3DTranspose: layers.BlockSparseConv3DTranspose,
}
STOCK = {ours: stock for stock, ours in (FUSED | SPARSE).items()}

BASE = "_tf_blocksparse_base"  # of the subclass that a parent gets, in `_parents.py`
_FIRST_FORM = "_tf_blocksparse_first_form"


class Form(NamedTuple):
    name: str  # "stock", "fused", "sparse" or "masked"; saved models hold these
    layout: Any = None


def kind_of(layer: Any) -> Any:
    """A layer's class, looking past the subclass that `_parents.py` may have given it."""
    return vars(type(layer)).get(BASE, type(layer))


def form(layer: Any) -> Form:
    if kind_of(layer) in FUSED.values():
        return Form("fused")
    if kind_of(layer) in STOCK:
        return Form("sparse", layer.layout)
    mask = layer.kernel_constraint if issubclass(type(layer), tuple(SPARSE)) else None
    return Form("masked", mask.layout) if isinstance(mask, BlockMask) else Form("stock")


def was_changed(layer: Any) -> bool:
    """Whether the code that made `layer` would make it in another form than it has now."""
    return bool(vars(layer).get(_FIRST_FORM, form(layer)) != form(layer))


def change(layer: Any, target: Form) -> None:
    """Keeps the layer's identity, settings and weights, less the blocks outside a new layout."""
    current = form(layer)
    # A mask is always set again, because a subclass's `build` may have lost it.
    if current == target and target.name != "masked":
        return
    stock = STOCK.get(kind_of(layer), kind_of(layer))
    # For each form, the layer's class in that form by its stock class.
    forms: dict[str, dict[Any, Any]] = {"fused": FUSED, "sparse": SPARSE, "stock": {stock: stock}}
    forms["masked"] = forms["stock"] if isinstance(layer, tuple(SPARSE)) else {}
    if stock not in forms[target.name]:
        raise ValueError(
            f"Layer '{layer.name}' was saved in a {target.name} form, which a "
            f"{type(layer).__name__} does not have. Has the code of its parent changed?"
        )
    vars(layer).setdefault(_FIRST_FORM, current)
    if current.name == "sparse" and target.name != "sparse" and layer.built:
        _store_dense(layer)
    _internals.set_class(layer, forms[target.name][stock])
    if "masked" in (current.name, target.name):
        set_mask(layer, target.layout if target.name == "masked" else None)
    if "sparse" in (current.name, target.name):
        _drop_unfit_initializer(layer)
    if target.name == "sparse":
        layer.density = None
        layer._store_as(target.layout)


def _drop_unfit_initializer(layer: Any) -> None:
    """Replaces an initialiser that may give values in the shape of the layer's old form.

    Such an initialiser, an array or a user's own, would keep the saved layer from loading.
    """
    initializer = layer.kernel_initializer
    is_array = isinstance(initializer, keras.initializers.Constant) and tf.rank(initializer.value)
    if is_array or not type(initializer).__module__.startswith("keras."):
        layer.kernel_initializer = keras.initializers.GlorotUniform()


def _store_dense(layer: Any) -> None:
    """Replaces a sparse layer's blocks with a variable that holds the dense kernel."""
    old = _internals.stored_kernel(layer)
    with scope_of(old):
        kernel = keras.Variable(
            functools.partial(read, old), old.shape, layer.variable_dtype, name="kernel"
        )
    kernel.regularizer, kernel.constraint = old.regularizer, old.constraint
    kernel.trainable = old.trainable
    _internals.set_checkpoint_children(layer, {"_layout_record": None})
    _internals.replace_kernel(layer, old.blocks, kernel, kernel)
