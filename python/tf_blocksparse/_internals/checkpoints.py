"""TensorFlow and Keras: what their files hold beside a variable."""

from __future__ import annotations

import weakref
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

    A subclass defines `text` and `check`. For SavedModels it also defines `agree`, which says
    whether two texts stand for the same layout, and is given to `check_in_loaded_models`.
    """

    text: Callable[[], str]
    check: Callable[[bytes], None]
    agree: Callable[[bytes, bytes], bool]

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


class _ExportedText(_TextAsName):
    """A `CheckedText` as a name only, which is its form in a SavedModel.

    The loader does not let checkpoints reach a variable's children. So if the text is the child of
    a variable, it saves a link back to it, through which `LoadedText` makes up for that.
    """

    def __init__(self, record: CheckedText, parent: Any) -> None:
        super().__init__(record.text, record.check)
        self.kind = type(record)
        is_variable = isinstance(parent, tf.Variable | keras.Variable)
        # A cycle would keep the weights in memory until the garbage collector runs.
        self._variable = weakref.ref(parent) if is_variable else None

    def _trackable_children(self, save_type: str = "checkpoint", **_: Any) -> dict[str, Any]:
        children = super()._trackable_children()
        if save_type == "savedmodel" and self._variable:
            children["variable"] = self._variable()
        return children


class LoadedText(_ExportedText):
    """What `tf.saved_model.load` makes of an `_ExportedText`. The graph's layout cannot change."""

    def __init__(self, kind: type[CheckedText], text: str = "") -> None:
        _TextAsName.__init__(self, self._get_text, self._check)
        self.kind, self._variable, self._loaded = kind, None, text

    def add_child(self, name: str, child: Any) -> None:
        if name == "variable":
            self._variable = weakref.ref(child)
            set_checkpoint_children(child, {"record": self})
        else:
            self._loaded = name.removeprefix(self._PREFIX)

    def _get_text(self) -> str:
        return self._loaded

    def _check(self, text: bytes) -> None:
        ours = self._loaded.encode()
        if text != ours and not self.kind.agree(ours, text):
            raise ValueError(
                "These weights were saved with a different layout, or different frozen weights, "
                "than this SavedModel has. Its graph cannot change. Restore them into the model "
                "that they came from, and export that."
            )


def check_in_loaded_models(kind: type[CheckedText], identifier: str) -> None:
    """Has loaded SavedModels check text of this kind. Files hold `identifier`: never change it.

    No public function gives a loaded object code. Without this package, it loads as a plain one.
    """
    load = tf.__internal__.saved_model.load
    version = load.VersionedTypeRegistration(
        lambda proto: LoadedText(kind),
        version=1,
        min_producer_version=1,
        min_consumer_version=1,
        setter=LoadedText.add_child,
    )
    load.register_revived_type(
        identifier, lambda value: isinstance(value, _ExportedText) and value.kind is kind, [version]
    )


def attach_record(variable: tf.Variable, record: CheckedText) -> None:
    """Saves `record` wherever `variable` goes, as into Keras's exports, which hold nothing else."""
    set_checkpoint_children(variable, {"record": _ExportedText(record, variable)})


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
            name: _ExportedText(child, self) if isinstance(child, CheckedText) else child
            for name, child in children.items()
        }


class PartOfSavedModels(tf.__internal__.tracking.Trackable):  # type: ignore[misc]
    """Gives a SavedModel the objects that its `_saved_children` names, and a checkpoint none.

    It is asked after the functions of the module that holds it are traced. A public `tf.Module`
    would have to know its children before that.
    """

    _saved_children: Callable[[], dict[str, Any]]

    def _trackable_children(self, save_type: str = "checkpoint", **_: Any) -> dict[str, Any]:
        return self._saved_children() if save_type == "savedmodel" else {}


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
        attach_record(self._value, self.record)
