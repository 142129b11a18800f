"""Reads a traced function into a graph, with its weights as they were at one moment.

`Captured` sorts what the function refers to into what it only reads and what it writes. `Snapshots`
then freezes the first kind: it puts constants in their place. All traces of a model share one
`Snapshots`, so that they agree on the weights and share the packed ones.
"""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Hashable
from typing import Any

import tensorflow as tf

from tf_blocksparse import _internals
from tf_blocksparse.graph.ir import variables
from tf_blocksparse.graph.ir.constants import Constant, as_array
from tf_blocksparse.graph.ir.graph import Graph, Node, Value
from tf_blocksparse.graph.ir.read import read_function

TABLES = ("HashTableV2", "MutableHashTableV2", "MutableHashTableOfTensorsV2")


@dataclasses.dataclass
class Source:
    """A variable or a tensor that a function refers to."""

    key: Hashable
    read: Callable[[], tf.Tensor]
    name: str = ""


@dataclasses.dataclass
class Captured:
    """A function's graph, before any of its variables is frozen."""

    graph: Graph
    outer: dict[Value, tf.Tensor]  # the captured tensors
    readable: dict[Value, Source]  # the variables and tensors that it only reads
    written: set[Hashable]  # the keys of the variables that it writes, or passes on

    @classmethod
    def of(cls, function: Any, on_gpu: bool) -> Captured:
        tensors = function.captured_inputs
        graph, values = read_function(function.graph, len(tensors), on_gpu)
        captured = cls(graph, dict(zip(values, tensors, strict=True)), {}, set())
        names: dict[Hashable, str] = {
            id(_handle_of(each)): each.name.removesuffix(":0") for each in function.variables
        }
        keys: dict[Value, Hashable] = {value: id(x) for value, x in captured.outer.items()}
        keys |= variables.declared_in(graph)
        for node in graph.walk():  # A TensorFlow 1 graph makes its own handles.
            if node.type in ("VarHandleOp", *TABLES) and node.op and node.attribute("shared_name"):
                captured._capture(node, keys)
        graph.refresh()
        for value, key in keys.items():
            captured._classify(value, key, names.get(key, ""))
        return captured

    def _capture(self, node: Node, keys: dict[Value, Hashable]) -> None:
        """Treats a handle that the graph makes for itself as one that it captures."""
        handle = Value(tf.resource, (), self.graph)
        (self.outer[handle],) = _internals.execute_eagerly(node.type, 1, [], node.attributes)
        keys[handle] = keys.pop(node.outputs[0], node.attribute("shared_name"))
        node.outputs[0].replace(handle)

    def _classify(self, value: Value, key: Hashable, name: str) -> None:
        """Adds a variable or a captured tensor to `readable` or to `written`, if either fits."""
        tensor, node = self.outer.get(value), value.node
        # A tensor of the function that the caller is tracing has no value yet to freeze.
        if tensor is not None and tf.is_symbolic_tensor(tensor):
            return
        read: Callable[[], tf.Tensor]
        if not is_variable(value):
            dtype, read = value.dtype, lambda: tensor
        elif not variables.is_only_read(value) or (node and value.dtype == tf.resource):
            self.written.add(key)
            return
        elif node:
            dtype, name = value.dtype.base_dtype, node.name
            read = functools.partial(_read_reference, node.type, node.attributes)
        else:
            dtype = variables.dtype_read(value)
            read = functools.partial(read_handle, tensor, dtype)
        if dtype is not None and (dtype.is_numeric or dtype.is_bool):
            self.readable[value] = Source(key, read, name)


def _handle_of(weight: Any) -> tf.Tensor | None:
    try:
        return getattr(weight, "handle", None)
    except ValueError as error:  # A mirrored variable has none in its strategy's scope.
        raise ValueError(
            "Use `optimize`, `prune` and their results outside the scope of a tf.distribute "
            "strategy. The model may have been built inside it."
        ) from error


def is_variable(value: Value) -> bool:
    return value.dtype == tf.resource or variables.is_reference(value)


def read_handle(handle: tf.Tensor, dtype: tf.DType) -> tf.Tensor:
    """Reads a variable. The result shares the variable's memory until that is written."""
    with tf.init_scope():
        # Once an op has gathered from a variable, TensorFlow copies it on every read. This op turns
        # that off.
        tf.raw_ops.DisableCopyOnRead(resource=handle)
        return tf.raw_ops.ReadVariableOp(resource=handle, dtype=dtype)


def table_contents(handle: tf.Tensor, uses: list[Node]) -> tuple[tf.Tensor, tf.Tensor] | None:
    """A lookup table's keys and values, if one of the nodes that use it tells their dtypes."""
    for node in uses:
        if node.type.startswith("LookupTable") and {"Tin", "Tout"} <= node.attributes.keys():
            dtypes = {"Tkeys": node.attribute("Tin"), "Tvalues": node.attribute("Tout")}
            keys, values = tf.raw_ops.LookupTableExportV2(table_handle=handle, **dtypes)
            return keys, values
    return None


def _read_reference(op: str, attributes: Any) -> tf.Tensor:
    """Reads one of TensorFlow 1's reference variables, which only a graph can do."""

    def read() -> tf.Tensor:
        graph = tf.compat.v1.get_default_graph()
        variable = _internals.create_op(graph, op, [], "variable", attributes).outputs[0]
        return tf.raw_ops.DeepCopy(x=variable)

    with tf.init_scope():
        return tf.compat.v1.wrap_function(read, [])()


class Snapshots:
    """The weights at one moment. Each is read when it is first asked for."""

    def __init__(self) -> None:
        self._taken: dict[Hashable, tuple[Source, Constant]] = {}
        self._used: set[Hashable] = set()

    def take(self, source: Source) -> Constant:
        if source.key not in self._taken:
            tensor = source.read()
            shape = tuple(tensor.shape)
            constant = Constant(object(), tensor.dtype, shape, lambda: tensor, name=source.name)
            constant.variable = source.key
            self._taken[source.key] = source, constant
        return self._taken[source.key][1]

    def taken(self, key: Hashable) -> Constant | None:
        return self._taken[key][1] if key in self._taken else None

    def take_weights_of(self, owner: Any) -> None:
        """Takes a snapshot of all the model's weights, also those that only a later trace reads."""
        weights = getattr(owner, "weights", None) if hasattr(owner, "trainable_weights") else None
        for weight in weights or (owner.variables if isinstance(owner, tf.Module) else ()):
            if tf.is_tensor(handle := _handle_of(weight)):
                read = functools.partial(read_handle, handle, tf.as_dtype(weight.dtype))
                name = getattr(weight, "path", weight.name).removesuffix(":0")
                self.take(Source(id(handle), read, name))

    def would_mix(self, captured: Captured, written: set[Hashable]) -> bool:
        """Whether freezing this function would mix weights from two moments.

        It would if it reads a weight for the first time, and weights that are frozen already have
        changed since their snapshot.
        """
        keys = {source.key for x, source in captured.readable.items() if is_variable(x)}
        if not keys - written - self._taken.keys():
            return False
        taken = (self._taken[key] for key in self._used - written)
        return any(as_array(s.read()).tobytes() != old.array().tobytes() for s, old in taken)

    def freeze(self, captured: Captured, written: set[Hashable]) -> set[Hashable]:
        """Puts constants in the place of all that nothing writes, and returns their keys."""
        frozen = set()
        for value, source in captured.readable.items():
            if source.key in written:
                continue
            if is_variable(value):
                variables.freeze(value, self.take(source))
            else:
                value.replace(Value.of(self.take(source)))
            captured.outer.pop(value, None)
            frozen.add(source.key)
        self._used |= frozen
        return frozen
