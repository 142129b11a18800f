"""Reads the source's variables, and writes the new ones with a saver that restores them."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Hashable
from pathlib import Path
from typing import Any

import tensorflow as tf
from tensorflow.core.framework import variable_pb2

from tf_blocksparse import _internals
from tf_blocksparse.graph.ir.constants import Constant
from tf_blocksparse.graph.ir.graph import Node, Value
from tf_blocksparse.graph.ir.read import read_top_level
from tf_blocksparse.graph.saved_model import protos
from tf_blocksparse.graph.saved_model.protos import Unsupported

OBJECT_GRAPH = "_CHECKPOINTABLE_OBJECT_GRAPH"
_PREFIX = Path("variables", "variables")
_RESTORING_OPS = ("Assign", "AssignVariableOp", "LookupTableImportV2")


@dataclasses.dataclass(frozen=True)
class Entry:
    """A tensor in a checkpoint, or a slice of one."""

    key: str
    dtype: tf.DType
    slice: str = ""


@dataclasses.dataclass
class Restore:
    """How the loader restores the variable or the table of one node."""

    op: str
    entries: list[Entry]


class Checkpoint:
    """Reads the source's checkpoint, and collects what the new one will hold."""

    def __init__(self, folder: Path) -> None:
        self._prefix = str(folder / _PREFIX)
        exists = Path(f"{self._prefix}.index").exists()
        reader = tf.train.load_checkpoint(self._prefix) if exists else None
        self.dtypes = reader.get_variable_to_dtype_map() if reader else {}
        self._shapes = reader.get_variable_to_shape_map() if reader else {}
        self.stem = protos.unused_prefix("optimized_weights", self.dtypes)  # of the new names
        self.kept: set[str] = set()  # the keys to copy from the source
        self.added: dict[str, Any] = {}  # the new tensors, by key
        self._names: dict[Hashable, str] = {}

    def read(self, entry: Entry) -> tf.Tensor:
        with _internals.eagerly():
            return tf.raw_ops.RestoreV2(
                prefix=self._prefix,
                tensor_names=[entry.key],
                shape_and_slices=[entry.slice],
                dtypes=[entry.dtype],
            )[0]

    def constant(self, entry: Entry, name: str) -> Constant | None:
        """The entry as a constant, if the source has it and it holds numbers.

        It is read from the file whenever it is needed, so the weights are never all in memory at
        once.
        """
        is_number = entry.dtype.is_numeric or entry.dtype.is_bool
        if not is_number or entry.key not in self.dtypes:
            return None
        shape = self.read(entry).shape if entry.slice else self._shapes[entry.key]
        read = functools.partial(self.read, entry)
        return Constant(entry, entry.dtype, tuple(shape), read, variable=entry, name=name)

    def add(self, constant: Constant) -> str:
        """Adds the constant to the new checkpoint, and returns the name of its variable."""
        if constant.key not in self._names:
            name = self._names[constant.key] = f"{self.stem}/{len(self._names)}"
            self.added[key_of(name)] = constant.tensor()
        return self._names[constant.key]

    def added_weights(self) -> list[tf.Tensor]:
        return [self.added[key_of(name)] for name in self._names.values()]

    def write(self, folder: Path) -> None:
        tensors = {key: self.read(Entry(key, self.dtypes[key])) for key in sorted(self.kept)}
        tensors |= self.added
        (folder / _PREFIX).parent.mkdir()
        if tensors:
            tf.raw_ops.SaveV2(
                prefix=str(folder / _PREFIX),
                tensor_names=list(tensors),
                shape_and_slices=[""] * len(tensors),
                tensors=list(tensors.values()),
            )


def key_of(variable: str) -> str:
    return f"{variable}/.ATTRIBUTES/VARIABLE_VALUE"


def restores_of(meta_graph: Any, graph: tf.Graph) -> dict[str, Restore]:
    """What the meta graph's saver restores, by the name of the variable's or the table's node."""
    if not meta_graph.saver_def.restore_op_name:
        return {}
    saver = meta_graph.saver_def
    restore = graph.get_operation_by_name(protos.node_name(saver.restore_op_name))
    path = graph.get_operation_by_name(protos.node_name(saver.filename_tensor_name))
    restores = {}
    for node in read_top_level([], [restore], [path], on_gpu=False, pins_targets=False).walk():
        if node.type in _RESTORING_OPS:
            target = _origin(node.inputs[0]).node
            if target is None or not target.keeps_name or target.name in restores:
                raise Unsupported("its saver restores a variable in several steps")
            restores[target.name] = Restore(node.type, [*map(_entry, node.inputs[1:])])
        elif node.bodies or (node.is_stateful and node.inputs and node.type != "RestoreV2"):
            raise Unsupported(f"its saver restores with {node.type}")
    return restores


def _origin(value: Value) -> Value:
    while value.node and value.node.type == "Identity":
        value = value.inputs[0]
    return value


def _entry(value: Value) -> Entry:
    """The checkpoint's entry that a restored value is read from."""
    value = _origin(value)
    node = value.node
    if node is None or node.type != "RestoreV2":
        raise Unsupported("its saver computes what it restores")
    key, part = (_strings(_origin(x).node)[node.outputs.index(value)] for x in node.inputs[1:])
    return Entry(key, value.dtype, part)


def _strings(node: Node | None) -> list[str]:
    if node is None or node.type != "Const":
        raise Unsupported("its saver computes the names that it restores")
    return [text.decode() for text in tf.make_ndarray(node.attributes["value"].tensor)]


def variable_node(name: str, constant: Constant) -> Any:
    """The `NodeDef` of a variable that holds the constant."""
    node = tf.compat.v1.NodeDef(name=name, op="VarHandleOp")
    node.attr["shared_name"].s = name.encode()
    node.attr["dtype"].type = constant.dtype.as_datatype_enum
    node.attr["shape"].shape.CopyFrom(tf.TensorShape(constant.shape).as_proto())
    return node


def restore_of_added(name: str, constant: Constant) -> Restore:
    return Restore("AssignVariableOp", [Entry(key_of(name), constant.dtype)])


def replace_saver(meta_graph: Any, restores: dict[str, Restore], checkpoint: Checkpoint) -> Any:
    """Gives the meta graph a new saver, for those of `restores` that it still has.

    Returns a `VariableDef` for each variable among them.
    """
    nodes = {node.name: node for node in meta_graph.graph_def.node}
    restores = {name: restore for name, restore in restores.items() if name in nodes}
    meta_graph.ClearField("saver_def")
    if not restores:
        return []
    entries = [entry for restore in restores.values() for entry in restore.entries]
    checkpoint.kept |= {entry.key for entry in entries} - checkpoint.added.keys()
    graph = tf.Graph()
    with graph.as_default():
        targets = {name: _stand_in(nodes[name]) for name in restores}
        with tf.name_scope(protos.unused_prefix("saver", nodes)), tf.device("/CPU:0"):
            saver, variables = _saver(targets, restores, entries)
    meta_graph.saver_def.CopyFrom(saver)
    meta_graph.graph_def.node.extend(n for n in graph.as_graph_def().node if n.name not in restores)
    return variables


def _stand_in(node: Any) -> tf.Tensor:
    """A copy of a variable's or a table's node, in the graph where the saver is built."""
    attributes = {name: each for name, each in node.attr.items() if not name.startswith("_")}
    graph = tf.compat.v1.get_default_graph()
    return _internals.create_op(graph, node.op, [], f"{node.name}/", attributes).outputs[0]


def _saver(targets: dict[str, Any], restores: dict[str, Restore], entries: list[Entry]) -> Any:
    """Builds the ops that save and restore. Returns their `SaverDef`, and the `VariableDef`s."""
    path = tf.compat.v1.placeholder_with_default("model", [], "filename")
    places = {
        "prefix": path,
        "tensor_names": [entry.key for entry in entries],
        "shape_and_slices": [entry.slice for entry in entries],
    }
    restored = iter(tf.raw_ops.RestoreV2(**places, dtypes=[entry.dtype for entry in entries]))
    writes, reads, variables = [], [], []
    for name, restore in restores.items():
        tensors = [next(restored) for _ in restore.entries]
        write, values = _write_and_read(targets[name], restore, tensors)
        writes.append(write)
        reads += values
        if len(values) == 1:  # A table has two: its keys and its values.
            variable = variable_pb2.VariableDef(
                variable_name=f"{name}:0",
                initializer_name=write.name,
                snapshot_name=values[0].name,
                is_resource=restore.op == "AssignVariableOp",
            )
            variables.append(variable)
    with tf.control_dependencies([tf.raw_ops.SaveV2(**places, tensors=reads)]):
        saved = tf.identity(path)
    saver = tf.compat.v1.train.SaverDef(
        filename_tensor_name=path.name,
        save_tensor_name=saved.name,
        restore_op_name=tf.group(writes, name="restore_all").name,
        version=tf.compat.v1.train.SaverDef.V2,
    )
    return saver, variables


def _write_and_read(target: Any, restore: Restore, values: list[Any]) -> tuple[Any, list[Any]]:
    """The op that restores a variable or a table from `values`, and the tensors that save it."""
    dtypes = [entry.dtype for entry in restore.entries]
    if restore.op == "Assign":
        write = tf.raw_ops.Assign(ref=target, value=values[0], validate_shape=False).op
        return write, [tf.identity(target)]
    if restore.op == "AssignVariableOp":
        write = tf.raw_ops.AssignVariableOp(resource=target, value=values[0])
        return write, [tf.raw_ops.ReadVariableOp(resource=target, dtype=dtypes[0])]
    write = tf.raw_ops.LookupTableImportV2(table_handle=target, keys=values[0], values=values[1])
    read = tf.raw_ops.LookupTableExportV2(table_handle=target, Tkeys=dtypes[0], Tvalues=dtypes[1])
    return write, list(read)
