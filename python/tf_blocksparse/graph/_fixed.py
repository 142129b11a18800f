"""Values that every call has alike, and the variables that the rewritten graphs hold for them."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Hashable, Sequence
from typing import Any, TypeVar

import numpy as np
import tensorflow as tf
from numpy.typing import NDArray

from tf_blocksparse import _internals

_T = TypeVar("_T")
SMALL = 1 << 12  # elements of a value that is kept once computed, and may lie in a graph


@dataclasses.dataclass
class Fixed:
    """A large one is computed each time that it is read, so that no copy of a weight lingers."""

    key: Hashable  # equal for equal values, in every trace
    compute: Callable[[], Any]
    operands: Sequence[Fixed] = ()
    view: Callable[[NDArray[Any]], NDArray[Any]] | None = None  # if it only rearranges its operand
    op: str = ""
    source: int = 0  # the id of the handle or tensor that it is a snapshot of
    _kept: Any = None

    @classmethod
    def of(cls, tensor: Any) -> Fixed:
        array = np.asarray(tf.convert_to_tensor(tensor).numpy())
        return cls((array.dtype.name, array.shape, array.tobytes()), lambda: tensor)

    def tensor(self) -> tf.Tensor:
        if self._kept is not None:
            return self._kept
        with tf.init_scope():
            tensor = tf.convert_to_tensor(self.compute())
        if tensor.shape.num_elements() <= SMALL:
            self._kept = tensor
        return tensor

    def array(self) -> NDArray[Any]:
        return np.asarray(self.tensor().numpy())


class Store:
    """What all traces of one result share."""

    def __init__(self) -> None:
        self._snapshots: dict[int, tuple[tf.Tensor, Fixed]] = {}  # the first keeps its id unique
        self._made: dict[Hashable, Any] = {}
        self.written: dict[int, tf.Tensor] = {}  # handles of variables that stay live

    def snapshot(self, source: tf.Tensor, dtype: tf.DType) -> Fixed:
        """Of a tensor or a variable's handle. It shares memory until the variable is written."""
        if id(source) not in self._snapshots:
            value = source
            if source.dtype == tf.resource:
                with tf.init_scope():
                    value = tf.raw_ops.ReadVariableOp(resource=source, dtype=dtype)
            fixed = Fixed(("weight", id(source)), lambda: value, source=id(source))
            self._snapshots[id(source)] = source, fixed
        return self._snapshots[id(source)][1]

    def once(self, key: Hashable, make: Callable[[], _T]) -> _T:
        if key not in self._made:
            with tf.init_scope(), tf.variable_creator_scope(_internals.plain_variable):
                self._made[key] = make()
        result: _T = self._made[key]
        return result

    def tensor(self, fixed: Fixed, size: int) -> tf.Tensor:
        """In the graph being traced, which holds at most 2 GB."""
        if size <= SMALL:
            return tf.constant(fixed.array(), fixed.tensor().dtype)
        variable = self.once(fixed.key, lambda: tf.Variable(fixed.tensor(), trainable=False))
        return tf.convert_to_tensor(variable)
