"""Reads examples in any form that Keras's `predict` takes."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any

import keras
import tensorflow as tf

MOST_OF_ENDLESS = 4096  # examples that are read of data that does not tell its length


class _Enough(Exception):
    pass


class _Reader(keras.Model):  # type: ignore[misc]
    """Keeps what `predict` gives it."""

    def __init__(self, most: float) -> None:
        super().__init__()
        self.run_eagerly = True
        batches: list[Any] = []

        def step(batch: Any) -> tf.Tensor:
            batches.append(keras.utils.unpack_x_y_sample_weight(batch)[0])
            if sum(map(count_of, batches)) >= most:
                raise _Enough
            return tf.zeros([1])

        self.predict_step, self.batches = step, lambda: batches


def count_of(batch: Any) -> int:
    shape = tf.nest.flatten(batch)[0].shape
    return int(shape[0] or 0) if len(shape) else 1


def is_stream(data: Any) -> bool:
    """Whether it gives batches, and is not itself one."""
    is_sequence = hasattr(data, "__getitem__") and hasattr(data, "on_epoch_end")
    return isinstance(data, tf.data.Dataset | Iterator) or is_sequence or hasattr(data, "dataset")


def batches_of(model: Any, data: Any) -> list[Any]:
    """Without labels, and after a keras-hub model's preprocessor."""
    if any(getattr(x, "shape", (1,))[:1] == (0,) for x in tf.nest.flatten(data)):
        return []
    is_dataset = isinstance(data, tf.data.Dataset)
    may_be_endless = data.cardinality() < 0 if is_dataset else isinstance(data, Iterator)
    if isinstance(data, keras.utils.PyDataset):
        may_be_endless = data.num_batches is None
    preprocess = (
        getattr(model, "preprocess_samples", None) if getattr(model, "preprocessor", None) else None
    )
    if preprocess and not is_stream(data):
        is_text = isinstance(data, list) and all(isinstance(x, str | bytes) for x in data)
        data = tf.data.Dataset.from_tensor_slices(tf.constant(data) if is_text else data).batch(32)
    reader = _Reader(MOST_OF_ENDLESS if may_be_endless else float("inf"))
    with contextlib.suppress(_Enough):
        reader.predict(data, batch_size=None if is_stream(data) else _batch_size(model), verbose=0)
    if preprocess:
        return [keras.utils.unpack_x_y_sample_weight(preprocess(x))[0] for x in reader.batches()]
    return list(reader.batches())


def _batch_size(model: Any) -> int:
    inputs = getattr(model, "inputs", None)
    is_fixed = inputs and not hasattr(model, "add") and inputs[0].shape[0]
    return int(is_fixed or 32)
