"""Lets changed layers survive saving when their parent makes its children itself.

Keras loads what a config names, and the parent's own class would make stock children. So the parent
becomes an instance of a subclass with the same name, whose config gains one key and is loaded by
`Converted`. Saved models hold this format for good:

    "tf_blocksparse": {
        "version": 2,
        "class": {"module": ..., "class_name": ..., "registered_name": ...},
        "children": {slot: {"form": ..., "layout": ..., "lora": [rank, alpha], "int8": true,
                            "children": {...}}},
    }

An entry has only the keys that apply. Version 1 has no LoRA, int8 or masked form, and no entry
with a form and children. The slot "" is the layer itself: a masked subclass, whose own config or
`build` may leave the mask out.
"""

from __future__ import annotations

import functools
from typing import Any

import keras

from tf_blocksparse import _internals
from tf_blocksparse.layers._product import to_matrix_shape
from tf_blocksparse.layers._saving import serializable
from tf_blocksparse.layouts._value import check_config
from tf_blocksparse.models._forms import BASE, SPARSE, Form, change, form, kind_of, was_changed
from tf_blocksparse.models._objects import slots, walk

_KEY = "tf_blocksparse"
_VERSION = 2
_ITSELF = ""
_PENDING = "_tf_blocksparse_pending"  # changes to children that the parent's `build` will make

Changes = dict[str, dict[str, Any]]


@serializable
class Converted:
    """Makes a parent from its own config, and then changes its children again."""

    @staticmethod
    def from_config(config: dict[str, Any], custom_objects: Any = None) -> Any:
        config = dict(config)
        record = config.pop(_KEY)
        version = 1 if record.get("version") == 1 else _VERSION
        check_config("A converted layer", record, version, "class", "children")
        serialized = {**record["class"], "config": config}
        parent = keras.saving.deserialize_keras_object(serialized, custom_objects)
        _apply(parent, record["children"])
        return parent

    def get_config(self) -> None:
        """Keras registers only classes that have this method."""


def _as_stock(serialized: dict[str, Any]) -> dict[str, Any]:
    """A serialised layer under its original class's name, for keras-hub's check of a preset."""
    return {**serialized, **serialized.get("config", {}).get(_KEY, {}).get("class", {})}


_internals.on_preset_class_lookup(_as_stock)


def mark_parents(root: Any) -> None:
    """Gives the subclass to the layers that need it, and takes it from those that no longer do."""
    for layer in walk(root):
        _mark(layer, bool(_changes(layer)))


def _mark(layer: Any, needed: bool) -> None:
    base = kind_of(layer)
    needed = needed and not _internals.is_plain_graph(base)
    object.__setattr__(layer, "__class__", _subclass(base) if needed else base)


def _changes(parent: Any) -> Changes:
    """What loading must do again below `parent`: the "children" of the format above."""
    changes: Changes = dict(vars(parent).get(_PENDING, {}))
    if _keeps_mask(parent) and kind_of(parent) not in SPARSE:
        changes[_ITSELF] = {"form": "masked", "layout": _layout_config(form(parent).layout)}
    seen = set()
    for slot, child in slots(parent).items():
        if child in seen:
            continue
        seen.add(child)
        entry: dict[str, Any] = {}
        name, layout = form(child)
        if was_changed(child) and (name != "masked" or _keeps_mask(child)):
            entry = {"form": name, "layout": layout and _layout_config(layout)}
            if name == "sparse" and getattr(child, "lora_rank", None):
                entry["lora"] = [child.lora_rank, child.lora_alpha]
            if name == "sparse" and child.quantization_mode:
                entry["int8"] = True
        if below := _changes(child):
            entry["children"] = below
        if entry:
            changes[slot] = entry
    return changes


def _keeps_mask(layer: Any) -> bool:
    """Whether a layer is to be loaded with its mask.

    With LoRA it is not. Keras saves the kernel with the adapters merged, and a mask would cut them.
    """
    return form(layer).name == "masked" and not getattr(layer, "lora_rank", None)


def _layout_config(layout: Any) -> dict[str, Any]:
    return dict(keras.saving.serialize_keras_object(layout))


def _apply(parent: Any, changes: Changes) -> None:
    """Makes the saved changes. Those to children that do not exist yet wait for `build`."""
    found = slots(parent) | ({_ITSELF: parent} if parent.built else {})
    pending = {slot: entry for slot, entry in changes.items() if slot not in found}
    if pending and parent.built:
        raise ValueError(
            f"Layer '{parent.name}' was saved with a converted layer at '{next(iter(pending))}', "
            f"and now has none there. Has the code of {type(parent).__name__} changed?"
        )
    vars(parent)[_PENDING] = pending
    for slot, entry in changes.items():
        if slot in pending:
            continue
        if "form" in entry:
            _restore(found[slot], entry)
        if "children" in entry:
            _apply(found[slot], entry["children"])
    _mark(parent, True)


def _restore(layer: Any, entry: dict[str, Any]) -> None:
    layout = keras.saving.deserialize_keras_object(entry["layout"])
    # An argument of `from_preset`, such as `num_classes`, may have asked for a new layer here.
    has_kernel = layer.built and isinstance(layer, tuple(SPARSE))
    if layout and has_kernel and layout.shape != to_matrix_shape(layer, layer.kernel.shape):
        return
    change(layer, Form(entry["form"], layout))
    if "int8" in entry:
        layer.restore_int8()
    if "lora" in entry:
        layer.restore_lora(*entry["lora"])


@functools.cache
def _subclass(base: Any) -> type:
    """The subclass of a parent's class that adds the changes to its config."""
    names = _internals.saved_names(base)

    @functools.wraps(base.get_config)  # Keras makes a config itself only for its own method
    def get_config(self: Any) -> dict[str, Any]:
        record = {"version": _VERSION, "class": names, "children": _changes(self)}
        return {**base.get_config(self), _KEY: record}

    def from_config(cls: Any, /, config: dict[str, Any], **kwargs: Any) -> Any:
        return (Converted if _KEY in config else base).from_config(config, **kwargs)

    def after_build(self: Any) -> None:
        getattr(base, _internals.AFTER_BUILD)(self)
        _apply(self, vars(self).get(_PENDING, {}))

    def reduce(self: Any) -> Any:
        # Pickle finds a class by its name, which is the base's.
        load, *rest = base.__reduce__(self)
        is_own = getattr(load, "__self__", None) is type(self)
        return getattr(base, load.__name__) if is_own else load, *rest

    members = {
        "__module__": base.__module__,
        "__doc__": base.__doc__,
        "__reduce__": reduce,
        BASE: base,
        "get_config": get_config,
        "from_config": classmethod(from_config),
        _internals.AFTER_BUILD: after_build,
    }
    subclass: type = type(base)(base.__name__, (base,), members)
    # The first call names the subclass in saved models, and the second says what loads that name.
    keras.saving.register_keras_serializable("tf_blocksparse", "Converted")(subclass)
    serializable(Converted)
    return subclass
