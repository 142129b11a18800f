"""`BlockRegrowth`: dynamic sparse training, as in SET and RigL, as a Keras callback."""

from __future__ import annotations

import dataclasses
import math
import warnings
from typing import Any, Literal

import numpy as np

from tf_blocksparse.layers._base import BlockSparseLayer
from tf_blocksparse.layers._blocks import change_layouts
from tf_blocksparse.layouts import BlockLayout, _geometry
from tf_blocksparse.layouts._geometry import Cells, integer
from tf_blocksparse.models._obstacles import LayerFilter
from tf_blocksparse.ops._arguments import Arguments
from tf_blocksparse.training._callback import BlockCallback
from tf_blocksparse.training._fit import TrainStep
from tf_blocksparse.training._probe import GradientProbe, attach, detach
from tf_blocksparse.training._ranking import Scored, mean_squares, without_weakest

_OWNER = "BlockRegrowth"
_UPDATES = 10  # in a schedule, unless `frequency` is given
# The gradient is measured for at most this many empty places for each block. That is all of them
# from a density of 1/16 up, and keeps a far sparser layer from needing its dense size.
_CANDIDATES = 15


class BlockRegrowth(BlockCallback):
    """Moves the blocks of a model's sparse layers while it trains, and keeps their number.

    Every `frequency` steps, each layer drops its weakest blocks and gains as many in places that
    were empty. The new blocks start at zero. Every input and output that has a block keeps one.

    Args:
        fraction: the share of a layer's blocks that moves at first. It falls along a cosine.
        end_step: when that share reaches zero. Steps are the optimiser's `iterations`.
        frequency: the steps between two updates; by default a tenth of `end_step`. The training
            step is traced again after each update.
        grow: with `"random"`, the new places are drawn, as in SET. With `"gradient"`, they are
            those with the largest gradient in one step, as in RigL.
        seed: decides what is drawn. It ignores Keras's global seed, so that all workers agree.
        layer_filter: takes a layer, and says whether its blocks may move.

    Raises:
        ValueError: if an argument is out of range, or, when training starts, if the model has no
            sparse layer whose blocks can move. The message says why for each layer.

    Examples:
        >>> layer = bs.layers.BlockSparseDense(128, density=0.25, block_size=16)
        >>> model = keras.Sequential([keras.Input([128]), layer])
        >>> model.compile("adam", "mse")
        >>> before, x = layer.layout, np.random.normal(size=(320, 128))
        >>> _ = model.fit(x, x, verbose=0, callbacks=[bs.BlockRegrowth(end_step=10, frequency=5)])
        >>> layer.layout != before, layer.layout.density
        (True, 0.25)
    """

    def __init__(
        self,
        fraction: float = 0.3,
        end_step: int = 1000,
        *,
        frequency: int | None = None,
        grow: Literal["random", "gradient"] = "random",
        seed: int = 0,
        layer_filter: LayerFilter = None,
    ) -> None:
        super().__init__(_OWNER, layer_filter)
        self._fraction = _geometry.fraction("fraction", fraction, _OWNER)
        self._end = integer("end_step", end_step, 1, owner=_OWNER)
        if frequency is None:
            frequency = math.ceil(self._end / _UPDATES)
        self._frequency = integer("frequency", frequency, 1, owner=_OWNER)
        self._grow = Arguments(_OWNER).choice("grow", grow, ("random", "gradient"))
        self._seed = integer("seed", seed, 0, owner=_OWNER)
        self._layers: list[Any] = []
        self._probes: list[GradientProbe] = []
        # The next update follows the first training step that begins at this step or later.
        self._next_update = 0

    def on_train_begin(self, logs: Any = None) -> None:
        super().on_train_begin()
        self._drop_probes()

    def on_train_end(self, logs: Any = None) -> None:
        self._drop_probes()
        if self._has_started and not any(x.blocks.saved_layout.is_learned for x in self._layers):
            warnings.warn(
                f"BlockRegrowth: no block has moved. Training ended at step {self._step}, and "
                f"updates follow the multiples of {self._frequency} below end_step {self._end}. "
                "A layer also needs an empty place, and a block that it can spare.",
                stacklevel=2,
            )
        super().on_train_end()

    def _start(self, latest_step: int) -> None:
        wanted = "sparse layer whose blocks can move. bs.sparsify converts a stock model."
        self._layers = self._find_layers((BlockSparseLayer,), wanted, _why_fixed)
        self._step = latest_step
        # An earlier run may have saved its weights when an update was due, and not yet made.
        previous_step = latest_step - getattr(self.model, "steps_per_execution", 1)
        moves = (layer.blocks.saved_layout.moved_at for layer in self._layers)
        made = [step for step in moves if step is not None and step <= latest_step]
        self._next_update = self._update_after(max([0, previous_step, *made]))

    def _before_step(self, step: TrainStep | None) -> None:
        if self._grow != "gradient" or not self._is_due(self._step):
            return
        self._drop_probes()
        probes = self._probes = [
            GradientProbe(layer.blocks, self._with_candidates(index))
            for index, layer in enumerate(self._layers)
        ]
        attach(probes)
        if step:  # so that an interrupted `fit` leaves no probe behind
            step.after_next_call(lambda: detach(probes))

    def _after_step(self, is_own_loop: bool, steps_taken: int) -> None:
        begun_at = self._step - steps_taken
        if not self._is_due(begun_at):
            return
        if self._grow == "random":
            indices = range(len(self._layers))
            self._update([self._draw(index, self._count(index)) for index in indices], begun_at)
        elif (wanted := self._steepest()) is not None:
            self._update(wanted, begun_at)
        else:
            return
        self._next_update = self._update_after(begun_at)

    def _is_due(self, step: int) -> bool:
        return self._next_update <= step and self._next_update < self._end

    def _update_after(self, step: int) -> int:
        return (step // self._frequency + 1) * self._frequency

    def _count(self, index: int) -> int:
        """How many blocks of a layer are to move in the next update."""
        share = self._fraction * (1 + math.cos(math.pi * self._next_update / self._end)) / 2
        layout: BlockLayout = self._layers[index].layout
        return round(share * layout.num_blocks)

    def _generator(self, index: int) -> np.random.Generator:
        """The generator of one layer's next update. A resumed run and every worker get the same."""
        return np.random.default_rng([self._seed, self._next_update, index])

    def _draw(self, index: int, count: int) -> Cells:
        """Up to `count` of a layer's empty places, in a random order."""
        layout = self._layers[index].layout
        empty = layout._grid.size - layout.num_blocks
        # Draw ranks among the empty places, and add to each the number of blocks before it.
        ranks = self._generator(index).choice(empty, min(count, empty), replace=False)
        empty_before = layout._cells - np.arange(layout.num_blocks)  # for each block
        return np.asarray(ranks + np.searchsorted(empty_before, ranks, "right"))

    def _with_candidates(self, index: int) -> BlockLayout:
        layout = self._layers[index].layout
        return _with_cells(layout, self._draw(index, _CANDIDATES * layout.num_blocks))

    def _steepest(self) -> list[Cells] | None:
        """The empty places with the largest gradient, best first; or None to try another step."""
        if not self._probes:
            if self._calls_batch_begin:  # The first step built the model.
                return None
            raise ValueError(
                'BlockRegrowth: with grow="gradient", a training loop must also call '
                "on_train_batch_begin before each step"
            )
        probes = self._probes
        self._drop_probes()
        wanted = []
        for index, (layer, probe) in enumerate(zip(self._layers, probes, strict=True)):
            gradient = probe.gradient()
            if not np.isfinite(gradient).all():  # as when a loss scale overflows
                return None
            scores = mean_squares(_OWNER, probe.layout, gradient)
            ties = self._generator(index).random(len(scores))
            cells = probe.layout._cells[np.lexsort((ties, -scores))]
            wanted.append(cells[~np.isin(cells, layer.layout._cells)][: self._count(index)])
        return wanted

    def _drop_probes(self) -> None:
        detach(self._probes)
        self._probes = []

    def _update(self, wanted: list[Cells], step: int) -> None:
        """Each layer gains the first of its wanted places, and drops as many weak blocks."""
        changes = []
        for layer, cells in zip(self._layers, wanted, strict=True):
            layout, blocks = layer.layout, layer.blocks
            scores = mean_squares(f"{_OWNER}: '{blocks.path}'", layout, blocks.numpy())
            (kept,) = without_weakest([Scored(layout, scores)], layout.num_blocks - len(cells))
            if dropped := layout.num_blocks - kept.num_blocks:
                changes.append((blocks, _with_cells(kept, cells[:dropped])))
        if changes:
            change_layouts(changes)
        for blocks, _ in changes:
            blocks.saved_layout = dataclasses.replace(blocks.saved_layout, moved_at=step)


def _with_cells(layout: BlockLayout, cells: Cells) -> BlockLayout:
    return BlockLayout._of(layout._grid, np.sort(np.concatenate([layout._cells, cells])))


def _why_fixed(layer: Any) -> str | None:
    return None if isinstance(layer.layout, BlockLayout) else "its layout is a ChannelGroups"
