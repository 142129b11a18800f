"""TensorFlow: what a checkpoint holds beside a variable."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import keras
import tensorflow as tf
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


class CheckedText(tf.__internal__.tracking.Trackable):  # type: ignore[misc]
    """Text that a checkpoint saves, and that is checked instead of assigned when it is restored.

    A subclass defines `text` and `check`. The key is that of TensorFlow's `PythonState`, which is
    not used itself because it cannot be in a SavedModel.
    """

    text: Callable[[], str]
    check: Callable[[bytes], None]

    def _serialize_to_tensors(self) -> dict[str, tf.Tensor]:
        with tf.device("/CPU:0"):
            return {"py_state": tf.constant(self.text())}

    def _restore_from_tensors(self, restored: dict[str, tf.Tensor]) -> Any:
        if not tf.is_symbolic_tensor(restored["py_state"]):  # else a SavedModel loads its own
            self.check(restored["py_state"].numpy())
        return tf.no_op()

    def _copy_trackable_to_cpu(self, object_map: dict[Any, Any]) -> None:
        object_map[self] = self


class _TextAsName(tf.__internal__.tracking.Trackable):  # type: ignore[misc]
    """Saves a `CheckedText` as the name of an empty child, where it must not have a value.

    `tf.saved_model.load` does not restore a variable's children, and warns of each with a value.
    """

    PREFIX = "text: "

    def __init__(self, record: CheckedText) -> None:
        self._record, self._empty = record, tf.__internal__.tracking.Trackable()

    def _trackable_children(self, save_type: str = "checkpoint", **_: Any) -> dict[str, Any]:
        return {self.PREFIX + self._record.text(): self._empty}

    def _lookup_dependency(self, name: str, cached_dependencies: Any = None) -> Any:
        """Restoring calls this with the name of each saved child."""
        if name.startswith(self.PREFIX):
            self._record.check(name.removeprefix(self.PREFIX).encode())
        return self._empty


class AnnouncedText(CheckedText):
    """Also saves the text as a child's name. Restoring reads all names before any value.

    So `prepare` gets the text while it can still give variables the shapes that their values need.
    """

    prepare: Callable[[bytes], None]

    def __init__(self) -> None:
        self._empty = tf.__internal__.tracking.Trackable()

    def _trackable_children(self, save_type: str = "checkpoint", **_: Any) -> dict[str, Any]:
        return {_TextAsName.PREFIX + self.text(): self._empty}

    def _lookup_dependency(self, name: str, cached_dependencies: Any = None) -> Any:
        if name.startswith(_TextAsName.PREFIX):
            self.prepare(name.removeprefix(_TextAsName.PREFIX).encode())
        return self._empty


class RecordedVariable(keras.Variable):  # type: ignore[misc]
    """Has its `record` beside it in checkpoints, and in exports, which hold the inner variable."""

    record: CheckedText

    def _initialize(self, value: Any) -> None:
        super()._initialize(value)
        set_checkpoint_children(self, {"record": self.record})
        set_checkpoint_children(self._value, {"record": _TextAsName(self.record)})

    def _trackable_children(self, save_type: str = "checkpoint", **options: Any) -> Any:
        children = super()._trackable_children(save_type, **options)
        if save_type == "savedmodel":
            children["record"] = _TextAsName(self.record)
        return children
