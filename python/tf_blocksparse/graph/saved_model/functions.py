"""Rewrites a TensorFlow 2 meta graph, whose signatures call functions.

Each function keeps its name and its own arguments. Only its body and the resources that are bound
to it change, so a `Session` and Python's loader both still find it.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from typing import Any

import tensorflow as tf

from tf_blocksparse import _internals
from tf_blocksparse.graph import _pipeline
from tf_blocksparse.graph._context import Context
from tf_blocksparse.graph.ir import variables
from tf_blocksparse.graph.ir.constants import Constant
from tf_blocksparse.graph.ir.graph import Graph, Value
from tf_blocksparse.graph.ir.read import CALLS, read_function
from tf_blocksparse.graph.ir.write import write_function
from tf_blocksparse.graph.saved_model import checkpoint as checkpoints
from tf_blocksparse.graph.saved_model import protos
from tf_blocksparse.graph.saved_model.checkpoint import Checkpoint
from tf_blocksparse.graph.saved_model.object_graph import Objects
from tf_blocksparse.graph.saved_model.protos import Unsupported

# Only Keras 2's own loader calls these, and it needs the layers too.
_KERAS_BOOKKEEPING = ("call_and_return_all_conditional_losses", "_default_save_signature")
_MOST_NAMES = 16  # in the report


@dataclasses.dataclass
class _Function:
    title: str
    inputs: list[tf.Tensor]  # its placeholders
    graph: Graph
    bound: list[tuple[Value, int]]  # each captured input, with the index of its object
    context: Context


class Functions:
    """Reads a meta graph's functions and runs the passes on them. Only `apply` changes it.

    A trace is one concrete function, and is known by its name. An object is known by its index.
    """

    def __init__(
        self, meta_graph: Any, checkpoint: Checkpoint, context: Callable[[], Context]
    ) -> None:
        self._meta_graph, self._checkpoint, self._new_context = meta_graph, checkpoint, context
        self._source = protos.imported(meta_graph)
        self._restores = checkpoints.restores_of(meta_graph, self._source)
        self._objects = objects = Objects(meta_graph.object_graph_def, checkpoint)
        self._functions: dict[str, _Function] = {}
        self._training: dict[str, set[str]] = {}  # the traces to drop, by the root's function
        self._added: dict[str, int] = {}  # the objects of the new variables, by name
        self.remarks: list[str] = []
        root = objects.children(0)
        signatures = objects.children(root["signatures"]) if "signatures" in root else {}
        for name, index in signatures.items():
            (trace,) = objects.traces(index)
            self._functions[trace] = self._read(repr(name), trace)
        self._check_calls()
        for name, index in root.items():
            if name not in _KERAS_BOOKKEEPING:
                self._read_method(name, index)
        reported = list(self._functions.values())
        self._frozen = self._freeze(live=self._read_resources())
        for function in self._functions.values():
            _pipeline.run(function.graph, function.context)
        self.contexts = [(each.title, each.context) for each in reported]

    def _read(self, title: str, trace: str) -> _Function:
        traced, context = _internals.function_graph(self._source, trace), self._new_context()
        indices = self._objects.bound_inputs(trace)
        with self._source.as_default():
            graph, captures = read_function(traced, len(indices), context.target == "gpu")
        return _Function(
            title, traced.inputs, graph, [*zip(captures, indices, strict=True)], context
        )

    def _check_calls(self) -> None:
        """A `Session` must run the same functions as Python's loader, or it would miss the edit."""
        signatures = protos.signatures_of(self._meta_graph).values()
        outputs = protos.names_of(y for each in signatures for y in each.outputs.values())
        for node in protos.nodes_needed(self._meta_graph.graph_def, outputs):
            if node.op in CALLS and node.attr["f"].func.name not in self._functions:
                raise Unsupported("its signatures call other functions than its objects do")

    def _read_method(self, name: str, index: int) -> None:
        """Reads each trace of one of the root's functions, except those that train."""
        objects = self._objects
        for trace in objects.traces(index):
            if trace in self._functions:
                continue
            is_training = objects.is_training(index, trace)
            function = None if is_training else self._read(f"the function {name!r}", trace)
            if function and not any(self._is_trained(*each) for each in function.bound):
                self._functions[trace] = function
            else:
                self._training.setdefault(name, set()).add(trace)

    def _read_resources(self) -> set[int]:
        """Reads the resources' initialisers, and returns the objects that are part of a resource.

        Those stay variables, since an initialiser may write one, or only be bound to it.
        """
        objects = self._objects
        resources = [i for i in range(len(objects.nodes)) if objects.kind(i) == "resource"]
        parts = objects.reached_from(resources, through_traces=False)
        for trace in (trace for index in sorted(parts) for trace in objects.traces(index)):
            has_variables = any(objects.kind(i) == "variable" for i in objects.bound_inputs(trace))
            if has_variables and trace not in self._functions:
                self._functions[trace] = self._read("an initialiser", trace)
        return parts

    def _is_trained(self, handle: Value, index: int) -> bool:
        """Whether it is a trainable matrix that an optimiser's kind of op updates."""
        variable = self._objects.nodes[index].variable
        updates = ("AssignAdd", "AssignSub", "ResourceApply", "ResourceScatter", "ResourceSparse")
        is_updated = any(node.type.startswith(updates) for node in variables.uses_of(handle))
        return bool(variable.trainable and len(variable.shape.dim) > 1 and is_updated)

    def _freeze(self, live: set[int]) -> set[int]:
        """Makes a constant of each captured constant, and of each variable that no function writes.

        The objects in `live` are spared. Returns the objects that were frozen.
        """
        bound = [pair for function in self._functions.values() for pair in function.bound]
        live |= {i for x, i in bound if x.dtype == tf.resource and not variables.is_only_read(x)}
        constants = {i: self._constant(i) for i in {index for _, index in bound} - live}
        for function in self._functions.values():
            for value, index in function.bound:
                if not (constant := constants.get(index)):
                    continue
                if value.dtype == tf.resource:
                    variables.freeze(value, constant)
                else:
                    value.replace(Value.of(constant))
        return {index for index, constant in constants.items() if constant}

    def _constant(self, index: int) -> Constant | None:
        if self._objects.kind(index) == "variable":
            return self._objects.weight(index)
        if self._objects.kind(index) != "constant":
            return None
        op = self._source.get_operation_by_name(self._objects.nodes[index].constant.operation)
        dtype = op.outputs[0].dtype
        is_number = op.type == "Const" and (dtype.is_numeric or dtype.is_bool)
        if not is_number:
            return None
        return Constant.of(tf.make_ndarray(op.get_attr("value")), dtype, op.name)

    def apply(self) -> None:
        """Puts the new functions into the meta graph, and removes all that nothing needs now."""
        meta_graph, objects = self._meta_graph, self._objects
        graph_def = meta_graph.graph_def
        for trace, function in self._functions.items():
            self._replace(trace, function)
        objects.add_record(graph_def)
        objects.keep_children(self._children_to_keep())
        signatures = protos.signatures_of(meta_graph).values()
        roots = protos.names_of(y for each in signatures for y in each.outputs.values())
        roots += protos.fed_nodes(meta_graph) + protos.init_nodes(meta_graph)
        roots += [node.constant.operation for node in objects.nodes if node.HasField("constant")]
        protos.keep_only(graph_def.node, protos.nodes_needed(graph_def, roots))
        library, traces = graph_def.library, objects.saved.concrete_functions
        protos.keep_only(library.function, protos.functions_needed(library, graph_def.node, traces))
        library.ClearField("registered_gradients")
        checkpoints.replace_saver(meta_graph, self._restores, self._checkpoint)

    def _children_to_keep(self) -> list[str]:
        """The names of the root's children that stay. A remark lists the others.

        An object that holds a frozen weight must go, or it would keep the float copy in the file.
        """
        objects, kept, dropped = self._objects, [], []
        for name, index in objects.children(0).items():
            is_training = name in self._training
            if is_training and objects.kind(index) == "function":
                objects.drop_traces(index, self._training[name])
                is_training = not objects.traces(index)
            reached = objects.reached_from([index])
            holds_weights = any(objects.kind(i) == "variable" for i in reached & self._frozen)
            holds_root = 0 in reached
            is_unwanted = is_training or holds_weights or holds_root or name in _KERAS_BOOKKEEPING
            if is_unwanted and name != "signatures":
                dropped.append(name)
            else:
                kept.append(name)
        dropped = [f"{name} in training" for name in self._training if name in kept] + dropped
        if dropped:
            names = ", ".join(dropped[:_MOST_NAMES])
            if len(dropped) > _MOST_NAMES:
                names += ", ..."
            self.remarks.append(
                f"Removed with the float weights, so gone from tf.saved_model.load: {names}"
            )
        return kept

    def _replace(self, trace: str, function: _Function) -> None:
        """Gives a trace its new body.

        Its inputs become its own arguments, then the bound objects that stay live, and then the new
        variables.
        """
        count = len(function.graph.arguments)
        live = [place for place, (_, i) in enumerate(function.bound) if i not in self._frozen]
        places = [*range(count), *(count + place for place in live)]
        captures = [function.bound[place][0] for place in live]
        store = function.context.store

        def body(*inputs: tf.Tensor) -> list[tf.Tensor]:
            outer = dict(zip(captures, inputs[count:], strict=True))
            return write_function(function.graph, store.read, outer, *inputs[:count])

        given = [function.inputs[place] for place in places]
        specs = [tf.TensorSpec(x.shape, x.dtype, x.op.name) for x in given]
        concrete = tf.function(body, autograph=False).get_concrete_function(*specs)
        held = {id(variable.handle): key for key, variable in store.variables.items()}
        names = [self._add(store.constants[held[id(x)]]) for x in concrete.captured_inputs]
        _swap_definition(self._meta_graph.graph_def.library, trace, concrete, places)
        indices = self._objects.bound_inputs(trace)
        indices[:] = [*(indices[place] for place in live), *(self._added[name] for name in names)]
        for node in self._meta_graph.graph_def.node:
            if node.op in CALLS and node.attr["f"].func.name == trace:
                _rebind(node, places, names)

    def _add(self, constant: Constant) -> str:
        """Adds a variable that holds the constant, and returns its name."""
        name = self._checkpoint.add(constant)
        if name not in self._added:
            self._added[name] = self._objects.add_variable(name, constant)
            self._meta_graph.graph_def.node.append(checkpoints.variable_node(name, constant))
            self._restores[name] = checkpoints.restore_of_added(name, constant)
        return name


def _swap_definition(library: Any, name: str, concrete: Any, places: list[int]) -> None:
    """Makes `concrete` the library's function of this name, and adds the functions that it calls.

    `places` has the old index of each argument that stays.
    """
    graph = tf.Graph()
    concrete.add_to_graph(graph)
    functions = list(graph.as_graph_def(add_shapes=True).library.function)
    # A name that TensorFlow generated here may equal one that it generated for the source.
    prefix = protos.unused_prefix(
        f"{name}_part", (each.signature.name for each in library.function)
    )
    names = {each.signature.name: f"{prefix}_{n}" for n, each in enumerate(functions)}
    names[concrete.function_def.signature.name] = name
    (old,) = (each for each in library.function if each.signature.name == name)
    for function in functions:
        function.signature.name = names[function.signature.name]
        for node in function.node_def:
            node.op = names.get(node.op, node.op)
            for reference in protos.function_references(node):
                reference.name = names.get(reference.name, reference.name)
        if function.signature.name != name:
            library.function.append(function)
            continue
        _copy_attributes(old, function, places)
        old.CopyFrom(function)


def _copy_attributes(old: Any, new: Any, places: list[int]) -> None:
    """Carries over what the old definition says of itself, and of the arguments that stay."""
    for key in old.attr.keys() - {"_input_shapes"}:
        new.attr[key].CopyFrom(old.attr[key])
    for index, place in enumerate(places):
        handle_data = old.signature.input_arg[place].handle_data
        new.signature.input_arg[index].handle_data.extend(handle_data)
        if place in old.arg_attr:
            new.arg_attr[index].CopyFrom(old.arg_attr[place])


def _rebind(call: Any, places: list[int], variables: list[str]) -> None:
    """Gives a call the inputs of its new function: the old ones at `places`, then the variables."""
    dtypes = call.attr["Tin"].list.type
    controls = call.input[len(dtypes) :]
    call.input[:] = [*(call.input[place] for place in places), *variables, *controls]
    of_variables = [tf.resource.as_datatype_enum] * len(variables)
    dtypes[:] = [dtypes[place] for place in places] + of_variables
    call.op = "StatefulPartitionedCall"
    call.attr.pop("_read_only_resource_inputs", None)
