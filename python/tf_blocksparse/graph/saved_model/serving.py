"""Runs a SavedModel's signatures as TensorFlow Serving does."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import numpy as np
import tensorflow as tf

from tf_blocksparse.graph._comparison import Outputs
from tf_blocksparse.graph.ir.constants import Array
from tf_blocksparse.graph.saved_model import protos

Inputs = dict[str, Array]
Specs = dict[str, Any]  # a `TensorSpec` for each input, or None for a sparse or ragged one
_BATCH = 32
_FILE_WRITERS = {"MergeV2Checkpoints", "Save", "SaveSlices", "SaveV2", "WriteFile"}


class Served:
    """One meta graph of a SavedModel, loaded into a `Session`."""

    def __init__(self, folder: Path, tags: Any) -> None:
        config = tf.compat.v1.ConfigProto(allow_soft_placement=True)
        self._session = tf.compat.v1.Session(graph=tf.Graph(), config=config)
        with self._session.graph.as_default():
            self.meta_graph = tf.compat.v1.saved_model.load(self._session, tags, str(folder))
        self.signatures = protos.signatures_of(self.meta_graph)
        self.specs = {
            name: {key: self._spec(info) for key, info in sorted(signature.inputs.items())}
            for name, signature in self.signatures.items()
        }

    def _spec(self, info: Any) -> tf.TensorSpec | None:
        """An input's spec, or None if the input is sparse or ragged.

        It is read from the graph, since an old signature may lack the shape or misstate the dtype.
        """
        if info.WhichOneof("encoding") != "name":
            return None
        tensor = self._session.graph.get_tensor_by_name(info.name)
        return tf.TensorSpec(tensor.shape, tensor.dtype.base_dtype)

    def run(self, name: str, inputs: Inputs) -> Outputs:
        signature = self.signatures[name]
        fetches: dict[str, str] = {}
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


def in_batches(inputs: Inputs, specs: Specs) -> list[Inputs]:
    """Splits the inputs into batches, where that is possible.

    All inputs must have the same number of examples, and the same batch size. If that size is
    fixed, the examples that do not fill a batch are left out.
    """
    sizes = {spec.shape[0] if spec.shape.rank else 0 for spec in specs.values()}
    counts = {len(array) if array.ndim else 0 for array in inputs.values()}
    if len(counts) != 1 or len(sizes) != 1 or 0 in sizes:
        return [inputs]
    (count,), (fixed,) = counts, sizes
    size = fixed or _BATCH
    starts = range(0, count - count % (fixed or 1), size)
    return [{name: x[start : start + size] for name, x in inputs.items()} for start in starts]
