"""Calls a native op with named inputs and outputs, where TensorFlow has flat lists.

A slot is a named input or output. An optional one is a list of no tensor or one. Each op also has
an eager form, which takes its options and its plan as inputs instead of attributes, because
TensorFlow never frees the kernel that it makes for each set of attributes. See tf_ops/node.h.
"""

import functools
import hashlib
import itertools
from collections.abc import Iterable, Mapping
from typing import Any

import tensorflow as tf

from tf_blocksparse import _internals, _native
from tf_blocksparse._cache import BoundedCache
from tf_blocksparse._library import RAW_OPS
from tf_blocksparse.reference._common import Tensors

Attributes = Mapping[str, Any]
DTypes = Mapping[str, tf.DType]

_FIELDS = {bool: "b", int: "i", float: "f", str: "s"}  # of an AttrValue
NATIVE = "TfBlocksparse"  # the start of the names of this package's ops


class Signature:
    """The slots and attributes of one op, as read from its registered definition."""

    def __init__(self, name: str) -> None:
        self.type = NATIVE + name
        definition = _internals.op_definition(self.type)
        slots = [*definition.input_arg, *definition.output_arg]
        self.inputs: list[str] = [slot.name for slot in definition.input_arg]
        self.outputs: list[str] = [slot.name for slot in definition.output_arg]
        self._optional = {slot.name for slot in slots if slot.type_list_attr}
        self._type_names = {slot.name: slot.type_list_attr or slot.type_attr for slot in slots}
        self._flat_types = functools.cache(self._flatten_types)
        self.defaults = {
            attribute.name: _default(attribute.default_value)
            for attribute in definition.attr
            if attribute.name not in self._type_names.values()
        }
        self._plan = _native.plan_attribute(name)
        self._eager_type = f"{self.type}Eager"
        self._options = functools.lru_cache(256)(self._options_tensor)

    def run_unrecorded(self, inputs: Tensors, dtypes: DTypes, attributes: Attributes) -> Tensors:
        """An eager call that no tape sees."""
        given = [inputs[slot] for slot in self.inputs if slot in inputs]
        flat = self._flat_types(
            (*inputs, *dtypes),
            (
                *map(_internals.dtype_enum, inputs.values()),
                *[dtype.as_datatype_enum for dtype in dtypes.values()],
            ),
        )
        options = [
            (name, tuple(value) if type(value) is list else value)
            for name, value in attributes.items()
            if name != self._plan and value != self.defaults[name]
        ]
        given.append(self._options(*options))
        if self._plan:
            given.append(_plan_tensor(attributes[self._plan]))
        results = _internals.execute_unrecorded(self._eager_type, len(dtypes), given, flat)
        return self._name_outputs(dtypes, results)

    def run(self, inputs: Tensors, dtypes: DTypes, attributes: Attributes) -> Tensors:
        """A call as TensorFlow's own ops make it: in a graph or eagerly, and seen by tapes."""
        arguments = {slot: self._wrap(slot, inputs) for slot in self.inputs}
        arguments |= {self._type_names[slot]: self._wrap(slot, dtypes) for slot in self.outputs}
        results = getattr(RAW_OPS, self.type)(**arguments, **attributes)
        return self._name_outputs(dtypes, tf.nest.flatten(results))

    def present(self, slots: Iterable[str], op: tf.Operation) -> list[str]:
        """Those of the slots that a node has."""
        return [s for s in slots if s not in self._optional or op.get_attr(self._type_names[s])]

    def attributes(self, op: tf.Operation) -> dict[str, Any]:
        values = {name: op.get_attr(name) for name in self.defaults}
        return {
            name: value.decode() if isinstance(self.defaults[name], str) else value
            for name, value in values.items()
        }

    def _flatten_types(self, slots: tuple[str, ...], enums: tuple[int, ...]) -> tuple[Any, ...]:
        """The name and then the value of each type attribute."""
        known = dict(zip(slots, enums, strict=True))
        pairs = [(name, self._wrap(slot, known)) for slot, name in self._type_names.items()]
        return tuple(itertools.chain(*pairs))

    def _options_tensor(self, *options: tuple[str, Any]) -> tf.Tensor:
        """The attributes that differ from their defaults, serialised for the eager form's input."""
        message = tf.compat.v1.NameAttrList()
        for name, value in options:
            kind = type(self.defaults[name])
            if kind is list:
                message.attr[name].list.i.extend(value)
            else:
                setattr(message.attr[name], _FIELDS[kind], value.encode() if kind is str else value)
        return _on_host(message.SerializeToString())

    def _wrap(self, slot: str, values: Mapping[str, Any]) -> Any:
        """A slot's value as TensorFlow takes it: in a list if the slot is optional."""
        if slot in self._optional:
            return [values[slot]] if slot in values else []
        return values[slot]

    def _name_outputs(self, dtypes: DTypes, results: Iterable[tf.Tensor]) -> Tensors:
        return dict(zip([slot for slot in self.outputs if slot in dtypes], results, strict=True))


def _on_host(strings: bytes | list[bytes]) -> tf.Tensor:
    with tf.device("/CPU:0"):
        return tf.constant(strings)


# The eager form's input for a plan: its digest and its bytes. It is cached, since making a string
# tensor would take as long as the rest of a small call.
_plan_tensor = BoundedCache[bytes, tf.Tensor](
    lambda plan: _on_host([hashlib.sha256(plan).digest(), plan]), lambda plan, _: 2 * len(plan)
)


def _default(proto: Any) -> Any:
    """An attribute's default. A choice becomes text, while an empty encoded plan stays bytes."""
    kind = proto.WhichOneof("value")
    value = getattr(proto, kind)
    if kind == "list":
        return list(value.i)
    return value.decode() if kind == "s" and value else value
