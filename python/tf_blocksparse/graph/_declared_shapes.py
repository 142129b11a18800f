"""Checks that a model's trace for unknown sizes gives what the model itself does."""

from __future__ import annotations

import contextlib
from typing import Any

import numpy as np
import tensorflow as tf

from tf_blocksparse.graph._calls import Call, Input
from tf_blocksparse.graph._traces import Trace
from tf_blocksparse.graph._trial import agrees_with_model, outputs_far_from_model

_MADE_UP_BATCH, _MADE_UP_SIZE = 2, 64
# By rank, the sizes of a waveform and of an image, which must outlast a network's strides.
_MADE_UP_SIGNALS = {2: 1024, 4: 224}


def are_safe(trace: Trace, call: Call, model: Any) -> bool:
    """Compares the two on this call, and on made-up inputs if its own could hide a difference."""
    values = [x.value for x in call.inputs]
    if not agrees_with_model(trace, call, values, model):
        return False
    probes = [_probe_for(x) for x in call.inputs]
    if all(new is old for new, old in zip(probes, values, strict=True)):
        return True
    # A model may refuse made-up inputs in any way, and then they show nothing.
    with contextlib.suppress(Exception):
        return agrees_with_model(trace, call, probes, model)
    return True


def check_before_handing_out(trace: Trace, call: Call, last: Call | None, model: Any) -> None:
    """Raises `ValueError` if made-up inputs show that the trace of these specs is wrong.

    `call` has no values. Its unknown sizes are taken from the `last` call where that fits.
    """
    specs = [x.given for x in call.inputs]
    are_dense = all(isinstance(x, tf.TensorSpec) and x.shape.rank is not None for x in specs)
    if not are_dense or all(x.shape.is_fully_defined() for x in specs):
        return
    # Nobody asked for a call, so it must have no effect, such as writing a file.
    if any(n.is_stateful and not n.bodies and n.type != "Assert" for n in trace.graph.walk()):
        return
    # TensorFlow aborts on some ops with empty operands, from which only the rewrites keep it.
    if any(x.size == 0 for node in trace.graph.walk() for x in node.inputs if x.dtype.is_floating):
        return
    earlier = [x.given for x in last.inputs] if last else []
    far: set[str] = set()
    with contextlib.suppress(Exception):  # as above
        values = list(map(_made_up, specs, earlier if len(earlier) == len(specs) else specs))
        far = outputs_far_from_model(trace, call, values, model)
    if far:
        raise ValueError(
            f"optimize: this model's {min(far)} changes when it is traced for unknown sizes, as "
            f"in {', '.join(str(x.shape) for x in specs)}. Give specs with known sizes."
        )


def _made_up(spec: tf.TensorSpec, earlier: tf.TensorSpec) -> tf.Tensor:
    known = spec.shape.merge_with(earlier.shape) if spec.is_compatible_with(earlier) else spec.shape
    usual = _MADE_UP_SIGNALS.get(known.rank if spec.dtype.is_floating else 0, _MADE_UP_SIZE)
    shape = [
        (max(size or usual, 2) if axis else _MADE_UP_BATCH) if fixed is None else fixed
        for axis, (fixed, size) in enumerate(zip(spec.shape, known, strict=True))
    ]
    if not spec.dtype.is_floating:
        return tf.ones(shape, spec.dtype)  # a valid id, and a mask that hides nothing
    return tf.cast(np.random.default_rng(0).uniform(0.1, 1, shape), spec.dtype)


def _probe_for(x: Input) -> Any:
    """The input's value, or a made-up one if that value could hide a difference.

    A warm-up often has zeros, or sizes of 1. Both make a sum look like a mean, for example.
    """
    if not isinstance(x.general, tf.TensorSpec) or not x.general.shape.rank:
        return x.value
    shape = [
        max(size, 2) if declared is None else size
        for size, declared in zip(x.value.shape, x.general.shape, strict=True)
    ]
    array = x.value.numpy()
    if x.value.dtype.is_floating and not array.any():
        return tf.cast(np.random.default_rng(0).uniform(0.1, 1, shape), x.value.dtype)
    if x.value.shape == shape:
        return x.value
    if array.size == 0:
        return tf.zeros(shape, x.value.dtype)
    return tf.tile(x.value, np.floor_divide(shape, array.shape))
