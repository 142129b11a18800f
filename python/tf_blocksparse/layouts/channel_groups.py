"""`ChannelGroups`, which connects a convolution's channels by lists of ids instead of blocks.

Pickles name this module, so it keeps its path.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from functools import cached_property
from typing import Any

import numpy as np
import tensorflow as tf
from numpy.typing import NDArray

from tf_blocksparse.layouts._geometry import Pair, integer
from tf_blocksparse.layouts._groups import MAX_CHANNELS, MAX_WEIGHTS, Group, cells, to_attribute
from tf_blocksparse.layouts._packing import fold, unfold
from tf_blocksparse.layouts._value import LayoutValue, check_config
from tf_blocksparse.layouts.block_layout import _numbers

_CONFIG_VERSION = 1
_SIDES = ("input", "output")


def _ids(label: str, value: Any, channels: int) -> NDArray[np.int32]:
    ids = _numbers(label, value)
    if ids.ndim != 1:
        raise ValueError(f"{label} must be a list of integers, got {value!r}")
    if ids.size and ids.dtype.kind not in "iu":
        raise TypeError(f"{label} must be integers, got {ids.dtype}")
    if (outside := ids[(ids < 0) | (ids >= channels)]).size:
        raise ValueError(f"{label} must be from 0 to {channels - 1}, got {outside[0]}")
    values, counts = np.unique(ids, return_counts=True)
    if (repeated := values[counts > 1]).size:
        raise ValueError(f"{label} must be distinct, got {repeated[0]} more than once")
    return ids.astype(np.int32)


def _two(name: str, expected: str, value: Any) -> tuple[Any, Any]:
    try:
        first, second = value
    except (TypeError, ValueError):
        raise ValueError(f"ChannelGroups: {name} must be {expected}, got {value!r}") from None
    return first, second


class ChannelGroups(LayoutValue):
    """Which input channels of a convolution feed which output channels. An immutable value.

    Each group connects all its inputs to all its outputs. The lists may be ragged, unordered and
    overlapping; outputs that overlap add. Weights are `[..., *weight_shape]`: the groups in order,
    each row-major `[inputs, outputs]`.

    Args:
        groups: `(input_ids, output_ids)` for each group.
        shape: the numbers of input and output channels; by default one more than the largest ids.

    Raises:
        TypeError: if an id is not an integer.
        ValueError: if one list repeats an id, or an id lies outside `shape`.

    Examples:
        >>> groups = bs.ChannelGroups([([0, 1], [0]), ([1], [1])])
        >>> groups.unpack([1.0, 2.0, 3.0]).numpy().tolist()
        [[1.0, 0.0], [2.0, 3.0]]
    """

    _groups: tuple[Group, ...]
    _shape: Pair

    def __init__(self, groups: Iterable[Sequence[Any]], shape: Sequence[int] | None = None):
        if not isinstance(groups, Iterable):
            raise TypeError(
                f"ChannelGroups: groups must be a list of pairs, got {type(groups).__name__}"
            )
        sizes = (MAX_CHANNELS,) * 2 if shape is None else _two("shape", "a pair of integers", shape)
        limits = [integer("shape", size, 0, MAX_CHANNELS, "ChannelGroups") for size in sizes]
        checked = []
        for index, group in enumerate(groups):
            lists = _two(f"group {index}", "a pair (input_ids, output_ids)", group)
            inputs, outputs = (
                _ids(f"ChannelGroups: the {side} ids of group {index}", ids, limit)
                for side, ids, limit in zip(_SIDES, lists, limits, strict=True)
            )
            checked.append((inputs, outputs))
        if shape is None:
            limits = [
                1 + max((int(group[side].max(initial=-1)) for group in checked), default=-1)
                for side in (0, 1)
            ]
        self.__dict__.update(_groups=tuple(checked), _shape=tuple(limits))
        integer("the number of weights", self.weight_shape[0], 0, MAX_WEIGHTS, "ChannelGroups")

    @classmethod
    def from_config(cls, config: Mapping[str, Any]) -> ChannelGroups:
        """The groups that gave `config`."""
        check_config("ChannelGroups", config, _CONFIG_VERSION, "shape", "groups")
        return cls(config["groups"], config["shape"])

    def get_config(self) -> dict[str, Any]:
        """A dict that JSON can hold."""
        groups = [[ids.tolist() for ids in group] for group in self._groups]
        return {"version": _CONFIG_VERSION, "shape": list(self.shape), "groups": groups}

    @property
    def shape(self) -> Pair:
        """The numbers of input and output channels."""
        return self._shape

    @cached_property
    def weight_shape(self) -> tuple[int]:
        """The shape of one tap's weights."""
        return (sum(len(inputs) * len(outputs) for inputs, outputs in self._groups),)

    @cached_property
    def _encoded(self) -> bytes:
        return to_attribute(self._groups, self.shape)

    def _flat_cells(self) -> NDArray[np.int64]:
        return cells(self._groups, 0).astype(np.int64) * self.shape[1] + cells(self._groups, 1)

    def unpack(self, weights: Any) -> tf.Tensor:
        """`[..., *weight_shape]` to `[..., inputs, outputs]`, adding where groups overlap."""
        weights = tf.convert_to_tensor(weights)
        x, leading = fold("ChannelGroups.unpack: weights", weights, self.weight_shape)
        size = tf.constant(self.shape[0] * self.shape[1], tf.int64)
        sums = tf.math.unsorted_segment_sum(tf.transpose(x), self._flat_cells(), size)
        return unfold(tf.transpose(sums), leading, weights.shape[:-1], self.shape)

    def _pack(self, dense: Any) -> tf.Tensor:
        """Undoes `unpack`. Groups that share an element of the matrix take equal parts of it."""
        dense = tf.convert_to_tensor(dense)
        x, leading = fold("ChannelGroups: the dense kernel", dense, self.shape)
        flat = self._flat_cells()
        _, places, counts = np.unique(flat, return_inverse=True, return_counts=True)
        x = tf.reshape(x, [tf.reduce_prod(leading), self.shape[0] * self.shape[1]])
        x = tf.gather(x, flat, axis=1)
        x /= tf.cast(counts[places], x.dtype)
        return unfold(x, leading, dense.shape[:-2], self.weight_shape)

    def __repr__(self) -> str:
        return (
            f"ChannelGroups(shape={self.shape}, groups={len(self._groups)}, "
            f"weight_shape={self.weight_shape})"
        )

    def __getstate__(self) -> dict[str, Any]:
        return self.get_config()

    def __setstate__(self, config: Mapping[str, Any]) -> None:
        self.__dict__.update(self.from_config(config).__dict__)
