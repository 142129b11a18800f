"""Reads examples in any form that Keras's `predict` takes."""

from __future__ import annotations

import contextlib
import itertools
import math
from collections.abc import Iterator
from typing import Any

import keras
import tensorflow as tf

# How many examples are read from data that does not tell its length, and so may never end.
MOST_OF_ENDLESS = 4096


class _StopReading(Exception):
    """Ends `predict` once enough examples have been read."""

    pass


def _read(data: Any, batch_size: int | None, most: float) -> list[Any]:
    """The batches that `predict` would give a model, until there are `most` examples.

    Keras has no public reader of data, so this calls `predict` on a model that only keeps its
    inputs.
    """
    batches: list[Any] = []
    count = 0

    def keep(batch: Any) -> tf.Tensor:
        nonlocal count
        batches.append(keras.utils.unpack_x_y_sample_weight(batch)[0])
        count += _example_count(batches[-1])
        if count >= most:
            raise _StopReading
        return tf.zeros([1])

    reader = keras.Model()
    reader.predict_step, reader.run_eagerly = keep, True
    with contextlib.suppress(_StopReading):
        reader.predict(data, batch_size=batch_size, verbose=0)
    return batches


def _example_count(batch: Any) -> int:
    shape: Any = getattr(tf.nest.flatten(batch)[0], "shape", ())
    return int(shape[0] or 0) if len(shape) else 1


def is_stream(data: Any) -> bool:
    """Whether `data` yields batches, and is not itself one."""
    is_sequence = hasattr(data, "__getitem__") and hasattr(data, "on_epoch_end")
    return isinstance(data, tf.data.Dataset | Iterator) or is_sequence or hasattr(data, "dataset")


def batches_of(model: Any, data: Any) -> list[Any]:
    """The batches of a Keras model's inputs: without labels, and after keras-hub's preprocessor."""
    if any(getattr(x, "shape", (1,))[:1] == (0,) for x in tf.nest.flatten(data)):
        return []
    is_wrapped = isinstance(data, list | tuple) and len(data) == 1 and hasattr(data[0], "shape")
    if is_wrapped and _takes_one_array(model):
        # `predict` accepts one array in a list, but a trace made with the list would demand a list
        # in every later call.
        data = data[0]
    has_preprocessor = getattr(model, "preprocessor", None) is not None
    if has_preprocessor and not is_stream(data):  # Keras's own reader takes no text.
        is_text = isinstance(data, list) and all(isinstance(x, str | bytes) for x in data)
        data = tf.data.Dataset.from_tensor_slices(tf.constant(data) if is_text else data).batch(32)
    if isinstance(data, Iterator):  # Keras accepts only tuples from an iterator.
        data = (batch if isinstance(batch, tuple) else (batch,) for batch in data)
    most = MOST_OF_ENDLESS if _may_be_endless(data) else math.inf
    batches = _read(as_arrays(data), None if is_stream(data) else _batch_size(model), most)
    if not has_preprocessor:
        return batches
    return [keras.utils.unpack_x_y_sample_weight(model.preprocess_samples(x))[0] for x in batches]


def _takes_one_array(model: Any) -> bool:
    if len(getattr(model, "inputs", None) or ()) != 1:
        return False
    return hasattr(model, "add") or not tf.nest.is_nested(model.input)


def as_arrays(data: Any) -> Any:
    """Turns a list of numbers, or of lists of them, into one array. Anything else stays."""
    is_numbers = isinstance(data, list) and all(
        type(x) in (int, float) for x in tf.nest.flatten(data)
    )
    return tf.constant(data).numpy() if is_numbers else data


def read_stream(stream: Any) -> list[Any]:
    """The batches of a stream as they come, with any labels."""
    batches, count = [], 0
    has_length = hasattr(stream, "on_epoch_end") and not _may_be_endless(stream)
    for batch in itertools.islice(stream, len(stream) if has_length else None):
        batches.append(batch)
        count += _example_count(batch)
        if count >= MOST_OF_ENDLESS and _may_be_endless(stream):
            break
    return batches


def _may_be_endless(data: Any) -> bool:
    if isinstance(data, tf.data.Dataset):
        return bool(data.cardinality() < 0)
    if isinstance(data, keras.utils.PyDataset):
        return data.num_batches is None
    return isinstance(data, Iterator)


def _batch_size(model: Any) -> int:
    """The batch size that a functional model declares, or else Keras's default."""
    inputs = getattr(model, "inputs", None)
    is_sequential = hasattr(model, "add")
    declared = inputs[0].shape[0] if inputs and not is_sequential else None
    return int(declared or 32)
