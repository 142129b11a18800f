"""Names in saved models, and the record that ties saved blocks to their layout."""

from __future__ import annotations

import json
from typing import Any, TypeVar

import keras
import tensorflow as tf

from tf_blocksparse.layouts import BlockLayout, ChannelGroups

_Class = TypeVar("_Class", bound=type)


def serializable(cls: _Class) -> _Class:
    """Lets Keras find `cls` by a name that saved models hold, so the name may never change."""
    keras.saving.register_keras_serializable("tf_blocksparse")(cls)
    return cls


serializable(BlockLayout)
serializable(ChannelGroups)


class LayoutRecord(tf.train.experimental.PythonState):  # type: ignore[misc]
    """Is saved beside a layer's blocks, and refuses to load under another layout.

    Two layouts with as many blocks have weights of one shape, so nothing else would notice.
    """

    def __init__(self, layer_name: str, layout: Any) -> None:
        self._layer_name = layer_name
        self._layout = layout

    def serialize(self) -> str:
        return json.dumps(self._layout.get_config())

    def deserialize(self, string_value: str | bytes) -> None:
        config = json.loads(string_value)
        saved = (ChannelGroups if "groups" in config else BlockLayout).from_config(config)
        if saved != self._layout:
            raise ValueError(
                f"Layer '{self._layer_name}' has {self._layout}, but these weights were saved with "
                f"a different layout, {saved}. Build the layer with the layout, or the density, "
                "block_size and seed, that they were saved with."
            )
