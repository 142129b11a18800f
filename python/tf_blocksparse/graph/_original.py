"""What `optimize` traces, held so that dropping a Keras model frees the weights that are packed."""

from __future__ import annotations

import types
import weakref
from collections.abc import Callable
from typing import Any

import keras

from tf_blocksparse.graph._fixed import Store
from tf_blocksparse.models._copy import copy_model


class Original:
    def __init__(self, function: Any) -> None:
        self._kept = function
        self._alive: Callable[[], Any] = lambda: None
        self._is_loose = False

    @property
    def function(self) -> Any:
        alive = self._alive()
        return self._kept if alive is None else alive

    @property
    def owner(self) -> Any:
        """The object of a method, or else the function itself."""
        return getattr(self.function, "__self__", self.function)

    def loosen(self, store: Store) -> None:
        """From now on it keeps only a copy without those weights, which still traces."""
        function, owner = self.function, self.owner
        is_method = isinstance(function, types.MethodType)
        is_layer = isinstance(owner, keras.Layer) and (is_method or function is owner)
        if self._is_loose or not is_layer or not store.packed:
            return
        self._is_loose = True
        try:
            copy = copy_model(owner, store.hollow)
        except (TypeError, ValueError):  # it is tied to something that no copy can replace
            return
        self._kept = types.MethodType(function.__func__, copy) if is_method else copy
        self._alive = weakref.WeakMethod(function) if is_method else weakref.ref(function)
