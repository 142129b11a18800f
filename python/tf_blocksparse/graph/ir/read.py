"""Makes a `Graph` from one of TensorFlow's.

Calls of functions are inlined, so that patterns match across them. Loops and conditionals become
nodes with bodies. Every control edge is kept.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Collection, Iterator, Sequence
from typing import Any

import tensorflow as tf

from tf_blocksparse import _internals
from tf_blocksparse.graph.ir import build, old_control_flow, sizes, variables
from tf_blocksparse.graph.ir.graph import Graph, Node, Value

CALLS = ("PartitionedCall", "StatefulPartitionedCall")
_PYTHON_CALLS = ("EagerPyFunc", "PyFunc", "PyFuncStateless")
# These describe the node's old surroundings, or are made again when it is written.
_STALE = ("_class", "_output_shapes", "_gradient_op_type", "_read_only_resource_inputs")


def read_function(function: Any, captures: int, on_gpu: bool) -> tuple[Graph, list[Value]]:
    """The graph of a function, and the values that stand for its last `captures` inputs."""
    graph = Graph()
    inputs = [Value(x.dtype, _shape(x), graph) for x in function.inputs]
    count = len(inputs) - captures
    graph.arguments = inputs[:count]
    graph.set_results(*_Reader(graph, on_gpu).read_function(function, inputs))
    _finish(graph)
    return graph, inputs[count:]


def read_top_level(
    fetches: Sequence[tf.Tensor],
    targets: Sequence[tf.Operation],
    feeds: Collection[tf.Operation],
    on_gpu: bool,
    pins_targets: bool = True,
) -> Graph:
    """The part of a TensorFlow 1 graph that a `Session` may be asked to run.

    The feeds are pinned, and by default the targets too. A pinned op keeps its name and is not
    rewritten, so that it can still be fed or run.
    """
    graph = Graph()
    pinned = {*feeds, *(targets if pins_targets else ())}
    reader = _Reader(graph, on_gpu, pinned=pinned, keeps_names=True)
    reader.read([*feeds, *targets, *(x.op for x in fetches)])
    effects = [node for op in (*feeds, *targets) for node in reader.ends[op]]
    graph.set_results([reader.values[x.ref()] for x in fetches], effects)
    _finish(graph)
    return graph


def _finish(graph: Graph) -> None:
    graph.refresh()
    old_control_flow.mark(graph)


def _shape(tensor: tf.Tensor) -> list[int | None] | None:
    return None if tensor.shape.rank is None else tensor.shape.as_list()


def _in_order(roots: Sequence[tf.Operation]) -> Iterator[tf.Operation]:
    """Yields each op that the roots need, after its inputs.

    The one exception is the back edge of a TensorFlow 1 loop, which comes after its reader.
    """
    seen: set[tf.Operation] = set()
    back_edges: list[tf.Operation] = []
    stack = [(op, False) for op in reversed(roots)]
    while stack or back_edges:
        op, is_ready = stack.pop() if stack else (back_edges.pop(), False)
        if is_ready:
            yield op
        elif op not in seen:
            seen.add(op)
            stack.append((op, True))
            for before in reversed([*op.control_inputs, *(x.op for x in op.inputs)]):
                if before.type.endswith("NextIteration"):
                    back_edges.append(before)
                else:
                    stack.append((before, False))


@dataclasses.dataclass
class _Reader:
    """Reads the ops of one of TensorFlow's graphs into `graph`."""

    graph: Graph
    on_gpu: bool
    after: list[Node] = dataclasses.field(default_factory=list)  # the call's control inputs
    pinned: Collection[tf.Operation] = ()
    keeps_names: bool = False
    values: dict[Any, Value] = dataclasses.field(default_factory=dict)  # by `Tensor.ref()`
    # For each op that has been read, the nodes that a control edge from it must wait for.
    ends: dict[tf.Operation, list[Node]] = dataclasses.field(default_factory=dict)

    def read_function(
        self, function: Any, inputs: Sequence[Value], count: int | None = None
    ) -> tuple[list[Value], Any]:
        """Returns its results, and the nodes that must run whether or not those are read.

        A call gives the `count` of its own outputs. Once a function's gradient has been taken, its
        graph has more: the intermediate values that the gradient reads.
        """
        outputs = function.outputs[:count]
        for tensor, value in zip(function.inputs, inputs, strict=True):
            self.values[tensor.ref()], self.ends[tensor.op] = value, []
            self._learn_shape(value, tensor)
        effects = [function.as_graph_element(each) for each in function.control_outputs]
        self.read([*effects, *(y.op for y in outputs)])
        results = [self.values[y.ref()] for y in outputs]
        return results, [node for op in effects for node in self.ends[op]]

    def read(self, roots: Sequence[tf.Operation]) -> None:
        """Reads these ops, and all that they need."""
        merges = []
        for op in _in_order(roots):
            if op in self.ends:
                continue
            known = [self.values.get(x.ref()) for x in op.inputs]
            # The first input of a loop's `Merge` stands in for its back edge.
            inputs = [value or next(filter(None, known)) for value in known]
            controls = [node for each in op.control_inputs for node in self.ends.get(each, ())]
            outputs, self.ends[op] = self._read_op(op, inputs, controls)
            self.values.update(zip((y.ref() for y in op.outputs), outputs, strict=True))
            if None in known:
                merges.append(op)
        for op in merges:  # Their back edges have been read by now.
            self.ends[op][0].inputs[:] = [self.values[x.ref()] for x in op.inputs]

    def _learn_shape(self, value: Value, tensor: tf.Tensor) -> None:
        """Adds the sizes that TensorFlow states for the tensor to the value's shape.

        An outer value is left alone, since what a branch says of it may hold only in that branch.
        """
        stated, known = _shape(tensor), sizes.static(value.shape)
        if value.graph is not self.graph or stated is None or stated == known:
            return
        if known is None:
            value.set_shape(stated)
        elif len(known) == len(stated):
            value.set_shape(b if a is None else a for a, b in zip(known, stated, strict=True))

    def _read_op(
        self, op: tf.Operation, inputs: list[Value], controls: list[Node]
    ) -> tuple[list[Value], list[Node]]:
        """Returns the op's outputs, and the nodes that a control edge from it waits for."""
        attributes = dict(op.node_def.attr)
        kind = op.type.removeprefix("Stateless")
        if op in self.pinned:
            node = self._plain(op, inputs, attributes)
            node.obstacle = "a signature feeds it"
        elif op.type in CALLS:
            (function,) = _internals.functions_of(op)["f"]
            call = self._call_that_stays(function, op, inputs, attributes)
            if call is None:
                return self._inline(function, op, inputs, controls)
            node = call
        elif kind == "While":
            return self._loop(op, inputs, controls)
        elif kind in ("If", "Case"):
            functions = _internals.functions_of(op)
            branches = functions.get("branches") or [
                *functions["then_branch"],
                *functions["else_branch"],
            ]
            bodies = [self._callee(branch, op, inputs[1:]) for branch in branches]
            node = self._with_bodies(kind, op, inputs[:1], bodies)
        elif "_gradient_op_type" in attributes and op.type == "IdentityN" and not _is_silu(op):
            node = self._custom_gradient(op, inputs)
        else:
            node = self._plain(op, inputs, attributes)
        node.controls = controls + self.after if node.is_stateful or node.bodies else controls
        return [node.add_output(y.dtype, _shape(y)) for y in op.outputs], [node]

    def _call_that_stays(
        self, function: Any, op: tf.Operation, inputs: list[Value], attributes: dict[str, Any]
    ) -> Node | None:
        """The node for a call that must not be inlined, and None for any other."""
        hints = _internals.attributes_of_callee(op) | attributes
        if "_XlaMustCompile" in hints and hints["_XlaMustCompile"].b:
            return self._with_bodies("Compiled", op, [], [self._callee(function, op, inputs)])
        if "api_implements" not in hints:
            return None
        # Keras 2 marks its RNNs so. On a GPU, Grappler replaces the call with cuDNN's form.
        if self.on_gpu:
            return self._plain(op, inputs, attributes)
        # On the CPU the call stays too. If it were inlined, the two directions of an RNN would
        # share one thread.
        return self._with_bodies("Call", op, [], [self._callee(function, op, inputs)])

    def _plain(self, op: tf.Operation, inputs: list[Value], attributes: dict[str, Any]) -> Node:
        """A node that is a copy of the op."""
        node = Node(op.type, inputs, self.graph, op.name, device=op.device)
        node.attributes = {name: each for name, each in attributes.items() if name not in _STALE}
        definition = _internals.op_definition(op.type)
        calls_function = definition is None or any("func" in a.type for a in definition.attr)
        if calls_function or op.type in _PYTHON_CALLS:
            node.source = op
        node.is_stateful = calls_function or definition.is_stateful
        node.keeps_name = self.keeps_names
        # In graphs from before version 22, a placeholder with a scalar's shape took any shape. So
        # the attribute is set from the shape that TensorFlow gave the tensor.
        if op.type == "Placeholder":
            node.attributes["shape"] = tf.compat.v1.AttrValue(shape=op.outputs[0].shape.as_proto())
        if any(map(variables.is_reference, op.outputs)):
            node.is_stateful = True
        if "_gradient_op_type" in attributes and op.type != "IdentityN":
            node.attributes["_gradient_op_type"] = attributes["_gradient_op_type"]
            node.obstacle = "its gradient is overridden"
        return node

    def _inline(
        self, function: Any, op: tf.Operation, inputs: list[Value], controls: list[Node]
    ) -> tuple[list[Value], list[Node]]:
        """Reads a call's function into this graph.

        The function's effects and results wait for the call's control inputs.
        """
        reader = _Reader(self.graph, self.on_gpu, controls + self.after)
        results, effects = reader.read_function(function, inputs, len(op.outputs))
        if controls:
            results = [build.stock(self.graph, "Identity", [y], y.shape) for y in results]
            for y in results:
                assert y.node
                y.node.controls = list(controls)
        for y, tensor in zip(results, op.outputs, strict=True):
            self._learn_shape(y, tensor)
        return results, effects + controls

    def _body(
        self, function: Any, inputs: Sequence[Value], body: Graph, count: int | None = None
    ) -> Graph:
        body.set_results(*_Reader(body, self.on_gpu).read_function(function, inputs, count))
        return body

    def _callee(self, function: Any, op: tf.Operation, inputs: Sequence[Value]) -> Graph:
        return self._body(function, inputs, Graph(self.graph), len(op.outputs))

    def _with_bodies(
        self, kind: str, op: tf.Operation, inputs: list[Value], bodies: list[Graph]
    ) -> Node:
        if not op.outputs:  # A control edge needs a result to wait for.
            for body in bodies:
                body.set_results([build.constant(0)], body.results.controls)
        return Node(kind, inputs, self.graph, op.name, bodies=bodies, device=op.device)

    def _loop(
        self, op: tf.Operation, inputs: list[Value], controls: list[Node]
    ) -> tuple[list[Value], list[Node]]:
        """Reads a `While`.

        TensorFlow passes all that a loop reads, such as a weight, through the loop's state. Here
        the state has only what a step changes, and the bodies read the rest from outside.
        """
        (test,), (step,) = (_internals.functions_of(op)[name] for name in ("cond", "body"))
        carried = [i for i, y in enumerate(step.outputs) if not _is_passed_on(y, step.inputs[i])]
        bodies = []
        for function in test, step:
            body, body_inputs = Graph(self.graph), list(inputs)
            for i in carried:
                body_inputs[i] = body.add_argument(op.outputs[i].dtype, _shape(op.outputs[i]))
            bodies.append(self._body(function, body_inputs, body))
        results = bodies[1].results
        bodies[1].set_results([results.inputs[i] for i in carried], results.controls)
        node = self._with_bodies("While", op, [inputs[i] for i in carried], bodies)
        node.attributes = {"parallel_iterations": op.node_def.attr["parallel_iterations"]}
        node.controls = controls + self.after
        outputs = list(inputs)
        for i in carried:
            outputs[i] = node.add_output(op.outputs[i].dtype, _shape(op.outputs[i]))
        return outputs, [node]

    def _custom_gradient(self, op: tf.Operation, inputs: list[Value]) -> Node:
        """A node whose body computes the gradients. Its attribute `given` lists their inputs."""
        try:
            traced = _internals.traced_gradient(op)
            self.read([x.op for x in traced.captured_inputs if getattr(x, "graph", 0) is op.graph])
            # It may read a variable, as that of `tf.recompute_grad` does.
            inner = {id(outer): x for outer, x in getattr(op.graph, "captures", ())}
            captures = [self.values[inner.get(id(x), x).ref()] for x in traced.captured_inputs]
        except Exception:
            # The gradient is the user's code, which may fail, or it was not saved. Inference never
            # runs it, so the model is still read.
            return self._with_bodies("NoGradient", op, inputs, [])
        body = Graph(self.graph)
        body.is_gradient = True
        seeds = [body.add_argument(y.dtype, _shape(y)) for y in op.outputs]
        self._body(traced.graph, seeds + captures, body)
        node = self._with_bodies("CustomGradient", op, inputs, [body])
        given = [i for i, x in enumerate(traced.structured_outputs) if x is not None]
        node.attributes["given"] = tf.compat.v1.AttrValue(list={"i": given})
        return node


def _is_passed_on(result: tf.Tensor, argument: tf.Tensor) -> bool:
    """Whether a loop's step returns this argument unchanged."""
    while result.op.type == "Identity":
        result = result.op.inputs[0]
    return result is argument


def _is_silu(op: tf.Operation) -> bool:
    """Whether it is `tf.nn.silu`, whose custom gradient only saves memory and can be dropped."""
    if len(op.inputs) != 3 or op.inputs[0].op.type != "Mul":
        return False
    x, gate = op.inputs[0].op.inputs
    return gate.op.type == "Sigmoid" and x is op.inputs[1]
