"""Rewrites a TensorFlow 1 meta graph, whose signatures name tensors of one graph."""

from __future__ import annotations

import collections
from collections.abc import Callable
from typing import Any

import tensorflow as tf

from tf_blocksparse import _internals
from tf_blocksparse.graph import _pipeline
from tf_blocksparse.graph._context import Context
from tf_blocksparse.graph.ir import variables
from tf_blocksparse.graph.ir.constants import Constant, is_held_in_variable
from tf_blocksparse.graph.ir.graph import Graph
from tf_blocksparse.graph.ir.read import read_top_level
from tf_blocksparse.graph.ir.write import Writer
from tf_blocksparse.graph.saved_model import checkpoint as checkpoints
from tf_blocksparse.graph.saved_model import protos
from tf_blocksparse.graph.saved_model.checkpoint import Checkpoint, Restore


class TopLevel:
    """Reads a meta graph and runs the passes on it. Only `apply` changes the meta graph."""

    def __init__(
        self, meta_graph: Any, checkpoint: Checkpoint, context: Callable[[], Context]
    ) -> None:
        self._meta_graph, self._checkpoint = meta_graph, checkpoint
        source, signatures = protos.imported(meta_graph), protos.signatures_of(meta_graph)
        self._restores = checkpoints.restores_of(meta_graph, source)
        outputs = [y for each in signatures.values() for y in each.outputs.values()]
        fields = [field for y in outputs for field in protos.tensors_of(y)]
        # A name without an index is that of an op, which is run for its effect.
        self._fetches = [field for field in fields if ":" in getattr(*field)]
        effects = [name for name in protos.names_of(outputs) if ":" not in name]
        targets = protos.init_nodes(meta_graph) + effects
        own = context()
        self.contexts = [(", ".join(map(repr, signatures)), own)]
        self._graph = read_top_level(
            [source.get_tensor_by_name(getattr(*field)) for field in self._fetches],
            [*map(source.get_operation_by_name, targets)],
            [*map(source.get_operation_by_name, protos.fed_nodes(meta_graph))],
            own.target == "gpu",
        )
        _freeze(self._graph, self._restores, checkpoint)
        _pipeline.run(self._graph, own)
        self.remarks: list[str] = []

    def apply(self) -> None:
        """Replaces the meta graph's nodes, and points its signatures at the new outputs."""
        meta_graph = self._meta_graph
        old_names = [node.name for node in meta_graph.graph_def.node]
        graph = tf.Graph()
        with graph.as_default():
            with tf.name_scope(protos.unused_prefix("optimized_graph", old_names)):
                writer = Writer(self._reader(graph), {})
                writer.write_nodes(self._graph.nodes[:-1])
                results = [writer.tensor(value) for value in self._graph.results.inputs]
            named: dict[str, tf.Tensor] = {}
            for field, result in zip(self._fetches, results, strict=True):
                name = getattr(*field)
                if name not in named:
                    named[name] = _under_name(result, name)
                setattr(*field, named[name].name)
        graph_def = graph.as_graph_def(add_shapes=True)
        graph_def.versions.producer = meta_graph.graph_def.versions.producer
        meta_graph.graph_def.CopyFrom(graph_def)
        saved = checkpoints.replace_saver(meta_graph, self._restores, self._checkpoint)
        _update_collections(meta_graph, saved)

    def _reader(self, graph: tf.Graph) -> Callable[[Constant], tf.Tensor]:
        """A function that writes a constant into the graph, as a new variable if it is large."""
        handles: dict[str, tf.Tensor] = {}

        def read(constant: Constant) -> tf.Tensor:
            if not is_held_in_variable(constant):
                return tf.constant(constant.array(), constant.dtype)
            name = self._checkpoint.add(constant)
            if name not in handles:
                node = checkpoints.variable_node(name, constant)
                with graph.as_default(), graph.control_dependencies(None), graph.device(None):
                    op = _internals.create_op(graph, node.op, [], f"{name}/", dict(node.attr))
                handles[name] = op.outputs[0]
                self._restores[name] = checkpoints.restore_of_added(name, constant)
            value = tf.raw_ops.ReadVariableOp(resource=handles[name], dtype=constant.dtype)
            value.set_shape(constant.shape)
            return value

        return read


def _freeze(graph: Graph, restores: dict[str, Restore], checkpoint: Checkpoint) -> None:
    """Makes a constant of each variable that the saver restores and that nothing else writes.

    Such a variable leaves `restores`, since an output may take its name.
    """
    aliases = collections.defaultdict(list)
    for value, key in variables.declared_in(graph).items():
        aliases[key].append(value)
    for values in aliases.values():
        names = [value.node.name for value in values if value.node and value.node.name in restores]
        if not names or not all(value.op and variables.is_only_read(value) for value in values):
            continue
        if constant := checkpoint.constant(restores[names[0]].entries[0], names[0]):
            for value in values:
                variables.freeze(value, constant)
            for name in names:
                del restores[name]


def _under_name(tensor: tf.Tensor, name: str) -> tf.Tensor:
    """Gives an output its old tensor's name where it can, since some clients ask for it by that."""
    node, index = name.split(":")
    is_taken = any(op.name == node for op in tensor.graph.get_operations())
    return tensor if is_taken or index != "0" else tf.identity(tensor, name=f"{node}/")


def _update_collections(meta_graph: Any, saved: list[Any]) -> None:
    """Makes the collections name only nodes that still exist, and list the saved variables."""
    names = {node.name for node in meta_graph.graph_def.node}
    for key, collection in list(meta_graph.collection_def.items()):
        if collection.HasField("node_list"):
            values = collection.node_list.value
            values[:] = [name for name in values if protos.node_name(name) in names]
        elif _internals.holds_serialised_objects(key):  # variables, savers and old control flow
            del meta_graph.collection_def[key]
    for variable in saved:
        meta_graph.collection_def["variables"].bytes_list.value.append(variable.SerializeToString())
