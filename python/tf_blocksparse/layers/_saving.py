"""The names by which saved models know this package's classes."""

from __future__ import annotations

from typing import TypeVar

import keras

from tf_blocksparse.layouts import BlockLayout, ChannelGroups

_Class = TypeVar("_Class", bound=type)


def serializable(cls: _Class) -> _Class:
    """Lets Keras find `cls` by a name that saved models hold, so the name may never change."""
    keras.saving.register_keras_serializable("tf_blocksparse")(cls)
    return cls


serializable(BlockLayout)
serializable(ChannelGroups)
