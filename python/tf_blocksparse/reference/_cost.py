"""Chooses between the two plain forms of a product.

The gathered form copies, for each block, the features that it reads and writes, so its cost grows
with rows times blocks. The dense form builds the whole matrix, and then costs what stock ops do.
"""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import tensorflow as tf

from tf_blocksparse.reference._common import Size

# Times on a CPU, in multiply-adds of a large product.
_MOVE = 64  # copying one element
_START = 4096  # starting one block's product

# Elements of a dense kernel. Up to the first, building it takes as long as a few ops. Past the
# second, it does not belong in a graph even as a branch that may never run.
_SMALL, _VAST = 1 << 16, 1 << 30


def _break_even(saved_once: float, added_per_row: float) -> float:
    """The number of rows at which gathering has used up what it saves by building no matrix."""
    return max(saved_once, 0) / added_per_row if added_per_row > 0 else math.inf


class Cost(NamedTuple):
    inputs: int
    outputs: int
    blocks: int
    copied: int  # features of one row that the gathered form copies, for one tap
    taps: int = 1

    def most_rows(self) -> float:
        """Up to this many rows, gathering is faster and takes at most twice the memory."""
        matrix, features = self.inputs * self.outputs, self.inputs + self.outputs
        if not self.blocks:
            return math.inf
        if self.taps * matrix <= _SMALL:
            return 0
        rows_by_time = _break_even(
            saved_once=2 * _MOVE * matrix - _START * self.blocks / self.taps,
            added_per_row=_MOVE * self.copied - matrix,
        )
        rows_by_memory = _break_even(
            saved_once=2 * self.taps * matrix,
            added_per_row=self.taps * self.copied - 2 * features,
        )
        return min(rows_by_time, rows_by_memory)

    def cheaper(
        self,
        sizes: Sequence[Size],
        gathered: Callable[[], tf.Tensor],
        dense: Callable[[], tf.Tensor],
    ) -> tf.Tensor:
        """The result of one form. The product of `sizes` is the number of rows."""
        most = self.most_rows()
        unknown = [size for size in sizes if tf.is_tensor(size)]
        known = math.prod(size for size in sizes if not tf.is_tensor(size))
        if known > most:
            return dense()
        is_vast = self.taps * self.inputs * self.outputs > _VAST
        if not unknown or not known or most == math.inf or is_vast:
            return gathered()
        return tf.cond(math.prod(unknown) <= int(most // known), gathered, dense)
