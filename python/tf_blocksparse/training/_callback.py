"""What the two callbacks share: finding their layers, and counting steps."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Iterable
from typing import Any

import keras
import tensorflow as tf

from tf_blocksparse import _internals
from tf_blocksparse.layers._base import BlockSparseLayer
from tf_blocksparse.layers._dense_kernel import variable_of
from tf_blocksparse.models._objects import walk
from tf_blocksparse.models._obstacles import LayerFilter, Obstacles, check_filter
from tf_blocksparse.training._fit import TrainStep, optimizers_of

_CENTRAL = tf.distribute.experimental.CentralStorageStrategy


class BlockCallback(keras.callbacks.Callback):  # type: ignore[misc]
    """The base of both callbacks. A subclass defines `_start`, `_before_step` and `_after_step`.

    The same hooks serve `fit` and a user's own loop, which may leave `on_train_batch_begin` out.
    """

    def __init__(self, owner: str, layer_filter: LayerFilter) -> None:
        super().__init__()
        check_filter(owner, layer_filter)
        self._owner, self._filter = owner, layer_filter
        self._has_started = False
        self._calls_batch_begin = False  # whether the training loop calls `on_train_batch_begin`
        self._optimizers: list[Any] = []  # those that the model holds
        self._step = 0  # where the schedule stands
        self._iterations: int | None = None  # the optimiser's count when `_step` was last set
        self._first_iterations = 0  # the optimiser's count before the first step of this run
        self._batches = 0  # that the optimisers had seen after the last one
        self._calls: int | None = None  # how often Keras's step had run when this batch began

    def _start(self, latest_step: int) -> None:
        """Finds the layers, and sets `_step`, to at most `latest_step`."""
        raise NotImplementedError

    def _before_step(self, step: TrainStep | None) -> None:
        raise NotImplementedError

    def _after_step(self, is_own_loop: bool, steps_taken: int) -> None:
        raise NotImplementedError

    def on_train_begin(self, logs: Any = None) -> None:
        strategy = getattr(self.model, "distribute_strategy", None)
        if isinstance(strategy, _CENTRAL) and strategy.num_replicas_in_sync > 1:
            raise ValueError(f"{self._owner} needs MirroredStrategy, not CentralStorageStrategy")
        self._has_started = self._calls_batch_begin = False
        self._optimizers = optimizers_of(self.model)
        self._first_iterations, self._batches = self._count_iterations(), self._count_batches()

    def on_train_batch_begin(self, batch: int, logs: Any = None) -> None:
        self._calls_batch_begin = True
        # The run starts here and not in `on_train_begin`, where a later callback may still restore
        # a checkpoint.
        if not self._has_started:
            self._first_iterations = self._count_iterations()
            if all(layer.built for layer in walk(self.model)):
                self._start_run()
        step = TrainStep.of(self.model)
        self._calls = step.calls if step else None
        if self._has_started:
            self._before_step(step)

    def on_train_batch_end(self, batch: int, logs: Any = None) -> None:
        if not self._has_started:  # the first step built the model
            self._start_run()
        step, iterations = TrainStep.of(self.model), self._count_iterations()
        # If Keras's step did not run during this batch, the user's own loop trained the model.
        is_own_loop = step is None or self._calls in (None, step.calls)
        taken = iterations - (self._iterations or 0)
        before, self._batches = self._batches, self._count_batches()
        is_built = any(optimizer.built for optimizer in self._optimizers)
        if (is_own_loop and self._batches == before) or not is_built:
            taken = taken or 1  # The model may not know the optimiser that trains it.
        self._step, self._iterations = self._step + taken, iterations
        self._after_step(is_own_loop, taken)

    def on_train_end(self, logs: Any = None) -> None:
        TrainStep.remove(self.model)
        self._has_started = False

    def _count_iterations(self) -> int:
        return max((int(each.iterations.numpy()) for each in self._optimizers), default=0)

    def _count_batches(self) -> int:
        return sum(map(_internals.batches_seen, self._optimizers))

    def _start_run(self) -> None:
        # If the optimiser has not moved since this callback last ran, the schedule goes on from its
        # own step, which may differ from the optimiser's count.
        iterations = self._first_iterations
        self._start(self._step if iterations == self._iterations else iterations)
        self._iterations, self._has_started = iterations, True

    def _find_layers(
        self, kinds: tuple[type, ...], wanted: str, obstacle: Callable[[Any], str | None]
    ) -> list[Any]:
        """The model's trainable layers of these kinds for which `obstacle` gives no reason."""
        obstacles = Obstacles(self._owner, self.model, self._filter)
        trainable = {id(weight) for weight in self.model.trainable_weights}

        def why_not(layer: Any) -> str | None:
            if reason := obstacles.to_blocks(layer):
                return reason
            if id(variable_of(layer.kernel)) not in trainable:
                return "it is frozen"
            return obstacle(layer)

        reasons = {x: why_not(x) for x in obstacles.paths if isinstance(x, kinds)}

        def listed(layers: Iterable[Any]) -> str:
            return "".join(f"\n  {obstacles.paths[x]}: {reasons[x]}" for x in layers)

        if all(reasons.values()):
            raise ValueError(f"{self._owner}: '{self.model.name}' has no {wanted}{listed(reasons)}")
        sparse = [x for x, reason in reasons.items() if reason and isinstance(x, BlockSparseLayer)]
        wanted_by_user = [x for x in sparse if x.trainable and not obstacles.is_left_out(x)]
        if lines := listed(filter(obstacles.to_blocks, wanted_by_user)):
            warnings.warn(f"{self._owner} leaves these sparse layers alone:{lines}", stacklevel=2)
        return [layer for layer, reason in reasons.items() if not reason]
