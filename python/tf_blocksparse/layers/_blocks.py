"""The variable of a sparse layer, which takes values only together with their layout.

Two layouts with equally many blocks have weights of the same shape, so nothing else would notice a
mix-up. Each way of copying weights therefore carries the layout with it: checkpoints in a
`LayoutRecord`, `get_weights` in a `BlocksArray`, and legacy .h5 files in the name of a dtype.

A layout that the program fixed must match the saved one. A layout that training changed is called
learned. No program can build it again, so it is loaded with the weights.

Pickled weights name this module, so it keeps its path.
"""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import hashlib
import json
import signal
import threading
from collections.abc import Iterator, Sequence
from typing import Any

import keras
import numpy as np
import tensorflow as tf
from numpy.typing import NDArray

from tf_blocksparse import _internals
from tf_blocksparse.layers._packing import Layout, Packing
from tf_blocksparse.layouts import BlockLayout, ChannelGroups

# The square of this is still a normal float32, even when divided by a large mean squared gradient.
_LEAST_ADAFACTOR_EPSILON = 1e-16
# Keras's optimiser state with these endings holds gradients or weights, and not their squares.
_SIGNED_STATE = ("average", "average_gradient", "gradient_accumulator", "linear", "momentum")


@dataclasses.dataclass(frozen=True)
class SavedLayout:
    """A layout as it is saved beside the values of its blocks."""

    layout: Layout
    is_learned: bool
    # The training step after which `BlockRegrowth` last moved blocks, so that a resumed run does
    # not make that update again.
    moved_at: int | None = None

    @classmethod
    def read(cls, text: bytes) -> SavedLayout:
        config = json.loads(text)
        is_learned, moved_at = config.pop("learned", False), config.pop("moved_at", None)
        kind = ChannelGroups if "groups" in config else BlockLayout
        return cls(kind.from_config(config), is_learned, moved_at)

    def text(self) -> str:
        config = self.layout.get_config()
        if self.is_learned:
            config |= {"learned": True, "moved_at": self.moved_at}
        return json.dumps(config)

    @functools.cached_property
    def digest(self) -> str:
        return "layout " + hashlib.sha256(self.layout._encoded).hexdigest()[:16]

    def gives_way_to(self, other: SavedLayout) -> bool:
        """Whether a layer with this layout takes `other` when it loads weights."""
        ours, theirs = self.layout, other.layout
        if not (isinstance(ours, BlockLayout) and isinstance(theirs, BlockLayout)):
            return False
        return (self.is_learned or other.is_learned) and ours._grid == theirs._grid


class LayoutRecord(_internals.CheckedText):
    """Is saved beside the blocks in checkpoints and SavedModels."""

    def __init__(self, blocks: Blocks) -> None:
        super().__init__()
        self._blocks = blocks

    def text(self) -> str:
        return self._blocks.saved_layout.text()

    def prepare(self, text: bytes) -> None:
        self._blocks.load_layout(SavedLayout.read(text))

    def check(self, text: bytes) -> None:
        if (saved := SavedLayout.read(text).layout) != self._blocks.packing.layout:
            raise self._blocks.mismatch(f", {saved}")

    @staticmethod
    def agree(ours: bytes, theirs: bytes) -> bool:
        return SavedLayout.read(ours).layout == SavedLayout.read(theirs).layout


_internals.check_in_loaded_models(LayoutRecord, "tf_blocksparse.layout")


class _ArrayShape(tuple[int, ...]):
    """The shape of a `BlocksArray`, which also tells `_VariableShape` the array's layout."""

    saved_layout: SavedLayout


class _VariableShape(tf.TensorShape):  # type: ignore[misc]
    """The shape of a `Blocks` variable, which also matches arrays of a layout that it can take.

    `set_weights` compares the shapes with `!=` before it assigns, and a learned layout may have
    another number of blocks.
    """

    saved_layout: SavedLayout

    def __ne__(self, other: object) -> bool:
        if isinstance(other, _ArrayShape) and self.saved_layout.gives_way_to(other.saved_layout):
            return False
        return not self == other


class BlocksArray(np.ndarray[Any, Any]):
    """What `get_weights` gives: an array that knows its layout, as do those made from it."""

    digest: str | None
    saved_layout: SavedLayout | None  # pickles of formats 1 and 2 have only the digest

    def __array_finalize__(self, source: Any) -> None:
        self.digest = getattr(source, "digest", None)
        self.saved_layout = getattr(source, "saved_layout", None)

    def __array_wrap__(self, array: Any, context: Any = None, return_scalar: bool = False) -> Any:
        operands = context[1] if context else ()
        if len({getattr(operand, "digest", None) for operand in operands} - {None}) > 1:
            raise ValueError(
                "These weights have different layouts, so their blocks do not correspond. Combine "
                "the layers' dense `kernel`s instead."
            )
        return array[()] if array.ndim == 0 else super().__array_wrap__(array, context)

    def __array_function__(self, function: Any, types: Any, args: Any, kwargs: Any) -> Any:
        # Loading is too late to refuse: nothing would show that the numbers had another layout.
        if function in (np.save, np.savez, np.savez_compressed):
            arrays = [each for each in (*args, *kwargs.values()) if isinstance(each, BlocksArray)]
            if any(each.saved_layout and each.saved_layout.is_learned for each in arrays):
                raise ValueError(
                    f"np.{function.__name__} would lose the layout that training gave these "
                    "blocks, without which they cannot be loaded. Use save_weights, or pickle the "
                    "weights. To write only the numbers, give np.asarray of each."
                )
        return super().__array_function__(function, types, args, kwargs)

    def __reduce__(self) -> tuple[Any, ...]:
        text = self.saved_layout and self.saved_layout.text().encode()
        return _labelled, (np.asarray(self), self.digest, text)

    @property  # type: ignore[misc]
    def shape(self) -> tuple[int, ...]:
        if self.saved_layout is None:
            return tuple(super().shape)
        shape = _ArrayShape(super().shape)
        shape.saved_layout = self.saved_layout
        return shape


def _labelled(values: NDArray[Any], digest: str | None, text: bytes | None = None) -> BlocksArray:
    array = values.view(BlocksArray)
    array.digest, array.saved_layout = digest, SavedLayout.read(text) if text else None
    return array


class Blocks(_internals.RecordedVariable):
    """`[*taps, *layout.weight_shape]`. It is named as the kernel that it stands for."""

    probe: Any = None  # a `GradientProbe`, for the one step in which `BlockRegrowth` measures

    def __init__(self, initializer: Any, packing: Packing, dtype: str) -> None:
        self.packing = packing
        self._saved_layout = SavedLayout(packing.layout, is_learned=False)
        self.record = LayoutRecord(self)
        super().__init__(initializer, packing.shape, dtype, name="kernel")

    @property
    def saved_layout(self) -> SavedLayout:
        return self._saved_layout

    @saved_layout.setter
    def saved_layout(self, saved: SavedLayout) -> None:
        self._saved_layout = saved
        if saved.is_learned:  # `get_state_tree` gives the inner variable, which `assign` may get.
            with _internals.without_autocast():
                self.value.saved_layout = saved

    @property
    def overwrite_with_gradient(self) -> bool:
        """An optimiser asks this as it builds, which is the one chance to learn of it in time.

        Adafactor multiplies the mean squared gradients of a row and of a column. A block often has
        one of each with no gradient, and at the default epsilon their product is zero, which turns
        all the weights to NaN.
        """
        if optimizer := _internals.caller(keras.optimizers.Adafactor):
            optimizer.epsilon_1 = max(optimizer.epsilon_1, _LEAST_ADAFACTOR_EPSILON)
        return bool(super().overwrite_with_gradient)

    @overwrite_with_gradient.setter
    def overwrite_with_gradient(self, value: bool) -> None:
        keras.Variable.overwrite_with_gradient.fset(self, value)

    @property
    def shape(self) -> tf.TensorShape:
        shape = _VariableShape(self.packing.shape)
        shape.saved_layout = self.saved_layout
        return shape

    def operands(self) -> tuple[Any, Any]:
        """The blocks and the layout to compute with."""
        return self.probe.widen() if self.probe else (self, self.packing.layout)

    def numpy(self) -> BlocksArray:
        array = _labelled(super().numpy(), self.saved_layout.digest)
        array.saved_layout = self.saved_layout
        return array

    def __array__(self, dtype: Any = None, *, copy: bool | None = None) -> Any:
        values = np.array(super().numpy(), dtype, copy=copy)
        # A legacy .h5 file keeps nothing of an array but its values and its dtype.
        is_legacy = _internals.is_saving_legacy_file()
        return values.view([(self.saved_layout.digest, values.dtype)]) if is_legacy else values

    def assign(self, value: Any) -> Any:
        digest = getattr(value, "digest", None)
        if isinstance(value, np.ndarray) and value.dtype.names:  # from a legacy .h5 file
            digest, value = value.dtype.names[0], value[value.dtype.names[0]]
        if saved := getattr(value, "saved_layout", None):
            self.load_layout(saved, shape=tuple(value.shape))
        elif digest not in (None, self.saved_layout.digest):
            raise self.mismatch()
        elif digest is None and isinstance(value, np.ndarray):
            self._check_plain_array()
        return super().assign(value)

    def _check_plain_array(self) -> None:
        """Moving blocks keeps their number, so weights from before the move would fit unnoticed."""
        if self.saved_layout.moved_at is not None and _internals.is_setting_weights():
            raise ValueError(
                f"Training has moved the blocks of '{self.path}', and set_weights got a plain "
                "array, which does not say where its blocks belong. Give it what get_weights gave, "
                "or use load_weights. If the array is for the present layout, give it as a tensor."
            )

    def load_layout(self, saved: SavedLayout, shape: tuple[int, ...] | None = None) -> None:
        """Makes room for values of the layout `saved`, or refuses them and changes nothing."""
        if saved.layout == self.packing.layout:
            if saved.is_learned:
                self.saved_layout = saved
            return
        if not self.saved_layout.gives_way_to(saved):
            raise self.mismatch(f", {saved.layout}")
        wanted = dataclasses.replace(self.packing, layout=saved.layout).shape
        if shape not in (None, wanted):
            raise ValueError(f"'{self.path}' needs weights of shape {wanted}, got {shape}")
        change_layouts([(self, saved.layout)])
        self.saved_layout = dataclasses.replace(saved, is_learned=True)

    def mismatch(self, other: str = "") -> ValueError:
        return ValueError(
            f"'{self.path}' has {self.packing.layout}, but these weights were saved with a "
            f"different layout{other}. Build the layer with the layout, or the density, block_size "
            "and seed, that they were saved with. A layout that training changed loads into a "
            "layer of the same shape and block size, from any file but a legacy .h5."
        )


def change_layouts(changes: Sequence[tuple[Blocks, Layout]]) -> None:
    """Gives each variable its new, learned layout. Blocks that stay keep their values and state.

    The Keras variables stay the same objects, so layers, optimisers and checkpoints go on holding
    them. The `tf.function`s that read them are traced again.
    """
    users = _internals.VariableUsers([blocks for blocks, _ in changes])
    users.forget_traces()
    with _without_interrupts(), tf.init_scope(), _internals.without_autocast():
        for blocks, layout in changes:
            old, new = blocks.packing, dataclasses.replace(blocks.packing, layout=layout)
            for optimizer in users.optimizers_of(blocks):
                if not _internals.is_loaded_already(optimizer):
                    _move_state(optimizer, blocks, old, new)
            values = new.take_from(old, tf.convert_to_tensor(blocks))
            blocks.packing = new
            _internals.replace_value(blocks, values)
            blocks.saved_layout = SavedLayout(layout, True, blocks.saved_layout.moved_at)


@contextlib.contextmanager
def _without_interrupts() -> Iterator[None]:
    """Holds Ctrl-C back, which would otherwise leave a variable and its state in two layouts."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    held: list[int] = []
    handler = signal.signal(signal.SIGINT, lambda number, frame: held.append(number))
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, handler)
        if held:
            signal.raise_signal(signal.SIGINT)


def _move_state(optimizer: Any, blocks: Blocks, old: Packing, new: Packing) -> None:
    """Rearranges an optimiser's state for these blocks from the old layout to the new one."""
    leading = old.shape[:-2]  # Adafactor's state lacks one of a block's own two axes
    for state in _internals.optimizer_state(optimizer, blocks):
        values = state.numpy()
        if values.shape[: len(leading)] != leading:
            continue
        # A sum of squares divides the step. From zero, a new block would take steps several times
        # too large, so it starts from the mean.
        is_scale = values.size and values.min() >= 0 and not state.name.endswith(_SIGNED_STATE)
        fill = values.mean(dtype=np.float64) if is_scale else 0
        _internals.replace_value(state, new.take_from(old, tf.constant(values), fill))
