"""Maps an op's named slots to the flat lists that TensorFlow uses. See tf_ops/node.h."""

from collections.abc import Iterable, Mapping
from typing import Any

import tensorflow as tf
from tensorflow.python.eager import context, execute
from tensorflow.python.framework import op_def_registry

from tf_blocksparse._library import RAW_OPS
from tf_blocksparse.reference._common import Tensors

Attributes = Mapping[str, Any]
DTypes = Mapping[str, tf.DType]


class Signature:
    def __init__(self, name: str) -> None:
        self.type = f"TfBlocksparse{name}"
        definition = op_def_registry.get(self.type)
        slots = [*definition.input_arg, *definition.output_arg]
        self.inputs: list[str] = [slot.name for slot in definition.input_arg]
        self.outputs: list[str] = [slot.name for slot in definition.output_arg]
        self._optional = {slot.name for slot in slots if slot.type_list_attr}
        self._type_names = {slot.name: slot.type_list_attr or slot.type_attr for slot in slots}
        self.defaults = {
            attribute.name: _default(attribute.default_value)
            for attribute in definition.attr
            if attribute.name not in self._type_names.values()
        }

    def run_unrecorded(self, inputs: Tensors, dtypes: DTypes, attributes: Attributes) -> Tensors:
        """An eager call that no tape sees."""
        flat: list[Any] = []
        for item in attributes.items():
            flat += item
        known = {name: tensor.dtype for name, tensor in inputs.items()} | dict(dtypes)
        for slot, type_name in self._type_names.items():
            dtype = known.get(slot)
            value = () if dtype is None else (dtype.as_datatype_enum,)
            flat += type_name, (value if slot in self._optional else value[0])
        given = [inputs[slot] for slot in self.inputs if slot in inputs]
        results = execute.execute(self.type, len(dtypes), given, tuple(flat), context.context())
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

    def _wrap(self, slot: str, values: Mapping[str, Any]) -> Any:
        if slot in self._optional:
            return [values[slot]] if slot in values else []
        return values[slot]

    def _name_outputs(self, dtypes: DTypes, results: Iterable[tf.Tensor]) -> Tensors:
        return dict(zip([slot for slot in self.outputs if slot in dtypes], results, strict=True))


def _default(proto: Any) -> Any:
    """A choice is text. An encoded plan, whose default is empty, stays bytes."""
    kind = proto.WhichOneof("value")
    value = getattr(proto, kind)
    if kind == "list":
        return list(value.i)
    return value.decode() if kind == "s" and value else value
