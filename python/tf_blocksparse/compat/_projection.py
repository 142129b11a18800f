"""`SparseProj`. Pickles name this module, so it keeps its path."""

from __future__ import annotations

from typing import Any

import numpy as np
import tensorflow as tf

from tf_blocksparse.compat._tensors import with_features
from tf_blocksparse.layouts._geometry import integer
from tf_blocksparse.layouts.channel_groups import _ids

_OP = "SparseProj"


class SparseProj:
    """Moves some of the features on axis 0 out of a tensor, and back into one.

    The first of `gather_lut`, `nproj` and `proj_stride` that is given chooses the features. The
    methods raise `TypeError` for data that is not floating-point, and `ValueError` for the wrong
    number of features.

    Args:
        nhidden: the number of features to choose from.
        nproj: how many features to draw from NumPy's global generator. They are then sorted.
        proj_stride: chooses every feature whose index is a multiple of this.
        block_size: with `proj_stride`, the number of chosen features is rounded down to a multiple
            of this.
        gather_lut: the indices of the chosen features, which must be distinct.
        name: is kept as an attribute, and has no other effect.

    Attributes:
        gather_lut: the indices of the chosen features.
        nproj: the number of chosen features.

    Raises:
        TypeError: if a size or an index is not an integer.
        ValueError: if nothing chooses the features, a size or an index is out of range, or an index
            is repeated.

    Examples:
        >>> projection = bs.compat.SparseProj(3, gather_lut=[2, 0])
        >>> projection.gather([1.0, 2.0, 3.0]).numpy().tolist()
        [3.0, 1.0]
        >>> projection.scatter([3.0, 1.0]).numpy().tolist()
        [1.0, 0.0, 3.0]
    """

    def __init__(
        self,
        nhidden: int,
        nproj: int | None = None,
        proj_stride: int | None = None,
        block_size: int = 32,
        gather_lut: Any = None,
        name: str | None = None,
    ) -> None:
        self.nhidden = integer("nhidden", nhidden, 1, owner=_OP)
        if gather_lut is None and nproj is not None:
            # The global generator, so that a program with a fixed seed keeps its features.
            drawn = np.random.permutation(nhidden)  # noqa: NPY002
            gather_lut = np.sort(drawn[: integer("nproj", nproj, 0, nhidden, _OP)])
        elif gather_lut is None and proj_stride is not None:
            count = nhidden // integer("proj_stride", proj_stride, 1, nhidden, _OP)
            count -= count % integer("block_size", block_size, 1, owner=_OP)
            gather_lut = np.arange(count) * proj_stride
        elif gather_lut is None:
            raise ValueError(f"{_OP} needs one of nproj, proj_stride and gather_lut")
        self.gather_lut = _ids(f"{_OP}: gather_lut", gather_lut, nhidden)
        self.nproj = len(self.gather_lut)
        self.name = name or _OP

    def gather(self, x: Any) -> tf.Tensor:
        """Takes the chosen features of `x`, from `[nhidden, ...]` to `[nproj, ...]`."""
        x = with_features(_OP, "x", x, 0, self.nhidden)
        return tf.gather(x[None], self.gather_lut, axis=1)[0]  # on axis 0 the gradient is sparse

    def scatter(self, x: Any) -> tf.Tensor:
        """Spreads `x` from `[nproj, ...]` to `[nhidden, ...]`, with zeros in the other features."""
        x = with_features(_OP, "x", x, 0, self.nproj)
        return tf.math.unsorted_segment_sum(x, self.gather_lut, self.nhidden)

    def scatter_add(self, x: Any, y: Any) -> tf.Tensor:
        """Returns `x` with `y`, of shape `[nproj, ...]`, added to the chosen features."""
        return with_features(_OP, "x", x, 0, self.nhidden) + self.scatter(y)

    def scatter_mul(self, x: Any, y: Any) -> tf.Tensor:
        """Returns `x` with the chosen features multiplied by `y`, of shape `[nproj, ...]`."""
        x, factors = with_features(_OP, "x", x, 0, self.nhidden), self.scatter(y)
        chosen = np.isin(np.arange(self.nhidden), self.gather_lut)
        return tf.where(chosen.reshape(-1, *[1] * (x.shape.rank - 1)), x * factors, x)
