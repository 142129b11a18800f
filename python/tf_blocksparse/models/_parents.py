"""Lets changed layers survive saving when their parent makes its children itself.

Such a parent becomes an instance of a subclass that is made here, with the same name. Its config
gains one key, and is loaded by `Converted`. Saved models hold this format for good:

    "tf_blocksparse": {
        "version": 1,
        "class": {"module": ..., "class_name": ..., "registered_name": ...},
        "children": {slot: {"form": ..., "layout": ...} or {"children": {...}}},
    }
"""

from __future__ import annotations

import functools
from typing import Any

import keras
from keras.src.models import Functional
from keras.src.saving.serialization_lib import serialize_with_public_class

from tf_blocksparse.layers._saving import serializable
from tf_blocksparse.layouts._value import check_config
from tf_blocksparse.models._forms import Form, change, form, was_changed
from tf_blocksparse.models._objects import slots, walk

_KEY = "tf_blocksparse"
_VERSION = 1
_PENDING = "_tf_blocksparse_pending"  # changes to children that the parent's `build` will make
_BASE = "_tf_blocksparse_base"

Changes = dict[str, dict[str, Any]]


@serializable
class Converted:
    """Makes a parent from its own config, and then changes its children again."""

    @staticmethod
    def from_config(config: dict[str, Any], custom_objects: Any = None) -> Any:
        config = dict(config)
        record = config.pop(_KEY)
        check_config("A converted layer", record, _VERSION, "class", "children")
        serialized = {**record["class"], "config": config}
        parent = keras.saving.deserialize_keras_object(serialized, custom_objects)
        _apply(parent, record["children"])
        return parent

    def get_config(self) -> None:
        """Keras registers only classes that have this method."""


def mark_parents(root: Any) -> None:
    """Gives the subclass to the layers that need it, and takes it from those that no longer do."""
    for layer in walk(root):
        _mark(layer, bool(_changes(layer)))


def _mark(layer: Any, needed: bool) -> None:
    base = vars(type(layer)).get(_BASE, type(layer))
    # The configs of these two hold their children's.
    needed = needed and base not in (Functional, keras.Sequential)
    object.__setattr__(layer, "__class__", _subclass(base) if needed else base)


def _changes(parent: Any) -> Changes:
    changes: Changes = dict(vars(parent).get(_PENDING, {}))
    seen = set()
    for slot, child in slots(parent).items():
        if child in seen:
            continue
        seen.add(child)
        if was_changed(child):
            name, layout = form(child)
            changes[slot] = {"form": name, "layout": layout and _layout_config(layout)}
        elif below := _changes(child):
            changes[slot] = {"children": below}
    return changes


def _layout_config(layout: Any) -> dict[str, Any]:
    return dict(keras.saving.serialize_keras_object(layout))


def _apply(parent: Any, changes: Changes) -> None:
    found = slots(parent)
    pending = {slot: entry for slot, entry in changes.items() if slot not in found}
    if pending and parent.built:
        raise ValueError(
            f"Layer '{parent.name}' was saved with a converted layer at '{next(iter(pending))}', "
            f"and now has none there. Has the code of {type(parent).__name__} changed?"
        )
    vars(parent)[_PENDING] = pending
    _mark(parent, True)
    for slot, entry in changes.items():
        if slot in pending:
            continue
        if "children" in entry:
            _apply(found[slot], entry["children"])
        else:
            layout = keras.saving.deserialize_keras_object(entry["layout"])
            change(found[slot], Form(entry["form"], layout))


@functools.cache
def _subclass(base: Any) -> type:
    names = serialize_with_public_class(base)
    names = {key: names[key] for key in ("module", "class_name", "registered_name")}

    @functools.wraps(base.get_config)  # Keras makes a config itself only for its own method
    def get_config(self: Any) -> dict[str, Any]:
        record = {"version": _VERSION, "class": names, "children": _changes(self)}
        return {**base.get_config(self), _KEY: record}

    def from_config(cls: Any, /, config: dict[str, Any], **kwargs: Any) -> Any:
        return (Converted if _KEY in config else base).from_config(config, **kwargs)

    def _post_build(self: Any) -> None:
        base._post_build(self)
        _apply(self, vars(self).get(_PENDING, {}))

    members = {
        "__module__": base.__module__,
        "__doc__": base.__doc__,
        _BASE: base,
        "get_config": get_config,
        "from_config": classmethod(from_config),
        "_post_build": _post_build,
    }
    subclass: type = type(base)(base.__name__, (base,), members)
    # The first call names the subclass in saved models, and the second says what loads that name.
    keras.saving.register_keras_serializable("tf_blocksparse", "Converted")(subclass)
    serializable(Converted)
    return subclass
