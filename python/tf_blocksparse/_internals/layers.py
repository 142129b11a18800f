"""Keras: layers and their variables; and how keras-hub finds a layer's class."""

from __future__ import annotations

import types
from collections.abc import Callable
from typing import Any

import keras
import wrapt
from keras.src.backend.common import AutocastScope, global_state
from keras.src.models import Functional
from keras.src.saving.serialization_lib import serialize_with_public_class

from tf_blocksparse._internals.checkpoints import checkpoint_children, set_checkpoint_children


def is_layer(value: Any) -> bool:
    """Whether it is a layer of Keras 3 or of tf-keras, which share no public class."""
    return hasattr(type(value), "_flatten_layers")


def sublayers(layer: Any) -> list[Any]:
    """A layer's direct children. The public `layers` exists only on a model."""
    return list(layer._flatten_layers(include_self=False, recursive=False))


def own_weights(layer: Any) -> list[Any]:
    """A layer's own variables. The public `weights` has its children's too."""
    return [*layer._trainable_variables, *layer._non_trainable_variables]


def add_weight(layer: Any, variable: Any) -> None:
    """Gives a layer an existing variable.

    `Layer.add_weight` makes only variables of Keras's class, and none once the layer is built.
    """
    locked, layer._tracker.locked = layer._tracker.locked, False
    layer._track_variable(variable)
    layer._tracker.locked = locked


def drop_weights(layer: Any, variables: list[Any]) -> None:
    for variable in variables:
        layer._untrack_variable(variable)


def _kernel_attribute(layer: Any) -> str:
    return "_kernel" if hasattr(type(layer), "kernel") else "kernel"


def stored_kernel(layer: Any) -> Any:
    """The kernel as stored. In layers that support LoRA, the public `kernel` adds the adapters."""
    return getattr(layer, _kernel_attribute(layer))


def replace_kernel(layer: Any, old: Any, new: Any, kernel: Any) -> None:
    """Puts the variable `new` in the place of `old`, which a built layer does not allow.

    `kernel` is what the layer's attribute gets: `new` itself, or a dense view of it.
    """
    for store in ("trainable_variables", "non_trainable_variables"):
        ids, variables = layer._tracker.stored_ids[store], layer._tracker.config[store][1]
        if id(old) in ids:
            variables[:] = [new if variable is old else variable for variable in variables]
            ids ^= {id(old), id(new)}  # removes the old id and adds the new one
    stale = [name for name, child in checkpoint_children(layer).items() if child is old]
    set_checkpoint_children(layer, dict.fromkeys(stale))
    setattr(layer, _kernel_attribute(layer), kernel)


# Keras wraps these methods for each instance. From version 3.16 on it wraps only `build`.
WRAPPED_METHODS = ("build", "quantize")


def set_class(layer: Any, kind: type) -> None:
    """Changes a layer's class in place.

    The instance's `WRAPPED_METHODS` hold the old class's methods, so they get the new ones too.
    """
    object.__setattr__(layer, "__class__", kind)
    for name in vars(layer).keys() & WRAPPED_METHODS:
        wrapper = vars(layer)[name]
        cells = dict(zip(wrapper.__code__.co_freevars, wrapper.__closure__ or (), strict=True))
        if cell := cells.get(f"original_{name}_method"):
            cell.cell_contents = wrapper.__wrapped__ = types.MethodType(getattr(kind, name), layer)


def is_inside_call() -> bool:
    """Whether this thread is running some layer's `call`. No public function says so."""
    return global_state.get_global_attribute("current_call_ctx") is not None


def is_saving_legacy_file() -> bool:
    """Whether a legacy `.h5` model is being saved, which reads variables past their layers."""
    return bool(global_state.get_global_attribute("use_legacy_config"))


def without_autocast() -> Any:
    """A scope in which variables are read in their own dtype, whatever the layer's policy.

    Publicly, that can be chosen only when a variable is made.
    """
    return AutocastScope(None)


def is_plain_graph(kind: type) -> bool:
    """Whether this is Keras's functional or Sequential class, whose config holds its children's.

    The class of functional models has no public name.
    """
    return kind in (Functional, keras.Sequential)


def producers(tensor: Any) -> tuple[Any, list[Any]]:
    """The operation that made a symbolic tensor, and its inputs in that call.

    The public `input` knows only one of an operation's calls.
    """
    operation, node, _ = tensor._keras_history
    return operation, operation._inbound_nodes[node].input_tensors


def saved_names(kind: type) -> dict[str, Any]:
    """What a config calls a class. The public function needs an instance, and its config."""
    names = serialize_with_public_class(kind)
    return {key: names[key] for key in ("module", "class_name", "registered_name")}


AFTER_BUILD = "_post_build"  # the one method that runs after every way of building a layer


def mark_quantized(layer: Any, mode: str) -> None:
    """Marks a layer as quantised and sets its policy, without Keras quantising it again."""
    layer._is_quantized = True
    if layer.quantization_mode is None:
        mixed = "mixed_" if layer.compute_dtype != layer.variable_dtype else ""
        layer.dtype_policy = f"{mode}_from_{mixed}{layer.compute_dtype}"


class AttentionHooks:
    """Overrides the step between the projections of Keras's attention layers, which is private.

    A subclass defines `attend(query, key, value, masks, training, scores)`. The methods named
    `keras_*` give it what Keras would have done.
    """

    attend: Callable[..., tuple[Any, Any]]

    def _compute_attention_mask(self, query: Any, value: Any, **masks: Any) -> dict[str, Any]:
        return masks  # merged, they would take memory for each pair

    def _compute_attention(
        self: Any,
        query: Any,
        key: Any,
        value: Any,
        attention_mask: Any = None,
        training: Any = None,
        return_attention_scores: bool = False,
    ) -> Any:
        masks = attention_mask
        if not isinstance(masks, dict):  # from a subclass that skips the step above
            masks = {"attention_mask": masks}
        scores = return_attention_scores or getattr(self, "_return_attention_scores", False)
        return self.attend(query, key, value, masks, training, scores)

    def keras_mask(self, query: Any, value: Any, masks: dict[str, Any]) -> Any:
        return super()._compute_attention_mask(query, value, **masks)  # type: ignore[misc]

    def keras_attend(
        self, query: Any, key: Any, value: Any, masks: dict[str, Any], training: Any, scores: bool
    ) -> tuple[Any, Any]:
        mask = self.keras_mask(query, value, masks)
        # The grouped layer has noted `scores` in an attribute.
        asked = [scores] if isinstance(self, keras.layers.MultiHeadAttention) else []
        return super()._compute_attention(query, key, value, mask, training, *asked)  # type: ignore[misc, no-any-return]

    def keras_settings(self: Any) -> tuple[float, int | None, Any]:
        """The scale of the scores, the sliding window and the `Dropout` layer."""
        if isinstance(self, keras.layers.MultiHeadAttention):
            return self._inverse_sqrt_key_dim, self._sliding_window, self._dropout_layer
        return self._inverse_sqrt_head_dim, self.sliding_window, self._dropout_layer


class GroupedHeads:
    """Gives the key and value projections of `MultiHeadAttention` fewer heads.

    Its `build` has no step between making a projection and building it, so the shape is changed as
    the projection is assigned.
    """

    num_key_value_heads: int

    def __setattr__(self, name: str, value: Any) -> None:
        if name in ("_key_dense", "_value_dense") and value is not None:
            *leading, _, size = value.partial_output_shape
            value.partial_output_shape = (*leading, self.num_key_value_heads, size)
        super().__setattr__(name, value)


class TensorLike:
    """A base that TensorFlow takes for a tensor, as it does Keras's variables.

    A tape treats such an object as the variable whose `handle` it has.
    """

    is_tensor_like = True
    _should_act_as_resource_variable = True


def on_preset_class_lookup(stock_config: Callable[[Any], Any]) -> None:
    """Has `from_preset` check the class of `stock_config(config)`, once keras-hub is imported.

    It demands the stock class under the name that Keras then loads, and offers no way round that.
    """

    def look_through(lookup: Any, _: Any, args: Any, kwargs: Any) -> Any:
        return lookup(*map(stock_config, args), **kwargs)

    def hook(module: types.ModuleType) -> None:
        if hasattr(module, "check_config_class"):
            wrapt.wrap_function_wrapper(module, "check_config_class", look_through)

    wrapt.register_post_import_hook(hook, "keras_hub.src.utils.preset_utils")
