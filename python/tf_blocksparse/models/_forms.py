"""A layer's three forms, stock, fused and sparse, and the changes between them, in place."""

from __future__ import annotations

from typing import Any, NamedTuple

import keras
import tensorflow as tf

from tf_blocksparse import layers
from tf_blocksparse.layers._einsum import BlockSparseEinsumDense, Product
from tf_blocksparse.models._copy import become

FUSED = {
    keras.layers.LayerNormalization: layers.LayerNormalization,
    keras.layers.RMSNormalization: layers.RMSNormalization,
}
SPARSE = {
    keras.layers.Dense: layers.BlockSparseDense,
    keras.layers.EinsumDense: BlockSparseEinsumDense,
    keras.layers.Conv1D: layers.BlockSparseConv1D,
    keras.layers.Conv2D: layers.BlockSparseConv2D,
    keras.layers.Conv3D: layers.BlockSparseConv3D,
}
STOCK = {ours: stock for stock, ours in (FUSED | SPARSE).items()} | {
    layers.BlockSparseConv1DTranspose: keras.layers.Conv1DTranspose,
    layers.BlockSparseConv2DTranspose: keras.layers.Conv2DTranspose,
    layers.BlockSparseConv3DTranspose: keras.layers.Conv3DTranspose,
}

_WEIGHT_OPTIONS = [
    f"{weight}_{kind}"
    for weight in ("kernel", "bias")
    for kind in ("initializer", "regularizer", "constraint")
]
_FIRST_FORM = "_tf_blocksparse_first_form"


class Form(NamedTuple):
    name: str  # "stock", "fused" or "sparse"; saved models hold these
    layout: Any = None


def form(layer: Any) -> Form:
    if type(layer) in FUSED.values():
        return Form("fused")
    return Form("sparse", layer.layout) if type(layer) in STOCK else Form("stock")


def was_changed(layer: Any) -> bool:
    """Whether the code that made `layer` would make it in another form than it has now."""
    return bool(vars(layer).get(_FIRST_FORM, form(layer)) != form(layer))


def to_matrix(layer: Any, kernel: Any) -> tf.Tensor:
    """A stock layer's kernel as `[*taps, inputs, outputs]`."""
    product = isinstance(layer, keras.layers.EinsumDense) and Product.of(layer.equation)
    return product.to_matrix(kernel) if product else tf.convert_to_tensor(kernel)


def to_kernel(layer: Any, matrix: Any) -> tf.Tensor:
    product = isinstance(layer, keras.layers.EinsumDense) and Product.of(layer.equation)
    return product.to_kernel(matrix, layer.kernel.shape) if product else matrix


def change(layer: Any, target: Form) -> None:
    """Keeps the layer's identity, settings and weights, less the blocks outside a new layout."""
    current = form(layer)
    if current == target:
        return
    first = vars(layer).get(_FIRST_FORM, current)
    stock = STOCK.get(type(layer), type(layer))
    kinds: dict[str, dict[Any, Any]] = {"fused": FUSED, "sparse": SPARSE}
    if target.name in kinds and stock not in kinds[target.name]:
        raise ValueError(
            f"Layer '{layer.name}' was saved in a {target.name} form, which a "
            f"{type(layer).__name__} does not have. Has the code of its parent changed?"
        )
    if stock in FUSED:  # only `call` differs
        object.__setattr__(layer, "__class__", FUSED[stock] if target.name == "fused" else stock)
    else:
        if current.name == "sparse":
            _rebuild(layer, stock, lambda blocks: to_kernel(layer, current.layout.unpack(blocks)))
        if target.name == "sparse":
            blocks = target.layout.pack(to_matrix(layer, layer.kernel)) if layer.built else None
            _rebuild(layer, SPARSE[stock], lambda _: blocks, layout=target.layout)
    vars(layer)[_FIRST_FORM] = first


def _arguments(layer: Any) -> dict[str, Any]:
    """Read from attributes, since a config cannot hold a function that is not registered."""
    names = ["name", "trainable", "autocast", "activation", "activity_regularizer"]
    arguments = {name: getattr(layer, name) for name in names + _WEIGHT_OPTIONS}
    arguments["dtype"] = layer.dtype_policy
    initializer = layer.kernel_initializer
    if isinstance(initializer, keras.initializers.Constant) or not type(
        initializer
    ).__module__.startswith("keras."):
        del arguments["kernel_initializer"]  # it may hold values of the old shape
    if isinstance(layer, keras.layers.EinsumDense | BlockSparseEinsumDense):
        arguments["output_shape"] = tuple(layer.partial_output_shape)
        names = ["equation", "bias_axes"]
    elif isinstance(layer, keras.layers.Dense | layers.BlockSparseDense):
        names = ["units", "use_bias"]
    else:
        names = ["filters", "kernel_size", "strides", "padding", "data_format", "dilation_rate"]
        names += ["use_bias", *(["output_padding"] if hasattr(layer, "output_padding") else [])]
    return arguments | {name: getattr(layer, name) for name in names}


def _rebuild(layer: Any, kind: Any, new_kernel: Any, **options: Any) -> None:
    old = (layer.kernel, layer.bias) if layer.built else None
    build_config, supports_masking = layer.get_build_config(), layer.supports_masking
    become(layer, kind(**_arguments(layer), **options))
    layer.supports_masking = supports_masking
    if old is None:
        return
    # A draw can take seconds, and would be thrown away.
    initializer, layer.kernel_initializer = layer.kernel_initializer, keras.initializers.Zeros()
    layer.build_from_config(build_config)
    layer.kernel_initializer = initializer
    kernel, bias = old
    layer.kernel.assign(new_kernel(kernel))
    layer.kernel.trainable = kernel.trainable
    if bias is not None:
        layer.bias.assign(bias)
        layer.bias.trainable = bias.trainable
