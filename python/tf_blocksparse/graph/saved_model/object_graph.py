"""The objects that Python's loader makes of a TensorFlow 2 SavedModel, and their checkpoint."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import Any

import tensorflow as tf
from tensorflow.core.protobuf import trackable_object_graph_pb2

from tf_blocksparse.graph import _record
from tf_blocksparse.graph.ir.constants import Constant
from tf_blocksparse.graph.saved_model import protos
from tf_blocksparse.graph.saved_model.checkpoint import OBJECT_GRAPH, Checkpoint, Entry, key_of
from tf_blocksparse.graph.saved_model.protos import Unsupported

_VALUE = "VARIABLE_VALUE"


class Objects:
    """Reads and edits a `SavedObjectGraph`. An object is known by its index, and the root is 0."""

    def __init__(self, saved: Any, checkpoint: Checkpoint) -> None:
        self.saved, self.nodes, self._checkpoint = saved, saved.nodes, checkpoint
        if OBJECT_GRAPH not in checkpoint.dtypes:
            raise Unsupported("its checkpoint has no objects")
        if any(node.registered_saver for node in self.nodes):
            raise Unsupported("it has objects with a saver of their own")
        data = checkpoint.read(Entry(OBJECT_GRAPH, tf.string)).numpy()
        tracked = trackable_object_graph_pb2.TrackableObjectGraph.FromString(data).nodes
        # The two graphs are matched by the names of their children, as the loader does.
        self._attributes: dict[int, list[Any]] = {}
        pairs = [(0, 0)]
        for index, theirs in pairs:
            if index not in self._attributes:
                self._attributes[index] = list(tracked[theirs].attributes)
                by_name = {child.local_name: child.node_id for child in tracked[theirs].children}
                own = self.children(index).items()
                pairs += [(child, by_name[name]) for name, child in own if name in by_name]

    def kind(self, index: int) -> str:
        return str(self.nodes[index].WhichOneof("kind"))

    def children(self, index: int) -> dict[str, int]:
        return {child.local_name: child.node_id for child in self.nodes[index].children}

    def traces(self, index: int) -> list[str]:
        """The names of its concrete functions, if it is a function."""
        node = self.nodes[index]
        if self.kind(index) == "bare_concrete_function":
            return [node.bare_concrete_function.concrete_function_name]
        return list(node.function.concrete_functions)

    def bound_inputs(self, trace: str) -> Any:
        """The indices of the objects that a concrete function captures, as a field to edit."""
        return self.saved.concrete_functions[trace].bound_inputs

    def is_training(self, index: int, trace: str) -> bool:
        """Whether a function was traced with `training=True`."""
        spec = self.nodes[index].function.function_spec.fullargspec.named_tuple_value.values
        lists = [pair.value.list_value.values for pair in spec if pair.key == "args"]
        names = [x.string_value for each in lists for x in each if x.string_value != "self"]
        signature = self.saved.concrete_functions[trace].canonicalized_input_signature
        args, kwargs = signature.tuple_value.values
        given = dict(zip(names, args.tuple_value.values, strict=False))
        given |= dict(kwargs.dict_value.fields)
        return "training" in given and given["training"].bool_value

    def drop_traces(self, index: int, dropped: set[str]) -> None:
        node = self.nodes[index]
        node.function.concrete_functions[:] = [x for x in self.traces(index) if x not in dropped]
        for references in node.children, node.dependencies:
            kept = [each for each in references if not dropped & {*self.traces(each.node_id)}]
            protos.keep_only(references, kept)

    def weight(self, index: int) -> Constant | None:
        """A variable's saved value, unless the variable is distributed."""
        variable = self.nodes[index].variable
        if variable.experimental_distributed_variable_components:
            return None
        for attribute in self._attributes.get(index, ()):
            if attribute.name == _VALUE:
                entry = Entry(attribute.checkpoint_key, tf.as_dtype(variable.dtype))
                return self._checkpoint.constant(entry, variable.name)
        return None

    def reached_from(self, roots: Iterable[int], through_traces: bool = True) -> set[int]:
        """The objects that these refer to, at any depth, and by default also those they capture."""
        reached, stack = set(), list(roots)
        while stack:
            if (index := stack.pop()) not in reached:
                reached.add(index)
                stack += [getattr(*field) for field in _index_fields(self.nodes[index])]
                for trace in self.traces(index) if through_traces else ():
                    stack += self.bound_inputs(trace)
        return reached

    def add_variable(self, name: str, constant: Constant) -> int:
        variable = self.nodes.add().variable
        variable.name, variable.dtype = name, constant.dtype.as_datatype_enum
        variable.shape.CopyFrom(tf.TensorShape(constant.shape).as_proto())
        tracked = trackable_object_graph_pb2.TrackableObjectGraph.TrackableObject
        attribute = tracked.SerializedTensor(
            name=_VALUE, full_name=name, checkpoint_key=key_of(name)
        )
        self._attributes[len(self.nodes) - 1] = [attribute]
        return len(self.nodes) - 1

    def add_record(self, graph_def: Any) -> None:
        """Gives the root a record of the graph's constants and of the added variables."""
        record = _record.record_of([graph_def], self._checkpoint.added_weights())
        index = self._add_object(0, "record", _record.IDENTIFIER)
        for text in tf.train.TrackableView.children(record):
            self._add_object(index, text)

    def keep_children(self, names: Iterable[str]) -> None:
        """Keeps these children of the root and all that they need, and renumbers the objects."""
        root, kept = self.nodes[0], set(names)
        protos.keep_only(root.children, [each for each in root.children if each.local_name in kept])
        for field in "dependencies", "slot_variables", "saveable_objects":
            root.ClearField(field)
        self._adopt_orphans()
        order = sorted(self.reached_from([0]))
        traces = {trace for index in order for trace in self.traces(index)}
        for trace in set(self.saved.concrete_functions) - traces:
            del self.saved.concrete_functions[trace]
        new_index = {old: new for new, old in enumerate(order)}
        for trace in traces:
            self.bound_inputs(trace)[:] = [new_index[index] for index in self.bound_inputs(trace)]
        protos.keep_only(self.nodes, [self.nodes[index] for index in order])
        for node in self.nodes:
            for message, name in _index_fields(node):
                setattr(message, name, new_index[getattr(message, name)])
        self._write_checkpoint([self._attributes.get(index, []) for index in order])

    def _adopt_orphans(self) -> None:
        """Gives a parent to each variable, resource and asset that only a function still captures.

        The loader restores only what it can reach by the names of children.
        """
        named, stack = set(), [0]
        while stack:
            if (index := stack.pop()) not in named:
                named.add(index)
                stack += self.children(index).values()
        orphans = sorted(self.reached_from([0]) - named)
        holder = self.nodes[self._add_object(0, self._checkpoint.stem)]
        stateful = [i for i in orphans if self.kind(i) in ("variable", "resource", "asset")]
        for place, index in enumerate(stateful):
            holder.children.add(local_name=str(place), node_id=index)

    def _add_object(self, parent: int, name: str, identifier: str = "_generic_user_object") -> int:
        """Adds an empty object, under a name that its parent does not use yet."""
        added = self.nodes.add().user_object
        added.identifier = identifier
        added.version.producer = added.version.min_consumer = 1
        name = protos.unused_prefix(name, self.children(parent))
        self.nodes[parent].children.add(local_name=name, node_id=len(self.nodes) - 1)
        return len(self.nodes) - 1

    def _write_checkpoint(self, attributes: list[list[Any]]) -> None:
        tracked = trackable_object_graph_pb2.TrackableObjectGraph()
        for node, own in zip(self.nodes, attributes, strict=True):
            tracked.nodes.add(
                children=node.children, attributes=own, slot_variables=node.slot_variables
            )
        # A table's keys and values are under longer names than its attribute's.
        stems = tuple(attribute.checkpoint_key for own in attributes for attribute in own)
        self._checkpoint.kept |= {key for key in self._checkpoint.dtypes if key.startswith(stems)}
        self._checkpoint.added[OBJECT_GRAPH] = tf.constant(tracked.SerializeToString())


def _index_fields(node: Any) -> Iterator[tuple[Any, str]]:
    """Yields each message and field by which an object refers to another."""
    for reference in (*node.children, *node.dependencies):
        yield reference, "node_id"
    for slot in node.slot_variables:
        yield from ((slot, "original_variable_node_id"), (slot, "slot_variable_node_id"))
    for saveable in node.saveable_objects.values():
        yield from ((saveable, "save_function"), (saveable, "restore_function"))
