"""Keras and TensorFlow: what `models/_copy.py` needs to copy a model object by object.

Their public ways of copying all go through configs.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import keras
import tensorflow as tf
from keras.src.ops.function import make_node_key
from keras.src.utils.tracking import Tracker
from tensorflow.python.trackable import data_structures as wrappers

# A copy never shares these with the original, even if they hold no layer or variable.
ALWAYS_COPIED = (keras.Operation, Tracker, keras.dtype_policies.DTypePolicyMap)
# Keras's own lists of a layer's children, as opposed to the attributes that the user's code set.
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

# The attributes that checkpointing adds to an object, found by letting it add them to a module.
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
    """Rebuilds, for a copy, the two indices that Keras keys by `id()`."""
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
    """A copy of a `tf.function` round other code. Most of its options cannot be read publicly."""
    return function._clone(python_function)
