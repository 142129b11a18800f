"""`BlockPruning`."""

from __future__ import annotations

import warnings
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from tf_blocksparse.layouts import BlockLayout
from tf_blocksparse.layouts._geometry import BlockSize, block_pair, fraction, integer
from tf_blocksparse.models._forms import SPARSE, to_kernel, to_matrix
from tf_blocksparse.models._objects import walk
from tf_blocksparse.models._obstacles import LayerFilter, Obstacles, check_filter
from tf_blocksparse.models._payoff import why_too_narrow

_OWNER = "BlockPruning"
_UPDATES = 50  # in a schedule, unless `frequency` is given


class _Mask(keras.constraints.Constraint):  # type: ignore[misc]
    """Zeroes a kernel's pruned blocks. As a constraint, it runs inside the compiled step."""

    def __init__(self, layer: Any, block_size: BlockSize) -> None:
        self.kernel = layer.kernel
        self.own_constraint = self.kernel.constraint
        self._layer = layer
        self._block_size = block_size
        self._kept = tf.Variable(tf.ones(self.kernel.shape, tf.bool), trainable=False)
        # Blocks that an earlier run pruned stay pruned. A kernel that starts at zero has none.
        self._ceiling = BlockLayout.from_dense(self._matrix(), block_size).density or 1.0

    def __call__(self, kernel: Any) -> tf.Tensor:
        kernel = self._masked(kernel)
        # Masked before and after, so that a norm constraint counts only the kept blocks.
        return self._masked(self.own_constraint(kernel)) if self.own_constraint else kernel

    def _masked(self, kernel: Any) -> tf.Tensor:
        return tf.where(self._kept, kernel, tf.zeros([], kernel.dtype))

    def _matrix(self) -> Any:
        return to_matrix(self._layer, self.kernel).numpy()

    def prune(self, density: float, final_density: float) -> None:
        """Pruned blocks have the lowest norm, so the weights alone say what the mask was."""
        density = min(density, max(self._ceiling, final_density))
        matrix = self._matrix()
        layout = BlockLayout.from_dense(matrix, self._block_size, density)
        rows, columns = (np.arange(layout.shape[i]) // layout.block_size[i] for i in (0, 1))
        kept = np.broadcast_to(layout.mask[rows][:, columns], matrix.shape)
        self._kept.assign(to_kernel(self._layer, tf.cast(kept, tf.float32)) > 0)
        self.apply()

    def apply(self) -> None:
        self.kernel.assign(self._masked(self.kernel))


class BlockPruning(keras.callbacks.Callback):  # type: ignore[misc]
    """Zeroes the blocks of least L2 norm during `fit`, in each layer that `sparsify` can convert.

    At a fraction `t` of the way from `begin_step` to `end_step`, a layer keeps
    `density + (1 - density) * (1 - t)**3` of its blocks. Steps are the optimiser's `iterations`,
    so a run that resumes from a checkpoint continues its schedule.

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
        self._masks: list[_Mask] = []
        self._reached = 1.0
        self._in_batch = False

    def on_train_begin(self, logs: Any = None) -> None:
        self._masks, self._reached, self._in_batch = [], 1.0, False

    def on_train_batch_begin(self, batch: int, logs: Any = None) -> None:
        # Not sooner, since a later callback may restore a checkpoint when training begins.
        if not self._masks and all(layer.built for layer in walk(self.model)):
            self._start()
        self._in_batch = True

    def on_train_batch_end(self, batch: int, logs: Any = None) -> None:
        if not self._masks:  # the first step built the model
            self._start()
        self._follow_schedule()

    def on_train_end(self, logs: Any = None) -> None:
        if not self._masks:
            return
        self.model.train_function = self._plain_step
        # Keras has just overwritten the weights with their averages.
        if any(getattr(o, "inner_optimizer", o).use_ema for o in self._optimizers()):
            for mask in self._masks:
                mask.apply()
        self._masks = []
        if self._reached > self._density:
            warnings.warn(
                f"BlockPruning: training stopped at step {self._step()}, before end_step "
                f"{self._end}, so the density is {self._reached:.3g} and not yet {self._density}",
                stacklevel=2,
            )

    def _optimizers(self) -> list[Any]:
        """A model with its own `train_step` may have several."""
        return [value for value in vars(self.model).values() if isinstance(value, keras.Optimizer)]

    def _step(self) -> int:
        return max(int(optimizer.iterations.numpy()) for optimizer in self._optimizers())

    def _scheduled(self, step: int) -> float:
        if step >= self._end:
            return self._density
        if step <= self._begin:
            return 1.0
        done = (step - self._begin) // self._frequency * self._frequency
        return 1 - (1 - self._density) * (1 - (1 - done / (self._end - self._begin)) ** 3)

    def _follow_schedule(self, always: bool = False) -> None:
        density = self._scheduled(self._step())
        if always or density < self._reached:
            self._reached = density
            for mask in self._masks:
                mask.prune(density, self._density)

    def _layers(self) -> list[Any]:
        obstacles = Obstacles(_OWNER, self.model, self._filter)
        trainable = {id(weight) for weight in self.model.trainable_weights}

        def obstacle(layer: Any) -> str | None:
            if reason := obstacles.to_blocks(layer):
                return reason
            if id(layer.kernel) not in trainable:
                return "it is frozen"
            return why_too_narrow(to_matrix(layer, layer.kernel).shape[-2:], self._block_size)

        reasons = {x: obstacle(x) for x in obstacles.paths if isinstance(x, tuple(SPARSE))}
        if all(reasons.values()):
            lines = "".join(f"\n  {obstacles.paths[x]}: {reason}" for x, reason in reasons.items())
            raise ValueError(
                f"BlockPruning: '{self.model.name}' has no Dense, EinsumDense or Conv layer that "
                f"can be pruned{lines}"
            )
        return [layer for layer, reason in reasons.items() if not reason]

    def _start(self) -> None:
        model = self.model
        with model.distribute_strategy.scope():
            masks = self._masks = [_Mask(layer, self._block_size) for layer in self._layers()]
        self._follow_schedule(always=True)
        plain_step = self._plain_step = model.train_function
        model.make_train_function(force=True)
        masked_step = model.train_function

        # An interrupted `fit` leaves this on the model, so it masks only the steps that ask.
        def step(data: Any) -> Any:
            if not self._in_batch:
                return plain_step(data)
            try:
                for mask in masks:
                    mask.kernel.constraint = mask
                return masked_step(data)
            finally:
                self._in_batch = False
                for mask in masks:
                    mask.kernel.constraint = mask.own_constraint

        model.train_function = step
