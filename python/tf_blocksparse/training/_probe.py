"""Measures the gradient of blocks that a layer lacks, for `BlockRegrowth` to choose from."""

from __future__ import annotations

import dataclasses

import numpy as np
import tensorflow as tf
from numpy.typing import NDArray

from tf_blocksparse import _internals
from tf_blocksparse.layers._blocks import Blocks
from tf_blocksparse.layouts import BlockLayout

_GRADIENT = "TfBlocksparseRecordGradient"


class GradientProbe:
    """While it is a variable's `probe`, the layer computes on a wider layout, padded with zeros.

    The results and the gradients of the layer's own blocks stay the same. The gradient of the whole
    wider layout is summed on the way, over all calls of the layer and all replicas.
    """

    def __init__(self, blocks: Blocks, layout: BlockLayout) -> None:
        self.blocks, self.layout = blocks, layout
        self._packing = dataclasses.replace(blocks.packing, layout=layout)
        with _internals.placed_like(blocks):
            self._total = tf.Variable(
                tf.zeros(self._packing.shape),
                trainable=False,
                synchronization=tf.VariableSynchronization.ON_READ,
                aggregation=tf.VariableAggregation.SUM,
            )

    def widen(self) -> tuple[tf.Tensor, BlockLayout]:
        """The blocks and the layout for the layer to compute with in this step."""
        values = self._packing.take_from(self.blocks.packing, tf.convert_to_tensor(self.blocks))
        return _recording_gradient(values, self._total.handle, self.blocks), self.layout

    def gradient(self) -> NDArray[np.float32]:
        return np.asarray(self._total.numpy())


def _recording_gradient(values: tf.Tensor, total: tf.Tensor, blocks: Blocks) -> tf.Tensor:
    """`values`, whose gradient is added to the variable with the handle `total`.

    `tf.custom_gradient` would keep the step's graph, and all its variables, alive for good.
    """
    with tf.compat.v1.get_default_graph().gradient_override_map({"IdentityN": _GRADIENT}):
        result = tf.identity_n([values, total])[0]  # for the graphs of loops and branches

    def backward(gradient: tf.Tensor) -> list[tf.Tensor]:
        # A pass for other sources, such as a GAN's generator or an input, does not train the layer.
        return [_add(total, gradient) if _internals.is_asked_of_tape(blocks) else gradient]

    # A tape does not see the override, so it gets a record of its own.
    _internals.record_call([result], [values], backward)
    return result


def _add(total: tf.Tensor, gradient: tf.Tensor) -> tf.Tensor:
    tf.raw_ops.AssignAddVariableOp(resource=total, value=tf.cast(gradient, tf.float32))
    return gradient


tf.RegisterGradient(_GRADIENT)(lambda op, gradient, _: [_add(op.inputs[1], gradient), None])


def attach(probes: list[GradientProbe]) -> None:
    for probe in probes:
        probe.blocks.probe = probe
    _internals.VariableUsers([probe.blocks for probe in probes]).forget_traces()


def detach(probes: list[GradientProbe]) -> None:
    if attached := [probe.blocks for probe in probes if probe.blocks.probe is probe]:
        for blocks in attached:
            blocks.probe = None
        _internals.VariableUsers(attached).forget_traces()
