"""Masks that are tensors. The op takes them as an input, and its mask program refers to them."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable
from typing import Any

import numpy as np
import tensorflow as tf
from numpy.typing import NDArray

from tf_blocksparse.layouts._geometry import integer
from tf_blocksparse.masks._bitmap import Pool
from tf_blocksparse.masks.mask import MAX_SIZE, Mask, Postfix
from tf_blocksparse.reference._mask import Kind, Node


class Dynamic(Mask):
    """Keeps the blocks where a boolean tensor is true, so it may differ in each call.

    Args:
        keep: broadcasts to `[batch, heads, query blocks, key blocks]`. Its rows go by a query's
            index, whatever `query_offset` is.
        block_size: the side of a block. The last ones may be cut short.

    Raises:
        TypeError: if `keep` is not boolean.
        ValueError: if it has more than four axes.

    Examples:
        >>> scores = tf.constant([[0.9, 0.1]])
        >>> bs.masks.Dynamic(scores > 0.5, block_size=2).to_dense(1, 4)[0, 0].tolist()
        [[True, True, False, False]]
    """

    def __init__(self, keep: Any, block_size: int = 1) -> None:
        self.block_size = integer("block_size", block_size, 1, MAX_SIZE, "Dynamic")
        try:
            self.keep = keep = tf.convert_to_tensor(keep)
        except (TypeError, ValueError) as error:
            raise TypeError(
                f"Dynamic: keep must be a boolean tensor, got {type(keep).__name__}: {error}"
            ) from None
        if keep.dtype != tf.bool:
            raise TypeError(
                f"Dynamic: a tensor mask must be boolean, got {keep.dtype.name}. Pass `mask != 0` "
                "for ones and zeros, and a mask that is added to the scores as bias."
            )
        if (keep.shape.rank or 0) > 4:
            raise ValueError(
                "Dynamic: keep must broadcast to [batch, heads, query blocks, key blocks], got "
                f"shape {keep.shape}"
            )

    @property
    def _dynamics(self) -> tuple[Mask, ...]:
        return (self,)

    def _replaced(self, replace: Callable[[Any], Mask]) -> Mask:
        return replace(self)

    def _lower(self, pool: Pool) -> Postfix:
        raise TypeError("a mask with a Dynamic term has no form apart from its tensor")

    def _fields(self) -> dict[str, Any]:
        raise TypeError("Dynamic holds a tensor, so it cannot be saved; make it in each call")

    def _dense_with_tensors(self, queries: int, keys: int, offset: int) -> NDArray[np.bool_]:
        size = self.block_size
        keep = np.array(self.keep, ndmin=4)
        keep = np.broadcast_to(keep, (*keep.shape[:2], -(-queries // size), -(-keys // size)))
        return keep[:, :, np.arange(queries)[:, None] // size, np.arange(keys) // size]

    def __repr__(self) -> str:
        return f"Dynamic(shape={self.keep.shape}, block_size={self.block_size})"


@dataclasses.dataclass(frozen=True)
class _Term(Mask):
    """Stands for a `Dynamic` in the op's attribute."""

    block_size: int
    index: int

    def _lower(self, pool: Pool) -> Postfix:
        return Postfix([Node(Kind.DYNAMIC, self.block_size, self.index)])


def _without_tensors(mask: Mask, block_size: int) -> Mask:
    return mask._replaced(lambda term: _Term(block_size, mask._dynamics.index(term)))


def split(mask: Mask, query: tf.Tensor, key: tf.Tensor) -> tuple[Mask, tf.Tensor]:
    """Splits a mask into the part for the op's attribute, and its tensors as one input.

    The tensors are stacked, so they are first brought to one block size and one shape.
    """
    terms: Any = mask._dynamics
    size = math.gcd(*(term.block_size for term in terms))
    keeps = [_with_four_axes(term.keep) for term in terms]
    if len(keeps) == 1:
        return _without_tensors(mask, size), keeps[0][None]
    lengths = [tf.shape(x)[1] for x in (query, key)]
    keeps = [
        _refined(keep, term.block_size, size, lengths)
        for keep, term in zip(keeps, terms, strict=True)
    ]
    shape = tf.shape(keeps[0])
    for keep in keeps[1:]:
        shape = tf.broadcast_dynamic_shape(shape, tf.shape(keep))
    return _without_tensors(mask, size), tf.stack([tf.broadcast_to(keep, shape) for keep in keeps])


def _with_four_axes(keep: tf.Tensor) -> tf.Tensor:
    if keep.shape.rank is not None:
        return keep if keep.shape.rank == 4 else keep[(None,) * (4 - keep.shape.rank)]
    return tf.reshape(keep, tf.concat([tf.ones(4, tf.int32), tf.shape(keep)], 0)[-4:])


def _refined(keep: tf.Tensor, size: int, new_size: int, lengths: list[tf.Tensor]) -> tf.Tensor:
    """Repeats the blocks of `keep`, so that it says the same in smaller blocks of `new_size`."""
    for axis, length in zip((2, 3), lengths, strict=True):
        if size != new_size and keep.shape[axis] != 1:
            whole = tf.tensor_scatter_nd_update(tf.shape(keep), [[axis]], [-(-length // size)])
            blocks = tf.range(0, length, new_size) // size
            keep = tf.gather(tf.broadcast_to(keep, whole), blocks, axis=axis)
    return keep
