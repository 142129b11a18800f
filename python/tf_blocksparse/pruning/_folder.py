"""Prunes a SavedModel for the command: a copy of it in which only the weights differ.

Pruning keeps the outputs that it sees on the examples, and may ruin any other that depends on the
same weights, such as a hidden layer. So the copy must offer no other way to those weights.
"""

from __future__ import annotations

from collections.abc import Hashable
from pathlib import Path
from typing import Any

import numpy as np
import tensorflow as tf

from tf_blocksparse.graph.ir.constants import Array, Constant
from tf_blocksparse.graph.ir.read import CALLS
from tf_blocksparse.graph.saved_model.edit import copy_with_weights
from tf_blocksparse.graph.saved_model.protos import float_constants
from tf_blocksparse.pruning._prune import check_amount, prune_subject
from tf_blocksparse.pruning._subjects import FunctionSubject

_BLOCK_SIZE = 16


def prune_folder(
    density: float | None,
    speedup: float | None,
    source: Path,
    folder: Path,
    tags: list[str],
    examples: dict[str, dict[str, Array]],
) -> None:
    """Writes a pruned copy of `source` to `folder`.

    `examples` has the inputs of each signature that they fit, the likeliest first.
    """
    check_amount(density, speedup)
    loaded = tf.saved_model.load(str(source), tags)
    names, data = _merged(examples)
    signatures = {name: loaded.signatures[name] for name in names}
    subject = FunctionSubject(_as_one_function(signatures), data)
    subject.title = ", ".join(map(repr, names))
    changed = prune_subject(subject, density, speedup, _BLOCK_SIZE, None, print).new_weights.by_key
    for name, signature in loaded.signatures.items():
        if name not in names and _weight_keys(signature) & changed.keys():
            raise ValueError(
                f"the signature {name!r} reads pruned weights, and was not pruned with the others. "
                "Add as many examples of its inputs to the file, or export it in a SavedModel of "
                "its own."
            )
    if unchecked := _unchecked_functions(loaded, list(signatures.values()), set(changed)):
        print(
            f"Not pruned on the examples, so gone from tf.saved_model.load: {', '.join(unchecked)}"
        )
    copy_with_weights(source, folder, changed, without_functions=unchecked)


def _merged(examples: dict[str, dict[str, Array]]) -> tuple[list[str], dict[str, Array]]:
    """The signatures that can be called on one set of examples, and that set."""
    names: list[str] = []
    data: dict[str, Array] = {}
    for name, own in examples.items():
        counts = {array.shape[:1] for array in (*data.values(), *own.values())}
        # transformers saves one signature for ids in int32, and another for the same in int64.
        are_alike = all(
            own[key].dtype == data[key].dtype or np.array_equal(own[key], data[key])
            for key in own.keys() & data.keys()
        )
        if not names or (len(counts) == 1 and are_alike):
            names.append(name)
            data = own | data
    return names, data


def _as_one_function(signatures: dict[str, Any]) -> Any:
    """A function that takes the inputs of all the signatures, and gives the outputs of all."""
    specs = {name: each.structured_input_signature[1] for name, each in signatures.items()}

    def all_signatures(**inputs: tf.Tensor) -> dict[str, Any]:
        return {
            name: signature(
                **{key: tf.cast(inputs[key], x.dtype) for key, x in specs[name].items()}
            )
            for name, signature in signatures.items()
        }

    all_specs = {key: spec for own in reversed(specs.values()) for key, spec in own.items()}
    all_signatures.structured_input_signature = (), all_specs  # type: ignore[attr-defined]
    return all_signatures


def _unchecked_functions(loaded: Any, pruned: list[Any], changed: set[Hashable]) -> list[str]:
    """The names of the root's functions that read changed weights, and are no pruned signature.

    A signature only wraps the function that it was made from, so that function is safe.
    """
    calls = (op for each in pruned for op in each.graph.get_operations() if op.type in CALLS)
    wrapped = {op.get_attr("f").name for op in calls}
    return [
        name
        for name, function in vars(loaded).items()
        if any(
            trace.name.decode() not in wrapped and _weight_keys(trace) & changed
            for trace in _traces_of(function)
        )
    ]


def _traces_of(attribute: Any) -> list[Any]:
    if isinstance(attribute, tf.types.experimental.ConcreteFunction):
        return [attribute]
    return list(getattr(attribute, "concrete_functions", ()))


def _weight_keys(function: Any) -> set[Hashable]:
    """The keys of the values of a concrete function's float variables and constants."""
    tensors = [*function.variables, *function.captured_inputs]
    arrays = [each.numpy() for each in tensors if each.dtype.is_floating]
    arrays += map(tf.make_ndarray, float_constants(function.graph.as_graph_def()))
    return {Constant.of(array).key for array in arrays}
