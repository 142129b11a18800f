"""Each private name of Keras and TensorFlow still does what `_internals` relies on."""

import collections
import re
from pathlib import Path

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers

import tf_blocksparse as bs
from tf_blocksparse import _internals

X = np.ones((2, 3), np.float32)
PRIVATE = r"keras(_hub)?\.src|tensorflow\.python|__internal__|\._keras_|\._tracker|\._inbound"


def dense(**options):
    layer = layers.Dense(3, **options)
    layer.build(X.shape)
    return layer


def test_a_flat_call_gives_the_structure_and_the_gradient():
    gain = tf.Variable(3.0)
    specs = [tf.TensorSpec([None, 3]), tf.TensorSpec([], tf.int64)]
    function = tf.function(lambda x, n: {"y": x * gain, "n": [n]}).get_concrete_function(*specs)
    flat, arrays = _internals.FlatFunction(function), [tf.constant(X), np.array(7, np.int32)]
    with tf.GradientTape() as tape:
        result = flat(arrays)
    for each in result, flat(arrays), flat(arrays, "SINGLE_THREADED_EXECUTOR"):
        assert each["n"][0] == 7
        np.testing.assert_array_equal(each["y"], 3 * X)
    assert tape.gradient(result["y"], gain) == X.sum()


def test_no_other_module_reaches_for_a_private_name():
    files = Path(bs.__file__).parent.rglob("*.py")
    found = {file.parent.name for file in files if re.search(PRIVATE, file.read_text())}
    assert found == {"_internals"}


def test_children_and_own_weights():
    parent, extra = keras.Layer(), keras.Variable(1.0)
    parent.child = dense()
    assert _internals.sublayers(parent) == [parent.child]
    _internals.add_weight(parent, extra)
    assert list(map(id, _internals.own_weights(parent))) == [id(extra)]
    assert vars(parent)[_internals.CHILD_LISTS[0]] == [parent.child]


def test_replacing_a_kernel():
    layer, new = dense(), keras.Variable(np.eye(3, dtype=np.float32))
    _internals.replace_kernel(layer, layer.kernel, new, new)
    assert layer.weights[0] is new and len(layer.weights) == 2
    np.testing.assert_array_equal(layer(X), X)
    layer.enable_lora(1)
    assert _internals.stored_kernel(layer) is new


def test_a_new_class_builds_and_hears_of_it():
    events = []

    class Other(layers.Dense):
        def build(self, shape):
            events.append("build")
            super().build(shape)

    setattr(Other, _internals.AFTER_BUILD, lambda self: events.append("after"))
    layer = layers.Dense(3)
    _internals.set_class(layer, Other)
    layer(X)
    assert events == ["build", "after"]


def test_what_keras_is_doing(tmp_path):
    seen = {}

    class Probe(layers.Dense):
        def call(self, x):
            with _internals.without_autocast():
                seen["dtypes"] = [self.bias.value.dtype]
            seen["dtypes"].append(self.bias.value.dtype)
            seen["calling"] = _internals.is_inside_call()
            return x

        def get_config(self):
            seen["legacy"] = _internals.is_saving_legacy_file()
            return super().get_config()

    model = keras.Sequential([keras.Input([3]), Probe(3, dtype="mixed_float16")])
    model(X)
    model.save(tmp_path / "model.h5")
    assert seen == {"dtypes": [tf.float32, tf.float16], "calling": True, "legacy": True}
    assert not _internals.is_inside_call() and not _internals.is_saving_legacy_file()


def test_graphs_and_names():
    x, layer = keras.Input([3]), dense()
    y = layer(hidden := layer(x))
    assert _internals.producers(y) == (layer, [hidden])
    assert _internals.is_plain_graph(type(keras.Model(x, y)))
    assert not _internals.is_plain_graph(keras.Model)
    names = keras.saving.serialize_keras_object(layer)
    assert _internals.saved_names(layers.Dense).items() <= names.items()


@pytest.mark.parametrize(
    ("kind", "sizes"),
    [(layers.MultiHeadAttention, (2, 4)), (layers.GroupQueryAttention, (4, 2, 1))],
)
def test_the_attention_hooks(kind, sizes):
    seen = []

    class Hooked(_internals.AttentionHooks, kind):
        def attend(self, query, key, value, masks, training, scores):
            seen.append((query.shape, key.shape, masks["use_causal_mask"], scores))
            return self.keras_attend(query, key, value, masks, training, scores)

    layer = Hooked(*sizes, dropout=0.5, sliding_window=3)
    _, scores = layer(X[None], X[None], use_causal_mask=True, return_attention_scores=True)
    assert seen == [((1, 2, 2, 4), (1, 2, 2, 4), True, True)] and scores[0, 0, 0, 1] == 0
    scale, window, dropout = layer.keras_settings()
    assert (scale, window, dropout.rate) == (0.5, 3, 0.5)


def test_averages_and_callbacks():
    seen, callbacks = [], keras.callbacks.CallbackList
    watch = keras.callbacks.LambdaCallback(
        on_train_begin=lambda logs: seen.extend(_internals.caller(callbacks).callbacks)
    )

    def constraint(kernel):
        seen.append(_internals.caller(keras.Optimizer))
        return kernel

    model = keras.Sequential([dense(kernel_constraint=constraint)])
    model.compile(keras.optimizers.SGD(use_ema=True), "mse")
    model.fit(X, X, callbacks=[watch], verbose=0)
    assert watch in seen and model.optimizer in seen and not _internals.caller(callbacks)
    (average,) = _internals.moving_averages(model.optimizer, model.weights[0])
    np.testing.assert_array_equal(average, model.weights[0])


def test_training_leaves_nothing_among_the_attributes():
    fresh, used = (keras.Sequential([keras.Input([3]), layers.Dense(3)]) for _ in range(2))
    used.compile("adam", "mse", metrics=["mae"])
    used.fit(X, X, validation_data=(X, X), verbose=0)
    used.predict(X, verbose=0)
    extra = _internals.attributes(used).keys() - _internals.attributes(fresh).keys()
    assert not any(map(_internals.attributes(used).get, extra - {"_jit_compile", "_run_eagerly"}))
    assert _internals.without_calls().keys() <= vars(used).keys()


def test_the_indices_by_id_are_made_again():
    x = keras.Input([3])
    model = keras.Model(x, dense()(x))
    copy = bs.accelerate(model, report=None)
    assert len(copy._nodes) == len(model._nodes) and not copy._nodes & model._nodes
    assert id(copy.weights[0]) in copy.layers[1]._tracker.stored_ids["trainable_variables"]
    assert isinstance(model._tracker, _internals.ALWAYS_COPIED)


def test_wrappers_and_functions():
    module, point = tf.Module(), collections.namedtuple("Point", "x")(tf.Variable(1))
    module.a, module.b, module.c = [1], {"x": 1}, point
    assert [_internals.unwrapped(x) for x in (module.a, module.b, [1])] == [[1], {"x": 1}, None]
    assert type(_internals.unwrapped(module.c)) is type(point)
    first = tf.function(tf.sin, [tf.TensorSpec([])])
    second = _internals.with_python_function(first, tf.cos)
    assert second(0.0) == 1 and second.input_signature == first.input_signature


def test_text_in_a_checkpoint(tmp_path):
    seen, module = [], tf.Module()

    class Hello(_internals.CheckedText):
        check = seen.append

        def text(self):
            return "hello"

    text = Hello()
    _internals.set_checkpoint_children(module, {"text": text})
    assert _internals.checkpoint_children(module) == {"text": text}
    checkpoint = tf.train.Checkpoint(module)
    checkpoint.read(checkpoint.write(str(tmp_path / "saved")))
    assert seen == [b"hello"] * 2  # as a name, and as a value
    _internals.set_checkpoint_children(module, {"text": None})
    assert not _internals.checkpoint_children(module)


def test_a_tensor_like_is_watched_through_its_handle():
    layer = bs.layers.BlockSparseDense(3, density=1)
    layer.build(X.shape)
    assert tf.is_tensor(layer.kernel) and isinstance(layer.kernel, _internals.TensorLike)
    assert isinstance(layer.blocks, _internals.RecordedVariable)
    assert _internals.checkpoint_children(layer.blocks) == {"record": layer.blocks.record}
    assert list(_internals.checkpoint_children(layer.blocks.value)) == ["record"]


def test_a_variable_gets_a_new_shape_and_its_users_follow():
    variable, optimizer = keras.Variable(tf.ones(2)), keras.optimizers.SGD(1.0, 0.5)
    step = tf.function(lambda: optimizer.apply([tf.ones(variable.shape)], [variable]))
    step()
    users = _internals.VariableUsers([variable])
    assert users.optimizers_of(variable) == [optimizer]
    users.forget_traces()
    for each in variable, *_internals.optimizer_state(optimizer, variable):
        _internals.replace_value(each, tf.zeros(3))
    step()
    assert variable.numpy().tolist() == [-1, -1, -1]


def test_eager_calls_and_tapes():
    x, variable = tf.constant(2.0), tf.Variable(3.0)
    assert type(x) is _internals.EagerTensor
    assert _internals.dtype_enum(x) == tf.float32.as_datatype_enum
    assert _internals.op_definition("Neg").input_arg[0].name == "x"
    assert _internals.read_unrecorded(variable) == 3 and not _internals.tape_may_record()
    with tf.GradientTape() as tape:
        tape.watch(x)
        assert _internals.tape_may_record() and _internals.read_unrecorded(variable) is None
        (y,) = _internals.execute_unrecorded("Neg", 1, [x], ("T", 1))
        assert y == -2 and _internals.is_watched(x) and not _internals.is_watched(y)
        _internals.record_call([y, tf.constant(0.0)], [x], lambda dy, unused: [unused or 7 * dy])
    assert tape.gradient(y, x) == 7 and not _internals.has_tangents([x])
    with tf.autodiff.ForwardAccumulator(x, x):
        assert _internals.has_tangents([x])


def test_portable_leaves_nothing_patched():
    hooked = _internals.TRACE_KEY, _internals.SAVED_OPS
    before = [getattr(*hook) for hook in hooked]
    with pytest.raises(ZeroDivisionError), bs.portable(), bs.portable():
        assert all(getattr(*hook) is not old for hook, old in zip(hooked, before, strict=True))
        raise ZeroDivisionError
    assert [getattr(*hook) for hook in hooked] == before


def test_a_function_forgets_what_was_read_unwatched():
    seen, unseen = tf.Variable(1.0), tf.Variable(2.0)

    @tf.function
    def inner():
        with _internals.unwatched(), tf.init_scope():
            tf.function(lambda: unseen + 0).get_concrete_function()
        return seen + 0

    (variable,) = tf.function(lambda: inner()).get_concrete_function().variables
    assert variable is seen


def test_ops_are_read_and_made_again():
    inner = tf.function(lambda x: tf.cumsum(x, reverse=True))
    graph = tf.function(lambda x: inner(x)).get_concrete_function(X[0]).graph
    (call,) = (op for op in graph.get_operations() if op.type == "PartitionedCall")
    (body,) = _internals.functions_of(call)["f"]
    (op,) = (op for op in body.get_operations() if op.type == "Cumsum")
    inputs = [tf.constant(X[0]), tf.constant(0)]
    (eager,) = _internals.execute_eagerly("Cumsum", 1, inputs, op.node_def.attr)

    @tf.function
    def copy(x):
        graph = tf.compat.v1.get_default_graph()
        _internals.add_functions_of(call, graph)
        made = _internals.create_op(graph, call.type, [-x], "copy", dict(call.node_def.attr))
        _internals.set_input(made, 0, x)
        return made.outputs[0]

    assert list(eager.numpy()) == list(copy(X[0]).numpy()) == [3, 2, 1]


def test_imported_functions_and_custom_gradients():
    halved = tf.custom_gradient(lambda x: (x + 0, lambda seed: seed / 2))
    traced = tf.function(lambda x: tf.function(halved, jit_compile=True)(x))
    source = traced.get_concrete_function(X[0]).graph
    with tf.Graph().as_default() as graph:
        tf.graph_util.import_graph_def(source.as_graph_def())
        with _internals.eagerly():
            assert tf.executing_eagerly()
    (call,) = (op for op in graph.get_operations() if op.type == "PartitionedCall")
    assert _internals.attributes_of_callee(call)["_XlaMustCompile"].b
    (body,) = _internals.functions_of(call)["f"]
    (op,) = (op for op in body.get_operations() if op.type == "IdentityN")
    assert list(_internals.traced_gradient(op)(X[0], X[0])[1].numpy()) == [0.5] * 3
    assert _internals.holds_serialised_objects("variables")
    assert not _internals.holds_serialised_objects("table_initializer")


@pytest.mark.parametrize("jit_compile", [False, True])
def test_a_trace_knows_whether_it_is_for_xla(jit_compile):
    assert tf.function(_internals.is_tracing_for_xla, jit_compile=jit_compile)() == jit_compile
