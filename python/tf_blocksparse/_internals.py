"""Every private name of Keras, keras-hub and TensorFlow that this package relies on.

Each says why no public name serves. tests/package/test_internals.py fails when one moves, and when
another module reaches for one.
"""

from __future__ import annotations

import contextlib
import inspect
import types
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import keras
import tensorflow as tf
import wrapt
from keras.src.backend.common import AutocastScope, global_state
from keras.src.models import Functional
from keras.src.ops.function import make_node_key
from keras.src.saving.serialization_lib import serialize_with_public_class
from keras.src.utils.tracking import Tracker, no_automatic_dependency_tracking
from tensorflow.python import pywrap_tfe
from tensorflow.python.eager import context, execute, forwardprop_util, record
from tensorflow.python.eager.polymorphic_function import function_context
from tensorflow.python.framework import function_def_to_graph, op_def_registry, ops
from tensorflow.python.ops import (
    gen_resource_variable_ops,
    gradients_util,
    resource_variable_ops,
)
from tensorflow.python.ops.parallel_for import pfor
from tensorflow.python.saved_model import save
from tensorflow.python.trackable import data_structures as wrappers

# ---- Keras: layers and their variables


def sublayers(layer: Any) -> list[Any]:
    """A layer's children. Only a model has `layers`."""
    return list(layer._flatten_layers(include_self=False, recursive=False))


def own_weights(layer: Any) -> list[Any]:
    """`weights` has the children's too."""
    return [*layer._trainable_variables, *layer._non_trainable_variables]


def add_weight(layer: Any, variable: Any) -> None:
    """`Layer.add_weight` takes no variable of another class, and none once the layer is built."""
    locked, layer._tracker.locked = layer._tracker.locked, False
    layer._track_variable(variable)
    layer._tracker.locked = locked


def drop_weights(layer: Any, variables: list[Any]) -> None:
    for variable in variables:
        layer._untrack_variable(variable)


def _kernel_attribute(layer: Any) -> str:
    return "_kernel" if hasattr(type(layer), "kernel") else "kernel"


def stored_kernel(layer: Any) -> Any:
    """Without LoRA's adapters, which `kernel` adds in the layers that have them."""
    return getattr(layer, _kernel_attribute(layer))


def replace_kernel(layer: Any, old: Any, new: Any, kernel: Any) -> None:
    """Puts one variable in the place of another, which a built layer does not allow."""
    for store in ("trainable_variables", "non_trainable_variables"):
        ids, variables = layer._tracker.stored_ids[store], layer._tracker.config[store][1]
        if id(old) in ids:
            variables[:] = [new if variable is old else variable for variable in variables]
            ids ^= {id(old), id(new)}
    stale = [name for name, child in checkpoint_children(layer).items() if child is old]
    set_checkpoint_children(layer, dict.fromkeys(stale))
    setattr(layer, _kernel_attribute(layer), kernel)


WRAPPED_METHODS = ("build", "quantize")  # Keras wraps these for each instance; from 3.16, the first


def set_class(layer: Any, kind: type) -> None:
    """The wrappers hold the old class's methods."""
    object.__setattr__(layer, "__class__", kind)
    for name in vars(layer).keys() & WRAPPED_METHODS:
        wrapper = vars(layer)[name]
        cells = dict(zip(wrapper.__code__.co_freevars, wrapper.__closure__ or (), strict=True))
        if cell := cells.get(f"original_{name}_method"):
            cell.cell_contents = wrapper.__wrapped__ = types.MethodType(getattr(kind, name), layer)


def is_inside_call() -> bool:
    """Whether this thread is running some layer. Keras tells that to nothing but its own."""
    return global_state.get_global_attribute("current_call_ctx") is not None


def is_saving_legacy_file() -> bool:
    """The writer of `.h5` models reads variables without asking their layers."""
    return bool(global_state.get_global_attribute("use_legacy_config"))


def without_autocast() -> Any:
    """A scope in which variables keep their dtype. Keras decides that when it makes each."""
    return AutocastScope(None)


def is_plain_graph(kind: type) -> bool:
    """Whether its config holds its children's. The class of functional models has no name."""
    return kind in (Functional, keras.Sequential)


def producers(tensor: Any) -> tuple[Any, list[Any]]:
    """The operation that made a symbolic tensor, and from what. `input` knows one call only."""
    operation, node, _ = tensor._keras_history
    return operation, operation._inbound_nodes[node].input_tensors


def saved_names(kind: type) -> dict[str, Any]:
    """What a config calls a class. The public function needs an instance, and its config."""
    names = serialize_with_public_class(kind)
    return {key: names[key] for key in ("module", "class_name", "registered_name")}


AFTER_BUILD = "_post_build"  # the one method that runs after every way of building a layer


def mark_quantized(layer: Any, mode: str) -> None:
    """Else Keras would quantise it again when its policy is set."""
    layer._is_quantized = True
    if layer.quantization_mode is None:
        is_mixed = layer.compute_dtype != layer.variable_dtype
        layer.dtype_policy = f"{mode}_from_{'mixed_' * is_mixed}{layer.compute_dtype}"


class AttentionHooks:
    """Keras's attention layers have no public step between their projections.

    A subclass defines `attend(query, key, value, masks, training, scores)`.
    """

    attend: Callable[..., tuple[Any, Any]]

    def _compute_attention_mask(self, query: Any, value: Any, **masks: Any) -> dict[str, Any]:
        return masks  # merged, they would take memory for each pair

    def _compute_attention(
        self: Any,
        query: Any,
        key: Any,
        value: Any,
        attention_mask: Any = None,
        training: Any = None,
        return_attention_scores: bool = False,
    ) -> Any:
        masks = attention_mask
        if not isinstance(masks, dict):  # from a subclass that skips the step above
            masks = {"attention_mask": masks}
        scores = return_attention_scores or getattr(self, "_return_attention_scores", False)
        return self.attend(query, key, value, masks, training, scores)

    def keras_mask(self, query: Any, value: Any, masks: dict[str, Any]) -> Any:
        return super()._compute_attention_mask(query, value, **masks)  # type: ignore[misc]

    def keras_attend(
        self, query: Any, key: Any, value: Any, masks: dict[str, Any], training: Any, scores: bool
    ) -> tuple[Any, Any]:
        mask = self.keras_mask(query, value, masks)
        # The grouped layer has noted `scores` in an attribute.
        asked = [scores] if isinstance(self, keras.layers.MultiHeadAttention) else []
        return super()._compute_attention(query, key, value, mask, training, *asked)  # type: ignore[misc, no-any-return]

    def keras_settings(self: Any) -> tuple[float, int | None, Any]:
        """The scale of the scores, the sliding window and the `Dropout` layer."""
        if isinstance(self, keras.layers.MultiHeadAttention):
            return self._inverse_sqrt_key_dim, self._sliding_window, self._dropout_layer
        return self._inverse_sqrt_head_dim, self.sliding_window, self._dropout_layer


class GroupedHeads:
    """`MultiHeadAttention.build` has no step between making a projection and building it."""

    num_key_value_heads: int

    def __setattr__(self, name: str, value: Any) -> None:
        if name in ("_key_dense", "_value_dense") and value is not None:
            *leading, _, size = value.partial_output_shape
            value.partial_output_shape = (*leading, self.num_key_value_heads, size)
        super().__setattr__(name, value)


# ---- Keras: training


def moving_averages(optimizer: Any, variable: Any) -> list[Any]:
    """Its average, if there is one. `variables` does not say which stands for which."""
    averages = getattr(optimizer, "_model_variables_moving_average", ())
    pairs = zip(optimizer._trainable_variables, averages, strict=False)
    return [average for source, average in pairs if source is variable and average is not None]


def caller(kind: type) -> Any:
    """The nearest such object whose method is running, or None.

    A callback is not told of its `CallbackList`, nor a constraint of its optimiser.
    """
    frame = inspect.currentframe()
    while frame is not None:
        if isinstance(found := frame.f_locals.get("self"), kind):
            return found
        frame = frame.f_back
    return None


# ---- Keras and TensorFlow: copying a model, which they can do through configs only

ALWAYS_COPIED = (keras.Operation, Tracker, keras.dtype_policies.DTypePolicyMap)
CHILD_LISTS = ("_layers", "_operations", "_operations_by_depth")

# What `compile`, `fit` and `generate` leave on a model, and the values before.
_UNCOMPILED = {
    "compiled": False,
    "steps_per_execution": 1,
    **dict.fromkeys(("loss", "_loss_tracker", "_compile_loss", "_compile_metrics")),
    **dict.fromkeys(("train_function", "test_function", "predict_function", "generate_function")),
    "_initial_epoch": None,
}
_COMPILED_ONLY = (
    "optimizer",
    "history",
    "_compile_config",
    "_compiled_trainable_state",
    "_eval_epoch_iterator",
)

_tracked = tf.Module()
_tracked._maybe_initialize_trackable()
_CHECKPOINT_STATE = {name for name in vars(_tracked) if name.startswith("_self_")}
_CHECKPOINT_STATE.discard("_self_setattr_tracking")


def attributes(value: Any) -> dict[str, Any]:
    """`vars(value)`, less what training, calls and checkpoints put there."""
    state = {name: item for name, item in vars(value).items() if name not in _CHECKPOINT_STATE}
    if isinstance(value, keras.Operation):  # these would lead on to other models
        state["_outbound_nodes"] = []
    if isinstance(value, keras.Layer):
        state |= {"_losses": [], "_losses_override": [], "_loss_ids": set()}
    if isinstance(value, keras.Model):
        state = {name: item for name, item in state.items() if name not in _COMPILED_ONLY}
        state |= {name: item for name, item in _UNCOMPILED.items() if name in state}
    return state


def without_calls() -> dict[str, Any]:
    """The attributes of a layer that no other model has called."""
    return {"_inbound_nodes": []}


def reindex(value: Any, copy: Any, copy_of: Callable[[Any], Any]) -> None:
    """Keras keeps two indices by id()."""
    if isinstance(value, Tracker):
        copy.stored_ids = {name: set(map(id, store)) for name, (_, store) in copy.config.items()}
    elif isinstance(value, keras.Function):
        copy._nodes = {
            make_node_key(copy_of(operation), index)
            for operation in value.operations
            for index in range(len(operation._inbound_nodes))
            if make_node_key(operation, index) in value._nodes
        }


def unwrapped(value: Any) -> Any:
    """The container inside the wrapper that TensorFlow puts round an attribute, or None."""
    if type(value) is wrappers.ListWrapper:
        return value._storage
    is_proxy = type(value) in (wrappers._DictWrapper, wrappers._TupleWrapper)
    return value.__wrapped__ if is_proxy else None


def with_python_function(function: Any, python_function: Any) -> Any:
    """A `tf.function` with the same options, most of which cannot be read."""
    return function._clone(python_function)


# ---- TensorFlow: checkpoints


def checkpoint_children(value: Any) -> dict[str, Any]:
    """`tf.train.TrackableView` leaves out objects that do not track their attributes."""
    return dict(vars(value).get("_self_unconditional_dependency_names", {}))


@no_automatic_dependency_tracking  # type: ignore[untyped-decorator]
def set_checkpoint_children(value: Any, children: dict[str, Any]) -> None:
    """Under names that are no attribute's. None removes one."""
    for name, child in children.items():
        if child is None:
            value._delete_tracking(name)
        else:
            value._track_trackable(child, name, overwrite=True)


class CheckedText(tf.__internal__.tracking.Trackable):  # type: ignore[misc]
    """Text in a checkpoint, under `PythonState`'s key. That class cannot be in a SavedModel."""

    text: Callable[[], str]
    check: Callable[[bytes], None]

    def _serialize_to_tensors(self) -> dict[str, tf.Tensor]:
        with tf.device("/CPU:0"):
            return {"py_state": tf.constant(self.text())}

    def _restore_from_tensors(self, restored: dict[str, tf.Tensor]) -> Any:
        if not tf.is_symbolic_tensor(restored["py_state"]):  # else a SavedModel loads its own
            self.check(restored["py_state"].numpy())
        return tf.no_op()

    def _copy_trackable_to_cpu(self, object_map: dict[Any, Any]) -> None:
        object_map[self] = self

    def _lookup_dependency(self, name: str, cached_dependencies: Any = None) -> None:
        """Restoring calls this with the name of each saved child. See `_TextAsName`."""
        if name.startswith(_TextAsName.PREFIX):
            self.check(name.removeprefix(_TextAsName.PREFIX).encode())


class _TextAsName(tf.__internal__.tracking.Trackable):  # type: ignore[misc]
    """Saves a `CheckedText` as the name of an empty child, where it must not have a value.

    `tf.saved_model.load` does not restore a variable's children, and warns of each with a value.
    """

    PREFIX = "text: "

    def __init__(self, record: CheckedText) -> None:
        self._record, self._empty = record, tf.__internal__.tracking.Trackable()

    def _trackable_children(self, save_type: str = "checkpoint", **_: Any) -> dict[str, Any]:
        return {self.PREFIX + self._record.text(): self._empty}

    def _lookup_dependency(self, name: str, cached_dependencies: Any = None) -> Any:
        self._record._lookup_dependency(name)
        return self._empty


class RecordedVariable(keras.Variable):  # type: ignore[misc]
    """Has its `record` beside it in checkpoints, and in exports, which hold the inner variable."""

    record: CheckedText

    def _initialize(self, value: Any) -> None:
        super()._initialize(value)
        set_checkpoint_children(self, {"record": self.record})
        set_checkpoint_children(self._value, {"record": _TextAsName(self.record)})

    def _trackable_children(self, save_type: str = "checkpoint", **options: Any) -> Any:
        children = super()._trackable_children(save_type, **options)
        if save_type == "savedmodel":
            children["record"] = _TextAsName(self.record)
        return children


class TensorLike:
    """Counts as a tensor, and to a tape as the variable whose `handle` it has, as Keras's do."""

    is_tensor_like = True
    _should_act_as_resource_variable = True


# ---- TensorFlow: eager calls. The public ways take longer than a small op does.

EagerTensor = tf.__internal__.EagerTensor
dtype_enum = EagerTensor._datatype_enum
op_definition = op_def_registry.get  # of a loaded library, no public call gives the defaults


def execute_unrecorded(op: str, outputs: int, inputs: list[Any], attributes: Any) -> list[Any]:
    """A raw op's own wrapper would have each tape keep all its inputs and outputs alive."""
    return list(execute.execute(op, outputs, inputs, attributes, context.context()))


def read_unrecorded(variable: Any) -> tf.Tensor | None:
    """The value of a plain variable, where no tape needs to see it read."""
    if type(variable) is not resource_variable_ops.ResourceVariable or tape_may_record():
        return None
    if variable.trainable:  # tf.custom_gradient watches these, with no tape recording
        pywrap_tfe.TFE_Py_VariableWatcherVariableAccessed(variable)
    return gen_resource_variable_ops.read_variable_op(variable.handle, variable.dtype)


# ---- TensorFlow: tapes, which tell nothing in public, and converters for vectorized_map

tape_may_record: Callable[[], bool] = record.could_possibly_record
register_vectorizer, stacked = pfor.RegisterPFor, pfor.wrap


def is_watched(tensor: tf.Tensor) -> bool:
    return bool(gradients_util.PossibleTapeGradientTypes([tensor]))


def has_tangents(tensors: list[tf.Tensor]) -> bool:
    return bool(forwardprop_util.pack_tangents(tensors)[1])


def record_call(outputs: list[Any], inputs: list[Any], backward: Callable[..., Any]) -> None:
    """`backward` gets None for the unused ones among the four outputs after the first."""
    # Under any other name they would be filled with zeros. The name has no other effect.
    record.record_operation("FusedBatchNorm", outputs, inputs, backward)


def vectorize_by_loop(node: Any) -> Any:
    """What an op without a converter gets, less the warning."""
    return pfor._fallback_converter(node, warn=False)


# ---- TensorFlow: the ops of a traced graph, which `optimize` reads and makes again


eagerly = context.eager_mode  # `tf.init_scope` is not eager under a TensorFlow 1 graph
_GRAPHS_OF_FUNCTIONS: weakref.WeakKeyDictionary[Any, Any] = weakref.WeakKeyDictionary()


def _find_function(graph: tf.Graph, name: str) -> Any:
    """Nothing public finds a function by its name."""
    while graph._get_function(name) is None:
        graph = graph.outer_graph
    return graph._get_function(name)


def function_graph(graph: tf.Graph, name: str) -> Any:
    """The ops of one of a graph's functions. An imported one has only its definition."""
    function = _find_function(graph, name)
    if getattr(function, "graph", None) is not None:
        return function.graph
    if function not in _GRAPHS_OF_FUNCTIONS:
        with graph.as_default():
            converted = function_def_to_graph.function_def_to_graph(function.cached_definition)
        _GRAPHS_OF_FUNCTIONS[function] = converted
    return _GRAPHS_OF_FUNCTIONS[function]


def _callees(op: tf.Operation) -> dict[str, list[str]]:
    named = (attribute.name for attribute in op.op_def.attr if "func" in attribute.type)
    return {name: [each.name for each in tf.nest.flatten(op.get_attr(name))] for name in named}


def call_flat(function: Any, arrays: Sequence[Any]) -> Any:
    """Calls a concrete function on arrays that fit it. The public call checks that again."""
    tensors = [
        array if type(array) is EagerTensor else tf.convert_to_tensor(array, given.dtype)
        for array, given in zip(arrays, function.inputs, strict=False)
    ]
    return function._call_flat(tensors, function.captured_inputs)


def functions_of(op: tf.Operation) -> dict[str, list[Any]]:
    """The graphs that its attributes name."""
    return {
        attribute: [function_graph(op.graph, name) for name in names]
        for attribute, names in _callees(op).items()
    }


def attributes_of_callee(op: tf.Operation) -> dict[str, Any]:
    return dict(_find_function(op.graph, op.get_attr("f").name).cached_definition.attr)


def add_functions_of(op: tf.Operation, graph: tf.Graph) -> None:
    """So that a copy of the op can call them. In TensorFlow 1, an op's type may be a function."""
    names = [op.type] if op_definition(op.type) is None else tf.nest.flatten(_callees(op))
    for name in filter(None, names):
        if not graph._is_function(name):
            for inner in function_graph(op.graph, name).get_operations():
                add_functions_of(inner, graph)
            graph._add_function_recursive(_find_function(op.graph, name))


def create_op(graph: tf.Graph, op: str, inputs: list[Any], name: str, attributes: Any) -> Any:
    """The public wrappers take lists of inputs and attributes apart."""
    return graph._create_op_internal(op, inputs, name=name, attrs=attributes)


def set_input(op: tf.Operation, index: int, tensor: tf.Tensor) -> None:
    """Only this closes the cycle of a TensorFlow 1 loop."""
    op._update_input(index, tensor)


def traced_gradient(op: tf.Operation) -> Any:
    """A custom gradient as a concrete function, as `tf.saved_model.save` traces it."""
    gradient = ops.get_gradient_function(op)
    specs = [tf.TensorSpec(y.shape, y.dtype) for y in op.outputs]

    def dense(*seeds: tf.Tensor) -> list[tf.Tensor | None]:
        return [None if x is None else tf.convert_to_tensor(x) for x in gradient(op, *seeds)]

    return tf.function(dense, autograph=False).get_concrete_function(*specs)


holds_serialised_objects = ops.get_from_proto_function  # by the name of a graph's collection


def plain_variable(next_creator: Any, **options: Any) -> tf.Variable:
    """A creator that goes round `tf.function`'s, which allows variables in its first trace only."""
    return resource_variable_ops.default_variable_creator_v2(None, **options)


@contextlib.contextmanager
def unwatched() -> Iterator[None]:
    """The functions being traced forget the variables read here, which must else outlive them."""
    graph, before = tf.compat.v1.get_default_graph(), []
    while graph.building_function:
        before.append((graph, graph._watched_variables))
        graph._watched_variables = type(graph._watched_variables)()
        graph = graph.outer_graph
    try:
        yield
    finally:
        for graph, variables in before:
            graph._watched_variables = variables


def execute_eagerly(op: str, outputs: int, inputs: list[Any], messages: Any) -> list[Any]:
    """An op whose attributes are `AttrValue`s."""
    attributes: list[Any] = []
    for attribute in op_definition(op).attr:
        message = messages[attribute.name]
        is_list = attribute.type.startswith("list")
        kind = attribute.type.removeprefix("list(").removesuffix(")")
        field = {"bool": "b", "float": "f", "int": "i", "string": "s"}.get(kind, kind)
        values = list(getattr(message.list, field)) if is_list else [getattr(message, field)]
        if kind == "shape":
            shapes = map(tf.TensorShape, values)
            values = [None if shape.rank is None else shape.as_list() for shape in shapes]
        attributes += [attribute.name, values if is_list else values[0]]
    with eagerly():
        return execute_unrecorded(op, outputs, inputs, tuple(attributes))


# ---- TensorFlow: what `portable` wraps while its scope lasts

TRACE_KEY = function_context, "make_function_context"  # nothing public adds to a trace's key
SAVED_OPS = save, "_verify_ops"  # nor shows the graph that is being saved


# ---- keras-hub


def on_preset_class_lookup(stock_config: Callable[[Any], Any]) -> None:
    """Has `from_preset` check the class of `stock_config(config)`, once keras-hub is imported.

    It demands the stock class under the name that Keras then loads, and offers no way round that.
    """

    def look_through(lookup: Any, _: Any, args: Any, kwargs: Any) -> Any:
        return lookup(*map(stock_config, args), **kwargs)

    def hook(module: types.ModuleType) -> None:
        if hasattr(module, "check_config_class"):
            wrapt.wrap_function_wrapper(module, "check_config_class", look_through)

    wrapt.register_post_import_hook(hook, "keras_hub.src.utils.preset_utils")
