"""`BlockPruning`."""

from __future__ import annotations

import bisect
import warnings
from typing import Any

import keras

from tf_blocksparse import _internals
from tf_blocksparse.layers._dense_kernel import variable_of
from tf_blocksparse.layers._product import to_matrix_shape
from tf_blocksparse.layouts._geometry import BlockSize, block_pair, fraction, integer
from tf_blocksparse.models._forms import SPARSE
from tf_blocksparse.models._objects import walk
from tf_blocksparse.models._obstacles import LayerFilter, Obstacles, check_filter
from tf_blocksparse.models._selection import last_layers
from tf_blocksparse.ops._payoff import why_too_narrow
from tf_blocksparse.pruning._mask import KernelMask
from tf_blocksparse.pruning._training import BestEpochs, MaskedStep, apply_masks, optimizers_of

_OWNER = "BlockPruning"
_UPDATES = 50  # in a schedule, unless `frequency` is given


class BlockPruning(keras.callbacks.Callback):  # type: ignore[misc]
    """Zeroes the smallest blocks during training, in each layer that `sparsify` can convert.

    At a fraction `t` of the way from `begin_step` to `end_step`, a layer keeps
    `density + (1 - density) * (1 - t)**3` of its blocks. Steps are the optimiser's `iterations`,
    so a run that resumes from a checkpoint continues its schedule. A model that is denser than
    that joins the schedule at its own density.

    Args:
        density: the fraction of each layer's blocks that is left at the end.
        block_size: an int, or `(rows, columns)`. Give `sparsify` the same.
        begin_step: when pruning starts.
        end_step: when `density` is reached.
        frequency: the steps between two prunings; by default a fiftieth of the schedule.
        layer_filter: takes a layer, and says whether it may be pruned.
    """

    def __init__(
        self,
        density: float = 0.2,
        block_size: BlockSize = 32,
        begin_step: int = 0,
        end_step: int = 1000,
        *,
        frequency: int | None = None,
        layer_filter: LayerFilter = None,
    ) -> None:
        super().__init__()
        check_filter(_OWNER, layer_filter)
        self._density = fraction("density", density, _OWNER)
        self._block_size = block_pair(block_size)
        self._begin = integer("begin_step", begin_step, 0, owner=_OWNER)
        self._end = integer("end_step", end_step, self._begin, owner=_OWNER)
        if frequency is None:
            frequency = max(1, (self._end - self._begin) // _UPDATES)
        self._frequency = integer("frequency", frequency, 1, owner=_OWNER)
        self._filter = layer_filter
        self._masks: list[KernelMask] = []
        self._best = BestEpochs([])
        self._step = 0  # of the schedule
        self._reached = 1.0
        self._iterations: int | None = None  # the optimiser's, at `_step`
        self._first_iterations = 0  # before the first step of this run
        self._is_settled = False  # whether the last step was taken at the final density
        self._calls: int | None = None  # of Keras's step, when this batch began

    def on_train_begin(self, logs: Any = None) -> None:
        self._masks = []
        self._first_iterations = self._count_iterations()
        others = _internals.caller(keras.callbacks.CallbackList)
        self._best = BestEpochs(others.callbacks if others else [])

    def on_train_batch_begin(self, batch: int, logs: Any = None) -> None:
        # Not sooner, since a later callback may restore a checkpoint when training begins.
        if not self._masks:
            self._first_iterations = self._count_iterations()
            if all(layer.built for layer in walk(self.model)):
                self._start()
        if step := MaskedStep.of(self.model):
            step.ask(self._masks)
        self._calls = step.calls if step else None

    def on_train_batch_end(self, batch: int, logs: Any = None) -> None:
        if not self._masks:  # the first step built the model
            self._start()
        step, iterations = MaskedStep.of(self.model), self._count_iterations()
        taken = iterations - (self._iterations or 0)
        if step is None or self._calls in (None, step.calls):  # the user's own loop took the step
            apply_masks(self.model, self._masks)
            taken = taken or 1  # with an optimiser that the model may not know
        self._step, self._iterations = self._step + taken, iterations
        if not self._is_settled:
            self._best.forget()
            self._is_settled = self._reached <= self._density
        if (density := self._scheduled(self._step)) < self._reached:
            self._prune(density)

    def on_train_end(self, logs: Any = None) -> None:
        MaskedStep.remove(self.model)
        if self._masks and self._reached > self._density:
            warnings.warn(
                f"BlockPruning: training stopped at step {self._step}, before end_step "
                f"{self._end}, so the density is {self._reached:.3g} and not yet {self._density}",
                stacklevel=2,
            )
        self._masks = []

    def _count_iterations(self) -> int:
        return max((int(o.iterations.numpy()) for o in optimizers_of(self.model)), default=0)

    def _scheduled(self, step: int) -> float:
        if step >= self._end:
            return self._density
        if step <= self._begin:
            return 1.0
        done = (step - self._begin) // self._frequency * self._frequency
        return 1 - (1 - self._density) * (1 - (1 - done / (self._end - self._begin)) ** 3)

    def _prune(self, density: float) -> None:
        self._reached = density
        for mask in self._masks:
            mask.prune(density, self._density)
        apply_masks(self.model, self._masks)

    def _layers(self) -> list[Any]:
        obstacles = Obstacles(_OWNER, self.model, self._filter)
        trainable = {id(weight) for weight in self.model.trainable_weights}

        def obstacle(layer: Any) -> str | None:
            if reason := obstacles.to_blocks(layer):
                return reason
            if id(variable_of(layer.kernel)) not in trainable:
                return "it is frozen"
            return why_too_narrow(to_matrix_shape(layer, layer.kernel.shape), self._block_size)

        reasons = {x: obstacle(x) for x in obstacles.paths if isinstance(x, tuple(SPARSE))}
        if all(reasons.values()):
            lines = "".join(f"\n  {obstacles.paths[x]}: {reason}" for x, reason in reasons.items())
            raise ValueError(
                f"BlockPruning: '{self.model.name}' has no Dense, EinsumDense or Conv layer that "
                f"can be pruned{lines}"
            )
        return [layer for layer, reason in reasons.items() if not reason]

    def _start(self) -> None:
        model, last = self.model, last_layers(self.model)
        with model.distribute_strategy.scope():
            masks = [KernelMask(x, self._block_size, x in last) for x in self._layers()]
        self._masks = masks

        def cuts(step: int) -> bool:
            return any(mask.would_cut(self._scheduled(step)) for mask in masks)

        # Going on from where it stopped, it knows its step better than the optimiser does.
        iterations = self._first_iterations
        latest = self._step if iterations == self._iterations else iterations
        self._step = max(bisect.bisect(range(latest + 1), False, key=cuts) - 1, 0)
        self._iterations = iterations
        self._is_settled = self._step >= self._end and not cuts(self._end)
        self._prune(self._scheduled(self._step))
