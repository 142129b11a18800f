"""Lists of channel ids, and the op attribute for them that core/group_plan.h describes."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from tf_blocksparse.layouts._geometry import Pair

Group = tuple[NDArray[np.int32], NDArray[np.int32]]  # its input ids and its output ids

MAX_CHANNELS = 1 << 22
MAX_WEIGHTS = 1 << 26
_MAGIC = b"BSCG"
_ATTRIBUTE_VERSION = 1


def describes_groups(attribute: bytes) -> bool:
    return attribute.startswith(_MAGIC)


def to_attribute(groups: Sequence[Group], shape: Pair) -> bytes:
    words = [np.array([_ATTRIBUTE_VERSION, *shape, len(groups)])]
    for inputs, outputs in groups:
        words += [np.array([len(inputs), len(outputs)]), inputs, outputs]
    return _MAGIC + np.concatenate(words).astype("<i4").tobytes()


def from_attribute(attribute: bytes) -> tuple[list[Group], Pair]:
    words = np.frombuffer(attribute, "<i4")
    groups, rest = [], words[5:]  # after the header's five words
    while len(rest):
        num_inputs, num_outputs = rest[:2]
        _, inputs, outputs, rest = np.split(rest, np.cumsum([2, num_inputs, num_outputs]))
        groups.append((inputs, outputs))
    return groups, (int(words[2]), int(words[3]))


def cells(groups: Sequence[Group], axis: int) -> NDArray[np.int32]:
    """The input (axis 0) or the output (axis 1) of each weight."""
    parts = [np.meshgrid(*group, indexing="ij")[axis].ravel() for group in groups]
    return np.concatenate([np.zeros(0, np.int32), *parts])
