"""A recurrent layer over a whole sequence. core/recurrence_args.h describes its cell."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import tensorflow as tf

from tf_blocksparse.layouts._tiling import tiling_of
from tf_blocksparse.reference._common import Tensors
from tf_blocksparse.reference._elementwise import ARITHMETIC, Kind, decode


def recurrence(
    x: tf.Tensor,
    initial: tf.Tensor,
    tiles: tf.Tensor,
    constants: tf.Tensor,
    scales: tf.Tensor | None = None,
    mask: tf.Tensor | None = None,
    *,
    layout: bytes,
    states: int,
    cell: Sequence[int],
    results: Sequence[int],
) -> Tensors:
    tiling, steps = tiling_of(layout), tf.shape(x)[0]
    weights = tiling.unpack(tiles if scales is None else tiling.dequantize(tiles, scales))
    weights, units = tf.cast(weights, x.dtype), tiling.grid.shape[0]
    # Gradients of slices of tensors would each be as large as the whole sequence.
    inputs = tf.TensorArray(x.dtype, steps, clear_after_read=False).unstack(x)

    def step(index: tf.Tensor, old: list[tf.Tensor], outputs: tf.TensorArray) -> Any:
        columns = {Kind.INPUT: inputs.read(index), Kind.PRODUCT: old[0] @ weights}
        values: list[tf.Tensor] = []
        for kind, first, second in decode(cell):
            if kind in columns:
                value = columns[kind][:, first : first + units]
            elif kind == Kind.STATE:
                value = old[first]
            elif kind == Kind.CONSTANT:
                value = constants[first]
            elif kind == Kind.SELECT:
                assert mask is not None
                value = tf.where(mask[index][:, None], values[first], values[second])
            else:
                value = ARITHMETIC[kind](values[first], values[second])
            values.append(value)
        new = [values[result] + tf.zeros_like(old[0]) for result in results]  # A constant is a row.
        for value in new:
            value.set_shape(old[0].shape)
        return index + 1, new[:states], outputs.write(index, new[-1])

    start = tf.unstack(initial, states)
    outputs = tf.TensorArray(x.dtype, steps, element_shape=start[0].shape)
    _, last, outputs = tf.while_loop(
        lambda index, *_: index < steps, step, (0, start, outputs), maximum_iterations=steps
    )
    return {"last": tf.stack(last), "y": outputs.stack()}
