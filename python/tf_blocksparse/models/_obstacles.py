"""Why a layer cannot change form without changing what its model does."""

from __future__ import annotations

import types
from collections.abc import Callable
from typing import Any

import keras
from keras import constraints, regularizers

from tf_blocksparse import _internals, layers
from tf_blocksparse.layers._block_mask import unmasked
from tf_blocksparse.layers._dense_kernel import variable_of
from tf_blocksparse.layers._kernel_options import BY_AXIS
from tf_blocksparse.layers._product import product_of
from tf_blocksparse.models._forms import FUSED, SPARSE, STOCK, kind_of
from tf_blocksparse.models._objects import held, walk

LayerFilter = Callable[[Any], bool] | None

# These give the same on blocks as on the dense kernel.
_BY_ELEMENT = (type(None), regularizers.L1, regularizers.L2, regularizers.L1L2, constraints.NonNeg)


class Obstacles:
    """Finds what stands in the way of changing a model's layers.

    Each method `to_x` takes a layer of the model, and gives the obstacle to x in words, or None.
    """

    def __init__(self, label: str, model: Any, layer_filter: LayerFilter) -> None:
        if not isinstance(model, keras.Layer):
            raise TypeError(f"{label}: model must be a Keras 3 model, got {type(model).__name__}")
        check_filter(label, layer_filter)
        self.paths = walk(model)
        self._filter = layer_filter
        self._holders: dict[int, list[Any]] = {}  # by the id of a variable
        for layer in self.paths:
            for item in held(layer):
                self._holders.setdefault(id(item), []).append(layer)

    def is_left_out(self, layer: Any) -> bool:
        return self._filter is not None and not self._filter(layer)

    def to_any_change(self, layer: Any) -> str | None:
        if self.is_left_out(layer):
            return "layer_filter leaves it out"
        if not any(kind_of(layer) in kinds for kinds in (FUSED, SPARSE, STOCK)):
            return "it is a subclass, whose behaviour is unknown"
        for name in vars(layer):
            if name not in _internals.WRAPPED_METHODS and isinstance(
                getattr(kind_of(layer), name, None), types.FunctionType
            ):
                return f"its {name} method was replaced"
        return None

    def to_new_weights(self, layer: Any) -> str | None:
        if reason := self.to_any_change(layer):
            return reason
        if layer.built:
            kernel = variable_of(_internals.stored_kernel(layer))
            for holder in self._holders.get(id(kernel), ()):
                if holder is not layer:
                    return f"'{self.paths[holder]}' uses its weights directly"
        return None

    def to_stock(self, layer: Any) -> str | None:
        if isinstance(
            layer,
            layers.ResidualNormalization
            | layers.BlockSparseMultiHeadAttention
            | layers.MixtureOfExperts,
        ):
            return "Keras has no such layer"
        if isinstance(layer, tuple(FUSED)):
            return self.to_any_change(layer)
        if reason := self.to_new_weights(layer):
            return reason
        if layer.quantization_mode:
            return "it is quantised; densify a model before quantising it"
        if hasattr(layer, "strides"):
            paddings = ("valid", "same") if layer._TRANSPOSED else ("valid", "same", "causal")
            if layer.padding not in paddings:
                return f"Keras's layer does not take the padding {layer.padding!r}"
            if max(layer.strides) > 1 and max(layer.dilation_rate) > 1:
                return "Keras's layer does not take both strides and dilations"
        return None

    def to_blocks(self, layer: Any) -> str | None:
        if reason := self.to_any_change(layer):
            return reason
        if not layer.built:
            return "it is not built"
        if layer.quantization_mode:
            return f"it is quantised to {layer.quantization_mode}"
        if getattr(layer, "lora_enabled", False):
            return "it has LoRA enabled"
        if layer.compute_dtype not in ("float32", "float16", "bfloat16", "float64"):
            return f"it computes in {layer.compute_dtype}"
        if isinstance(layer, keras.layers.EinsumDense) and product_of(layer) is None:
            return f"'{layer.equation}' is not a matrix product"
        if getattr(layer, "groups", 1) > 1:
            return "it is a grouped convolution"
        for rule in (layer.kernel.regularizer, unmasked(layer.kernel.constraint)):
            if kind_of(layer) in SPARSE and type(rule) not in _BY_ELEMENT + BY_AXIS:
                name = getattr(rule, "__name__", type(rule).__name__)
                return f"its {name} may depend on the kernel's shape"
        return self.to_new_weights(layer)

    def can_mask(self, layer: Any) -> bool:
        """A constraint changes no result, so a subclass or a tied kernel can have one too."""
        return (
            issubclass(type(layer), tuple(SPARSE))
            and layer.built
            and not self.is_left_out(layer)
            and not layer.quantization_mode
            and isinstance(getattr(layer, "kernel", None), keras.Variable)
            and not (isinstance(layer, keras.layers.EinsumDense) and product_of(layer) is None)
        )


def check_filter(label: str, layer_filter: Any) -> None:
    if layer_filter is not None and (
        not callable(layer_filter) or isinstance(layer_filter, type | keras.Layer)
    ):
        raise TypeError(
            f"{label}: layer_filter must be a function from a layer to a bool, got {layer_filter!r}"
        )
