"""Why a layer cannot change form without changing what its model does."""

from __future__ import annotations

import dis
import inspect
import types
from collections.abc import Callable, Iterator
from typing import Any

import keras
from keras import constraints, regularizers

from tf_blocksparse import layers
from tf_blocksparse.layers._einsum import Product
from tf_blocksparse.layers._kernel import BY_AXIS
from tf_blocksparse.models._forms import FUSED, SPARSE, STOCK
from tf_blocksparse.models._objects import held, walk

LayerFilter = Callable[[Any], bool] | None

# These give the same on blocks as on the dense kernel.
_BY_ELEMENT = (type(None), regularizers.L1, regularizers.L2, regularizers.L1L2, constraints.NonNeg)
_KERNEL = ("kernel", "_kernel")
_WEIGHTS = ("weights", "variables", "trainable_weights", "trainable_variables")


class Obstacles:
    """Each method takes a layer of the model, and gives a reason in words, or None."""

    def __init__(self, label: str, model: Any, layer_filter: LayerFilter) -> None:
        if not isinstance(model, keras.Layer):
            raise TypeError(f"{label}: model must be a Keras 3 model, got {type(model).__name__}")
        check_filter(label, layer_filter)
        self.paths = walk(model)
        self._filter = layer_filter
        self._other_users: dict[int, Any] = {}  # by the id of a layer
        owners: dict[int, list[Any]] = {}
        for layer in self.paths:
            if type(layer) in SPARSE or type(layer) in STOCK:
                for weight in layer.weights:
                    owners.setdefault(id(weight), []).append(layer)
        for user in self.paths:
            tied = [owner for item in held(user) for owner in owners.get(id(item), ())]
            for layer in (*tied, *_read_by(user)):
                if layer is not user:
                    self._other_users.setdefault(id(layer), user)

    def to_any_change(self, layer: Any) -> str | None:
        if self._filter is not None and not self._filter(layer):
            return "layer_filter leaves it out"
        if not any(type(layer) in kinds for kinds in (FUSED, SPARSE, STOCK)):
            return "it is a subclass, whose behaviour is unknown"
        if "call" in vars(layer):
            return "its call method was replaced"
        return None

    def to_new_weights(self, layer: Any) -> str | None:
        if reason := self.to_any_change(layer):
            return reason
        if user := self._other_users.get(id(layer)):
            return f"'{self.paths[user]}' uses its weights directly"
        return None

    def to_stock(self, layer: Any) -> str | None:
        if isinstance(layer, layers.ResidualNormalization | layers.BlockSparseMultiHeadAttention):
            return "Keras has no such layer"
        if isinstance(layer, tuple(FUSED)):
            return self.to_any_change(layer)
        if reason := self.to_new_weights(layer):
            return reason
        if hasattr(layer, "strides"):
            transposed = layer._TRANSPOSED
            if layer.padding not in ("valid", "same", "valid" if transposed else "causal"):
                return f"Keras's layer does not take the padding {layer.padding!r}"
            if max(layer.strides) > 1 and max(layer.dilation_rate) > 1:
                return "Keras's layer does not take both strides and dilations"
        return None

    def to_blocks(self, layer: Any) -> str | None:
        if reason := self.to_new_weights(layer):
            return reason
        einsum = isinstance(layer, keras.layers.EinsumDense)
        if not layer.built:
            return "it is not built"
        if layer.quantization_mode:
            return f"it is quantised to {layer.quantization_mode}"
        if layer.lora_enabled:
            return "it has LoRA enabled"
        if layer.compute_dtype not in ("float32", "float16", "bfloat16", "float64"):
            return f"it computes in {layer.compute_dtype}"
        if einsum and Product.of(layer.equation) is None:
            return f"'{layer.equation}' is not a matrix product"
        if getattr(layer, "groups", 1) > 1:
            return "it is a grouped convolution"
        for rule in (layer.kernel_regularizer, layer.kernel_constraint):
            if type(rule) not in _BY_ELEMENT and (einsum or type(rule) not in BY_AXIS):
                name = getattr(rule, "__name__", type(rule).__name__)
                return f"its {name} may depend on the kernel's shape"
        return None


def check_filter(label: str, layer_filter: Any) -> None:
    if layer_filter is not None and (
        not callable(layer_filter) or isinstance(layer_filter, type | keras.Layer)
    ):
        raise TypeError(
            f"{label}: layer_filter must be a function from a layer to a bool, got {layer_filter!r}"
        )


def _read_by(user: Any) -> Iterator[Any]:
    """The layers whose kernel the code of `user` reads, as a tied decoder reads its encoder's.

    The code is read, not run, because a subclassed model does not know its inputs.
    """
    classes = [kind for kind in type(user).__mro__ if not kind.__module__.startswith("keras.")]
    members = [m for kind in classes for name, m in vars(kind).items() if name != "__init__"]
    members += [m for name, m in vars(user).items() if name != "build"]
    for member in members:
        member = member.fget if isinstance(member, property) else member
        function = inspect.unwrap(member) if callable(member) else None
        if not isinstance(function, types.FunctionType):
            continue
        for source, name in _reads(function.__code__):
            if source == "self":
                continue
            outer = inspect.getclosurevars(function)
            named = {**outer.globals, **outer.nonlocals, **vars(user)}.get(source)
            if isinstance(named, keras.Layer):
                yield named
            elif name in _KERNEL:  # as in `self.layers[i].kernel`, which could be any of them
                yield from walk(user)


def _reads(code: types.CodeType) -> Iterator[tuple[Any, str]]:
    """`(x, name)` for each `x.name` that gives a kernel."""
    source = None
    for instruction in dis.get_instructions(code):
        value = instruction.argval
        if instruction.opname == "LOAD_ATTR" and value in _KERNEL + _WEIGHTS:
            yield source, value
        elif isinstance(value, types.CodeType):
            yield from _reads(value)
        if instruction.opname != "EXTENDED_ARG":
            # From Python 3.13 on, one instruction may load two locals.
            source = value[-1] if isinstance(value, tuple) and value else value
