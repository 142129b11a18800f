"""TensorFlow and Keras: what their files hold beside a variable."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import keras
import tensorflow as tf
from keras.src.saving.keras_saveable import KerasSaveable
from keras.src.utils.tracking import no_automatic_dependency_tracking


def checkpoint_children(value: Any) -> dict[str, Any]:
    """The objects that a checkpoint reaches from `value`, by name.

    The public `tf.train.TrackableView` leaves out objects that do not track their attributes.
    """
    return dict(vars(value).get("_self_unconditional_dependency_names", {}))


@no_automatic_dependency_tracking  # type: ignore[untyped-decorator]
def set_checkpoint_children(value: Any, children: dict[str, Any]) -> None:
    """Makes checkpoints save these objects under `value`. A child of None is removed.

    The names need not be those of attributes, as they must be for public tracking.
    """
    for name, child in children.items():
        if child is None:
            value._delete_tracking(name)
        else:
            value._track_trackable(child, name, overwrite=True)


class _TextAsName(tf.__internal__.tracking.Trackable):  # type: ignore[misc]
    """Saves some text as the name of an empty child, and gives a restored one to `read`."""

    _PREFIX = "text: "

    def __init__(self, text: Callable[[], str], read: Callable[[bytes], None]) -> None:
        self._text, self._read, self._empty = text, read, tf.__internal__.tracking.Trackable()

    def _trackable_children(self, save_type: str = "checkpoint", **_: Any) -> dict[str, Any]:
        return {self._PREFIX + self._text(): self._empty}

    def _lookup_dependency(self, name: str, cached_dependencies: Any = None) -> Any:
        """Restoring calls this with the name of each saved child."""
        if name.startswith(self._PREFIX):
            self._read(name.removeprefix(self._PREFIX).encode())
        return self._empty


class CheckedText(_TextAsName):
    """Text that a checkpoint saves, and that is checked instead of assigned when it is restored.

    It is saved as a name and as a value. Restoring reads all names before any value, so `prepare`
    can still refuse the checkpoint whole, or give variables the shapes that their values need.
    Older checkpoints have only the value. Its key is that of TensorFlow's `PythonState`.

    A subclass defines `text` and `check`.
    """

    text: Callable[[], str]
    check: Callable[[bytes], None]

    def __init__(self) -> None:
        super().__init__(self.text, self.prepare)

    def prepare(self, text: bytes) -> None:
        self.check(text)

    def _serialize_to_tensors(self) -> dict[str, tf.Tensor]:
        with tf.device("/CPU:0"):
            return {"py_state": tf.constant(self.text())}

    def _restore_from_tensors(self, restored: dict[str, tf.Tensor]) -> Any:
        if not tf.is_symbolic_tensor(restored["py_state"]):  # else a SavedModel loads its own
            self.check(restored["py_state"].numpy())
        return tf.no_op()

    def _copy_trackable_to_cpu(self, object_map: dict[Any, Any]) -> None:
        object_map[self] = self


class HoldsCheckedText:
    """A base for trackable objects, which puts their `CheckedText` in a SavedModel as a name only.

    With a value, TensorFlow could not save the loaded model again. It also does not restore a
    variable's children, and warns of each that has a value.
    """

    def _trackable_children(self, save_type: str = "checkpoint", **options: Any) -> Any:
        children = super()._trackable_children(save_type, **options)  # type: ignore[misc]
        if save_type != "savedmodel":
            return children
        return {
            name: _TextAsName(child.text, child.check) if isinstance(child, CheckedText) else child
            for name, child in children.items()
        }


class SavedByKeras(KerasSaveable):  # type: ignore[misc]
    """Keras calls its `save_own_variables` and `load_own_variables` for a layer that holds it.

    The public classes that get those calls are layers, metrics and optimisers.
    """

    __reduce__ = object.__reduce__  # Keras's would pickle it as a model.

    def _obj_type(self) -> str:
        return "Operation"


class RecordedVariable(HoldsCheckedText, keras.Variable):  # type: ignore[misc]
    """Has its `record` beside it in checkpoints, and in exports, which hold the inner variable."""

    record: CheckedText

    def _initialize(self, value: Any) -> None:
        super()._initialize(value)
        set_checkpoint_children(self, {"record": self.record})
        as_name = _TextAsName(self.record.text, self.record.check)
        set_checkpoint_children(self._value, {"record": as_name})
