"""A graph that is cheap to search and to change.

A `Node` reads and makes `Value`s, and each value knows its readers. A rule changes the graph by
making new nodes and calling `Value.replace`. It deletes nothing: `Graph.refresh` later drops the
nodes that the results no longer need.

A loop or a branch is a node whose `bodies` are graphs of their own. These read the values of the
enclosing graphs directly, and not through arguments.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from tf_blocksparse.graph.ir import sizes
from tf_blocksparse.graph.ir.constants import Constant
from tf_blocksparse.graph.ir.operations import Operation
from tf_blocksparse.graph.ir.sizes import Shape, Size

FLOATS = (tf.float32, tf.float16, tf.bfloat16)  # the dtypes that our kernels take


class Value:
    """A node's output, a graph's argument, a captured tensor or a constant."""

    def __init__(
        self,
        dtype: tf.DType,
        shape: Iterable[Size | None] | None,
        graph: Graph | None = None,
        node: Node | None = None,
        constant: Constant | None = None,
    ) -> None:
        self.dtype, self.graph, self.node, self.constant = dtype, graph, node, constant
        self.readers: list[Node] = []
        self.shape: Shape | None = None  # None if not even the rank is known
        # The contents of a short integer tensor that holds sizes, with None for an unknown one.
        # It is a tuple because an array of objects would hide cycles from the garbage collector.
        self.elements: tuple[Size | None, ...] | None = None
        self._replacement: Value | None = None
        self.set_shape(shape)

    @classmethod
    def of(cls, constant: Constant) -> Value:
        return cls(constant.dtype, constant.shape, constant=constant)

    def set_shape(self, shape: Iterable[Size | None] | None) -> None:
        """Sets the shape, with a new symbol for each size that is None."""
        if shape is not None:
            self.shape = tuple(
                sizes.of_symbol(sizes.AxisOf(self, axis)) if size is None else size
                for axis, size in enumerate(shape)
            )

    @property
    def op(self) -> str:
        """The `Node.op` of the node that makes it, or "" if no node does."""
        return self.node.op if self.node else ""

    @property
    def inputs(self) -> list[Value]:
        """The inputs of the node that makes it."""
        return self.node.inputs if self.node else []

    @property
    def rank(self) -> int:
        """The number of axes, or -1 if that is unknown."""
        return -1 if self.shape is None else len(self.shape)

    @property
    def axes(self) -> Shape:
        """The shape, for a caller who knows that the rank is known."""
        assert self.shape is not None
        return self.shape

    @property
    def size(self) -> int | None:
        """The number of elements, if it is known."""
        size = None if self.shape is None else sizes.product(self.shape)
        return size if isinstance(size, int) else None

    @property
    def data_readers(self) -> list[Node]:
        """The nodes that read its elements and not only its shape, once for each such input."""
        return [node for node in self.readers if node.type != "Sizes"]

    @property
    def sole_reader(self) -> Node | None:
        readers = self.data_readers
        return readers[0] if len(readers) == 1 else None

    def scalar(self) -> float | None:
        """Its value, if it is a single real constant."""
        if self.constant is None or self.size != 1 or self.dtype.is_complex:
            return None
        return float(self.constant.array().astype(np.float64).item())

    def integers(self) -> list[int] | None:
        """Its elements as a flat list, if it is a constant."""
        return np.ravel(self.constant.array()).tolist() if self.constant else None

    def replace(self, new: Value) -> None:
        """Makes all its readers read `new` instead.

        The old node needs no deleting: once nothing needs it, it is left out when the graph is
        written.
        """
        if new is self:
            return
        for node in self.readers:
            node.inputs[:] = [new if value is self else value for value in node.inputs]
        new.readers += self.readers
        self.readers, self._replacement = [], new

    def current(self) -> Value:
        """The value that has replaced it, or itself. A symbol may refer to a replaced value."""
        return self._replacement.current() if self._replacement else self


@dataclasses.dataclass(eq=False, repr=False)
class Node:
    """One of TensorFlow's ops or, if it has an `operation`, one of our typed operations."""

    type: str
    inputs: list[Value]
    graph: Graph
    name: str = ""
    attributes: dict[str, Any] = dataclasses.field(default_factory=dict)  # as `AttrValue`s
    operation: Operation | None = None
    bodies: list[Graph] = dataclasses.field(default_factory=list)
    controls: list[Node] = dataclasses.field(default_factory=list)  # nodes that must run first
    outputs: list[Value] = dataclasses.field(default_factory=list)
    device: str = ""
    is_stateful: bool = False
    obstacle: str = ""  # why no rule may touch it
    keeps_name: bool = False  # since a signature or a collection may refer to it
    # The op that it was read from, if it calls functions, since that op's graph holds them.
    source: tf.Operation | None = None
    # Lowering sets this. `emit(read_constant, *input_tensors)` writes the node's TensorFlow ops.
    emit: Callable[..., Any] | None = None

    def __post_init__(self) -> None:
        for value in self.inputs:
            value.readers.append(self)

    @property
    def op(self) -> str:
        """The type that patterns see. It is "" for a node that must stay as it is."""
        return "" if self.obstacle or self.controls else self.type

    def add_output(self, dtype: tf.DType, shape: Iterable[Size | None] | None) -> Value:
        self.outputs.append(Value(dtype, shape, self.graph, self))
        return self.outputs[-1]

    def attribute(self, name: str) -> Any:
        """The attribute's value: a number, a flag, text, or a list of integers."""
        message = self.attributes[name]
        kind = message.WhichOneof("value")
        if kind == "list":
            return list(message.list.i)
        return message.s.decode() if kind == "s" else getattr(message, kind)

    def constants(self) -> list[Constant]:
        """Its constant inputs, and the weights that its operation holds."""
        held = vars(self.operation).values() if self.operation else ()
        given = [value.constant for value in self.inputs]
        return [each for each in (*given, *held) if isinstance(each, Constant)]

    def other_input(self, value: Value) -> Value:
        """Of its two inputs, the one that is not `value`."""
        return self.inputs[1] if self.inputs[0] is value else self.inputs[0]

    def taken_branch(self) -> int | None:
        """The index of the body that runs, if the node is a conditional on a constant."""
        choice = self.inputs[0].scalar() if self.type in ("Case", "If") else None
        if choice is None:
            return None
        if self.type == "If":
            return 0 if choice else 1
        return int(choice) if 0 <= choice < len(self.bodies) else len(self.bodies) - 1

    def values_read(self) -> list[Value]:
        """Its inputs, and then the outer values that its bodies read."""
        return [*self.inputs, *(x for body in self.bodies for x in body.outer)]

    def copy(self, inputs: Sequence[Value], shapes: Sequence[Shape | None], **changes: Any) -> Node:
        """The same node on other inputs, with outputs of these shapes."""
        node = dataclasses.replace(
            self, inputs=list(inputs), outputs=[], keeps_name=False, **changes
        )
        for output, shape in zip(self.outputs, shapes, strict=True):
            node.add_output(output.dtype, shape)
        return node


class Graph:
    """A function's body, or that of a loop or a branch inside its `parent`."""

    def __init__(self, parent: Graph | None = None) -> None:
        self.parent = parent
        self.depth: int = parent.depth + 1 if parent else 0
        # Whether it is part of a custom gradient, which inference never runs.
        self.is_gradient: bool = parent.is_gradient if parent else False
        self.arguments: list[Value] = []
        # Its inputs are the graph's results. Its controls are the effects, which always run.
        self.results = Node("Results", [], self)
        # These two are as of the last `refresh` or `sort`.
        self.nodes: list[Node] = []  # each after its inputs, with `results` last
        self.outer: list[Value] = []  # the values of enclosing graphs that it reads
        # The tensors of sizes that `build.of_sizes` has made, for this graph and all inside it.
        self.size_values: dict[Any, Value] = parent.size_values if parent else {}

    def add_argument(self, dtype: tf.DType, shape: Iterable[Size | None] | None) -> Value:
        self.arguments.append(Value(dtype, shape, self))
        return self.arguments[-1]

    def set_results(self, values: Iterable[Value], effects: Iterable[Node] = ()) -> None:
        self.results = Node("Results", list(values), self, controls=list(effects))

    def walk(self) -> Iterator[Node]:
        """Yields its nodes, and those of its loops and branches."""
        for node in self.nodes:
            for body in node.bodies:
                yield from body.walk()
            yield node

    def refresh(self) -> None:
        """Drops the nodes that nothing needs, and rebuilds each value's list of readers."""
        self.sort()
        nodes = list(self.walk())
        arguments = [body.arguments for node in nodes for body in node.bodies]
        for values in (self.arguments, *arguments, *(n.inputs + n.outputs for n in nodes)):
            for value in values:
                value.readers = []
        for node in nodes:
            for value in node.inputs:
                value.readers.append(node)

    def sort(self) -> None:
        """Lists the nodes that are needed, and leaves the lists of readers as they are."""
        self.nodes = []
        outer: dict[Value, None] = {}
        seen: set[Node] = set()
        back_edges: list[Node] = []
        # A node is on the stack twice: first to push its inputs, and then as ready to be listed.
        stack = [(self.results, False)]
        while stack or back_edges:  # not by recursion, which a deep model would overflow
            node, is_ready = stack.pop() if stack else (back_edges.pop(), False)
            if is_ready:
                self.nodes.append(node)
            elif node not in seen:
                seen.add(node)
                stack.append((node, True))
                node.inputs[:] = [value.current() for value in node.inputs]
                for body in node.bodies:
                    body.sort()
                for value in reversed(node.values_read()):
                    if value.graph not in (self, None):
                        outer[value] = None
                    elif is_back_edge(value):
                        assert value.node
                        back_edges.append(value.node)
                    elif value.node:
                        stack.append((value.node, False))
                stack += [(control, False) for control in reversed(node.controls)]
        self.nodes.remove(self.results)
        self.nodes.append(self.results)
        self.outer = list(outer)

    def __str__(self) -> str:
        return "\n".join(_lines(self, {}))


def is_back_edge(value: Value) -> bool:
    """Whether it closes the cycle of a TensorFlow 1 loop."""
    return value.node is not None and value.node.type.endswith("NextIteration")


def _lines(graph: Graph, numbers: dict[Value, int]) -> Iterator[str]:
    """The graph as text. `numbers` gives each value the same name in all bodies."""

    def name(value: Value) -> str:
        if value.constant and value.constant.size <= 8:
            return str(value.constant.array().tolist())
        if value.constant:
            return f"constant{list(value.constant.shape)}"
        return f"%{numbers.setdefault(value, len(numbers))}"

    def declared(values: list[Value]) -> str:
        shapes = ["[...]" if v.shape is None else list(v.shape) for v in values]
        pairs = zip(values, shapes, strict=True)
        return ", ".join(f"{name(v)}: {v.dtype.name}{shape}" for v, shape in pairs)

    yield f"({declared(graph.arguments)})"
    for node in graph.nodes:
        inputs = [*map(name, node.inputs), *(f"after {each.name}" for each in node.controls)]
        yield f"  {declared(node.outputs)} = {node.type}({', '.join(inputs)})  # {node.name}"
        for body in node.bodies:
            yield from (f"    {line}" for line in _lines(body, numbers))
