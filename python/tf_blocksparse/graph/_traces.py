"""Traces a model for each kind of call, and rewrites each trace once."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import threading
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import tensorflow as tf

from tf_blocksparse import _internals
from tf_blocksparse.graph import _pipeline
from tf_blocksparse.graph._calls import Call, infer
from tf_blocksparse.graph._context import Context, Int8Choices, Store
from tf_blocksparse.graph._eager import EagerCall
from tf_blocksparse.graph._snapshots import Captured, Snapshots
from tf_blocksparse.graph.ir.graph import Graph, Value
from tf_blocksparse.graph.ir.write import ReadConstant, write_function
from tf_blocksparse.ops._portable import is_portable, portable
from tf_blocksparse.ops._signature import NATIVE


@dataclasses.dataclass(eq=False)
class Trace:
    """The rewritten graph for one kind of call."""

    call: Call
    original: Any  # the model as a concrete function of the call's tensors
    graph: Graph
    outer: dict[Value, tf.Tensor]  # the variables and tables that stay live
    frozen: set[Hashable]  # the keys of the variables and tensors that became constants
    context: Context

    def write(
        self,
        inputs: Sequence[Any],
        handles: dict[int, Any] | None = None,
        read: ReadConstant | None = None,
    ) -> Any:
        """Writes the graph into the function that is being traced, and returns its results.

        `handles` replaces captured tensors, by their ids, and `read` replaces `Store.read`.
        """
        outer = {value: (handles or {}).get(id(x), x) for value, x in self.outer.items()}
        for variable in self.live_variables():
            tf.convert_to_tensor(variable)  # so that the function lists it, and tapes watch it
        if any(node.source is not None for node in self.graph.walk()):
            # A Python function that an op calls lives only as long as the graph that made the op.
            tf.compat.v1.get_default_graph().original = self.original
        tensors = tf.nest.flatten(list(inputs), expand_composites=True)
        results = iter(write_function(self.graph, read or self.context.store.read, outer, *tensors))
        # A concrete function refers to its variables weakly, and may outlive the result.
        tf.compat.v1.get_default_graph().packed = self.context.store.variables
        structure = self.original.structured_outputs
        leaves = tf.nest.flatten(structure, expand_composites=True)
        new = [None if leaf is None else next(results) for leaf in leaves]
        return tf.nest.pack_sequence_as(structure, new, expand_composites=True)

    def live_variables(self) -> list[tf.Variable]:
        live = {id(handle) for handle in self.outer.values()}
        return [each for each in self.original.variables if id(each.handle) in live]

    @functools.cached_property
    def function(self) -> Any:
        """The rewritten `original`, to be called by other functions."""
        return self._traced(self.context.store.read)

    @functools.cached_property
    def eager_function(self) -> Any:
        """The same, for eager calls only."""
        return self._traced(self.context.store.capture)

    @functools.cached_property
    def call_eagerly(self) -> EagerCall:
        """Calls `eager_function` quickly, on a flat list of arrays."""
        return EagerCall(self.eager_function)

    def _traced(self, read: ReadConstant) -> Any:
        function = tf.function(lambda *inputs: self.write(inputs, read=read), autograph=False)
        return function.get_concrete_function(*self.original.structured_input_signature[0])


class Traces:
    """All the traces of one model, which share their snapshots and their packed weights."""

    def __init__(
        self,
        model: Any,
        target: str,
        int8: Int8Choices | None,
        tell: Callable[[Context], None],
        stages: Sequence[dict[str, _pipeline.Pass]] = (),
    ) -> None:
        """`tell` gets each new trace's context. Any `stages` replace the usual passes."""
        self._stages = stages
        self._model, self._target, self._tell = model, target, tell
        self._lock = threading.RLock()
        # The traces before any rewrite. An entry is None if tracing for the declared shapes failed.
        self._originals: dict[Hashable, Any] = {}
        self._snapshots = Snapshots()
        self._written: set[Hashable] = set()
        # The traces that are part of a function which the user holds.
        self.handed_out: list[Trace] = []
        self.start_again(int8)

    def start_again(self, int8: Int8Choices | None) -> None:
        """Forgets the rewrites, and their packed weights."""
        self.int8, self.store = int8, Store()
        self._traces: dict[Hashable, Trace] = {}
        # `Optimized` remembers calls here. This is emptied whenever a trace may have changed.
        self.shortcuts: dict[Hashable, tuple[Call, Trace]] = {}

    def get(self, call: Call, is_handed_out: bool = False) -> Trace:
        """The trace for this call. With `is_handed_out`, the user will keep a function of it."""
        key = is_portable(), call.key(lambda x: x.general)
        if not (trace := self._traces.get(key)):
            with self._lock:
                trace = self._get(key, call)
        if is_handed_out and trace not in self.handed_out:
            self.handed_out.append(trace)
        return trace

    def _get(self, key: Hashable, call: Call) -> Trace:
        """Traces for the declared shapes, or for the call's own if that fails."""
        if key not in self._originals:
            try:
                self._originals[key] = self._trace(call, [x.general for x in call.inputs])
            except Exception:  # The model's code may need sizes that its declaration leaves open.
                if all(x.general == x.given for x in call.inputs):
                    raise
                self._originals[key] = None
        if self._originals[key] is None:
            key = key, call.key(lambda x: x.given)
        if key not in self._originals:
            self._originals[key] = self._trace(call, [x.given for x in call.inputs])
        if key not in self._traces:
            trace = self._rewrite(call.without_values(), self._originals[key])
            self._traces[key] = trace
        return self._traces[key]

    def _trace(self, call: Call, specs: list[tf.TypeSpec]) -> Any:
        model, call = self._model, call.without_values()

        def flat(*inputs: Any) -> Any:
            return infer(model, *call.with_inputs(inputs))

        scope = portable() if self._target == "stock" else contextlib.nullcontext()
        with _internals.unwatched(), scope:
            return tf.function(flat).get_concrete_function(*specs)

    def _rewrite(self, call: Call, original: Any) -> Trace:
        with _internals.unwatched():
            captured = Captured.of(original, self._target == "gpu")
        self._note_writes(captured.written)
        if self._snapshots.would_mix(captured, self._written):
            self._snapshots = Snapshots()
            self.start_again(self.int8)
        self._snapshots.take_weights_of(getattr(self._model, "__self__", self._model))
        frozen = self._snapshots.freeze(captured, self._written)
        context = Context(self.store, self._target, self.int8)
        _pipeline.run(captured.graph, context, *self._stages)
        native = next((n.type for n in captured.graph.walk() if n.type.startswith(NATIVE)), None)
        if native and self._target == "stock":
            raise ValueError(
                f'optimize: target="stock" cannot replace {native} in a function that is traced '
                "already. Give the Keras model or the Python function."
            )
        self._tell(context)
        return Trace(call, original, captured.graph, captured.outer, frozen, context)

    def _note_writes(self, keys: set[Hashable]) -> None:
        """Forgets each trace that took one of these variables for a constant."""
        if any(keys & trace.frozen for trace in self.handed_out):
            raise ValueError(
                "optimize: this call writes a variable that a concrete function, or a tf.function "
                "of yours, already holds as a constant. Make the call that writes it first."
            )
        self._written |= keys
        self.shortcuts = {}
        self._traces = {k: trace for k, trace in self._traces.items() if not trace.frozen & keys}
