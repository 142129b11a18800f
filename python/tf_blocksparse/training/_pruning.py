"""`BlockPruning`: gradual magnitude pruning of blocks, as a Keras callback.

A `Budget` chooses which blocks stay, and a `KernelMask` holds the others at zero after each step.
Now and then the sparse layers' layouts shrink, which removes the masked blocks for good.
"""

from __future__ import annotations

import bisect
import warnings
from collections.abc import Callable
from typing import Any, Literal

import keras

from tf_blocksparse import _internals
from tf_blocksparse.layers._blocks import change_layouts
from tf_blocksparse.layers._drawing import DEFAULT_SIDE
from tf_blocksparse.layers._product import to_matrix_shape
from tf_blocksparse.layouts._geometry import BlockSize, Pair, block_pair, fraction, integer
from tf_blocksparse.models._forms import SPARSE
from tf_blocksparse.models._obstacles import LayerFilter
from tf_blocksparse.ops._arguments import Arguments
from tf_blocksparse.ops._payoff import why_too_narrow
from tf_blocksparse.training._budget import Budget
from tf_blocksparse.training._callback import BlockCallback
from tf_blocksparse.training._fit import BestEpochs, TrainStep, optimizers_that_train
from tf_blocksparse.training._mask import KernelMask

_OWNER = "BlockPruning"
_UPDATES = 50  # in a schedule, unless `frequency` is given
# New layouts cost a new trace of the step, so they wait until they are this much smaller. That
# makes seven changes on the way from 100% to 10%.
_SHRINK_AT = 0.7


class BlockPruning(BlockCallback):
    """Prunes the weakest blocks of a model, little by little, while it trains.

    A sparse layer loses the pruned blocks, and the optimiser their state, so its steps get faster.
    In a stock `Dense`, `EinsumDense` or convolution they are held at zero, for `sparsify` to
    remove. Every input and output of a layer keeps at least one block.

    At a fraction `t` of the way from `begin_step` to `end_step`, a layer keeps
    `density + (1 - density) * (1 - t)**3` of its blocks. Steps are the optimiser's `iterations`,
    so a run that resumes from a checkpoint continues its schedule. A model that is denser than
    that joins the schedule at its own density.

    Args:
        density: the fraction of blocks that is left at the end, or a function that gives it for
            a layer.
        block_size: an int, or `(rows, columns)`. By default a sparse layer is pruned in its own
            blocks, and a stock layer in blocks of 32. Give `sparsify` the same size.
        begin_step: when pruning starts.
        end_step: when `density` is reached.
        frequency: the steps between two prunings; by default a fiftieth of the schedule.
        layer_filter: takes a layer, and says whether it may be pruned.
        budget: with `"layer"`, each layer reaches its own density. With `"model"`, the blocks of
            all layers are ranked together, so the layers' densities may differ, and the same total
            of weights is left.

    Raises:
        ValueError: if an argument is out of range, or, when training starts, if the model has no
            layer that can be pruned. The message says why for each layer.

    Examples:
        >>> layer = bs.layers.BlockSparseDense(128, density=1.0, block_size=16)
        >>> model = keras.Sequential([layer])
        >>> model.compile("adam", "mse")
        >>> x = np.random.normal(size=(320, 128))
        >>> _ = model.fit(x, x, verbose=0, callbacks=[bs.BlockPruning(0.25, end_step=2)])
        >>> layer.layout.density
        0.25
    """

    def __init__(
        self,
        density: float | Callable[[Any], float] = 0.2,
        block_size: BlockSize | None = None,
        begin_step: int = 0,
        end_step: int = 1000,
        *,
        frequency: int | None = None,
        layer_filter: LayerFilter = None,
        budget: Literal["layer", "model"] = "layer",
    ) -> None:
        super().__init__(_OWNER, layer_filter)
        self._density = density if callable(density) else fraction("density", density, _OWNER)
        self._block_size = None if block_size is None else block_pair(block_size)
        self._begin = integer("begin_step", begin_step, 0, owner=_OWNER)
        self._end = integer("end_step", end_step, self._begin, owner=_OWNER)
        if frequency is None:
            frequency = max(1, (self._end - self._begin) // _UPDATES)
        self._frequency = integer("frequency", frequency, 1, owner=_OWNER)
        self._is_shared = Arguments(_OWNER).choice("budget", budget, ("layer", "model")) == "model"
        self._budgets: list[Budget] = []
        self._trainers: list[Any] = []  # the optimisers of the pruned kernels
        self._has_stepped = False  # in this run
        self._best = BestEpochs([])
        self._remaining = 1.0  # the part of the pruning that is still to come
        self._is_settled = False  # whether the last step ended at the final density

    def on_train_begin(self, logs: Any = None) -> None:
        super().on_train_begin()
        others = _internals.caller(keras.callbacks.CallbackList)
        self._best = BestEpochs(others.callbacks if others else [])

    def on_train_end(self, logs: Any = None) -> None:
        if self._has_started:
            self._follow_layouts()
            self._shrink_layouts(1)
            self._warn_if_too_dense()
        self._budgets, self._trainers = [], []
        super().on_train_end()

    def _start(self, latest_step: int) -> None:
        wanted = "Dense, EinsumDense or Conv layer that can be pruned"
        layers = self._find_layers(tuple(SPARSE), wanted, self._why_too_narrow)
        groups = [layers] if self._is_shared else [[layer] for layer in layers]
        self._budgets = [
            Budget(
                [KernelMask(layer, self._block_size_of(layer)) for layer in group],
                [self._density_of(layer) for layer in group],
            )
            for group in groups
        ]

        def would_cut_at(step: int) -> bool:
            return any(budget.would_cut(self._scheduled(step)) for budget in self._budgets)

        self._trainers, self._has_stepped = optimizers_that_train(self._masks()), False
        # Join the schedule at the last step that would cut nothing from the model as it is.
        first_cut = bisect.bisect(range(latest_step + 1), False, key=would_cut_at)
        self._step = max(first_cut - 1, 0)
        self._is_settled = self._step >= self._end and not would_cut_at(self._end)
        self._prune(self._scheduled(self._step))

    def _before_step(self, step: TrainStep | None) -> None:
        self._follow_layouts()
        if step:
            step.ask_for_masks(self._masks_to_apply())

    def _after_step(self, is_own_loop: bool, steps_taken: int) -> None:
        if not self._has_stepped:  # The first step may have built an optimiser.
            self._trainers, self._has_stepped = optimizers_that_train(self._masks()), True
        self._follow_layouts()
        if is_own_loop:
            self._apply(self._masks_to_apply())
        if (remaining := self._scheduled(self._step)) < self._remaining:
            self._prune(remaining)
        if not self._is_settled:
            self._best.forget()
            self._is_settled = not self._remaining

    def _block_size_of(self, layer: Any) -> Pair:
        own = getattr(getattr(layer, "layout", None), "block_size", None)
        return self._block_size or own or (DEFAULT_SIDE, DEFAULT_SIDE)

    def _density_of(self, layer: Any) -> float:
        if not callable(self._density):
            return self._density
        return fraction(f"the density of '{layer.name}'", self._density(layer), _OWNER)

    def _why_too_narrow(self, layer: Any) -> str | None:
        shape = to_matrix_shape(layer, layer.kernel.shape)
        return why_too_narrow(shape, self._block_size_of(layer))

    def _scheduled(self, step: int) -> float:
        """The part of the pruning that is still to come at `step`."""
        if step >= self._end:
            return 0.0
        if step <= self._begin:
            return 1.0
        done = (step - self._begin) // self._frequency * self._frequency
        return (1 - done / (self._end - self._begin)) ** 3

    def _masks(self) -> list[KernelMask]:
        return [mask for budget in self._budgets for mask in budget.masks]

    def _masks_to_apply(self) -> list[KernelMask]:
        """The masks that the step applies.

        Each new set of masks costs a trace, so those that mask nothing stay until the schedule
        ends.
        """
        return [mask for mask in self._masks() if self._remaining or mask.is_needed]

    def _prune(self, remaining: float) -> None:
        self._remaining = remaining
        self._mask_weakest()
        self._shrink_layouts(_SHRINK_AT if remaining else 1)

    def _mask_weakest(self) -> None:
        for budget in self._budgets:
            budget.prune(self._remaining)
        self._apply(self._masks())

    def _apply(self, masks: list[KernelMask]) -> None:
        for mask in masks:
            mask.apply(self._trainers)

    def _shrink_layouts(self, limit: float) -> None:
        """Removes the sparse layers' pruned blocks, if at most the share `limit` of all stays."""
        changes, stored, staying = [], 0, 0
        for mask in self._masks():
            if (layout := mask.smallest_layout()) is not None:
                stored += mask.layer.layout.num_blocks
                staying += layout.num_blocks
                if layout != mask.layer.layout:
                    changes.append((mask.variable, layout))
        if changes and staying <= limit * stored:
            change_layouts(changes)
            self._follow_layouts()

    def _follow_layouts(self) -> None:
        """Renews the masks after a change of layout, which loading and regrowth also make."""
        if any(mask.is_stale for mask in self._masks()):
            for budget in self._budgets:
                budget.renew_masks()
            self._mask_weakest()

    def _warn_if_too_dense(self) -> None:
        over = [mask for budget in self._budgets if budget.is_over() for mask in budget.masks]
        if not over:
            return
        if self._remaining:
            cause = f"training stopped at step {self._step}, before end_step {self._end}"
        else:
            cause = "every input and output keeps a block, and a lower density needs smaller blocks"
        densities = ", ".join(f"'{mask.layer.name}' {mask.kept.density:.3g}" for mask in over[:5])
        more = f" and {len(over) - 5} more layers" if len(over) > 5 else ""
        warnings.warn(
            f"BlockPruning: {cause}. These are denser than was asked: {densities}{more}",
            stacklevel=3,
        )
