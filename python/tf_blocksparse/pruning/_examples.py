"""The data of `prune`, as the model sees it, in batches with little padding."""

from __future__ import annotations

import functools
import itertools
from typing import Any

import numpy as np
import tensorflow as tf
from numpy.typing import NDArray

from tf_blocksparse.pruning._padding import Padding, are_close
from tf_blocksparse.pruning._subjects import BATCH, Arrays, Outputs, Subject, check_dense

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
        self.padding = Padding(subject, examples, functools.partial(self._call, subject.model))
        may_trim = len(self.padding.masks) == 1 and not subject.fixed_batch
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
        return [self.padding.trimmed(x) if self._is_trimming else x for x in self.fitted]

    def outputs(self, model: Any, batch: Arrays) -> dict[str, NDArray[Any]]:
        """Each of the model's outputs as rows, without those of padding."""
        rows = {}
        for name, result in self._call(model, batch).items():
            if result.dtype.is_floating:
                y = np.asarray(tf.cast(result, tf.float32))
                width = y.shape[-1] if y.ndim > 1 else 1
            else:  # labels
                y, width = np.asarray(result.numpy())[..., None], 1
            rows[name] = y[self.padding.unpadded(batch, y.shape)].reshape(-1, width)
        return rows

    def batches(self, examples: list[Arrays], size: int) -> list[Arrays]:
        """Batches of examples with equal shapes and similar lengths.

        If the model's batch size is fixed, the examples that do not fill a batch are left out.
        """

        def shapes(example: Arrays) -> list[tuple[int, ...]]:
            return [x.shape for x in example]

        def order(example: Arrays) -> tuple[Any, int]:
            return shapes(example), self.padding.length(example) if self._is_trimming else 0

        batches = []
        ordered = sorted(examples, key=order)
        for _, group in itertools.groupby(ordered, shapes):
            alike = list(group)
            whole = len(alike) - len(alike) % (self._subject.fixed_batch or 1)
            for start in range(0, whole, size):
                batch = [np.concatenate(x) for x in zip(*alike[start : start + size], strict=True)]
                batches.append(self.padding.trimmed(batch) if self._is_trimming else batch)
        return batches

    def _call(self, model: Any, batch: Arrays) -> Outputs:
        return self._subject.call(model, self.pack(map(tf.constant, batch)))

    def _ignores_padding(self, examples: list[Arrays]) -> bool:
        """Whether the shortest example gives the same outputs without its padding."""
        shortest = min(examples, key=self.padding.length)
        expected = self.outputs(self._subject.model, shortest)
        try:
            actual = self.outputs(self._subject.model, self.padding.trimmed(shortest))
        except (TypeError, ValueError, tf.errors.InvalidArgumentError):  # its length is fixed
            return False
        pairs = zip(actual.values(), expected.values(), strict=True)
        return all(a.shape == b.shape and are_close(a, b) for a, b in pairs)
