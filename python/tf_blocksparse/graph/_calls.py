"""A call's arguments, with the shapes that its model declares for them.

A model may declare its inputs, as a Keras model with `Input`s or a function with a signature does.
If a call's tensors fit, the model is traced for the declared shapes, and that one trace serves all
such calls. `Declared` reads the declaration, and `Call` matches arguments to it.
"""

from __future__ import annotations

import dataclasses
import inspect
import itertools
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from tf_blocksparse import _internals

# These layers give other results if they are traced with unknown sizes: `TimeDistributed` then
# takes as many steps as there are examples, and `CenterCrop` never resizes.
_NEED_SIZES = keras.layers.TimeDistributed, keras.layers.CenterCrop


class StandIn:
    """A function that takes the same arguments as its `original`, as a pruned function does."""

    original: Any


@dataclasses.dataclass
class Declared:
    """The specs of a model's inputs, in the structure of its arguments."""

    args: Sequence[Any] = ()
    kwargs: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    is_signature: bool = False  # then a call's values are converted to its dtypes
    names: Sequence[str] = ()  # of a signature's positional arguments
    # Whether the callable declares these specs itself. It is False for a method of a model, which
    # may take the model's inputs but need not.
    is_own: bool = True

    @classmethod
    def of(cls, model: Any) -> Declared:
        model = original_of(model)
        if signature := getattr(model, "structured_input_signature", None):
            return cls(signature[0], signature[1], True, positional_parameters(model))
        signature = getattr(model, "input_signature", None)
        if isinstance(signature, Sequence):
            return cls(signature, {}, True, positional_parameters(model))
        owner = getattr(model, "__self__", model)
        if isinstance(signature := getattr(owner, "input_signature", None), Mapping):
            return cls([dict(signature)], signature, is_own=owner is model)  # as transformers has
        if hasattr(owner, "layers") and getattr(owner, "inputs", None):
            return cls._of_keras_model(owner, is_own=owner is model)
        return cls()

    @classmethod
    def _of_keras_model(cls, owner: Any, is_own: bool) -> Declared:
        has_unknown_sizes = any(None in x.shape[1:] for x in owner.inputs)
        if has_unknown_sizes and _has_layer(owner, lambda layer: isinstance(layer, _NEED_SIZES)):
            return cls()
        is_sequential = hasattr(owner, "add")  # Its batch size is just that of its first call.

        def spec(x: Any) -> tf.TensorSpec | None:
            if x is None or getattr(x, "sparse", False) or getattr(x, "ragged", False):
                return None
            shape = [None, *x.shape[1:]] if is_sequential else x.shape
            return tf.TensorSpec(
                shape, x.dtype, None if is_sequential else getattr(x, "name", None)
            )

        inputs = owner.inputs[0] if is_sequential else owner.input
        return cls([tf.nest.map_structure(spec, inputs)], is_own=is_own)

    def call(self) -> Call | None:
        """The call with exactly the declared inputs, or None if the model does not declare all."""
        is_whole = self.is_signature or (self.args and None not in tf.nest.flatten(self.args))
        kwargs = self.kwargs if self.is_signature else {}
        return Call.of(self, self.args, kwargs) if self.is_own and is_whole else None


def original_of(model: Any) -> Any:
    """The model that declares this one's arguments. For all but a `StandIn`, that is itself."""
    while isinstance(model, StandIn):
        model = model.original
    return model


def _has_layer(model: Any, is_wanted: Callable[[keras.Layer], bool]) -> bool:
    """Whether it is, or holds, such a layer of Keras 3 or of tf-keras."""
    if not _internals.is_layer(model):
        return False
    inner = _internals.sublayers(model)
    return is_wanted(model) or any(_has_layer(layer, is_wanted) for layer in inner)


def positional_parameters(model: Any) -> list[str]:
    """The names of the arguments that the model takes by position, up to any `*args`."""
    model = original_of(model)
    function = model.call if hasattr(model, "layers") else model
    try:
        signature = getattr(function, "function_type", None) or inspect.signature(function)
    except ValueError:  # as for a function that is written in C
        return []
    kinds = inspect.Parameter.POSITIONAL_ONLY, inspect.Parameter.POSITIONAL_OR_KEYWORD
    return [name for name, each in signature.parameters.items() if each.kind in kinds]


def infer(model: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    """Calls the model, for inference unless the arguments say otherwise.

    Keras's image layers, such as `RandomFlip` and `Resizing`, train by default, and later layers
    may inherit that from them. Other models get no `training`, which would overrule a dropout that
    is meant to stay on.
    """
    is_call = inspect.ismethod(model) and model.__name__ == "__call__"
    layer = model.__self__ if is_call else model
    if _has_layer(layer, _trains_by_default) and _takes_training(layer):
        is_positional = "training" in positional_parameters(layer)[: len(args)]
        if not is_positional and kwargs.get("training") is None:
            kwargs = {**kwargs, "training": False}
    return model(*args, **kwargs)


def _takes_training(layer: Any) -> bool:
    parameters = inspect.signature(layer.__call__).parameters.values()
    return any(each.name == "training" or each.kind is each.VAR_KEYWORD for each in parameters)


def _trains_by_default(layer: keras.Layer) -> bool:
    training = inspect.signature(layer.call).parameters.get("training")
    return training is not None and training.default is True


@dataclasses.dataclass(eq=False)
class Input:
    """A tensor among a call's arguments."""

    value: Any  # None if only its spec was given
    given: tf.TypeSpec
    declared: tf.TypeSpec | None = None  # what the model declares for it, if it fits that

    @property
    def general(self) -> tf.TypeSpec:
        """The spec that the model is traced for."""
        if isinstance(self.declared, tf.TensorSpec):
            return tf.TensorSpec(self.declared.shape, self.given.dtype)
        return self.declared or self.given


@dataclasses.dataclass
class Call:
    """The arguments of one call, with an `Input` in the place of each tensor."""

    structure: tuple[Any, Any]  # the positional and the keyword arguments, with `Input`s in them
    leaves: list[Any]

    @classmethod
    def of(cls, declared: Declared, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Call:
        def marked(spec: Any, given: Any) -> Any:
            return _with_inputs_marked(spec, given, declared.is_signature)

        # A signature with one input also takes it by position. Further arguments have no spec.
        sole = list(declared.kwargs.values()) if len(declared.kwargs) == 1 else []
        by_name = {**dict(zip(declared.names, declared.args, strict=False)), **declared.kwargs}
        specs = [*(declared.args or sole), *[None] * len(args)]
        structure = (
            tuple(map(marked, specs, args)),
            {name: marked(by_name.get(name), given) for name, given in kwargs.items()},
        )
        return cls(structure, tf.nest.flatten(structure))

    @property
    def inputs(self) -> list[Input]:
        return [leaf for leaf in self.leaves if isinstance(leaf, Input)]

    def with_inputs(self, values: Sequence[Any]) -> tuple[Any, Any]:
        """The positional and the keyword arguments, with these in the place of its tensors."""
        remaining = iter(values)
        leaves = [next(remaining) if isinstance(leaf, Input) else leaf for leaf in self.leaves]
        args, kwargs = tf.nest.pack_sequence_as(self.structure, leaves)
        return args, kwargs

    def key(self, spec_of: Callable[[Input], tf.TypeSpec]) -> Hashable:
        """A key that is equal for all calls that one trace serves."""
        leaves = [spec_of(x) if isinstance(x, Input) else _python_key(x) for x in self.leaves]
        return _outline(self.structure), *leaves

    def without_values(self) -> Call:
        """A copy that keeps no tensor alive."""
        inputs = [Input(None, each.given, each.declared) for each in self.inputs]
        structure = self.with_inputs(inputs)
        return Call(structure, tf.nest.flatten(structure))


def _with_inputs_marked(spec: Any, given: Any, converts: bool) -> Any:
    """A copy of the argument `given`, with an `Input` in the place of each tensor.

    `spec` is what the model declares for that argument. With `converts`, a Python value becomes a
    tensor wherever a tensor is declared.
    """

    def marked_in_order(specs: Sequence[Any], items: Iterable[Any]) -> list[Any]:
        """Items beyond the last spec have none."""
        pairs = zip(itertools.chain(specs, itertools.repeat(None)), items, strict=False)
        return [_with_inputs_marked(own, item, converts) for own, item in pairs]

    if isinstance(spec, tf.TensorSpec) and converts and not isinstance(given, tf.TypeSpec):
        given = tf.convert_to_tensor(given, dtype_hint=spec.dtype)
    if isinstance(given, np.ndarray | np.generic | tf.TypeSpec) or tf.is_tensor(given):
        return _input(next(iter(tf.nest.flatten(spec)), None), given)
    if not tf.nest.is_nested(given):
        return given
    if isinstance(given, Mapping):
        # Keras also takes a list of inputs as a dict, by their names.
        named = {x.name: x for x in tf.nest.flatten(spec) if hasattr(x, "name")}
        by_name = spec if isinstance(spec, Mapping) else named
        return {
            name: _with_inputs_marked(by_name.get(name), each, converts)
            for name, each in given.items()
        }
    if type(given) in (list, tuple):
        if isinstance(spec, Mapping):
            spec = list(spec.values())
        specs = spec if isinstance(spec, list | tuple) else [spec]
        return type(given)(marked_in_order(specs, given))
    leaves = marked_in_order(tf.nest.flatten(spec), tf.nest.flatten(given))
    return tf.nest.pack_sequence_as(given, leaves)


def _input(declared: Any, given: Any) -> Input:
    if isinstance(given, tf.TypeSpec):
        value, spec = None, given
    elif len(tf.nest.flatten(given, expand_composites=True)) > 1:  # such as a ragged tensor
        value, spec = given, tf.type_spec_from_value(given)
    else:
        value = tf.convert_to_tensor(given)
        spec = tf.TensorSpec(value.shape, value.dtype)
    if isinstance(declared, tf.TensorSpec) and isinstance(spec, tf.TensorSpec):
        fits = spec.shape.is_subtype_of(declared.shape)
    else:
        fits = isinstance(declared, tf.TypeSpec) and spec.is_subtype_of(declared)
    return Input(value, spec, declared if fits else None)


def as_plain_arrays(args: Sequence[Any]) -> tuple[Any, list[Any]] | None:
    """A quick reading of arguments that are eager tensors and arrays, alone or in dicts.

    Returns a key of their names, types and shapes, and the arrays in order. For any other
    arguments it returns None.
    """
    names: list[tuple[Any, ...] | None] = []
    arrays = []
    for argument in args:
        if type(argument) is dict:
            keys = tuple(sorted(argument))
            names.append(keys)
            arrays += [argument[key] for key in keys]
        else:
            names.append(None)
            arrays.append(argument)
    kinds = []
    for x in arrays:
        if type(x) is _internals.EagerTensor:
            kinds.append((_internals.dtype_enum(x), _internals.shape_tuple(x)))
        elif type(x) is np.ndarray:
            kinds.append((x.shape, x.dtype))
        else:
            return None
    return (*names, *kinds), arrays


def leaves_by_path(structure: Any, path: tuple[Any, ...] = ()) -> Iterator[tuple[Any, Any]]:
    """Yields the path and the leaf for nested dicts, lists, tuples and transformers' outputs."""
    if isinstance(structure, Mapping | list | tuple):
        children = structure.items() if isinstance(structure, Mapping) else enumerate(structure)
        for key, child in children:
            yield from leaves_by_path(child, (*path, key))
    else:
        yield path, structure


def output_name(path: tuple[Any, ...]) -> str:
    """What a report calls the output at this path."""
    name = "/".join(map(str, path))
    return name if path and isinstance(path[0], str) else f"output {name}".strip()


def _outline(structure: Any) -> Hashable:
    """The nesting of the arguments, without their values, as a key."""
    if isinstance(structure, Mapping):
        return type(structure), *((name, _outline(structure[name])) for name in sorted(structure))
    if isinstance(structure, list | tuple):
        return type(structure), *map(_outline, structure)
    return None if isinstance(structure, Input) else id(type(structure))


def _python_key(value: Any) -> Hashable:
    """A key for an argument that is not a tensor.

    An unhashable value is known by its id. No other object can get that id, because the trace keeps
    its call, and so the value, alive.
    """
    return value if isinstance(value, Hashable) else id(value)
