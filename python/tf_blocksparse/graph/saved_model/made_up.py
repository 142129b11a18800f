"""Makes up inputs for a signature, when the user gives no examples."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import Any

import numpy as np
import tensorflow as tf

from tf_blocksparse.graph.ir.constants import Array
from tf_blocksparse.graph.saved_model import protos
from tf_blocksparse.graph.saved_model.serving import Inputs, Specs

_TEXT = b"the quick brown fox"
# The size of an unknown batch, that of each other unknown axis, and the rank if that is unknown.
_GUESSES = (2, 8, 1), (1, 1, 0), (1, 64, 2), (1, 224, 4)
# A waveform must outlast the convolutions that read it, or TensorFlow's give arbitrary numbers.
_FOR_WAVEFORM = 2, 1024, 2


def made_up_inputs(specs: Specs, graph_def: Any) -> Iterator[Inputs]:
    """Yields several guesses, since a signature does not tell all that a model needs."""
    if None in specs.values():
        return
    has_waveform = any(_may_be_waveform(name, spec) for name, spec in specs.items())
    for text in _TEXT, _example(graph_def):
        for guess in (_FOR_WAVEFORM, *_GUESSES) if has_waveform else _GUESSES:
            rng = np.random.default_rng(0)
            yield {name: _array(name, spec, guess, text, rng) for name, spec in specs.items()}


def _may_be_waveform(name: str, spec: Any) -> bool:
    is_line = spec.shape.rank == 2 and spec.shape[1] is None
    return bool(is_line and spec.dtype.is_floating and not _is_mask(name))


def _is_mask(name: str) -> bool:
    return "mask" in name.lower()


def _array(name: str, spec: Any, guess: tuple[int, ...], text: bytes, rng: Any) -> Array:
    batch, other, rank = guess
    sizes = [None] * rank if spec.shape.rank is None else spec.shape.as_list()
    guessed = [batch if axis == 0 else other for axis in range(len(sizes))]
    shape = [guessed[axis] if size is None else size for axis, size in enumerate(sizes)]
    if spec.dtype == tf.string:
        return np.full(shape, text, object)
    if _is_mask(name):
        return np.ones(shape, spec.dtype.as_numpy_dtype)
    # Zero and one are valid ids in any table.
    values = rng.uniform(0.1, 1, shape) if spec.dtype.is_floating else rng.integers(0, 2, shape)
    return np.asarray(values, spec.dtype.as_numpy_dtype)


def _example(graph_def: Any) -> bytes:
    """A `tf.train.Example` with each dense feature that the graph parses."""
    example = tf.train.Example()
    for nodes in graph_def.node, *(each.node_def for each in graph_def.library.function):
        for key, dtype, shape in _dense_features(nodes):
            feature = example.features.feature[key]
            count = math.prod(max(axis.size, 1) for axis in shape.dim)
            if dtype == tf.string:
                feature.bytes_list.value[:] = [_TEXT] * count
            elif dtype == tf.int64:
                feature.int64_list.value[:] = [1] * count
            else:
                feature.float_list.value[:] = np.linspace(0.1, 1, count)
    return bytes(example.SerializeToString())


def _dense_features(nodes: Any) -> Iterator[tuple[str, Any, Any]]:
    constants = {node.name: node.attr["value"].tensor for node in nodes if node.op == "Const"}
    for node in nodes:
        if node.op == "ParseExampleV2":
            inputs = node.input[3:4]
        elif node.op == "ParseExample":
            first = 2 + node.attr["Nsparse"].i
            inputs = node.input[first : first + node.attr["Ndense"].i]
        else:
            continue
        tensors = [constants[name] for name in map(protos.node_name, inputs) if name in constants]
        keys = [key.decode() for tensor in tensors for key in tf.make_ndarray(tensor).flat]
        dtypes, shapes = node.attr["Tdense"].list.type, node.attr["dense_shapes"].list.shape
        yield from zip(keys, dtypes, shapes, strict=False)
