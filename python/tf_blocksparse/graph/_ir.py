"""A graph that is cheap to search and to change. A loop or a branch reads outer values directly."""

from __future__ import annotations

import collections
import dataclasses
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from tf_blocksparse.graph._fixed import Fixed, Store

FLOATS = (tf.float32, tf.float16, tf.bfloat16)  # those of the native kernels
Shape = Sequence[int | None] | None


@dataclasses.dataclass(eq=False)
class Value:
    dtype: tf.DType
    shape: Shape
    node: Node | None = None  # None for an argument, a resource or a fixed value
    fixed: Fixed | None = None
    readers: list[Node] = dataclasses.field(default_factory=list)

    @property
    def op(self) -> str:
        return self.node.op if self.node else ""

    @property
    def inputs(self) -> list[Value]:
        return self.node.inputs if self.node else []

    @property
    def rank(self) -> int:
        """-1 if it is unknown."""
        return -1 if self.shape is None else len(self.shape)

    @property
    def size(self) -> int | None:
        size: int | None = tf.TensorShape(self.shape).num_elements()
        return size

    @property
    def data_readers(self) -> list[Node]:
        return [node for node in dict.fromkeys(self.readers) if node.op != "Shape"]

    def scalar(self) -> float | None:
        """If it is one fixed number."""
        is_one = self.fixed is not None and self.size == 1
        return (
            float(self.fixed.array().astype(np.float64).item()) if self.fixed and is_one else None
        )

    def integers(self) -> list[int] | None:
        return np.ravel(self.fixed.array()).tolist() if self.fixed else None

    def replace(self, new: Value) -> None:
        """Its readers read `new` from now on. What nobody reads any more is never emitted."""
        for node in self.readers:
            node.inputs[:] = [new if value is self else value for value in node.inputs]
        new.readers, self.readers = new.readers + self.readers, []


def constant(array: Any, dtype: tf.DType) -> Value:
    with tf.init_scope():
        tensor = tf.constant(array, dtype)
    return Value(dtype, tuple(tensor.shape), fixed=Fixed.of(tensor))


@dataclasses.dataclass(eq=False)
class Node:
    """One of TensorFlow's ops, or with `emit` whatever that function makes of the inputs."""

    op: str
    inputs: list[Value]
    graph: Graph
    name: str = ""
    attributes: dict[str, Any] = dataclasses.field(default_factory=dict)
    emit: Callable[..., Any] | None = None
    source: tf.Operation | None = None
    bodies: list[Graph] = dataclasses.field(default_factory=list)
    outputs: list[Value] = dataclasses.field(default_factory=list)

    def __post_init__(self) -> None:
        for value in self.inputs:
            value.readers.append(self)

    def give(self, dtype: tf.DType, shape: Shape) -> Value:
        self.outputs.append(Value(dtype, None if shape is None else tuple(shape), self))
        return self.outputs[-1]

    def attribute(self, name: str) -> Any:
        value = self.source.get_attr(name) if self.source else self.attributes[name]
        return value.decode() if isinstance(value, bytes) else value


class Graph:
    def __init__(self) -> None:
        self.arguments: list[Value] = []
        self.effects: list[Node] = []  # run in this order, whether or not they are read
        self.results = Node("Results", [], self)
        self.nodes: list[Node] = []  # as of `refresh`, each after its inputs
        self.outer: list[Value] = []  # what it reads of the graphs round it, likewise

    def call(
        self,
        op: str,
        emit: Callable[..., Any],
        inputs: Iterable[Value],
        dtype: tf.DType,
        shape: Shape,
        **attributes: Any,
    ) -> Value:
        return Node(op, list(inputs), self, attributes=attributes, emit=emit).give(dtype, shape)

    def transpose(self, value: Value, order: Sequence[int]) -> Value:
        """Merges with one before it."""
        if value.op == "Transpose" and (before := value.inputs[1].integers()):
            value, order = value.inputs[0], [before[axis] for axis in order]
        if list(order) == sorted(order):
            return value
        shape = value.shape and [value.shape[axis] for axis in order]
        return self.call(
            "Transpose", tf.transpose, [value, constant(order, tf.int32)], value.dtype, shape
        )

    def cast(self, value: Value, dtype: tf.DType) -> Value:
        if value.dtype == dtype:
            return value
        return self.call("Cast", lambda x: tf.cast(x, dtype), [value], dtype, value.shape)

    def walk(self) -> Iterator[Node]:
        """Its nodes, and those of its loops and branches."""
        for node in self.nodes:
            for body in node.bodies:
                yield from body.walk()
            yield node

    def refresh(self) -> None:
        """Drops the nodes that nothing needs, also from the lists of readers."""
        self._sort()
        nodes = list(self.walk())
        for node in nodes:
            for value in (
                *node.inputs,
                *node.outputs,
                *(a for b in node.bodies for a in b.arguments),
            ):
                value.readers = []
        for node in nodes:
            for value in node.inputs:
                value.readers.append(node)

    def _sort(self) -> None:
        self.nodes = []
        outer: dict[Value, None] = {}
        seen: set[Node] = set()
        stack = [(node, False) for node in (self.results, *reversed(self.effects))]
        while stack:  # not by recursion, which a deep model would overflow
            node, is_ready = stack.pop()
            if is_ready:
                self.nodes.append(node)
            elif node not in seen:
                seen.add(node)
                stack.append((node, True))
                for body in node.bodies:
                    body._sort()
                for value in reversed([*node.inputs, *(v for b in node.bodies for v in b.outer)]):
                    if value.node and value.node.graph is self:
                        stack.append((value.node, False))
                    elif value.node:
                        outer[value] = None
        self.outer = list(outer)


@dataclasses.dataclass
class Context:
    """What a rewrite may ask, and where it says what it did."""

    store: Store
    quantize: str | None
    on_gpu: bool
    notes: collections.Counter[str] = dataclasses.field(default_factory=collections.Counter)

    def note(self, text: str) -> None:
        self.notes[text] += 1
