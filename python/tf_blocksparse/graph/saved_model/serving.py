"""Runs a SavedModel's signatures as TensorFlow Serving does, and makes inputs for them."""

from __future__ import annotations

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import tensorflow as tf

from tf_blocksparse.graph._comparison import Outputs
from tf_blocksparse.graph.ir.constants import Array
from tf_blocksparse.graph.saved_model import protos

Inputs = dict[str, Array]
_BATCH = 32
_FILE_WRITERS = {"MergeV2Checkpoints", "Save", "SaveSlices", "SaveV2", "WriteFile"}
_SIZES = (2, 8), (1, 1), (1, 64), (1, 224)  # for an unknown batch, and for other unknown sizes


class Served:
    def __init__(self, folder: Path, tags: Any) -> None:
        config = tf.compat.v1.ConfigProto(allow_soft_placement=True)
        self._session = tf.compat.v1.Session(graph=tf.Graph(), config=config)
        with self._session.graph.as_default():
            self.meta_graph = tf.compat.v1.saved_model.load(self._session, tags, str(folder))
        self.signatures = protos.signatures_of(self.meta_graph)

    def run(self, name: str, inputs: Inputs) -> Outputs:
        signature = self.signatures[name]
        fetches = {}
        for key, info in sorted(signature.outputs.items()):
            parts = protos.names_of([info])
            fetches |= {key if len(parts) == 1 else f"{key}/{n}": x for n, x in enumerate(parts)}
        feeds = {signature.inputs[key].name: array for key, array in inputs.items()}
        results = self._session.run(fetches, feeds).items()
        return {
            key: np.asarray(y, object if isinstance(y, bytes) else None)
            for key, y in results
            if y is not None
        }

    def assign(self, variable: str, value: Array) -> None:
        graph = self._session.graph
        if any(node.name == variable for node in self.meta_graph.graph_def.node):
            with graph.as_default():
                handle = graph.get_tensor_by_name(f"{variable}:0")
                self._session.run(tf.raw_ops.AssignVariableOp(resource=handle, value=value))

    def writes_files(self, name: str) -> bool:
        signature, graph_def = self.signatures[name], self.meta_graph.graph_def
        fed = map(protos.node_name, protos.names_of(signature.inputs.values()))
        nodes = protos.nodes_needed(graph_def, protos.names_of(signature.outputs.values()), fed)
        inner = (n for f in protos.functions_needed(graph_def.library, nodes) for n in f.node_def)
        return any(node.op in _FILE_WRITERS for node in (*nodes, *inner))

    def close(self) -> None:
        self._session.close()


def in_batches(inputs: Inputs, signature: Any) -> list[Inputs]:
    """If the signature takes any number of examples, and each input has as many."""
    shapes = [tf.TensorShape(info.tensor_shape) for info in signature.inputs.values()]
    counts = {len(array) if array.ndim else 0 for array in inputs.values()}
    if len(counts) != 1 or not all(shape.rank and shape[0] is None for shape in shapes):
        return [inputs]
    starts = range(0, counts.pop(), _BATCH)
    return [{name: x[start : start + _BATCH] for name, x in inputs.items()} for start in starts]


def made_up_inputs(signature: Any) -> Iterator[Inputs]:
    """Several guesses, since a signature does not tell all that a model needs."""
    if any(info.WhichOneof("encoding") != "name" for info in signature.inputs.values()):
        return
    for text in b"the quick brown fox", b"":  # The second is a tf.Example with no features.
        for batch, other in _SIZES:
            rng = np.random.default_rng(0)
            pairs = sorted(signature.inputs.items())
            yield {name: _made_up(name, info, batch, other, text, rng) for name, info in pairs}


def _made_up(name: str, info: Any, batch: int, other: int, text: bytes, rng: Any) -> Array:
    dtype, declared = tf.as_dtype(info.dtype).base_dtype, tf.TensorShape(info.tensor_shape)
    sizes = [None] if declared.rank is None else declared.as_list()
    shape = [
        (other if axis else batch) if size is None else size for axis, size in enumerate(sizes)
    ]
    if dtype == tf.string:
        return np.full(shape, text, object)
    if "mask" in name.lower():
        return np.ones(shape, dtype.as_numpy_dtype)
    # Zero and one are valid ids in any table.
    values = rng.uniform(0.1, 1, shape) if dtype.is_floating else rng.integers(0, 2, shape)
    return np.asarray(values, dtype.as_numpy_dtype)
