"""Which positions of `prune`'s data are padding, as the model's masks tell."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import keras
import numpy as np
from numpy.typing import NDArray

from tf_blocksparse.pruning._subjects import Arrays, Outputs, Subject


class Padding:
    """Finds the masks by their names, and tries the model to see which way round each one is."""

    def __init__(
        self, subject: Subject, examples: list[Arrays], call_model: Callable[[Arrays], Outputs]
    ) -> None:
        self._call_model, self._batch_size = call_model, subject.fixed_batch or 1
        paths = [str(path) for path, _ in keras.tree.flatten_with_path(subject.batches[0])]
        # Indices into the model's inputs.
        self.masks = [i for i, x in enumerate(examples[0]) if "mask" in paths[i] and x.ndim == 2]
        self._inverted = {i for i in self.masks if self._marks_padding(i, examples)}

    def unpadded(self, batch: Arrays, shape: Any) -> Any:
        """An index of the positions that are not padding, in an output of this shape."""
        masks = [self._tokens(batch, i) for i in self.masks if batch[i].shape == tuple(shape[:-1])]
        return np.logical_or.reduce(masks) if masks else ...

    def length(self, batch: Arrays) -> int:
        """The length of the batch's longest example, by the first mask."""
        return int(np.flatnonzero(self._tokens(batch, self.masks[0]).any(0)).max(initial=0)) + 1

    def trimmed(self, batch: Arrays) -> Arrays:
        """The batch, cut to that length."""
        whole, length = batch[self.masks[0]].shape[1:], self.length(batch)
        return [x[:, :length] if x.shape[1:2] == whole else x for x in batch]

    def _tokens(self, batch: Arrays, mask: int) -> NDArray[np.bool_]:
        """Which positions are not padding, by the mask that is this input."""
        return np.asarray(batch[mask] == 0 if mask in self._inverted else batch[mask] != 0)

    def _marks_padding(self, mask: int, examples: list[Arrays]) -> bool:
        """Whether a mask is zero for the real tokens, as PyTorch's and additive masks are.

        The real tokens are those that have more influence on the outputs.
        """
        mixed = (x for x in examples if x[mask].any() and not x[mask].all())
        if (first := next(mixed, None)) is None:
            return False
        example = [np.repeat(x, self._batch_size, 0) for x in first]
        zeros, outputs = example[mask] == 0, self._call_model(example)
        return self._influence(zeros, example, outputs) > self._influence(~zeros, example, outputs)

    def _influence(
        self, places: NDArray[np.bool_], example: Arrays, outputs: Outputs
    ) -> tuple[bool, bool]:
        """Whether other tokens at these places change the example's outputs there, and elsewhere.

        An output that has no row for each token counts as both.
        """
        changed = [x.copy() for x in example]
        for index, x in enumerate(changed):
            if index not in self.masks and x.shape[:2] == places.shape:
                x[places] = x[~places][0]
        before, after = outputs.values(), self._call_model(changed).values()
        there = elsewhere = False
        for old, new in zip(map(np.asarray, before), map(np.asarray, after), strict=True):
            if old.shape == new.shape:
                parts: Any = (places, ~places) if old.shape[:2] == places.shape else (..., ...)
                there |= not are_close(new[parts[0]], old[parts[0]])
                elsewhere |= not are_close(new[parts[1]], old[parts[1]])
        return there, elsewhere


def are_close(first: NDArray[Any], second: NDArray[Any]) -> bool:
    if first.dtype.kind != "f":
        return np.array_equal(first, second)
    return bool(np.linalg.norm(first - second) <= 1e-3 * np.linalg.norm(second))
