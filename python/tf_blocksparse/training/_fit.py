"""Where the callbacks meet Keras's training: its optimisers, its step and its other callbacks."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Sequence
from typing import Any

import keras

from tf_blocksparse import _internals
from tf_blocksparse.training._mask import KernelMask


def optimizers_of(model: Any) -> list[Any]:
    """The optimisers in a model's attributes. With its own `train_step` it may have several."""
    found = []
    for value in vars(model).values():
        items = list(value.values()) if isinstance(value, dict) else value
        items = items if isinstance(items, list | tuple) else [items]
        found += [item for item in items if isinstance(item, keras.Optimizer)]
    return found


def optimizers_that_train(masks: Sequence[KernelMask]) -> list[Any]:
    """The optimisers of these kernels, including wrapped ones and those of a user's own loop.

    Finding them takes a tenth of a second.
    """
    kernels = [mask.variable for mask in masks]
    return _internals.VariableUsers(kernels).optimizers_of(*kernels)


class TrainStep:
    """Takes the place of a model's `train_function`, and applies masks inside the compiled step.

    That way neither an interruption nor another callback finds pruned blocks grown back. An
    interrupted `fit` leaves this object on the model, so it masks only a step for which a callback
    has asked.
    """

    def __init__(self, model: Any) -> None:
        self._model = model
        self._plain = model.train_function
        self._functions: dict[tuple[KernelMask, ...], Any] = {}
        self._asked: dict[KernelMask, Any] = {}  # with the history of the `fit` that asked
        self._after_call = contextlib.ExitStack()
        self.calls = 0

    @classmethod
    def of(cls, model: Any) -> TrainStep | None:
        """The model's `TrainStep`, installed if need be. None if Keras has never trained it."""
        step = getattr(model, "train_function", None)
        if step is not None and not isinstance(step, cls):
            step = model.train_function = cls(model)
        return step

    @classmethod
    def remove(cls, model: Any) -> None:
        if isinstance(step := getattr(model, "train_function", None), cls):
            model.train_function = step._plain

    def ask_for_masks(self, masks: Sequence[KernelMask]) -> None:
        """Has the next step apply these masks, if it belongs to the same `fit` as this call."""
        self._asked |= dict.fromkeys(masks, getattr(self._model, "history", None))

    def after_next_call(self, function: Callable[[], None]) -> None:
        """Runs `function` after the next step, even if that step raises."""
        self._after_call.callback(function)

    def __call__(self, data: Any) -> Any:
        history = getattr(self._model, "history", None)
        masks = tuple(mask for mask, asker in self._asked.items() if asker is history)
        self._asked, self.calls = {}, self.calls + 1
        if not masks:
            self._functions = {}  # which frees the masks of earlier steps
        elif masks not in self._functions:
            self._functions = {masks: self._make(masks)}
        with self._after_call:
            return (self._functions[masks] if masks else self._plain)(data)

    def _make(self, masks: Sequence[KernelMask]) -> Any:
        """Has Keras compile a step that also applies the masks, and leaves the model as it was."""
        model = self._model
        plain, before = model.train_step, dict(vars(model))

        # The optimisers are looked for only after the step, because the step may be what builds
        # them.
        optimizers = functools.cache(lambda: optimizers_that_train(masks))

        def train_step(data: Any) -> Any:
            logs = plain(data)
            for mask in masks:
                mask.apply(optimizers())
            return logs

        vars(model)["train_step"] = train_step
        try:
            model.make_train_function(force=True)
            return model.train_function
        finally:
            del vars(model)["train_step"]
            vars(model).update(before)


class BestEpochs:
    """The other callbacks that keep the best epoch's weights.

    Weights that are still denser than was asked are of no use, so `BlockPruning` makes those
    callbacks forget each epoch before the final density.
    """

    def __init__(self, callbacks: Sequence[Any]) -> None:
        kinds = (keras.callbacks.EarlyStopping, keras.callbacks.ModelCheckpoint)
        # Until its first epoch, `best` is the threshold that the user gave.
        self._thresholds = [
            (callback, callback.best if callback.monitor_op is None else None)
            for callback in callbacks
            if isinstance(callback, kinds)
        ]

    def forget(self) -> None:
        """Resets those callbacks, so that no epoch so far counts as the best."""
        for callback, threshold in self._thresholds:
            if isinstance(callback, keras.callbacks.EarlyStopping):
                callback.best, callback.best_weights, callback.wait = None, None, 0
            else:
                callback.best = threshold
