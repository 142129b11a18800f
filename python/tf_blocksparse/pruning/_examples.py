"""The data of `prune`, as the model sees it, in batches with little padding."""

from __future__ import annotations

import itertools
from typing import Any

import keras
import numpy as np
import tensorflow as tf
from numpy.typing import NDArray

from tf_blocksparse.pruning._subjects import BATCH, Outputs, Subject, check_dense

Arrays = list[NDArray[Any]]  # the model's inputs, flattened, with a batch axis
FEWEST = 16
_HELD_OUT = 8  # one example in so many


def _one_by_one(batches: list[Any]) -> list[Arrays]:
    examples: list[Arrays] = []
    for batch in batches:
        leaves = tf.nest.flatten(batch)
        check_dense(leaves)
        arrays = [np.asarray(x) for x in leaves]
        examples += [[x[i : i + 1] for x in arrays] for i in range(len(arrays[0]))]
    return examples


def _check(examples: list[Arrays]) -> None:
    if len(examples) < FEWEST:
        raise ValueError(
            f"prune: `data` has {len(examples)} examples. It needs at least {FEWEST} to fit "
            "on some and check on the rest, and does best with several hundred."
        )
    for index, example in enumerate(examples):
        if any(x.dtype.kind in "fV" and not np.isfinite(x).all() for x in example):
            raise ValueError(f"prune: example {index} of `data` has NaN or infinity")


def _distinct(examples: list[Arrays]) -> list[Arrays]:
    """Drops repeated examples. A held-out copy of a fitted one would flatter the report."""

    def key(example: Arrays) -> tuple[Any, ...]:
        return tuple(
            (x.shape, repr(x.tolist()) if x.dtype == object else x.tobytes()) for x in example
        )

    return list({key(example): example for example in examples}.values())


class Examples:
    """The examples, one by one: most to fit on, and some held out for the report.

    If the model ignores padding, each batch is cut to the length of its longest example.
    """

    def __init__(self, subject: Subject) -> None:
        batches = subject.batches
        examples = _one_by_one(batches)
        _check(examples)
        self._subject, self._structure = subject, batches[0]
        paths = [str(path) for path, _ in keras.tree.flatten_with_path(batches[0])]
        # The indices of the inputs that are padding masks, as far as their names tell.
        self._masks = [i for i, x in enumerate(examples[0]) if "mask" in paths[i] and x.ndim == 2]
        self._inverted = {i for i in self._masks if self._marks_padding(i, examples)}
        may_trim = len(self._masks) == 1 and not subject.fixed_batch
        self._is_trimming = may_trim and self._ignores_padding(examples)
        examples = _distinct(examples)
        # At random, since data may come sorted or in rotation.
        ranks = np.random.default_rng(0).permutation(len(examples))
        is_held_out = ranks < len(examples) // _HELD_OUT
        self.held_out = [x for x, held in zip(examples, is_held_out, strict=True) if held]
        self.fitted = [x for x, held in zip(examples, is_held_out, strict=True) if not held]

    def pack(self, arrays: Any) -> Any:
        """Puts flat arrays back into the structure of the model's inputs."""
        return tf.nest.pack_sequence_as(self._structure, list(arrays))

    def usual_batch(self) -> list[tf.Tensor]:
        """The first batch as the user gave it, on which time is estimated and measured."""
        size = self._subject.fixed_batch or 8 * BATCH
        return [tf.constant(np.asarray(x)[:size]) for x in tf.nest.flatten(self._structure)]

    def fitted_alone(self) -> list[Arrays]:
        """Each example to fit on, as a batch of one."""
        return [self._trimmed(x) if self._is_trimming else x for x in self.fitted]

    def outputs(self, model: Any, batch: Arrays) -> dict[str, NDArray[Any]]:
        """Each of the model's outputs as rows, without those of padding."""
        rows = {}
        for name, result in self._call(model, batch).items():
            if result.dtype.is_floating:
                y = np.asarray(tf.cast(result, tf.float32))
                width = y.shape[-1] if y.ndim > 1 else 1
            else:  # labels
                y, width = np.asarray(result.numpy())[..., None], 1
            rows[name] = y[self.unpadded(batch, y.shape)].reshape(-1, width)
        return rows

    def unpadded(self, batch: Arrays, shape: Any) -> Any:
        """An index of the positions that are not padding, in an output of this shape."""
        masks = [self._tokens(batch, i) for i in self._masks if batch[i].shape == tuple(shape[:-1])]
        return np.logical_or.reduce(masks) if masks else ...

    def batches(self, examples: list[Arrays], size: int) -> list[Arrays]:
        """Batches of examples with equal shapes and similar lengths.

        If the model's batch size is fixed, the examples that do not fill a batch are left out.
        """

        def shapes(example: Arrays) -> list[tuple[int, ...]]:
            return [x.shape for x in example]

        def order(example: Arrays) -> tuple[Any, int]:
            return shapes(example), self._length(example) if self._is_trimming else 0

        batches = []
        ordered = sorted(examples, key=order)
        for _, group in itertools.groupby(ordered, shapes):
            alike = list(group)
            whole = len(alike) - len(alike) % (self._subject.fixed_batch or 1)
            for start in range(0, whole, size):
                batch = [np.concatenate(x) for x in zip(*alike[start : start + size], strict=True)]
                batches.append(self._trimmed(batch) if self._is_trimming else batch)
        return batches

    def _call(self, model: Any, batch: Arrays) -> Outputs:
        return self._subject.call(model, self.pack(map(tf.constant, batch)))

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
        example = [np.repeat(x, self._subject.fixed_batch or 1, 0) for x in first]
        zeros, outputs = example[mask] == 0, self._call(self._subject.model, example)
        return self._influence(zeros, example, outputs) > self._influence(~zeros, example, outputs)

    def _influence(
        self, places: NDArray[np.bool_], example: Arrays, outputs: Outputs
    ) -> tuple[bool, bool]:
        """Whether other tokens at these places change the example's outputs there, and elsewhere.

        An output that has no row for each token counts as both.
        """
        changed = [x.copy() for x in example]
        for index, x in enumerate(changed):
            if index not in self._masks and x.shape[:2] == places.shape:
                x[places] = x[~places][0]
        before, after = outputs.values(), self._call(self._subject.model, changed).values()
        there = elsewhere = False
        for old, new in zip(map(np.asarray, before), map(np.asarray, after), strict=True):
            if old.shape == new.shape:
                parts: Any = (places, ~places) if old.shape[:2] == places.shape else (..., ...)
                there |= not _are_close(new[parts[0]], old[parts[0]])
                elsewhere |= not _are_close(new[parts[1]], old[parts[1]])
        return there, elsewhere

    def _length(self, batch: Arrays) -> int:
        return int(np.flatnonzero(self._tokens(batch, self._masks[0]).any(0)).max(initial=0)) + 1

    def _trimmed(self, batch: Arrays) -> Arrays:
        whole, length = batch[self._masks[0]].shape[1:], self._length(batch)
        return [x[:, :length] if x.shape[1:2] == whole else x for x in batch]

    def _ignores_padding(self, examples: list[Arrays]) -> bool:
        """Whether the shortest example gives the same outputs without its padding."""
        shortest = min(examples, key=self._length)
        expected = self.outputs(self._subject.model, shortest)
        try:
            actual = self.outputs(self._subject.model, self._trimmed(shortest))
        except (TypeError, ValueError, tf.errors.InvalidArgumentError):  # its length is fixed
            return False
        pairs = zip(actual.values(), expected.values(), strict=True)
        return all(a.shape == b.shape and _are_close(a, b) for a, b in pairs)


def _are_close(first: NDArray[Any], second: NDArray[Any]) -> bool:
    if first.dtype.kind != "f":
        return np.array_equal(first, second)
    return bool(np.linalg.norm(first - second) <= 1e-3 * np.linalg.norm(second))
