"""Values that are the same in every call: weights, and expressions of them.

Rules transpose, slice, scale and join weights. Each such step makes a new `Constant` that only
records how to compute it, so no array is copied until lowering packs the final one.
"""

from __future__ import annotations

import dataclasses
import hashlib
import math
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any

import numpy as np
import tensorflow as tf
from numpy.typing import NDArray

from tf_blocksparse import _internals

Array = NDArray[Any]
Rearrangement = Callable[[Array], Array]  # moves elements without changing them
# A constant of at most this many elements is kept once it is computed, and may be written into a
# graph instead of a variable.
SMALL = 1 << 12


@dataclasses.dataclass(eq=False)
class Constant:
    """A lazily computed array.

    A small one is kept once it is computed. A large one is computed each time that it is read, so
    that no copy of a weight stays in memory.
    """

    key: Hashable  # equal keys prove equal values, in every trace
    dtype: tf.DType
    shape: tuple[int, ...]
    compute: Callable[[], Any]
    op: str = ""  # the name of what computes it from its operands
    operands: Sequence[Constant] = ()
    view: Rearrangement | None = None  # set if it only rearranges its first operand
    variable: Hashable = None  # the key of the variable that it is a snapshot of
    name: str = ""  # of the weight that it comes from, for reports
    is_hidden: bool = False  # from TensorFlow's optimiser; see `lowering/hiding.py`
    _kept: Array | None = None

    @classmethod
    def of(cls, values: Any, dtype: tf.DType | None = None, name: str = "") -> Constant:
        """A constant with these numbers, whose key is their hash. Strings are not supported."""
        array = np.asarray(values, dtype and dtype.as_numpy_dtype)
        digest = hashlib.sha256(array.tobytes()).digest()
        key = array.dtype.name, array.shape, digest
        return cls(key, tf.as_dtype(array.dtype), array.shape, lambda: array, name=name)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def array(self) -> Array:
        if self._kept is not None:
            return self._kept
        with _internals.eagerly():
            array = as_array(self.compute())
        if self.size <= SMALL:
            self._kept = array
        return array

    def tensor(self) -> tf.Tensor:
        """Its value as an eager tensor. For a variable's snapshot, that copies nothing."""
        with _internals.eagerly():
            return tf.convert_to_tensor(self.compute() if self._kept is None else self._kept)

    def parts(self) -> Iterator[Constant]:
        """Yields this constant, and all the constants that it is computed from."""
        yield self
        for operand in self.operands:
            yield from operand.parts()

    def derive(
        self,
        op: str,
        options: Hashable,
        shape: Sequence[int],
        compute: Callable[..., Any],
        others: Sequence[Constant] = (),
        dtype: tf.DType | None = None,
    ) -> Constant:
        """The constant that `compute` makes of this one's array and those of `others`.

        `op` and `options` go into its key, so together they must identify `compute`.
        """
        operands = [self, *others]
        return Constant(
            (op, options, *(operand.key for operand in operands)),
            dtype or self.dtype,
            tuple(shape),
            lambda: compute(*(operand.array() for operand in operands)),
            op,
            operands,
            name=self.name,
        )

    def _viewed(
        self, op: str, options: Hashable, shape: Sequence[int], view: Rearrangement
    ) -> Constant:
        return dataclasses.replace(self.derive(op, options, shape, view), view=view)

    def reshaped(self, shape: Sequence[int]) -> Constant:
        shape = tuple(shape)
        source = self.operands[0] if self.op == "Reshape" else self
        if source.shape == shape:
            return source
        return source._viewed("Reshape", shape, shape, lambda array: array.reshape(shape))

    def transposed(self, order: Sequence[int]) -> Constant:
        shape = [self.shape[axis] for axis in order]
        # Axes of size one are left out, so that all spellings of a transpose have one key.
        axes = [axis for axis, size in enumerate(self.shape) if size != 1]
        moved = tuple(axes.index(axis) for axis in order if axis in axes)
        source = self.reshaped([self.shape[axis] for axis in axes])
        if list(moved) != sorted(moved):
            sizes = [source.shape[axis] for axis in moved]
            source = source._viewed("Transpose", moved, sizes, lambda array: array.transpose(moved))
        return source.reshaped(shape)

    def taken(self, indices: Array, axis: int) -> Constant:
        """The slices at these indices of an axis, as `np.take` gives them."""
        shape = list(self.shape)
        shape[axis] = len(indices)
        options = axis, indices.tobytes()
        return self.derive("Gather", options, shape, lambda array: array.take(indices, axis))

    def as_float32(self) -> Constant:
        if self.dtype == tf.float32:
            return self
        return self.derive(
            "Cast", "float32", self.shape, lambda array: array.astype(np.float32), dtype=tf.float32
        )


def as_array(values: Any) -> Array:
    """Converts without the copy that `numpy()` makes, except for a scalar.

    Only `numpy()` can convert a bfloat16 scalar.
    """
    is_scalar_tensor = tf.is_tensor(values) and not values.shape.rank
    return np.asarray(values.numpy() if is_scalar_tensor else values)


def side_by_side(parts: Sequence[Constant]) -> Constant:
    """The parts, joined along the last axis."""
    shape = (*parts[0].shape[:-1], sum(part.shape[-1] for part in parts))
    return parts[0].derive("Concat", -1, shape, lambda *each: np.concatenate(each, -1), parts[1:])


def is_held_in_variable(constant: Constant) -> bool:
    """Whether the constant is written as a variable, and not as a `Const` op."""
    # Grappler folds a constant into the bias or the kernel before it, and fails if that constant
    # is a column. It leaves a variable alone.
    is_column = constant.size > 1 and constant.shape[-1] == 1
    return constant.size > SMALL or constant.is_hidden or (is_column and constant.dtype.is_floating)
