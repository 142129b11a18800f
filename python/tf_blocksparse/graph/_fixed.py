"""Values that every call has alike, and the variables that the rewritten graphs hold for them."""

from __future__ import annotations

import dataclasses
import functools
import hashlib
import math
import weakref
from collections.abc import Callable, Hashable, Sequence
from typing import Any, TypeVar

import numpy as np
import tensorflow as tf
from numpy.typing import NDArray

from tf_blocksparse import _internals

_T = TypeVar("_T")
View = Callable[[NDArray[Any]], NDArray[Any]]
SMALL = 1 << 12  # elements of a value that is kept once computed, and may lie in a graph


@dataclasses.dataclass
class Fixed:
    """A large one is computed each time that it is read, so that no copy of a weight lingers."""

    key: Hashable  # equal for equal values, in every trace
    compute: Callable[[], Any]
    operands: Sequence[Fixed] = ()
    view: View | None = None  # if it only rearranges its operand
    op: str = ""
    source: int = 0  # the id of the handle or tensor that it is a snapshot of
    shape: tuple[int, ...] | None = None  # of a snapshot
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
        tensor = self.tensor()  # `numpy` copies, but only it takes a bfloat16 scalar
        return np.asarray(tensor if tensor.shape.rank else tensor.numpy())

    def unspelt_key(self) -> Hashable:
        """Equal for equal views of a weight. Keras spells them by what it knows of the shapes."""
        base, views = self.unviewed()
        if base.shape is None:
            return self.key
        places = places_in(base.shape, views)
        digest = hashlib.sha256(np.ascontiguousarray(places).data).digest()
        return base.key, places.shape, digest

    def unviewed(self) -> tuple[Fixed, list[View]]:
        """What it rearranges, and the steps from that to this."""
        base, views = self, []
        while base.view:
            views.append(base.view)
            base = base.operands[0]
        return base, views[::-1]


def places_in(shape: Sequence[int], views: Sequence[View]) -> NDArray[Any]:
    """Of each element that the views show, in the flattened array of that shape."""
    size = math.prod(shape)
    places = np.arange(size, dtype=np.min_scalar_type(size)).reshape(shape)
    return functools.reduce(lambda array, view: view(array), views, places)


class Store:
    """What all traces of one result share."""

    def __init__(self) -> None:
        self._snapshots: dict[int, tuple[tf.Tensor, Fixed]] = {}  # the first keeps its id unique
        self._values: dict[Hashable, tf.Tensor] = {}  # of the snapshots, by key
        self._made: dict[Hashable, Any] = {}
        self.written: dict[int, tf.Tensor] = {}  # handles of variables that stay live
        self.packed: set[int] = set()  # sources that later traces need only as `once` made them

    def snapshot(self, source: tf.Tensor, dtype: tf.DType) -> Fixed:
        """Of a tensor or a variable's handle. It shares memory until the variable is written."""
        if id(source) not in self._snapshots:
            value, key = source, object()
            if source.dtype == tf.resource:
                with tf.init_scope():
                    # Once gathered from, a variable is copied by every read.
                    tf.raw_ops.DisableCopyOnRead(resource=source)
                    value = tf.raw_ops.ReadVariableOp(resource=source, dtype=dtype)
            self._values[key] = value
            compute = functools.partial(_look_up, self._values, key)
            fixed = Fixed(key, compute, source=id(source), shape=tuple(value.shape))
            self._snapshots[id(source)] = source, fixed
        return self._snapshots[id(source)][1]

    def note_packed(self, fixed: Fixed) -> None:
        """A slice of a weight does not count, since it may depend on the inputs' shapes."""
        if fixed.source:
            self.packed.add(fixed.source)
        elif "Slice" not in fixed.op and not fixed.op.startswith(("Gather", "Split")):
            for operand in fixed.operands:
                self.note_packed(operand)

    def hollow(self, variable: tf.Variable) -> tf.Variable:
        """If it is large and packed, an empty one that traces alike. Its snapshot dies with it."""
        source = id(variable.handle)
        if source not in self.packed or variable.shape.num_elements() <= SMALL:
            return variable
        empty = tf.Variable(tf.convert_to_tensor(variable), trainable=variable.trainable)
        tf.raw_ops.AssignVariableOp(resource=empty.handle, value=tf.zeros([0], variable.dtype))
        fixed = self._snapshots[source][1]
        self._snapshots[id(empty.handle)] = empty.handle, fixed
        weakref.finalize(variable, Store._forget, weakref.ref(self), source)
        return empty

    @staticmethod
    def _forget(reference: weakref.ref[Store], source: int) -> None:
        if store := reference():
            del store._values[store._snapshots.pop(source)[1].key]

    def once(self, key: Hashable, make: Callable[[], _T]) -> _T:
        if key not in self._made:
            with tf.init_scope(), tf.variable_creator_scope(_internals.plain_variable):
                self._made[key] = make()
        result: _T = self._made[key]
        return result

    def tensor(self, fixed: Fixed, size: int) -> tf.Tensor:
        """In the graph being traced, which holds at most 2 GB."""
        if size <= SMALL:
            small = self.once(fixed.key, fixed.tensor)
            return tf.constant(small.numpy(), small.dtype)
        variable = self.once(fixed.key, lambda: tf.Variable(fixed.tensor(), trainable=False))
        return tf.convert_to_tensor(variable)


def _look_up(values: dict[Hashable, tf.Tensor], key: Hashable) -> tf.Tensor:
    if key not in values:
        raise ValueError(
            "optimize: this call uses a weight in a way that no earlier call did, and that weight "
            "was freed with the original model. Keep the model until each kind of call has run."
        )
    return values[key]
