"""The gradient of blocks that a layer does not have."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from typing import Any

import numpy as np
import tensorflow as tf
from numpy.typing import NDArray

from tf_blocksparse import _internals
from tf_blocksparse.layers._blocks import Blocks
from tf_blocksparse.layouts import BlockLayout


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
        narrow, wide = self.blocks.packing, self._packing

        def widened(values: tf.Tensor) -> tuple[tf.Tensor, Callable[[Any], tf.Tensor]]:
            def backward(gradient: Any) -> tf.Tensor:
                self._total.assign_add(tf.cast(gradient, tf.float32))
                return narrow.take_from(wide, gradient)

            return wide.take_from(narrow, values), backward

        return tf.custom_gradient(widened)(tf.convert_to_tensor(self.blocks)), self.layout

    def gradient(self) -> NDArray[np.float32]:
        return np.asarray(self._total.numpy())


def attach(probes: list[GradientProbe]) -> None:
    for probe in probes:
        probe.blocks.probe = probe
    _internals.VariableUsers([probe.blocks for probe in probes]).forget_traces()


def detach(probes: list[GradientProbe]) -> None:
    if attached := [probe.blocks for probe in probes if probe.blocks.probe is probe]:
        for blocks in attached:
            blocks.probe = None
        _internals.VariableUsers(attached).forget_traces()
